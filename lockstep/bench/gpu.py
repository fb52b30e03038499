"""Times the scheduler and the step on every GPU, against the limit that memory bandwidth sets.

Run by `make gpu-check`, under torchrun. It leaves out HTTP, so that it can count the experts read.
Each line is printed as it is measured, so a run that is cut off keeps what it has found.
"""

import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from lockstep import logs
from lockstep.bench.weights import RandomCheckpoint
from lockstep.check.timing import device_seconds, read_rate
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.rendezvous import rendezvous
from lockstep.model.kernels.gpu.gemm_shapes import LARGE, MEDIUM, SMALL, GemmShape, for_few_rows
from lockstep.model.kernels.types import RouterOutput
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.moe import MoE
from lockstep.ranks.options import Options
from lockstep.ranks.runner.cuda_graphs import CudaGraphRunner
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.startup.startup import Startup
from lockstep.scheduler.request import Request, SamplingParams
from lockstep.scheduler.step_plan import StepPlan

if TYPE_CHECKING:
    from lockstep.model.kernels.gpu.ops import TritonKernels

# The shapes of Qwen3-30B-A3B.
CONFIG = {
    "model_type": "glm4_moe", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "use_qk_norm": True,
    "partial_rotary_factor": 1.0, "n_routed_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "n_shared_experts": 0, "first_k_dense_replace": 0,
    "vocab_size": 151936, "max_position_embeddings": 40960,
}  # fmt: skip
LAYER_BYTES = 1.25e9
OTHER_BYTES = 14e9  # The embedding, the head, the KV cache and the plan's reserve.
KV_BYTES = 4 << 30
STEPS = 64
COUNTED_STEPS = 4
COMPARED_STREAMS = (1, 4, 16, 64)
GEMM_SHAPES = {
    "16 rows": for_few_rows(SMALL),
    "16 rows, unsplit": SMALL,
    "64 rows": for_few_rows(MEDIUM),
    "128 rows": for_few_rows(LARGE),
}


@dataclass
class Timings:
    """In seconds: each whole step, and its cross-check, from when its results reach the host."""

    steps: list[float] = field(default_factory=list)
    checks: list[float] = field(default_factory=list)

    @property
    def step(self) -> float:
        return statistics.median(self.steps)


