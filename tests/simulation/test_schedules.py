import pytest

from lockstep.ranks.crosscheck.exchange import CrossCheck
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.sampling.sampler import Sampler
from lockstep.scheduler.cache.block_pool import BlockPool
from tests.simulation.schedule import simulate, simulate_all

# Every 40th seed has 16 ranks or more, which takes long. This one has 64, in 8 groups.
SEED_OF_64_RANKS = 680


@pytest.mark.slow
def test_no_schedule_hangs_breaks_the_order_leaks_or_sends_an_unchecked_token():
    seen = simulate_all([*(seed for seed in range(120) if seed % 40), SEED_OF_64_RANKS])
    assert seen["64 ranks in groups"]
    kinds = ("preemptions", "prefix_hits", "accepted_tokens", "host_verdicts", "mismatches")
    others = "aborts", "failed drafts", "in groups", "void entries"
    assert all(seen[kind] > 15 for kind in (*kinds, *others)), seen


def test_a_few_schedules_hold_and_each_replays_from_its_seed():
    assert [simulate(seed) for seed in range(1, 20)] == [simulate(seed) for seed in range(1, 20)]


def only_rank_0_samples(sampler, *arguments, real=Sampler.sample):
    return [] if sampler._lm_head.group.rank else real(sampler, *arguments)


def leaves_early(executor):
    executor.announce(None)


@pytest.mark.parametrize(
    ("target", "broken", "complaint"),
    [
        ((Sampler, "sample"), only_rank_0_samples, "but rank . is in"),
        ("lockstep.ranks.step.Executor.run_worker", leaves_early, "wait for ever"),
        (
            (CrossCheck, "_compare"),
            lambda self, step, name, verdicts: None,
            "unchecked token",
        ),
        ((ModelRunner, "wait"), lambda self, is_done: None, "false alarm|cannot reshape"),
        ((ModelRunner, "reject_dropped_drafts"), lambda *_: None, "false alarm"),
        ((BlockPool, "free"), lambda self, blocks: blocks.clear(), "leaked|wait for ever"),
    ],
)
def test_the_simulation_finds_what_it_looks_for(monkeypatch, target, broken, complaint):
    monkeypatch.setattr(*([target] if isinstance(target, str) else target), broken)
    monkeypatch.setattr("tests.simulation.network.MAX_ROUNDS", 2000)
    with pytest.raises(Exception, match=complaint):
        simulate_all(range(1, 40))
