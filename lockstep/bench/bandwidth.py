"""One stream against the limit that bytes read set, and prefill beside transformers'."""

import itertools
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from lockstep.bench.client import (
    PREFILL_TOKENS,
    SINGLE_TOKENS,
    STREAM_PROMPT_TOKENS,
    STREAMS,
    BenchError,
)
from lockstep.bench.report import Row, Table
from lockstep.bench.server import CPU, PLAIN
from lockstep.bench.setting import Setting
from lockstep.bench.trials import Trials, interleaved, ratios
from model.families import FAMILIES
from model.kernels.selector import choose_kernels
from model.kernels.types import Buffer
from model.loading import hub
from model.loading.build import BuildOptions
from model.loading.checkpoint import Checkpoint
from model.loading.config import choose_dtype, read_config
from model.loading.dry_run import dry_run
from model.quantization.formats import HostWeight

PROBE_SHAPE = (1 << 16, 1 << 12)  # A GiB of float32, far more than any cache holds.


class Bandwidth:
    """Bytes a second: the best of torch's sum, torch's product and our own, at one row."""

    def __init__(self, threads: int) -> None:
        ops = choose_kernels("auto", torch.device("cpu"), torch.float32, threads)
        torch.set_num_threads(threads)
        data, row = torch.rand(PROBE_SHAPE), torch.ones(1, PROBE_SHAPE[1])
        ops.reserve({Buffer("linear", len(data), torch.float32): 1})
        packed = ops.pack(HostWeight.plain(data))
        self._bytes = data.nbytes
        self._reads = (data.sum, partial(data.mv, row[0]), partial(ops.linear, row, packed))

    def __call__(self) -> float:
        return self._bytes / min(_seconds(read) for read in self._reads * 3)


def bytes_read(folder: Path) -> tuple[int, int]:
    """All the weights, and what a token must read of them and of its sequence's state."""
    config = read_config(folder, 1)
    headers = Checkpoint(folder, FAMILIES[config.model_type].aliases)
    model = dry_run(folder, config, headers, "torch", choose_dtype("auto", config), BuildOptions())
    footprint, weights = model.footprint, model.weights(0, 1)
    # Of the embedding a token reads one row, and of the experts those that it is routed to.
    unread = model.vocab_size * model.hidden_size * model.itemsize
    unread += (model.num_experts - footprint.top_k) * model.expert_bytes
    state = 4 * footprint.h_values + footprint.block_bytes(SINGLE_TOKENS // 2)
    return weights, weights - unread + state


def against_limit(setting: Setting) -> list[Table]:
    client, folder = setting.client(f"{PLAIN} {CPU}"), hub.fetch_config_files(setting.model)
    (weights, read), bandwidth = bytes_read(folder), Bandwidth(setting.threads)
    trials: Trials = {
        ("decode", "ours"): partial(client.decode_one, _prompts(folder)),
        ("decode", "limit"): lambda: bandwidth() / read,
    }
    ours, limit = interleaved(trials, setting.runs).values()
    # The best that memory gave in any run: a slow probe must not flatter the share.
    row: Row = {
        "Weights, GB": weights / 1e9,
        "Read for a token, GB": read / 1e9,
        "Memory, GB/s": max(limit) * read / 1e9,
        "Tokens/s": ours,
        "Share of the limit": [rate / max(limit) for rate in ours],
    }
    return [Table("One stream, against the time to read its bytes.", [row])]


def beside_transformers(setting: Setting) -> list[Table]:
    client, folder = setting.client(f"{PLAIN} {CPU}"), hub.fetch_config_files(setting.model)
    prompts, config = _prompts(folder), read_config(folder, 1)
    if config.quantization_config:
        raise BenchError("transformers does not run quantised weights on a CPU")
    torch.set_num_threads(setting.threads)
    tokens = torch.tensor([list(itertools.chain(*prompts))[:PREFILL_TOKENS]])
    trials: Trials = {("prefill", "Lockstep"): partial(client.prefill, prompts)}
    # Without bf16 instructions torch is far quicker in float32, so the peer gets both.
    for dtype in dict.fromkeys((choose_dtype("auto", config), torch.float32)):
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        name = f"transformers in {str(dtype).removeprefix('torch.')}"
        trials["prefill", name] = partial(_prefill, peer, tokens)
        _prefill(peer, tokens[:, :64])  # The first use of a page of memory is a fault.
    rates = interleaved(trials, setting.runs)
    ours = rates["prefill", "Lockstep"]
    rows: list[Row] = [
        {"Engine": name, "Tokens/s": its, "Lockstep's ratio": ratios(ours, its)}
        for (_, name), its in rates.items()
    ]
    return [Table(f"Prefill of {PREFILL_TOKENS} tokens.", rows)]


def _prompts(folder: Path) -> list[list[int]]:
    rng, vocabulary = random.Random(0), range(read_config(folder, 1).vocab_size)
    return [rng.choices(vocabulary, k=STREAM_PROMPT_TOKENS) for _ in range(STREAMS)]


@torch.inference_mode()
def _prefill(peer: torch.nn.Module, tokens: torch.Tensor) -> float:
    return tokens.shape[1] / _seconds(lambda: peer(tokens, logits_to_keep=1))


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
