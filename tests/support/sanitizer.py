"""Makes Triton's interpreter refuse what would go wrong on a GPU, where it would itself succeed.

The interpreter runs one program at a time, with all its lanes together, and reads zeros where a GPU
reads anything. So this checks each access against the launch's tensors, looks for accesses that
nothing orders, and puts NaN into memory that is undefined.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from triton._C.libtriton import ir
from triton.runtime import interpreter


class SanitizerError(AssertionError):
    pass


class Access(NamedTuple):
    kind: str  # load, store or atomic
    program: tuple
    barriers: int  # How many came before it in the launch.
    addresses: np.ndarray
    by_lane: np.ndarray  # The addresses of all lanes, masked or not.
    scalar: bytes | None  # What was stored, if it is a single value.


class Launch:
    def __init__(self, name, arguments):
        tensors = [each for each in arguments if torch.is_tensor(each) and each.numel()]
        self.name, self.barriers, self.accesses, self.errors = name, 0, [], set()
        self._starts = np.array([each.data_ptr() for each in tensors])
        self._ends = self._starts + [_extent(each) for each in tensors]
        self._arrivals = defaultdict(list)  # By program: the atomics that acquire and release.

    def add(self, kind, program, pointers, mask, value=None, synchronizes=False):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if not self._is_inside(addresses, size):
            raise SanitizerError(f"{self.name} has a {kind} out of bounds")
        if (addresses % size).any():
            self.errors.add(f"a misaligned {kind}")
        if synchronizes:
            self._arrivals[program].append(len(self.accesses))
        scalar = value.data.tobytes() if value is not None and value.data.size == 1 else None
        self.accesses.append(Access(kind, program, self.barriers, addresses, pointers.data, scalar))

    def _is_inside(self, addresses, size):
        if ((self._starts <= addresses.min()) & (addresses.max() + size <= self._ends)).any():
            return True
        each = addresses[:, None]
        return ((self._starts <= each) & (each + size <= self._ends)).any(1).all()

    def check_races(self):
        """Compare each access with the first store to each of its addresses."""
        stores = [
            (n, each.addresses) for n, each in enumerate(self.accesses) if each.kind == "store"
        ]
        if not stores:
            return
        written, firsts = np.unique(np.concatenate([at for _, at in stores]), return_index=True)
        writers = np.concatenate([np.full(len(at), n) for n, at in stores])[firsts]
        for number, access in enumerate(self.accesses):
            places = written.searchsorted(access.addresses).clip(max=len(written) - 1)
            for writer in np.unique(writers[places[written[places] == access.addresses]]):
                if writer != number:
                    self._check_pair(*sorted((writer, number)))

    def _check_pair(self, first, second):
        a, b = self.accesses[first], self.accesses[second]
        if a.program == b.program:
            by_the_same_lanes = np.array_equal(a.by_lane, b.by_lane)
            if a.barriers == b.barriers and {a.kind, b.kind} != {"store"} and not by_the_same_lanes:
                self.errors.add(
                    f"a {a.kind} and a {b.kind} by other lanes, with no barrier between"
                )
        elif (a.scalar is None or a.scalar != b.scalar) and not self._is_ordered(first, second):
            self.errors.add(f"a {a.kind} and a {b.kind} by two programs")

    def _is_ordered(self, first, second):
        """Whether one program counted itself in after `first`, and the other before `second`."""
        a, b = self.accesses[first], self.accesses[second]
        released = {
            self.accesses[n].addresses[0]
            for n in self._arrivals[a.program]
            if n == first or (n > first and self.accesses[n].barriers > a.barriers)
        }
        acquired = {self.accesses[n].addresses[0] for n in self._arrivals[b.program] if n < second}
        return bool(released & acquired)


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _all_ones(pointers):
    """These bits are NaN in every float type, and -1 as an integer."""
    element = pointers.get_element_ty()
    dtype = np.dtype(interpreter._get_np_dtype(element))
    ones = np.full((*pointers.data.shape, dtype.itemsize), 255, np.uint8)
    return interpreter.TensorHandle(ones.view(dtype)[..., 0].copy(), element)


@contextmanager
def sanitized():
    """Inside this, a launch that does anything wrong raises SanitizerError."""
    launch = None

    def run(real, self, *arguments, **options):
        nonlocal launch
        launch = Launch(self.fn.__name__, arguments)
        real(self, *arguments, **options)
        launch.check_races()
        if launch.errors:
            raise SanitizerError(f"{launch.name} has {', and '.join(sorted(launch.errors))}")

    def load(real, self, pointers, mask, other, *more):
        launch.add("load", self.grid_idx, pointers, mask)
        return real(self, pointers, mask, _all_ones(pointers) if other is None else other, *more)

    def store(real, self, pointers, value, mask, *more):
        launch.add("store", self.grid_idx, pointers, mask, value)
        return real(self, pointers, value, mask, *more)

    def atomic(real, self, operation, pointers, value, mask, semantics, *more):
        synchronizes = semantics == ir.MEM_SEMANTIC.ACQUIRE_RELEASE
        launch.add("atomic", self.grid_idx, pointers, mask, synchronizes=synchronizes)
        return real(self, operation, pointers, value, mask, semantics, *more)

    def barrier(real, self):
        launch.barriers += 1

    def wrap(owner, name, wrapper):
        real = getattr(owner, name)
        stack.enter_context(patch.object(owner, name, lambda *a, **k: wrapper(real, *a, **k)))

    with ExitStack() as stack:
        wrap(interpreter.GridExecutor, "__call__", run)
        wrap(interpreter.InterpreterBuilder, "create_masked_load", load)
        wrap(interpreter.InterpreterBuilder, "create_masked_store", store)
        wrap(interpreter.InterpreterBuilder, "create_atomic_rmw", atomic)
        wrap(interpreter.InterpreterBuilder, "create_barrier", barrier)
        # This makes `torch.empty` give NaN, or the largest integer.
        torch.use_deterministic_algorithms(True, warn_only=True)
        stack.callback(torch.use_deterministic_algorithms, False)
        yield
