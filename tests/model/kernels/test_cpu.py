"""Tests the C++ kernels for each instruction set, and the fallback if they are not built."""

import pytest
import torch
from structlog.testing import capture_logs

from lockstep.model.errors import ModelError
from lockstep.model.kernels.cpu import ops as cpu_ops
from lockstep.model.kernels.selector import choose_kernels
from lockstep.model.quantization.formats import FP8, HostWeight
from tests.support.kernel_contract import KernelContract
from tests.support.operands import normal
from tests.support.selection import needs

CPU = torch.device("cpu")
VARIANTS = [
    pytest.param(name, marks=needs(f"a processor with {name}", name in cpu_ops.variants()))
    for name in ("amx", "avx512bf16", "avx512", "avx2")
] + ["portable"]


class BuffersOnDemand(dict):
    """Allocates any buffer at its first use, in place of those that a memory plan reserves."""

    def __missing__(self, buffer):
        return self.setdefault(buffer, torch.empty(256, buffer.width, dtype=buffer.dtype))


class TestNative(KernelContract):
    @pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
    def dtype(self, request):
        return request.param

    @pytest.fixture(params=VARIANTS)
    def ops(self, request, dtype):
        ops = cpu_ops.CpuKernels(dtype, request.param, threads=2)
        ops._scratch.buffers = BuffersOnDemand()
        return ops

    @pytest.mark.parametrize("exponent", [-120, -100, -70, 0, 40, 60])
    def test_one_row_times_fp8_has_a_batchs_bits_at_any_magnitude(self, ops, exponent):
        codes = torch.randint(127, (70, 256), generator=torch.Generator().manual_seed(0))
        codes[:, ::3] += 128
        weight = ops.pack(HostWeight.quantized(codes.byte(), torch.ones(70, 2), FP8))
        x = (normal(3, 256) * 2.0**exponent).to(ops.dtype)
        together = ops.linear(x, weight).clone()
        assert together.isfinite().all() and ops.linear(x[:1], weight).equal(together[:1])


def test_the_tuned_path_is_the_default():
    assert choose_kernels("auto", CPU, torch.bfloat16, 1).variant.startswith("native-")


def test_without_the_extension_the_slow_path_says_why(monkeypatch):
    monkeypatch.setattr(
        cpu_ops, "_module_name", lambda variant: "lockstep.model.kernels._never_built"
    )
    with capture_logs() as logs:
        assert choose_kernels("auto", CPU, torch.bfloat16, 1).variant == "torch"
    assert "slow path" in logs[0]["event"]
    assert "compiler" in logs[0]["reason"]
    with pytest.raises(ModelError, match="compiler"):
        choose_kernels("native", CPU, torch.bfloat16, 1)


def test_the_environment_limits_the_instruction_set(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_MAX_CPU_ISA", "PORTABLE")
    assert choose_kernels("auto", CPU, torch.bfloat16, 1).variant == "native-portable"
    monkeypatch.setenv("LOCKSTEP_MAX_CPU_ISA", "amx")
    fastest = f"native-{cpu_ops.variants()[0]}"
    assert choose_kernels("auto", CPU, torch.bfloat16, 1).variant == fastest
    monkeypatch.setenv("LOCKSTEP_MAX_CPU_ISA", "sse2")
    with pytest.raises(ModelError, match="LOCKSTEP_MAX_CPU_ISA is 'sse2', but must be one of amx"):
        choose_kernels("auto", CPU, torch.bfloat16, 1)
