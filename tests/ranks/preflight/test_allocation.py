"""What a real start-up allocates is, byte for byte, what its plan says."""

import dataclasses
import json

import pytest
import torch
from msgspec.structs import replace
from structlog.testing import capture_logs

from lockstep.collectives.expert_placement import shard_range
from lockstep.collectives.group import Group
from lockstep.model.evidence.stored import ROW_BYTES
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.selector import choose_kernels
from lockstep.model.kernels.types import PackedWeight
from lockstep.model.layers.attention import Attention
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.config import read_config
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.model.loading.loader import Loader
from lockstep.model.records import find_all
from lockstep.ranks.preflight.runtime_overhead import SMALL_TENSORS_PER_LAYER, runtime_parts
from lockstep.ranks.startup import startup
from lockstep.ranks.startup.consensus import StartupError
from tests.support.cluster import Cluster
from tests.support.rig import (
    Rig,
    by_block,
    by_state,
    drafted,
    sums_by_block,
    sums_by_state,
    workload,
)

FIRST_FAMILIES = ("granite", "glm", "qwen", "mamba", "v3", "v4")


@pytest.fixture(params=[*FIRST_FAMILIES, "llama", "gpt_oss", "glm_moe_dsa", "nemotron_h"])
def tiny(request, tiny_of):
    name = request.param
    return request.getfixturevalue(name) if name in FIRST_FAMILIES else tiny_of(name)


def tensors_in(value, found):
    """Collect the distinct tensors in nested dataclasses and lists, in `found` by address."""
    if torch.is_tensor(value):
        found[value.data_ptr()] = value
    elif dataclasses.is_dataclass(value):
        tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)], found)
    elif isinstance(value, list | tuple):
        for each in value:
            tensors_in(each, found)
    return found.values()


