"""The `lockstep plan` command."""

import json
import re
import shutil

import pytest

from lockstep.cli import main
from lockstep.cli.arguments import build_parser
from lockstep.model.loading.checkpoint import INDEX_FILE
from lockstep.ranks.preflight.breakdown import MemoryBreakdown
from lockstep.ranks.preflight.units import format_bytes
from lockstep.ranks.startup import affinity
from tests.support.mock_hub import sharded
from tests.support.processes import LOCKSTEP, Command

QWEN = {"model_type": "qwen3_next", "max_position_embeddings": 262144, "rope_theta": 10**7}


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """Return a function that runs the command in this process, for its status and output."""
    monkeypatch.setattr(main.logs, "configure", lambda settings: None)

    def run(line, config=QWEN):
        (tmp_path / "config.json").write_text(json.dumps(config))
        parser = build_parser()
        status = main._run(parser, parser.parse_args(["plan", str(tmp_path), *line.split()]))
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in line else out + err

    return run


def test_a_host_with_several_numa_nodes_is_told_to_start_a_rank_for_each(plan, monkeypatch):
    monkeypatch.setattr(affinity, "own_cores", lambda: [affinity.Core(n, (n,)) for n in (0, 1)])
    lines = "--device cpu", "--device cpu --ranks 2", "--device-memory 80GiB"
    assert ["2 NUMA nodes" in plan(line)[1] for line in lines] == [True, False, False]


@pytest.mark.slow
def test_the_command_plans_from_the_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    options = ["--ranks", 4, "--device-memory", "80GiB", "--port", 8001]
    with Command([*LOCKSTEP, "plan", tmp_path, *options]) as run:
        assert run.finish() == 0
        assert all(re.search(rf"^{name} +\d", run.output, re.M) for name in MemoryBreakdown._fields)
        assert re.search(r"^weights +38\.\d\d GiB  #{21,22}$", run.output, re.M)
        assert "trusts config.json" in run.output


def test_json_has_the_same_fields_whether_or_not_it_fits(plan):
    line = "--ranks 4 --device-memory 80GiB --json --max-batch-size 256 --ssm-decode-ring-slots 1"
    status, refused = plan(line)
    assert (status, refused["fits"], refused["ring_slots"]) == (1, False, 1)
    assert list(refused["terms"]) == list(MemoryBreakdown._fields)
    assert refused["suggestions"]
    for flags in refused["suggestions"]:
        status, fitting = plan(f"{line} {flags}")
        assert (status, fitting["fits"], fitting.keys()) == (0, True, refused.keys())
        assert sum(fitting["terms"].values()) <= 0.95 * 80 * 2**30


