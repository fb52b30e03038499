"""The `limit` and `prefill` suites, which compare Lockstep with what else the same cores can do.

Decoding one stream is bound by memory bandwidth, so `limit` compares it with the time that it takes
just to read a token's bytes. `prefill` compares prefill with that of `transformers`.
"""

import itertools
import random
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from lockstep.bench.client import (
    PREFILL_TOKENS,
    SINGLE_STREAM_TOKENS,
    STREAM_PROMPT_TOKENS,
    STREAMS,
    BenchError,
)
from lockstep.bench.context import BenchContext
from lockstep.bench.packed import AS_STORED, in_format
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU, WORKLOAD_CONTEXT, quantization_flag
from lockstep.bench.trials import Trials, interleaved, ratios, seconds_of
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.selector import choose_kernels
from lockstep.model.kernels.types import Buffer
from lockstep.model.loading import hub
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.config import choose_dtype, read_config
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.model.quantization.formats import HostWeight

# This is 1 GiB of float32, far more than any cache holds.
PROBE_SHAPE = (1 << 16, 1 << 12)
# A server for each format runs at once, so each must be small.
ONE_STREAM = f"{BASELINE_FLAGS} {ON_CPU} --max-batch-size 1 --max-seq-len {WORKLOAD_CONTEXT}"


class BandwidthProbe:
    """Measures how fast memory can be read, by torch's sum, torch's GEMV, and Lockstep's GEMM."""

    def __init__(self, threads: int) -> None:
        ops = choose_kernels("auto", torch.device("cpu"), torch.float32, threads)
        torch.set_num_threads(threads)
        data, row = torch.rand(PROBE_SHAPE), torch.ones(1, PROBE_SHAPE[1])
        ops.reserve({Buffer("linear", len(data), torch.float32): 1})
        packed = ops.pack(HostWeight.plain(data))
        self._bytes = data.nbytes
        self._reads = (data.sum, partial(data.mv, row[0]), partial(ops.linear, row, packed))

    def measure(self) -> float:
        """Return the bytes a second of the quickest read, with three tries of each kind."""
        return self._bytes / min(seconds_of(read) for read in self._reads * 3)


def bytes_read(
    folder: Path,
    quantization: str | None = None,
    streams: int = 1,
    context: int = SINGLE_STREAM_TOKENS // 2,
) -> tuple[int, int]:
    """Return the size of all the weights, and the bytes that one step of decoding must read.

    `context` is a stream's mean length. Streams are taken to choose their experts at random.
    """
    config = read_config(folder, 1)
    headers = Checkpoint(folder, FAMILIES[config.model_type].aliases)
    options = BuildOptions(quantization=quantization)
    sizer = ModelSizer(folder, config, "torch", choose_dtype("auto", config), options)
    model = sizer.checked_against(headers)()
    footprint, weights = model.footprint, model.weights(0, 1)
    # Of the embedding a token reads one row, and of the experts those that it is routed to.
    unread = model.vocab_size * model.hidden_size * model.itemsize
    idle_experts = model.num_experts * (1 - footprint.top_k / model.num_experts) ** streams
    unread += round(idle_experts * model.expert_bytes)
    state = footprint.h_values * torch.float32.itemsize
    return weights, weights - unread + streams * (state + footprint.block_bytes(context))


def limit_suite(bench: BenchContext) -> list[Table]:
    """Compare one stream's rate in each weight format with the most that memory allows."""
    prompts = _random_prompts(hub.fetch_config_files(bench.model))
    models = {name: in_format(bench, name) for name in bench.formats or [AS_STORED]}
    trials: Trials = {}
    sizes = {}
    for name, (model, quantization) in models.items():
        client = bench.client(f"{ONE_STREAM} {quantization_flag(quantization)}", model=model)
        sizes[name] = bytes_read(hub.fetch_config_files(model), quantization)
        trials["decode", name] = partial(client.decode_one, prompts)
    trials["read", "memory"] = BandwidthProbe(bench.threads).measure
    rates = interleaved(trials, bench.runs)
    # The limit is the best of any run, so that a slow probe cannot flatter Lockstep.
    bandwidth = max(rates["read", "memory"])
    rows: list[Row] = [
        {
            "Format": name,
            "Weights, GB": weights / 1e9,
            "Read for a token, GB": read / 1e9,
            "Memory, GB/s": bandwidth / 1e9,
            "Tokens/s": rates["decode", name],
            "Share of the limit": [rate * read / bandwidth for rate in rates["decode", name]],
        }
        for name, (weights, read) in sizes.items()
    ]
    return [Table("One stream, against the time to read its bytes.", rows)]


def prefill_suite(bench: BenchContext) -> list[Table]:
    """Compare the rate of prefill with that of `transformers`, run in this process."""
    client, folder = bench.client(f"{BASELINE_FLAGS} {ON_CPU}"), hub.fetch_config_files(bench.model)
    prompts, config = _random_prompts(folder), read_config(folder, 1)
    if config.quantization_config:
        raise BenchError("transformers does not run quantised weights on a CPU")
    torch.set_num_threads(bench.threads)
    tokens = torch.tensor([list(itertools.chain(*prompts))[:PREFILL_TOKENS]])
    trials: Trials = {("prefill", "Lockstep"): partial(client.prefill, prompts)}
    # Without bf16 instructions torch is far quicker in float32, so `transformers` gets both.
    for dtype in dict.fromkeys((choose_dtype("auto", config), torch.float32)):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        name = f"transformers in {str(dtype).removeprefix('torch.')}"
        trials["prefill", name] = partial(_prefill_rate, model, tokens)
        # Warm up, because the first use of each page of memory is a page fault.
        _prefill_rate(model, tokens[:, :64])
    rates = interleaved(trials, bench.runs)
    ours = rates["prefill", "Lockstep"]
    rows: list[Row] = [
        {"Engine": name, "Tokens/s": theirs, "Lockstep's ratio": ratios(ours, theirs)}
        for (_, name), theirs in rates.items()
    ]
    return [Table(f"Prefill of {PREFILL_TOKENS} tokens.", rows)]


def _random_prompts(folder: Path) -> list[list[int]]:
    rng, vocabulary = random.Random(0), range(read_config(folder, 1).vocab_size)
    return [rng.choices(vocabulary, k=STREAM_PROMPT_TOKENS) for _ in range(STREAMS)]


@torch.inference_mode()
def _prefill_rate(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    return tokens.shape[1] / seconds_of(lambda: model(tokens, logits_to_keep=1))
