"""What a model will need, found by building it without its weights.

The family's own code does the building, so the sizes cannot differ from those that loading gives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from collectives.experts import share
from collectives.group import Group
from model.checkpoint import Checkpoint, read_index
from model.config import announces_mtp
from model.errors import ModelError
from model.families import FAMILIES
from model.footprint import Footprint
from model.kernels import native
from model.kernels.reference import Kernels
from model.kernels.types import Experts
from model.loader import Loader


@dataclass(frozen=True)
class Survey:
    footprint: Footprint
    back_end: str
    itemsize: int
    width: int
    vocab_size: int
    model_limit: int
    experts: int
    has_drafter: bool
    weights_known: bool
    replicated_bytes: int
    expert_bytes: int  # One expert of each layer.
    panel: int
    largest_piece: int  # Values that are packed at once.

    def head_rows(self, rank: int, world: int) -> int:
        return len(share(self.vocab_size, rank, world))

    def weights(self, rank: int, world: int) -> int:
        """0 if their size is not known."""
        rows = self.head_rows(rank, world)
        head = (rows + -rows % self.panel) * self.width * self.itemsize
        experts = len(share(self.experts, rank, world)) * self.expert_bytes
        return (self.replicated_bytes + head + experts) * self.weights_known


class Outline(Checkpoint):
    """Tensors without values. It checks them against the headers, where those are at hand."""

    def __init__(self, headers: Checkpoint | None, has: Callable[[str], bool]) -> None:
        self._headers = headers
        self._has = has

    def __contains__(self, name: str) -> bool:
        return self._has(name)

    def read(self, name: str, shape: tuple[int, ...], part: int | slice = slice(None)) -> Tensor:
        if self._headers:
            self._headers.locate(name, shape)
        # Not on the meta device, whose arithmetic takes seconds to import.
        return torch.zeros(()).expand(shape)[part]


class Tally(Kernels):
    """Counts what a back end with this panel would allocate."""

    def __init__(self, dtype: torch.dtype, panel: int) -> None:
        super().__init__(torch.device("meta"), dtype)
        self.panel = panel
        self.total = self.in_experts = self.largest_piece = 0

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        tensor = super().empty(*shape, dtype=dtype)
        self.total += tensor.nbytes
        return tensor

    def pack_experts(
        self, held: range, width: int, inner: int, read: Callable[[int], list[Tensor]]
    ) -> Experts:
        """The last expert stands for them all."""
        before = self.total
        experts = super().pack_experts(held[-1:], width, inner, read)
        self.in_experts += self.total - before
        return experts

    def _lay_out(self, data: Tensor, *weights: list[Tensor]) -> None:
        self.largest_piece = max(self.largest_piece, data.numel())


def survey(
    folder: Path,
    config: Any,
    headers: Checkpoint | None,
    back_end: str,
    dtype: torch.dtype,
    speculative: str,
) -> Survey:
    """Without `headers` it trusts the index's names, and without those, the config."""
    if headers and config.quantization_config:
        refuse_quantised(folder)
    names = headers or read_index(folder)
    trusted = speculative == "mtp" or announces_mtp(config)
    outline = Outline(headers, names.__contains__ if names else lambda name: trusted)
    ops = Tally(dtype, native.PANEL if back_end == "native" else 1)
    family = FAMILIES[config.model_type]
    decoder = family.load(Loader(outline, config, ops, Group()), speculative in ("auto", "mtp"))
    if speculative == "mtp" and not decoder.drafter:
        raise ModelError("--speculative mtp needs an MTP head, and this checkpoint has none.")
    return Survey(
        footprint=decoder.footprint(),
        back_end=back_end,
        itemsize=dtype.itemsize,
        width=config.hidden_size,
        vocab_size=config.vocab_size,
        model_limit=config.max_position_embeddings,
        experts=getattr(config, family.experts_key),
        has_drafter=decoder.drafter is not None,
        weights_known=not config.quantization_config,
        replicated_bytes=ops.total - ops.in_experts - decoder.head.matrix.data.nbytes,
        expert_bytes=ops.in_experts,
        panel=ops.panel,
        largest_piece=ops.largest_piece,
    )


def refuse_quantised(folder: Path) -> None:
    raise ModelError(f"{folder / 'config.json'} has a quantization_config, which is not supported.")
