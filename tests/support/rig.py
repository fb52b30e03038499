"""A real engine for tests, a workload, and the ways to run it that must give the same bits."""

import hashlib
import random
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from msgspec.structs import replace

from lockstep.collectives.expert_placement import shard_range
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.kv_cache import to_cache
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.compressed_attention import CompressedAttention
from lockstep.model.layers.recurrent import Recurrent
from lockstep.model.layers.sparse_attention import PooledIndexer, SparseAttention
from lockstep.model.layers.window_attention import WindowAttention
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.config import read_config
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.ranks.replicas import attention_groups
from lockstep.ranks.sampling.grammar import GrammarCompiler
from lockstep.ranks.startup import devices
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.tokenizer_info import TokenizerInfo
from lockstep.scheduler.request import Request, SamplingParams
from lockstep.scheduler.step_plan import where
from tests.support.checkpoints import VOCAB


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    routed_experts: list = field(default_factory=list)
    digests: list = field(default_factory=list)
    replayed: list = field(default_factory=list)
    undone: list = field(default_factory=list)
    failure: object = None
    finish_reason: str = None

    def bits(self):
        assert self.failure is None, self.failure
        digest = hashlib.sha256(torch.stack(self.logits).numpy().tobytes()).hexdigest()
        return [self.tokens, digest]


def tokenizer_info(folder, detect_loops=False):
    """None for a model that has no tokenizer."""
    if not (file := Path(folder, "tokenizer.json")).exists():
        return None
    sentence_ends = Tokenizer(Path(folder)).sentence_end_tokens() if detect_loops else None
    return TokenizerInfo(file.read_text(), [0], sentence_ends)


@cache
def compiler(folder):
    return GrammarCompiler(tokenizer_info(folder).json, [0], VOCAB)


