"""What every tuned back end owes: the reference's values, and bits that ignore the batch."""

from functools import partial

import pytest
import torch

from collectives.dispatch import GRID
from collectives.expert_placement import shard_range
from model.kernels.reference.ops import TorchKernels
from model.quantization.formats import HostWeight, WeightFormat
from tests.support import latent_operands, operands
from tests.support.operands import HEADS, batch_of, entry, normal

ROWWISE = {
    "linear": operands.linear,
    "long linear": partial(operands.linear, outputs=70, inputs=600),
    "gated": operands.gated,
    "add_norm": operands.add_norm,
    "add_norm of a sum": partial(operands.add_norm, wide=True),
    "linear in three formats": partial(operands.linear, outputs=70, inputs=96, formats=(8, 0, 4)),
    "gated in FP8, with a limit": partial(operands.gated, bits=8, limit=0.5),
    "linear in int8": partial(operands.linear, outputs=70, inputs=301, formats=(9,)),
    "experts in int8": partial(operands.experts, formats=(9, 9, 9)),
    "diagonal": operands.diagonal,
    "diagonal in FP8": partial(operands.diagonal, bits=8),
    "quantised experts": partial(operands.experts, width=64, formats=(4, 4, 8), limit=0.5),
    "gate": operands.gate,
    "one gate for a row": partial(operands.gate, count=1),
    "norm, then gate": operands.gated_norm,
    "gate, then norm": partial(operands.gated_norm, gate_first=True),
    "experts": operands.experts,
    "a share of experts": partial(operands.experts, held=range(2, 5)),
}


def assert_close(ops, got, wanted):
    error = (got.cpu().double() - wanted.double()).abs().max() / wanted.abs().max()
    assert error < (2e-2 if ops.dtype is torch.bfloat16 else 1e-5)


