"""Keys and passwords reach no file, and all else stays as it was. Every key here is made up."""

import base64
import html
import json
import os
import random
import re
import shlex
import string
import sys
from urllib.parse import quote, quote_plus

import pytest

from sut import redaction
from sut.records.storage import json_line, json_text, write_whole
from sut.redaction import redact, redact_file, redact_output, redact_source, remember
from sut.system.programs import KeptProgram

KEY = "made-up-0f8e2b7d"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", frozenset())
    for name in [name for name in os.environ if redaction._names_secret(name)]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "settings",
    [
        {"sut_option": {"apiKey": KEY}},
        {"sut_option": {"vendor_token": KEY}},
        {"sut_option": {"header": f"Authorization: Bearer {KEY}"}},
        {"args": ["--api-key", KEY]},
        f"AWS_SECRET_ACCESS_KEY={KEY} serve",
        f"docker run --env=HF_TOKEN={KEY} image",
        f"sh -c 'serve --key \"{KEY}\"'",
        f"""--extra '{{"auth": {{"password": "{KEY}"}}}}'""",
        f"--store redis://:{KEY}@localhost/0",
        f"https://example.com/a?sv=1&sig={KEY}&b=2",
        f"Server=db;Pwd={KEY};Port=5",
        f"serve --api-key first-made-up {KEY} --port 1",
        f"serve --api-key \\\n  {KEY}",
        f"serve -H 'authorization: bearer {KEY}'",
        {"sut_option": {"Authorization": f"Token {KEY}"}},
        f"API_KEY_PROD={KEY} serve",
        f"HF_TOKEN_READ={KEY} serve",
        f"redis://me@example.com:{KEY}@localhost",
    ],
)
def test_a_secret_that_was_given_is_hidden_anywhere(settings):
    remember(settings)
    assert redact(f"It said {KEY}, twice.") == "It said REDACTED, twice."


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=128 tokenizer=org/name-7b --tokenizer-mode slow --max-num-batched-tokens 8192",
        "eos_token=<|eot_id|> pad_token_id=128001 token=10 key=value cache_key=run-17-a use_auth_token=true",
        "--api-key --verbose --ssl-keyfile server.pem api_key=None api_key=${SUT_API_KEY}",
        "ssh://git@example.com/a http://localhost:8000/@me password: required. Basic authentication",
        f"SSH_KEY={__file__}",
        "BUILDKITE_STEP_KEY=llama3.1-8b SONAR_PROJECT_KEY=llm-sut API_KEY_HEADER=X-Api-Key --no-auth org/7b",
        "Unexpected key: model.layers.0.weight and time per token: 12.5ms http://localhost:{port}/@me",
    ],
)
def test_harmless_settings_stay_readable(text):
    remember(text)
    assert redact_output(text) == json.loads(json_text({"launch": text}))["launch"] == text


@pytest.mark.parametrize(
    "quoted",
    [
        str,
        repr,
        json.dumps,
        shlex.quote,
        lambda text: json.dumps(json.dumps(repr(text))),
        lambda text: json.dumps(text).replace("/", "\\/").replace("<", "\\u003c"),
        lambda text: "".join(f"\\u{ord(character):04X}" for character in text),
        quote_plus,
        lambda text: quote(quote(text)),
        html.escape,
        lambda text: text.encode().hex(),
        *(lambda text, n=n: base64.b64encode(f"{'x' * n}{text}!".encode()).decode() for n in range(3)),
    ],
)
def test_the_key_is_hidden_however_it_is_quoted(monkeypatch, quoted):
    monkeypatch.setenv("SUT_API_KEY", key := "sk-\"0f\\8e'/2b <7d&%z")
    assert re.fullmatch(r"Bad key \S{0,6}REDACTED\S{0,8}, sorry\.", redact(f"Bad key {quoted(key)}, sorry."))


