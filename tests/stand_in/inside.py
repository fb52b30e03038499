"""What a process on the stand-in needs: made-up verdicts, quick kernels, and the card's log."""

import copy
import ctypes
import os
from functools import cache

import torch
import triton
import triton.compiler

from lockstep.model.evidence.fields import TOKEN_FACTOR
from lockstep.ranks.crosscheck.exchange import CrossCheck

FIRST_TOKEN, TOKENS = 70, 20  # In the tests' tokenizers these are letters.

card = ctypes.CDLL("libcuda.so.1")
card.stand_in_log.restype = ctypes.c_char_p
card.stand_in_take_peak_bytes.restype = ctypes.c_size_t


def prepare():
    exchange = CrossCheck.exchange

    def with_made_up_verdicts(self, rows, layout, values, faults, sent_words):
        _make_up_verdicts(rows, layout, values)
        return exchange(self, rows, layout, values, {}, sent_words)

    CrossCheck.exchange = with_made_up_verdicts
    if not int(os.environ["STAND_IN_COMPILES"]):
        triton.compiler.compile = _instead_of_compiling


def _make_up_verdicts(rows, layout, values):
    """The card gives zeros. These verdicts reject every draft, and are the same on all ranks."""
    for index in range(rows.plan.num_entries):
        entry, (tokens, verdict) = rows.plan.entry(index), (values[p] for p in layout.slices(index))
        position = rows.start[index] + entry.num_tokens
        token = FIRST_TOKEN + position % TOKENS
        tokens[:] = token = token + (rows.tokens_of(index)[entry.num_tokens :][:1] == [token])
        verdict[:] = FIRST_TOKEN
        verdict[:3] = 0, token if entry.samples else entry.next_prompt_token, position
        layout.token_checks(values)[index] = verdict[1] * TOKEN_FACTOR


@triton.jit
def empty():
    pass


@cache
def _empty_kernel():
    return triton.compile(triton.compiler.ASTSource(empty, {}))


def _instead_of_compiling(source, **_):
    """Return an empty kernel that takes the same arguments."""
    kernel = copy.copy(_empty_kernel())
    kernel.src, kernel.name = source, source.name
    return kernel


def read_log():
    """Return what the card has been asked to do since the last call, as the words of each line."""
    return [line.split() for line in card.stand_in_log().decode().splitlines()]


def freed_pointers():
    """Return the addresses that graphs have used since the last call, but that are not held."""
    pointers = ctypes.POINTER(ctypes.c_uint64)()
    count = card.stand_in_replayed_pointers(ctypes.byref(pointers))
    free = [
        range(block["address"], block["address"] + block["size"])
        for segment in torch.cuda.memory_snapshot()
        if segment["segment_pool_id"] == (0, 0)
        for block in segment["blocks"]
        if block["state"] != "active_allocated"
    ]
    return [each for each in pointers[:count] if any(each in block for block in free)]
