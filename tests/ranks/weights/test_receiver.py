"""What a rank refuses of a trainer's tensors, before it reads any."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.trainer_group import TrainerGroup
from lockstep.model.errors import ModelError
from lockstep.ranks.weights.receiver import TensorReceiver
from lockstep.scheduler.commands import JoinTrainer, TensorSpec

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [("float32", "b has 104 bytes, and the memory plan has room for 100"), ("int3", "unknown")],
)
def test_a_tensor_that_is_too_large_or_of_no_known_type_is_named(dtype, cause, tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    receiver = TensorReceiver(RankInfo(), CPU, 100, 20, lambda: None)
    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(TrainerGroup, ("127.0.0.1", store.port), 0, 2, CPU, 20)
        receiver.join(JoinTrainer("127.0.0.1", store.port, 1, 2, None, None))
        trainer.result(30)
    tensors = [TensorSpec("a", "float32", [25]), TensorSpec("b", dtype, [2, 13])]
    with pytest.raises(ModelError, match=cause):
        receiver.receive(tensors, tmp_path / "staged")
    assert not (tmp_path / "staged").exists()
