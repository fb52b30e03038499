"""Checks that the Triton kernels compile for real GPUs, and what they compile to."""

import json
import sys
from collections import defaultdict

import pytest

from tests.support.processes import Command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

pytest.importorskip("triton")

# The shared memory that one program may use, by compute capability. Code for sm_80 also runs on
# sm_86 and sm_89 GPUs, so it is held to their smaller limit.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
# Those of a step of `glm4_moe`, and those that only other families use.
COMMON_KERNELS = {
    "gemm", "sort_choices", "expert_gemm", "sum_experts", "route",
    "store_kv", "attend", "merge_segments",
    "add_norm", "local_argmax", "accept_drafts",
    "fingerprint", "checksum", "process_logits", "sample", "temper", "score_tokens",
}  # fmt: skip
OTHER_KERNELS = {
    "sigmoid_gate", "gated_norm", "causal_conv", "recurrent_scan",
    "norm_and_rope", "update_ring", "compress", "mla_attend", "score_entries", "select_entries",
    "mix_and_project", "read_residuals",
}  # fmt: skip


# The matrix instruction for bfloat16, with N for the rows of the batch where they are part of it.
INSTRUCTIONS = {
    80: "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
    90: "wgmma.mma_async.sync.aligned.m64nNk16.f32.bf16.bf16",
}


@pytest.fixture(
    scope="module",
    params=[
        ("bfloat16", 80, "one"),
        pytest.param(("bfloat16", 80, "all"), marks=pytest.mark.slow),
        pytest.param(("bfloat16", 90, "all"), marks=pytest.mark.slow),
        pytest.param(("float32", 80, "all"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def target(request):
    """The dtype, the compute capability, and whether one family's kernels are compiled or all."""
    return request.param


@pytest.fixture(scope="module")
def compiled(target):
    command = [sys.executable, "-m", "tests.model.kernels.compile_ahead", *target]
    with Command(command) as run:
        assert run.finish(580) == 0
        return [json.loads(line) for line in run.output.splitlines()]


def test_every_kernel_compiles_and_fits_in_shared_memory(compiled, target):
    *_, families = target
    others = OTHER_KERNELS if families == "all" else set()
    assert {record["kernel"] for record in compiled} == COMMON_KERNELS | others
    assert [r for r in compiled if r["shared"] > MAX_SHARED_BYTES[r["capability"]]] == []


def test_both_gemm_shapes_sum_with_the_same_instruction_in_the_same_order(compiled):
    orders = defaultdict(dict)
    for record in compiled:
        if record["kernel"] in ("gemm", "expert_gemm"):
            orders[record["capability"], record["variant"]][record["tile_rows"]] = record["order"]
            wanted = [INSTRUCTIONS[record["capability"]]] if record["dtype"] == "bfloat16" else []
            assert record["order"]["instructions"] == wanted, record
    pairs = {key: shapes for key, shapes in orders.items() if len(shapes) == 2}
    assert {capability for capability, _ in pairs} == {80, 90}
    assert {key: shapes for key, shapes in pairs.items() if shapes[16] != shapes[64]} == {}


def test_the_probe_row_does_not_stop_the_other_rows_from_being_loaded_ahead(compiled):
    loads = {True: [], False: []}
    for record in compiled:
        if record["kernel"] == "expert_gemm" and record["capability"] == 80:
            loads[record["has_probe"]].append(record["pipelined_loads"])
    # The first four are the two GEMMs of the same experts, in each shape.
    assert all(loads[True][:4]) and loads[True][:4] == loads[False][:4]
