"""One stream against the limit that bytes read set, and prefill beside transformers'."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from lockstep.bench.client import PREFILL_TOKENS, SINGLE_TOKENS, Client
from lockstep.bench.trials import Trials, cell, interleaved, ratios
from model import hub
from model.config import choose_dtype, read_config
from model.kernels.choose import choose_kernels
from model.kernels.types import Buffer
from model.survey import survey

PROBE_SHAPE = (1 << 16, 1 << 12)  # A GiB of float32, far more than any cache holds.


class Bandwidth:
    """Bytes a second: the best of torch's sum, torch's product and our own, at one row."""

    def __init__(self, threads: int) -> None:
        ops = choose_kernels("auto", torch.device("cpu"), torch.float32, threads)
        torch.set_num_threads(threads)
        data, row = torch.rand(PROBE_SHAPE), torch.ones(1, PROBE_SHAPE[1])
        ops.reserve({Buffer("linear", len(data), torch.float32): 1})
        self._bytes = data.nbytes
        self._reads = (data.sum, partial(data.mv, row[0]), partial(ops.linear, row, ops.pack(data)))

    def __call__(self) -> float:
        return self._bytes / min(_seconds(read) for read in self._reads * 3)


def against_limit(
    model: str, client: Client, prompts: list[list[int]], threads: int, runs: int
) -> list[str]:
    folder = hub.fetch_description(model)
    config = read_config(folder, 1)
    dtype = choose_dtype("auto", config)
    shapes = survey(folder, config, None, "torch", dtype, "off")
    # Of the embedding a token reads one row, and of the experts those that it is routed to.
    unread = shapes.vocab_size * shapes.width * shapes.itemsize
    unread += (shapes.experts - shapes.footprint.choices) * shapes.expert_bytes
    state = 4 * shapes.footprint.h_values + shapes.footprint.window_bytes
    read = shapes.weights(0, 1) - unread + state + SINGLE_TOKENS // 2 * shapes.footprint.token_bytes

    bandwidth = Bandwidth(threads)
    tokens = torch.tensor([list(itertools.chain(*prompts))[:PREFILL_TOKENS]])
    trials: Trials = {
        ("decode", "ours"): partial(client.decode_one, prompts),
        ("decode", "the limit"): lambda: bandwidth() / read,
        ("prefill", "ours"): partial(client.prefill, prompts),
    }
    # Without bf16 instructions torch is far quicker in float32, so the peer gets both.
    for each in dict.fromkeys((dtype, torch.float32)):
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=each)
        name = f"transformers in {str(each).removeprefix('torch.')}"
        trials["prefill", name] = partial(_prefill, peer, tokens)
    interleaved(trials, 1)  # The first use of a page of memory is a fault.
    rates = interleaved(trials, runs)

    titles = {"decode": "Decode, 1 stream", "prefill": f"Prefill, {tokens.shape[1]} tokens"}
    lines = [
        f"Of {shapes.weights(0, 1) / 1e9:.2f} GB of weights, a token reads {read / 1e9:.2f}. "
        f"Memory gives {cell([rate * read / 1e9 for rate in rates['decode', 'the limit']])} GB/s.",
        "",
        "| Tokens a second | Lockstep | Beside | | Ratio, run by run |",
        "|---" * 5 + "|",
    ]
    for (work, name), theirs in rates.items():
        if name != "ours":
            ours = rates[work, "ours"]
            cells = (titles[work], cell(ours), name, cell(theirs), cell(ratios(ours, theirs), 2))
            lines.append(f"| {' | '.join(cells)} |")
    return [*lines, ""]


@torch.inference_mode()
def _prefill(peer: torch.nn.Module, tokens: torch.Tensor) -> float:
    return tokens.shape[1] / _seconds(lambda: peer(tokens, logits_to_keep=1))


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
