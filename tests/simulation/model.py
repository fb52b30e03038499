"""A model whose answer is a hash of its text, read back through the paged cache and the experts.

So a wrong block table, a stale cache hit or a missing part of a sum each gives a wrong token.
"""

from functools import partial, reduce
from types import SimpleNamespace

import numpy as np
import torch

from lockstep.collectives.dispatch import AllGatherDispatcher, AllReduceDispatcher, RoutedRows
from lockstep.collectives.expert_placement import shard_range
from lockstep.model.drafters.base import ForwardOutput
from lockstep.model.evidence.tables import Evidence
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.kernels.types import PackedWeight
from lockstep.model.layers.embedding import LMHead

VOCAB = EXPERTS = 64
WORDS = [0, 13, 31, 32, 63]  # Few, so that prefixes repeat; spread over the shards of the LM head.
PRIME = 1_000_003
# The right token's logit is so far ahead that sampling gives it too.
ONE_HOT = 60 * torch.eye(VOCAB)
OUTPUTS = np.outer(np.arange(11), np.arange(EXPERTS)) % 7


def fold(state, token):
    return (state * 31 + token + 1) % PRIME


def word(state, total=None):
    total = OUTPUTS[state % 11].sum() if total is None else total
    return WORDS[int(state // 11 + total) % len(WORDS)]


def true_answer(prompt, count):
    state, answer = reduce(fold, prompt, 0), []
    for _ in range(count):
        answer.append(word(state))
        state = fold(state, answer[-1])
    return answer


class Drafter(partial):
    def update_cache(self, *arguments):
        """It has no cache."""


class Model:
    expert_load = torch.zeros(0, 0, dtype=torch.int64)
    routed = None

    def __init__(self, group, scheduler_config, draft_fails):
        ops = TorchKernels(torch.device("cpu"), torch.float32)
        mine = shard_range(VOCAB, group.rank, group.world_size)
        self.stack = SimpleNamespace(ops=ops)
        columns = torch.eye(VOCAB)[mine.start : mine.stop]
        self.lm_head = LMHead(ops, group, PackedWeight(columns, len(mine), VOCAB), VOCAB)
        self._num_groups, rows = scheduler_config.num_groups, scheduler_config.token_budget
        self.evidence = self.group_evidence = Evidence(ops.device, self._num_groups * rows, 0, 0)
        self._dispatcher = AllReduceDispatcher(group, [], ops.call)
        if self._num_groups > 1:
            self.group_evidence = Evidence(ops.device, rows, 0, 0)
            self._dispatcher = AllGatherDispatcher(
                group, [], ops.call, ops.buffer, ops.row_copier()
            )
        self.drafter = Drafter(self._draft) if scheduler_config.max_proposed else None
        self._size, self._draft_fails = scheduler_config.block_size, draft_fails
        self._outputs = OUTPUTS[:, mine.start : mine.stop].sum(1).tolist()
        self._cache = [-1] * (scheduler_config.num_blocks * scheduler_config.block_size)

    def __call__(self, rows, in_halves):
        blocks, size, states = rows.block_tables.tolist(), self._size, []
        columns = (rows.tokens, rows.positions, rows.slot_mapping, rows.block_table_offsets)
        for token, position, slot, table in zip(*(c.tolist() for c in columns), strict=True):
            if position < 0:
                states.append(0)
                continue
            block, offset = divmod(position - 1, size)
            before = self._cache[blocks[table + block] * size + offset] if position else 0
            self._cache[slot] = fold(before, token)
            states.append(self._cache[slot])
        residual, hidden = torch.tensor(states).float()[:, None], self._hidden(states)
        self.evidence.clear(self._num_groups * len(states))
        self.group_evidence.clear(len(states))
        final = self.group_evidence.by_layer[-1]
        self.stack.ops.evidence.fingerprint(final, rows.positions, residual, hidden)
        return ForwardOutput(residual, hidden, [])

    def commit(self, batch, accepted):
        """A rejected row is simply overwritten."""

    def corrupt(self, block, slot):
        for place in range(block * self._size, (block + 1) * self._size):
            self._cache[place] += 1

    def rows_by_rank(self, load):
        return []

    def _hidden(self, states):
        hidden = torch.tensor(states).float()[:, None]
        unused = hidden.int()
        rows = self._dispatcher.dispatch(RoutedRows(hidden, unused, hidden, unused[:, 0]))()
        mine = [self._outputs[state % 11] for state in rows.hidden[:, 0].int().tolist()]
        totals = self._dispatcher.combine(torch.tensor(mine, dtype=torch.float64))
        return ONE_HOT[list(map(word, states, totals.tolist()))]

    def _draft(self, forward, batch, verdicts):
        states = forward.residual[batch.last_known_row + verdicts.accepted, 0].int().tolist()
        tokens, drafts = verdicts.next_token, []
        for _ in range(batch.max_proposed):
            states = list(map(fold, states, tokens.tolist()))
            guesses = [state + 11 * (state % 3 == 0) for state in states]  # A third are wrong.
            tokens = self.lm_head.best_tokens(self._hidden(guesses))
            drafts.append(tokens.clone())
        if drafts and self._draft_fails():
            drafts[-1][0] = -1
        return drafts
