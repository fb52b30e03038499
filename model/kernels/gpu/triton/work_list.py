"""Shares out attention's work, so that one long sequence does not hold up a step.

A unit is a row, or a tile of rows, and its keys are in segments. Each unit has a program. But one
that would take longer than all the work spread evenly is split: further programs, the workers, take
turns at its segments, and leave each one's result in a slot of `partials`.

Every program makes the list for itself, from the positions on the device. So it needs no launch of
its own, and a graph's launches do not depend on the sequences' lengths.
"""

import triton
import triton.language as tl

# Only so many units can be split. A step with more is a prefill, and takes long anyway.
LISTED_UNITS = tl.constexpr(512)


@triton.jit
def make_work_list(
    segments: tl.tensor,
    rows: tl.tensor,
    program: tl.tensor,
    num_units: tl.tensor,
    num_workers: tl.tensor,
    num_slots: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From each listed unit's segments and rows, return where its jobs and its slots end.

    A job is one segment of a split unit. Returns also the end of this program's work, which is
    `range(program, end, num_workers)`: first come the units, and then the jobs.
    """
    even_share = tl.maximum(tl.cdiv(tl.sum(segments, 0), num_workers), 1)
    slot_ends = tl.cumsum(tl.where(segments > even_share, segments * rows, 0), 0)
    jobs = tl.where((segments > even_share) & (slot_ends <= num_slots), segments, 0)
    is_split = tl.sum(tl.where(tl.arange(0, LISTED_UNITS) == program, jobs, 0), 0) > 0
    own_end = tl.where(is_split, program, program + 1)
    end = tl.where(program < num_units, own_end, num_units + tl.sum(jobs, 0))
    return tl.cumsum(jobs, 0), slot_ends, end


@triton.jit
def find_work(
    work: tl.tensor, job_ends: tl.tensor, slot_ends: tl.tensor, num_units: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the unit, and for a job which of its segments that is, and the unit's first slot."""
    job = work - num_units
    is_earlier = job_ends <= job
    unit = tl.where(job < 0, work, tl.sum(is_earlier.to(tl.int32), 0))
    nth_segment = tl.maximum(job - tl.max(tl.where(is_earlier, job_ends, 0), 0), 0)
    return unit, nth_segment, tl.max(tl.where(is_earlier, slot_ends, 0), 0)
