"""`lockstep plan`: shows the memory plan that `serve` would make, without starting a rank."""

import sys

import msgspec
import torch

from collectives.rank_info import RankInfo
from model.errors import ModelError
from model.families import FAMILIES
from model.kernels.selector import resolve_back_end
from model.loading import hub
from model.loading.checkpoint import Checkpoint, has_weights
from model.loading.config import choose_dtype
from model.loading.dry_run import dry_run
from ranks.options import Options
from ranks.preflight import report
from ranks.preflight.available import FRONT_END_BYTES, AvailableMemory, empty_gpu, measure_memory
from ranks.preflight.inputs import PlanInputs
from ranks.preflight.planner import MemoryPlan, make_plan
from ranks.preflight.units import format_bytes
from ranks.startup import devices


def show_plan(
    options: Options, ranks: int, hosts: int, device_memory: int | None, as_json: bool
) -> int:
    """Print the plan, and return the exit status.

    That is 0 if the plan fits, 1 if not, and 2 if the config or the options cannot be used. With
    `device_memory` each rank has an empty GPU of that size. Otherwise all hosts are like this one.
    """
    try:
        inputs, caveats = _gather_inputs(options, ranks, hosts, device_memory)
    except (ModelError, OSError) as error:
        print(f"lockstep plan: {error}", file=sys.stderr)
        return 2
    plan = make_plan(inputs)
    notes = caveats + report.notes(plan)
    if as_json:
        encoded = msgspec.json.encode(report.json_fields(plan) | {"notes": notes})
        print(msgspec.json.format(encoded).decode())
    else:
        warnings = [f"warning: {warning}" for warning in report.warnings(plan)]
        paragraphs = ([_heading(plan)], report.table(plan), notes + warnings, _conclusion(plan))
        print("\n\n".join("\n".join(lines) for lines in paragraphs))
    return 0 if plan.fits else 1


def _gather_inputs(
    options: Options, ranks: int, hosts: int, device_memory: int | None
) -> tuple[PlanInputs, list[str]]:
    """Return the plan's inputs, and notes on what had to be assumed. No weight is downloaded."""
    folder = hub.fetch_config_files(
        options.model, options.revision, options.download_dir, hub.CONFIG_FILES
    )
    config = devices.checked_config(folder, options, ranks)
    memories, back_end = _describe_host(options, ranks // hosts, device_memory)
    aliases = FAMILIES[config.model_type].aliases
    headers = Checkpoint(folder, aliases) if has_weights(folder) else None
    dtype = choose_dtype(options.dtype, config)
    build_options = devices.build_options(options, config, hub.CONFIG_FILES)
    model = dry_run(folder, config, headers, back_end, dtype, build_options)
    caveats = []
    if not model.weights_known:
        caveats.append(
            "the weights are quantised and their headers are not at hand; they count as 0"
        )
    elif not headers:
        caveats.append("the weights' headers are not at hand, so this trusts config.json")
    return PlanInputs(model, options, tuple(memories * hosts)), caveats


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
    if not sizes.inputs.model.weights_known:
        return ["The reserve and the arena fit."]
    return [
        f"It fits. The KV cache holds {sizes.num_blocks * sizes.inputs.block_size} tokens: "
        f"{plan.max_concurrency} sequence(s) of the full {sizes.max_seq_len}, each taking "
        f"{format_bytes(sizes.sequence_bytes)}."
    ]
