"""Keeps keys and passwords out of what we write.

A secret is found by its name, its place in a URL or its issuer's prefix. Those of the environment, of the
options and of YAML files are then known by their value, and so are hidden wherever they turn up.
"""

from __future__ import annotations

import base64
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from html.entities import html5
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

MASK = "REDACTED"  # plain letters, which need no quoting in JSON, YAML, a shell or a URL
_BLOCK_BYTES = 2**22
_SHORTEST_ENCODED = 8  # characters. The encoding of a shorter key would match ordinary text
# Names are matched in lower case, with their words joined by underscores.
# Each has one of these stems, which are far quicker to find in a long log than its pairs are.
_STEMS = ("pass", "secret", "key", "token", "pw", "pat", "auth", "credential", "cookie", "sig", "hft")
_SURE_NAME = re.compile(
    r"(password|passwd|passphrase|secret|(api|access|secret|private)_?key"
    r"|(^|_)(hf|hub|api|auth|access|bearer|refresh|session)_?token)(_?\d+)?$"
)
# These are also ordinary words, so their value must look like a key.
_POSSIBLE_NAME = re.compile(
    r"(^|_)(key|token|pass|pwd|pw|pat|auth|authorization|credentials?|cookie|sig|signature|hft"
    r"|api_?keys|secrets|(password|secret|api_?key|(hf|api|auth|access)_token)_\w+)(_id|_?\d+)?$"
)
_ORDINARY_NAME = re.compile(
    r"(^|_)(eos|bos|pad|unk|sep|cls|mask|stop|start|end|first|last|per|cache|sort|routing|input|output"
    r"|prompt|text|public|model|config|data|dataset|weights|checkpoint|s3|object|column|lookup|answer|label"
    r"|special|eot|project|job|step|build)_(token|key)|^_*(no|disable)_"
    r"|(token_id|_(file|path|dir|name|env|header|type))$"
)
_NO_SECRET = re.compile(rf"(?i)|true|false|none|null|yes|no|on|off|empty|[01]|\*+|\$\{{?\w+\}}?|{MASK}")
_TEXTS = re.compile(r"(\w+_)?(prompt|answer|reference)|text|why")  # keys of what a dataset or a model wrote
# Code and logs call a name or a figure a key or a token too: key="input_ids", "per token: 12.5ms".
_NAME_OR_FIGURE = re.compile(r"(?i:\w*(key|token))[=:][a-z]*\d{0,3}([._][a-z]*\d{0,3})+[a-z]{0,2}")
# In a lookahead, since a value may hold another pair, as in --env=HF_TOKEN=x.
_PAIR = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]{2,80})(?:\\*["'])?(?P<sign>[ ]?[=:][ ]?|(?:[ \t]|\\\n)+)"""
    r"""(?:\\*(?P<quote>["'])(?P<quoted>.{0,4096}?)\\*(?P=quote)|(?P<bare>[^\s"']{1,4096})))"""
)
_NAME_PART = re.compile(r"[\w.-]{1,81}")
_QUOTED_PAIR = re.compile(r"""(["'])([\w-]+)=([^"'\n ]* [^"'\n]*)\1""")  # a shell's 'NAME=two words'
_FURTHER_KEYS = re.compile(r"(--api.key)[ =]\S+((?: +\w[\w-]*(?!\S))+)")  # vLLM takes several
_URL_USER = re.compile(r"""://([^\s/:"'[]*)(?::([^\s/"]*|(?![\d{$])[^\s"@]*))?@""")  # a port is no password
_HEADER = re.compile(r"(\b[Bb]earer|\bBasic|(?:^|(?<=: ))Token) ([\w.~+/=-]{8,})")
_ISSUED = re.compile(
    r"(?<![\w-])(?:(?:sk-(?:proj-)?|hf_|gh[opsu]_|nvapi-)[A-Za-z0-9]{30}[\w-]*|AKIA[A-Z0-9]{16})"
)
# A pattern that begins with a look behind is tried at every character, so these are looked for first.
_HEADER_SIGN, _ISSUED_SIGN = re.compile("earer |Basic |Token "), re.compile("sk-|hf_|gh._|nvapi-|AKIA")


class _Secret(NamedTuple):
    name: str  # what stands before it
    value: str


_remembered: frozenset[_Secret] = frozenset()


def remember(settings: Any) -> None:
    """From now on, this process hides the secrets in these mappings, lists and texts."""
    global _remembered
    _remembered |= set(_secrets_in(settings))


def known() -> frozenset[_Secret]:
    return _remembered | _of_environment(tuple(os.environb.items()))


def doubtful_in(settings: Any) -> list[str]:
    """The hidden values that may well be settings, since their names are also ordinary words."""
    return sorted(value for name, value in _secrets_in(settings) if _names_secret(name) is _POSSIBLE_NAME)


def redact(text: str) -> str:
    """Hides the known secrets. One that is an ordinary word is hidden only after its name."""
    return _hidden(text, known())


def redact_output(text: str) -> str:
    """For a log or an error, which may show secrets of its own."""
    return redact_words(_hidden(text, known() | set(_secrets_in_text(text))), known())


def redact_words(text: str, secrets: frozenset[_Secret]) -> str:
    """Hides these everywhere, even those that are ordinary words."""
    text = _hidden(text, secrets)
    for word in {secret.value for secret in secrets if secret.value in text}:
        text = re.sub(rf"(?<![\w.]){re.escape(word)}(?!\.?\w)", MASK, text)
    return text


def redact_source(text: str) -> str:
    """In code, only a quoted value is a secret: any other is an expression."""
    return _hidden(text, known() | set(_secrets_in_text(text, only_quoted=True)))


def redact_record(record: Any) -> Any:
    """A copy of what is in JSON's types. Its structure and its figures stay as they are."""
    secrets = known() | set(_secrets_in(record))

    def copy(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {_hidden(key, secrets): copy(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return [copy(each, name) for each in value]
        if _is_secret(name, value):
            return MASK
        return _hidden(value, secrets) if isinstance(value, str) else value

    return copy(record, "")


def redact_file(path: Path) -> None:
    """Of another program's making. A log is treated as output, and any other file must keep its form."""
    hide, changed = redact_output if path.suffix == ".log" else redact, False
    with path.open("r+b") as file, tempfile.TemporaryFile(dir=path.parent) as clean:
        while block := b"".join(file.readlines(_BLOCK_BYTES)):
            hidden = hide(block.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            changed |= hidden != block
            clean.write(hidden)
        if changed:
            file.seek(0)
            clean.seek(0)
            shutil.copyfileobj(clean, file)
            file.truncate()


@lru_cache(maxsize=1)
def _of_environment(_: object) -> frozenset[_Secret]:
    """The argument only tells when the environment has changed."""
    return frozenset(_secrets_in(os.environ))


def _secrets_in(value: Any, name: str = "") -> Iterator[_Secret]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _secrets_in(each, str(key))
    elif isinstance(value, list | tuple):
        for before, each in zip(["", *value], value, strict=False):
            is_flag = isinstance(before, str) and before.startswith("-")
            yield from _secrets_in(each, before if is_flag else name)
    elif _is_secret(name, value):
        yield _Secret(name, str(value).strip())
    if isinstance(value, str) and not _TEXTS.fullmatch(name):
        yield from _secrets_in_text(value)


def _secrets_in_text(text: str, only_quoted: bool = False) -> Iterator[_Secret]:
    pairs = [(name, value) for _, name, value in _QUOTED_PAIR.findall(text)]
    for name, keys in _FURTHER_KEYS.findall(text):
        pairs += [(name, key) for key in keys.split() if _is_distinctive(key)]
    for found in filter(None, (_PAIR.match(text, start) for start in _starts_of_names(text))):
        name, sign, bare = found["name"], found["sign"].strip(" \t\n\\"), found["bare"]
        if not (sign or name.startswith("-")):
            continue
        kind, said = _names_secret(name), f"{name}{sign}{found['quoted'] or bare}"
        if kind is _POSSIBLE_NAME and (sign == ":" or not bare) and _NAME_OR_FIGURE.fullmatch(said):
            continue
        if not bare:
            pairs.append((name, found["quoted"]))
        elif not only_quoted and (sign or not bare.startswith("--")):
            value = re.split(r"[,;&][\w-]+=", bare)[0].rstrip(",;.)]}\\")  # less the next item of a list
            if sign != ":" or _is_distinctive(value):  # as in "password: required"
                pairs.append((name, value))
    yield from (_Secret(name, value) for name, value in pairs if _is_secret(name, value))
    for user, password in _URL_USER.findall(text):
        if not _NO_SECRET.fullmatch(password) and not re.fullmatch(r"\{.*\}|%s", password):
            yield from (_Secret(f"//{user}", each) for each in (password, unquote(password)))
        elif not password and len(user) >= 20:  # a token in the user's place
            yield _Secret("", user)
    if _HEADER_SIGN.search(text):
        yield from (_Secret(*found) for found in _HEADER.findall(text) if re.search(r"\d|.[A-Z]", found[1]))
    if _ISSUED_SIGN.search(text):
        yield from (_Secret("", key) for key in _ISSUED.findall(text))


def _starts_of_names(text: str) -> Iterator[int]:
    """Of the words that name a secret."""
    lower, backwards = text.replace("İ", "I").lower(), text[::-1]  # only that letter's lower case is longer
    for stem in _STEMS:
        end = 0
        while (at := lower.find(stem, end)) >= 0:
            before, after = _NAME_PART.match(backwards, len(text) - 1 - at), _NAME_PART.match(text, at)
            assert before and after  # both begin with the stem's first letter
            start, end = len(text) - before.end(), after.end()
            if _names_secret(text[start:end]):
                yield start


@lru_cache(maxsize=4096)
def _names_secret(name: str) -> re.Pattern[str] | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if not (any(stem in words for stem in _STEMS) and re.fullmatch(r"\w+", words)):
        return None
    if _ORDINARY_NAME.search(words):
        return None
    return next((pattern for pattern in (_SURE_NAME, _POSSIBLE_NAME) if pattern.search(words)), None)


def _is_secret(name: str, value: Any) -> bool:
    if not (isinstance(value, str | int) and (kind := _names_secret(name))):
        return False
    text = str(value).strip()
    is_path = text.startswith(("/", "./", "~/")) and os.path.lexists(os.path.expanduser(text))  # noqa: PTH111
    if is_path or _NO_SECRET.fullmatch(text):
        return False
    return kind is _SURE_NAME or (_is_distinctive(text) and not re.search(r"\s|^[<\[].*[>\]]$", text))


def _is_distinctive(value: str) -> bool:
    """Whether it could hardly be an ordinary word or number as well."""
    return len(value) >= 16 or (len(value) >= 6 and not re.fullmatch(r"[A-Z]?[a-z]+|[A-Z]+|[\d.]+", value))


def _hidden(text: str, secrets: Iterable[_Secret]) -> str:
    for name, value in sorted(secrets, key=lambda secret: (-len(secret.value), secret)):
        if not _is_distinctive(value):
            if name in text:
                lead = rf"({re.escape(name)}(?:[\\\"' =:]|&#?\w+;){{1,12}})"
                text = re.sub(rf"{lead}{_however_escaped(value)}(?![^\W_])", rf"\1{MASK}", text)
            continue
        for form, run, escapes in _forms(value):
            # The pattern is slow to compile and to search with.
            if run in text or ("\\" in text and any(escape in text for escape in escapes)):
                text = re.sub(_however_escaped(form), MASK, text)
    return text


@cache
def _forms(secret: str) -> list[tuple[str, str, list[str]]]:
    """Itself, its hex and its base64, each with texts of which one is there wherever the form is."""
    forms, data = [secret], secret.encode(errors="replace")
    if len(secret) >= _SHORTEST_ENCODED:
        forms += [data.hex(), data.hex().upper()]
        for start in range(3):  # base64 depends on where in a longer text it starts
            groups = data[start : len(data) - (len(data) - start) % 3]  # those that hold no neighbour's bits
            forms += [encode(groups).decode() for encode in (base64.b64encode, base64.urlsafe_b64encode)]
    runs = {form: max(re.findall("[A-Za-z0-9]*", form), key=len) for form in forms}
    return [
        (form, run, [lead + run[:1].encode().hex()[:1] for lead in ("\\u00", "\\x")])
        for form, run in runs.items()
    ]


@cache
def _however_escaped(secret: str) -> str:
    """A pattern. Each layer of quoting adds backslashes, so any number may stand between two characters."""
    characters = secret.replace("\\", "")
    backslashes = _spellings("\\") + "*"
    return backslashes.join(map(_spellings, characters)) or re.escape(secret)


@cache
def _spellings(character: str) -> str:
    """A pattern for one character, as JSON, Python, a URL, HTML or a shell may write it."""
    code = ord(character)
    names = [name for name, meaning in html5.items() if meaning == character and name.endswith(";")]
    entities = "|".join([f"#0*{code};", f"#[xX]0*(?i:{code:x});", *names])
    percents = "".join(f"%(?:25)*(?i:{byte:02x})" for byte in character.encode(errors="replace"))
    forms = [rf"\\(?i:u{code:04x}|x{code:02x})", percents, f"&(?:amp;)*(?:{entities})"]
    forms += {" ": [r"\+"], "'": [r"""'\\*"'\\*"'"""]}.get(character, [])
    return "(?:" + "|".join([*forms, re.escape(character)]) + ")"