@pytest.mark.parametrize(
    ("kernels", "dtype", "quantization"),
    [
        ("native", torch.bfloat16, None),
        ("torch", torch.float32, None),
        ("native", torch.float32, "int8"),
        ("native", torch.bfloat16, "int4"),
    ],
)
def test_each_ranks_weights_take_what_the_config_alone_predicts(tiny, kernels, dtype, quantization):
    config = read_config(tiny, 3)
    family = FAMILIES[config.model_type]
    has_mtp = family.load_mtp and config.model_type != "nemotron_h"
    build_options = BuildOptions("mtp" if has_mtp else "off", quantization=quantization)
    sizer = ModelSizer(tiny, config, kernels, dtype, build_options)
    for rank, replicas in ((0, 3), (0, 1), (1, 1), (2, 1)):
        ops, group = choose_kernels(kernels, torch.device("cpu"), dtype, 1), Group(rank, 3)
        group.divide(1, replicas)
        decoder = build_options.build(
            Loader(Checkpoint(tiny, family.aliases), config, ops, group), None
        )
        planned = sizer(3 // replicas).weights(rank, 3)
        taken = sum(t.nbytes for t in tensors_in(decoder, {}))
        # Every rank is planned for with the largest shard, which is the last.
        assert taken == planned if replicas == 3 or rank == 2 else taken <= planned


@pytest.mark.parametrize(
    "options",
    [
        {"ssm_decode_ring_slots": 3, "max_batch_size": 5, "dtype": "bfloat16"},
        {"ssm_rollback_mode": "replay", "ssm_h_dtype": "f16-pool", "max_prefill_tokens": 8},
        {"enable_prefix_caching": False, "kv_cache_memory_bytes": 10**6, "block_size": 7},
        {"kv_cache_dtype": "fp8", "max_seq_len": 256},
    ],
)
def test_each_pool_takes_its_term(tiny, options):
    rig = Rig(tiny, speculative="auto", num_drafts=2, **options)
    breakdown, decoder = rig.plan.breakdown(0), rig.executor.runner.decoder
    parts, layout = runtime_parts(rig.plan.sizes, 0), rig.plan.sizes.state_layout
    mixers = decoder.mixers
    paged = [tensor for mixer in mixers for tensor in by_block(mixer) + sums_by_block(mixer)]
    caches = [mixer.cache for mixer in mixers if isinstance(mixer, Attention)]

    def states(first, end):
        pools = (pool for mixer in mixers for pool in by_state(mixer) + sums_by_state(mixer))
        return sum(pool[first:end].nbytes for pool in pools)

    assert breakdown.ssm_pool == states(0, layout.first_snapshot)
    assert breakdown.prefix_snapshots == states(layout.first_snapshot, layout.first_in_ring(0))
    assert breakdown.decode_ring == states(layout.first_in_ring(0), None)
    assert breakdown.replay_ring == sum(rows.nbytes for mixer in mixers for rows in drafted(mixer))
    stages = [mixer.states.fp32_buffers for mixer in mixers if hasattr(mixer, "states")]
    assert breakdown.ssm_h_stage == sum(each.nbytes for each in stages if layout.fp16_state)
    assert breakdown.kv == sum(tensor[:-1].nbytes for tensor in paged)
    slack = sum(c.keys.untyped_storage().nbytes() - 2 * c.keys.nbytes for c in caches)
    assert parts["kv_padding"] == sum(tensor[-1].nbytes for tensor in paged) + slack
    assert parts["rotary"] == sum(t.nbytes for t in tensors_in([c.rotary for c in caches], {}))
    buffers = decoder.stack.ops._scratch.buffers
    of_scans = ("causal_conv", "key_products", "recurrent_scan")
    scans = sum(t.nbytes for key, t in buffers.items() if key.operation in of_scans)
    assert breakdown.gdn_scratch == scans
    assert breakdown.arena == sum(tensor.nbytes for tensor in buffers.values()) - scans


@pytest.mark.parametrize(("block_size", "blocks_per_slot"), [(16, 7), (7, 15), (10, 10)])
def test_the_runners_block_tables_take_their_part(granite, block_size, blocks_per_slot):
    rig = Rig(granite, max_batch_size=5, max_seq_len=100, block_size=block_size)
    allocated = rig.executor.runner.block_tables.tensor.nbytes
    assert runtime_parts(rig.plan.sizes, 0)["block_tables"] == allocated == 5 * blocks_per_slot * 4


def test_the_post_load_check_refuses_when_the_memory_has_gone_meanwhile(qwen, monkeypatch):
    measure, shrunk = startup.measure_memory, iter([{}, {"free": 10**6}])
    monkeypatch.setattr(
        startup, "measure_memory", lambda *a, **k: replace(measure(*a, **k), **next(shrunk))
    )
    with capture_logs() as logs, pytest.raises(StartupError, match="After loading, rank 0"):
        Rig(qwen)
    (event,) = [record for record in logs if record["event"] == "memory after loading"]
    assert event["free_measured"] < event["free_predicted"]


def test_start_up_says_why_there_are_no_snapshots(qwen):
    with capture_logs() as logs:
        assert Rig(qwen, enable_prefix_caching=False).plan.breakdown(0).prefix_snapshots == 0
    assert any("prefix caching is off" in record["event"] for record in logs)
    assert {record["log_level"] for record in logs} == {"info"}


def test_the_samplers_tables_and_the_evidence_are_within_their_parts(tiny):
    rig = Rig(tiny)
    parts, decoder = runtime_parts(rig.plan.sizes, 0), rig.executor.runner.decoder
    slots = rig.executor.loaded.sampler.slots
    assert parts["sampler"] == slots.counts.nbytes + slots.biases.nbytes
    weights = find_all(PackedWeight, [decoder.lm_head, decoder.stack])
    stored = decoder.check_stored
    known = [(w.known.answers, w.known.probe, w.known.output_sums) for w in weights]
    known += [each.hashes for each in (stored._small, stored._embedding, *stored._by_position)]
    known += [stored._small_places, stored._small_rows, stored._row_places]
    tensors = tensors_in(known, {})
    allocated = decoder.evidence.rows.untyped_storage().nbytes() + sum(t.nbytes for t in tensors)
    table = stored._small.words.untyped_storage()
    moved = [
        each for each in tensors_in(decoder.stack, {})
        if each.untyped_storage().data_ptr() == table.data_ptr()
    ]  # fmt: skip
    allocated += table.nbytes() - sum(each.nbytes for each in moved)
    padding = (len(decoder.stack.layers) + 1) * SMALL_TENSORS_PER_LAYER * ROW_BYTES  # At most.
    positions = 8 * rig.plan.sizes.pools().positions  # Not every family has a table of them.
    assert allocated <= parts["cross_check"] < 1.1 * allocated + padding + positions


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next", "nemotron_h"])
def test_in_attention_groups_each_part_takes_what_the_plan_says(tiny_of, tmp_path, family, ranks):
    folder, options = tiny_of(family), {"speculative": "lookup", "max_prefill_tokens": 37}
    load = Rig(folder, **options).expert_load()
    (profile := tmp_path / "profile").write_text(json.dumps({"format": 1, "rows": load}))
    options |= {"expert_profile": str(profile), "num_redundant_experts": 3}
    cluster = Cluster(folder, ranks, data_parallel_size=2, **options)
    cluster.run(workload(2))  # A buffer that the plan lacks, or has too short, would raise.
    for rank, rig in enumerate(cluster.rigs):
        breakdown, parts = rig.plan.breakdown(rank), runtime_parts(rig.plan.sizes, rank)
        decoder, slots = cluster.decoder(rank), rig.executor.loaded.sampler.slots
        buffers = decoder.stack.ops._scratch.buffers.values()
        assert breakdown.arena + breakdown.gdn_scratch == sum(each.nbytes for each in buffers)
        assert parts["sampler"] == slots.counts.nbytes + slots.biases.nbytes
        paged = (t for each in decoder.mixers for t in by_block(each) + sums_by_block(each))
        assert breakdown.kv == sum(tensor[:-1].nbytes for tensor in paged)
        experts = [
            each.data for moe in decoder.moes for each in find_all(PackedWeight, moe.experts)
        ]
        model = rig.plan.sizes.inputs.model
        placed = len(shard_range(model.num_experts + 3, rank, ranks))
        assert sum(each.nbytes for each in experts) == placed * model.expert_bytes
        known = [each.known for each in find_all(PackedWeight, [decoder.layers, decoder.lm_head])]
        checks = tensors_in(
            [(each.answers, each.probe, each.output_sums) for each in known if each], {}
        )
        tables = (
            each.rows.untyped_storage() for each in (decoder.evidence, decoder.group_evidence)
        )
        assert (
            sum(t.nbytes for t in checks) + sum(t.nbytes() for t in tables) <= parts["cross_check"]
        )
