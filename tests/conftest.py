import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before transformers imports Triton.

from tests.support import checkpoints


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return checkpoints.build("granitemoe", tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    return checkpoints.build("glm4_moe", tmp_path_factory.mktemp("glm"))


@pytest.fixture(params=["granite", "glm"])
def tiny(request):
    return request.getfixturevalue(request.param)
