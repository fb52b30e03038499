"""Tests that every tuned back end must pass.

Its values must agree with the reference, and a row's bits must not depend on the batch.
"""

from functools import partial

import pytest
import torch

from lockstep.collectives.dispatch import GRID
from lockstep.collectives.expert_placement import shard_range
from lockstep.model.kernels.kv_cache import FP8_CACHE, from_cache, to_cache
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.kernels.types import SQUARED_RELU, Activation
from lockstep.model.quantization.formats import FP4, FP8, NVFP4, HostWeight
from tests.support import latent_operands, operands
from tests.support.evidence_contract import EvidenceContract
from tests.support.operands import ATTENTION_CONFIGS, batch_of, entry, normal
from tests.support.recurrent_contract import RecurrentContract
from tests.support.sampling_contract import SamplingContract
from tests.support.weight_formats import FORMATS, random_weight

LIMITED = Activation(limit=0.5)
ROWWISE_OPERATIONS = {
    "linear": operands.linear,
    "long linear": partial(operands.linear, out_features=70, in_features=600),
    "swiglu": operands.gate_up,
    "squared ReLU": partial(operands.gate_up, out_features=77, activation=SQUARED_RELU),
    "add_norm": operands.add_norm,
    "add_norm of a float64 delta": partial(operands.add_norm, delta_dtype=torch.float64),
    "linear in three formats": partial(
        operands.linear, out_features=70, in_features=96, formats=(8, 0, 4)
    ),
    "swiglu in FP8, with a limit": partial(operands.gate_up, format_code=8, activation=LIMITED),
    "linear in int8": partial(operands.linear, out_features=70, in_features=301, formats=(9,)),
    "experts in int8": partial(operands.experts, formats=(9, 9, 9)),
    "batched_gemm": operands.batched_gemm,
    "batched_gemm in FP8": partial(operands.batched_gemm, format_code=8),
    "quantised experts": partial(
        operands.experts, hidden_size=64, formats=(4, 4, 8), activation=LIMITED
    ),
    "experts without a gate": partial(operands.experts, activation=SQUARED_RELU),
    "experts with biases": partial(
        operands.experts, shard=range(2, 5), activation=Activation(True, 1.5, 1.7, 1.0), biases=True
    ),
    "experts in NVFP4 and int4": partial(
        operands.experts,
        hidden_size=80,
        intermediate_size=40,
        formats=(NVFP4, NVFP4, FORMATS["int4, zero points"]),
    ),
    "sigmoid_gate": operands.sigmoid_gate,
    "one gate for a row": partial(operands.sigmoid_gate, num_gates=1),
    "norm, then gate": operands.gated_norm,
    "gate, then norm": partial(operands.gated_norm, gate_first=True),
    "norm, then sigmoid": partial(operands.gated_norm, silu=False),
    "scale_columns": operands.scale_columns,
    "experts": operands.experts,
    "a shard of experts": partial(operands.experts, shard=range(2, 5)),
}


def assert_close(ops, actual, expected, bf16_tolerance=2e-2):
    error = (actual.cpu().double() - expected.double()).abs().max() / expected.abs().max()
    assert error < (bf16_tolerance if ops.dtype is torch.bfloat16 else 1e-5)


