"""Which back end a rank uses."""

import structlog
import torch

from model.errors import ModelError
from model.kernels import native
from model.kernels.reference import Kernels

log = structlog.get_logger()

NOT_BUILT = "the C++ kernels were not built; install a C++17 compiler and reinstall Lockstep"


def choose_kernels(
    name: str, device: torch.device, dtype: torch.dtype, threads: int, max_rows: int
) -> Kernels:
    """`name` is a value of --kernels."""
    reason = "--kernels torch"
    if name == "native" and device.type != "cpu":
        raise ModelError(f"--kernels native runs on the CPU, but the device is {device}.")
    if name != "torch" and device.type == "cpu":
        if variants := native.variants():
            # Torch's own threads would spin on the cores that the kernels' threads need.
            torch.set_num_threads(1)
            return native.NativeKernels(dtype, variants[0], threads, max_rows)
        if name == "native":
            raise ModelError(f"--kernels native is not available: {NOT_BUILT}.")
        reason = NOT_BUILT
    elif name != "torch":
        reason = f"there are no tuned kernels for {device.type}"
    log.warning(
        "on the slow path: plain torch kernels, whose bits can depend on the batch", reason=reason
    )
    torch.set_num_threads(threads)
    return Kernels(device, dtype)
