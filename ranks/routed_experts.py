"""Each token's routed experts, for `--enable-return-routed-experts`.

Rank 0 keeps them on its host by KV block, so a prompt that is found in the prefix cache has them
too. Dispatch brings it the rows of every attention group, so they need no collective.
"""

from functools import cached_property

import msgspec
import numpy as np

from lockstep.model.layers.moe import MoE
from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.step import Executor
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.step_plan import SequenceResult, StepPlan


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

    def add_to(self, plan: StepPlan, results: list[SequenceResult]) -> None:
        """Keep the step's experts, and add them to the results that have tokens."""
        rows_per_group = self._executor.rows_per_group
        rows = self._read(self._scheduler.config.num_groups * rows_per_group)
        first_rows = plan.first_rows(rows_per_group)
        for index, (entry, first) in enumerate(zip(plan.entries, first_rows, strict=True)):
            by_block, at = self._by_block[entry.group], first
            for write in entry.writes:
                by_block[write.block, write.offset :][: write.count] = rows[at:][: write.count]
                at += write.count
            if not results[index].tokens:
                continue
            sequence, prompt = self._scheduler.sequence(entry.request_id), b""
            if not sequence.num_generated:
                known = by_block[sequence.block_table.blocks].reshape(-1, *rows.shape[1:])
                prompt = known[: len(sequence.tokens) - 1].tobytes()
            sampled = rows[first + len(entry.tokens) - 1 :][: len(results[index].tokens)]
            results[index] = msgspec.structs.replace(
                results[index],
                routed_experts=[row.tobytes() for row in sampled],
                prompt_routed_experts=prompt,
            )

    def _read(self, num_rows: int) -> np.ndarray:
        """Return the last step's experts, as [rows, layers, top_k]."""
        runner = self._executor.runner
        assert runner.decoder.routed is not None
        places = runner.read(runner.decoder.routed[:, :num_rows]).numpy()
        # Masked rows have -1, and a faulty rank's can have anything. Neither reaches a client.
        pairs = zip(self._expert_at, places, strict=True)
        return np.stack([table.take(own, mode="clip") for table, own in pairs], 1)
