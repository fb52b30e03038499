"""Starts, captures and steps models on the stand-in, from their configs alone, as rank 0.

The argument is a list of runs in JSON. Each has a `config`, and may have `ranks`, `options`, and
the name of a `format` for its matrices. A line of JSON reports on each.
"""

import gc
import json
import random
import re
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import triton
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (adds the back end "fake")

from lockstep import logs
from lockstep.collectives.group import Group
from lockstep.collectives.rank_info import RankInfo
from lockstep.collectives.transports.base import HostTransport
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.packing import Packer
from lockstep.model.loading.checkpoint import OverlaysOnly
from lockstep.model.loading.declared import DeclaredFormatLoader
from lockstep.model.loading.dry_run import ModelSizer, _likely_tensors
from lockstep.model.loading.meta import MetaCheckpoint, SizeCounter
from lockstep.model.quantization.formats import HostWeight
from lockstep.ranks.cost.model import Load, launches
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.ranks.startup.model_builder import ModelBuilder
from lockstep.ranks.startup.startup import Startup
from lockstep.scheduler.request import Request, SamplingParams
from tests.stand_in import inside
from tests.support.weight_formats import FORMATS

LAUNCHES = ("triton", "torch", "copy", "memset")
GREEDY, SAMPLED = SamplingParams(), SamplingParams(0.6, top_p=0.95, top_k=20)
SCORED = SamplingParams(0.6, presence_penalty=1.0, logit_bias={3: 1.0}, prompt_logprobs=2)


class Echo(HostTransport):
    """The other ranks say whatever this one says."""

    name = "echo"

    def all_gather_bytes(self, tag, message):
        return [message] * dist.get_world_size()

    def all_reduce(self, tag, tensor):
        raise AssertionError("Tensors go over NCCL.")


def without_weights(weight_format):
    """Make start-up allocate each weight on the card, but read and write none."""

    def loader(self, checkpoint, ops, progress=False):
        tensors = MetaCheckpoint(None, _likely_tensors(self.config, self.build_options))
        aliases = FAMILIES[self.config.model_type].aliases
        return DeclaredFormatLoader(tensors, self.config, ops, self.group, aliases=aliases)

    def in_that_format(self, module, plain):
        return HostWeight.placeholder(len(plain), plain.in_features, FORMATS[weight_format])

    patches = [
        (Startup, "_wanted_shards", lambda self: []),
        (Startup, "_require_same", lambda *_: None),
        (ModelSizer, "checked_against", lambda self, headers: self),
        (ModelBuilder, "_loader", loader),
        (Packer, "_lay_out", lambda *_: None),
        (Packer, "_quantize", lambda _, w, to: HostWeight.placeholder(len(w), w.in_features, to)),
        (Packer, "pack_routing_table", SizeCounter.pack_routing_table),
        *[(DeclaredFormatLoader, "_declared", in_that_format)] * bool(weight_format),
    ]
    stack = ExitStack()
    for each in patches:
        stack.enter_context(patch.object(*each))
    return stack


def start(config, ranks, options, weight_format):
    group = None
    if ranks > 1:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        group = Group(0, ranks, Echo())
    with tempfile.TemporaryDirectory() as folder, without_weights(weight_format):
        Path(folder, "config.json").write_text(json.dumps(config))
        options = Options(folder, device="cuda", shared_memory=False, **options)
        startup = Startup(options, RankInfo(0, ranks, 0, min(ranks, 8)), group)
        startup.read_config()
        executor = startup.load(lambda *_: OverlaysOnly([], (), lambda: None))
    engine = Engine.from_startup(startup, executor)
    startup.finish()
    return startup, engine


def serve(engine, count, length, sampling):
    """Run requests until all decode together. Return the card's log of all steps, and the last."""
    rng, whole = random.Random(length), []
    for name in map(str, range(count)):
        engine.add_request(Request(name, rng.choices(range(5, 400), k=length), sampling=sampling))
    while True:
        output = engine.step()
        whole += (last := inside.read_log())
        assert output.plan.columns and not any(each.failure for each in output.outputs), output
        if output.plan.entries.decoding.sum() == count:
            break
    assert not inside.freed_pointers()
    for name in map(str, range(count)):
        engine.abort_request(name)
    engine.step()  # This ends the one in flight.
    return whole, last


def beside_collectives(kinds):
    """Count the kernels that run between a collective and the wait for it."""
    return len("".join(re.findall(r"n([tcm]+)j", "".join(kind[0] for kind in kinds))))


def run(config, ranks=1, options=None, format=None):
    compiled, variants = [], set()

    def on_compile(fn, key, **_):
        compiled.append(fn.jit_function)
        variants.add((fn.jit_function.__name__, key))

    triton.knobs.runtime.jit_post_compile_hook = on_compile
    startup, engine = start(config, ranks, options or {}, format)
    at_start, limits = len(compiled), startup.scheduler_config
    refused = [words for words in inside.read_log() if words[0] == "refused"]
    full, groups = limits.max_batch_size * limits.num_groups, limits.num_groups
    longest = min(limits.max_seq_len - 8, 2 * limits.prefill_budget + 77)
    loads = {
        "one": (1, 20, GREEDY),
        "full": (full, 21, GREEDY),
        "sampled": (full, 22, SAMPLED),
        "scored": (3, 45, SCORED),
        "long": (groups, longest, GREEDY),
        # Steps of many sizes leave torch's allocator with blocks that fit no other.
        **{f"part {n}": (groups, longest * n // 23, GREEDY) for n in (2, 9, 5, 7)},
    }
    waits, decoding = Counter(), {}
    for name, load in loads.items():
        whole, last = serve(engine, *load)
        waits.update(" ".join(words) for words in whole if words[0] in ("sync", "load"))
        refused += [words for words in whole if words[0] == "refused"]
        kinds = Counter(words[0] for words in last)
        decoding[name] = {
            "launches": sum(kinds[kind] for kind in LAUNCHES),
            "collectives": kinds["nccl"],
            "hidden": beside_collectives([words[0] for words in last]),
            "graphs": kinds["replay"],
            "kernels": Counter(words[1][:80] for words in last if words[0] in LAUNCHES[:2]),
        }
    inputs = startup.plan.sizes.inputs
    full_load = inputs.thresholds.applied_to(Load(inputs.groups, full, 1))
    report = {
        "refused": refused,
        "waits": waits,
        "late_compiles": [kernel.__name__ for kernel in compiled[at_start:]],
        "variants": sorted(variants),
        "decoding": decoding,
        "counted_launches": launches(inputs.model, full_load),
        "peak_bytes": inside.card.stand_in_take_peak_bytes(),
        "planned_bytes": startup.plan.breakdown(0).total,
    }
    for kernel in compiled:  # The next run must compile for itself.
        kernel.device_caches.clear()
    if ranks > 1:
        dist.destroy_process_group()
    return report


def main(runs):
    logs.configure(logs.LogSettings("error"))
    inside.prepare()
    for each in runs:
        print(json.dumps(run(**each)), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        inside.card.stand_in_take_peak_bytes()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
