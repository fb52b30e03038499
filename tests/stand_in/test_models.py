"""Models start, capture and step on the stand-in, under the real CUDA torch and Triton."""

import json
from functools import cache

import pytest

from lockstep.bench.shapes import TINY_SHAPES
from tests.model.kernels import orders_of_sums
from tests.stand_in.cards import A100, B200, H200, PYTHON, needs_stand_in
from tests.support import checkpoints
from tests.support.full_size import DEEPSEEK_R1, DEEPSEEK_V32, QWEN3_30B
from tests.support.processes import Command
from tests.support.weight_formats import FORMATS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), needs_stand_in]

SMALL = {"max_batch_size": 3, "max_seq_len": 700, "max_prefill_tokens": 600}
LAYOUTS = {"one rank": (1, 1), "groups of one": (2, 2), "groups of two": (4, 2)}
# The GEMMs' order is that of the tensor cores, and the others' sums are exact, if they have any.
IN_FIXED_ORDER = {
    "gemm", "expert_gemm", "sort_choices", "sum_experts", "fingerprint", "checksum", "pack_rows",
    "unpack_rows", "local_argmax", "global_argmax", "compare", "pack_shard", "unpack_shards",
}  # fmt: skip
# These are compiled for a rank's own heads. test_triton_compiles.py compares their sums.
BY_HEADS = {
    *orders_of_sums.BY_HEADS,
    "merge_segments",
    "update_ring",
    "split_queries",
    "sigmoid_gate",
    "scale_columns",
}


def drive(runs, card=H200, compiles=False):
    command = [PYTHON, "-m", "tests.stand_in.drive", json.dumps(list(runs.values()))]
    with Command(command, env=card.environment(compiles)) as run:
        assert run.finish(580) == 0
        reports = dict(zip(runs, map(json.loads, run.output.splitlines()), strict=True))
    for name, report in reports.items():
        assert (report["refused"], report["waits"], report["late_compiles"]) == ([], {}, []), name
        assert report["peak_bytes"] <= report["planned_bytes"], name
        assert report["decoding"]["full"]["graphs"] == 2 * ("eager" not in name), name
    return reports


def tiny(family, ranks, groups, **options):
    config = checkpoints.COMMON | checkpoints.FAMILIES[family] | {"model_type": family}
    options = SMALL | {"data_parallel_size": groups, "dtype": "bfloat16"} | options
    return {"config": config, "ranks": ranks, "options": options}


@cache
def families_in(layout):
    return drive({family: tiny(family, *LAYOUTS[layout]) for family in checkpoints.FAMILIES})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_family_steps_with_no_wait_and_no_compile_inside_its_plan(layout):
    assert len(families_in(layout)) > 20


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_kernels_that_round_their_sums_are_the_same_code_on_any_number_of_ranks(family):
    """The compiler chooses the order of a reduction, and may choose another for another variant."""

    def variants(layout, left_out):
        return [each for each in families_in(layout)[family]["variants"] if each[0] not in left_out]

    assert variants("one rank", IN_FIXED_ORDER) == variants("groups of one", IN_FIXED_ORDER)
    left_out = IN_FIXED_ORDER | BY_HEADS | {"cache_latents"}
    assert variants("one rank", left_out) == variants("groups of two", left_out) != []


def test_every_format_and_mode_does():
    runs = {}
    for layout in ("one rank", "groups of one"):
        usual = tiny("qwen3_moe", *LAYOUTS[layout])
        usual["config"] = TINY_SHAPES["qwen3_moe"] | {
            "model_type": "qwen3_moe",
            "max_position_embeddings": 700,
        }
        runs |= {f"{name}, {layout}": usual | {"format": name} for name in FORMATS}
    modes = {
        "eager": {"enforce_eager": True},
        "float32": {"dtype": "float32"},
        "int4 and an FP8 cache": {"quantization": "int4", "kv_cache_dtype": "fp8"},
        "self drafts": {"speculative": "self"},
        "processed logprobs": {"logprobs_mode": "processed_logprobs"},
        "routed experts": {"enable_return_routed_experts": True},
    }
    for family in ("qwen3_next", "deepseek_v3"):
        runs |= {f"{name}, {family}": tiny(family, 2, 1, **each) for name, each in modes.items()}
    runs["routed return"] = tiny("deepseek_v3", 4, 2, expert_return="routed")
    runs["halves"] = tiny("glm_moe_dsa", 2, 2, enable_dbo=True, enable_return_routed_experts=True)
    drive(runs, A100)


def launches(report):
    return max(report["decoding"][load]["launches"] for load in ("one", "full", "long"))


def test_deepseek_at_full_size_in_eight_groups():
    layout = {"ranks": 8, "options": {"data_parallel_size": 8}}
    options = {"data_parallel_size": 32, "speculative": "off", "expert_return": "routed"}
    options["enable_dbo"] = True
    routed = {"config": DEEPSEEK_R1 | {"num_hidden_layers": 8}, "ranks": 32, "options": options}
    reports = drive(
        {
            "R1": {"config": DEEPSEEK_R1} | layout,
            "V3.2": {"config": DEEPSEEK_V32} | layout,
            "routed": routed,
        }
    )
    for name, load in (("R1", "one"), ("routed", "full")):  # The cost model counts no drafts.
        traced = reports[name]["decoding"][load]["launches"]
        assert traced == pytest.approx(reports[name]["counted_launches"], rel=0.1)
    assert 61 * 10 < launches(reports["R1"]) <= 1500
    assert reports["R1"]["decoding"]["one"]["collectives"] == 118
    assert reports["R1"]["decoding"]["one"]["hidden"] == 2 * 58  # The shared experts' GEMMs.
    # In two halves, all but the first and the last few of the kernels run beside a collective.
    halved = reports["routed"]["decoding"]["full"]
    assert halved["hidden"] > 0.6 * halved["launches"]
    assert reports["R1"]["decoding"]["sampled"]["kernels"]["sample"] == 2  # 64 rows, twice.
    assert reports["V3.2"]["peak_bytes"] > 0.98 * reports["V3.2"]["planned_bytes"]


def test_qwen3_at_full_size_with_its_kernels_compiled_for_a_b200():
    (report,) = drive({"Qwen3": {"config": QWEN3_30B, "ranks": 2}}, B200, compiles=True).values()
    # Splitting the heads adds a gather to each layer, with a launch before it and one after.
    assert 48 * 12 < launches(report) <= 550 + 2 * 48
    assert launches(report) == pytest.approx(report["counted_launches"], rel=0.1)
    assert report["decoding"]["one"]["collectives"] == 2 * 48 + 1
