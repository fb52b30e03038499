"""Sampling in plain torch. It takes one row at a time, which keeps its temporaries small."""

import torch
from torch import Tensor

from lockstep.model.kernels.interface import SamplingKernels
from lockstep.model.kernels.reference.keys import WORD, key_tokens, to_keys
from lockstep.model.kernels.sampling_types import HASH_FACTORS, MASS_SCALE, SamplingTables, Setting


class TorchSamplingKernels(SamplingKernels):
    def process_logits(self, logits: Tensor, settings: Tensor, tables: SamplingTables) -> Tensor:
        pairs = zip(logits, settings, strict=True)
        return torch.stack([_process(row, own, tables) for row, own in pairs])

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        return torch.stack(list(map(_sample, logits, settings)))

    def temper(self, logits: Tensor, settings: Tensor) -> Tensor:
        return torch.stack(list(map(_temper, logits, settings)))

    def score_tokens(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        pairs = zip(logits, tokens.clamp(min=0).long()[:, None], strict=True)
        return torch.stack([_score(row, token, num_top) for row, token in pairs])


def _process(logits: Tensor, settings: Tensor, tables: SamplingTables) -> Tensor:
    floats = settings.view(torch.float32)
    slot, mask = settings[Setting.SLOT, None], settings[Setting.MASK, None]
    offsets = torch.arange(len(tables.tokens), device=logits.device) - settings[Setting.FIRST_DRAFT]
    is_draft = (offsets >= 0) & (offsets < settings[Setting.NUM_DRAFTS])
    counts = tables.counts[slot][0].index_add(0, tables.tokens, 2 * is_draft.int())

    x, penalty = logits + tables.biases[slot][0], floats[Setting.REPETITION_PENALTY]
    x = torch.where(counts > 0, torch.where(x > 0, x / penalty, x * penalty), x)
    penalties = floats[Setting.PRESENCE_PENALTY] + floats[Setting.FREQUENCY_PENALTY] * (counts >> 1)
    x = torch.where(counts > 1, x - penalties, x).where(slot >= 0, logits)

    ids = torch.arange(len(logits), device=logits.device)
    allowed = tables.masks[mask][0][ids // 32] >> ids % 32 & 1
    return x.where((allowed > 0) | (mask < 0), -torch.inf)


def _ranked(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids from the likeliest on, their weights, and which of them are kept."""
    floats = settings.view(torch.float32)
    inverse_temperature, top_k = floats[Setting.INVERSE_TEMPERATURE], settings[Setting.TOP_K]
    ids = key_tokens(to_keys(logits).sort(descending=True).values)
    weights = ((logits[ids] - logits.max()) * inverse_temperature).exp()
    ranks = torch.arange(len(ids), device=logits.device)
    kept = (weights >= floats[Setting.MIN_P]) & ((ranks < top_k) | (top_k == 0))
    masses = (weights * MASS_SCALE).long() * kept
    wanted = (masses.sum().double() * floats[Setting.TOP_P]).ceil().long().clamp(min=1)
    return ids, weights, (masses > 0) & (masses.cumsum(0) - masses < wanted)


def _temper(logits: Tensor, settings: Tensor) -> Tensor:
    floats, top_k = settings.view(torch.float32), settings[Setting.TOP_K]
    factor, (ids, _, kept) = floats[Setting.INVERSE_TEMPERATURE], _ranked(logits, settings)
    has_top_k = (top_k > 0) & (top_k < len(logits))
    drops = (factor > 0) & (has_top_k | (floats[Setting.TOP_P] < 1) | (floats[Setting.MIN_P] > 0))
    tempered = (logits - logits.max()) * factor.where(factor > 0, 1)
    return tempered.where(kept.scatter(0, ids.long(), kept) | ~drops, -torch.inf)


def _sample(logits: Tensor, settings: Tensor) -> Tensor:
    inverse_temperature = settings.view(torch.float32)[Setting.INVERSE_TEMPERATURE]
    ids, weights, kept = _ranked(logits, settings)
    noise = _hash(ids.long() ^ (settings[Setting.NOISE_KEY_0].long() & WORD))
    noise = _hash((noise + settings[Setting.NOISE_KEY_1]) & WORD)
    exponential = -torch.log1p(-(noise.double() + 0.5) / 2**32)
    winner = (weights / exponential).where(kept, -1).argmax(0, keepdim=True)
    return ids[winner * (inverse_temperature > 0)][0]


def _hash(words: Tensor) -> Tensor:
    words = (words ^ words >> 16) * HASH_FACTORS[0] & WORD
    words = (words ^ words >> 13) * HASH_FACTORS[1] & WORD
    return words ^ words >> 16


def _score(logits: Tensor, token: Tensor, num_top: int) -> Tensor:
    keys = to_keys(logits)
    total = ((logits - logits.max()).exp() * MASS_SCALE).nan_to_num().long().sum(0, keepdim=True)
    rank = (logits > logits[token]).sum(0, keepdim=True) + 1
    return torch.cat([total, rank, keys[token], keys.topk(num_top).values])
