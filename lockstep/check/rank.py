"""A rank of `lockstep check`. Rank 0 prints each line of the report as soon as it is known."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
import torch

from lockstep import __version__, logs
from lockstep.check import timing
from lockstep.check.answers import MODELS, Answers, WrongAnswer, run_requests
from lockstep.check.command import VERDICT_FILE
from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo, name_numbers
from lockstep.collectives.rendezvous import rendezvous, upgrade_transports
from lockstep.model.kernels.selector import choose_kernels
from lockstep.ranks.options import Options
from lockstep.ranks.startup import devices, gpu_host
from lockstep.ranks.startup.consensus import Consensus, StartupError
from lockstep.ranks.startup.startup import Startup

T = TypeVar("T")

# The tuned kernels may be this many times as far from the reference in float32 as the reference in
# bfloat16 is.
TOLERANCE = 3.0
OPTIONS: dict[str, Any] = {
    "max_batch_size": 4, "max_prefill_tokens": 300, "enable_prefix_caching": False,
    "adaptive_prefill": False, "shared_memory": False, "step_timeout": 300.0,
}  # fmt: skip


class Finding(msgspec.Struct):
    """What one rank has found of one model, on its own."""

    distance: float = 0.0  # From the reference, in units of the reference's own rounding.
    ignores_batch: bool = True
    answers: Answers | None = None
    error: str = ""


class Check:
    """All ranks call the same methods."""

    def __init__(self, folder: Path, device_name: str, rank_info: RankInfo) -> None:
        self._folder, self._rank_info = folder, rank_info
        self._group = group = rendezvous(rank_info)
        consensus = Consensus(group, logs_errors=rank_info.rank == 0)
        self._device = device = consensus.run(lambda: devices.choose_device(device_name, rank_info))
        if device.type == "cuda":
            consensus.run(lambda: gpu_host.try_kernels(device, "auto"))
            if group.world_size > 1:
                gpu_host.connect_gpus(group, device, on_loopback=True)
        upgrade_transports(group, shared_memory=True)
        self._threads = devices.threads(Options(), rank_info.world_size)
        self._ops = choose_kernels("auto", device, torch.bfloat16, self._threads)
        self.has_failed = False

    def run(self) -> None:
        on_gpu, ranks = self._device.type == "cuda", self._group.world_size
        name = torch.cuda.get_device_name(self._device) if on_gpu else "CPU"
        over = f", over {self._group.tensors.name}" if self._group.tensors else ""
        self._say(f"Lockstep {__version__}, torch {torch.__version__}, kernels {self._ops.variant}")
        self._say(f"{ranks} rank(s) on {name}{over}\n")
        if ranks > 1:
            self._check_sums()
        # Ranks begin with different models, so that each finds the others' kernels compiled.
        first = self._rank_info.rank % len(MODELS)
        mine = {family: self._run_alone(family) for family in [*MODELS][first:] + [*MODELS][:first]}
        for family in MODELS:
            self._check_model(family, self._gather(mine[family], Finding))
        self._say("")
        self._time()
        self._say("\nFAILED" if self.has_failed else "\nAll comparisons passed.")

    def _check_sums(self) -> None:
        def terms(rank: int) -> torch.Tensor:
            generator = torch.Generator().manual_seed(rank)
            return torch.randint(1 << 40, [1 << 16], generator=generator).double()

        group = self._group
        total = group.all_reduce(terms(group.rank).to(self._device)).cpu()
        is_exact = total.equal(torch.stack([*map(terms, range(group.world_size))]).sum(0))
        self._report("Sums over the ranks are exact", self._gather(is_exact, bool))

    def _options(self, family: str, **changes: Any) -> Options:
        usual: dict[str, Any] = OPTIONS | {"device": self._device.type, "threads": self._threads}
        return Options(str(self._folder / family), **usual | changes)

    def _run_alone(self, family: str) -> Finding:
        def answers(*at_once: bool, **changes: Any) -> list[Answers]:
            own = RankInfo(local_rank=self._rank_info.local_rank)
            return run_requests(Startup(self._options(family, **changes), own), at_once)

        (exact,), (rounded,) = (
            answers(True, device="cpu", kernels="torch", dtype=dtype)
            for dtype in ("float32", "bfloat16")
        )
        try:
            together, one_by_one = answers(True, False)
        except (WrongAnswer, StartupError) as error:
            return Finding(error=str(error))
        distance = together.distance(exact) / rounded.distance(exact)
        return Finding(distance, together == one_by_one, together)

    def _check_model(self, family: str, by_rank: list[Finding]) -> None:
        if errors := [each.error for each in by_rank if each.error]:
            self._report(f"{family} runs ({errors[0]})", [not each.error for each in by_rank])
            return
        worst = max(each.distance for each in by_rank)
        claim = f"{family} agrees with the reference ({worst:.1f} times its rounding error)"
        self._report(claim, [each.distance <= TOLERANCE for each in by_rank])
        self._report(f"{family} has the same bits in any batch", [r.ignores_batch for r in by_rank])
        if len(by_rank) == 1:
            return
        answers = [each.answers for each in by_rank]
        usual = max(answers, key=answers.count)
        self._report(f"{family} has the same bits on each rank", [own == usual for own in answers])
        claim, rank_info = f"{family} has the same bits on all ranks together", self._rank_info
        group = Group(rank_info.rank, rank_info.world_size, self._group.host)
        try:
            shared = run_requests(Startup(self._options(family), rank_info, group), (True,))
            self._report(claim, [shared in ([], [usual])])
        except (WrongAnswer, StartupError) as error:
            self._report(f"{claim} ({error})", [False])

    def _time(self) -> None:
        # The reference's kernels have changed torch's threads, and the limits need them all.
        torch.set_num_threads(self._threads)
        rates = timing.kernel_rates(self._ops)
        if self._group.world_size > 1:
            self._group.all_gather_bytes(b"")
            latency, rate = timing.collective_times(self._group, self._device)
            rates.append(rate)
        for by_rank in zip(*self._gather(rates, list[timing.Rate]), strict=True):
            rank, slowest = min(enumerate(by_rank), key=lambda each: each[1].per_second)
            line = f"{slowest.work:32}{slowest.per_second / 1e9:9,.1f} G{slowest.unit}/s"
            if slowest.limit:
                line += f", {slowest.per_second / slowest.limit:.0%} of {slowest.limit_name}"
            if slowest.per_second < 0.8 * (best := max(each.per_second for each in by_rank)):
                line += f". That is rank {rank}, and the fastest has {best / 1e9:,.1f}"
            self._say(line)
        if self._group.world_size > 1:
            self._say(f"{'Sum of one row over the ranks':32}{latency * 1e6:9,.1f} microseconds")

    def _gather(self, value: T, kind: type[T]) -> list[T]:
        messages = self._group.all_gather_bytes(msgspec.msgpack.encode(value))
        return [msgspec.msgpack.decode(message, type=kind) for message in messages]

    def _report(self, claim: str, holds_by_rank: list[bool]) -> None:
        failed = [rank for rank, holds in enumerate(holds_by_rank) if not holds]
        self.has_failed |= bool(failed)
        where = (
            f": not on {name_numbers('rank', failed)}" * (len(holds_by_rank) > 1) if failed else ""
        )
        self._say(f"{'FAILED' if failed else 'ok':8}{claim}{where}")

    def _say(self, line: str) -> None:
        if self._rank_info.rank == 0:
            print(line, flush=True)


@torch.inference_mode()
def main(folder: str, device: str) -> NoReturn:
    rank_info = RankInfo.from_environment()
    logs.configure(logs.LogSettings("error"), rank=rank_info.rank)
    try:
        check = Check(Path(folder), device, rank_info)
        check.run()
        has_failed = check.has_failed
    except StartupError:  # Its reason has been logged.
        has_failed = True
    if rank_info.rank == 0:
        Path(folder, VERDICT_FILE).write_text(str(int(has_failed)))
    os._exit(0)  # In a normal exit, a communicator's destructor can wait for ever.


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
