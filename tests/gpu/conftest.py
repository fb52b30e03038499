import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def release_memory():
    """A rig is held by a cycle, and many workers share one GPU."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
