"""Runs the AVX-512 BF16 and AMX kernels on AVX2, with their instructions emulated in C++."""

import ctypes
import importlib.util
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import torch

from lockstep.model.kernels.cpu import amx
from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.quantization.formats import HostWeight
from tests.model.kernels.test_compact import CompactPanels
from tests.model.kernels.test_cpu import BuffersOnDemand
from tests.model.kernels.test_integer_gemm import INTEGER_FORMATS
from tests.support.kernel_contract import KernelContract
from tests.support.operands import normal
from tests.support.selection import needs
from tests.support.weight_formats import random_weight

pytestmark = [pytest.mark.slow, needs("a processor with avx2", "avx2" in cpu_ops.variants())]


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    library = tmp_path_factory.mktemp("amx") / "emulated.so"
    command = [
        *["c++", "-std=c++17", "-Og", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", "-w"],
        *["-fvisibility=hidden", "-DINIT_FUNCTION=PyInit_emulated", "-Wno-psabi"],
        *["-mavx2", "-mfma", "-mf16c", "-include", Path(__file__).with_name("avx512_emulator.h")],
        f'-DAMX_EMULATOR="{Path(__file__).with_name("amx_emulator.h")}"',
        f"-I{sysconfig.get_path('include')}",
        *[Path(cpu_ops.__file__).parent / "csrc" / "module.cpp", "-o", library],
    ]
    subprocess.run(command, check=True, timeout=280)
    return importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("emulated", library)
    )


@pytest.fixture
def variant():
    return "amx"


@pytest.fixture
def ops(extension, variant, monkeypatch):
    monkeypatch.setattr(cpu_ops, "load_extension", lambda variant: extension)
    ops = cpu_ops.CpuKernels(torch.bfloat16, variant, threads=2)
    ops._scratch.buffers = BuffersOnDemand()
    return ops


class TestEmulatedAmx(KernelContract):
    @pytest.fixture
    def dtype(self):
        return torch.bfloat16


class TestEmulatedAvx512Bf16(TestEmulatedAmx, CompactPanels):
    @pytest.fixture
    def variant(self):
        return "avx512bf16"


def with_and_without_amx(ops, x, weight):
    packed = ops.pack(weight)
    with_amx = ops.linear(x, packed).clone()
    ops._extension.allow_amx(False)
    return with_amx, ops.linear(x, packed)


@pytest.mark.parametrize("weight_format", INTEGER_FORMATS.values(), ids=INTEGER_FORMATS)
@pytest.mark.parametrize("in_features", [6, 300])
def test_integer_products_have_the_bits_of_vector_instructions(ops, weight_format, in_features):
    x, weight = normal(37, in_features).bfloat16(), random_weight(70, in_features, weight_format)
    assert torch.equal(*with_and_without_amx(ops, x, weight))


@pytest.mark.parametrize(
    ("tiles_seconds", "rows_on_tiles"), [(0.5, [8, 16, 17]), (0.75, [16]), (1.1, [])]
)
def test_start_up_gives_tiles_only_the_integer_products_that_they_do_faster(
    ops, extension, monkeypatch, request, tiles_seconds, rows_on_tiles
):
    used = ctypes.c_bool.in_dll(ctypes.CDLL(extension.__file__), "tiles_were_used")

    def uses_tiles(work):
        used.value = False
        work()
        return used.value

    for fmt in amx.FORMATS:
        request.addfinalizer(partial(extension.set_amx_break_even, fmt.group_size, amx.ALWAYS))
    monkeypatch.setattr(amx, "OUTPUTS", 64)
    monkeypatch.setattr(amx, "repeat", lambda work, **_: [tiles_seconds if uses_tiles(work) else 1])
    amx.tune_amx()
    for weight_format in INTEGER_FORMATS.values():
        weight = ops.pack(random_weight(64, 256, weight_format))
        works = {n: partial(ops.linear, normal(n, 256).bfloat16(), weight) for n in (7, 8, 16, 17)}
        assert [rows for rows, work in works.items() if uses_tiles(work)] == rows_on_tiles


def test_even_one_row_of_bf16_goes_through_the_tiles(ops):
    x, weight = normal(1, 600).bfloat16(), HostWeight.plain(normal(70, 600, seed=1))
    with_amx, without = with_and_without_amx(ops, x, weight)
    assert not with_amx.equal(without)
    torch.testing.assert_close(with_amx, without, atol=1e-4, rtol=0)
