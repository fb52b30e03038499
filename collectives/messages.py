"""Seals the plans and verdicts that ranks send each other, so that none acts on a damaged one."""

import time

from xxhash import xxh3_64_digest as digest

from lockstep.collectives.order import Disagreement, Tag

DIGEST_BYTES = 8
# What was damaged in sending reaches its sender too, whose report must be the first.
SENDERS_LEAD_SECONDS = 0.25


class DamagedMessage(Disagreement):
    """The ranks can no longer tell what the others will do, so no single request can fail."""

    def __init__(self, cause: str, faulty_rank: int, by_sender: bool) -> None:
        super().__init__(cause, faulty_rank)
        self.by_sender = by_sender


def seal(message: bytes) -> bytes:
    return digest(message) + message


def unseal(sealed: list[bytes], rank: int, tag: Tag) -> list[bytes]:
    """Return the messages that `rank` has gathered, its own among them."""
    messages = [each[DIGEST_BYTES:] for each in sealed]
    damaged = [n for n, each in enumerate(sealed) if not each.startswith(digest(messages[n]))]
    if rank in damaged:
        raise DamagedMessage(f"rank {rank} sent a damaged message in {tag}", rank, True)
    if damaged:
        time.sleep(SENDERS_LEAD_SECONDS)
        cause = f"rank {rank} received a damaged message from rank {damaged[0]} in {tag}"
        raise DamagedMessage(cause, rank, False)
    return messages
