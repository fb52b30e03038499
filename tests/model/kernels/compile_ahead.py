"""Compiles every Triton launch that a step makes, without a GPU.

test_triton_compiles.py runs it. The arguments are a dtype, a compute capability, and the shapes in
which to compile every variant of a GEMM: "large" or "both". A few GEMMs are always compiled in both
shapes and for both capabilities.
"""

import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lockstep.model.evidence.tables import with_known_answers
from lockstep.model.kernels.gpu.gemm_shapes import Multiprocessors
from lockstep.model.kernels.gpu.ops import OPTIONS
from lockstep.model.loading.build import BuildOptions
from lockstep.model.quantization.formats import FP8, PLAIN, HostWeight
from tests.support.meta import META, LaunchRecorder, run_step, with_dflash
from tests.support.processes import report
from tests.support.weight_formats import FORMATS

TYPES = {
    torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32",
    torch.int64: "*i64", torch.float16: "*fp16", torch.uint8: "*u8",
    int: "i32", float: "fp32",
}  # fmt: skip
# An A10, which has the least shared memory of any GPU that runs sm_80's code, and an H100.
GPUS = {80: Multiprocessors(72, 99 << 10), 90: Multiprocessors(132, 227 << 10)}
BATCH_SIZES = (1, 64)


class ShapeRecorder(LaunchRecorder):
    """Records each GEMM at the batch sizes that give it some shapes, whatever its real one."""

    def __init__(self, dtype, capability):
        super().__init__(META, getattr(torch, dtype))
        self.gemms.multiprocessors = GPUS[capability]
        self._multiply, self.gemms.multiply = self.gemms.multiply, self._multiply_at_each_size

    def _multiply_at_each_size(self, out, x, weight):
        for rows in BATCH_SIZES:
            self._multiply(out.new_empty_strided((rows, *out.shape[1:]), out.stride()), x, weight)

    def experts(self, x, ids, routing_weights, experts):
        for rows in BATCH_SIZES:
            total = super().experts(x, ids.new_empty(rows, ids.shape[1]), routing_weights, experts)
        return total.new_empty(len(x), experts.hidden_size)


def run_linear(ops, weight):
    ops.linear(torch.empty(1, weight.in_features, dtype=ops.dtype, device=META), ops.pack(weight))


def run_common_gemms(ops, also_without_probe):
    """Run GEMMs of Qwen3-30B-A3B's sizes."""
    for weight_format in (PLAIN, FORMATS["int8"]):
        run_linear(ops, HostWeight.placeholder(2048, 4096, weight_format))
    sizes = [(768, 2048), (768, 2048), (2048, 768)]
    plain = ops.pack_experts(range(8), lambda _: [HostWeight.placeholder(*s, PLAIN) for s in sizes])
    wrong = torch.empty(8, dtype=torch.int64, device=META)
    gate_up, down = (with_known_answers(w, ops.dtype, wrong) for w in (plain.gate_up, plain.down))
    x, scales = torch.empty(1, 2048, dtype=ops.dtype, device=META), torch.empty(1, 8, device=META)
    ops.experts(x, scales.int(), scales, replace(plain, gate_up=gate_up, down=down))
    if also_without_probe:
        ops.experts(x, scales.int(), scales, plain)


def run_the_other_families(ops):
    run_step(ops, "granitemoe", build_options=with_dflash())
    run_step(ops, "qwen3_next", fp16_state=True)
    run_step(ops, "granitemoehybrid")
    run_step(ops, "deepseek_v3")
    run_step(ops, "deepseek_v4")
    # In groups of one, every kind of GEMM has a probe row.
    run_step(ops, "deepseek_v3", build_options=BuildOptions(num_redundant_experts=2), groups=2)
    for family in ("gpt_oss", "minimax_m2", "glm_moe_dsa", "mistral", "nemotron_h"):
        run_step(ops, family, build_options=BuildOptions())
    for family in ("mistral", "deepseek_v3", "deepseek_v4"):
        run_step(ops, family, build_options=BuildOptions(fp8_cache=True))
    # Between them these have each type of values, scales and zero points that the steps do not.
    for name in ("NVFP4", "int4", "int4, zero points"):
        run_linear(ops, HostWeight.placeholder(1024, 1024, FORMATS[name]))
    run_linear(ops, HostWeight.placeholder(1024, 1024, FP8).with_paired_scales())


def source_of(kernel, arguments):
    """Return the source to compile, and its compile-time arguments by name."""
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
    return ASTSource(kernel, signature, constants, aligned), constants


def variant_of(source, constants):
    """Name what sets a kernel's code apart, but for a GEMM's shape. Sizes only lengthen loops."""
    of_shape = ("expert_choices", "expert_counts") if source.name == "expert_gemm" else ()
    variant = [source.name, *(v for name, v in source.signature.items() if name not in of_shape)]
    variant += [constants.get(name) for name in ("SWIGLU", "FORMAT_CODE", "SQUARED_RELU")]
    variant.append(bool(constants.get("WINDOW")))
    # Heads may be wide or have no RoPE, and a layer may have no query heads.
    if source.name in ("store_kv", "attend"):
        variant += [constants["DIM_PADDED"] > 128, constants.get("ROTARY_DIM") == 0]
        variant.append(constants["HEADS"] == 0)
    return " ".join(map(str, variant))


def order_of_sums(compiled, constants):
    """Describe what decides the order in which a GEMM adds up one output's products."""
    ptx, tile_rows = compiled.asm["ptx"], constants["TILE_ROWS"]
    found = re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+", ptx)
    found = [name.replace(f"m64n{tile_rows}k", "m64nNk") for name in found]
    # A warp issues one mma.sync for each 8 rows of the batch, and one wgmma for all of them.
    per_output = len(found) / (tile_rows // 8 if found and found[0].startswith("mma") else 1)
    return {
        "instructions": sorted(set(found)),
        "instructions_per_output": per_output,
        "tile_k": constants["TILE_K"],
        # The inputs that a thread holds side by side decide which share an instruction.
        "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]))),
    }


def main(dtype, chosen_capability, families):
    launches = []
    for capability in GPUS:
        run_common_gemms(ops := ShapeRecorder(dtype, capability), capability == 80)
        launches += [(capability, *each) for each in ops.launches if "gemm" in each[0].__name__]
    ops = ShapeRecorder(dtype, int(chosen_capability))
    run_step(ops, "glm4_moe", sampled=True)
    if families == "all":
        run_the_other_families(ops)
    launches += [(int(chosen_capability), *each) for each in ops.launches]
    seen = set()  # Each variant is compiled once, for the first and larger model.
    for capability, kernel, arguments, options in launches:
        source, constants = source_of(kernel, arguments)
        is_gemm, variant = "gemm" in source.name, variant_of(source, constants)
        tile_rows = constants["TILE_ROWS"] if is_gemm else None
        if (capability, variant, tile_rows) in seen:
            continue
        seen.add((capability, variant, tile_rows))
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | OPTIONS)
        report(
            kernel=source.name,
            dtype=dtype,
            capability=capability,
            variant=variant,
            tile_rows=tile_rows,
            order=order_of_sums(compiled, constants) if is_gemm else None,
            shared=compiled.metadata.shared,
            has_probe=source.signature.get("probe", "constexpr") != "constexpr",
            pipelined_loads=compiled.asm["ptx"].count("cp.async.cg"),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
