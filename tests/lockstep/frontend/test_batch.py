"""Batch jobs: reading the input, protecting the output, and resuming after a kill."""

import json

import pytest

from lockstep.frontend.batch.files import InputLine, OutputFile, read_input
from scheduler.request import Request
from tests.support.processes import LOCKSTEP, Command, torchrun, wait_for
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
    assert list(read_input(path)) == [
        InputLine(1, "é", "/v1/completions", {"prompt": "a\u2028b\x85c"}),
        InputLine(2, "b", "/v1/completions", {"prompt": "d"}),
    ]


def test_an_output_that_is_not_ours_is_left_alone(tmp_path):
    (source := tmp_path / "in").write_text(CLEAN)
    (notes := tmp_path / "notes").write_text("my notes")
    with pytest.raises(ValueError, match=r"line 1 of .* is not a result"):
        OutputFile(notes, source)
    with pytest.raises(ValueError, match="same file"):
        OutputFile(source, source)
    assert (notes.read_text(), source.read_text()) == ("my notes", CLEAN)
    first = OutputFile(tmp_path / "out", source)
    with pytest.raises(ValueError, match="another job"):
        OutputFile(tmp_path / "out", source)
    assert InputLine(1, "b") not in first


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
