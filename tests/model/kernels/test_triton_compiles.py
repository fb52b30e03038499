"""Checks that the Triton kernels compile for real GPUs, and fit in their shared memory."""

import json
import sys

import pytest

from tests.support.processes import Command

pytestmark = pytest.mark.slow

pytest.importorskip("triton")

# The shared memory that one program may use, by compute capability. Code for sm_80 also runs on
# sm_86 and sm_89 GPUs, so it is held to their smaller limit.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
KERNELS = {
    "gemm", "sort_choices", "expert_gemm", "sum_experts", "route",
    "store_kv", "attend", "merge_segments",
    "add_norm", "sigmoid_gate", "gated_norm", "local_argmax", "accept_drafts",
    "fingerprint", "checksum", "process_logits", "sample", "score_tokens",
    "causal_conv", "recurrent_scan",
    "norm_and_rope", "update_ring", "compress", "mla_attend", "score_entries", "select_entries",
    "mix_and_project", "read_residuals",
}  # fmt: skip


@pytest.mark.parametrize(
    ("dtype", "capabilities"),
    [
        ("bfloat16", [80]),
        pytest.param("bfloat16", [90], marks=pytest.mark.extended),
        pytest.param("float32", [80], marks=pytest.mark.extended),
    ],
)
def test_every_kernel_compiles_for_ampere_and_hopper(dtype, capabilities):
    with Command(
        [sys.executable, "-m", "tests.model.kernels.compile_ahead", dtype, *capabilities]
    ) as run:
        assert run.finish(280) == 0
        compiled = [json.loads(line) for line in run.output.splitlines()]
    for capability in capabilities:
        limit = MAX_SHARED_BYTES[capability]
        records = [record for record in compiled if record["capability"] == capability]
        assert {record["kernel"] for record in records} == KERNELS
        assert [record for record in records if record["shared"] > limit] == []
        # The probe row must not stop the compiler from loading the other rows ahead.
        loads = {True: [], False: []}
        for record in records:
            if record["kernel"] == "expert_gemm":
                loads[record["has_probe"]].append(record["pipelined_loads"])
        assert loads[True][:2] == loads[False][:2]
