"""Tests of the chunked scan that every tuned back end must pass, against a row-by-row oracle."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from lockstep.model.decoder import Decoder
from lockstep.model.kernels.types import PackedWeight, RecurrentWeights
from lockstep.model.layers.base import Pools
from lockstep.model.layers.recurrent import Recurrent
from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.step_plan import SnapshotWrite
from tests.support.operands import batch_of, entry, normal

PROMPT, LENGTH = 26, 36
# A step is (known tokens, accepted drafts, rejected drafts).
AT_ONCE = [(PROMPT, LENGTH - PROMPT, 0)]
# The prompt is cut on both sides of 16. Drafts cross 32 and are undone, and then cross it for good.
IN_PIECES = [(3, 0, 0), (16, 0, 0), (7, 2, 1), (1, 1, 3), (1, 2, 1), (1, 2, 0)]


def layer_of(ops, mamba, sizes, by_channel=False):
    key_heads, key_dim, heads, value_dim = sizes
    decays = heads * key_dim if by_channel else heads
    channels = 2 * key_heads * key_dim + heads * value_dim

    def weight(*shape, seed):
        return ops.pack_floats(normal(*shape, seed=seed, scale=0.5))

    bias, skip = (weight(channels, seed=2), weight(heads, seed=3)) if mamba else (None, None)
    # The first head remembers for many chunks. The last one's decays underflow within a chunk.
    log_decay = ops.pack_floats(-torch.logspace(-2, 1.3, decays))
    conv_weight = weight(4, channels, seed=1)
    return RecurrentWeights(*sizes, conv_weight, bias, log_decay, weight(decays, seed=5), skip)


def inputs_of(layer):
    return normal(LENGTH, layer.conv_out_size + 3, seed=6)


def oracle(layer, x):
    """Run the recurrence one row at a time, in float64."""

    def exact(tensor):
        return 0 if tensor is None else tensor.cpu().double()

    conv_weight, heads, x = exact(layer.conv_weight), layer.heads, x.double()
    kernel_size, channels = conv_weight.shape
    padded = F.pad(x[:, :channels], (0, 0, kernel_size - 1, 0))
    h, outputs = torch.zeros(heads, layer.key_dim, layer.value_dim, dtype=torch.float64), []
    for row, gates in enumerate(x[:, channels:]):
        y = F.silu((padded[row : row + kernel_size] * conv_weight).sum(0) + exact(layer.conv_bias))
        qk = y[: -layer.values_size].view(2, -1, layer.key_dim, 1)
        q, k = qk.repeat_interleave(heads // layer.key_heads, 1)
        v = y[-layer.values_size :].view(heads, 1, -1)
        raw = (gates[: layer.decays] + exact(layer.step_bias)).view(heads, -1, 1)
        step, unit = F.softplus(raw), exact(layer.log_decay).view_as(raw)
        bounded = layer.min_log_decay * (-unit * raw).sigmoid()
        h = h * (bounded if layer.min_log_decay else step * unit).exp()
        if layer.skip is None:
            q, k = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
            rate = gates[layer.decays : layer.decays + heads, None, None].sigmoid()
            h = h + k * rate * (v - (k * h).sum(1, keepdim=True))
            outputs.append((q * h).sum(1) * layer.key_dim**-0.5)
        else:
            h = h + k * step * v
            outputs.append((q * h).sum(1) + exact(layer.skip)[:, None] * v[:, 0])
    return torch.stack(outputs).flatten(1)


class Scan:
    """Runs one sequence through a layer. Rejected drafts and stale state are NaN."""

    def __init__(self, ops, layer, x, fp16_state=False, replay=True):
        self.ops, self.layer, self.x = ops, layer, x
        rollback_states = 0 if replay else 4
        self.layout = StateLayout(2, rollback_states, snapshots=1, fp16_state=fp16_state)
        self.module = Recurrent(ops, PackedWeight(None, x.shape[1], 0), layer, None, 0, None)
        dtype = torch.float16 if fp16_state else torch.float32
        self.module.allocate(Pools(0, 0, 0, self.layout.count, dtype, replay_rows=LENGTH))
        states, unset = self.module.states, list(range(self.layout.count))
        unset.remove(self.layout.zero_state)
        states.h[unset] = states.conv_state[unset] = states.open_chunk[:] = torch.nan

    def run(self, steps, snapshot_at=None, resume_at=0, with_mate=False):
        """Return the outputs of the rows that count. A mate decodes in the row before them."""
        layout, start, outputs = self.layout, resume_at, []
        for step, (known, accepted, rejected) in enumerate(steps):
            end = start + known + accepted
            common = {"starts_slot": not step, "initial_state": layout.zero_state}
            entries = [entry(step, [0], range(9), 16, decoding=True, **common)] * with_mate
            if resume_at:
                common["initial_state"] = layout.first_snapshot
            if snapshot_at and start < snapshot_at <= end:
                common["snapshot_writes"] = [SnapshotWrite(snapshot_at, layout.first_snapshot)]
            common |= {"decoding": start >= PROMPT, "slot": 1}
            common["next_prompt_token"] = 0 if end < PROMPT else None
            drafts = [0] * (accepted + rejected)
            entries.append(entry(start, [0] * known, range(9), 16, drafts, **common))
            x = torch.cat([self.x[: int(with_mate)], self.x[start:end]])
            out = self._step(
                step, entries, F.pad(x, (0, 0, 0, rejected), value=torch.nan), accepted
            )
            outputs.append(out[int(with_mate) : len(x)])
            start = end
        return torch.cat(outputs)

    def _step(self, step, entries, x, accepted):
        batch, module = batch_of(self.ops, entries, states=self.layout, step=step), self.module
        x, metadata = x.to(self.ops.device), batch.metadata
        out = self.ops.recurrent_scan(x, metadata.recurrent, self.layer, module.states)
        out = out.to("cpu", copy=True)
        if metadata.replay_rows is not None:
            module.drafted[: len(metadata.replay_rows)] = x[metadata.replay_rows]
        if entries[-1].start + len(entries[-1].tokens + entries[-1].drafts) < LENGTH:
            counts = batch.num_drafts.clamp(max=accepted)
            Decoder.commit(SimpleNamespace(mixers=[module]), batch, counts)
        return out


def assert_follows_the_oracle(out, layer, x, fp16_state=False):
    expected = oracle(layer, x)
    errors = (out - expected).abs().amax(1) / expected.abs().max()
    assert errors[:PROMPT].max() < 2e-6
    assert errors.max() < (1e-3 if fp16_state else 2e-6)


class RecurrentContract:
    # Key heads, key size, heads and value size. The first have a narrow last tile.
    recurrent_sizes = ((2, 20, 4, 37), (1, 16, 2, 64))
    # Whether to try every cut, in many more steps.
    tries_every_cut = True

    @pytest.mark.parametrize(
        ("mamba", "fp16_state", "replay"),
        [(False, False, False), (False, True, True), (True, False, True), (True, True, False)],
    )
    def test_a_scan_ignores_cuts_mates_and_drafts(self, ops, mamba, fp16_state, replay):
        for sizes in self.recurrent_sizes:
            x = inputs_of(layer := layer_of(ops, mamba, sizes))
            whole = Scan(ops, layer, x, fp16_state).run(AT_ONCE)
            assert_follows_the_oracle(whole, layer, x, fp16_state)
            scan = Scan(ops, layer, x, fp16_state, replay)
            assert scan.run(IN_PIECES, with_mate=self.tries_every_cut).equal(whole)
            if self.tries_every_cut:
                assert scan.run([(1, 0, 0)] * LENGTH).equal(whole)

    @pytest.mark.parametrize("min_log_decay", [0.0, -5.0])
    def test_a_decay_for_each_channel_ignores_them_too(self, ops, min_log_decay):
        layer = layer_of(ops, False, (2, 20, 2, 21), by_channel=True)
        x = inputs_of(layer := replace(layer, min_log_decay=min_log_decay))
        whole = Scan(ops, layer, x).run(AT_ONCE)
        assert_follows_the_oracle(whole, layer, x)
        if min_log_decay or self.tries_every_cut:
            assert Scan(ops, layer, x).run(IN_PIECES, with_mate=self.tries_every_cut).equal(whole)

    @pytest.mark.parametrize("mamba", [False, True])
    def test_a_scan_goes_on_from_a_snapshot_with_the_same_bits(self, ops, mamba):
        layer = layer_of(ops, mamba, self.recurrent_sizes[0])
        scan = Scan(ops, layer, inputs_of(layer))
        for cut in range(1, LENGTH) if self.tries_every_cut else [21]:
            whole = scan.run([(LENGTH, 0, 0)], snapshot_at=cut)
            assert scan.run([(LENGTH - cut, 0, 0)], resume_at=cut).equal(whole[cut:])

    def test_the_delta_rule_stays_accurate_when_every_key_is_the_same(self, ops):
        """Each update then cancels nearly all of those before it."""
        layer = layer_of(ops, False, self.recurrent_sizes[0])
        x, channels = inputs_of(layer), layer.conv_weight.shape[1]
        x[:, : 2 * layer.keys_size] = x[0, : 2 * layer.keys_size]
        x[:, channels : channels + layer.heads], x[:, channels + layer.heads :] = -20, 20
        assert_follows_the_oracle(Scan(ops, layer, x).run([(LENGTH, 0, 0)]), layer, x)
