"""A sequence's block table, and where in its blocks the keys and values of new tokens go."""

from dataclasses import dataclass, field

from lockstep.scheduler.step_plan import BlockWrite


class InvalidWrite(ValueError):
    pass


@dataclass(slots=True)
class BlockTable:
    block_size: int
    blocks: list[int] = field(default_factory=list)
    length: int = 0  # How many tokens it holds.

    @property
    def capacity(self) -> int:
        return len(self.blocks) * self.block_size


def chunk_length(remaining: int, capacity: int) -> int:
    """Return a full chunk if that much remains, or else a power of two, to keep the shapes few."""
    return capacity if remaining >= capacity else 1 << (remaining.bit_length() - 1)


def write_plan(
    table: BlockTable, offset: int, tokens: list[int], vocab_size: int, chunk_capacity: int
) -> list[BlockWrite]:
    """Check a chunk that follows `offset` cached tokens, and return a write for each block."""
    end = offset + len(tokens)
    if not tokens:
        raise InvalidWrite("a chunk needs at least one token")
    if len(tokens) > chunk_capacity:
        raise InvalidWrite(f"{len(tokens)} tokens exceed the chunk capacity of {chunk_capacity}")
    if min(tokens) < 0 or max(tokens) >= vocab_size:
        raise InvalidWrite(f"a token is outside the vocabulary of {vocab_size}")
    if end != table.length:
        raise InvalidWrite(f"the chunk ends at {end}, but the table's length is {table.length}")
    if end > table.capacity:
        raise InvalidWrite(f"the chunk ends at {end}, past the table's capacity {table.capacity}")
    writes = []
    while offset < end:
        index, within = divmod(offset, table.block_size)
        count = min(table.block_size - within, end - offset)
        writes.append(BlockWrite(table.blocks[index], within, count))
        offset += count
    return writes


def extend(
    table: BlockTable, tokens: list[int], vocab_size: int, chunk_capacity: int
) -> list[BlockWrite]:
    """Append `tokens` to the table chunk by chunk, and return all the chunks' writes."""
    writes = []
    done = 0
    while done < len(tokens):
        chunk = tokens[done : done + chunk_length(len(tokens) - done, chunk_capacity)]
        offset = table.length
        table.length += len(chunk)
        writes += write_plan(table, offset, chunk, vocab_size, chunk_capacity)
        done += len(chunk)
    return writes
