import shutil

import pytest

# The word-level tokenizer knows only w0 to w210, so the template's own marks are such words.
TEMPLATE = (
    "{% for message in messages %}{{ 'w3' if message.role == 'user' else 'w4' }} {{ message.content }} "
    "{% endfor %}w4{% if enable_thinking is false %} w5{% endif %}"
)


@pytest.fixture(scope="session")
def tiny_chat(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
