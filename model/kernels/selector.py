"""Which back end a rank uses."""

import importlib.util
import os
from importlib.metadata import version

import structlog
import torch

from model.errors import ModelError
from model.kernels.cpu import ops as cpu_ops
from model.kernels.interface import Kernels
from model.kernels.reference.ops import TorchKernels

log = structlog.get_logger()

OLDEST_CARD = (8, 0)


def resolve_back_end(name: str, device: torch.device) -> tuple[str, str | None]:
    """What a value of --kernels comes to, and what keeps it from the tuned ones, if anything."""
    tuned = "triton" if device.type == "cuda" else "native"
    wanted = tuned if name == "auto" else name
    obstacle = _obstacle(wanted, device)
    if obstacle and name != "auto":
        raise ModelError(f"--kernels {name} is not available: {obstacle}.")
    return "torch" if obstacle else wanted, obstacle


def choose_kernels(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    wanted, obstacle = resolve_back_end(name, device)
    if wanted == "torch":
        log.warning(
            "on the slow path: plain torch kernels, whose bits can depend on the batch",
            reason=obstacle or "--kernels torch",
        )
        torch.set_num_threads(threads)
        return TorchKernels(device, dtype)

    torch.set_num_threads(1)  # Torch's own threads would spin on cores that others need.
    if wanted == "native":
        return cpu_ops.CpuKernels(dtype, cpu_ops.variants()[0], threads)
    if device.type == "cpu":
        log.warning("running Triton's interpreter, which is for checking kernels, not for speed")
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
    from model.kernels.gpu.ops import TritonKernels

    return TritonKernels(device, dtype)


def _obstacle(name: str, device: torch.device) -> str | None:
    if name == "native" and device.type != "cpu":
        return f"they run on the CPU, but the device is {device}"
    if name == "native" and not cpu_ops.variants():
        return "the C++ kernels were not built; install a C++17 compiler and reinstall Lockstep"
    if name == "triton" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if name == "triton" and device.type == "cpu" and version("triton").startswith("3.6."):
        return "on a CPU they need Triton 3.7 or later, whose interpreter runs on current NumPy"
    on_card = name == "triton" and device.type == "cuda"
    if on_card and torch.cuda.get_device_capability(device) < OLDEST_CARD:
        return "the Triton kernels need a card of compute capability 8.0 or later"
    return None
