"""The engine in one process, with no launcher, monitor or front end."""

import subprocess
import sys
from collections import defaultdict

import pytest

from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.checkpoints import oracle, oracle_logits
from tests.support.processes import ROOT
from tests.support.rig import prompt, tokenizer_info


def load(folder, tokenizer=None, **options):
    return Engine.load(Options(str(folder), device="cpu", speculative="off", **options), tokenizer)


def drain(engine):
    outputs = defaultdict(list)
    while engine.has_unfinished_requests:
        for output in engine.step().outputs:
            outputs[output.request_id].append(output)
    return outputs


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def test_it_generates_what_transformers_does(granite):
    engine = load(granite)
    for length in (3, 40):
        engine.add_request(Request(str(length), prompt(length), 12))
    outputs = drain(engine)
    for length in (3, 40):
        tokens = tokens_of(outputs[str(length)])
        assert tokens == oracle_logits(oracle(granite), prompt(length), tokens).argmax(1).tolist()
        assert (len(tokens), outputs[str(length)][-1].finish_reason) == (12, "length")


def test_refusals_come_out_of_a_step_before_its_tokens(granite):
    engine = load(granite)
    engine.add_request(Request("good", [5], 1))
    engine.add_request(Request("empty", [], 1))
    engine.add_request(Request("grammar", [5], 1, sampling=SamplingParams(grammar='start: "a"')))
    empty, grammar, good = engine.step().outputs
    assert (empty.failure.code, good.finish_reason) == (ErrorCode.INVALID_PROMPT, "length")
    assert "without a tokenizer" in grammar.failure.message
    assert not engine.has_unfinished_requests


def test_a_request_waits_for_its_grammar(granite):
    engine = load(granite, tokenizer_info(granite))
    for name, grammar in {"good": 'start: "ab"', "bad": "start: (", "gone": 'start: "a"'}.items():
        engine.add_request(Request(name, [5], 9, frozenset({0}), SamplingParams(grammar=grammar)))
    engine.abort_request("gone")
    outputs = drain(engine)
    assert tokens_of(outputs.pop("good")) == [66, 67, 0]
    assert [output.failure.code for output in outputs.pop("bad")] == [ErrorCode.INVALID_GRAMMAR]
    assert not outputs


def test_requests_can_be_added_and_aborted_while_a_step_is_in_flight(granite):
    engine = load(granite, async_scheduling=True)
    engine.add_request(Request("first", prompt(9), 50))
    first = [tokens_of(engine.step().outputs) for _ in range(2)]
    engine.abort_request("first")
    engine.add_request(Request("second", prompt(9), 4))
    outputs = drain(engine)
    assert first == [[], tokens_of(outputs.pop("second"))[:1]] and not outputs
    assert engine.scheduler.stats().kv_usage == 0


def test_a_model_that_cannot_load_says_why(tmp_path):
    with pytest.raises(StartupError, match=r"config\.json"):
        load(tmp_path)


@pytest.mark.slow
def test_it_imports_no_server_code():
    code = "import sys, lockstep.ranks.engine; "
    code += "print({'lockstep.config', 'starlette', 'zmq'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=ROOT, timeout=100)
    assert done.stdout == b"set()\n", done.stderr
