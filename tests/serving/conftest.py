import shutil
from contextlib import contextmanager

import openai
import pytest

import sut
from tests.commands.conftest import TEMPLATE


@pytest.fixture(scope="session")
def chat_model(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("served") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def serving(chat_model, tmp_path_factory):
    """Starts a server, with an `openai` client as its `client`."""

    @contextmanager
    def start(device, key="none", **options):
        device = device if device in ("cpu", "auto") or ":" in device else f"tests.serving.backends:{device}"
        defaults = {"model": chat_model, "served_model_name": "m", "out": tmp_path_factory.mktemp("out")}
        with (
            sut.serve(sut.ServeOptions(device=device, port=0, **defaults | options)) as server,
            openai.OpenAI(
                base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60
            ) as server.client,
        ):
            yield server

    return start
