"""Gives each weight the format that the config declares, for a dry run without the headers."""

import re
from dataclasses import dataclass, field
from itertools import product

from lockstep.model.config import ModelConfig
from lockstep.model.loading.checkpoint import Aliases, apply_aliases
from lockstep.model.loading.loader import Loader
from lockstep.model.quantization.formats import HostWeight

# A config names modules as its checkpoint does, and aliases cannot be run backwards. So these ways
# of spelling a loader's name are tried, and those that the family's aliases undo are kept.
ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
SPELLINGS = (
    (),
    (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")),
    (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"), (".mlp.", ".block_sparse_moe.")),
    ((".mlp.", ".block_sparse_moe."),),
    (("lm_head", "language_model.lm_head"),),
    (("lm_head", "head"),),
)
# In an index, a tensor that shows its module to be quantised.
QUANTIZED_TENSOR = re.compile(r"(.*?)(\.weight_scale(_inv)?|\.scales?|_scales?|_scale_inv)")


@dataclass
class DeclaredFormatLoader(Loader[ModelConfig]):
    """A loader for a `MetaCheckpoint` that has no headers, and so cannot tell any tensor's type."""

    aliases: Aliases = ()
    # The names in the checkpoint's index, if that is at hand: its own for each of the loader's.
    index: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        found = ((QUANTIZED_TENSOR.fullmatch(name), stored) for name, stored in self.index.items())
        # The index's name for each module that it has scales for.
        self._quantized = {
            match[1]: stored.removesuffix(match[2]) for match, stored in found if match
        }

    def host_weight(
        self, prefix: str, out_features: int, in_features: int, rows: range | None = None
    ) -> HostWeight:
        return self._declared(prefix, super().host_weight(prefix, out_features, in_features, rows))

    def stacked_weight(
        self, name: str, shape: tuple[int, int, int], expert: int, inputs_first: bool = False
    ) -> HostWeight:
        return self._declared(name, super().stacked_weight(name, shape, expert, inputs_first))

    def _declared(self, module: str, plain: HostWeight) -> HostWeight:
        if not (config := self.config.quantization_config):
            return plain
        if not self.index:
            scheme = config.scheme_of(self._stored_names(module))
        elif stored_name := self._quantized.get(module):
            # The index overrules the config on whether a module is quantised, but not on how.
            scheme = config.scheme_of([stored_name, module]) or config.default_scheme
        else:
            scheme = None
        if scheme is None:
            return plain
        return HostWeight.placeholder(len(plain), plain.in_features, scheme.format)

    def _stored_names(self, module: str) -> set[str]:
        """Return the names that a checkpoint of this family might have for the module."""
        candidates = set()
        for root, replacements in product(ROOTS, SPELLINGS):
            name = re.sub(r"^model\.", root, module)
            for loaders, stored in replacements:
                name = name.replace(loaders, stored)
            candidates.add(name)
        tensor = f"{module}.weight"
        return {module} | {
            name for name in candidates if apply_aliases(f"{name}.weight", self.aliases) == tensor
        }
