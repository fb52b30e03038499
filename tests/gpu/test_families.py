"""Every family on one GPU: its logits against transformers, and its bits however it is run."""

import pytest

from lockstep.model.kernels.types import KnownAnswers
from lockstep.model.records import find_all
from lockstep.ranks.runner.cuda_graphs import CudaGraphRunner
from lockstep.scheduler.request import Request
from tests.gpu.gpus import DEVICE, ON_GPU, needs_device
from tests.support.checkpoints import FAMILIES, assert_agrees
from tests.support.damaged_caches import assert_each_cache_is_checked
from tests.support.operands import recomputed
from tests.support.rig import Rig, alone, prompt, varied, workload

pytestmark = [needs_device, pytest.mark.parametrize("family", FAMILIES)]


def test_logits_and_tokens_agree_with_transformers(tiny_of, family):
    """The longest prompt passes every window, every indexer's top-k, and a segment of keys."""
    requests = [Request(str(length), prompt(length, seed=length), 20) for length in (1, 18, 520)]
    answers = Rig(tiny_of(family), device=DEVICE, max_prefill_tokens=200).run(requests)
    assert_agrees(tiny_of(family), requests, answers, tolerance=5e-4)


def test_batches_chunks_drafts_and_graphs_change_no_bit(tiny_of, family):
    folder = str(tiny_of(family))
    rig = varied(folder, "bfloat16", "everything", device=DEVICE)
    assert isinstance(rig.executor.runner, CudaGraphRunner) == ON_GPU
    assert rig.bits(workload()) == alone(folder, "bfloat16", device=DEVICE, enforce_eager=True)
    # A tolerance that is too tight for this card would cost time, and nothing else would show it.
    known = find_all(KnownAnswers, rig.executor.runner.decoder.stack)
    assert [each.answers.shape for each in known if recomputed(each.alarm)] == []


def test_every_cache_and_state_is_checked(tiny_of, family):
    options = {"enable_prefix_caching": False, "async_scheduling": False, "dtype": "bfloat16"}
    assert_each_cache_is_checked(Rig(tiny_of(family), device=DEVICE, **options))
