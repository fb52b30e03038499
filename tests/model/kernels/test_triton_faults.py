"""Makes Triton's interpreter miscalculate once, at each line of each kernel of a real step."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.scheduler.request import Request
from tests.support.rig import Rig, prompt
from tests.support.selection import needs

pytestmark = [
    pytest.mark.slow,
    needs("a machine without a GPU", not torch.cuda.is_available()),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
ARITHMETIC = ("binary_op", "unary_op", "create_dot", "create_fma", "create_rsqrt")
INDEX_TOP_K = 12  # Of the tiny models.
# These add a bias, weigh an indexer's heads, and scale and merge attention's segments.
UNCHECKED = {
    "_finish_tile", "score_entries", "attend", "start_softmax", "merge_segment", "normalize_output",
}  # fmt: skip


def caller():
    """Name the kernel's function and line that the interpreter is at, or that called `dot`."""
    frame = sys._getframe()
    while "/gpu/triton/" not in (code := frame.f_code).co_filename or code.co_name == "dot":
        frame = frame.f_back
    return code.co_name, frame.f_lineno


@contextmanager
def miscalculating(wrong_place):
    """Raise one result there by half, once. Yields all the places that compute floats."""
    places = {}

    def compute(real, *arguments):
        result = real(*arguments)
        values = result.data
        if values.dtype.kind == "f" and (sizes := np.nan_to_num(abs(values), posinf=0)).any():
            if (place := caller()) == wrong_place and place not in places:
                result.data = np.array(values)
                result.data.flat[sizes.argmax()] *= 1.5
            places[place] = None
        return result

    with ExitStack() as stack:
        for name in ARITHMETIC:
            real = getattr(interpreter.InterpreterBuilder, name)
            wrapper = lambda *arguments, real=real: compute(real, *arguments)  # noqa: E731
            stack.enter_context(patch.object(interpreter.InterpreterBuilder, name, wrapper))
        yield places


def unseen_places(launch, named):
    """Return where a wrong result changes what the launch writes, and raises no alarm."""
    checks = ("alarms", "words", "by_row", "layer", "row_sums", "answers", "wrong")
    tensors = {name: each for name, each in named.items() if torch.is_tensor(each)}
    before = {name: each.clone() for name, each in tensors.items()}

    def run(place):
        with miscalculating(place) as places:
            launch()
        after = {name: each.clone() for name, each in tensors.items()}
        for name, each in tensors.items():
            each.copy_(before[name])
        return places, after

    places, sound = run(None)
    assert not sound["alarms"].any()

    def is_unseen(place):
        after = run(place)[1]
        return not after["alarms"].any() and not all(
            torch.allclose(after[name], sound[name], 1e-3, 1e-6, equal_nan=True)
            for name in tensors
            if name not in checks and after[name].is_floating_point() | (name == "ids")
        )

    return {place for place in places if is_unseen(place)}


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("qwen3_next", ["add_norm", "causal_conv", "recurrent_scan", "gated_norm", "sigmoid_gate"]),
        ("glm4_moe", ["store_kv", "attend", "route", "gemm", "expert_gemm", "sum_experts"]),
        ("deepseek_v3", ["cache_latents", "split_queries", "mla_attend"]),
        ("glm_moe_dsa", ["norm_and_rope", "score_entries"]),
        ("deepseek_v4", ["mix_and_project", "read_residuals", "compress"]),
        ("gpt_oss", ["mla_attend"]),
    ],
)
@torch.inference_mode()
def test_a_rank_alone_sees_a_wrong_result(tiny_of, family, kernels):
    rig = Rig(tiny_of(family), kernels="triton", speculative="off", max_seq_len=32)
    real, left, unseen = Launcher.__call__, set(kernels), set()

    class Done(Exception):
        pass

    def launch(self, kernel, grid, *arguments, **options):
        name, named = kernel.fn.__name__, dict(zip(kernel.arg_names, arguments, strict=True))
        if name in left and named["words"] is not None:
            left.remove(name)
            unseen.update(unseen_places(lambda: real(self, kernel, grid, *arguments), named))
        if not left:
            raise Done
        real(self, kernel, grid, *arguments, **options)

    with patch.object(Launcher, "__call__", launch), pytest.raises(Done):
        rig.run([Request("r", prompt(INDEX_TOP_K + 2 if "score_entries" in kernels else 4), 1)])
    functions = {function for function, _ in unseen}
    assert functions <= UNCHECKED and len(unseen) <= len(functions) + 1
    assert ("merge_segment" in functions) == any(name.endswith("attend") for name in kernels)
