"""Quantises plain weights as they load, for `--quantization`.

No result depends on the order of a float sum, so every host gets the same bytes.
"""

import torch
from torch import Tensor

from lockstep.model.quantization.encodings import join_nibbles
from lockstep.model.quantization.formats import INT4, INT8, HostWeight, WeightFormat

# By the value of --quantization.
ON_LOAD_FORMATS = {"int8": INT8, "int4": INT4.with_group_size(32)}
CHUNK_VALUES = 1 << 17  # These many are rounded at a time, so that they stay in cache.
# The codes at which int4 tries a group's largest value. Past -8, it is clipped.
INT4_EXTREMES = (-8.0, -7.2, -8.6)
# Values are first brought to whole numbers up to this, so that sums of products are exact.
INT4_GRID = 4096.0


def quantize(weight: HostWeight, fmt: WeightFormat) -> HostWeight:
    """Return a plain weight in one of ON_LOAD_FORMATS."""
    chunks = weight.data.split(max(CHUNK_VALUES // weight.in_features, 1))
    data = torch.cat([_quantize_rows(chunk, fmt).data for chunk in chunks])
    return HostWeight(data, weight.in_features, fmt)


def _quantize_rows(rows: Tensor, fmt: WeightFormat) -> HostWeight:
    in_features = rows.shape[1]
    padded = torch.nn.functional.pad(rows, (0, -in_features % fmt.group_size))
    groups = padded.unflatten(1, (-1, fmt.group_size)).to(torch.float32, copy=True)
    codes, scales = _round_to_int8(groups) if fmt is INT8 else _round_to_int4(groups)
    values = codes.to(torch.int8).flatten(1)[:, :in_features].view(torch.uint8)
    return HostWeight.quantized(
        values if fmt is INT8 else join_nibbles(values), scales[..., 0], fmt
    )


def _round_to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each group so that its largest magnitude is 127, and round."""
    scales = groups.abs().amax(2, keepdim=True) / 127
    return groups.div_(scales.clamp(min=torch.finfo().tiny)).round_(), scales


def _round_to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Try a few roundings of each group, and keep the one with the least squared error.

    Each has the scale that fits its codes best. That is negative if the value of the largest
    magnitude is positive, so that this value can use the code -8.
    """
    lowest, highest = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    extreme = highest.where(highest > -lowest, lowest)
    whole = groups.div_(extreme.where(extreme != 0, 1)).mul_(INT4_GRID).round_()

    def round_at(code: Tensor | float) -> Tensor:
        return (whole * (code / INT4_GRID)).round_().clamp_(-8, 7)

    best_gain, best_code, best_scale = (torch.zeros_like(extreme) for _ in range(3))
    for code in INT4_EXTREMES:
        codes = round_at(code)
        overlap = (codes * whole).sum(2, keepdim=True)
        scale = overlap / codes.square_().sum(2, keepdim=True).clamp_(min=1)
        better = (gain := scale * overlap) > best_gain
        best_gain, best_scale = gain.where(better, best_gain), scale.where(better, best_scale)
        best_code.masked_fill_(better, code)
    return round_at(best_code), best_scale * (extreme / INT4_GRID)
