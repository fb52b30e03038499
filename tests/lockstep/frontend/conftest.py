import pytest

from tests.support.scripted import ScriptedServer, text_model
from tests.support.templates import TEMPLATES


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A front end with the key "key", whose model writes calls as Qwen3-Coder does."""
    template = TEMPLATES["qwen3_coder"].replace("assistant:<think>", "assistant:")
    with ScriptedServer(*text_model(tmp_path_factory.mktemp("text"), template), "key") as server:
        yield server
