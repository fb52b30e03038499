"""A loaded model, as the step sees it: the same for every family."""

from dataclasses import dataclass

from torch import Tensor

from model.batch import Rows
from model.drafters.mtp import MTP
from model.layers import Attention, Embedding, Head, Stack


@dataclass
class Decoder:
    embedding: Embedding
    stack: Stack
    head: Head
    drafter: MTP | None = None

    def __call__(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The final residual stream, and the hidden rows that are its norm."""
        stream = self.embedding(rows.tokens)
        return stream, self.stack(stream, rows)

    @property
    def stateful(self) -> list[Attention]:
        """The layers that keep something for each sequence, the drafter's included."""
        layers = self.stack.layers + (self.drafter.stack.layers if self.drafter else [])
        return [layer.mixer for layer in layers]
