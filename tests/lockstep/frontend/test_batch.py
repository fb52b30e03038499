"""Batch jobs: reading the input, protecting the output, and resuming after a kill."""

import json
import os
import resource
import shutil

import pytest

from lockstep.frontend.batch.input_file import InputLine, read_input
from lockstep.frontend.batch.output_file import OutputFile
from lockstep.scheduler.request import Request
from tests.support.checkpoints import edit, retrained
from tests.support.processes import FRONT_END, LOCKSTEP, Command, torchrun, wait_for
from tests.support.rig import Rig, prompt


def request(name, **body):
    line = {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(line, ensure_ascii=False)


CLEAN = request("é", prompt="a\u2028b\x85c") + "\n" + request("b", prompt="d") + "\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\ufeff").encode(),
        ("\n\n" + CLEAN.rstrip("\n")).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    (path := tmp_path / "in").write_bytes(saved)
    assert [(each.number, each.custom_id, each.url, each.body) for each in read_input(path)] == [
        (1, "é", "/v1/completions", {"prompt": "a\u2028b\x85c"}),
        (2, "b", "/v1/completions", {"prompt": "d"}),
    ]


def test_an_output_that_is_not_ours_is_left_alone(tmp_path):
    (source := tmp_path / "in").write_text(CLEAN)
    (notes := tmp_path / "notes").write_text("my notes")
    with pytest.raises(ValueError, match=r"line 1 of .* is not a result"):
        OutputFile(notes, source, "m")
    with pytest.raises(ValueError, match="same file"):
        OutputFile(source, source, "m")
    assert (notes.read_text(), source.read_text()) == ("my notes", CLEAN)
    first = OutputFile(tmp_path / "out", source, "m")
    with pytest.raises(ValueError, match="another job"):
        OutputFile(tmp_path / "out", source, "m")
    assert InputLine(1, 1, "b").key not in first


@pytest.fixture
def path(tmp_path):
    (tmp_path / "in").touch()
    return tmp_path / "out"


def reopen(path, checkpoint="m"):
    return OutputFile(str(path), str(path.with_name("in")), checkpoint)


def records_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def old_record(number, custom_id, error=None):
    """Return a record as releases without the field `checkpoint` wrote it."""
    response = None if error else {"status_code": 200, "request_id": "r", "body": {"model": "old"}}
    record = {"id": f"batch_req_{number}", "custom_id": custom_id}
    record |= {"response": response, "error": error and {"code": error, "message": ""}}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def test_nothing_is_written_after_the_disk_was_full(path):
    output = reopen(path)
    output.append(InputLine(1, 1, "a"), {}, None, "digest")
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) + 30, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: .*out"):
            output.append(InputLine(2, 2, "b"), {"text": "x" * 20_000}, None, "digest")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(OSError, match="File too large"):
        output.append(InputLine(3, 3, "c"), {}, None, "digest")
    assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.replace(shutil.copy(path, path.with_name("new")), path), "replaced"),
        (lambda path: path.unlink(), "moved or deleted"),
        (lambda path: path.write_bytes(b""), "changed by another program"),
        (lambda path: path.write_bytes(2 * path.read_bytes()), "changed by another program"),
    ],
)
def test_an_output_that_changes_under_the_job_is_an_error(path, change, message):
    output = reopen(path)
    output.append(InputLine(1, 1, "a"), {}, None, "digest")
    change(path)
    with pytest.raises(OSError, match=message):
        output.sync()
    with pytest.raises(OSError, match=message):
        output.append(InputLine(2, 2, "b"), {}, None, "digest")


@pytest.mark.parametrize("cut", [3, 40, -1])
def test_a_file_that_an_earlier_release_broke_in_the_middle_resumes(path, cut):
    a, b, c, d = (old_record(number, name) for number, name in enumerate("abcd", 1))
    path.write_bytes(a + b[:cut] + c + d)
    output = reopen(path)
    assert [InputLine(0, 0, name).key in output for name in "abcd"] == [True, False, False, True]
    assert path.read_bytes() == a + d
    assert (output.other_names(["new"]), output.other_names(["new", "old"])) == (["old"], [])


def test_only_the_errors_to_retry_leave_the_file_and_it_stays_ours(path):
    kept = old_record(1, "good") + old_record(2, "not in the input", "queue_full")
    target = path.with_name("target")
    target.write_bytes(old_record(3, "bad", "not_finite") + kept + old_record(4, None, "invalid"))
    target.chmod(0o640)
    path.symlink_to(target)
    output, bad = reopen(path), InputLine(3, 3, "bad")
    assert output.has_error(bad.key)
    output.drop_errors({bad.key, InputLine(1, 1, "good").key})
    assert bad.key not in output
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (kept, 0o640)
    assert sorted(each.name for each in path.parent.iterdir()) == ["in", "out", "target"]
    with pytest.raises(ValueError, match="another job"):
        reopen(path)
    output.append(bad, {}, None, "digest")
    assert records_in(target)[-1]["custom_id"] == "bad"


def run_job(model, path, *more):
    """Run a job to its end. Returns its exit status, and its log's lines of JSON."""
    options = f"-i {path.with_name('in')} -o {path} --model {model} --device cpu --log-format json"
    with Command([*LOCKSTEP, "generate", *options.split(), *more]) as run:
        return run.finish(), run.events()


def released_record(number, custom_id, checkpoint, error=None):
    """Return a record as releases with `checkpoint`, but without the digests, wrote it."""
    return (
        old_record(number, custom_id, error)[:-2] + b',"checkpoint":"%s"}\n' % checkpoint.encode()
    )


