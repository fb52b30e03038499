"""Reads quantised weights as checkpoints store them."""

from pathlib import Path
from typing import Any

from model.errors import ModelError

FP8_GROUPS = (32, 64, 128)


def check_quantization(quantisation: Any, path: Path) -> None:
    if not quantisation:
        return
    given = quantisation if isinstance(quantisation, dict) else {"quant_method": quantisation}
    usual = {"quant_method": None, "fmt": "e4m3", "activation_scheme": "dynamic"}
    for key, value in (usual | {"quant_method": "fp8"}).items():
        if (found := given.get(key, usual[key])) != value:
            raise ModelError(
                f"{path} has a quantization_config with {key} {found!r}. Only block FP8 (e4m3, "
                "with dynamic activations) and DeepSeek-V4's FP4 experts are supported."
            )
    match block := given.get("weight_block_size"):
        case None:
            pass
        case [int(rows), int(columns)] if rows > 0 and columns in FP8_GROUPS:
            pass
        case _:
            raise ModelError(
                f"{path} has weight_block_size {block!r}, but a block must be 32, 64 or 128 wide."
            )