class KernelContract(EvidenceContract, RecurrentContract, SamplingContract):
    """A subclass provides the back end as the `ops` fixture, and may reduce the sizes below."""

    num_rows = 203
    # Each of these (first row, count) runs as a batch of its own.
    row_slices = ((0, 1), (5, 1), (9, 2), (30, 3), (40, 5), (7, 7), (100, 70))
    chunk_sizes = (1, 23)
    long_context = 1170
    mla_context = 302
    # Whether NVFP4's global scale multiplies the sums, and not each group's scale.
    applies_global_scale_last = False

    @pytest.fixture
    def reference(self, ops):
        return TorchKernels(torch.device("cpu"), ops.dtype)

    @pytest.mark.parametrize("name", ROWWISE_OPERATIONS)
    def test_values_agree_and_bits_ignore_the_other_rows(self, ops, reference, name):
        whole = ROWWISE_OPERATIONS[name](ops, slice(0, self.num_rows)).clone()
        expected = ROWWISE_OPERATIONS[name](reference, slice(0, self.num_rows))
        # In these experts both products may round their inputs to int8.
        assert_close(ops, whole, expected, 3e-2 if name == "experts in NVFP4 and int4" else 2e-2)
        for first, count in self.row_slices:
            rows = slice(first, first + count)
            assert torch.equal(ROWWISE_OPERATIONS[name](ops, rows), whole[rows]), rows

    @pytest.mark.parametrize("world_size", [2, 3, 7])
    def test_the_expert_sum_ignores_placement(self, ops, world_size):
        whole = operands.experts(ops, slice(0, 20)).clone()
        assert not (whole / GRID).frac().any()
        shards = [shard_range(7, rank, world_size) for rank in reversed(range(world_size))]
        assert torch.equal(
            sum(operands.experts(ops, slice(0, 20), shard) for shard in shards), whole
        )

    @pytest.mark.parametrize(
        ("heads", "block_size"), list(zip(ATTENTION_CONFIGS, [1, 20, 16, 16], strict=True))
    )
    def test_attention_agrees_and_ignores_chunks(self, ops, reference, heads, block_size):
        whole = operands.attention(ops, heads, block_size, chunk=70)
        assert_close(ops, whole, operands.attention(reference, heads, block_size, chunk=70))
        for chunk in self.chunk_sizes:
            assert torch.equal(operands.attention(ops, heads, block_size, chunk), whole)
        assert torch.equal(operands.attention(ops, heads, 5, chunk=33), whole)

    def test_a_window_and_sinks_agree_and_ignore_chunks(self, ops, reference):
        run = partial(
            operands.attention, heads=operands.WINDOWED, sinks=True, lengths=[self.long_context]
        )
        whole = run(ops, block_size=16, chunk=130)
        assert_close(ops, whole, run(reference, block_size=16, chunk=130))
        assert torch.equal(run(ops, block_size=13, chunk=145), whole)  # The last step splits keys.

    @pytest.mark.parametrize(
        "run",
        [
            partial(
                operands.attention,
                heads=ATTENTION_CONFIGS[1],
                block_size=20,
                cache_scales=(0.03, 3.0),
            ),
            partial(latent_operands.mla_attention, length=12),
            partial(latent_operands.compressed_attention, length=17, ratio=8),
        ],
        ids=["grouped-query", "latent", "compressed"],
    )
    def test_an_fp8_cache_agrees_and_ignores_chunks(self, ops, reference, run):
        unrounded = run(reference, chunk=70)
        ops.kv_dtype = reference.kv_dtype = FP8_CACHE
        whole, expected = run(ops, chunk=70), run(reference, chunk=70)
        assert_close(ops, whole, expected)
        assert 0.002 < (expected - unrounded).norm() / unrounded.norm() < 0.06
        assert torch.equal(run(ops, chunk=11), whole)

    def test_an_fp8_cache_rounds_as_torch_does(self, ops):
        """With one key, the output is the cached value. These lie on and around every tie."""
        codes = from_cache(torch.arange(127, dtype=FP8_CACHE))
        ties = torch.cat([(codes[1:] + codes[:-1]) / 2, torch.tensor([470.0, 1e9])])
        values = torch.stack([ties, -ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
        ops.kv_dtype = FP8_CACHE
        out = operands.attend_to_one_key(ops, values)
        assert out.float().cpu().equal(from_cache(to_cache(values, FP8_CACHE)))

    @pytest.mark.parametrize(
        "run",
        [
            partial(latent_operands.norm_and_rope, interleaved=True),
            partial(latent_operands.norm_and_rope, interleaved=False),
            latent_operands.layer_norm_in_place,
            latent_operands.hyper_connect,
            partial(latent_operands.hyper_connect, mixes=False),
        ],
        ids=["interleaved RoPE", "RoPE of halves", "LayerNorm", "hyper_connect", "unmixed streams"],
    )
    def test_rows_of_latent_layers_agree_and_ignore_the_others(self, ops, reference, run):
        whole = run(ops, slice(0, 9))
        assert_close(ops, whole, run(reference, slice(0, 9)))
        assert torch.equal(run(ops, slice(4, 5)), whole[4:5])

    @pytest.mark.parametrize(
        "run",
        [
            latent_operands.mla_attention,
            partial(latent_operands.mla_attention, max_recent_entries=5, heads=2, value_dim=28),
            partial(latent_operands.compressed_attention, ratio=4),
            partial(latent_operands.compressed_attention, ratio=8),
            latent_operands.window_attention,
            partial(latent_operands.mla_attention, heads=2, value_dim=28, pool_size=3),
        ],
        ids=["all entries", "last entries", "indexed", "compressed", "window", "pools"],
    )
    def test_latent_attention_agrees_and_ignores_chunks(self, ops, reference, run):
        whole = run(ops, 200, self.mla_context)
        assert_close(ops, whole, run(reference, 200, self.mla_context))
        assert torch.equal(run(ops, self.mla_context // 2 - 1, self.mla_context), whole)

    def test_routing_counts_expert_load_and_applies_the_expert_map(self, ops, reference):
        ids = operands.route(ops, 9)[0].cpu().clone()
        load = torch.ones(12, dtype=torch.int64, device=ops.device)
        expert_map = torch.arange(36, dtype=torch.int32, device=ops.device).roll(5).view(12, 3)
        mapped = operands.route(ops, 9, expert_load=load, expert_map=expert_map)[0].cpu()
        assert mapped.equal(operands.route(reference, 9, expert_map=expert_map.cpu())[0])
        places = (mapped + 5) % 36
        assert (places // 3).where(mapped >= 0, -1).equal(ids)
        assert len((places % 3)[mapped >= 0].unique()) > 1
        assert load.cpu().equal(1 + ids[ids >= 0].bincount(minlength=12))

    def test_every_fp8_and_fp4_value_dequantizes_exactly(self, ops):
        all_bytes = torch.arange(256, dtype=torch.uint8)
        fp8 = HostWeight.quantized(
            all_bytes[:, None].repeat(1, 32), torch.ones(256, 1), FP8.with_group_size(32)
        )
        fp4 = HostWeight.quantized(all_bytes[:, None].repeat(1, 16), torch.full((256, 1), 128), FP4)
        x = torch.eye(2, 32, dtype=ops.dtype, device=ops.device)
        e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
        expected = torch.stack([e2m1.repeat(16), e2m1.repeat_interleave(16)]) * 2
        assert ops.linear(x, ops.pack(fp4)).cpu().equal(expected)
        expected = all_bytes.view(torch.float8_e4m3fn).float()
        loadable = expected.isfinite()
        assert ops.linear(x, ops.pack(fp8))[0].cpu()[loadable].equal(expected[loadable])

    @pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)
    def test_a_format_decodes_exactly_and_ignores_the_batch(self, ops, weight_format):
        # The outputs fill no panel, and the inputs end in a part of any group over 16.
        weight = random_weight(70, 144, weight_format)
        packed, values = ops.pack(weight), weight.dequantize()
        if self.applies_global_scale_last and weight_format.global_scale_bytes:
            global_scale = weight._global_scale().clone()
            weight._global_scale().fill_(1)
            values = weight.dequantize() * global_scale
        picked = [0, 1, 2, 3, 4, 5, 6, 7, 63, 64, 129, 143]
        x = torch.cat([torch.eye(144)[picked], normal(7, 144)]).to(ops.device, ops.dtype)
        whole = ops.linear(x, packed).cpu().clone()
        assert whole[: len(picked)].equal(values.T[picked])
        assert_close(ops, whole[-7:], x[-7:].cpu().float() @ values.T)
        for _, count in self.row_slices[:5]:
            assert ops.linear(x[-count:], packed).cpu().equal(whole[-count:])

    def test_paired_scales_give_the_same_bits(self, ops):
        def run(change):
            gate_up = []
            for seed in (1, 2):
                values = normal(38, 160, seed=seed).to(torch.float8_e4m3fn)
                scales = normal(19, 2, seed=seed).repeat_interleave(2, 0)
                gate_up.append(change(HostWeight.quantized(values, scales, FP8)))
            x = normal(3, 160).to(ops.device, ops.dtype)
            return gate_up[0].format, ops.gate_up(x, ops.pack_gate_up(gate_up)).cpu().clone()

        paired, output = run(HostWeight.with_paired_scales)
        assert paired.row_bytes(4096) < FP8.row_bytes(4096)
        assert output.equal(run(lambda weight: weight)[1])

    def test_a_long_context_has_the_same_bits_with_and_without_split_keys(self, ops, reference):
        run = partial(
            operands.attention,
            heads=ATTENTION_CONFIGS[0],
            block_size=16,
            lengths=[self.long_context],
        )
        whole = run(ops, chunk=130)
        assert_close(ops, whole, run(reference, chunk=130))
        assert torch.equal(run(ops, chunk=145), whole)  # The last step has ten rows.

    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"experts": 130},
            {"normalize": False},
            {"sigmoid": True, "sqrt_softplus": True},
            {"hashed": True, "sqrt_softplus": True, "scale": 1.5},
            {"sigmoid": True, "normalize": False},
            {"sigmoid": True, "num_groups": 4, "top_k_groups": 2, "scale": 2.5},
        ],
    )
    def test_routing_agrees(self, ops, reference, settings):
        ids, weights = operands.route(ops, 21, **settings)
        expected_ids, expected_weights = operands.route(reference, 21, **settings)
        assert ids.tolist() == expected_ids.tolist()
        torch.testing.assert_close(weights.cpu(), expected_weights)

    def test_ties_go_to_the_lowest_token_across_shards(self, ops, reference):
        logits = -normal(7, 9001).abs() - 1
        logits[0, [8000, 4500, 6000]] = 3.0
        logits[1, [8999, 17]] = -0.5
        logits[2, 3], logits[2, 5000] = -0.0, 0.0
        logits[3, 9000] = 1e30
        logits[4, 77], logits[5, 8000], logits[6, 0] = torch.nan, torch.inf, -torch.inf
        for back_end in (ops, reference):
            shards = [(logits[:, :4600], 0), (logits[:, 4600:], 4600)]
            keys = [
                back_end.local_argmax(x.contiguous().to(back_end.device), first)
                for x, first in shards
            ]
            tokens = back_end.global_argmax(torch.stack(keys), 9001)
            assert tokens.tolist() == [4500, 17, 3, 9000, -1, -1, -1]
            assert back_end.global_argmax(torch.stack(keys), 9000)[3] == -1

    @pytest.mark.parametrize("fp8", [False, True])
    def test_a_value_that_is_not_finite_reaches_only_the_rows_that_attend_to_it(self, ops, fp8):
        heads, ops.kv_dtype = ATTENTION_CONFIGS[0], FP8_CACHE if fp8 else ops.dtype
        run = partial(operands.attention, ops, heads, block_size=16, chunk=9, lengths=[9])
        sound, damaged = run(), run(infinite_value_in_row=5)
        assert damaged[:5].equal(sound[:5])
        assert damaged[5:].isnan().any(1).all()

    def test_drafts_are_accepted_up_to_the_first_mismatch(self, ops):
        cases = [  # drafts, sampled tokens, number accepted, next token
            ([7], [7, 9], 1, 9),
            ([9], [7, 9], 0, 7),
            ([], [4], 0, 4),
            ([1, 2, 3], [1, 2, 3, 8], 3, 8),
            ([1, 2, 3], [1, 5, 3, 8], 1, 5),
        ]
        entries = [entry(0, [3, 3], [0], 16, next_prompt_token=6)]
        entries += [entry(10, [1, 2], [0], 16, drafts) for drafts, *_ in cases]
        sampled = torch.tensor([token for case in cases for token in case[1]], dtype=torch.int32)
        verdicts = ops.accept_drafts(sampled.to(ops.device), batch_of(ops, entries))
        assert torch.stack(verdicts, 1).tolist() == [
            [0, 6, 2],
            *([accepted, token, 12 + accepted] for *_, accepted, token in cases),
        ]

    def test_inputs_are_completed_from_results_that_may_be_wild(self, ops):
        patches = [  # target, source, base, bound, table
            (0, 0, 0, 99, -1),  # A token,
            (1, 1, 0, 99, -1),  # one that is not finite,
            (2, 2, 0, 99, -1),  # and one past the vocabulary.
            (4, 3, 7, 3, -1),  # A position after two accepted drafts,
            (5, 3, 7, 3, 1),  # its place in the cache, which is in another block,
            (6, 2, 7, 3, 1),  # and its place after too many.
            *((target, 0, target, 99, -1) for target in range(7, 300)),
        ]
        inputs, results, tables, patches = (
            torch.tensor(each, dtype=torch.int32, device=ops.device)
            for each in ([-5] * 300, [42, -1, 10**9, 2], [9, 8, 7, 6], patches)
        )
        ops.patch_inputs(inputs, patches.T.contiguous(), results, tables, 4)
        assert inputs.tolist() == [42, 0, 99, -5, 9, 25, 26, *range(49, 342)]