class KernelContract:
    """A subclass provides the `ops` fixture."""

    rows = 203
    slices = ((0, 1), (5, 1), (9, 2), (30, 3), (40, 5), (7, 7), (100, 70))
    chunks = (1, 23)
    long = 1170
    latent = 302  # Its last chunk has two rows, whose keys a card shares out.
    recurrence = (2, 20, 4, 37)

    @pytest.fixture
    def reference(self, ops):
        return TorchKernels(torch.device("cpu"), ops.dtype)

    @pytest.mark.parametrize("name", ROWWISE)
    def test_values_agree_and_bits_ignore_the_other_rows(self, ops, reference, name):
        whole = ROWWISE[name](ops, slice(0, self.rows)).clone()
        assert_close(ops, whole, ROWWISE[name](reference, slice(0, self.rows)))
        for first, count in self.slices:
            rows = slice(first, first + count)
            assert torch.equal(ROWWISE[name](ops, rows), whole[rows]), rows

    @pytest.mark.parametrize("world_size", [2, 3, 7])
    def test_the_expert_sum_ignores_placement(self, ops, world_size):
        whole = operands.experts(ops, slice(0, 20)).clone()
        assert not (whole / GRID).frac().any()
        shares = [shard_range(7, rank, world_size) for rank in reversed(range(world_size))]
        assert torch.equal(sum(operands.experts(ops, slice(0, 20), held) for held in shares), whole)

    @pytest.mark.parametrize(
        ("heads", "block_size"), list(zip(HEADS, [1, 20, 16, 16], strict=True))
    )
    def test_attention_agrees_and_ignores_chunks(self, ops, reference, heads, block_size):
        whole = operands.attention(ops, heads, block_size, chunk=70)
        assert_close(ops, whole, operands.attention(reference, heads, block_size, chunk=70))
        for chunk in self.chunks:
            assert torch.equal(operands.attention(ops, heads, block_size, chunk), whole)
        assert torch.equal(operands.attention(ops, heads, 5, chunk=33), whole)

    @pytest.mark.parametrize("halved", [False, True])
    @pytest.mark.parametrize("mamba", [False, True])
    def test_a_recurrence_agrees_and_ignores_chunks(self, ops, reference, mamba, halved):
        if ops.dtype is not torch.float32:
            pytest.skip("it computes in float32 whatever the model's dtype")
        run = partial(operands.recur, mamba=mamba, halved=halved, sizes=self.recurrence)
        whole, wanted = run(ops, chunk=19), run(reference, chunk=19)
        assert_close(ops, whole[:-1], wanted[:-1])
        torch.testing.assert_close(whole[-1].cpu(), wanted[-1], atol=1e-4 + 3e-3 * halved, rtol=0)
        assert torch.equal(run(ops, chunk=3), whole)

    @pytest.mark.parametrize(
        "run",
        [
            partial(latent_operands.turn, paired=True),
            partial(latent_operands.turn, paired=False),
            latent_operands.connect,
        ],
        ids=["pairs", "halves", "connect"],
    )
    def test_rows_of_latent_layers_agree_and_ignore_the_others(self, ops, reference, run):
        whole = run(ops, slice(0, 9))
        assert_close(ops, whole, run(reference, slice(0, 9)))
        assert torch.equal(run(ops, slice(4, 5)), whole[4:5])

    @pytest.mark.parametrize(
        "run",
        [
            latent_operands.paged,
            partial(latent_operands.paged, reach=5, heads=2, values=28),
            partial(latent_operands.compressed, ratio=4),
            partial(latent_operands.compressed, ratio=8),
        ],
        ids=["latent", "within reach", "indexed", "compressed"],
    )
    def test_latent_attention_agrees_and_ignores_chunks(self, ops, reference, run):
        whole = run(ops, 200, self.latent)
        assert_close(ops, whole, run(reference, 200, self.latent))
        assert torch.equal(run(ops, self.latent // 2 - 1, self.latent), whole)

    def test_routing_counts_its_choices_and_gives_out_their_places(self, ops):
        ids = operands.route(ops, 9)[0].cpu().clone()
        load = torch.ones(12, dtype=torch.int64, device=ops.device)
        places = torch.arange(12, dtype=torch.int32, device=ops.device).roll(5)
        placed = operands.route(ops, 9, expert_load=load, expert_map=places)[0].cpu()
        assert placed.equal(places.cpu()[ids].where(ids >= 0, -1))
        assert load.cpu().equal(1 + ids[ids >= 0].bincount(minlength=12))

    def test_every_code_expands_to_its_value(self, ops):
        codes = torch.arange(256, dtype=torch.uint8)
        fp8 = HostWeight.quantized(
            codes[:, None].repeat(1, 32), torch.ones(256, 1), WeightFormat(8, 32)
        )
        fp4 = HostWeight.quantized(
            codes[:, None].repeat(1, 16), torch.full((256, 1), 128), WeightFormat(4, 32)
        )
        x = torch.eye(2, 32, dtype=ops.dtype, device=ops.device)
        e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
        wanted = torch.stack([e2m1.repeat(16), e2m1.repeat_interleave(16)]) * 2
        assert ops.linear(x, ops.pack(fp4)).cpu().equal(wanted)
        wanted = codes.view(torch.float8_e4m3fn).float()
        got = ops.linear(x, ops.pack(fp8))[0].cpu()
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)

    def test_a_long_context_gives_a_few_rows_the_bits_of_many(self, ops, reference):
        run = partial(operands.attention, heads=HEADS[0], block_size=16, lengths=[self.long])
        whole = run(ops, chunk=130)
        assert_close(ops, whole, run(reference, chunk=130))
        assert torch.equal(run(ops, chunk=145), whole)  # Its last step has ten rows.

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
        ids, shares = operands.route(ops, 21, **settings)
        wanted_ids, wanted_shares = operands.route(reference, 21, **settings)
        assert ids.tolist() == wanted_ids.tolist()
        torch.testing.assert_close(shares.cpu(), wanted_shares)

    def test_ties_go_to_the_lowest_token_across_shares(self, ops, reference):
        logits = -normal(7, 9001).abs() - 1
        logits[0, [8000, 4500, 6000]] = 3.0
        logits[1, [8999, 17]] = -0.5
        logits[2, 3], logits[2, 5000] = -0.0, 0.0
        logits[3, 9000] = 1e30
        logits[4, 77], logits[5, 8000], logits[6, 0] = torch.nan, torch.inf, -torch.inf
        for back_end in (ops, reference):
            parts = [(logits[:, :4600], 0), (logits[:, 4600:], 4600)]
            keys = [
                back_end.local_argmax(x.contiguous().to(back_end.device), first)
                for x, first in parts
            ]
            assert back_end.global_argmax(torch.stack(keys)).tolist() == [
                4500,
                17,
                3,
                9000,
                -1,
                -1,
                -1,
            ]

    def test_the_fingerprint_sees_one_bit(self, ops, reference):
        stream = normal(1, 75).repeat(77, 1)
        stream.view(torch.int32)[:75].diagonal().bitwise_xor_(1)
        stream[76, 40] = torch.inf
        prints = ops.fingerprint(stream.to(ops.device)).tolist()
        assert prints == reference.fingerprint(stream).tolist()
        assert len(set(prints)) == 77
        assert prints.index(-1) == 76

    def test_verdicts(self, ops):
        cases = [  # drafts, picks, then accepted and the next token
            ([7], [7, 9], 1, 9),
            ([9], [7, 9], 0, 7),
            ([], [4], 0, 4),
            ([1, 2, 3], [1, 2, 3, 8], 3, 8),
            ([1, 2, 3], [1, 5, 3, 8], 1, 5),
        ]
        entries = [entry(0, [3, 3], [0], 16, next_prompt_token=6)]
        entries += [entry(10, [1, 2], [0], 16, drafts) for drafts, *_ in cases]
        picks = torch.tensor([pick for case in cases for pick in case[1]], dtype=torch.int32)
        verdicts = ops.accept_drafts(picks.to(ops.device), batch_of(ops, entries))
        assert torch.stack(verdicts, 1).tolist() == [
            [0, 6, 2],
            *([accepted, token, 12 + accepted] for *_, accepted, token in cases),
        ]
