"""Compiles every Triton launch that a step makes, without a GPU.

test_triton_compiles.py runs it, with a dtype and some compute capabilities as arguments.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from model.kernels.gpu.ops import OPTIONS
from model.loading.build import BuildOptions
from model.quantization.formats import FP8, HostWeight
from tests.support.meta import META, LaunchRecorder, run_step, with_dflash
from tests.support.processes import report
from tests.support.weight_formats import FORMATS

TYPES = {
    torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32",
    torch.int64: "*i64", torch.float16: "*fp16", torch.uint8: "*u8",
    int: "i32", float: "fp32",
}  # fmt: skip

ops = LaunchRecorder(META, getattr(torch, sys.argv[1]))
run_step(ops, "glm4_moe", sampled=True)
run_step(ops, "granitemoe", build_options=with_dflash())
run_step(ops, "qwen3_next", fp16_state=True)
run_step(ops, "granitemoehybrid")
run_step(ops, "deepseek_v3")
run_step(ops, "deepseek_v4")
for family in ("gpt_oss", "minimax_m2", "glm_moe_dsa", "mistral", "nemotron_h"):
    run_step(ops, family, build_options=BuildOptions())
for family in ("mistral", "deepseek_v3", "deepseek_v4"):
    run_step(ops, family, build_options=BuildOptions(fp8_cache=True))
# Between them these have each type of values, scales and zero points that the steps above do not.
x = torch.empty(3, 1024, dtype=ops.dtype, device=META)
for name in ("NVFP4", "int4", "int4, zero points"):
    ops.linear(x, ops.pack(HostWeight.placeholder(1024, 1024, FORMATS[name])))
ops.linear(x, ops.pack(HostWeight.placeholder(1024, 1024, FP8).with_paired_scales()))
seen = set()
for kernel, arguments, options in ops.launches:
    signature, constants, aligned = {}, {}, {}
    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr or argument is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", argument
        elif torch.is_tensor(argument):
            signature[parameter.name] = TYPES[argument.dtype]
            aligned[parameter.num,] = [["tt.divisibility", 16]]
        else:
            # Triton compiles a separate kernel for an integer that is 1 or a multiple of 16, unless
            # told not to, and that kernel might give other bits.
            assert type(argument) is float or parameter.do_not_specialize, parameter.name
            signature[parameter.name] = TYPES[type(argument)]
    # Sizes change only the lengths of loops, so each variant is compiled once, for the first and
    # larger model.
    variant = (kernel.__name__, *signature.values())
    variant += (constants.get("SWIGLU"), constants.get("FORMAT_CODE"))
    variant += (constants.get("SQUARED_RELU"), bool(constants.get("WINDOW")))
    # Heads may be wide or have no RoPE, and a layer may have no query heads.
    if kernel.__name__ in ("store_kv", "attend"):
        variant += (constants["DIM_PADDED"] > 128, constants.get("ROTARY_DIM") == 0)
        variant += (constants["HEADS"] == 0,)
    if variant in seen:
        continue
    seen.add(variant)
    for capability in map(int, sys.argv[2:]):
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | OPTIONS)
        report(
            kernel=kernel.__name__,
            capability=capability,
            shared=compiled.metadata.shared,
            has_probe=signature.get("probe", "constexpr") != "constexpr",
            pipelined_loads=compiled.asm["ptx"].count("cp.async.cg"),
        )
