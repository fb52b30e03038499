"""bf16 weights in 12 bits give the same bits as in 16, and a flip in them is seen."""

import random

import pytest
import torch

from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.quantization.formats import HostWeight
from tests.model.kernels.test_cpu import BuffersOnDemand
from tests.support.operands import normal, recomputed, with_checks
from tests.support.selection import needs

INPUTS = 334
PANEL_BYTES = 64 * INPUTS * 2
USED_BYTES = PANEL_BYTES * 7 // 8  # At the most.


def panels(weight):
    return weight.data.view(torch.uint8).view(-1, PANEL_BYTES)


class CompactPanels:
    @pytest.fixture
    def values(self):
        """Three panels that fit, with outliers and zeros, one that does not, and part of one."""
        values = normal(270, INPUTS, scale=0.02)
        values[3, 0], values[9, 129], values[70, -1], values[71, 200:230] = 1e9, -1e-20, 0, -0.0
        values[128:192] *= 1e30
        values[200] *= 1e-9
        return values.bfloat16()

    def test_every_weight_comes_back_from_seven_eighths_of_its_panel(self, ops, values):
        weight, one_hot = ops.pack(HostWeight.plain(values)), torch.eye(INPUTS).bfloat16()
        panels(weight)[:3, USED_BYTES:] = 255
        for rows in (1, 5, 200):
            columns = [ops.linear(x, weight).clone() for x in one_hot.split(rows)]
            assert torch.cat(columns).T.equal(values.float())

    @pytest.mark.parametrize("rows", [1, 2, 6, 7, 20])
    def test_sums_have_the_bits_of_a_plain_panels(self, ops, values, rows):
        spoilt = values.clone()
        spoilt[63::64] *= 2.0**-40
        x, is_kept = normal(rows, INPUTS).bfloat16(), torch.arange(len(values)) % 64 != 63
        compact, plain = (ops.pack(HostWeight.plain(each)) for each in (values, spoilt))
        assert panels(plain)[0, 16:24].view(torch.bfloat16).isfinite().all()
        assert panels(compact)[0, 16:24].view(torch.bfloat16).isnan().all()
        assert ops.linear(x, compact)[:, is_kept].equal(ops.linear(x, plain)[:, is_kept])

    def test_a_flipped_bit_is_seen_or_changes_no_result(self, ops, values):
        wrong, rng = torch.zeros(1, dtype=torch.int64), random.Random(0)
        weight = with_checks(ops, ops.pack(HostWeight.plain(values[64:128])), wrong)
        x, (data,) = normal(9, INPUTS).bfloat16(), panels(weight)
        expected, seen = ops.linear(x, weight).clone(), 0
        assert not wrong and not recomputed(weight.known.alarm)
        for byte in [*range(64), *rng.choices(range(64, PANEL_BYTES * 3 // 4), k=200)]:
            bit, rows = 1 << rng.randrange(8), rng.choice([1, 4, 9])
            data[byte] ^= bit
            is_same = ops.linear(x[:rows], weight).equal(expected[:rows])
            assert wrong.item() or (is_same and byte < 64), (byte, bit)
            seen += wrong.item()
            data[byte] ^= bit
            wrong.zero_()
        assert seen > 230


@needs("a processor with avx512bf16", "avx512bf16" in cpu_ops.variants())
class TestOnTheProcessor(CompactPanels):
    @pytest.fixture
    def ops(self):
        ops = cpu_ops.CpuKernels(torch.bfloat16, "avx512bf16", threads=2)
        ops._scratch.buffers = BuffersOnDemand()
        return ops
