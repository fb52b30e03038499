"""Compiles the Triton kernels without a GPU, and reports on each.

test_triton_compiles.py runs it, with a dtype and a compute capability as its arguments.
"""

import re
import sys
import zlib
from collections import defaultdict
from dataclasses import replace

import torch

from lockstep.model.kernels.gpu.card import Card
from lockstep.model.kernels.gpu.gemm_shapes import REFERENCE
from lockstep.model.kernels.gpu.gemms import EXPERT_SHAPES, PLAIN_SHAPES
from lockstep.model.kernels.types import SQUARED_RELU, SWIGLU, Activation
from lockstep.model.loading.build import BuildOptions
from lockstep.model.quantization.formats import FP4, FP8, PLAIN, HostWeight
from tests.stand_in import cards
from tests.support.compiled import compile_for, main_loop, source_of
from tests.support.idle_compiler import TARGETS
from tests.support.meta import META, LaunchRecorder, run_step, with_dflash
from tests.support.operands import with_checks
from tests.support.processes import report
from tests.support.weight_formats import FORMATS

CARDS = {
    card.capability: Card(card.capability, card.multiprocessors, card.shared_bytes - 1024)
    # Code for sm_80 is also what sm_86 gets, which has less shared memory.
    for card in (
        cards.A10._replace(capability=80),
        cards.L40S,
        cards.H100,
        cards.B200,
        cards.RTX_PRO_6000,
    )
}
PAIRED = HostWeight.placeholder(2, 128, FP8).with_paired_scales().format
WEIGHTS = {"plain": PLAIN, "FP8, paired": PAIRED} | {
    name: each for name, each in FORMATS.items() if "by row" not in name
}
EXPERTS = {
    "plain": (PLAIN, SWIGLU),
    "FP8": (FP8, SQUARED_RELU),
    "MXFP4": (FP4, Activation(True, 7.0, 1.7, 1.0)),
}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def run_linear(ops, weight_format):
    """It has several segments. The checks' code is alike in all formats, and slow to compile."""
    weight = ops.pack(HostWeight.placeholder(7168, 4096, weight_format), bias=torch.zeros(7168))
    if ops.launch.card.capability == 90 or weight_format in (PLAIN, FP8):
        weight = with_checks(ops, weight, empty(2, dtype=torch.int64))
    ops.linear(empty(1, 4096, dtype=ops.dtype), weight)


def run_mlp(ops, weight_format):
    """It has one segment, an activation and no probe."""
    weight = ops.pack_gate_up([HostWeight.placeholder(18432, 7168, weight_format)] * 2)
    ops.gate_up(empty(1, 7168, dtype=ops.dtype), weight)


def run_batched(ops, weight_format):
    weight = ops.pack_batched([HostWeight.placeholder(128, 512, weight_format)] * 128)
    ops.batched_gemm(*(empty(1, 128, size, dtype=ops.dtype) for size in (128, 512)), weight)


def run_experts(ops, weight_format, activation):
    """The first of its two GEMMs is the one that is compiled."""
    sizes = [(2880, 2880)] * (2 + activation.gated)
    weights = [HostWeight.placeholder(*size, weight_format) for size in sizes]
    plain = ops.pack_experts(range(16), lambda _: weights, activation)
    gate_up = with_checks(ops, plain.gate_up, empty(16, dtype=torch.int64))
    x, ids = empty(1, 2880, dtype=ops.dtype), empty(1, 4, dtype=torch.int32)
    ops.gemms.experts(x, ids, replace(plain, gate_up=gate_up))


def gemm_launches(ops):
    """Yield a name and a launch for each kind of GEMM in each shape that it is tried in."""
    runs = [(name, run_linear, [each], PLAIN_SHAPES) for name, each in WEIGHTS.items()]
    runs += [
        (name, run_experts, each, (*EXPERT_SHAPES, REFERENCE)) for name, each in EXPERTS.items()
    ]
    runs += [
        ("FP8, MLP", run_mlp, [FP8], PLAIN_SHAPES),
        ("FP8, batched", run_batched, [FP8], PLAIN_SHAPES),
    ]
    for name, run, arguments, shapes in runs:
        for ops.gemms.fixed_shape in shapes:
            # In float32 one shape will do, since it has no instruction that could differ.
            if ops.dtype is torch.bfloat16 or ops.gemms.fixed_shape == shapes[0]:
                ops.launches.clear()
                run(ops, *arguments)
                yield name, next(each for each in ops.launches if "gemm" in each[0].__name__)


