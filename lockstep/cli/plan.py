"""`lockstep plan`: the preflight that `serve` would run, without starting a rank."""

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


def show_plan(options: Options, ranks: int, hosts: int, card: int | None, as_json: bool) -> int:
    try:
        case, caveats = _case(options, ranks, hosts, card)
    except (ModelError, OSError) as error:
        print(f"lockstep plan: {error}", file=sys.stderr)
        return 2
    plan = make_plan(case)
    notes = caveats + report.notes(plan)
    if as_json:
        record = msgspec.json.encode(report.record(plan) | {"notes": notes})
        print(msgspec.json.format(record).decode())
    else:
        warnings = [f"warning: {warning}" for warning in report.warnings(plan)]
        verdict = [_fitting(plan)]
        if not plan.fits:
            verdict = [f"It does not fit. {report.shortfall(plan)}", *report.cures(plan)]
        parts = ([_heading(plan)], report.table(plan), notes + warnings, verdict)
        print("\n\n".join("\n".join(lines) for lines in parts))
    return 0 if plan.fits else 1


def _case(
    options: Options, ranks: int, hosts: int, card: int | None
) -> tuple[PlanInputs, list[str]]:
    folder = hub.fetch_config_files(
        options.model, options.revision, options.download_dir, hub.CONFIG_FILES
    )
    config = devices.checked_config(folder, options, ranks)
    rooms, kernels = _machine(options, ranks // hosts, card)
    headers = (
        Checkpoint(folder, FAMILIES[config.model_type].aliases) if has_weights(folder) else None
    )
    dtype = choose_dtype(options.dtype, config)
    model = dry_run(
        folder,
        config,
        headers,
        kernels,
        dtype,
        devices.build_options(options, config, hub.CONFIG_FILES),
    )
    caveats = []
    if not model.weights_known:
        caveats.append(
            "the weights are quantised and their headers are not at hand; they count as 0"
        )
    elif not headers:
        caveats.append("the weights' headers are not at hand, so this trusts config.json")
    return PlanInputs(model, options, tuple(rooms * hosts)), caveats


def _machine(options: Options, ranks: int, card: int | None) -> tuple[list[AvailableMemory], str]:
    """The room of each of one host's ranks, and the kernels."""
    if card:
        return [empty_gpu(card)] * ranks, "torch" if options.kernels == "torch" else "triton"
    device = devices.choose_device(options.device, RankInfo(0, ranks, 0, ranks))
    kernels, threads = resolve_back_end(options.kernels, device)[0], devices.threads(options, ranks)
    if device.type == "cuda":
        return [measure_memory(torch.device("cuda", n), 1, threads) for n in range(ranks)], kernels
    room = measure_memory(device, ranks, threads, FRONT_END_BYTES, started=1)
    return [room] * ranks, kernels


def _heading(plan: MemoryPlan) -> str:
    case = plan.sizes.inputs
    room = case.memories[plan.tightest]
    drafts = f"{case.drafts} by {case.method}" if case.drafts else "none"
    return (
        f"{case.world_size} x {format_bytes(room.total)} ({room.device}); batch size {plan.sizes.batch}; "
        f"drafts: {drafts}. Rank {plan.tightest} is the tightest."
    )


def _fitting(plan: MemoryPlan) -> str:
    sizes = plan.sizes
    if not sizes.inputs.model.weights_known:
        return "The reserve and the arena fit."
    return (
        f"It fits. The KV cache holds {sizes.blocks * sizes.inputs.block_size} tokens: "
        f"{plan.full_sequences} sequence(s) of the full {sizes.length}, each taking "
        f"{format_bytes(sizes.sequence_bytes)}."
    )
