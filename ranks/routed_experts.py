"""Each token's routed experts, for `--enable-return-routed-experts`.

Rank 0 keeps them on its host by KV block, so a prompt that is found in the prefix cache has them
too. Dispatch brings it the rows of every attention group, so they need no collective.
"""

from functools import cached_property

import numpy as np

from lockstep.model.layers.moe import MoE
from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.step import Executor
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.slots import Step
from lockstep.scheduler.step_plan import StepResults, where


def expert_id_type(num_experts: int) -> np.dtype:
    return np.min_scalar_type(num_experts - 1)


class RoutedExperts:
    def __init__(self, executor: Executor, scheduler: Scheduler, model: ModelSizes) -> None:
        self._executor = executor
        self._scheduler = scheduler
        config, dtype = scheduler.config, expert_id_type(model.num_experts)
        blocks = config.num_groups, config.num_blocks, config.block_size
        self._by_block = np.zeros((*blocks, model.num_layers, model.footprint.top_k), dtype)

    @cached_property
    def _expert_at(self) -> np.ndarray:
        """By layer, the expert at each place. A layer without experts reports 0."""
        mlps = [layer.mlp for layer in self._executor.runner.decoder.stack.layers]
        placements = [mlp.dispatcher.placement if isinstance(mlp, MoE) else [0] for mlp in mlps]
        tables = np.zeros((len(mlps), max(map(len, placements))), self._by_block.dtype)
        for table, placement in zip(tables, placements, strict=True):
            table[: len(placement)] = placement
        return tables

    @property
    def row_format(self) -> tuple[int, int, str]:
        """The layers, the experts in each, and the name of their numpy type."""
        *_, num_layers, top_k = self._by_block.shape
        return num_layers, top_k, self._by_block.dtype.name

    def add_to(self, step: Step, places: np.ndarray, results: StepResults) -> None:
        """Keep a step's experts, and add them to its results."""
        plan, config = step.plan, self._scheduler.config
        # Masked rows have -1, and a faulty rank's can have anything. Neither reaches a client.
        pairs = zip(self._expert_at, places, strict=True)
        rows = np.stack([table.take(own, mode="clip") for table, own in pairs], 1)
        first_rows = plan.padded(plan.first_rows, len(rows) // config.num_groups)
        for index in where(self._scheduler.slots.is_live(step)):
            if index in results.failures:
                continue
            sequence, num_tokens = step.sequences[index], plan.entries.num_tokens.item(index)
            kept = rows[first_rows[index] :][: num_tokens + results.accepted[index]]
            end, by_block = results.position.item(index), self._by_block[sequence.group]
            place, offset = np.divmod(np.arange(end - len(kept), end), config.block_size)
            by_block[np.take(sequence.blocks[place[0] :], place - place[0]), offset] = kept
            if plan.entries.samples[index]:
                extras = results.extras[index]
                extras.routed_experts = [row.tobytes() for row in kept[num_tokens - 1 :]]
                if not sequence.num_generated:
                    known = by_block[sequence.blocks].reshape(-1, *rows.shape[1:])
                    extras.prompt_routed_experts = known[: len(sequence.tokens) - 1].tobytes()
