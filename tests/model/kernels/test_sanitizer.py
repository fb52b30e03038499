"""The sanitiser that the interpreter's tests run under finds each kind of fault."""

import pytest
import torch
import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.arrivals import arrives_last
from tests.support.sanitizer import sanitized
from tests.support.selection import needs

pytestmark = needs("a machine without a GPU", not torch.cuda.is_available())


@triton.jit
def sum_of_parts(out, parts, counter, FAULT: tl.constexpr):
    """Each of two programs fills four of `parts`, and the last adds up all."""
    own, every = 4 * tl.program_id(0) + tl.arange(0, 4), tl.arange(0, 16)
    tl.store(
        parts + own + (FAULT == "bounds"), own + 1.0, own > 0 if FAULT == "unwritten" else None
    )
    if FAULT == "no arrival":
        tl.debug_barrier()
        is_last = tl.program_id(0) == 1
    elif FAULT == "no barrier":
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") == 1
    else:
        is_last = arrives_last(counter, 2)
    if is_last:
        values = tl.load(parts + every, every < 8, None if FAULT == "no default" else 0.0)
        tl.store(out, tl.sum(values, 0))


def run(fault):
    with sanitized():
        out, counter = torch.empty(1), torch.zeros(1, dtype=torch.int32)
        sum_of_parts[2,](out, torch.empty(8), counter, fault)
    return out


def test_a_sound_kernel_passes_and_what_is_undefined_is_nan():
    assert run("none") == 36 and run("unwritten").isnan() and run("no default").isnan()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("bounds", "a store out of bounds"),
        ("no arrival", "a store and a load by two programs"),
        (
            "no barrier",
            "a load by other lanes, with no barrier between, and a store and a load by two",
        ),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(Exception, match=message):
        run(fault)
