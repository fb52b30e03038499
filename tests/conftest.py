import os

import pytest
import structlog
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before transformers imports Triton.

from tests.support import checkpoints

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("info"))


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return checkpoints.build("granitemoe", tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    return checkpoints.build("glm4_moe", tmp_path_factory.mktemp("glm"))


@pytest.fixture(params=["granite", "glm"])
def tiny(request):
    return request.getfixturevalue(request.param)
