import json
import sys

import pytest

from tests.support.processes import Command

pytest.importorskip("triton")

# The most that one program may use. Code for sm_80 is held to what sm_86 and sm_89 cards have.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
KERNELS = {
    "product", "dispatch", "expert_product", "combine", "rotate_and_store", "attend",
    "merge_segments", "add_norm", "route", "best", "fingerprint", "judge", "gate", "gated_norm",
    "convolve", "scan", "turn", "keep", "compress", "attend_latent", "index_scores",
    "best_entries", "mix_and_project", "read_streams",
}  # fmt: skip


@pytest.mark.parametrize(
    ("dtype", "capabilities"),
    [
        ("bfloat16", [80]),
        pytest.param("bfloat16", [90], marks=pytest.mark.slow),
        pytest.param("float32", [80], marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_for_ampere_and_hopper(dtype, capabilities):
    with Command(
        [sys.executable, "-m", "tests.model.kernels.compile_ahead", dtype, *capabilities]
    ) as run:
        assert run.finish(280) == 0
        compiled = [json.loads(line) for line in run.output.splitlines()]
    for capability in capabilities:
        most = SHARED_BYTES[capability]
        mine = [record for record in compiled if record["capability"] == capability]
        assert {record["kernel"] for record in mine} == KERNELS
        assert [record for record in mine if record["shared"] > most] == []
