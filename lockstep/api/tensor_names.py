"""Gives a trainer's tensors the names and shapes that they have in the served checkpoint.

transformers renames some as it loads them, and stacks a layer's experts. It can also undo that.
"""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.api.protocol import ServedTensors
from lockstep.model.config import family_name
from lockstep.model.families import FAMILIES
from lockstep.model.loading.checkpoint import apply_aliases
from lockstep.model.loading.config_files import CONFIG_FILE, in_a_folder


class StoredTensors:
    """Tensors are converted one at a time as they are written, so there is never a copy of all."""

    def __init__(self, tensors: dict[str, Tensor], served: ServedTensors) -> None:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or hasattr(tensor, "full_tensor"):
                raise TypeError(f"{name} must be a whole tensor, not a {type(tensor).__name__}.")
        self._tensors = {apply_aliases(name, ()): each.detach() for name, each in tensors.items()}
        self._config = json.loads(served.config)
        self._family = FAMILIES[family_name(self._config)]
        self._served = set(served.names)

    def specs(self) -> Iterator[tuple[str, str, torch.Size]]:
        """Yield the name, the type and the shape of each tensor that iterating will give."""
        for given, tensor in self._tensors.items():
            for name, each in self._convert(given, torch.empty_like(tensor, device="meta")).items():
                yield name, str(each.dtype), each.shape

    def __iter__(self) -> Iterator[Tensor]:
        for name, tensor in self._tensors.items():
            yield from self._convert(name, tensor).values()

    def _convert(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if self._is_served(name):
            return {name: tensor}
        from transformers.core_model_loading import revert_weight_conversion

        reverted: dict[str, Tensor] = revert_weight_conversion(self._model, {name: tensor})
        # If that does not help, the server's error should have the name that the user knows.
        return reverted if all(map(self._is_served, reverted)) else {name: tensor}

    def _is_served(self, name: str) -> bool:
        return apply_aliases(name, self._family.aliases) in self._served

    @cached_property
    def _model(self) -> Any:
        """transformers' model without values, which knows the conversions."""
        from transformers import (
            MODEL_FOR_CAUSAL_LM_MAPPING,
            AutoConfig,
            AutoModel,
            AutoModelForCausalLM,
        )

        model_type = self._family.config.parse_as or self._config["model_type"]
        stored = json.dumps(self._config | {"model_type": model_type}).encode()
        with in_a_folder({CONFIG_FILE: stored}, Path()) as folder:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = config.get_text_config()
        auto = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
        with torch.device("meta"):
            return auto.from_config(config)
