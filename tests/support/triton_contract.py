"""What the Triton kernels must do beyond `KernelContract`, on a GPU and in the interpreter.

However their work is cut up or fused, the bits must be the same.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from structlog.testing import capture_logs

from lockstep.collectives.attention_groups import AttentionGroups
from lockstep.collectives.dispatch import GRID, MAX_CHECKED_SUM, RowCopier
from lockstep.collectives.routed_return import ReturnShape
from lockstep.model.evidence.tables import Evidence
from lockstep.model.kernels.gpu import gemm_shapes
from lockstep.model.kernels.gpu.gemm_shapes import LARGE, MEDIUM, SMALL, for_few_rows
from lockstep.model.kernels.gpu.gemms import EXPERT_SHAPES, PLAIN_SHAPES
from lockstep.model.kernels.gpu.mla import AttentionShape
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.kv_cache import FP8_CACHE
from lockstep.model.kernels.mla_interface import MLAKernels
from lockstep.model.kernels.mla_types import PagedEntries, RoPE
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.kernels.returns import ReturnPacker
from lockstep.model.kernels.types import ExpertChecks, ExpertSum, Norm
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.base import Pools
from lockstep.model.quantization.formats import PLAIN, HostWeight
from lockstep.ranks.crosscheck.drills import glitching
from lockstep.scheduler.request import SamplingParams
from tests.support import latent_operands, operands
from tests.support.kernel_contract import KernelContract, assert_close
from tests.support.operands import (
    alarmed,
    batch_of,
    entry,
    host_weight,
    metadata_of,
    normal,
    with_checks,
)
from tests.support.sampling_contract import settings_of
from tests.support.weight_formats import FORMATS, random_weight


def same_bits(first, second):
    return first.contiguous().view(torch.uint8).equal(second.contiguous().view(torch.uint8))


def in_each_shape(ops, shapes, run):
    """Return what all shapes give."""
    results = []
    for ops.gemms.fixed_shape in shapes:
        results.append(run())
    assert [
        shape for shape, own in zip(shapes, results, strict=True) if not same_bits(own, results[0])
    ] == []
    return results[0]


def checked(ops, weight, matrices=1):
    return with_checks(ops, weight, torch.zeros(matrices, device=ops.device).long())


class TritonContract(KernelContract):
    sums_bytes = False
    applies_global_scale_last = True

    @pytest.mark.parametrize("weight_format", [PLAIN, *FORMATS.values()], ids=["plain", *FORMATS])
    def test_gemm_shapes_and_splits_give_the_same_bits_and_answers(self, ops, weight_format):
        """The weight has two segments, of which the second ends inside a step."""
        if ops.device.type == "cpu":  # This has fewer steps, and steps of several sizes.
            ops = type(ops)(ops.device, torch.bfloat16)
        weight = HostWeight.plain(normal(70, 2112, seed=1))
        if weight_format.quantized:
            weight = random_weight(70, 2112, weight_format)
        assert gemm_shapes.segment_length(70, 2112) == 1280
        packed, x = checked(ops, ops.pack(weight)), normal(3, 2112).to(ops.device, ops.dtype)
        shapes = (MEDIUM, *PLAIN_SHAPES) if ops.device.type == "cuda" else (LARGE, PLAIN_SHAPES[0])
        found = in_each_shape(ops, shapes, lambda: ops.linear(x, packed))
        assert_close(ops, found, x.cpu().float() @ weight.dequantize().to(torch.float32).T, 1e-2)
        assert packed.known.answers[..., 1].all() and not packed.known.wrong
        assert not ops.launch.counters.any()

    def test_rows_that_were_summed_in_segments_are_computed_again_with_the_same_bits(self, ops):
        weight = with_checks(ops, ops.pack(host_weight(normal(70, 2112, seed=1))))
        x, alarm = normal(9, 2112).to(ops.device, ops.dtype), weight.known.alarm
        with glitching(alarm, 1 << 30, 0, 8, 69):
            ops.linear(x, weight)
        assert alarmed(alarm) == [8] and not ops.launch.counters.any()

    def test_a_shard_of_the_head_has_the_bits_of_the_whole(self, ops, monkeypatch):
        monkeypatch.setattr(gemm_shapes, "WANTED_PROGRAMS", 2)
        monkeypatch.setattr(gemm_shapes, "MIN_SEGMENT", 256)
        values, x = normal(128, 512, seed=1), normal(1, 512).to(ops.device, ops.dtype)

        def logits(count):
            head = ops.pack_in_pieces(count, 512, lambda rows: HostWeight.plain(values[rows]))
            return ops.linear(x, replace(head, whole_rows=128))

        assert logits(128)[:, :64].equal(logits(64))

    @pytest.mark.parametrize("num_rows", [1, 2, 16, 40])
    def test_the_experts_shapes_give_the_same_bits_and_answers(self, ops, num_rows):
        """Expert 3 gets every row, which at 16 leaves its probe a tile of its own."""
        plain = ops.pack_experts(
            range(2, 7), lambda n: [*map(host_weight, normal(3, 70, 70, seed=n))]
        )
        known = {name: checked(ops, getattr(plain, name), 5) for name in ("gate_up", "down")}
        experts = replace(plain, num_placed=99, **known)
        scores = normal(num_rows, 9).index_fill(1, torch.tensor(3), 9)
        inputs = (
            normal(num_rows, 70).to(ops.dtype),
            scores.topk(3).indices.int(),
            normal(num_rows, 3),
        )
        run = partial(ops.experts, *(each.to(ops.device) for each in inputs), experts)
        in_each_shape(ops, (MEDIUM, *EXPERT_SHAPES), run)
        assert not experts.down.known.wrong.any() and not experts.gate_up.known.wrong.any()
        experts.down.data[1, 69, 0] += 1
        for ops.gemms.fixed_shape in EXPERT_SHAPES:
            experts.down.known.wrong.zero_()
            run()
            assert experts.down.known.wrong.tolist() == [0, 1, 0, 0, 0]

    def test_a_shape_that_gives_other_bits_on_this_device_is_not_used(self, ops, monkeypatch):
        multiply, used = ops.gemms._multiply, []

        def rounding_otherwise(out, x, weight, shape):
            multiply(out, x, weight, shape)
            used.append(shape)
            if shape.tile_rows == SMALL.tile_rows:
                out[-1, 0, 3] = out[-1, 0, 3].nextafter(out.new_zeros(()))

        x, weight = normal(20, 40).to(ops.device, ops.dtype), ops.pack(host_weight(normal(9, 40)))
        expected = ops.linear(x, weight)
        ops.gemms.trials = gemm_shapes.ShapeTrials()
        monkeypatch.setattr(ops.gemms, "_multiply", rounding_otherwise)
        with capture_logs() as logs:
            assert ops.linear(x[:2], weight).equal(expected[:2]) and used.pop() == MEDIUM
            used.clear()
            assert ops.linear(x, weight).equal(expected) and used == [for_few_rows(MEDIUM)]
        assert [line["shapes"] for line in logs] == [["64 x 16"]]

    @pytest.mark.parametrize(("num_rows", "limit"), [(3, MAX_CHECKED_SUM), (65, 1.0)])
    def test_evidence_that_is_fused_is_what_it_is_alone(self, ops, num_rows, limit):
        hidden_size = 300 if num_rows == 3 else 20
        gate, up, down = normal(3, 16, hidden_size, scale=0.1)
        experts = ops.pack_experts(range(1, 3), lambda _: [*map(host_weight, (gate, up, down.T))])
        positions, logits = metadata_of(ops, num_rows, masked=[1]).positions, normal(num_rows, 4)
        x, shared, residual = normal(3, num_rows, hidden_size).to(ops.device)
        weights, ids = (each.to(ops.device) for each in logits.topk(2))

        def run(kernels):
            evidence, stream = Evidence(ops.device, num_rows, 1, 4), residual.clone()
            layer = evidence.by_layer[0]
            layer.wrong_experts[2] = 1
            checks = ExpertChecks(layer, positions, stream, logits.to(ops.device), limit)
            sums = kernels.checked_experts(
                ops, x.to(ops.dtype), ids.int(), weights, experts, checks
            )
            sums[0, 5] += GRID / 2
            output = ExpertSum(sums.clone(), shared.clone(), positions, layer)
            normed = kernels.settle_and_norm(ops, stream, output, 0.5, Norm(x[0].clone(), 1e-5))
            return sums, normed, stream, evidence.rows, evidence.layers

        assert all(map(same_bits, run(type(ops)), run(Kernels)))

    @pytest.mark.parametrize(("interleaved", "fp8"), [(True, False), (False, True)])
    def test_fused_latents_are_what_they_are_in_steps(self, ops, interleaved, fp8):
        def floats(*shape, seed=0):
            return normal(*shape, seed=seed).to(ops.device)

        rope, metadata = RoPE(floats(3).abs(), 1.1, interleaved), metadata_of(ops, 4, masked=[2])
        x, q = floats(4, 1, 50), floats(4, 5 * 16 + 1)[:, :-1]

        def run(kernels):
            new = partial(torch.zeros, dtype=ops.dtype, device=ops.device)
            pages = PagedEntries(new(32, 26, dtype=FP8_CACHE if fp8 else ops.dtype), 1, 16, 16)
            latent, plain, queries = new(4, 1, 24), new(4, 5, 10), new(4, 5, 9)
            norm, query = Norm(floats(20), 1e-5), (latent, Norm(floats(24, seed=1), 0.1))
            kernels.cache_latents(ops.mla, pages, new(4, 1, 26), x, norm, rope, metadata, query)
            kernels.split_queries(ops.mla, plain, queries[..., 3:], q, rope, metadata)
            return pages.entries[:16], latent, plain, queries

        assert all(map(same_bits, run(type(ops.mla)), run(MLAKernels)))

    @pytest.mark.parametrize("hidden_bytes", [4400, 10])
    def test_routed_rows_are_packed_and_unpacked_as_torch_does(self, ops, hidden_bytes):
        def random_bytes(*shape):
            return (normal(*shape, seed=shape[-1]) * 999).to(ops.device, torch.int32).byte()

        def run(copier):
            own = [random_bytes(3, width) + n for n, width in enumerate((hidden_bytes, 12, 12, 4))]
            packed = random_bytes(12, hidden_bytes + 28)
            copier.pack(packed, 6, own, range(2, 3))
            copier.pack(packed, 0, own, range(0))
            fields = [each.new_zeros(9, each.shape[1]) for each in own]
            copier.unpack(fields, packed.view(3, 4, -1), own, 2)
            return packed, *fields

        assert all(map(same_bits, run(ops.row_copier()), run(RowCopier(ops.call))))

    @pytest.mark.parametrize(("rows", "width"), [(5, 1030), (350, 4)])
    def test_a_routed_return_is_packed_and_checked_as_torch_does(self, ops, rows, width):
        groups, shape = AttentionGroups(2, 2), ReturnShape(3, 2)  # Some choices overflow.
        ids = (normal(2 * rows, 3) * 999).to(ops.device, torch.int32) % 11 - 1
        outputs = (normal(ids.numel(), 2 * width) * 1e6).to(ops.device, torch.int32)

        def run(packer):
            routes = [packer.route(ids, 10, shape, groups, rank) for rank in range(4)]
            sent = [packer.pack(outputs, each) for each in routes]
            received = torch.cat([each.chunk(4)[3] for each in sent])
            found, is_in_slot = [], routes[3].received >= 0
            for damage in (0, 1):
                alarms = ids.new_zeros(2 * rows, 2, dtype=torch.int64)
                for slots in (sent[3], received):
                    slots[shape.slots, -1] ^= damage
                packer.check_sent(sent[3], routes[3], alarms[:, 0], 5)
                own = packer.unpack(received, routes[3], alarms[:, 1], 7)
                assert alarms.sum(0).tolist() == [5 * damage, 7 * damage]
                found += [alarms, own[is_in_slot]]
            assert found[1].equal(outputs.chunk(2)[1][is_in_slot]) and routes[3].overflowed.any()
            return [*found, routes[3].sent, routes[3].received, routes[3].overflowed]

        plain = ReturnPacker(TorchKernels(ops.device, ops.dtype).evidence.check_rows)
        for ours, theirs in zip(run(ops.return_packer()), run(plain), strict=True):
            assert ours.tolist() == theirs.tolist()

    def test_attention_checks_its_cache_and_its_results(self, ops):
        heads = operands.ATTENTION_CONFIGS[3]
        layer, alarm = Attention(ops, heads, None, None, None), operands.new_alarm(ops)
        layer.allocate(Pools(6, 16, positions=96))
        size = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim

        def attend(start, count):
            metadata = batch_of(ops, [entry(start, [0] * count, range(6), 16)]).metadata
            qkv = normal(count, size, seed=start).to(ops.device)
            q = ops.store_kv(qkv, metadata, heads, None, layer.cache)
            ops.attend(q, metadata, heads, layer.cache, None, alarm)
            return alarmed(alarm)

        assert attend(0, 70) == attend(70, 3) == []
        assert not operands.recomputed(alarm)
        for count in (3, 20):
            with glitching(alarm, 1 << 18, 3, 2, 1):
                assert attend(70, count) == [2]
        for pages in (layer.cache.keys, layer.cache.values):
            pages[4, 0, 5].view(torch.uint8)[-1] ^= 128
            assert attend(70, 20) == [0]
            pages[4, 0, 5].view(torch.uint8)[-1] ^= 128

    @pytest.mark.parametrize("window", [0, 300])
    @pytest.mark.parametrize("slots_suffice", [True, False])
    def test_long_sequences_among_short_ones_are_split_and_keep_their_bits(
        self, ops, monkeypatch, window, slots_suffice
    ):
        """Two are long, and the first has drafts. Without enough slots, the second stays whole."""
        heads = replace(operands.ATTENTION_CONFIGS[3], window=window)
        layer = Attention(ops, heads, None, None, None)
        layer.allocate(Pools(50, 16, positions=800))
        for seed, pages in enumerate((layer.cache.keys, layer.cache.values)):
            pages.copy_(normal(*pages.shape, seed=seed))
        rows = [(4, 1), (700, 3), (20, 1), (560, 1)]
        entries = [entry(at, [0] * n, range(50), 16, slot=i) for i, (at, n) in enumerate(rows)]
        metadata, q = batch_of(ops, entries).metadata, normal(6, 32).to(ops.device, ops.dtype)
        metadata.positions[3] = -1  # As a drafter masks a rejected row.
        sinks, partials = ops.pack_floats(normal(2)), []

        def attend(slots):
            partials.append(torch.full((slots, 2, 20), torch.nan, device=ops.device))
            with monkeypatch.context() as patch:
                patch.setattr(
                    "lockstep.model.kernels.gpu.ops.plan_splits", lambda *_: (partials[-1], 9)
                )
                return ops.attend(q, metadata, heads, layer.cache, sinks)

        of_first, of_second = (6, 2) if window else (9, 3)
        whole, split = attend(1), attend(of_first + of_second - (not slots_suffice))
        assert same_bits(whole, split) and not ops.launch.counters.any()
        used = [int(each[:, 0, 0].isfinite().sum()) for each in partials]
        assert used == [0, of_first + of_second * slots_suffice]

    @pytest.mark.parametrize(
        "run",
        [
            latent_operands.mla_attention,
            partial(latent_operands.compressed_attention, ratio=4, window=14),
        ],
        ids=["all entries", "a window and selected entries"],
    )
    def test_latent_attention_keeps_its_bits_when_rows_are_split(self, ops, reference, run):
        """Chunks of one or two rows are split, and the whole is not."""
        ops.mla.segment_keys = 16
        ops.mla._attention_shape = lambda *_: AttentionShape(32, 16, 4, 1)
        whole = run(ops, 38, 38)
        assert_close(ops, whole, run(reference, 38, 38))
        assert run(ops, 37, 38).equal(whole) and run(ops, 18, 38).equal(whole)

    @pytest.mark.parametrize("top_k", [2, 3, 50, 8500])
    def test_top_k_is_exact_when_the_best_tokens_share_a_lane(self, ops, reference, top_k):
        logits = normal(1, 9000)
        logits[0, [5, 4101, 8197]] = torch.tensor([7.0, 9.0, 8.0])
        params = SamplingParams(1.0, top_k=top_k)
        found, expected = (
            each.sampling.temper(logits.to(each.device), settings_of(each, params, [0])).cpu()
            for each in (ops, reference)
        )
        assert found.equal(expected) and found.isfinite().sum() == top_k
