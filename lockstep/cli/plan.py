"""`lockstep plan`: shows the memory plan that `serve` would make, without starting a rank."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from lockstep.cli import layouts
from lockstep.cli.shared_flags import MAX_RANKS
from lockstep.collectives.rank_info import RankInfo
from lockstep.model.config import ModelConfig
from lockstep.model.errors import ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.selector import resolve_back_end
from lockstep.model.loading import hub
from lockstep.model.loading.checkpoint import INDEX_FILE, Checkpoint, MissingShardError, all_shards
from lockstep.model.loading.config import choose_dtype
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.model.loading.total_size import find_size_mismatch
from lockstep.ranks.cost.devices import CARDS
from lockstep.ranks.cost.layouts import rank_layouts
from lockstep.ranks.options import Options
from lockstep.ranks.preflight import report
from lockstep.ranks.preflight.available import (
    FRONT_END_BYTES,
    AvailableMemory,
    empty_gpu,
    measure_memory,
)
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.min_ranks import find_min_ranks
from lockstep.ranks.preflight.planner import MemoryPlan, make_plan
from lockstep.ranks.preflight.suggestions import as_flags, more_cache
from lockstep.ranks.preflight.units import MIB, format_bytes
from lockstep.ranks.startup import affinity, devices


class Gathered(NamedTuple):
    """A plan's inputs, with what had to be assumed for them and what casts doubt on that."""

    inputs: PlanInputs
    notes: list[str]
    warnings: list[str]


def show_plan(
    options: Options,
    ranks: int,
    hosts: int,
    device_memory: int | None,
    card: str | None,
    as_json: bool,
) -> int:
    """Print the plan, and return the exit status.

    That is 0 if the plan fits, 1 if not, and 2 if the config or the options cannot be used. With
    `device_memory` or a `card`, each rank has an empty GPU. Otherwise all hosts are like this one.
    """
    if card:
        device_memory = device_memory or CARDS[card].mib * MIB
    try:
        inputs, notes, warnings = _gather_inputs(options, ranks, hosts, device_memory)
    except (ModelError, OSError) as error:
        print(f"lockstep plan: {error}", file=sys.stderr)
        return 2
    plan = make_plan(inputs)
    notes, warnings = notes + report.notes(plan), warnings + report.warnings(plan)
    min_ranks = find_min_ranks(inputs, hosts, MAX_RANKS) if device_memory else None
    advice = [min_ranks.sentence] if min_ranks else []
    if inputs.memories[0].device == "cpu":
        advice += affinity.advice(affinity.own_cores(), ranks // hosts)
    if found := more_cache(plan):
        changes, regrouped = found
        advice.append(
            f"With {as_flags(changes)} the KV caches would hold {regrouped.sizes.kv_tokens} "
            f"tokens: {regrouped.max_concurrency} sequences of that length."
        )
    ranked = rank_layouts(inputs, CARDS[card].device(ranks // hosts)) if card else []
    if as_json:
        fields = report.json_fields(plan) | {
            "min_ranks": min_ranks.count if min_ranks else None,
            "layouts": list(map(layouts.json_fields, ranked)),
            "notes": notes + advice,
            "warnings": warnings,
        }
        print(msgspec.json.format(msgspec.json.encode(fields)).decode())
    else:
        remarks = notes + [f"warning: {warning}" for warning in warnings]
        paragraphs = [[_heading(plan)], report.table(plan), remarks, _conclusion(plan) + advice]
        paragraphs += [layouts.table(ranked, card)] if card else []
        print("\n\n".join("\n".join(lines) for lines in paragraphs))
    return 0 if plan.fits else 1


def _gather_inputs(options: Options, ranks: int, hosts: int, device_memory: int | None) -> Gathered:
    """Size the model from its headers, or else from its config. No weight is downloaded."""
    folder = hub.fetch_config_files(
        options.model, options.revision, options.download_dir, hub.CONFIG_FILES
    )
    devices.check_layout(options, ranks)
    config = devices.checked_config(folder, options, ranks)
    memories, back_end = _describe_host(options, ranks // hosts, device_memory)
    dtype = choose_dtype(options.dtype, config)
    draft = devices.find_draft_model(options, wanted=hub.CONFIG_FILES)
    build_options = devices.build_options(options, config, draft)

    def inputs_from(headers: Checkpoint | None) -> PlanInputs:
        sizer = ModelSizer(folder, config, back_end, dtype, build_options).checked_against(headers)
        sizer()  # This raises for a model that cannot be built with these options.
        return PlanInputs(sizer, options, tuple(memories * hosts))

    # The shards that are here may be all that is read, even if the index names more.
    if any((folder / shard).exists() for shard in all_shards(folder)):
        with suppress(MissingShardError):
            headers = Checkpoint(folder, FAMILIES[config.model_type].aliases)
            return Gathered(inputs_from(headers), [], [])
    notes = ["the weights' headers are not at hand, so this trusts config.json"]
    return Gathered(inputs_from(None), notes, _size_warnings(folder, config))


def _size_warnings(folder: Path, config: ModelConfig) -> list[str]:
    if not (mismatch := find_size_mismatch(folder, config)):
        return []
    return [
        f"config.json implies a checkpoint of {format_bytes(mismatch.implied)}, but {INDEX_FILE} "
        f"gives a total_size of {format_bytes(mismatch.stated)}; compare the sizes of the files, "
        "since this plan holds only if the index is wrong, as some published ones are"
    ]


def _describe_host(
    options: Options, ranks: int, device_memory: int | None
) -> tuple[list[AvailableMemory], str]:
    """Return the memory of each of one host's ranks, and the kernel back end that they use."""
    if device_memory:
        back_end = "torch" if options.kernels == "torch" else "triton"
        return [empty_gpu(device_memory)] * ranks, back_end
    device = devices.choose_device(options.device, RankInfo(0, ranks, 0, ranks))
    back_end, _ = resolve_back_end(options.kernels, device)
    threads = devices.threads(options, ranks)
    if device.type == "cuda":
        gpus = [torch.device("cuda", index) for index in range(ranks)]
        return [measure_memory(gpu, ranks, threads) for gpu in gpus], back_end
    # This process stands in for one rank. The others have not started, so they hold nothing yet.
    memory = measure_memory(device, ranks, threads, set_aside=FRONT_END_BYTES, ranks_started=1)
    return [memory] * ranks, back_end


def _heading(plan: MemoryPlan) -> str:
    inputs, rank = plan.sizes.inputs, plan.tightest_rank
    memory = inputs.memories[rank]
    drafts = f"{inputs.max_drafts} by {inputs.speculative_method}" if inputs.max_drafts else "none"
    return (
        f"{inputs.world_size} x {format_bytes(memory.total)} ({memory.device}); "
        f"batch size {plan.sizes.batch_size}; drafts: {drafts}. Rank {rank} is the tightest."
    )


def _conclusion(plan: MemoryPlan) -> list[str]:
    sizes = plan.sizes
    if not plan.fits:
        return [f"It does not fit. {report.shortfall(plan)}", *report.suggestion_lines(plan)]
    return [
        f"It fits. The KV cache holds {sizes.kv_tokens} tokens: "
        f"{plan.max_concurrency} sequence(s) of the full {sizes.max_seq_len}, each taking "
        f"{format_bytes(sizes.sequence_bytes)}."
    ]
