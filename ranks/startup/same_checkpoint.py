"""Checks that the ranks have the same checkpoint, though their hosts hold different shards of it.

Each rank then learns the headers of the shards that only other hosts hold. All ranks therefore
check the same tensors, and make the same memory plan.
"""

import msgspec

from lockstep.collectives.group import Group
from lockstep.model.errors import ModelError
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.shard_file import ShardHeader
from lockstep.ranks.startup.consensus import Consensus


class Holding(msgspec.Struct):
    """What one rank has of a checkpoint."""

    digests: dict[str, str]  # By shard.
    commit: str | None  # None if the checkpoint was given as a folder.


def require_same_checkpoint(
    what: str, checkpoint: Checkpoint, commit: str | None, group: Group, consensus: Consensus
) -> None:
    """Fail if the ranks differ in the checkpoint, which a message calls `what`. Pool its headers.

    All ranks call this together.
    """
    consensus.require_equal({what: consensus.run(checkpoint.identity)})
    mine = Holding(consensus.run(checkpoint.shard_digests), commit)
    messages = group.all_gather_bytes(msgspec.msgpack.encode(mine))
    holdings = [msgspec.msgpack.decode(message, type=Holding) for message in messages]
    senders = consensus.run(lambda: compare_holdings(what, holdings))
    if senders:
        sent = {shard: checkpoint.headers[shard] for shard in senders.get(group.rank, ())}
        headers: dict[str, ShardHeader] = {}
        for message in group.all_gather_bytes(msgspec.msgpack.encode(sent)):
            headers |= msgspec.msgpack.decode(message, type=dict[str, ShardHeader])
        checkpoint.add_headers(headers)


def compare_holdings(what: str, holdings: list[Holding]) -> dict[int, list[str]]:
    """Refuse holdings of different checkpoints. Return, by rank, the headers that it must send.

    The header of a shard that any rank lacks is sent by the first rank that has it.
    """
    first_holder: dict[str, int] = {}
    for rank, holding in enumerate(holdings):
        for shard, digest in holding.digests.items():
            first = first_holder.setdefault(shard, rank)
            if digest != holdings[first].digests[shard]:
                raise ModelError(
                    f"The ranks differ in {what}: rank {first} and rank {rank} have different "
                    f"contents in {shard}. Start all ranks alike."
                )
    senders: dict[int, list[str]] = {}
    for shard, rank in first_holder.items():
        if any(shard not in holding.digests for holding in holdings):
            senders.setdefault(rank, []).append(shard)
    # Shards that no two hosts share cannot be compared, so only their commit vouches for them.
    commits = sorted({holding.commit for holding in holdings if holding.commit})
    if senders and len(commits) > 1:
        raise ModelError(
            f"The ranks differ in {what}: they have commits {' and '.join(commits)} of it. Give "
            "all hosts the same commit as --revision."
        )
    return senders
