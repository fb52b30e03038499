"""What every tuned back end's evidence must do. It is a part of `KernelContract`."""

import random
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lockstep.collectives.dispatch import GRID, MAX_CHECKED_SUM
from lockstep.model.batch import Verdicts
from lockstep.model.evidence.fields import TOKEN_FACTOR, LayerField, RowField
from lockstep.model.evidence.tables import Evidence
from lockstep.model.kernels.types import Alarm, KnownRows, RouterOutput
from lockstep.model.quantization.formats import PLAIN, HostWeight
from lockstep.ranks.crosscheck.drills import glitching
from tests.support.operands import alarmed, host_weight, normal, recomputed, with_checks
from tests.support.weight_formats import FORMATS, random_weight

ROWS = 5


def fingerprints(ops, change=lambda tensors: None):
    """Hash rows of which the last is masked, and return the tables by row and by layer."""
    ids = normal(ROWS, 12).topk(3).indices.int()
    normed = normal(ROWS, 75, seed=1).to(ops.dtype)
    tensors = [normal(ROWS, 1100), normed, normal(ROWS, 12), ids, normal(ROWS, 3)]
    change(tensors)
    residual, normed, *router = (tensor.to(ops.device) for tensor in tensors)
    evidence = Evidence(ops.device, ROWS, 1, 12)
    evidence.by_layer[0].wrong_experts[ids[1, 2]] = 1
    positions = torch.tensor([0, 1, 2, 3, -1], dtype=torch.int32, device=ops.device)
    ops.evidence.fingerprint(
        evidence.by_layer[0], positions, residual, normed, RouterOutput(*router)
    )
    ops.evidence.fingerprint(evidence.by_layer[1], positions, residual, normed)
    return evidence.rows.cpu(), evidence.layers.cpu()


def checksums(ops, sums, sent):
    evidence = Evidence(ops.device, len(sums), 1, 2)
    positions = torch.arange(len(sums), dtype=torch.int32, device=ops.device)
    for layer in evidence.by_layer:
        ops.evidence.checksum(layer, positions, sums.to(ops.device), MAX_CHECKED_SUM, sent)
    return evidence.rows.cpu(), evidence.layers.cpu()


