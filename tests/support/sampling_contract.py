"""What every back end's sampling kernels must do. It is a part of `KernelContract`."""

import pytest
import torch

from lockstep.model.kernels.sampling_types import SamplingTables, Score
from lockstep.ranks.sampling.slots import SamplingSlots
from lockstep.scheduler.request import SamplingParams
from tests.support.fake_ranks import scheduler_config
from tests.support.operands import normal

VOCAB = 4500  # More than one tile on a GPU.


def settings_of(ops, params, positions, drafts=range(0), mask=-1):
    slots = SamplingSlots(scheduler_config(max_batch_size=1), [0], 1, torch.device("cpu"))
    slots.params = [params]
    rows = bytearray().join(slots.settings(0, position, drafts, mask) for position in positions)
    return torch.frombuffer(rows, dtype=torch.int32).view(len(positions), -1).to(ops.device)


def draws(ops, logits, params, count):
    """Sample from one row of logits, at each of the first `count` positions."""
    rows = logits.repeat(count, 1).to(ops.device)
    return ops.sampling.sample(rows, settings_of(ops, params, range(count))).cpu()


class SamplingContract:
    num_draws = 40

    @pytest.mark.parametrize(
        "changes",
        [
            {},
            {"temperature": 0},
            {"temperature": 1e-300},
            {"top_p": 0.7},
            {"top_p": 1e-300},
            {"top_k": 9},
            {"top_k": 2**31 - 1},
            {"min_p": 0.05},
            {"top_k": 300, "top_p": 0.5, "min_p": 0.001},
        ],
        ids=str,
    )
    def test_sampling_gives_the_references_tokens(self, ops, reference, changes):
        logits = (normal(VOCAB) * 8).round() / 4  # So that many tie.
        logits[::3] = -torch.inf
        params = SamplingParams(**{"temperature": 0.9, "seed": -5} | changes)
        found, expected = (draws(each, logits, params, self.num_draws) for each in (ops, reference))
        assert found.tolist() == expected.tolist()

        def temper(ops):
            settings = settings_of(ops, params, [0])
            return ops.sampling.temper(logits[None].to(ops.device), settings).cpu()[0]

        assert (tempered := temper(ops)).equal(temper(reference))
        assert tempered[found.long()].isfinite().all()

    def test_sampling_survives_logits_that_are_not_finite(self, ops):
        params = SamplingParams(1.0, 0.9, top_k=5)
        for value, where in ((torch.nan, slice(None)), (torch.nan, 7), (torch.inf, 7)):
            logits = normal(100)
            logits[where] = value
            assert -1 <= draws(ops, logits, params, 1).item() < 100

    def test_bias_penalties_and_masks_agree(self, ops, reference):
        params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.3, repetition_penalty=1.3)

        def process(ops):
            settings = [
                settings_of(ops, params, [0], drafts=range(1, 4), mask=1),
                settings_of(ops, params, [0]),
                settings_of(ops, SamplingParams(), [0], mask=0),
            ]
            masks = (normal(2, -(-VOCAB // 32)) * 2**29).int()
            masks[:, 3], masks[:, 4], masks[:, 0] = 0, -1, -1
            counts = (normal(1, VOCAB, seed=2) * 2).clamp(min=0).int()
            tables = counts, normal(1, VOCAB, seed=3), torch.tensor([3, 9, 8, 9, 5]).int(), masks
            tables = SamplingTables(*(table.to(ops.device) for table in tables))
            logits = normal(3, VOCAB).to(ops.device)
            return ops.sampling.process_logits(logits, torch.cat(settings), tables).cpu()

        assert process(ops).equal(process(reference))

    @pytest.mark.parametrize("num_top", [1, 4])
    def test_scores_agree(self, ops, reference, num_top):
        logits, tokens = (normal(2, VOCAB) * 8).round() / 4, torch.tensor([4400, 3]).int()
        found = ops.sampling.score_tokens(logits.to(ops.device), tokens.to(ops.device), num_top)
        expected = reference.sampling.score_tokens(logits, tokens, num_top)
        assert found[:, Score.RANK :].tolist() == expected[:, Score.RANK :].tolist()
        masses = expected[:, Score.TOTAL_MASS].tolist()
        assert found[:, Score.TOTAL_MASS].tolist() == pytest.approx(masses, rel=1e-6)
