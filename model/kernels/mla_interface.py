"""The operations of DeepSeek's families. interface.py says what holds for all operations."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.kernels.mla_types import (
    ALL_ENTRIES,
    Compressor,
    HyperConnection,
    PagedEntries,
    RoPE,
    Window,
)
from lockstep.model.kernels.types import Alarm, Norm


class MLAKernels(ABC):
    """The operations of DeepSeek's families.

    Their attention is latent: all heads share each cached entry, as both key and value. Results
    go to `out`, and a tensor's rows may be slices of wider ones.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @abstractmethod
    def norm_and_rope(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        sign: int = 1,
    ) -> None:
        """Normalise `x`, apply RoPE, and write the result to `out`.

        Both are [rows, heads, head_dim], and may be the same tensor. `out` is float32 only if `x`
        is, or else has the model's dtype. A `sign` of -1 undoes RoPE.
        """

    @abstractmethod
    def update_ring(
        self,
        rings: Tensor,
        x: Tensor,
        metadata: RecurrentMetadata,
        sums: Tensor | None = None,
        alarm: Alarm | None = None,
    ) -> None:
        """Store a ring buffer of each sequence's last rows, at each of its state writes.

        `sums` is [states, ring size] of int32. This checks the rings that it starts from, so call
        it after whatever reads them. A sum is odd, and a check that finds a 0 records its own.
        """

    @abstractmethod
    def store_entries(
        self, pages: PagedEntries, entries: Tensor, metadata: AttentionMetadata
    ) -> None:
        """Write each row's entry to a cache that has one for each token."""

    @abstractmethod
    def compress(
        self,
        x: Tensor,
        rings: Tensor,
        compressor: Compressor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
    ) -> None:
        """Cache one entry for each group of tokens that ends in this step.

        The entry is the mean of the group's values, weighted by the softmax of their scores.
        """

    @abstractmethod
    def select_entries(
        self,
        out: Tensor,
        q: Tensor,
        weights: Tensor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
        alarm: Alarm | None = None,
    ) -> None:
        """Run the indexer: list each row's top-k cached entries, in ascending position.

        An entry's score is the sum over the heads of `weights` times the ReLU of query · entry.
        """

    @abstractmethod
    def attend(
        self,
        out: Tensor,
        q: Tensor,
        scale: float,
        metadata: AttentionMetadata,
        pages: PagedEntries | None,
        max_recent_entries: int = ALL_ENTRIES,
        selected: Tensor | None = None,
        window: Window | None = None,
        sinks: Tensor | None = None,
        alarm: Alarm | None = None,
        pool_size: int = 1,
    ) -> None:
        """Attend over the sliding window, and over some of the cached entries.

        Those are the entries that `selected` lists if it is given, and otherwise the last
        `max_recent_entries`. An entry's value is its first `out.shape[2]` numbers. Its key is the
        whole entry, or else exactly the part after the value. A sink is one more score in the
        softmax, with no value.

        `selected` lists pools of `pool_size` consecutive entries. A row also sees those entries
        that do not fill a pool yet.
        """

    @abstractmethod
    def hyper_connect(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        mix: Tensor,
        connection: HyperConnection,
        norm: Norm,
    ) -> None:
        """Do for several residual streams what `Kernels.add_norm` does for one.

        It mixes the last layer's output `delta` into the streams as `mix` says, writes the next
        layer's normalised input to `out`, and then sets `mix` for that layer's output.
        """

    # The operations below are made of those above. A back end may fuse each into one.

    def cache_latents(
        self,
        pages: PagedEntries,
        entries: Tensor,
        x: Tensor,
        norm: Norm,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        query: tuple[Tensor, Norm] | None,
    ) -> None:
        """Cache the end of each row of `x`: the KV latent, normalised, and the key's part, rotated.

        With `query`, normalise the start of each row into that tensor. `entries` is scratch space.
        All are [rows, 1, values].
        """
        rank, dim = len(norm.weight), entries.shape[2]
        latent, key = x[..., -dim:].tensor_split([rank], 2)
        self.norm_and_rope(entries[..., :rank], latent, norm, None, metadata)
        if rope:
            self.norm_and_rope(entries[..., rank:], key, None, rope, metadata)
        self.store_entries(pages, entries[:, 0], metadata)
        if query:
            self.norm_and_rope(query[0], x[..., :-dim], query[1], None, metadata)

    def split_queries(
        self,
        plain: Tensor,
        rotated: Tensor,
        q: Tensor,
        rope: RoPE | None,
        metadata: AttentionMetadata,
    ) -> None:
        """Write the two parts of queries as [rows, heads, values], and apply RoPE to the second.

        A row of `q` has every head's first part, and then every head's second.
        """
        heads, dim = plain.shape[1:]
        first, second = q.tensor_split([heads * dim], 1)
        self.norm_and_rope(plain, first.unflatten(1, (heads, -1)), None, None, metadata)
        if rope:
            self.norm_and_rope(rotated, second.unflatten(1, (heads, -1)), None, rope, metadata)
