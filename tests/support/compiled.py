"""Compiles a recorded Triton launch without a GPU, and reads the machine code."""

import re
import subprocess
from collections import Counter
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from lockstep.model.kernels.gpu.launcher import OPTIONS

TYPES = {
    torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32",
    torch.int64: "*i64", torch.float16: "*fp16", torch.uint8: "*u8", torch.int16: "*i16",
    torch.bool: "*u1", int: "i32", float: "fp32",
}  # fmt: skip
TOOLS = Path(triton.__path__[0], "backends/nvidia/bin")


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


def compile_for(capability, source, options):
    return triton.compile(source, GPUTarget("cuda", capability, 32), options | OPTIONS)


def lowered(capability, source, options):
    """Return the Triton GPU IR, which has each tensor's layout. The rest of a compile is slow."""
    backend, context, stages = make_backend(GPUTarget("cuda", capability, 32)), ir.context(), {}
    options = backend.parse_options(options | OPTIONS)
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    functions = backend.get_codegen_implementation(options), backend.get_module_map()
    module = source.make_ir(backend.target, options, *functions, context)
    return str(stages["ttgir"](stages["ttir"](module, {}), {}))


def main_loop(compiled):
    """Count the instructions, by name, of the innermost loop that uses the tensor cores.

    Without such a loop the count is empty. The second count is of the part that checks a cache,
    which most turns jump over.
    """
    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [TOOLS / "cuobjdump", "-sass", file.name]
        sass = subprocess.run(
            command,
            env={"PATH": str(TOOLS)},
            capture_output=True,
            text=True,
            check=True,
            timeout=60,
        ).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)(.*?);", sass)
    code = [(int(address, 16), name, rest) for address, name, rest in lines]
    jumps = [(re.search(r"0x(\w+)$", rest.strip()), at) for at, name, rest in code if name == "BRA"]
    targets = [(at, int(to[1], 16)) for to, at in jumps if to]

    def count(first, last):
        return Counter(name for at, name, _ in code if first <= at <= last)

    def multiplies(counts):
        return any(name.endswith("MMA") for name in counts)

    loops = [(to, at) for at, to in targets if to < at and multiplies(count(to, at))]
    first, last = min(loops, key=lambda loop: loop[1] - loop[0], default=(0, -1))
    skipped = (count(at + 1, to - 1) for at, to in targets if first <= at < to <= last)
    checks = (each for each in skipped if each["LDG"] and not multiplies(each))
    check = max(checks, key=Counter.total, default=Counter())
    return count(first, last) - check, check
