"""Grammars on a real engine: shared, within their budgets, and in no other request's way."""

import threading
import time
from collections import Counter, defaultdict
from functools import partial

import pytest
from llguidance import LLMatcher, LLParserLimits

from lockstep.ranks.sampling import grammar, mask_jobs
from lockstep.ranks.sampling.grammar import Grammar, GrammarCompiler, GrammarError
from lockstep.scheduler.fair_queue import SHARED_STEP_SECONDS
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.rig import Answer, Rig, compiler, prompt, varied

A, B, C, X = 66, 67, 68, 89  # The tiny tokenizer's "a", "b", "c" and "x".
LETTERS = "start: /[a-z]{60}/"
AMBIGUOUS = "start: e\ne: " + " | ".join("e " * n for n in range(2, 12)) + " | /[a-z0-9]/"


def asking(name, source, count=20, seed=0):
    return Request(name, prompt(5), count, sampling=SamplingParams(1.0, seed=seed, grammar=source))


def step_until(rig, answers, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        rig.step(answers)


@pytest.fixture
def compiles(monkeypatch):
    counts, real = Counter(), GrammarCompiler.compile

    def counted(self, source):
        counts[source] += 1
        return real(self, source)

    monkeypatch.setattr(GrammarCompiler, "compile", counted)
    return counts


@pytest.fixture
def rig(granite):
    return Rig(granite, max_batch_size=4, max_seq_len=512)


def test_choices_and_later_requests_share_one_compilation(rig, compiles):
    answers = rig.run([asking(str(n), LETTERS, seed=n) for n in range(6)])
    assert rig.run([asking("later", LETTERS)])["later"].bits() == answers["0"].bits()
    assert compiles == {LETTERS: 1}


def test_drafts_do_not_compile_or_replay_a_grammar_that_cannot_roll_back(granite, monkeypatch):
    source = 'start: text "a"\ntext[stop="b"]: /a*/'
    compiled = compiler(granite).compile(source)
    matchers = []
    monkeypatch.setattr(
        compiled, "new_matcher", lambda new=compiled.new_matcher: matchers.append(0) or new()
    )
    place = Grammar(compiled)
    for _ in range(5):
        length = place.begin_drafts()
        place.push(B)
        assert not place.allowed()[B]
        place.truncate(length)
        place.push(A)
        assert place.allowed()[B]
    assert len(matchers) == 1


def test_a_rejected_drafts_mask_is_not_given_for_another_token(granite):
    """After llguidance's own rollback it is: both are in the same terminal at the same length."""
    source = 'start: "a" X "b" | "c" X "a"\nX: /[xy]+/'
    place = compiler(granite).compile_now(source)
    for first, last in [(A, B), (C, A)]:
        length = place.begin_drafts()
        place.push(first)
        place.push(X)
        allowed = place.allowed()
        assert [token for token in (A, B) if allowed[token]] == [last]
        place.truncate(length)


def test_an_ambiguous_grammar_fails_alone_on_the_budget_for_a_mask(rig):
    others = [asking("letters", LETTERS, 60), Request("plain", prompt(5), 60)]
    wanted = rig.bits(others)
    answers = rig.run([asking("bad", AMBIGUOUS, 400), *others])
    failure = answers.pop("bad").failure
    assert failure.code is ErrorCode.INVALID_GRAMMAR
    assert "over 0.15 s" in failure.message
    assert {name: answer.bits() for name, answer in answers.items()} == wanted


def test_the_step_leaves_behind_a_mask_that_does_not_end(rig, monkeypatch):
    wanted = rig.bits([asking("sibling", LETTERS, seed=1)])["sibling"]
    real, began, may_end = grammar.CompiledGrammar.mask, threading.Event(), threading.Event()

    def stuck_once(self, matcher):
        if not began.is_set():
            began.set()
            deadline = time.monotonic() + 30
            while not may_end.is_set():
                assert time.monotonic() < deadline
        return real(self, matcher)

    monkeypatch.setattr(grammar.CompiledGrammar, "mask", stuck_once)
    try:
        answers = rig.run([asking("stuck", LETTERS), asking("sibling", LETTERS, seed=1)])
        assert any(thread.name == "masks" for thread in threading.enumerate())
    finally:
        may_end.set()
    assert "over 0.15 s" in answers["stuck"].failure.message
    assert answers["sibling"].bits() == wanted


def test_a_shared_lexer_that_fills_up_fails_nobody(granite, rig, monkeypatch, compiles):
    source = "start: /[a-z]*[a-m][a-z]{24}!/"
    requests = [asking(str(n), source, 60, n) for n in range(3)]
    wanted = rig.bits(requests)
    small = LLParserLimits(max_lexer_states=250)
    monkeypatch.setattr(grammar, "LLMatcher", partial(LLMatcher, limits=small))
    requests = [asking(str(n), f"{source}\n", 60, n) for n in range(3)]
    assert rig.bits(requests) == wanted
    assert compiles[f"{source}\n"] > 1


@pytest.mark.parametrize("variation", ["batched", "everything"])
@pytest.mark.parametrize("model", ["granite", "looper"])
def test_resting_and_putting_off_change_no_bit(request, model, variation, monkeypatch):
    folder = request.getfixturevalue(model)
    requests = [asking(str(n), f"start: /[a-{last}]+/", seed=n) for n, last in enumerate("ccxz")]
    requests.append(Request("plain", prompt(9), 40))
    rig = varied(folder, "float32", variation)
    wanted, before = rig.bits(requests), rig.scheduler.stats()
    # Every mask now costs 4 ms more, and a step has time for three.
    monkeypatch.setattr(mask_jobs, "FREE_SECONDS_PER_MASK", -0.004)
    monkeypatch.setattr(mask_jobs.StepBudget.__init__, "__defaults__", (0.01,))
    assert rig.bits(requests) == wanted
    assert rig.scheduler.stats().preemptions > 2 * before.preemptions


def test_costly_sequences_give_up_slots_and_steps_to_a_short_request(rig, monkeypatch):
    monkeypatch.setattr(mask_jobs, "FREE_SECONDS_PER_MASK", -0.03)
    answers = defaultdict(Answer)
    for n in range(12):
        rig.add(asking(str(n), LETTERS, 8, n))
    step_until(rig, answers, lambda: len(answers["3"].tokens) > 2)
    rig.add(Request("short", prompt(5), 18))
    plans = [rig.step(answers) for _ in range(19)][:18]
    assert answers["short"].finish_reason == "length"
    costly_rows = sum(plan.num_entries - 1 for plan in plans)
    assert 1 <= costly_rows <= 1 + 18 * SHARED_STEP_SECONDS / 0.03
    step_until(rig, answers, lambda: rig.scheduler.idle)
    assert all(answer.finish_reason for answer in answers.values())


def test_memory_is_estimated_from_the_lexers_work_and_from_forced_text(granite):
    compile_ = compiler(granite).compile
    assert compile_(LETTERS).num_bytes < 1 << 20
    assert compile_("start: /a{10000}/").num_bytes > 3.5e6
    words = " | ".join(f'"{n * 7919} x"' for n in range(1500))
    assert compile_(f"start: W\nW: {words}").num_bytes > 1 << 20
    with pytest.raises(GrammarError, match="64 MiB"):
        compile_("start: /a{200000}/")


def test_large_grammars_wait_for_memory_and_a_small_one_passes_them(rig):
    cache = rig.engine._grammars._cache
    cache._max_bytes = 8 << 20
    answers = defaultdict(Answer)
    for n in range(4):
        rig.add(asking(str(n), f"start: /a{{{7000 + n}}}/", 40))
    rig.add(asking("small", LETTERS, 2))

    def within_the_limit_until_idle():
        with cache._lock:
            assert cache._used_bytes() + cache._spare_bytes <= cache._max_bytes + (1 << 20)
        return rig.scheduler.idle

    step_until(rig, answers, lambda: answers["small"].finish_reason)
    assert sum(bool(answers[str(n)].tokens) for n in range(4)) <= 2
    step_until(rig, answers, within_the_limit_until_idle)
    assert {answer.finish_reason for answer in answers.values()} == {"length"}


def test_a_grammar_that_outgrows_the_memory_is_compiled_again(rig, compiles, monkeypatch):
    monkeypatch.setattr(grammar, "MEASURE_EVERY_SECONDS", 0)
    source = "start: /[a-z]*[a-m][a-z]{24}!/"
    wanted = rig.bits([asking("r", source, 60)])
    cache = rig.engine._grammars._cache
    cache._max_bytes = cache._spare[source][1] // 2
    assert rig.bits([asking("r", source, 60)]) == wanted
    assert compiles[source] > 2
