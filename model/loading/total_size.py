"""Checks the size that config.json implies against the `total_size` that the index states."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from lockstep.model.config import ModelConfig
from lockstep.model.families import FAMILIES
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import INDEX_FILE, apply_aliases, read_index
from lockstep.model.loading.config import choose_dtype
from lockstep.model.loading.dry_run import ModelSizer

# Packing changes a weight's size a little: it repeats the scales of a block for each of its rows.
TOLERANCE = 0.05
# The tensors with a row for each token. An MTP module may bring copies, which are not loaded.
VOCABULARY_TABLE = re.compile(r"(embed_tokens|lm_head|shared_head\.head)\.q?weight(_packed)?$")
VISION_TENSOR = re.compile(r"visual\.|vision_")
# The index does not say how large a vision tower is. Those of served models take under 1 GiB.
MAX_VISION_BYTES = 2 << 30


class SizeMismatch(NamedTuple):
    stated: int
    implied: int


def find_size_mismatch(folder: Path, config: ModelConfig) -> SizeMismatch | None:
    """Return the checkpoint's two sizes, if the index states one that the config cannot explain."""
    stored_names = read_index(folder)
    if not stored_names or not (stated := _stated_size(folder)):
        return None
    names = [apply_aliases(name, FAMILIES[config.model_type].aliases) for name in stored_names]
    # The whole checkpoint as it is stored, whatever the options would leave out or convert.
    dtype = choose_dtype("auto", config)
    model = ModelSizer(folder, config, "torch", dtype, BuildOptions("auto"))()
    # A rank holds two tables, the embedding and the LM head, however many are stored.
    more_tables = sum(bool(VOCABULARY_TABLE.search(name)) for name in names) - 2
    table_bytes = config.vocab_size * config.hidden_size * dtype.itemsize
    implied = model.weights(0, 1) + more_tables * table_bytes
    vision = MAX_VISION_BYTES if any(map(VISION_TENSOR.search, names)) else 0
    if implied * (1 - TOLERANCE) <= stated <= implied * (1 + TOLERANCE) + vision:
        return None
    return SizeMismatch(stated, implied)


def _stated_size(folder: Path) -> int | None:
    match json.loads((folder / INDEX_FILE).read_bytes()):
        case {"metadata": {"total_size": int(size) | float(size)}} if 0 < size < 2**63:
            return int(size)
    return None
