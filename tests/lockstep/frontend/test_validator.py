"""The grammar validator, with its real subprocess and real signals."""

import asyncio
import contextlib
import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
import uvloop
from llguidance import LLMatcher, LLTokenizer

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar import validator as validator_module
from lockstep.frontend.grammar import validator_client
from lockstep.frontend.grammar.validator import GrammarValidator
from tests.support.checkpoints import VOCAB

GOOD = 'start: "a"'


def slow(size):
    """A valid schema that takes long enough to compile for a signal to arrive."""
    fields = {f"field {n}": {"type": "integer"} for n in range(size)}
    schema = {"properties": fields, "required": list(fields), "type": "object"}
    return "start: %json " + json.dumps(schema)


def endless(number=0):
    return f'start: "{number}" /a{{999999999}}/'


@pytest.fixture
def run(granite):
    """Run a test's coroutine with a new validator, and check that no process outlives it."""
    text = (granite / "tokenizer.json").read_text()
    model = SimpleNamespace(tokenizer=SimpleNamespace(to_json=lambda: text), eos_tokens={0})

    async def main(test):
        await asyncio.wait_for(test(GrammarValidator(model)), 60)

    yield lambda test: uvloop.run(main(test))
    assert not servers()


def servers():
    children = psutil.Process().children()
    return [child for child in children if validator_client.MODULE in child.cmdline()]


async def trial_process():
    while not (trials := [trial for server in servers() for trial in server.children()]):
        await asyncio.sleep(0.002)
    return trials[0]


async def refusal(validator, text):
    with pytest.raises(ApiError) as caught:
        await validator.validate(text, VOCAB)
    assert caught.value.status == 400
    return str(caught.value)


def test_it_accepts_a_grammar_inside_a_frame(run, granite):
    tokenizer = LLTokenizer((granite / "tokenizer.json").read_text(), VOCAB, [0])

    def accepts(source, *tokens):
        matcher = LLMatcher(tokenizer, source, log_level=0)
        return matcher.consume_tokens(list(tokens)) and matcher.is_accepting()

    async def test(validator):
        a, b = 66, 67
        for text in ('root ::= "a"+', 'start: "a"+'):
            either = await validator.validate(text, VOCAB, 'start: @answer | <[1]> "b"')
            assert accepts(either, a, a) and accepts(either, 1, b)
            assert not accepts(either, a, 1, b) and not accepts(either, b)
            assert not accepts(await validator.validate(text, VOCAB), 1, b)
        assert await validator.validate(None, VOCAB) is None
        assert servers()[0].nice() > os.nice(0)

    run(test)


def test_it_refuses_what_is_over_a_limit_and_then_takes_128_tools(run):
    async def test(validator):
        assert "96 MiB" in await refusal(validator, endless())
        wide = "start: e\ne: " + " | ".join("e " * n for n in range(2, 14)) + " | /[a-z0-9]/"
        assert "over 0.15 s" in await refusal(validator, wide)
        assert "cannot be used" in await refusal(validator, "start: (")
        fields = {f"field {n}": {"type": "string", "maxLength": 200} for n in range(10)}
        tools = [
            {"properties": {"name": {"const": f"tool {n}"}, "arguments": {"properties": fields}}}
            for n in range(128)
        ]
        assert await validator.validate("start: %json " + json.dumps({"anyOf": tools}), VOCAB)

    run(test)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["trial", "server"])
def test_a_good_grammar_is_tried_again_after_a_signal(run, monkeypatch, victim, number):
    monkeypatch.setattr(validator_client, "MAX_SILENT_SECONDS", 1.0)

    async def test(validator):
        checking = asyncio.create_task(validator.validate(slow(1000), VOCAB))
        trial = await trial_process()
        target = trial if victim == "trial" else trial.parent()
        target.send_signal(number)
        assert "field 999" in await checking
        assert not target.is_running()

    run(test)


def test_the_work_ends_when_the_last_caller_leaves(run, monkeypatch):
    monkeypatch.setattr(validator_module, "QUICK_SECONDS", 600)
    monkeypatch.setattr(validator_module, "QUICK_BYTES", 1 << 30)
    busy = f"start: /{'a?b*' * 30000}/"

    async def test(validator):
        first, second = (asyncio.create_task(validator.validate(busy, VOCAB)) for _ in "12")
        trial = await trial_process()
        first.cancel()
        await asyncio.sleep(0.05)
        assert trial.is_running() and not second.done()
        second.cancel()
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                assert trial.cpu_times().user < 2, "it goes on working"
                await asyncio.sleep(0.002)
        assert not validator._cache
        assert await validator.validate(GOOD, VOCAB)

    run(test)


def test_an_ordinary_grammar_passes_48_slow_ones(run):
    async def test(validator):
        waiting = [asyncio.create_task(refusal(validator, endless(n))) for n in range(48)]
        await trial_process()
        assert await validator.validate(GOOD, VOCAB)
        assert len(validator._lanes[0]._waiting) > 40
        for task in waiting:
            task.cancel()

    run(test)


def test_its_cache_is_bounded_by_bytes(run, monkeypatch):
    monkeypatch.setattr(validator_module, "CACHE_BYTES", 25_000)

    async def test(validator):
        for letter in "abacd":
            await validator.validate(f'start: "{letter}" // {"x" * 7000}', VOCAB)
        assert [report.text.count('"b') for report in validator._cache.values()] == [0, 0, 0]

    run(test)
