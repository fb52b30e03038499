"""Which of the hosts' devices have a rank."""

import os

import msgspec

from lockstep.ranks.options import Options

Device = tuple[int, int]  # Its host, and its place among that host's first ranks.


class Layout(msgspec.Struct, frozen=True):
    """Where the ranks run. Host 0 tells the others at each start."""

    devices: tuple[Device, ...]  # By rank.
    num_groups: int
    max_seq_len: int | None = None  # Set once a device has been left out, so that it is kept.

    @classmethod
    def whole(cls, hosts: int, ranks: int, num_groups: int) -> "Layout":
        return cls(tuple(divmod(rank, ranks // hosts) for rank in range(ranks)), num_groups)

    def ranks_on(self, host: int) -> list[int]:
        return [rank for rank, (on, _) in enumerate(self.devices) if on == host]

    def applied_to(self, options: Options) -> Options:
        context = self.max_seq_len or options.max_seq_len
        return msgspec.structs.replace(
            options, data_parallel_size=self.num_groups, max_seq_len=context
        )

    def hide_unused_gpus(self, host: int) -> None:
        """Call this once in a rank's process, before it uses CUDA."""
        if self.max_seq_len is None:
            return
        places = [place for on, place in self.devices if on == host]
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = list(map(str, range(places[-1] + 1))) if given is None else given.split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(n for i, n in enumerate(names) if i in places)