class Bench:
    """Every rank calls the same methods, with a scheduler of its own. Rank 0's plans are run.

    It drives the executor directly, not through an `Engine`, so that all ranks can run this code.
    """

    def __init__(self, folder: Path, rank_info: RankInfo) -> None:
        options = Options(
            model=str(folder), device="cuda", speculative="off", max_batch_size=64,
            enable_prefix_caching=False, kv_cache_memory_bytes=KV_BYTES, gpu_memory_utilization=1.0,
            async_scheduling=False,
        )  # fmt: skip
        startup = Startup(options, rank_info, rendezvous(rank_info))
        startup.read_config()
        self.executor = startup.load(lambda path, _: RandomCheckpoint(path, torch.device("cuda")))
        startup.finish()
        self.planned_bytes = startup.plan.breakdown(rank_info.rank).total
        self.scheduler = startup.make_scheduler()
        self.streams: list[str] = []

    @property
    def runner(self) -> ModelRunner:
        return self.executor.runner

    def start(self, streams: int, context: int, sampling: SamplingParams) -> float:
        """Replace the running sequences by new ones. Returns the seconds that prefill took."""
        for name in self.streams:
            self.scheduler.abort_request(name)
        self.streams = [str(number) for number in range(streams)]
        rng, vocabulary = random.Random(0), range(self.scheduler.config.vocab_size)
        for name in self.streams:
            prompt = rng.choices(vocabulary, k=context)
            self.scheduler.add_request(Request(name, prompt, sampling=sampling))
        began = time.perf_counter()
        while self.step().first_logits[-1] < streams:
            pass
        return time.perf_counter() - began

    def step(self) -> StepPlan:
        """Run a step that does not run ahead, so that its parts can be timed."""
        executor, step = self.executor, self.scheduler.schedule()
        plan = executor.announce(None if self.runner.group.rank else step.plan)
        proposed = executor.propose(executor.launch(plan))
        executor.runner.wait(proposed.is_done)
        arrived, results = time.perf_counter(), executor.finish(proposed)
        self.check_seconds = time.perf_counter() - arrived
        for failure in results.failures.values():
            raise RuntimeError(failure.message)
        self.scheduler.update(step, results)
        return plan

    def time(self, steps: int) -> Timings:
        timings = Timings()
        for _ in range(steps):
            began = time.perf_counter()
            self.step()
            timings.steps.append(time.perf_counter() - began)
            timings.checks.append(self.check_seconds)
        return timings

    def eagerly(self) -> AbstractContextManager[None]:
        eager = ModelRunner(
            self.runner.group,
            self.runner.decoder,
            self.runner.scheduler_config,
            self.runner.block_tables,
        )
        return self._using(eager)

    @contextmanager
    def with_gemm_shape(self, shape: GemmShape) -> Iterator[None]:
        """Capture the graphs again in that shape. Sequences must be started anew afterwards."""
        usual = self.runner
        gemms = cast("TritonKernels", usual.ops).gemms
        chosen, gemms.fixed_shape = gemms.fixed_shape, shape
        with self._using(CudaGraphRunner(usual.group, usual.decoder, usual.scheduler_config, 0)):
            yield
        gemms.fixed_shape = chosen

    @contextmanager
    def _using(self, runner: ModelRunner) -> Iterator[None]:
        usual = self.executor.swap_runner(runner)
        yield
        self.executor.swap_runner(usual)

    def gemm_seconds(self, rows: int) -> dict[str, float]:
        """Time each kind of GEMM of a step, over every layer, so that few weights stay cached."""
        ops, decoder = self.runner.ops, self.runner.decoder
        mixers = [mixer for mixer in decoder.mixers if isinstance(mixer, Attention)]
        linears = {
            "QKV": [mixer.qkv for mixer in mixers],
            "Output": [mixer.out.weight for mixer in mixers],
            "Router": [moe.router for moe in decoder.moes],
            "LM head": [decoder.lm_head.weight],
        }
        generator = torch.Generator().manual_seed(0)

        def normal(columns: int) -> torch.Tensor:
            return torch.randn(rows, columns, generator=generator).to(ops.device)

        def total_seconds(calls: list[partial[torch.Tensor]]) -> float:
            return device_seconds(ops.device, lambda: [call() for call in calls], repeats=4)

        seconds = {}
        for name, weights in linears.items():
            x = normal(weights[0].in_features).to(ops.dtype)
            seconds[name] = total_seconds([partial(ops.linear, x, weight) for weight in weights])
        first = decoder.moes[0]
        x = normal(first.experts.hidden_size).to(ops.dtype)
        scores, ids = normal(first.router.out_features).topk(first.routing.top_k)
        seconds["Experts"] = total_seconds(
            [partial(ops.experts, x, ids.int(), scores, moe.experts) for moe in decoder.moes]
        )
        return seconds

    def bytes_read(self) -> float:
        """Count the weights and KV that this rank must read in a step, each expert once."""
        decoder, total = self.runner.decoder, 0
        for _ in range(COUNTED_STEPS):
            load_before = decoder.expert_load.clone()
            total += int(self.step().entries.start.sum()) * decoder.footprint().token_bytes
            total += decoder.lm_head.weight.data.nbytes
            is_used = (decoder.expert_load > load_before).tolist()
            for layer, used in zip(decoder.stack.layers, is_used, strict=True):
                assert isinstance(layer.mlp, MoE) and isinstance(layer.mixer, Attention)
                matrices = (layer.mixer.qkv, layer.mixer.out.weight, layer.mlp.router)
                total += sum(m.data.nbytes for m in matrices)
                experts = layer.mlp.experts
                expert_bytes = experts.gate_up.data[0].nbytes + experts.down.data[0].nbytes
                total += sum(used[index] for index in experts.shard) * expert_bytes
        return total / COUNTED_STEPS

    def fingerprint_seconds(self, rows: int) -> float:
        """Time the fingerprint kernels of a step of that many rows."""
        ops, decoder, moe = self.runner.ops, self.runner.decoder, self.runner.decoder.moes[0]
        residual = torch.randn(rows, moe.experts.hidden_size, device=ops.device)
        positions, normed = (
            torch.zeros_like(residual[:, 0], dtype=torch.int32),
            residual.to(ops.dtype),
        )
        logits = ops.linear(normed, moe.router)
        weights, ids = logits.topk(moe.routing.top_k)
        router, evidence = RouterOutput(logits, ids.int(), weights), decoder.evidence.by_layer
        return len(evidence) * device_seconds(
            ops.device,
            lambda: ops.evidence.fingerprint(evidence[0], positions, residual, normed, router),
        )


