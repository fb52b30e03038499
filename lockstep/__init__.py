"""Lockstep's public face. The names here are its Python API, and all else is internal.

They are imported on first use, since every process of a server imports this package.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.api.llm import LLM
    from lockstep.api.outputs import CompletionOutput, Logprob, RequestOutput
    from lockstep.api.sampling_params import SamplingParams

__version__ = "0.2.0"
__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams"]

_MODULES = {"LLM": "llm", "SamplingParams": "sampling_params"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lockstep.api.{_MODULES.get(name, 'outputs')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
