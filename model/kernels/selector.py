"""Selects the back end that a rank uses."""

import importlib.util
import os
from importlib.metadata import version

import structlog
import torch

from lockstep.model.errors import ModelError
from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.kernels.cpu.amx import tune_amx
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.reference.ops import TorchKernels

log = structlog.get_logger()

MIN_COMPUTE_CAPABILITY = (8, 0)
MAX_ISA_VARIABLE = "LOCKSTEP_MAX_CPU_ISA"


def resolve_back_end(name: str, device: torch.device) -> tuple[str, str | None]:
    """Return the back end that a value of --kernels selects, and the reason for any fallback.

    Only `auto` falls back to plain torch. A back end that is named but unavailable is an error.
    """
    tuned = "triton" if device.type == "cuda" else "native"
    wanted = tuned if name == "auto" else name
    reason = _why_unavailable(wanted, device)
    if reason and name != "auto":
        raise ModelError(f"--kernels {name} is not available: {reason}.")
    return "torch" if reason else wanted, reason


def choose_kernels(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    """Create the back end that a value of --kernels selects, and set torch's thread count."""
    wanted, reason = resolve_back_end(name, device)
    if wanted == "torch":
        log.warning(
            "on the slow path: plain torch kernels, whose bits can depend on the batch",
            reason=reason or "--kernels torch",
        )
        torch.set_num_threads(threads)
        return TorchKernels(device, dtype)

    torch.set_num_threads(1)  # Torch's own threads would spin on cores that others need.
    if wanted == "native":
        if (variant := _native_variant()) == "amx":
            log.info("AMX timed", least_rows_by_group_size=tune_amx())
        return cpu_ops.CpuKernels(dtype, variant, threads)
    if device.type == "cpu":
        log.warning("running Triton's interpreter, which is for checking kernels, not for speed")
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
    from lockstep.model.kernels.gpu.ops import TritonKernels

    return TritonKernels(device, dtype)


def _native_variant() -> str:
    """Return the fastest instruction set that the processor has and the environment allows."""
    names = cpu_ops.INSTRUCTION_SETS
    limit = os.environ.get(MAX_ISA_VARIABLE, "").lower() or names[0]
    if limit not in names:
        raise ModelError(f"{MAX_ISA_VARIABLE} is {limit!r}, but must be one of {', '.join(names)}.")
    return next(name for name in cpu_ops.variants() if name in names[names.index(limit) :])


def _why_unavailable(name: str, device: torch.device) -> str | None:
    if name == "native" and device.type != "cpu":
        return f"they run on the CPU, but the device is {device}"
    if name == "native" and not cpu_ops.variants():
        return "the C++ kernels were not built; install a C++17 compiler and reinstall Lockstep"
    if name == "triton" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if name == "triton" and device.type == "cpu" and version("triton").startswith("3.6."):
        return "on a CPU they need Triton 3.7 or later, whose interpreter runs on current NumPy"
    on_gpu = name == "triton" and device.type == "cuda"
    if on_gpu and torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        return "the Triton kernels need a GPU of compute capability 8.0 or later"
    return None