def test_an_index_shows_an_mtp_head_that_the_config_does_not_announce(plan, tmp_path):
    line = "--ranks 4 --device-memory 80GiB"
    assert "4 by lookup" in plan(line)[1]
    index = {"weight_map": {"mtp.fc.weight": "model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "1 by mtp" in plan(line)[1]


@pytest.mark.parametrize(
    ("line", "step"), [("", 1), ("--max-batch-size auto", 1), ("--nnodes 2 --master-addr a", 2)]
)
@pytest.mark.slow
def test_the_least_number_of_ranks_fits_and_fewer_do_not(plan, line, step):
    line = f"--device-memory 48GiB --max-seq-len 8192 {line}"
    status, refused = plan(f"{line} --json")
    least = refused["min_ranks"]
    assert status == 1 and least % step == 0
    assert plan(f"{line} --ranks {least - step}")[0] == 1
    for ranks in (least, 2 * least):
        status, text = plan(f"{line} --ranks {ranks}")
        assert status == 0
        assert f"ranks of 48.00 GiB that fits is {least}, with a context of 8192" in text


def test_quantised_weights_count_before_they_are_downloaded(plan):
    line = "--device-memory 24GiB --json"
    status, fp8 = plan(line, QWEN | {"quantization_config": {"quant_method": "fp8"}})
    assert (status, fp8["fits"]) == (1, False)
    assert fp8["terms"]["weights"] / plan(line)[1]["terms"]["weights"] == pytest.approx(0.52, 0.02)


def test_it_says_why_no_number_of_ranks_would_do(plan):
    status, fields = plan("--device-memory 3GiB --json", QWEN | {"num_experts": 16})
    assert (status, fields["min_ranks"]) == (1, None)
    why = r"No number of ranks of 3.00 GiB .* With 16, .* each has [\d.]+ GiB of weights.* needs"
    assert re.match(why, fields["notes"][-1])


def test_the_size_is_checked_against_the_indexs(plan, granite, tmp_path):
    config = json.loads((granite / "config.json").read_text())
    index = json.loads((granite / INDEX_FILE).read_text())
    true_size = index["metadata"]["total_size"]

    def warnings(total_size, options="", **more_tensors):
        changed = {"metadata": {"total_size": total_size}}
        changed["weight_map"] = index["weight_map"] | more_tensors
        (tmp_path / INDEX_FILE).write_text(json.dumps(changed))
        return plan(f"--device-memory 8GiB --json {options}", config)[1]["warnings"]

    assert not warnings(true_size)
    assert not warnings(true_size, "--dtype bfloat16 --quantization int8")
    assert not warnings(2 * true_size, **{"model.visual.pos_embed.weight": "vision.safetensors"})
    assert not warnings("unknown")
    for wrong in (true_size * 9 // 10, true_size * 11 // 10):
        (warning,) = warnings(wrong)
        assert f"gives a total_size of {format_bytes(wrong)}" in warning


def test_the_headers_are_used_if_the_shards_that_are_read_are_here(plan, glm, tmp_path):
    folder = sharded(glm, tmp_path / "sharded")
    (folder / "mtp.safetensors").unlink()
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config, line = json.loads((folder / "config.json").read_text()), "--device-memory 8GiB"
    assert "trusts config.json" not in plan(f"{line} --speculative off", config)[1]
    assert "trusts config.json" in plan(f"{line} --speculative mtp", config)[1]


def test_a_config_that_cannot_be_planned_exits_with_2(plan):
    status, text = plan("", {"model_type": "gpt2"})
    assert (status, "'gpt2' is not supported" in text) == (2, True)


def test_attention_groups_add_up_their_caches(plan):
    line = "--ranks 4 --device-memory 80GiB --max-seq-len 131072 --json"
    _, one = plan(f"{line} --max-batch-size 32")
    _, four = plan(f"{line} --max-batch-size 8 -dp 4")
    assert (one["data_parallel_size"], four["data_parallel_size"]) == (1, 4)
    # This model has two KV heads, so each rank of one group holds half of every token.
    per_group = four["terms"]["kv"] / (2 * one["terms"]["kv"] / one["kv_tokens"])
    assert four["kv_tokens"] == pytest.approx(4 * per_group)
    assert four["kv_tokens"] > 1.6 * one["kv_tokens"]
    _, two = plan(f"{line} --max-batch-size 16 -dp 2")
    flags = "--data-parallel-size 2 --max-batch-size 16"
    advice = f"With {flags} the KV caches would hold {two['kv_tokens']} tokens"
    assert any(note.startswith(advice) for note in one["notes"])


def test_a_batch_that_is_too_large_for_one_group_is_offered_more(plan):
    line = "--ranks 4 --device-memory 80GiB --kernels torch"  # Each rank has all of attention.
    status, text = plan(f"{line} --max-batch-size 96")
    assert status == 1 and "  --data-parallel-size 2 --max-batch-size 48\n" in text
    assert plan(f"{line} --data-parallel-size 2 --max-batch-size 48")[0] == 0


def test_redundant_experts_are_planned_or_refused_with_the_cause(plan):
    line = "--ranks 4 --device-memory 80GiB"
    plain, copied = (plan(f"{line} --json --num-redundant-experts {n}")[1] for n in (0, 8))
    one_expert = 48 * 3 * 2048 * 512 * 2
    assert copied["terms"]["weights"] - plain["terms"]["weights"] == 2 * one_expert
    status, text = plan(f"{line} --num-redundant-experts 1537")
    assert status == 2 and "1536 would already put each of the 512 experts on each" in text
    status, text = plan(f"{line} --num-redundant-experts 1", {"model_type": "llama"})
    assert status == 2 and "not for a dense model" in text


QWEN3_235B = {
    "model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94, "head_dim": 128,
    "num_attention_heads": 64, "num_key_value_heads": 4, "moe_intermediate_size": 1536,
    "vocab_size": 151936, "max_position_embeddings": 40960,
}  # fmt: skip


def test_four_ranks_hold_four_times_the_cache_unless_they_keep_replicas(plan):
    def tokens_per_byte(options):
        _, fields = plan(f"--device-memory 640GiB --json {options}", QWEN3_235B)
        return fields["kv_tokens"] / fields["terms"]["kv"]

    layouts = "", "-tp 4", "-tp 4 --attention-replicas 2", "-tp 4 --attention-replicas 4"
    one, *others = map(tokens_per_byte, layouts)
    assert [each / one for each in others] == pytest.approx([4, 2, 1])


def test_replicas_must_divide_a_group(plan):
    status, text = plan("--device-memory 80GiB -tp 6 -dp 2 --attention-replicas 4")
    assert (
        status == 2
        and "the 6 rank(s) of an attention group. These values would: 1, 2, 3, 6" in text
    )


@pytest.mark.slow
def test_a_card_by_name_ranks_the_layouts_that_fit(plan):
    line = "--card h100 --ranks 8 --max-seq-len 8192"
    _, fields = plan(f"{line} --json", QWEN3_235B)
    layouts = fields["layouts"]
    rates = [each["predicted_tokens_per_second"] for each in layouts]
    assert rates == sorted(rates, reverse=True) and len(layouts) > 1
    for each in layouts:
        _, own = plan(f"{line} --json -dp {each['data_parallel_size']}", QWEN3_235B)
        assert own["fits"] and own["kv_tokens"] == each["kv_tokens"]
        assert each["data_parallel_size"] * each["tensor_parallel_size"] == 8
    assert 8 not in [each["data_parallel_size"] for each in layouts]  # Whole attention is too much.
    text = plan(line, QWEN3_235B)[1]
    assert "The rates are predictions" in text
    assert f"For throughput use -dp {layouts[0]['data_parallel_size']} -tp" in text
    assert "No number of attention groups fits." in plan("--card L4 --ranks 2", QWEN3_235B)[1]
