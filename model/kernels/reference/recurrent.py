"""The convolution and the chunked scan of a recurrent layer. See `Kernels.recurrent_scan`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.model.batch import RecurrentMetadata
from lockstep.model.kernels.types import SCAN_CHUNK, RecurrentState, RecurrentWeights


def recurrent_scan(
    x: Tensor, metadata: RecurrentMetadata, layer: RecurrentWeights, states: RecurrentState
) -> Tensor:
    out = x.new_zeros(len(x), layer.values_size)
    writes = metadata.state_writes.tolist()
    by_sequence = (
        metadata.sequences.tolist(),
        metadata.initial_states.tolist(),
        metadata.num_writes.tolist(),
    )
    for (row, initial_buffer, first_write, position), initial_state, num_writes in zip(
        *by_sequence, strict=True
    ):
        conv_state = states.conv_state[initial_state].clone()
        chunk = states.open_chunk[initial_state].clone()
        h = states.h[initial_state]
        if states.fp32_buffers is not None and initial_buffer >= 0:
            h = states.fp32_buffers[initial_buffer]
        h = h.to(torch.float32, copy=True)
        for before_row, state, fp32_buffer, rounds in writes[
            first_write : first_write + num_writes
        ]:
            while row < before_row:
                begin = position % SCAN_CHUNK
                count = min(before_row - row, SCAN_CHUNK - begin)
                conv_state, queries, chunk[begin : begin + count] = _convolve(
                    conv_state, x[row : row + count], layer
                )
                h, out[row : row + count] = _advance(h, queries, chunk[: begin + count], layer)
                row, position = row + count, position + count
            if state >= 0:
                states.conv_state[state], states.open_chunk[state] = conv_state, chunk
                states.h[state] = h
            if states.fp32_buffers is not None and fp32_buffer >= 0:
                states.fp32_buffers[fp32_buffer] = h
            if rounds:
                h = h.to(states.h.dtype).float()
    return out


def _convolve(
    conv_state: Tensor, x: Tensor, layer: RecurrentWeights
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the convolution's next state, the rows' queries, and their rows of the open chunk."""
    kernel_size, channels = layer.conv_weight.shape
    inputs = torch.cat([conv_state, x[:, :channels]])
    sums = (inputs[1:].unfold(0, kernel_size, 1) * layer.conv_weight.T).sum(2)
    bias = 0 if layer.conv_bias is None else layer.conv_bias
    q, k, v = F.silu(sums + bias).split([layer.keys_size, layer.keys_size, layer.values_size], 1)
    gates = x[:, channels:]
    step = gates[:, : layer.decays] + layer.step_bias
    rate = F.softplus(step)
    decay = (rate * layer.log_decay).exp()
    if layer.min_log_decay:
        decay = (layer.min_log_decay * (-layer.log_decay * step).sigmoid()).exp()
    if layer.skip is None:
        q, k = _l2_norm(q, layer.key_dim) * layer.key_dim**-0.5, _l2_norm(k, layer.key_dim)
        rate = gates[:, layer.decays : layer.decays + layer.heads].sigmoid()
    return inputs[-kernel_size:], q, torch.cat([k, v, decay, rate], 1)


def _l2_norm(x: Tensor, size: int) -> Tensor:
    heads = x.view(len(x), -1, size)
    return (heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + 1e-6)).flatten(1)


def _advance(
    h: Tensor, queries: Tensor, chunk: Tensor, layer: RecurrentWeights
) -> tuple[Tensor, Tensor]:
    """Return h after the chunk's rows so far, and the outputs of the last ones, which have queries.

    Tensors are [heads, rows, values].
    """

    def by_head(rows: Tensor, heads: int) -> Tensor:
        split = rows.view(len(rows), heads, -1).transpose(0, 1)
        return split.repeat_interleave(layer.heads // heads, 0)

    keys, *rest = chunk.split([layer.keys_size, layer.values_size, layer.decays, layer.heads], 1)
    q, k = by_head(queries, layer.key_heads), by_head(keys, layer.key_heads)
    v, decay, rate = (by_head(each, layer.heads) for each in rest)
    index, new = torch.arange(len(chunk), device=h.device), slice(-len(queries), None)
    of_state = decay.cumprod(1)
    # [heads, t, j, key_dim]: row j's key, as it has decayed by row t.
    decayed = (
        decay[:, :, None].where((index[:, None] > index)[..., None], 1).cumprod(1) * k[:, None]
    )

    if layer.skip is None:
        u, mixing = rate * (v - (of_state * k) @ h), rate * (decayed @ k[..., None])[..., 0]
        for j in range(len(chunk) - 1):
            u[:, j + 1 :] -= mixing[:, j + 1 :, j, None] * u[:, j, None]
    else:
        u = rate * v
    # Terms are masked and not weights, because a weight of 0 would let a later NaN through.
    terms = (decayed[:, new] @ q[..., None]) * u[:, None]
    out = (of_state[:, new] * q) @ h + terms.where((index[new, None] >= index)[..., None], 0).sum(2)
    if layer.skip is not None:
        out += layer.skip[:, None, None] * v[:, new]
    if len(chunk) == SCAN_CHUNK:
        h = of_state[:, -1, :, None] * h + decayed[:, -1].mT @ u
    return h, out.transpose(0, 1).flatten(1)