def measure(bench: Bench, rate: float) -> Iterator[str]:
    yield from [
        "| Streams | Prompt | Prefill, tokens/s | Step, ms (least to most) | Tokens/s | GB read "
        "| Share of limit | Cross-check | Sampled, ms | Top-p, ms | Eager, ms |",
        "|---" * 11 + "|",
    ]
    for streams, context in ((1, 128), (64, 128), (1, 16384)):
        bench.start(streams, context, SamplingParams(temperature=1.0))
        sampled = bench.time(STEPS // 4)
        bench.start(streams, context, SamplingParams(temperature=0.8, top_p=0.95))
        top_p = bench.time(STEPS // 4)
        prefill = bench.start(streams, context, SamplingParams())
        armed = bench.time(STEPS // 2)
        read = bench.bytes_read()
        armed.steps += bench.time(STEPS // 2).steps
        with bench.eagerly():
            eager = bench.time(STEPS // 4)
        check = (statistics.median(armed.checks) + bench.fingerprint_seconds(streams)) / armed.step
        yield (
            f"| {streams} | {context} | {streams * context / prefill:.0f} | {armed.step * 1e3:.2f} "
            f"({min(armed.steps) * 1e3:.2f} to {max(armed.steps) * 1e3:.2f}) "
            f"| {streams / armed.step:.0f} | {read / 1e9:.1f} | {read / rate / armed.step:.0%} "
            f"| {check:.1%} | {sampled.step * 1e3:.2f} | {top_p.step * 1e3:.2f} "
            f"| {eager.step * 1e3:.2f} |"
        )
    free, total = torch.cuda.mem_get_info()
    yield (
        f"\nThe memory plan allowed {bench.planned_bytes / 1e9:.2f} GB, and "
        f"{(total - free) / 1e9:.2f} GB of the GPU is in use."
    )


def compare_gemm_shapes(bench: Bench) -> Iterator[str]:
    """Time whole steps, and their GEMMs, with each shape in turn."""
    yield "\nMilliseconds in a step, with every GEMM in one shape:\n"
    yield "| GEMMs | Streams | Step (least to most) | QKV | Output | Router | LM head | Experts |"
    yield "|---" * 8 + "|"
    for name, shape in GEMM_SHAPES.items():
        with bench.with_gemm_shape(shape):
            for streams in COMPARED_STREAMS:
                bench.start(streams, 128, SamplingParams())
                timings, gemms = bench.time(STEPS), bench.gemm_seconds(streams)
                yield (
                    f"| {name} | {streams} | {timings.step * 1e3:.2f} "
                    f"({min(timings.steps) * 1e3:.2f} to {max(timings.steps) * 1e3:.2f}) | "
                    + " | ".join(f"{seconds * 1e3:.2f}" for seconds in gemms.values())
                    + " |"
                )


def main() -> None:
    rank_info = RankInfo.from_environment()
    logs.configure(logs.LogSettings("warning"), rank=rank_info.rank)
    torch.cuda.set_device(rank_info.local_rank)
    rate = read_rate(torch.device("cuda", rank_info.local_rank))
    torch.cuda.empty_cache()
    weight_bytes = torch.cuda.mem_get_info()[1] - OTHER_BYTES
    layers = max(min(int(weight_bytes * rank_info.world_size / LAYER_BYTES), 48), 1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
        bench = Bench(Path(folder), rank_info)
    heading = (
        f"{rank_info.world_size} x {torch.cuda.get_device_name()}, "
        f"{rate / 1e12:.2f} TB/s measured. "
        f"{layers} of Qwen3-30B-A3B's 48 layers, with random bf16 weights.\n"
    )
    for line in chain([heading], measure(bench, rate), compare_gemm_shapes(bench)):
        if rank_info.rank == 0:
            print(line, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
