"""Recording steps, writing flight records, and reading them with `lockstep explain`."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest

from lockstep.cli.explain import explain
from lockstep.collectives.order import Kind, Phase, Tag
from lockstep.config import MonitorConfig
from lockstep.monitor import flight_records
from lockstep.ranks.runner.slot_table import SlotTable
from lockstep.ranks.tracing.flight_recorder import HEADER_BYTES, FlightRecorder
from lockstep.scheduler.request import Request
from lockstep.scheduler.step_plan import StepPlan
from tests.support.fake_ranks import scheduler_config
from tests.support.rig import Rig

STORED = Path(__file__).with_name("flights-format-1")
SECRET_TOKENS = [497, 498, 499]


@pytest.fixture(scope="module")
def recorded(granite):
    """The recorded steps of one request, and the tokens of its answer."""
    rig = Rig(granite)
    answer = rig.run([Request("r", SECRET_TOKENS, 40)])["r"]
    return rig.executor._recorder.steps(), answer.tokens


def write_record(folder, steps, rank=0, mismatch=None, run="run", **options):
    """Write one of three ranks' flight records, and return its path."""
    header = flight_records.FlightRecord(
        flight_records.FORMAT, run, rank, 3, "a cause", mismatch, "somewhere"
    )
    flight_records.write(header, steps, "key", MonitorConfig(flight_dir=str(folder), **options))
    return max(folder.glob(f"*rank{rank}.json"))


def test_the_ring_gives_back_the_newest_steps_whole():
    rng, recorder, sizes = random.Random(0), FlightRecorder(bytearray(HEADER_BYTES + 8000)), []
    for step in range(1500):
        sizes.append(200 if step % 100 == 50 else rng.randrange(9))
        recorder.collective(Tag(step, Phase.ANNOUNCE, Kind.BROADCAST, 0))
        recorder.plan(SlotTable(scheduler_config()).begin(StepPlan(step)))
        for size in range(sizes[-1]):
            recorder.collective(Tag(step, Phase.VERIFY, Kind.SUM, size))
        kept = recorder.steps()
        assert len(kept) >= min(step % 50, 5)
        assert [each.plan.step for each in kept] == list(range(step + 1 - len(kept), step + 1))
        for each in kept:
            assert [tag.size for tag in each.collectives] == list(range(sizes[each.plan.step]))


def test_a_record_holds_token_ids_only_when_asked(recorded, tmp_path):
    steps, answer = recorded
    path = write_record(tmp_path, steps, mismatch=3)
    assert path.stat().st_mode & 0o777 == 0o600
    plain = json.loads(path.read_text())["steps"]
    assert [step["step"] for step in plain] == [0, 1, 2, 3]
    assert "token_ids" not in path.read_text()
    assert all(isinstance(step["verdicts"][0]["next_token"], str) for step in plain)
    path = write_record(tmp_path, steps, mismatch=3, flight_tokens=True)
    with_tokens = json.loads(path.read_text())["steps"]
    assert with_tokens[1]["plan"][0]["token_ids"] == SECRET_TOKENS
    assert [step["verdicts"][0]["next_token"] for step in with_tokens[1:]] == answer[:3]


def test_only_the_newest_records_are_kept(recorded, tmp_path):
    (notes := tmp_path / "notes.json").write_text("mine")
    for step in range(25):
        write_record(tmp_path, recorded[0], mismatch=step)
    assert len(list(tmp_path.iterdir())) == flight_records.MAX_FILES_PER_RANK + 1
    assert notes.exists()
    assert "step000000005" in min(tmp_path.iterdir()).name


def cut_short(step):
    step.update(collectives=step["collectives"][:1], verdicts=None)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda step: None, "No difference in the 32 recorded steps"),
        (lambda step: step.update(plan_digest="x"), "step 40: rank 0 had another plan than rank 1"),
        (lambda step: step["collectives"].pop(0), "step 40: rank 0 (ran|did not reach)"),
        (cut_short, "step 40: rank 0 did not reach collective 2, the sum of"),
        (
            lambda step: step["verdicts"][0].update(position=0),
            "step 40: rank 0 differs from rank 1 in position .0 against 42., for request r",
        ),
    ],
)
def test_explain_names_the_rank_outside_the_majority(recorded, tmp_path, capsys, change, pattern):
    path, *_ = (write_record(tmp_path, recorded[0], rank) for rank in range(3))
    record = json.loads(path.read_text())
    change(record["steps"][-1])
    path.write_text(json.dumps(record))
    assert explain([tmp_path]) == 0
    assert re.search(pattern, capsys.readouterr().out)


def test_explain_says_what_it_cannot_read_and_goes_on(tmp_path, capsys):
    assert explain([tmp_path]) == 1
    assert "there is no flight record in" in capsys.readouterr().err
    shutil.copy(min(STORED.iterdir()), tmp_path)
    for rank, text in enumerate([b'{"format": 2}', b'{"format": 1', b"\xff", b"[" * 10**6]):
        (tmp_path / f"flight-x-rank{rank}.json").write_bytes(text)
    assert explain([tmp_path, tmp_path / "absent"]) == 1
    output = capsys.readouterr()
    assert "No record from rank 1" in output.out
    assert output.err.count("cannot read") == 5
    assert "it has format 2" in output.err


def test_records_of_format_1_open(capsys):
    assert explain([STORED]) == 0
    assert "First difference in step 2: rank 1 differs from rank 0 in next_token" in (
        capsys.readouterr().out
    )
