import os
import shutil
import signal
from functools import cache

import pytest
import structlog
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before transformers imports Triton.

from lockstep.frontend.tools.deepseek import DeepSeek
from lockstep.frontend.tools.dsml import Dsml
from lockstep.frontend.tools.glm import Glm
from tests.support import checkpoints, dflash, interpreter

pytest_plugins = ["tests.support.selection", "tests.support.idle_compiler"]

# A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)
structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("info"))


@pytest.fixture(autouse=True)
def faster_interpreter(request, monkeypatch):
    if "triton" in request.node.nodeid and "TRITON_INTERPRET" in os.environ:
        interpreter.speed_up(monkeypatch.setattr)


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return checkpoints.build("granitemoe", tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    return checkpoints.build("glm4_moe", tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return checkpoints.build("qwen3_next", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def qwen35(tmp_path_factory):
    return checkpoints.build("qwen3_5_moe_text", tmp_path_factory.mktemp("qwen35-"))


@pytest.fixture(scope="session")
def mamba(tmp_path_factory):
    return checkpoints.build("granitemoehybrid", tmp_path_factory.mktemp("mamba"))


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return checkpoints.build("qwen3_moe", tmp_path_factory.mktemp("plain-qwen"))


@pytest.fixture(scope="session")
def v3(tmp_path_factory):
    return checkpoints.build("deepseek_v3", tmp_path_factory.mktemp("v3-"))


@pytest.fixture(scope="session")
def v4(tmp_path_factory):
    return checkpoints.build("deepseek_v4", tmp_path_factory.mktemp("v4-"))


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """A function that returns the tiny checkpoint of a `model_type`."""
    return cache(lambda family: checkpoints.build(family, tmp_path_factory.mktemp(f"{family}-")))


@pytest.fixture(params=["granite", "glm", "qwen", "mamba", "v3", "v4"])
def tiny(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["qwen", "mamba"])
def hybrid(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def thinker(glm, tmp_path_factory):
    """The tiny GLM, with tokens for thinking (258 and 259) and for calls."""
    folder = shutil.copytree(glm, tmp_path_factory.mktemp("thinker") / "glm")
    checkpoints.save_tokenizer(
        folder,
        [
            "<think>",
            "</think>",
            *Glm("").special_tokens,
            *DeepSeek.special_tokens,
            *Dsml.special_tokens,
        ],
    )
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 1], "top_k": 1}')
    return folder


@pytest.fixture(scope="session")
def looper(qwen, tmp_path_factory):
    """The tiny Qwen3-Next, which often loops, with a hundred more tokens that end a sentence."""
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("looper") / "qwen")
    checkpoints.save_tokenizer(folder, [f"s{number}." for number in range(100)])
    return folder


@pytest.fixture(scope="session")
def draft(granite, tmp_path_factory):
    """A DFlash model. All the tiny models have its width."""
    return dflash.build(granite, tmp_path_factory.mktemp("draft"))
