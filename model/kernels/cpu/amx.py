"""Measures which integer products are faster on AMX than on vector instructions.

Their bits are the same either way, so each process may choose for itself. Products of bf16 differ
in their bits, so no clock may choose for those.
"""

import math
from functools import partial
from timeit import repeat

import torch

from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.kernels.types import Buffer
from lockstep.model.quantization.formats import INT4, INT8, HostWeight

TILE_ROWS = 16  # Mirrors AMX_ROWS in csrc/amx.h.
ROWS, OUTPUTS, INPUTS = 48, 512, 1024  # The rows fill the tiles of both kinds.
REPEATS = 10
# A typical format for each size of a group of inputs.
FORMATS = [INT4.with_group_size(16), INT4.with_group_size(32), INT8.with_group_size(64)]
ALWAYS, NEVER = 0, TILE_ROWS + 1


def tune_amx() -> dict[int, int]:
    """Set, and return by group size, the rows that a tile must hold to beat vector instructions.

    It holds for the whole process. Call it before making the back end, since it makes one too.
    """
    ops, extension = cpu_ops.CpuKernels(torch.bfloat16, "amx", 1), cpu_ops.load_extension("amx")
    ops.reserve({Buffer("linear", OUTPUTS, torch.float32): ROWS})
    x, least_rows = torch.ones(ROWS, INPUTS, dtype=torch.bfloat16), {}
    for fmt in FORMATS:
        values = torch.ones(OUTPUTS, fmt.value_bytes(INPUTS), dtype=torch.uint8)
        scales = torch.ones(OUTPUTS, fmt.num_groups(INPUTS))
        multiply = partial(ops.linear, x, ops.pack(HostWeight.quantized(values, scales, fmt)))
        seconds = {}
        for choice in (ALWAYS, NEVER):
            extension.set_amx_break_even(fmt.group_size, choice)
            seconds[choice] = min(repeat(multiply, number=1, repeat=REPEATS))
        least_rows[fmt.group_size] = math.ceil(TILE_ROWS * seconds[ALWAYS] / seconds[NEVER])
        extension.set_amx_break_even(fmt.group_size, least_rows[fmt.group_size])
    return least_rows