def by_block(mixer):
    """Each tensor of a mixer's KV cache, with blocks as its first dimension."""
    if isinstance(mixer, Attention):
        return [mixer.cache.keys, mixer.cache.values]
    return [p.entries.unflatten(0, (-1, -(-p.block_size // p.ratio))) for p in pages_of(mixer)]


def pages_of(mixer):
    pages = [mixer.pages] if hasattr(mixer, "pages") else []
    if isinstance(mixer, CompressedAttention):
        pages = [compressor.pages for compressor in mixer.cache.compressors]
    if isinstance(mixer, SparseAttention) and mixer.owns_indexer:
        pages.append(mixer.indexer.pages)
    return pages


def holder_of_rings(mixer):
    is_pooled = isinstance(mixer, SparseAttention) and isinstance(mixer.indexer, PooledIndexer)
    return mixer.indexer if is_pooled and mixer.owns_indexer else mixer


def by_state(mixer):
    if isinstance(mixer, Recurrent):
        return [mixer.states.h, mixer.states.open_chunk, mixer.states.conv_state]
    if isinstance(holder := holder_of_rings(mixer), WindowAttention | PooledIndexer):
        return [holder.rings]
    return mixer._rings if isinstance(mixer, CompressedAttention) else []


def sums_by_block(mixer):
    if isinstance(mixer, Attention):
        return [mixer.cache.sums]
    return [p.sums.view(-1, -(-p.block_size // p.ratio)) for p in pages_of(mixer)]


def sums_by_state(mixer):
    if isinstance(mixer, Recurrent):
        return list(mixer.states.sums[:3])
    sums = getattr(holder_of_rings(mixer), "sums", [])
    return sums if isinstance(sums, list) else [sums]


def drafted(mixer):
    rows = getattr(mixer, "drafted", [])
    return rows if isinstance(rows, list) else [rows]


def whole_logits(lm_head, local_logits):
    size, ranks = lm_head.vocab_size, lm_head.group.world_size
    padded = torch.nn.functional.pad(local_logits, (0, -(-size // ranks) - local_logits.shape[1]))
    parts = enumerate(lm_head.group.all_gather(padded))
    return torch.cat([part[:, : len(shard_range(size, rank, ranks))] for rank, part in parts], 1)


class Rig:
    """An `Engine` that records logits, and fills free cache with NaN so that a stray read shows.

    Keyword arguments are fields of `Options`. On a rank other than 0, `run` follows rank 0.
    """

    def __init__(self, folder, rank_info=None, group=None, detect_loops=False, **options):
        if options.get("device") == "cuda":
            options.setdefault("kv_cache_memory_bytes", 10**8)
        if options.get("kernels") == "torch":  # Its threads would spin against other tests'.
            options.setdefault("threads", 1)
        usual = {"model": str(folder), "device": "cpu", "speculative": "off"}
        usual["adaptive_prefill"] = False  # Or else chunks would depend on how long steps take.
        usual["async_scheduling"] = True
        options = Options(**usual | options, content_loop_watchdog=detect_loops)
        startup = Startup(options, rank_info, group)
        startup.read_config()
        self.executor = startup.load()
        self.startup, self.plan = startup, startup.plan
        if startup.group.rank == 0:
            tokenizer = tokenizer_info(folder, detect_loops)
            self.engine = Engine.from_startup(startup, self.executor, tokenizer)
            self.scheduler = self.engine.scheduler
            # Adaptive drafts would otherwise depend on how long steps take.
            self.scheduler.record_step_time = lambda step, seconds: None
        else:
            self.engine, self.scheduler = None, startup.make_scheduler()
        self._last_logits = []
        self._logits = {}  # Each request's, in the step in flight.
        self.poison(slice(None))
        self.use(self.executor.runner)

    def use(self, runner):
        """Run the steps from now on with this runner."""
        verify = runner.verify

        def recorded(batch):
            verified = verify(batch)
            if len(batch.logits_indices):
                logits = whole_logits(runner.decoder.lm_head, verified.local_logits)
                self._last_logits = logits.to("cpu", copy=True)
            return verified

        runner.verify = recorded
        self.executor.swap_runner(runner)

    def add(self, request):
        self.engine.add_request(request)

    @torch.inference_mode()
    def poison(self, blocks):
        """Fill with NaN those blocks, and every recurrent state that nothing may read."""
        dead = self._dead_states() if self.scheduler.config.state_layout else []
        for mixer in self.executor.runner.decoder.mixers:
            for paged in by_block(mixer):
                paged[blocks] = to_cache(torch.tensor(torch.nan), paged.dtype).item()
            for pool in by_state(mixer):
                pool[dead] = torch.nan
            for rows in drafted(mixer):
                rows.fill_(torch.nan)

    def _dead_states(self):
        layout, live = self.scheduler.config.state_layout, set()
        snapshots = self.scheduler.groups[0].prefix_cache.snapshots
        for sequence in self.scheduler.groups[0].running:
            live.add(sequence.initial_state if sequence.starts_slot else sequence.slot)
            boundaries = sequence.loop_detector._boundaries if sequence.loop_detector else ()
            live |= {
                layout.first_in_ring(sequence.slot) + b.ring_index for b in boundaries if b.saved
            }
        live |= {
            layout.first_snapshot + n for n in range(snapshots.size) if n not in snapshots._empty
        }
        return list(set(range(layout.count)) - live - {layout.zero_state})

    def run(self, requests, together=True):
        """Return the answers by request id. A worker returns none."""
        answers = defaultdict(Answer)
        if self.engine is None:
            self.executor.run_worker()
            return answers
        for batch in [requests] if together else [[request] for request in requests]:
            for request in batch:
                self.add(request)
            while self.engine.has_unfinished_requests:
                self.step(answers)
        self.engine.stop_workers()
        return answers

    def step(self, answers, step=None):
        """Add one step's outputs to `answers`, and return the plan that it has launched."""
        empty = set(self.scheduler.groups[0].block_pool._empty)
        outputs, plan, _ = self.engine.run(step := step or self.engine.schedule())
        logits, firsts = self._logits, plan.first_logits
        self._logits = {
            step.sequences[index].request.id: self._last_logits[firsts[index] :]
            for index in where(plan.entries.samples)
        }
        logits = self._logits if plan.columns and not plan.runs_ahead else logits
        for output in outputs:
            answer = answers[output.request_id]
            answer.tokens += output.tokens
            answer.failure = output.failure
            answer.logprobs += output.logprobs[: len(output.tokens)]
            answer.prompt_logprobs += output.prompt_logprobs
            answer.digests += output.digests[: len(output.tokens)]
            answer.replayed += output.replayed
            answer.routed_experts += [output.prompt_routed_experts]
            answer.routed_experts += output.routed_experts[: len(output.tokens)]
            if output.tokens:
                answer.logits += logits[output.request_id][: len(output.tokens)]
            answer.finish_reason = output.finish_reason
            if kept := output.rewound_to:
                answer.undone.append(answer.tokens[kept:])
                del answer.tokens[kept:], answer.logits[kept:], answer.logprobs[kept:]
        self.poison(list(set(self.scheduler.groups[0].block_pool._empty) - empty))
        return plan

    def step_alone(self, answers):
        """Run a step of one entry to its end, and return that entry's tokens and drafts."""
        step, finish, seen = self.engine.schedule(), self.executor.finish, []
        step.plan = plan = replace(step.plan, runs_ahead=False)
        with patch.object(self.executor, "finish", lambda x: seen.append(finish(x)) or seen[0]):
            self.step(answers, step)
        drafts = seen[0].drafts[0, : plan.entry(0).num_to_propose].tolist()
        return SimpleNamespace(tokens=seen[0].tokens(plan, 0), drafts=drafts)

    def expert_load(self):
        return self.engine.run(self.engine.schedule(gather_expert_load=True)).expert_load

    def bits(self, requests, together=True):
        return {name: answer.bits() for name, answer in self.run(requests, together).items()}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def workload(count=24):
    """Greedy and sampled; short and long; with a shared prefix, and with repeats to look up."""
    shared = prompt(37, seed=1)
    every_pair = [token for pair in zip(prompt(30), [7] * 30, strict=True) for token in pair]
    return [
        Request("one-token", [5], count),
        Request("long", prompt(83), count),
        Request("shared-a", shared + prompt(3, seed=2), count),
        Request(
            "shared-b", shared + prompt(9, seed=3), count, sampling=SamplingParams(0.7, 0.9, 11)
        ),
        Request("repeats", [*every_pair, *every_pair[:6]], count),
        Request("sampled", prompt(16, seed=4) * 2, count, sampling=SamplingParams(0.3, 1.0, 5)),
        Request(
            "two words", prompt(4), count, sampling=SamplingParams(1.0, logit_bias={7: 99, 9: 99})
        ),
    ]


# Ways to run the workload that must not change a bit of it. `kv_tokens` is the KV cache's size.
VARIATIONS = {
    "batched": {},
    "chunks of 1": {"max_prefill_tokens": 1},
    "chunks of 7": {"max_prefill_tokens": 7},
    "chunks of 32": {"max_prefill_tokens": 32},
    "blocks of 3": {"block_size": 3},
    "blocks of 40": {"block_size": 40},
    "not ahead": {"async_scheduling": False, "drafts": 2},
    "three threads": {"threads": 3},
    "cache hits": {"enable_prefix_caching": True, "max_batch_size": 3, "block_size": 4},
    "preemption": {"kv_tokens": 140, "block_size": 4},
    "one draft": {"drafts": 1},
    "four drafts": {"drafts": 4, "block_size": 2},
    "everything": {
        "drafts": 2, "kv_tokens": 140, "block_size": 4, "max_prefill_tokens": 19,
        "enable_prefix_caching": True,
    },
}  # fmt: skip
REPLAYS = {
    f"{name}, replayed": VARIATIONS[name] | {"ssm_rollback_mode": "replay"}
    for name in ("one draft", "four drafts", "everything")
}


def varied(folder, dtype, variation, **more):
    """Return a rig set up for one of the variations, with whichever drafter the model has."""
    options = (
        {"enable_prefix_caching": False, "max_seq_len": 128}
        | (VARIATIONS | REPLAYS)[variation]
        | more
    )
    config = read_config(Path(folder), 1)
    headers = Checkpoint(Path(folder), FAMILIES[config.model_type].aliases)
    drafts = options.pop("drafts", 0)
    asked = options.get("speculative", "auto" if drafts else "off")
    given = {name: options[name] for name in ("draft_model", "kv_cache_dtype") if name in options}
    chosen = Options(speculative=asked, **given)
    build_options = devices.build_options(chosen, config, devices.find_draft_model(chosen))
    sizer = ModelSizer(folder, config, "torch", getattr(torch, dtype), build_options)
    ranks = more["rank_info"].world_size if more.get("rank_info") else 1
    layout = {k: options[k] for k in ("data_parallel_size", "attention_replicas") if k in options}
    tp_size = attention_groups(Options(**layout), ranks, options.get("kernels")).tp_size
    model = sizer.checked_against(headers)(tp_size)
    if drafts:
        method = "mtp" if model.has_drafter else "lookup"
        options = {"speculative": method, "num_drafts": drafts} | options
    if kv_tokens := options.pop("kv_tokens", 0):
        size = options["block_size"]
        options["kv_cache_memory_bytes"] = kv_tokens // size * model.footprint.block_bytes(size)
    return Rig(folder, dtype=dtype, **options)


@cache
def alone(folder, dtype, **options):
    """The workload's bits on one rank, one request at a time."""
    return varied(folder, dtype, "batched", threads=1, **options).bits(workload(), together=False)


def plain_tokens(folder, prompt, count, **options):
    return Rig(folder, **options).run([Request("r", prompt, count)])["r"].tokens


@cache
def looping(folder):
    """Prompts after which the model really loops and is rewound, each with its answer."""
    requests = [Request(str(seed), prompt(9, seed), 150) for seed in range(20)]
    answers = Rig(folder, detect_loops=True).run(requests)
    found = [(r, answers[r.id]) for r in requests if answers[r.id].undone]
    assert len(found) >= 2
    return found
