"""Makes one running sequence's entry in a plan: its rows, its drafts and the blocks they need."""

import msgspec

from lockstep.scheduler.cache.block_pool import BlockPool
from lockstep.scheduler.cache.block_table import BlockTable, extend
from lockstep.scheduler.cache.prefix_cache import PrefixCache
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.rules import armed_drafts, is_armed
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.step_plan import BlockWrite, ScheduledSequence, SlotSampling, SnapshotWrite


class SequencePlanner:
    def __init__(
        self, config: SchedulerConfig, block_pool: BlockPool, prefix_cache: PrefixCache
    ) -> None:
        self._config = config
        self._block_pool = block_pool
        self._prefix_cache = prefix_cache

    def plan(
        self,
        sequence: Sequence,
        num_tokens: int,
        max_drafts: int,
        num_to_propose: int,
        num_older: int,
    ) -> ScheduledSequence | None:
        """Return the sequence's entry, or None if the pool has no block for its rows.

        `num_older` is how many running sequences were admitted before this one.
        """
        config, table = self._config, sequence.block_table
        blocks_on_ranks = 0 if sequence.starts_slot else len(table.blocks)
        decoding, start = sequence.decoding, table.length
        end = start + num_tokens
        tokens = sequence.tokens[start:end]
        armed = _is_armed(sequence)

        if end < len(sequence.tokens):
            next_prompt_token, drafts, num_to_propose = sequence.tokens[end], [], 0
        else:
            next_prompt_token = None
            drafts = _drafts_to_verify(sequence, max_drafts, armed)
        # Reserve as if every draft will be accepted. Going without drafts beats preempting.
        if not self._reserve(table, end + len(drafts) + config.lookahead_slots(num_to_propose)):
            drafts, num_to_propose = [], min(num_to_propose, 1)
            if not self._reserve(table, end):
                return None

        num_prompt_logits = 0
        if sequence.needs_prompt_logprobs:  # The prompt's last row is sampled from instead.
            num_prompt_logits = len(tokens) - 1 if next_prompt_token is None else len(tokens)
        snapshot_writes = self._snapshot_writes(sequence, start, end, len(drafts), num_older)
        starts_slot, sequence.starts_slot = sequence.starts_slot, False
        return ScheduledSequence(
            request_id=sequence.request.id,
            admission=sequence.admission,
            slot=sequence.slot,
            starts_slot=starts_slot,
            decoding=decoding,
            start=start,
            tokens=tokens,
            drafts=drafts,
            next_prompt_token=next_prompt_token,
            new_blocks=table.blocks[blocks_on_ranks:],
            writes=extend(table, tokens + drafts, config.vocab_size, config.token_budget),
            armed=armed,
            num_to_propose=num_to_propose,
            num_prompt_logits=num_prompt_logits,
            initial_state=sequence.initial_state,
            snapshot_writes=snapshot_writes,
            sampling=_slot_sampling(sequence) if starts_slot else None,
            group=sequence.group,
        )

    def plan_plain_decode(
        self, sequence: Sequence, num_to_propose: int, lookahead_slots: int
    ) -> ScheduledSequence | None:
        """Give what `plan` would for one decoding row that needs no new block, or else None.

        Nearly all entries are of this kind, and it takes far fewer Python calls.
        """
        table = sequence.block_table
        start, size = table.length, table.block_size
        if (
            not sequence.plain_decode
            or (sequence.drafts and sequence.drafts_to_verify)
            or start + lookahead_slots >= len(table.blocks) * size
        ):
            return None
        table.length = start + 1
        if not sequence.armed:
            sequence.armed = _is_armed(sequence)
        return ScheduledSequence(
            request_id=sequence.request.id,
            admission=sequence.admission,
            slot=sequence.slot,
            starts_slot=False,
            decoding=True,
            start=start,
            tokens=[sequence.tokens[start]],
            drafts=[],
            next_prompt_token=None,
            new_blocks=[],
            writes=[BlockWrite(table.blocks[start // size], start % size, 1)],
            armed=sequence.armed,
            num_to_propose=num_to_propose,
            group=sequence.group,
        )

    def _reserve(self, table: BlockTable, length: int) -> bool:
        """Grow the table to hold `length` tokens, and return whether the pool had the blocks."""
        missing = min(length, self._config.max_seq_len) - table.capacity
        if missing <= 0:
            return True
        blocks = self._block_pool.allocate(-(-missing // table.block_size))
        if blocks is None:
            return False
        table.blocks += blocks
        return True

    def _snapshot_writes(
        self, sequence: Sequence, start: int, end: int, num_drafts: int, num_older: int
    ) -> list[SnapshotWrite]:
        """List the recurrent states to save: for the prefix cache, and to rewind a loop to."""
        writes = self._prefix_cache.snapshot_writes(sequence, start, end + num_drafts, num_older)
        if sequence.loop_detector and (layout := self._config.state_layout):
            first_in_ring = layout.first_in_ring(sequence.slot)
            writes += sequence.loop_detector.snapshot_writes(start, end, first_in_ring)
        return writes


def _is_armed(sequence: Sequence) -> bool:
    detector = sequence.loop_detector
    has_bans = detector is not None and detector.bans_from(len(sequence.tokens))
    stage = sequence.reasoning_state.stage
    return is_armed(sequence.request.sampling, sequence.num_generated, stage, has_bans)


def _slot_sampling(sequence: Sequence) -> SlotSampling:
    prompt, params = sequence.request.prompt, sequence.request.sampling
    return SlotSampling(
        # Rank 0 follows these by itself, and sends masks.
        msgspec.structs.replace(
            params, grammar=None, reasoning=None, bad_words=[], allowed_token_ids=None
        ),
        prompt_tokens=list(set(prompt)) if params.repetition_penalty != 1 else [],
        answer_tokens=sequence.tokens[len(prompt) :] if params.has_penalties else [],
    )


def _drafts_to_verify(sequence: Sequence, max_drafts: int, armed: bool) -> list[int]:
    if not sequence.drafts:
        return []
    drafts = sequence.drafts[: min(max_drafts, sequence.tokens_left - 1, sequence.drafts_to_verify)]
    if armed:
        drafts = armed_drafts(drafts, sequence.request.sampling, sequence.reasoning_state.stage)
    if sequence.loop_detector:
        drafts = sequence.loop_detector.allowed_drafts(drafts)
    return drafts
