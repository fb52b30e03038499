"""The `weight-updates` and `python` suites: what a trainer waits for."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from safetensors.torch import load_file

from lockstep.api.llm import LLM
from lockstep.api.sampling_params import SamplingParams
from lockstep.bench.client import STREAM_TOKENS, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.memory import OPTIONS, apply_worst_load
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU
from lockstep.bench.trials import Trials, interleaved, ratios, seconds_of
from lockstep.model.loading import hub
from lockstep.model.loading.checkpoint import all_shards
from lockstep.model.loading.config import read_config

RANKS = 2
NUM_PROMPTS, PROMPT_TOKENS = 48, 16


def weight_updates_suite(bench: BenchContext) -> list[Table]:
    """Update a server with its own checkpoint. Waking up loads that too, and does nothing else."""
    folder = hub.fetch_config_files(bench.model)
    server = bench.server(f"{OPTIONS} {ON_CPU} --enable-weight-updates", RANKS)
    client = Client(server.url)
    at_start = server.last_time("rank ready") - server.last_time("memory plan")
    asleep = [0] * RANKS

    def wake_up() -> float:
        client.post("/sleep", {})
        asleep[:] = (server.resident_bytes(rank)[0] for rank in range(RANKS))
        return seconds_of(partial(client.post, "/wake_up", {}))

    apply_worst_load(server, read_config(folder, 1).vocab_size)  # So that the caches are full.
    update = partial(client.post, "/update_weights", {"weight_dir": str(folder)})
    trials: Trials = {("folder", ""): partial(seconds_of, update), ("load", ""): wake_up}
    seconds = interleaved(trials, bench.runs)
    totals = {event["rank"]: event["total"] for event in server.events("memory plan")}
    memory: list[Row] = [
        {
            "Rank": rank,
            "Plan's total, MB": totals[rank] / 1e6,
            "Peak, MB": server.resident_bytes(rank)[1] / 1e6,
            "Awake, MB": server.resident_bytes(rank)[0] / 1e6,
            "Asleep, MB": asleep[rank] / 1e6,
        }
        for rank in range(RANKS)
    ]
    bench.stack.close()

    def row(name: str, own: list[float], load: list[float]) -> Row:
        return {"From": name, "Update, s": own, "Load, s": load, "Ratio": ratios(own, load)}

    tensors = {
        name: t for shard in all_shards(folder) for name, t in load_file(folder / shard).items()
    }
    with LLM(bench.model, ranks=RANKS, threads=max(bench.threads // RANKS, 1), device="cpu") as llm:

        def wake_llm() -> float:
            llm.sleep()
            return seconds_of(llm.wake_up)

        trials = {("sent", ""): partial(seconds_of, partial(llm.update_weights, tensors))}
        sent = interleaved(trials | {("load", ""): wake_llm}, bench.runs)
    rows = [
        row("A folder", seconds["folder", ""], seconds["load", ""]),
        row("A trainer's tensors", sent["sent", ""], sent["load", ""]),
    ]
    title = f"A weight update on {RANKS} ranks. At start-up the same load took {at_start:.3g} s."
    return [
        Table(title, rows),
        Table("Resident memory, over the worst load and the updates.", memory),
    ]


def python_suite(bench: BenchContext) -> list[Table]:
    """Give `LLM.generate` and a server the same prompts, all at once."""
    client = Client(bench.server(BASELINE_FLAGS).url)
    options = {"speculative": "off", "enable_prefix_caching": False, "threads": bench.threads}
    llm = bench.stack.enter_context(LLM(bench.model, **options))  # type: ignore[arg-type]
    texts = bench.prompts(client)
    prompts = [texts[n % len(texts)][n:][:PROMPT_TOKENS] for n in range(NUM_PROMPTS)]
    params = SamplingParams(seed=1, max_tokens=STREAM_TOKENS, ignore_eos=True, logprobs=0)

    def complete(prompt: list[int]) -> object:
        fields = ("seed", "max_tokens", "ignore_eos", "logprobs", "temperature", "top_p", "top_k")
        body = {name: getattr(params, name) for name in fields}
        return json.loads(client.post("/v1/completions", body | {"prompt": prompt}))

    def over_http() -> None:
        with ThreadPoolExecutor(NUM_PROMPTS) as pool:
            list(pool.map(complete, prompts))

    def in_python() -> None:
        llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)

    def rate(run: Callable[[], None]) -> float:
        return NUM_PROMPTS * STREAM_TOKENS / seconds_of(run)

    trials: Trials = {(run.__name__, ""): partial(rate, run) for run in (in_python, over_http)}
    python, http = interleaved(trials, bench.runs).values()
    row: Row = {"LLM.generate": python, "HTTP": http, "Ratio": ratios(python, http)}
    return [Table(f"Tokens a second, for {NUM_PROMPTS} sampled answers on one rank.", [row])]
