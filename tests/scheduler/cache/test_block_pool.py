from lockstep.scheduler.cache.block_pool import BlockPool


def cached_and_freed(pool, names):
    """Cache one sequence's blocks under these names, and let the sequence end."""
    blocks = pool.allocate(len(names))
    for block, name in zip(blocks, names, strict=True):
        pool.cache(block, name)
    pool.free(blocks)


def evictions(pool, names):
    """Allocate blocks one at a time, and list the names in the order that they leave the cache."""
    order = []
    while pool.allocate(1):
        order += [name for name in names if pool.find(name) is None and name not in order]
    return order


def test_the_least_recently_used_block_is_evicted_first():
    pool, names = BlockPool(3), [b"a", b"b", b"c"]
    for name in names:
        cached_and_freed(pool, [name])
    pool.free(pool.allocate(0, shared=[pool.find(b"a")]))
    assert evictions(pool, names) == [b"b", b"c", b"a"]


def test_a_sequence_is_evicted_from_its_end():
    pool, names = BlockPool(3), [b"first", b"second", b"third"]
    cached_and_freed(pool, names)
    assert evictions(pool, names) == names[::-1]
