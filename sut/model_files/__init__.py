"""A model as the user named it: its configuration, tokenizer and weight files."""

import contextlib
import json
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import Any

from qsl import InputError
from qsl.files import user_path
from sut.model_files.facts import first_float, named_dtype, stretched_context, types_in_file, types_on_hub
from sut.model_files.gguf import HOW_TO_RUN, unpacked
from sut.model_files.tokenizer import load_tokenizer

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_MODELOPT_FILE = "hf_quant_config.json"  # where ModelOpt may state its quantisation instead
_ONLY_TOP_FOLDER = ["*/*", "consolidated*"]  # repositories repeat their weights in other layouts


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def gated_steps(model: str) -> str:
    return (
        f"Accept the terms at https://huggingface.co/{model}, wait for the owner's approval, and run "
        "`hf auth login` with a token of that account."
    )


def _why_unavailable(model: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"is gated. {gated_steps(model)}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision on the hub. Check --revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "is no local folder, and the hub has no model of that name. "
            "Check its spelling; a private or gated model needs `hf auth login`."
        )
    return f"is no local folder, is not in the cache and could not be downloaded: {first_line(error)}"


class ModelFiles:
    """`name` is a hub id, a folder, a config.json or a GGUF file. Files are downloaded only when needed."""

    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name, self.revision, self.trust_remote_code = name, revision, trust_remote_code
        path = user_path(name)
        self.is_local = path.exists()
        if not self.is_local and name.startswith((".", "/", "~")):
            raise InputError(f"The model {name} does not exist.")
        if self.is_local and revision:
            raise InputError(f"--revision is for a model on the hub, and {name} is a local one.")
        self.gguf = path.absolute() if path.is_file() and path.suffix == ".gguf" else None
        if path.is_file() and path.suffix not in (".json", ".gguf"):
            raise InputError(f"{name} is a file. Give the model's folder, or its hub id.")
        if self.is_local:
            self.folder = unpacked(self.gguf) if self.gguf else path if path.is_dir() else path.parent
            self.name = str(path.absolute())  # results are read from other folders too
        else:
            self.folder = self._download(_SMALL_FILES + ["*.py"] * trust_remote_code, show_progress=False)
            self.revision = self.folder.name  # the weights must come from the same commit
        self._config_file = path if path.is_file() and not self.gguf else self.folder / "config.json"

    def __reduce__(self) -> tuple[type, tuple[str, str | None, bool]]:
        """Another process, perhaps on another machine, finds its own copy of the same commit."""
        return ModelFiles, (self.name, self.revision, self.trust_remote_code)

    def _download(self, patterns: list[str], show_progress: bool) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        class Hidden(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})

        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=patterns,
                ignore_patterns=_ONLY_TOP_FOLDER,
                tqdm_class=None if show_progress else Hidden,
            )
            return Path(folder)
        except Exception as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> InputError:
        revision = f" at {self.revision}" if self.revision else ""
        return InputError(f"The model {self.name}{revision} {_why_unavailable(self.name, error)}")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json as it is written. Reading this takes no time, whereas `config` imports transformers."""
        if not self._config_file.is_file():
            raise InputError(f"The model {self.name} has no config.json.{self._gguf_advice}")
        settings = self._json(self._config_file.name)
        if not settings.get("quantization_config") and (self.folder / _MODELOPT_FILE).is_file():
            stated = self._json(_MODELOPT_FILE)
            # Without an algorithm it has quantised at most the KV cache.
            if not isinstance(nested := stated.get("quantization", stated), dict) or nested.get("quant_algo"):
                settings["quantization_config"] = {"quant_method": "modelopt"} | stated
        return settings

    @cached_property
    def config(self) -> Any:
        """transformers' reading of config.json."""
        from transformers import AutoConfig, __version__

        self.settings  # noqa: B018  Names a file that is missing or is no JSON.
        try:
            # A model's own code is found only from its folder.
            source = self.folder if self._config_file.name == "config.json" else self._config_file
            config = AutoConfig.from_pretrained(source, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise self._error(f"{self._config_file} cannot be used", error) from error
        # transformers 4 ignores the key that version 5 saves, and would run with its default RoPE.
        if __version__.startswith("4.") and (rope := dict(getattr(config, "rope_parameters", None) or {})):
            if "rope_theta" not in rope:
                raise InputError(f"The rope_parameters in {self._config_file} need transformers 5.")
            config.rope_theta = rope.pop("rope_theta")
            config.rope_scaling = None if rope.get("rope_type", "default") == "default" else rope
        return config

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @property
    def has_chat_template(self) -> bool:
        if (self.folder / "chat_template.jinja").is_file():
            return True
        settings = "tokenizer_config.json"
        return (self.folder / settings).is_file() and bool(self._json(settings).get("chat_template"))

    @cached_property
    def tokenizer(self) -> Any:
        # Without its files transformers builds an empty tokenizer, which would decode every answer as "".
        if not self.has_tokenizer:
            raise InputError(
                f"The model {self.name} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}."
                + self._gguf_advice
            )
        try:
            return load_tokenizer(self.folder, self.trust_remote_code)
        except Exception as error:
            raise self._error(f"The tokenizer of {self.name} cannot be loaded", error) from error

    @property
    def text_settings(self) -> dict[str, Any]:
        """A model that also reads images keeps those of its language model apart."""
        nested = self.settings.get("text_config")
        return nested if isinstance(nested, dict) else self.settings

    def _text_setting(self, key: str, *aliases: str, kind: type | UnionType = int) -> Any:
        """Only transformers knows each model type's default for a key that the file omits."""
        stated = self.text_settings
        for name in (key, *aliases):
            if name in stated and isinstance(stated[name], kind):
                return stated[name]
        return getattr(self.config.get_text_config(), key, None)

    @property
    def vocab_size(self) -> int:
        if (size := self._text_setting("vocab_size")) is None:
            raise InputError(f"The model {self.name} has no vocab_size, so it is no language model.")
        return size

    @property
    def context(self) -> int | None:
        """The most tokens of a prompt with its answer."""
        stated = self._text_setting("max_position_embeddings", "n_positions", "max_seq_len")
        return stated and stretched_context(stated, self.text_settings)

    @cached_property
    def stored_dtype(self) -> str:
        """As config.json names it or else, as in transformers, that of the weights themselves."""
        if named := named_dtype(self.settings) or named_dtype(self.text_settings):
            return named
        with contextlib.suppress(InputError):  # a config may have no weights, and loading names damaged ones
            return self._dtype_of_weights()
        return "float32"

    def _dtype_of_weights(self) -> str:
        """That of the first unquantised tensor."""
        name = self._checkpoint
        first = name if (self.folder / name).is_file() else next(iter(self._shards(name)), name)
        return first_float(self._types_in(first).values()) or "float32"

    def _types_in(self, file: str) -> dict[str, object]:
        if (self.folder / file).is_file():
            return types_in_file(self.folder / file)
        return {} if self.is_local else types_on_hub(self.name, file, self.revision)

    @property
    def tensor_names(self) -> list[str]:
        """Finding them neither reads nor downloads any weights."""
        name = self._checkpoint
        listed = {} if (self.folder / name).is_file() else self._weight_map(name)
        return list(listed or self._types_in(name))

    @cached_property
    def eos(self) -> frozenset[int]:
        """Every id that ends an output. For a chat model, only its tokenizer may name the end of a turn."""
        listed = [stated := self.settings.get("eos_token_id"), self._tokenizers_eos()]
        # A server may run a type of model that transformers does not know, and so has no default for.
        if stated is None or "eos_token_id" in self.text_settings:
            listed.append(self._text_setting("eos_token_id", kind=int | list | None))
        if (self.folder / "generation_config.json").is_file():
            listed.append(self._json("generation_config.json").get("eos_token_id"))
        ids = [token for entry in listed for token in (entry if isinstance(entry, list) else [entry])]
        if strays := [token for token in ids if not isinstance(token, int | None)]:
            raise InputError(
                f"The model {self.name} has {strays[0]!r} as an eos_token_id, which is no token id."
            )
        return frozenset(token for token in ids if token is not None)

    def _tokenizers_eos(self) -> int | None:
        """Read from the tokenizer's files where they say it, since loading it imports transformers."""
        stated: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            stated |= self._json(name) if (self.folder / name).is_file() else {}
        token = stated.get("eos_token")
        if not isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
            return None
        for token_id, added in (stated.get("added_tokens_decoder") or {}).items():
            if added.get("content") == text:
                return int(token_id)
        if (self.folder / "tokenizer.json").is_file():
            whole = self._json("tokenizer.json")
            ids = {added.get("content"): added.get("id") for added in whole.get("added_tokens") or ()}
            if text in ids:
                return ids[text]
            if isinstance(vocabulary := (whole.get("model") or {}).get("vocab"), dict):
                return vocabulary.get(text)
        with contextlib.suppress(InputError):  # a run on tokens needs no tokenizer that loads
            return self.tokenizer.eos_token_id
        return None

    @property
    def has_safetensors(self) -> bool:
        return self._checkpoint == _SAFETENSORS

    def check_weights(self) -> None:
        """Refuses a model without weights, or a folder that lacks some, and downloads none."""
        if self._checkpoint and self.is_local:
            self.weight_files  # noqa: B018

    @cached_property
    def weight_files(self) -> list[Path]:
        """The checkpoint's files, downloaded if need be."""
        name = self._checkpoint
        if not self.is_local and not (self.folder / name).is_file():
            self._download([name.replace(".", "*.") + "*"], show_progress=True)
        shards = [name] if (self.folder / name).is_file() else self._shards(name) or [name]
        if missing := [shard for shard in shards if not (self.folder / shard).is_file()]:
            raise InputError(f"The model {self.name} lacks the weight files {', '.join(missing)}.")
        return [self.folder / shard for shard in shards]

    @cached_property
    def _checkpoint(self) -> str:
        """The weight file's name, which shards are named after too. Safetensors are preferred."""
        for name in (_SAFETENSORS, _PICKLED):
            if self._is_here(name) or (not self.is_local and self._is_on_hub(name)):
                return name
        raise InputError(
            f"The model {self.name} has no weights: no {_SAFETENSORS} or {_PICKLED}. "
            "To measure speed without them, `sut run`, `sut bench` and `sut sweep` take --random-weights."
            + self._gguf_advice
        )

    @property
    def _gguf_advice(self) -> str:
        has_any = any(self.folder.glob("*.gguf")) or "gguf" in self.name.lower()
        return f" {HOW_TO_RUN}" if has_any else ""

    def _is_here(self, name: str) -> bool:
        return (self.folder / name).is_file() or bool(self._shards(name))

    def _shards(self, name: str) -> list[str]:
        return sorted(set(self._weight_map(name).values()))

    def _weight_map(self, name: str) -> dict[str, str]:
        index = f"{name}.index.json"
        return self._json(index).get("weight_map", {}) if (self.folder / index).is_file() else {}

    def _is_on_hub(self, name: str) -> bool:
        from huggingface_hub import file_exists

        try:
            return file_exists(self.name, name, revision=self.revision)
        except Exception as error:
            if self._is_here(_PICKLED):  # without a network, what is in the cache will do
                return False
            raise self._unavailable(error) from error

    def _error(self, what: str, error: Exception) -> InputError:
        if "trust_remote_code" in str(error):
            return InputError(
                f"The model {self.name} needs its own code. To run that code, add --trust-remote-code."
            )
        return InputError(f"{what}: {first_line(error)}")

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.folder / name} is not a JSON object: {error}") from error
