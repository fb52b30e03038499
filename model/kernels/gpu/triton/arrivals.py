"""Lets the last of several programs finish their common work, which saves a launch.

No program waits for another, so this cannot hang, and the order of arrival changes no bit.
"""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program in. The last one sees what all have stored, and resets the counter."""
    tl.debug_barrier()  # One thread counts for the program, so all must have stored.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last
