import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def card():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA card, and torch sees none")