@pytest.mark.slow
def test_older_results_resume_and_errors_are_retried_on_request(granite, path):
    lines = (request(name, prompt="a", max_tokens=1) for name in "abcd")
    path.with_name("in").write_text("\n".join(lines))
    kept = old_record(1, "a") + released_record(2, "b", str(granite))
    path.write_bytes(kept + released_record(3, "c", "other/model", "not_finite"))
    status, events = run_job(granite, path, "--retry-errors")
    (ended,) = (line for line in events if line["event"] == "job ended")
    assert (status, *(ended[key] for key in ("resumed", "new", "errors"))) == (0, 2, 2, 0)
    assert [line["earlier"] for line in events if "earlier" in line] == [["old"]]
    assert path.read_bytes().startswith(kept)
    assert sorted(record["custom_id"] for record in records_in(path)) == [*"abcd"]


@pytest.mark.slow
def test_a_job_does_not_resume_with_a_changed_line_or_other_weights(granite, path, tmp_path):
    model, source = retrained(granite, tmp_path / "model"), path.with_name("in")
    lines = [request(name, prompt=name, max_tokens=1) for name in "abc"]
    source.write_text("\n".join(lines[:2]))
    assert run_job(model, path)[0] == 0
    answered = path.read_bytes()

    def refusal():
        status, events = run_job(model, path)
        assert (status, path.read_bytes()) == (1, answered)
        return next(line["event"] for line in events if line["level"] == "error")

    source.write_text("\n\n".join([lines[0], request("b", prompt="B", max_tokens=1), lines[2]]))
    assert f"line 3 of {source} has changed since it was answered" in refusal()
    source.write_text("\n".join(lines))
    moved = shutil.copytree(model, tmp_path / "the same weights")
    edit(model, lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert f"line 1 of {source} was answered by other weights" in refusal()
    assert run_job(moved.rename(tmp_path / "moved"), path, "--ranks", "2")[0] == 0
    assert len(records_in(path)) == 3


def test_a_released_record_of_another_model_is_a_conflict_and_a_respaced_line_is_not(path):
    path.write_bytes(released_record(1, "a", "other/model"))
    line = InputLine(1, 1, "a", "/v1/completions", {"prompt": "a", "n": 1})
    assert "as other/model" in reopen(path).conflict(line, "digest")
    path.unlink()
    reopen(path).append(line, {}, None, "digest")
    line.body = {"n": 1, "prompt": "a", "seed": None}
    assert reopen(path).conflict(line, "digest") is None


@pytest.mark.slow
@pytest.mark.parametrize("message", ["File too large", "was replaced"])
def test_a_job_that_loses_its_output_fails_and_then_resumes(granite, path, message):
    source, count = path.with_name("in"), 200
    body = {"prompt": "a", "max_tokens": 30, "ignore_eos": True, "logprobs": 20}
    source.write_text("\n".join(request(str(number), **body) for number in range(count)))
    options = f"generate -i {source} -o {path} --model {granite} --device cpu --max-batch-size 2"
    with Command([*LOCKSTEP, *options.split()]) as run:
        wait_for(lambda: path.exists() and path.read_bytes().count(b"\n") > 5, 100)
        if message == "was replaced":
            os.replace(shutil.copy(path, path.with_name("copy")), path)
        else:
            limit = path.stat().st_size + 50_000
            run.child(FRONT_END).rlimit(resource.RLIMIT_FSIZE, (limit, limit))
        assert run.finish() == 1
        assert message in run.log
        assert "Traceback" not in run.log
    with Command([*LOCKSTEP, *options.split()]) as run:
        assert run.finish() == 0
    assert sorted(int(record["custom_id"]) for record in records_in(path)) == list(range(count))


@pytest.mark.slow
def test_a_killed_job_resumes_without_losing_or_repeating_a_result(granite, tmp_path):
    count, source, output = 60, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    settings = {"max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
    good = [request(str(n), prompt=prompt(5, seed=n), **settings).encode() for n in range(count)]
    bad = [
        b"{oops",
        b'"\xff"',
        good[0],
        request("empty", prompt="").encode(),
        b'{"custom_id": "x"}',
    ]
    source.write_bytes(b"\n".join([good[0], *bad, *good[1:]]))
    options = f"generate -i {source} -o {output} --model {granite} --device cpu --force-greedy"
    options = [*options.split(), "--max-batch-size", 2, "--max-queue-size", 0]

    with Command([*LOCKSTEP, *options]) as first:
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 10, 100)
        first.track_descendants()
        first.process.kill()
        first.finish()
    kept = output.read_bytes()
    assert kept.count(b"\n") < count
    output.write_bytes(kept + b'{"id":"batch_req_60","custom_id":"54","resp')
    with Command([*torchrun(2), "-m", "lockstep", *options]) as second:
        assert second.finish() == 0
        assert "65/65" in second.log
        assert "errors=5" in second.log
        assert "--retry-errors" in second.log
        assert "another model" not in second.log

    assert output.read_bytes().startswith(kept)
    records = [json.loads(line) for line in output.read_text().split("\n")[:-1]]
    assert sorted(record["id"] for record in records) == sorted(
        f"batch_req_{n + 1}" for n in range(65)
    )
    errors = {
        record["id"][10:]: record["error"]["message"] for record in records if record["error"]
    }
    causes = {
        "2": "Line 2: It is not",
        "3": "Line 3",
        "4": "earlier line",
        "5": "empty",
        "6": "`url`",
    }
    assert errors.keys() == causes.keys()
    assert all(cause in errors[number] for number, cause in causes.items())
    expected = Rig(granite).run([Request(str(n), prompt(5, seed=n), 40) for n in range(count)])
    for record in (record for record in records if not record["error"]):
        (choice,) = record["response"]["body"]["choices"]
        assert choice["token_ids"] == expected[record["custom_id"]].tokens