class EvidenceContract:
    flips = 40
    # Whether a flip is always seen. A probe row alone misses one too small to change any sum.
    sums_bytes = True

    def test_shards_are_joined_and_a_wrong_one_says_whether_it_is_the_ranks_own(self, ops):
        columns = range(3), range(3), range(3, 1100)
        for dtype in (ops.dtype, torch.float32):
            whole = normal(4, 1100).to(ops.device, dtype)
            packed = whole.new_zeros(3, 4, 16 + 1104 * dtype.itemsize, dtype=torch.uint8)
            for rows, span in zip(packed, columns, strict=True):
                ops.pack_shard(rows, whole[:, span.start : span.stop])
            alarm = Alarm.at(torch.zeros(4, 1, dtype=torch.int64, device=ops.device), 24)
            ops.guards.report_to(alarm)
            ops.unpack_shards(out := torch.zeros_like(whole), packed, columns, own=2)
            assert out.equal(whole) and not alarm.rows.any()
            packed[2, 0, 16 + 1096 * dtype.itemsize] ^= 1
            packed[0, 1, 16] ^= 128
            packed[1, 3] = 0
            ops.unpack_shards(out, packed, columns, own=2)
            ops.guards.end()
            assert alarm.rows[:, 0].tolist() == [24 + 5, 24 + 3, 0, 24 + 3]

    def test_outputs_that_are_weighed_apart_give_the_experts_own_sums(self, ops):
        def read(expert):
            gate, up = normal(2, 38, 70, seed=expert, scale=0.1)
            return list(map(host_weight, (gate, up, normal(70, 38, seed=9 + expert))))

        experts, ids = ops.pack_experts(range(4), read), normal(3, 4).topk(2).indices.int()
        ids[1] = -1
        ids, weights = ids.to(ops.device), normal(3, 2, seed=2).to(ops.device)
        x = normal(3, 70).to(ops.device, ops.dtype)
        expected = ops.experts(x, ids, weights, experts).clone()
        outputs = ops.expert_outputs(x, ids, experts)
        assert expected.any() and ops.weigh_outputs(outputs, ids, weights, experts).equal(expected)

    def test_fingerprints_agree_and_change_with_any_one_value(self, ops, reference):
        rows, layers = fingerprints(ops)
        assert all(map(torch.equal, (rows, layers), fingerprints(reference)))
        assert rows[1, RowField.WRONG_EXPERT] and not rows[-1].any()
        fields = [LayerField.RESIDUAL, LayerField.NORMED] + [LayerField.ROUTING] * 3
        for index, field in enumerate(fields):
            changed_rows, changed_layers = fingerprints(
                ops,
                lambda tensors, index=index: (
                    tensors[index][2].view(torch.uint8)[-4].bitwise_xor_(1)
                ),
            )
            differs = (changed_rows != rows)[:, RowField.FINGERPRINT]
            assert differs.tolist() == [False, False, True, False, False]
            assert (changed_layers != layers)[0, :3].nonzero().tolist() == [[field]]

    def test_a_row_that_is_not_finite_is_counted_whatever_its_bits(self, ops):
        with_nan = fingerprints(ops, lambda tensors: tensors[0][3, 1099].fill_(torch.nan))[0]
        with_inf = fingerprints(ops, lambda tensors: tensors[0][3, 7].fill_(-torch.inf))[0]
        assert with_nan.equal(with_inf)
        assert with_nan[:, RowField.NOT_FINITE].tolist() == [0, 0, 0, 2, 0]

    def test_the_checksums_of_the_parts_add_up_to_that_of_their_sum(self, ops, reference):
        parts = (normal(3, 4, 75).double() * 1e4 / GRID).round() * GRID
        sent = [checksums(ops, part, sent=True) for part in parts]
        assert all(map(torch.equal, sent[0], checksums(reference, parts[0], sent=True)))
        total = parts.sum(0)
        total[1, 9] += GRID
        total[2, 74] += GRID / 8
        total[3, 0] = torch.nan
        received, _ = checksums(ops, total, sent=False)
        adds_up = sum(rows[:, RowField.SENT] for rows, _ in sent) == received[:, RowField.RECEIVED]
        assert adds_up.tolist() == [True, False, False, False]
        total[1, 9] = MAX_CHECKED_SUM
        assert checksums(ops, total, sent=True)[0][:, RowField.INEXACT].tolist() == [0, 2, 2, 2]

    def test_a_sequences_evidence_leaves_out_its_rejected_drafts(self, ops):
        ids, positions, lengths = (
            torch.tensor(each, dtype=torch.int32, device=ops.device)
            for each in ([0, 0, 0, 2, 2], [7, 8, 9, 0, 1], [9, 4, 2])
        )
        rows = normal(ROWS + 1, 2 * len(RowField)).view(torch.int64)
        metadata = SimpleNamespace(sequence_ids=ids, positions=positions)
        rows[:, RowField.ALARM] = torch.tensor([3, 2, 9, 0, 0, 9])
        verdicts = Verdicts(None, torch.full_like(lengths, 11), lengths)
        sums = ops.evidence.sum_by_sequence(rows.to(ops.device), metadata, verdicts).cpu()
        expected = torch.stack([rows[0] + rows[1], 0 * rows[0], rows[3] + rows[4]])
        assert sums[:, : RowField.ALARM].equal(expected[:, : RowField.ALARM])
        assert sums[:, RowField.ALARM].tolist() == [3, 0, 0]
        assert sums[::2, RowField.NEXT_TOKEN].tolist() == [11 * TOKEN_FACTOR] * 2

    def test_copies_that_differ_raise_the_alarm_of_their_row(self, ops):
        table = torch.zeros(ROWS, len(RowField), dtype=torch.int64, device=ops.device)
        rows = torch.tensor([4, 0, 2], dtype=torch.int32, device=ops.device)
        values = torch.arange(3 * 40, device=ops.device).view(3, 40)
        copies = values.repeat(2, 1)
        copies[0, 39] += 1
        copies[5, 0] += 1 << 40
        table[2, RowField.ALARM] = 7
        ops.evidence.compare(table, rows, copies, values, 3)
        assert table[:, RowField.ALARM].tolist() == [0, 0, 7, 0, 3]

    @pytest.mark.parametrize("width", [3, 1100])
    def test_a_rows_hash_is_recorded_once_and_changes_with_any_word(self, ops, reference, width):
        def check(kernels, table, *indexes):
            wrong = torch.zeros(8, dtype=torch.int64, device=kernels.device)
            indexes = torch.tensor(indexes, dtype=torch.int32, device=kernels.device)
            places = torch.tensor([7, 2, 2, 4], dtype=torch.int32, device=kernels.device)
            kernels.evidence.check_rows(table, indexes, wrong, places)
            return wrong.nonzero().view(-1).tolist()

        words, hashes = normal(ROWS, width).view(torch.int32), torch.zeros(ROWS).long()
        table = KnownRows(words.clone().to(ops.device), hashes.clone().to(ops.device))
        assert check(ops, table, 3, 0, -1, 4) == check(reference, KnownRows(words, hashes), 0, 3, 4)
        assert table.hashes.cpu().equal(hashes) and hashes.count_nonzero() == 3
        for column, bit in ((0, 1), (width - 1, -(1 << 31))):
            table.words[0, column] ^= bit
            assert check(ops, table, 3, 0, 4, -1) == [2]
            assert check(ops, table, 0, 3, 3, 0) == [4, 7]
            table.words[0, column] ^= bit
        assert check(ops, table, 0, 3, 4) == []

    @pytest.mark.parametrize("format_code", [0, 4, 8, 9])
    def test_known_answers_hold_in_any_batch_and_see_a_flipped_bit(self, ops, format_code):
        # No padding, and too wide a span for compact panels, so that every stored bit is in use.
        values = normal(128, 512, seed=1, scale=0.05)
        values[::64, ::2] = 0
        plain = ops.pack(host_weight(values, format_code, group=32))
        wrong = torch.zeros(1, dtype=torch.int64, device=ops.device)
        weight = with_checks(ops, plain, wrong)
        x = normal(self.num_rows, 512).to(ops.device, ops.dtype)
        ops.linear(x[:1], weight)
        for count in (*(count for _, count in self.row_slices), 6, 64):
            assert ops.linear(x[:count], weight).clone().equal(ops.linear(x[:count], plain))
        assert not wrong

        rng, data = random.Random(0), weight.data.view(torch.uint8).view(-1)
        for _ in range(self.flips):
            byte, bit = rng.randrange(len(data)), 1 << rng.randrange(8)
            if not self.sums_bytes:  # The highest byte of a value, and not of a scale.
                byte = rng.randrange(128) * weight.data[0].nbytes + 4 * rng.randrange(64) + 3
                bit = 1 << rng.randrange(3)
            data[byte] ^= bit
            ops.linear(x[: rng.choice([1, 2, 5, 6, 13, 64])], weight)
            assert wrong.item() == 1, (byte, bit)
            data[byte] ^= bit
            wrong.zero_()

    @pytest.mark.parametrize("name", ["NVFP4", "int4, zero points"])
    def test_known_answers_cover_every_byte_of_a_row_with_several_kinds_of_scale(self, ops, name):
        wrong = torch.zeros(1, dtype=torch.int64, device=ops.device)
        packed = ops.pack(random_weight(64, 32, FORMATS[name]))
        weight, x = with_checks(ops, packed, wrong), normal(1, 32)
        x, data = x.to(ops.device, ops.dtype), weight.data.view(-1)
        ops.linear(x, weight)
        # In panels no kind of byte has a run shorter than 16. A probe row cannot see padding, so it
        # gets a row's first and last value, and each kind of scale.
        for byte in range(0, len(data), 13) if self.sums_bytes else (0, 15, 17, 18):
            data[byte] ^= 2
            ops.linear(x, weight)
            assert wrong.item() == 1, byte
            data[byte] ^= 2
            wrong.zero_()

    def test_the_probe_row_sees_what_a_sum_of_bytes_cannot(self, ops):
        wrong = torch.zeros(1, dtype=torch.int64, device=ops.device)
        weight = with_checks(ops, ops.pack(host_weight(normal(64, 64))), wrong)
        x = normal(1, 64).to(ops.device, ops.dtype)
        ops.linear(x, weight)
        weight.data[:2] = weight.data[:2].flip(0)
        assert any(ops.linear(x, weight) is not None and wrong.item() for _ in range(3000))

    @pytest.mark.parametrize("matrix", ["gate_up", "down"])
    @pytest.mark.parametrize("part", ["data", "bias"])
    def test_only_a_damaged_expert_misses_its_answer(self, ops, matrix, part):
        def read(expert):
            return [host_weight(weight) for weight in normal(3, 70, 70, seed=expert, scale=0.1)]

        experts, wrong = (
            ops.pack_experts(range(2, 5), read, read_biases=lambda seed: normal(3, 70, seed=seed)),
            torch.zeros(3, device=ops.device).long(),
        )
        known = (with_checks(ops, w, wrong) for w in (experts.gate_up, experts.down))
        checked = replace(experts, **dict(zip(("gate_up", "down"), known, strict=True)))
        ids = torch.tensor([[2, 3, 4], [0, 4, 3]], dtype=torch.int32, device=ops.device)
        inputs = normal(2, 70).to(ops.device, ops.dtype), ids, normal(2, 3).to(ops.device)
        assert ops.experts(*inputs, checked).clone().equal(ops.experts(*inputs, experts))
        getattr(getattr(checked, matrix), part)[1].view(-1)[0] += 1
        ops.experts(*inputs, checked)
        assert wrong.tolist() == [0, 1, 0]

    @pytest.mark.parametrize("weight_format", [PLAIN, *FORMATS.values()], ids=["plain", *FORMATS])
    def test_one_wrong_result_raises_the_alarm_of_its_row_alone(self, ops, weight_format):
        """On a GPU, three rows have copies in their tile, and nine have not."""
        stored = HostWeight.plain(normal(70, 160, seed=1).to(ops.dtype))
        if weight_format.quantized:
            stored = random_weight(70, 160, weight_format)
        weight, values = with_checks(ops, ops.pack(stored)), stored.dequantize().double()
        sums = values[::2].sum(0) - values[1::2].sum(0)
        assert (weight.known.output_sums[0].cpu() - sums).abs().max() < 1e-5 * sums.abs().max()
        x, alarm = normal(9, 160).to(ops.device, ops.dtype), weight.known.alarm
        sound = ops.linear(x, weight).clone()
        assert (alarmed(alarm), recomputed(alarm)) == ([], 0)
        for count in (3, 9):
            row, column = count - 1, int(sound[count - 1].abs().argmax())
            with glitching(alarm, 1 << 15, 0, row, column):
                changed = ops.linear(x[:count], weight) != sound[:count]
            assert changed.nonzero().tolist() == [[row, column]] and alarmed(alarm) == [row]
        assert not weight.known.wrong

    def test_a_doubtful_row_that_comes_out_the_same_again_is_no_fault(self, ops):
        weight = with_checks(ops, ops.pack(host_weight(normal(150, 74, seed=1))))
        x, alarm = normal(9, 74).to(ops.device, ops.dtype), weight.known.alarm
        sound = ops.linear(x, weight).clone()
        weight.known.output_sums[0, 73] += 1000
        assert ops.linear(x, weight).equal(sound)
        assert (alarmed(alarm), recomputed(alarm), weight.known.wrong.item()) == ([], 9, 0)

    @pytest.mark.parametrize("num_rows", [2, 9, 70])
    def test_a_wrong_result_of_an_expert_or_of_one_of_several_matrices(self, ops, num_rows):
        def read(expert):
            return [host_weight(weight) for weight in normal(3, 70, 70, seed=expert, scale=0.1)]

        plain, row = ops.pack_experts(range(2, 4), read), num_rows - 1
        weights = {name: with_checks(ops, getattr(plain, name)) for name in ("gate_up", "down")}
        ids = torch.tensor([[3, 0]] * num_rows, dtype=torch.int32, device=ops.device)
        x, factors = normal(num_rows, 2, 70).to(ops.device, ops.dtype), normal(num_rows, 2)
        batched = with_checks(ops, ops.pack_batched(read(0)[:2]))
        alarms = [weight.known.alarm for weight in (*weights.values(), batched)]
        with ExitStack() as stack:
            for number, alarm in enumerate(alarms):
                stack.enter_context(glitching(alarm, 1 << 22, 1, row - number % 2, 69))
            ops.experts(x[:, 0].clone(), ids, factors.to(ops.device), replace(plain, **weights))
            ops.batched_gemm(torch.empty_like(x), x, batched)
        assert list(map(alarmed, alarms)) == [[row], [row - 1], [row]]
