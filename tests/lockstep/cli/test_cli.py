"""Parsing and validating the command line, and `lockstep generate` with one prompt."""

import re

import pytest
from transformers import AutoTokenizer

from lockstep.cli.arguments import build_parser, options_from
from lockstep.cli.shared_flags import TOOL_CALL_PARSERS
from lockstep.frontend.tools import DEFAULT_TOOL_FORMATS, TOOL_FORMATS
from lockstep.model.families import FAMILIES
from lockstep.ranks.options import Drill
from tests.support.processes import LOCKSTEP, Command
from tests.support.rig import plain_tokens
from tests.surface.internals import run_command


def options(line):
    return options_from(build_parser().parse_args(["serve", *line.split()]))


def test_vllms_names_mean_the_same():
    vllm = options("m --max-model-len 9 --max-num-seqs 3 --max-num-batched-tokens 5")
    assert vllm == options("m --max-seq-len 9 --max-batch-size 3 --max-prefill-tokens 5")
    assert (vllm.max_seq_len, vllm.max_batch_size, vllm.max_prefill_tokens) == (9, 3, 5)


def test_every_tool_format_can_be_named_and_every_default_is_for_a_family():
    assert set(TOOL_CALL_PARSERS) == TOOL_FORMATS.keys() >= set(DEFAULT_TOOL_FORMATS.values())
    assert DEFAULT_TOOL_FORMATS.keys() <= FAMILIES.keys()


def test_sizes_and_drills_are_parsed():
    assert options("--kv-cache-memory-bytes 1.5GiB").kv_cache_memory_bytes == 3 << 29
    assert options("--drill state:1:2").drill == (Drill("state", 1, 2),)


@pytest.mark.parametrize(
    "line",
    ["--ranks 0", "--drill token:1:0", "--drill x:1:1", "--step-timeout nan", "--port 70000"],
)
def test_a_bad_value_is_named(line, capsys):
    with pytest.raises(SystemExit):
        options(line)
    assert re.search(rf"argument {line.split()[0]}\S*: expected", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --nnodes 2", "needs --master-addr"),
        ("serve --nnodes 2 --node-rank 2", "must be below --nnodes 2"),
        ("serve --nnodes 2 --ranks 3", "a multiple of 2"),
        ("serve --speculative dflash", "needs --draft-model"),
        ("serve --speculative mtp --draft-model d", "cannot go with --speculative mtp"),
        ("serve --draft-model d --dflash-gamma 3 --num-drafts 2", "give one"),
        ("bench --url u --suite int8", "--url goes only with"),
        ("bench --gguf g", "as do --ik-bin and --gguf"),
        ("bench --suite peers --ik-bin d", "--ik-bin needs --gguf"),
        ("bench --suite peers --gguf-q4 g", "--gguf-q4 goes with --ik-bin"),
        ("bench --ik-bin d --gguf g", "is for the peers, long and width suites"),
        ("bench --vllm v", "is for the peers and front-end suites"),
        ("bench --formats int4", "is for the limit and tolerances suites"),
        ("bench --suite limit --packed-dir d", "--packed-dir goes with --formats"),
        ("bench --api-key k", "--api-key goes with --url"),
        ("generate Hi --retry-errors", "--retry-errors goes with --input"),
        ("bench --suite speed --plot a.svg", "draws the latency suite"),
    ],
)
def test_options_that_do_not_go_together_are_named(line, message, capsys):
    with pytest.raises(SystemExit):
        run_command(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_generate_works_beside_a_users_own_model_py(granite, tmp_path):
    for name in ("model.py", "scheduler.py", "ranks.py", "collectives.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    options = f"--model {granite} --raw --max-tokens 12 --ranks 2 --device cpu"
    with Command([*LOCKSTEP, "generate", "Once upon", *options.split()], cwd=tmp_path) as run:
        assert run.finish() == 0
        tokenizer = AutoTokenizer.from_pretrained(granite)
        tokens = plain_tokens(granite, tokenizer.encode("Once upon"), 12)
        assert run.output == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
        assert "Loading weights" in run.log


@pytest.mark.slow
def test_generate_fails_when_there_is_no_answer(granite):
    options = f"--model {granite} --max-seq-len 8 --device cpu"
    with Command([*LOCKSTEP, "generate", "Far too long", *options.split()]) as run:
        assert run.finish() == 1
        assert "maximum context length is 8" in run.log
