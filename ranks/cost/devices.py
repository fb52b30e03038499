"""What a rank's device can do, and the GPUs that `lockstep plan --card` knows by name."""

from typing import NamedTuple

# docs/scale.md gives the grounds for these shares of a card's published peaks, and for the times.
MEMORY_SHARE, TENSOR_CORE_SHARE, LINK_SHARE = 0.75, 0.45, 0.7
LAUNCH_SECONDS = 2.5e-6
# NCCL's own tuner reckons with these for a ring: once, for each step, and for each between hosts.
NCCL_SECONDS, STEP_SECONDS, NETWORK_SECONDS = 6.6e-6, 0.6e-6, 2.7e-6
ADAPTER_BYTES = 40e9  # One of 400 Gb/s for each GPU.
GPUS_PER_HOST = 8
# What a kernel and a collective take on a CPU beyond their work, with the caches cold.
CPU_KERNEL_SECONDS, SHARED_MEMORY_SECONDS = 10e-6, 30e-6


class Device(NamedTuple):
    """Rates are for one rank and one second, and times in seconds."""

    memory_bytes: float
    flops: float
    attention_flops: float
    overlaps: bool  # Whether a kernel reads while it computes.
    launch: float  # What a kernel takes beyond its reads and its arithmetic.
    bus_bytes: float  # What it sends in a ring within its host.
    latency: float  # Of a collective, apart from its steps.
    ranks_per_host: int = GPUS_PER_HOST

    def seconds(self, bytes_read: float, flops: float, in_attention: bool = False) -> float:
        reading = bytes_read / self.memory_bytes
        computing = flops / (self.attention_flops if in_attention else self.flops)
        return max(reading, computing) if self.overlaps else reading + computing

    def ring_seconds(self, size: float, ranks: int, rounds: int) -> float:
        """Return the time to take a buffer round a ring. Between hosts, each adapter has a ring."""
        hosts, rate = -(-ranks // self.ranks_per_host), self.bus_bytes
        if hosts > 1:
            rate = min(rate, self.ranks_per_host * ADAPTER_BYTES)
        steps = (ranks - 1) * STEP_SECONDS + (hosts - 1) * NETWORK_SECONDS
        return self.latency + rounds * (steps + size * (ranks - 1) / ranks / rate)

    def all_to_all_seconds(self, size: float, ranks: int) -> float:
        """What a rank sends to other hosts all goes through its own adapter."""
        near = min(ranks, self.ranks_per_host)
        moving = max((near - 1) / self.bus_bytes, (ranks - near) / ADAPTER_BYTES) * size / ranks
        return self.latency + (ranks - 1) * STEP_SECONDS + moving


class Card(NamedTuple):
    """A GPU as its maker describes it."""

    mib: int  # As nvidia-smi shows it.
    memory_bytes: float
    flops: float  # Dense, in bf16.
    link_bytes: float  # Each way, over NVLink or else PCIe.

    def device(self, ranks_per_host: int) -> Device:
        flops = TENSOR_CORE_SHARE * self.flops
        return Device(
            MEMORY_SHARE * self.memory_bytes, flops, flops, True, LAUNCH_SECONDS,
            LINK_SHARE * self.link_bytes, NCCL_SECONDS, min(ranks_per_host, GPUS_PER_HOST),
        )  # fmt: skip


CARDS = {
    "A10": Card(23028, 0.6e12, 125e12, 32e9),
    "L4": Card(23034, 0.3e12, 121e12, 32e9),
    "L40S": Card(46068, 0.864e12, 362e12, 32e9),
    "A100-40GB": Card(40960, 1.555e12, 312e12, 300e9),
    "A100": Card(81920, 2.039e12, 312e12, 300e9),
    "H20": Card(97871, 4.0e12, 148e12, 450e9),
    "H100": Card(81559, 3.35e12, 989e12, 450e9),
    "H200": Card(143771, 4.8e12, 989e12, 450e9),
    "B200": Card(183359, 7.7e12, 2250e12, 900e9),
    "RTX-PRO-6000": Card(97887, 1.597e12, 480e12, 64e9),
}
# A server does not know its links, so it makes its choices for these.
USUAL_GPU = CARDS["H100"].device(GPUS_PER_HOST)
USUAL_CPU = Device(15e9, 100e9, 30e9, False, CPU_KERNEL_SECONDS, 15e9, SHARED_MEMORY_SECONDS)
