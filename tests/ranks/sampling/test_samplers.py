"""Each row is sampled on two ranks, and no others see its logits."""

from collections import Counter

import pytest

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.order import Kind
from lockstep.ranks.options import Drill
from lockstep.ranks.sampling.samplers import in_rounds, samplers_by_slot
from lockstep.scheduler.request import Request, SamplingParams
from tests.ranks.crosscheck.test_faults import SAMPLED, blame_of
from tests.support.cluster import Cluster
from tests.support.faults import damage_collective
from tests.support.rig import Rig, prompt


def test_the_ranks_share_the_slots_and_a_round_is_full_for_all():
    by_slot = samplers_by_slot(AttentionGroups(8, 4), 128)
    assert set(Counter(rank for ranks in by_slot for rank in ranks).values()) == {64}
    rounds = in_rounds(by_slot, 32)
    assert sorted(row for each in rounds for row in each) == list(range(1024)) and len(rounds) <= 3
    for each in rounds:
        assert max(Counter(rank for row in each for rank in by_slot[row]).values()) <= 32


def test_each_row_reaches_two_ranks_and_gets_what_one_rank_gives(granite):
    params = SamplingParams(1.0, seed=3, presence_penalty=2.0, logprobs=3, prompt_logprobs=2)
    requests = [Request(str(n), prompt(40 + n, n), 5, sampling=params) for n in range(10)]
    cluster, rows = Cluster(granite, 5, data_parallel_size=5), Counter()
    for rank in range(5):
        sampling = cluster.decoder(rank).stack.ops.sampling

        def counted(logits, settings, rank=rank, real=sampling.sample):
            rows[rank] += len(logits)
            return real(logits, settings)

        sampling.sample = counted
    answers, expected = cluster.run(requests), Rig(granite).run(requests)
    for name, answer in answers.items():
        for field in ("tokens", "logprobs", "prompt_logprobs"):
            assert getattr(answer, field) == getattr(expected[name], field)
    assert rows == dict.fromkeys(range(5), 10 * 5 * 2 * 2 // 5)  # On two ranks, twice on each.


@pytest.mark.parametrize(
    ("rank", "kind", "nth", "as_sent", "part"),
    [
        (3, Kind.SCATTER, 0, True, "the gathering of the logits"),
        (0, Kind.SCATTER, 0, False, "the sampler"),
        # The argmax and the rig's own record of the logits come first.
        (1, Kind.GATHER, 2, True, "the gathering of the logits"),
        (3, Kind.GATHER, 2, False, "the sampler"),
    ],
)
def test_damage_on_the_way_there_or_back_names_its_rank(granite, rank, kind, nth, as_sent, part):
    cluster = Cluster(granite, 4)
    damage_collective(cluster, rank, kind, as_sent, nth, byte=3)
    answer = cluster.run([SAMPLED])["r"]
    assert (len(answer.tokens), blame_of(answer)) == (1, f"Rank {rank} went wrong in {part}")


@pytest.mark.parametrize("rank", range(3))
def test_the_drill_names_its_rank_whether_or_not_that_samples(granite, rank):
    answer = Cluster(granite, 3, drill=(Drill("sampler", rank, 1),)).run([SAMPLED])["r"]
    assert blame_of(answer) == f"Rank {rank} went wrong in the sampler"
