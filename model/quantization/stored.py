"""The tensors in which a checkpoint holds one weight."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.finite import scale_fault
from lockstep.model.quantization.schemes import ALL, PER_CHANNEL, PER_TENSOR, Scheme, Shape

Dims = tuple[int, ...]


@dataclass(frozen=True)
class StoredWeight:
    """Some rows of a weight in a checkpoint.

    A `key`, such as "weight_scale", is what follows the module's name in a tensor's. Shapes leave
    out the first dimension of a tensor that holds all of a layer's experts.
    """

    checkpoint: Checkpoint
    prefix: str
    shape: Shape  # Of the whole weight.
    rows: range
    expert: tuple[int, int] | None = None  # Its index, and the number that are stacked.

    def name(self, key: str) -> str:
        if self.expert and key.startswith("weight"):
            return self.prefix + key.removeprefix("weight")  # Such as "gate_up_proj_scales".
        return f"{self.prefix}.{key}"

    def __contains__(self, key: str) -> bool:
        return self.dtype_of(key) is not None

    def dtype_of(self, key: str) -> str | None:
        return self.checkpoint.dtype_of(self.name(key))

    def has_shape(self, key: str, shape: Dims) -> bool:
        try:
            self.checkpoint.check(self.name(key), self._stacked(shape), (self.dtype_of(key) or "",))
        except ModelError:
            return False
        return True

    def read(self, key: str, shape: Dims, dtypes: tuple[str, ...]) -> Tensor:
        """Read all of a tensor, or of this expert's part of it."""
        part = self.expert[0] if self.expert else slice(None)
        return self.checkpoint.read(self.name(key), self._stacked(shape), part, dtypes)

    def read_rows(self, key: str, row_shape: Dims, dtypes: tuple[str, ...]) -> Tensor:
        """Read the wanted rows of a tensor that has one for each output feature."""
        shape, rows = (self.shape[0], *row_shape), slice(self.rows.start, self.rows.stop)
        if self.expert:
            return self.read(key, shape, dtypes)[rows]
        return self.checkpoint.read(self.name(key), shape, rows, dtypes)

    def grid(self, block: Shape) -> Shape:
        """Return the number of blocks down the weight and across it."""
        down, across = (
            1 if side == ALL else -(-size // side)
            for size, side in zip(self.shape, block, strict=True)
        )
        return down, across

    def find_block(self, key: str, declared: list[Shape]) -> Shape:
        """Return the block that each of a tensor's scales is for.

        It is one that the config declares, or else a channel or the tensor. If none fits, the
        first is returned, so that reading the tensor reports its shape.
        """
        blocks = [*declared, PER_CHANNEL, PER_TENSOR]
        fitting = (b for b in blocks if any(self.has_shape(key, s) for s in self._spellings(b)))
        return next(fitting, blocks[0])

    def read_blocks(self, key: str, block: Shape, dtypes: tuple[str, ...]) -> Tensor:
        """Read a tensor with one number for each block. Return a row of them for each row."""
        down, across = self.grid(block)
        shape = next((s for s in self._spellings(block) if self.has_shape(key, s)), (down, across))
        if block[0] == 1 and shape == (down, across):
            return self.read_rows(key, (across,), dtypes)
        numbers = self.read(key, shape, dtypes)
        if not self.checkpoint.has_values:
            return numbers
        height = block[0] or self.shape[0]
        first, skipped = divmod(self.rows.start, height)
        wanted = numbers.reshape(down, across)[first : -(-self.rows.stop // height)]
        return wanted.repeat_interleave(height, 0)[skipped : skipped + len(self.rows)]

    def by_group(self, by_block: Tensor, scheme: Scheme) -> Tensor:
        """Repeat the columns of blocks that are wider than the format's groups."""
        width, fmt = scheme.block[1], scheme.format
        if width == fmt.group_size:
            return by_block
        repeated = by_block.repeat_interleave(width // fmt.group_size, 1)
        return repeated[:, : fmt.num_groups(self.shape[1])]

    def check_scales(self, key: str, scales: Tensor, max_value: float) -> None:
        """Refuse scales by which a value up to `max_value` would not give a finite weight."""
        if fault := scale_fault(scales, max_value):
            raise self.checkpoint.damaged(self.name(key), fault)

    def check_inputs_divide(self, multiple: int, format_name: str) -> None:
        if self.shape[1] % multiple:
            raise ModelError(
                f"{self.prefix} is in {format_name}, which needs a multiple of {multiple} input "
                f"features, but it has {self.shape[1]}."
            )

    def _stacked(self, shape: Dims) -> Dims:
        return (self.expert[1], *shape) if self.expert else shape

    def _spellings(self, block: Shape) -> Iterable[Dims]:
        """Yield the shapes that containers give a tensor with one number for each block."""
        down, across = self.grid(block)
        yield down, across
        yield down, 1, across, 1
        if block[1] == ALL:
            yield (down,)
        if block == PER_TENSOR:
            yield ()
