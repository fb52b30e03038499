"""Copies of a model in the formats that only a checkpoint can have: FP8, MXFP4 and NVFP4."""

import hashlib
import tempfile
from importlib.util import find_spec
from pathlib import Path

from lockstep.bench.client import BenchError
from lockstep.bench.context import BenchContext
from lockstep.model.loading import hub
from lockstep.model.loading.config import read_config
from lockstep.model.loading.shard_file import sample_digest
from lockstep.model.quantization.rounding import ON_LOAD_FORMATS

# compressed-tensors' name for each format's scheme.
PRESETS = {"fp8": "FP8_BLOCK", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}
AS_STORED = "stored"
FORMATS = (AS_STORED, *ON_LOAD_FORMATS, *PRESETS)


def in_format(bench: BenchContext, weight_format: str) -> tuple[str, str | None]:
    """Return the model, and the value of --quantization, that give weights in that format."""
    if weight_format == AS_STORED:
        return bench.model, None
    if weight_format in ON_LOAD_FORMATS:
        return bench.model, weight_format
    store = bench.packed_dir or Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
    return str(packed_copy(bench.model, weight_format, store)), None


def packed_copy(model: str, weight_format: str, store: Path) -> Path:
    """Return the folder in `store` of the model in that format, and pack it if it is not there."""
    source = hub.fetch_config_files(model)
    if read_config(source, 1).quantization_config:
        raise BenchError(f"{model} is quantised already, so it cannot be packed in {weight_format}")
    hub.fetch_weights(model, source)
    folder = store / f"{weight_format}-{_digest(source)}"
    if folder.is_dir():
        return folder
    if not find_spec("compressed_tensors"):
        raise BenchError(
            f"packing {weight_format} needs compressed-tensors: pip install compressed-tensors"
        )
    from compressed_tensors.quantization import preset_name_to_scheme

    from lockstep.bench.compress import compress

    scheme = preset_name_to_scheme(PRESETS[weight_format], ["Linear"]).model_dump(exclude_none=True)
    recipe = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    store.mkdir(parents=True, exist_ok=True)
    # The copy gets its name only when it is whole, so that a run which is stopped leaves none.
    with tempfile.TemporaryDirectory(dir=store) as scratch:
        unfinished = Path(scratch, "packed")
        compress(source, unfinished, None, recipe)
        unfinished.rename(folder)
    return folder


def _digest(source: Path) -> str:
    """Hash the config and samples of the weights, so that each model has copies of its own."""
    files = [source / "config.json", *sorted(source.glob("*.safetensors"))]
    return hashlib.sha256("".join(map(sample_digest, files)).encode()).hexdigest()[:16]
