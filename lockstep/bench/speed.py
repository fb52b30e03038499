"""The `speed`, `int8` and `sampling` suites, which measure tokens a second.

All but `sampling` compare with llama.cpp, if it was given.
"""

from functools import partial

from lockstep.bench.client import (
    GREEDY,
    PREFILL_TOKENS,
    SAMPLED,
    SCHEMA,
    STREAMS,
    Client,
)
from lockstep.bench.context import BenchContext
from lockstep.bench.perplexity import perplexity
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, Server
from lockstep.bench.trials import Rates, Trials, interleaved, ratio_of_medians, ratios

# Each workload's label, by the name of its method on both `Client` and `LlamaCpp`.
WORKLOADS = {
    "decode_one": "Decode, 1 stream",
    "prefill": f"Prefill, {PREFILL_TOKENS} tokens",
    "decode_many": f"Decode, {STREAMS} streams",
}
LLAMA_CPP = "llama.cpp"


def speed_suite(bench: BenchContext) -> list[Table]:
    """Time each workload on one rank and on two, or else on the server at `--url`."""
    clients = {bench.url or f"1 x {bench.threads}": bench.client()}
    tables = []
    if not bench.url:
        server = bench.server(ranks=2)
        two_ranks = clients[f"2 x {max(bench.threads // 2, 1)}"] = Client(server.url)
        tables.append(_resource_table(server, two_ranks))
    prompts = bench.prompts(next(iter(clients.values())))
    trials: Trials = {}
    for workload, label in WORKLOADS.items():
        for name, client in clients.items():
            trials[label, name] = partial(getattr(client, workload), prompts)
            # Warm up, because the first use of each page of memory is a page fault.
            trials[label, name]()
        if bench.llama_cpp:
            trials[label, LLAMA_CPP] = getattr(bench.llama_cpp, workload)
    heading = "Server" if bench.url else "Ranks x threads"
    return [_comparison_table(interleaved(trials, bench.runs), heading), *tables]


def int8_suite(bench: BenchContext) -> list[Table]:
    """Measure what `--quantization int8` gains in speed, and what it costs in perplexity."""
    clients = {
        "as stored": bench.client(),
        "int8": bench.client(f"{BASELINE_FLAGS} --quantization int8"),
    }
    prompts, label = bench.prompts(clients["as stored"]), WORKLOADS["decode_one"]
    trials: Trials = {
        (label, name): partial(client.decode_one, prompts) for name, client in clients.items()
    }
    if bench.llama_cpp_q8:
        trials[label, LLAMA_CPP] = bench.llama_cpp_q8.decode_one
    rates = interleaved(trials, bench.runs)
    return [_comparison_table(rates, "Weights", " The peer has Q8_0."), _perplexity_table(clients)]


def _perplexity_table(clients: dict[str, Client]) -> Table:
    rows: list[Row] = []
    measured = {name: perplexity(client) for name, client in clients.items()}
    for name, (value, tokens) in measured.items():
        change = f"{value / measured['as stored'][0] - 1:+.2%}"
        rows.append({"Weights": name, "Tokens": tokens, "Perplexity": value, "Change": change})
    return Table("Perplexity.", rows)


def sampling_suite(bench: BenchContext) -> list[Table]:
    """Compare the speed of sampling, and of following a JSON schema, with greedy decoding."""
    client = bench.client()
    modes = {"Sampled": SAMPLED, "Greedy": GREEDY, "JSON schema": SCHEMA}
    trials: Trials = {
        (str(streams), mode): partial(client.decode_with, sampling, streams, bench.prompts(client))
        for streams in (1, STREAMS)
        for mode, sampling in modes.items()
    }
    rates = interleaved(trials, bench.runs)
    rows: list[Row] = [
        {
            "Decoding": mode,
            "Streams": int(streams),
            "Tokens/s": ours,
            "Against greedy": ratios(ours, rates[streams, "Greedy"]),
        }
        for (streams, mode), ours in rates.items()
    ]
    return [Table("Sampling and schemas, against greedy decoding.", rows)]


def _resource_table(server: Server, client: Client) -> Table:
    """Measure the memory of the second rank, and the CPU time of the idle server."""
    client.decode_one([list(range(16))])
    resident, peak = server.resident_bytes(rank=1)
    row: Row = {"Worker, GB resident": resident / 1e9, "At its peak": peak / 1e9}
    row["Idle server, % of a core"] = 100 * server.idle_load()
    return Table("Two ranks, after a short request.", [row])


def _comparison_table(rates: Rates, heading: str, note: str = "") -> Table:
    """Put each of Lockstep's rates beside llama.cpp's. `heading` titles the servers' names."""
    rows: list[Row] = [
        {
            "Workload": label,
            heading: name,
            "Lockstep": ours,
            LLAMA_CPP: rates.get((label, LLAMA_CPP)),
            "Ratio": ratio_of_medians(ours, rates.get((label, LLAMA_CPP))),
        }
        for (label, name), ours in rates.items()
        if name != LLAMA_CPP
    ]
    return Table(f"Tokens a second.{note}", rows)
