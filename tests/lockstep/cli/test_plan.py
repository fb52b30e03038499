"""The `lockstep plan` command."""

import json
import re

import pytest

from lockstep.cli import main
from lockstep.cli.arguments import build_parser
from ranks.preflight.breakdown import MemoryBreakdown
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


@pytest.mark.slow
def test_the_command_plans_from_the_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    options = ["--ranks", 4, "--device-memory", "80GiB", "--port", 8001]
    with Command([*LOCKSTEP, "plan", tmp_path, *options]) as run:
        assert run.finish() == 0
        assert all(re.search(rf"^{name} +\d", run.output, re.M) for name in MemoryBreakdown._fields)
        assert re.search(r"^weights +39\.\d\d GiB  #{22,23}$", run.output, re.M)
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


def test_a_quantised_config_is_held_against_free_memory(plan):
    status, text = plan(
        "--device-memory 80GiB", QWEN | {"quantization_config": {"quant_method": "fp8"}}
    )
    assert status == 0
    assert "free before loading" in text and "they count as 0" in text


def test_a_config_that_cannot_be_planned_exits_with_2(plan):
    status, text = plan("", {"model_type": "llama"})
    assert (status, "'llama' is not supported" in text) == (2, True)
