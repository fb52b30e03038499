"""Checks that the Triton kernels compile for real GPUs, and what they compile to."""

import json
import pkgutil
import re
import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import pytest

from lockstep.model.kernels.gpu import triton as kernel_folder
from tests.support.idle_compiler import TARGETS
from tests.support.processes import Command
from tests.support.weight_formats import FORMATS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TENSOR_MEMORY_COLUMNS = 512
# The matrix instruction for bfloat16, with N for the rows of the batch where they are part of it.
INSTRUCTIONS = dict.fromkeys(
    (80, 89, 120), "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
) | {
    90: "wgmma.mma_async.sync.aligned.m64nNk16.f32.bf16.bf16",
    100: "tcgen05.mma.cta_group::1.kind::f16",
}
# The instructions of single warps that an H100 issues in a second, at the most.
ISSUE_RATE = 132 * 4 * 1.755e9


@cache
def compiled(dtype, capability):
    command = [sys.executable, "-m", "tests.model.kernels.compile_ahead", dtype, capability]
    with Command(command) as run:
        assert run.finish(580) == 0
        records = [json.loads(line) for line in run.output.splitlines()]
    return [
        record | {part: Counter(record[part]) for part in ("loop", "check")} for record in records
    ]


def launched_kernels():
    """Name every kernel that the back end's source launches."""
    folder = Path(kernel_folder.__path__[0])
    defined = {
        name
        for module in pkgutil.iter_modules([folder])
        for name in re.findall(r"^def (\w+)", (folder / f"{module.name}.py").read_text(), re.M)
    }
    launching = "".join(path.read_text() for path in folder.parent.glob("*.py"))
    return defined & set(re.findall(r"launch\w*\(\s*\w+\.(\w+),", launching))


def on_hopper(*kernels):
    return [record for record in compiled("bfloat16", 90) if record["kernel"] in kernels]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_kernel_compiles_and_fits_the_card(target):
    records = compiled(*target)
    assert {record["kernel"] for record in records} == launched_kernels()
    assert [record for record in records if record["spare_shared_bytes"] < 0] == []
    assert max(record["tensor_memory"] for record in records) <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize("capability", INSTRUCTIONS)
def test_all_gemm_shapes_sum_with_the_same_instruction_in_the_same_order(capability):
    orders = defaultdict(list)
    for record in compiled("bfloat16", capability):
        if "gemm" in record["kernel"]:
            orders[record["kernel"], record["name"]].append(record["order"])
            assert record["order"]["instructions"] == [INSTRUCTIONS[capability]], record
    assert min(map(len, orders.values())) == 3
    assert {key: own for key, own in orders.items() if own.count(own[0]) < len(own)} == {}


def test_instruction_issue_lets_a_small_batch_read_every_format_fast_enough():
    ceilings = defaultdict(list)
    for record in on_hopper("gemm", "expert_gemm"):
        sizes, weight_format = record["sizes"], FORMATS.get(record["name"].partition(",")[0])
        if sizes["TILE_ROWS"] == 16:
            bits = weight_format.values.bits if weight_format else 16
            step_bytes = sizes["TILE_COLUMNS"] * sizes["TILE_K"] * bits / 8
            ceilings[bits].append(
                step_bytes * ISSUE_RATE / record["warps"] / record["loop"].total()
            )
    assert min(ceilings[16]) > 15e12 and min(ceilings[8]) > 4.8e12 and min(ceilings[4]) > 3e12


def test_the_larger_gemm_shapes_keep_to_their_budgets_of_instructions():
    for record in on_hopper("gemm", "expert_gemm"):
        if record["sizes"]["TILE_ROWS"] > 16:
            assert 0 < record["loop"].total() < (230 if record["name"] == "plain" else 600), record


def test_attention_keeps_to_its_budgets_of_instructions():
    by_name = {(r["kernel"], r["name"]): r for r in on_hopper("attend", "mla_attend")}
    latent = by_name["mla_attend", "deepseek_v3"]
    # DeepSeek-R1 has 61 layers of 128 heads. This is a step of 64 rows with 4,096 keys each.
    tiles = 61 * 64 * 128 * 4096 / latent["sizes"]["TILE_HEADS"] / latent["sizes"]["TILE_KEYS"]
    assert 0 < tiles * latent["warps"] * latent["loop"].total() / ISSUE_RATE < 5.2e-3
    assert latent["loop"]["HGMMA"] == 44  # Only the product with RoPE's part is computed twice.
    assert 0 < by_name["attend", "glm4_moe"]["loop"].total() < 820
    assert max(record["loop"].total() for record in by_name.values()) < 2050


def test_checking_a_cache_adds_at_most_a_third_to_the_turns_that_do_it():
    records = [each for each in on_hopper("attend", "mla_attend") if each["check"]]
    assert {each["name"] for each in records} >= {"glm4_moe", "deepseek_v3", "deepseek_v4"}
    assert [each for each in records if 3 * each["check"].total() > each["loop"].total()] == []


def test_weights_scales_rows_and_keys_are_all_loaded_ahead():
    loops = [r for r in on_hopper("gemm", "expert_gemm", "attend") if "FP8 cache" not in r["name"]]
    assert [r for r in loops if r["loop"]["LDG"] or not r["loop"]["LDGSTS"]] == []
    (latent,) = (each for each in on_hopper("mla_attend") if each["name"] == "deepseek_v3")
    assert latent["loop"]["LDGSTS"] >= 18 and latent["loop"]["LDG"] <= 1  # That is of the sums.


def test_main_loops_hardly_spill_on_hopper_nor_attention_on_sm_120():
    records = compiled("bfloat16", 90) + [
        r for r in compiled("bfloat16", 120) if r["kernel"] == "attend"
    ]
    for record in records:
        # Latent attention, and heads of over 128 values, have few registers left for their checks.
        is_tight = record["kernel"] == "mla_attend" or record["name"] == "mimo_v2_flash"
        allowed = 0.045 * record["loop"].total() if is_tight else 0
        assert record["loop"]["LDL"] + record["loop"]["STL"] <= allowed, record


def test_a_rank_with_fewer_heads_orders_its_sums_as_one_with_all_does():
    runs = "glm4_moe:1,16", "qwen3_next:1,8", "deepseek_v3:1,8"
    with Command([sys.executable, "-m", "tests.model.kernels.orders_of_sums", *runs]) as run:
        assert run.finish() == 0
        sums = [json.loads(line)["sums"] for line in run.output.splitlines()]
    assert sums[0::2] == sums[1::2] and len(sums) == 6
    assert all(layouts for each in sums for layouts in each.values())