def other_launches(ops):
    """Yield a family and a launch for each variant of the other kernels, from steps of models."""
    plain, fp8_cache = BuildOptions(), BuildOptions(fp8_cache=True)
    steps = [
        ("glm4_moe", {"sampled": True}),
        ("granitemoe", {"build_options": with_dflash(), "tp_size": 2}),
        ("qwen3_next", {"fp16_state": True}),
        ("granitemoehybrid", {}),
        ("deepseek_v3", {"build_options": BuildOptions(num_redundant_experts=2), "groups": 2}),
        ("deepseek_v3", {"build_options": plain, "groups": 2, "routed": True}),
        ("deepseek_v4", {}),
        *(
            (family, {"build_options": plain})
            for family in ("gpt_oss", "minimax_m2", "glm_moe_dsa")
        ),
        *((family, {"build_options": plain}) for family in ("mistral", "nemotron_h")),
        *((f, {"build_options": fp8_cache}) for f in ("mistral", "deepseek_v3", "deepseek_v4")),
        *((f, {}) for f in ("glm5_next_text", "hy_v4", "mimo_v2_flash", "mistral4")),
    ]
    seen, ops.gemms.fixed_shape = set(), REFERENCE  # In this shape the choices are sorted.
    for family, options in steps:
        ops.launches.clear()
        ops.kv_dtype = ops.dtype
        run_step(ops, family, **options)
        for launch in ops.launches:
            variant = variant_of(*source_of(*launch[:2]))
            if "gemm" not in launch[0].__name__ and variant not in seen:
                seen.add(variant)
                yield family + ", FP8 cache" * (ops.kv_dtype is torch.uint8), launch


def variant_of(source, constants):
    """Name what sets a kernel's code apart. Most sizes only lengthen loops."""
    variant = [source.name, *source.signature.values(), bool(constants.get("WINDOW"))]
    # Heads may be wide or have no RoPE, and a layer may have no query heads.
    if source.name in ("store_kv", "attend"):
        variant += [constants["DIM_PADDED"], constants.get("ROTARY_DIM") == 0]
        variant.append(constants["HEADS"] == 0)
    if source.name == "recurrent_scan":
        variant.append(constants["DECAYS"] > constants["HEADS"])
    if source.name == "mla_attend":
        variant.append(constants["POOL_SIZE"] > 1)
    if source.name == "read_residuals":
        variant.append(constants["NUM_LOGITS"] == 2 * constants["N"])
    return (*variant, constants.get("VALUE_PADDED"))


def order_of_sums(compiled):
    """Describe what decides the order in which the tensor cores add up an output's products."""
    found = re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+|tcgen05\.mma\S+", compiled.asm["ptx"])
    return {
        # The rows of the batch are part of Hopper's instruction.
        "instructions": sorted({re.sub(r"m64n\d+k", "m64nNk", name) for name in found}),
        # The inputs that a thread holds side by side decide which share an instruction.
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]))),
    }


def is_wanted(capability, dtype, kernel, name, turn):
    """Hopper gets every variant. `turn` counts a kernel's variants, which the others share out.

    Each of those gets every kernel, and all variants where its own limits or instructions matter.
    """
    if capability == 90 or not turn:
        return True
    if "gemm" in kernel:
        if dtype == "float32" or name in ("plain", "FP8", "MXFP4"):
            return capability != 89 or name == "FP8"
        is_fp8 = name.startswith("FP8")
        return capability == (89 if is_fp8 else (80, 100, 120)[zlib.crc32(name.encode()) % 3])
    if kernel.endswith("attend"):
        if dtype == "float32" or capability == 100:
            return turn % 2 == (capability == 100)
        return capability == 80 or (capability, kernel) == (120, "attend")
    return TARGETS[turn % len(TARGETS)] == (dtype, capability)


def main(dtype, capability, only=""):
    card, names = CARDS[int(capability)], defaultdict(list)
    for launches in (gemm_launches, other_launches):
        for name, (kernel, arguments, options) in launches(
            LaunchRecorder(META, getattr(torch, dtype), card)
        ):
            before = names[kernel.__name__]
            is_another_shape = "gemm" in kernel.__name__ and name in before
            turn = before.index(name) if is_another_shape else len(before)
            before.append(name)
            if not is_wanted(card.capability, dtype, kernel.__name__, name, turn):
                continue
            if not re.search(only, f"{kernel.__name__} {name}"):
                continue
            source, constants = source_of(kernel, arguments)
            compiled = compile_for(card.capability, source, options)
            has_budget = card.capability == 90 or (card.capability, source.name) == (120, "attend")
            is_counted = has_budget and "mma" in compiled.asm["ptx"]
            loop, check = main_loop(compiled) if is_counted else ({}, {})
            report(
                kernel=source.name,
                name=name,
                sizes={key: value for key, value in constants.items() if key.startswith("TILE_")},
                warps=compiled.metadata.num_warps,
                spare_shared_bytes=card.shared_bytes - compiled.metadata.shared,
                tensor_memory=compiled.metadata.tmem_size or 0,
                order=order_of_sums(compiled),
                loop=loop,
                check=check,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
