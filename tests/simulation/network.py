"""FakeRanks as greenlets that meet in memory, in an order that one random generator decides."""

import greenlet
import torch

from lockstep.collectives.order import check_order
from lockstep.collectives.transports.base import HostTransport

MAX_ROUNDS = 50_000


class Hang(AssertionError):
    pass


class Network:
    def __init__(self, world_size, rng):
        self.world_size, self._rng = world_size, rng
        self._rounds = [0] * world_size  # That each rank has posted to.
        self._posts = {}
        self._main = greenlet.getcurrent()

    def run(self, programs):
        ranks = dict(enumerate(map(greenlet.greenlet, programs)))
        delays = dict.fromkeys(ranks, 0)
        while ranks:
            floor = min(self._rounds)
            runnable = [rank for rank in ranks if self._rounds[rank] == floor]
            if not runnable or floor > MAX_ROUNDS:
                raise Hang(f"ranks {list(ranks)} wait for ever, at collectives {self._rounds}")
            self._posts.pop(floor - 2, None)
            self._rng.shuffle(runnable)
            for rank in runnable:
                if delays[rank]:
                    delays[rank] -= 1
                    continue
                delays[rank] = self._rng.randrange(5) * (self._rng.random() < 0.02)
                ranks[rank].switch()
                if ranks[rank].dead:
                    del ranks[rank]

    def run_round(self, rank, tag, message):
        number = self._rounds[rank]
        posts = self._posts.setdefault(number, {})
        posts[rank] = tag, message
        self._rounds[rank] += 1
        if len(posts) == self.world_size:
            tags, posts["all"] = zip(*(posts[each] for each in range(self.world_size)), strict=True)
            check_order(list(tags))
        self._main.switch()
        return list(posts["all"])


class InMemory(HostTransport):
    name = "memory"

    def __init__(self, network, rank):
        self._network, self._rank = network, rank

    def all_gather_bytes(self, tag, message):
        return self._network.run_round(self._rank, tag, message)

    def all_reduce(self, tag, tensor):
        torch.sum(self.all_gather(tag, tensor), 0, out=tensor)
