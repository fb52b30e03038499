"""Runs the real Triton kernels on a CPU, through Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.kernels.selector import choose_kernels
from lockstep.scheduler.request import Request
from tests.support import latent_operands, operands
from tests.support.checkpoints import assert_agrees
from tests.support.kernel_contract import KernelContract, assert_close
from tests.support.rig import Rig, prompt
from tests.support.selection import needs

pytest.importorskip("triton", minversion="3.7")
interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = [
    pytest.mark.slow,
    needs("a machine without a GPU", not torch.cuda.is_available()),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def faster_interpreter(monkeypatch):
    """Spare the interpreter two costs that change no result.

    It patches `triton.language` anew at each call of a device function, though once in a launch is
    enough for each module. And it works out whether every integer operation overflows, but asserts
    that only when debugging.
    """
    function, patched_modules = interpreter.InterpretedFunction, set()
    launch, patch_and_call = function.run, function.__call__

    def run(self, *arguments, **options):
        patched_modules.clear()
        return launch(self, *arguments, **options)

    def call(self, *arguments, **options):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*arguments, **options)
        patched_modules.add(self.fn.__module__)
        return patch_and_call(self, *arguments, **options)

    monkeypatch.setattr(function, "run", run)
    monkeypatch.setattr(function, "__call__", call)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


class TestInterpreted(KernelContract):
    # The interpreter is slow, so these sizes only just reach a second row tile and key segment.
    # The slice takes the small batches' GEMM shape, and the whole batch takes the other.
    num_rows = 67
    row_slices = ((60, 7),)
    chunk_sizes = ()
    long_context = 300
    mla_context = 30
    recurrent_sizes = ((1, 20, 2, 17),)
    tries_every_cut = False
    num_draws = 3
    flips = 1
    sums_bytes = False

    @pytest.fixture
    def ops(self):
        return choose_kernels("triton", CPU, torch.float32, 1)


def test_an_expert_with_a_full_small_tile_of_rows_checks_its_answers_in_a_second():
    ops = choose_kernels("triton", CPU, torch.float32, 1)
    weights = list(map(operands.host_weight, operands.normal(3, 20, 20)))
    plain, wrong = ops.pack_experts(range(1), lambda _: weights), torch.zeros(1, dtype=torch.int64)
    checked = replace(plain, down=with_known_answers(plain.down, ops.dtype, wrong))
    x, ids, scales = operands.normal(17, 20), torch.zeros(17, 1).int(), torch.ones(17, 1)
    sorted_batch = ops.experts(x, ids, scales, checked)
    assert ops.experts(x[:16], ids[:16], scales[:16], checked).equal(sorted_batch[:16])
    assert not wrong
    checked.down.data[0, 0, 0] += 1
    ops.experts(x[:16], ids[:16], scales[:16], checked)
    assert wrong


@pytest.mark.parametrize(
    "run",
    [
        partial(operands.linear, rows=slice(9), in_features=96, formats=(8, 0, 4)),
        partial(operands.experts, rows=slice(9)),
        partial(operands.add_norm, rows=slice(9)),
        partial(operands.attention, heads=operands.ATTENTION_CONFIGS[0], block_size=16, chunk=70),
        partial(latent_operands.compressed_attention, chunk=9, length=9, ratio=4),
    ],
)
def test_bfloat16_agrees_too(run):
    ops = choose_kernels("triton", CPU, torch.bfloat16, 1)
    assert_close(ops, run(ops), run(TorchKernels(CPU, torch.bfloat16)))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("qwen", "snapshot", marks=pytest.mark.slow),
        pytest.param("v3", "snapshot", marks=pytest.mark.slow),
        ("v4", "replay"),
    ],
)
def test_a_whole_model_with_drafts_agrees_with_transformers(request, name, mode):
    folder, requests = request.getfixturevalue(name), [Request("r", prompt(3), 4)]
    options = {"speculative": "mtp", "num_drafts": 1, "ssm_rollback_mode": mode, "max_seq_len": 16}
    assert_agrees(folder, requests, Rig(folder, kernels="triton", **options).run(requests), 2e-4)
