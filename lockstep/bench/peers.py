"""The `peers` suite: Lockstep at 16, 8 and 4 bits, beside ik_llama.cpp, vLLM and the limit."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from lockstep.bench import gguf_values
from lockstep.bench.bandwidth import BandwidthProbe, bytes_read
from lockstep.bench.client import (
    STREAM_PROMPT_TOKENS,
    STREAM_TOKENS,
    STREAMS,
    BenchError,
    Client,
    WorkloadRates,
)
from lockstep.bench.context import BenchContext
from lockstep.bench.perplexity import perplexity
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU, WORKLOAD_CONTEXT, quantization_flag
from lockstep.bench.speed import WORKLOADS
from lockstep.bench.trials import ratio_of_medians
from lockstep.bench.vllm import run_vllm
from lockstep.model.loading import hub
from lockstep.model.loading.config import read_config

LOCKSTEP, IK, VLLM = "Lockstep", "ik_llama.cpp", "vLLM"
# The values of --quantization, with the name of each and of the GGUF type that it is set against.
WEIGHTS = {None: "as stored", "int8": "int8, against Q8_0", "int4": "int4, against Q4_0"}
# Several servers run at once, so each has room only for the workloads.
OPTIONS = f"{BASELINE_FLAGS} {ON_CPU} --max-batch-size {STREAMS} --max-seq-len {WORKLOAD_CONTEXT}"

# By the value of --quantization and the engine: the rates of each run.
Results = dict[tuple[str | None, str], list[WorkloadRates]]


def peers_suite(bench: BenchContext) -> list[Table]:
    """Time every workload in each format on every engine, and score each format's perplexity."""
    folder, q4 = hub.fetch_config_files(bench.model), bench.ik_llama_cpp.get("int4")
    config = read_config(folder, 1)
    if config.quantization_config:
        raise BenchError("the peers suite needs a model that is not quantised already")
    q4_gguf = q4.gguf if q4 and config.model_type == gguf_values.FAMILY else None
    if q4_gguf and not find_spec("gguf"):
        raise BenchError("scoring --gguf-q4 needs gguf: pip install gguf")
    with bench.stack:
        clients = {each: bench.client(f"{OPTIONS} {quantization_flag(each)}") for each in WEIGHTS}
        # Scoring also warms each server up: the first use of each page of memory is a page fault.
        scores = {each or "as stored": perplexity(client) for each, client in clients.items()}
        results, bandwidth = _measure(bench, _engines(bench, clients, folder))
    if q4_gguf:
        scores["Q4_0's values"] = _gguf_perplexity(bench, q4_gguf, folder)
    return [_rate_table(results, bandwidth, folder), _perplexity_table(scores)]


def _engines(
    bench: BenchContext, clients: dict[str | None, Client], folder: Path
) -> dict[tuple[str | None, str], Callable[[], WorkloadRates]]:
    """Return what to time, in an order that puts Lockstep next to the peers of the same format."""
    prompts = bench.prompts(clients[None])
    engines: dict[tuple[str | None, str], Callable[[], WorkloadRates]] = {}
    if bench.vllm:
        vllm = bench.stack.enter_context(run_vllm(bench.vllm, folder, bench.threads))
        engines[None, VLLM] = partial(vllm.workload_rates, prompts)
        # Warm up, because it compiles kernels for each new shape.
        engines[None, VLLM]()
    for quantization, client in clients.items():
        engines[quantization, LOCKSTEP] = partial(client.workload_rates, prompts)
        if peer := bench.ik_llama_cpp.get(quantization):
            engines[quantization, IK] = peer.workload_rates
    return engines


def _measure(
    bench: BenchContext, engines: dict[tuple[str | None, str], Callable[[], WorkloadRates]]
) -> tuple[Results, float]:
    """Run the engines in turn. Return their rates, and the best bandwidth of any run."""
    probe, bandwidths = BandwidthProbe(bench.threads), []
    results: Results = defaultdict(list)
    for _ in tqdm(range(bench.runs), desc="Measuring", unit="run", disable=None):
        for key, workload_rates in engines.items():
            results[key].append(workload_rates())
        bandwidths.append(probe.measure())
    return results, max(bandwidths)


def _gguf_perplexity(bench: BenchContext, gguf: Path, source: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as scratch, bench.stack:
        folder = Path(scratch, "model")
        gguf_values.write_checkpoint(gguf_values.read_gguf(gguf), source, folder)
        return perplexity(bench.client(OPTIONS, model=str(folder)))


def _rate_table(results: Results, bandwidth: float, folder: Path) -> Table:
    rows: list[Row] = []
    for quantization, weights in WEIGHTS.items():
        _, one = bytes_read(folder, quantization)
        context = STREAM_PROMPT_TOKENS + STREAM_TOKENS // 2
        _, many = bytes_read(folder, quantization, STREAMS, context)
        # Prefill is bound by arithmetic, so memory sets it no useful limit.
        limits = {"decode_one": bandwidth / one, "decode_many": STREAMS * bandwidth / many}
        for workload in WorkloadRates._fields:
            ours, ik, vllm = (
                [getattr(run, workload) for run in results.get((quantization, engine), [])]
                for engine in (LOCKSTEP, IK, VLLM)
            )
            rows.append(
                {
                    "Weights": weights,
                    "Workload": WORKLOADS[workload],
                    LOCKSTEP: ours,
                    IK: ik or None,
                    f"Ratio to {IK}": ratio_of_medians(ours, ik),
                    VLLM: vllm or None,
                    f"Ratio to {VLLM}": ratio_of_medians(ours, vllm),
                    "Limit": limits.get(workload, ""),
                }
            )
    return Table(f"Tokens a second. Memory was read at {bandwidth / 1e9:.1f} GB/s.", rows)


def _perplexity_table(scores: dict[str, tuple[float, int]]) -> Table:
    stored, _ = scores["as stored"]
    rows: list[Row] = [
        {
            "Weights": name,
            "Tokens": tokens,
            "Perplexity": f"{value:.3f}",
            "Change": f"{value / stored - 1:+.2%}",
        }
        for name, (value, tokens) in scores.items()
    ]
    return Table("Perplexity.", rows)
