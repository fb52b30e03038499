"""Reads a checkpoint's config files once, so that later changes to them reach no running server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from lockstep.model.errors import ModelError
from lockstep.model.quantization.containers.modelopt import CONFIG_FILE as MODELOPT_FILE

CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"

ConfigFiles = dict[str, bytes]  # By name.


def read_config_files(folder: Path) -> ConfigFiles:
    refuse_adapter(folder)
    names = [CONFIG_FILE, *[MODELOPT_FILE] * (folder / MODELOPT_FILE).exists()]
    try:
        return {name: (folder / name).read_bytes() for name in names}
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None


def refuse_adapter(folder: Path) -> None:
    if (folder / ADAPTER_FILE).exists():
        raise ModelError(
            f"{folder} has an {ADAPTER_FILE}, and LoRA is not supported, so only the base model "
            "would be served. Merge the adapter into the weights, and remove that file."
        )


@contextmanager
def in_a_folder(files: ConfigFiles, origin: Path) -> Iterator[Path]:
    """Give a folder that holds the files, as transformers needs. Errors name `origin` instead."""
    with TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            yield Path(folder)
        except ModelError as error:
            error.args = (str(error).replace(folder, str(origin)),)
            raise