@pytest.mark.parametrize("password", ["valid", "accuracy", "128", "a"])
def test_a_password_that_is_an_ordinary_word_costs_no_figure(password, tmp_path):
    record = {"status": "valid", "mode": "accuracy", "samples": 128, "out": "/a/128"}
    remember(
        given := {"password": password, "launch": f"serve --password {password} db://me:{password}@host"}
    )
    write_whole(path := tmp_path / "result.json", json_text(record | given))
    hidden = {"password": "REDACTED", "launch": "serve --password REDACTED db://me:REDACTED@host"}
    assert json.loads(path.read_text()) == record | hidden
    assert redact_output(f"refused {password}.") == "refused REDACTED."


def test_any_key_leaves_valid_json_and_the_same_figures(monkeypatch, tmp_path):
    draw = random.Random(0)
    for _ in range(30):
        key = "k7" + "".join(draw.choices(string.ascii_letters + string.punctuation + "é", k=12)) + "z"
        monkeypatch.setenv("DB_PASSWORD", key)
        record = {"rate": draw.random(), "notes": [f"<{key}>"], "backend": {key: 1}}
        write_whole(path := tmp_path / "result.json", json_text(record))
        assert json.loads(path.read_text()) == record | {"notes": ["<REDACTED>"], "backend": {"REDACTED": 1}}


def test_a_password_of_several_words_is_hidden_whole():
    remember("docker run -e 'DB_PASSWORD=two made-up words' image")
    assert redact("It is two made-up words.") == "It is REDACTED."


def test_an_answer_about_passwords_is_kept():
    answer = {"answer": "password = 'letmein1'\nurl = 'ftp://me:letmein1@host'"}
    answer["why"] = "AssertionError, at assert valid(password='letmein1')"
    assert json.loads(json_line(answer)) == answer


def test_a_log_loses_secrets_that_nobody_gave_us(tmp_path):
    (log := tmp_path / "server.log").write_bytes(b"\xff Namespace(api_key='%s', port=1)\r\n" % KEY.encode())
    redact_file(log)
    assert log.read_bytes() == b"\xff Namespace(api_key='REDACTED', port=1)\r\n"


def test_code_loses_its_literal_keys_alone():
    code = 'API_KEY = "%s"\npassword = os.environ["DB_PASSWORD"]\nurl = f"db://{user}:{password}@host"\n'
    code += 'ids = batch.get(key="input_ids")\n'
    assert redact_source(code % KEY) == code % "REDACTED"


def test_a_password_with_a_slash_is_hidden_in_its_url():
    assert redact_output("amqp://me:made/up+7@host/a") == "amqp://me:REDACTED@host/a"


def test_a_flag_in_a_sentence_costs_at_most_the_next_word():
    assert redact_output("Give --api-key to it, to go on.").endswith(" it, to go on.")


def test_a_programs_log_never_holds_a_known_key(tmp_path):
    remember({"api_key": KEY, "password": "sesame"})
    script = (
        f"import os, time; os.write(1, b'{KEY[:9]}'); time.sleep(0.1); os.write(2, b'{KEY[9:]}\\nsesame')"
    )
    program = KeptProgram([sys.executable, "-c", script], {}, log := tmp_path / "log")
    assert (program.exit_code(60), log.read_text()) == (0, "REDACTED\nREDACTED")
    program.end()


@pytest.mark.parametrize(
    "name",
    [
        "DB_PASSWORD",
        "passphrase",
        "clientSecret",
        "x-api-key",
        "HF_TOKEN",
        "pwd",
        "pw",
        "GITHUB_PAT",
        "Authorization",
        "credentials",
        "Cookie",
        "X-Amz-Signature",
        "hft",
    ],
)
@pytest.mark.parametrize("before", ["", "İİ tokens=3 ", "key" * 60 + " "])
def test_each_name_is_found_wherever_it_stands_in_a_log(name, before):
    assert redaction.redact_output(f"{before}{name}=q7Zr4mW9") == f"{before}{name}=REDACTED"
