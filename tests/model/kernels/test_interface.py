"""Checks that the abstract interface holds every back end to all of its operations."""

import inspect
import pkgutil

import pytest
import torch

from lockstep.model.kernels.interface import EvidenceKernels, Kernels, SamplingKernels
from lockstep.model.kernels.mla_interface import MLAKernels
from lockstep.model.kernels.reference.mla import TorchMLAKernels
from lockstep.model.kernels.reference.ops import TorchKernels

BACK_ENDS = [
    (Kernels, "lockstep.model.kernels.reference.ops:TorchKernels"),
    (Kernels, "lockstep.model.kernels.cpu.ops:CpuKernels"),
    (Kernels, "lockstep.model.kernels.gpu.ops:TritonKernels"),
    (MLAKernels, "lockstep.model.kernels.reference.mla:TorchMLAKernels"),
    (MLAKernels, "lockstep.model.kernels.cpu.mla:CpuMLAKernels"),
    (MLAKernels, "lockstep.model.kernels.gpu.mla:TritonMLAKernels"),
    (EvidenceKernels, "lockstep.model.kernels.reference.evidence:TorchEvidenceKernels"),
    (EvidenceKernels, "lockstep.model.kernels.cpu.evidence:CpuEvidenceKernels"),
    (EvidenceKernels, "lockstep.model.kernels.gpu.evidence:TritonEvidenceKernels"),
    (SamplingKernels, "lockstep.model.kernels.reference.sampling:TorchSamplingKernels"),
    (SamplingKernels, "lockstep.model.kernels.cpu.sampling:CpuSamplingKernels"),
    (SamplingKernels, "lockstep.model.kernels.gpu.sampling:TritonSamplingKernels"),
]
# The methods that a back end may leave as they are. Every other one is an operation.
OPTIONAL = {"buffer", "reserve", "run_recorded", "call", "row_copier", "return_packer"}
# These are made of other operations.
OPTIONAL |= {
    "checked_experts",
    "patch_inputs",
    "settle",
    "settle_and_norm",
    "check_received",
    "rewrite",
    "copy_rows",
    "cache_latents",
    "split_queries",
}


def public_methods(interface):
    members = vars(interface).items()
    return {name for name, value in members if inspect.isfunction(value) and name[0] != "_"}


@pytest.mark.parametrize(
    ("interface", "reference", "arguments"),
    [
        (
            Kernels,
            TorchKernels,
            (torch.device("cpu"), torch.float32, None, None, None, None),
        ),
        (MLAKernels, TorchMLAKernels, (torch.float32,)),
    ],
    ids=["Kernels", "MLAKernels"],
)
def test_a_back_end_that_lacks_an_operation_cannot_be_instantiated(interface, reference, arguments):
    def back_end_with(names):
        return type("BackEnd", (interface,), {name: getattr(reference, name) for name in names})

    operations = public_methods(interface) - OPTIONAL
    assert operations
    back_end_with(operations)(*arguments)
    for missing in operations:
        with pytest.raises(TypeError, match=rf"abstract method '?{missing}\b"):
            back_end_with(operations - {missing})(*arguments)


@pytest.mark.parametrize(
    ("interface", "path"), BACK_ENDS, ids=[path.partition(":")[2] for _, path in BACK_ENDS]
)
def test_a_back_end_has_every_operation_with_the_interfaces_signature(interface, path):
    if ".gpu." in path:
        pytest.importorskip("triton")
    back_end = pkgutil.resolve_name(path)
    assert issubclass(back_end, interface)
    assert not inspect.isabstract(back_end)
    for name in public_methods(interface):
        expected = inspect.signature(getattr(interface, name))
        assert inspect.signature(getattr(back_end, name)) == expected, name
