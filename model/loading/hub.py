"""Finds a model's files, and downloads them if it is given as a Hugging Face hub id."""

import errno
import glob
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from lockstep.model.errors import ModelError
from lockstep.model.loading.checkpoint import INDEX_FILE, SINGLE_FILE, all_shards

# These are whole names because the hub's `*` matches subfolders too, and those may hold anything.
CONFIG_FILES = [
    "config.json",
    "hf_quant_config.json",
    "adapter_config.json",
    INDEX_FILE,
]
CONFIG_AND_TOKENIZER_FILES = [
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    # These hold the pattern by which tiktoken splits text, and the instructions in DeepSeek's
    # prompts. They are read as text, and never run.
    "tokenization_*.py",
    "encoding/encoding_dsv32.py",
    "encoding/encoding_dsv4.py",
]
SIZE_REQUESTS = 8  # How many files' sizes are asked for at once.
# A download that has written nothing for this long is not running, here or on another host.
ABANDONED_SECONDS = 600


def is_folder(model: str) -> bool:
    """Return whether the model is given as a folder, rather than as a hub id."""
    return Path(model).expanduser().is_dir()


def fetch_config_files(
    model: str,
    revision: str | None = None,
    cache: str | None = None,
    files: list[str] = CONFIG_AND_TOKENIZER_FILES,
) -> Path:
    """Return the model's folder, after downloading `files` into it if the model is on the hub.

    The weights come later, so that a model which is refused costs no long download.
    """
    if is_folder(model):
        if revision:
            raise ModelError(f"--revision is for a hub id, but {model} is a folder.")
        return Path(model).expanduser().resolve()
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise ModelError(f"The model folder {model} does not exist.") from None
    with _explained(f"{model} is not a folder here, and fetching it from the Hugging Face hub"):
        return Path(
            snapshot_download(model, allow_patterns=files, revision=revision, cache_dir=cache)
        )


def commit_of(folder: Path) -> str:
    """Return the commit of a folder in the hub's cache, which names each snapshot after it."""
    return folder.name


@dataclass(frozen=True)
class Download:
    """Shards to fetch into a folder of the hub's cache, from the same commit as its config."""

    model: str
    folder: Path
    cache: str | None
    shards: list[str]
    new_bytes: int  # Without the shards that the cache holds for another commit.

    def run(self) -> None:
        """Fetch the shards, with a progress bar. Those that are complete survive a failure."""
        with _explained(f"Downloading the weights of {self.model} into {self.folder}"):
            snapshot_download(
                self.model,
                allow_patterns=[glob.escape(shard) for shard in self.shards],
                revision=commit_of(self.folder),
                cache_dir=self.cache,
            )


def prepare_download(model: str, folder: Path, cache: str | None, shards: list[str]) -> Download:
    """Ask the hub for the sizes of shards that `folder` lacks, and clear away abandoned parts."""

    def new_bytes(shard: str) -> int | None:
        try:
            file = hf_hub_download(
                model, shard, revision=commit_of(folder), cache_dir=cache, dry_run=True
            )
        except RemoteEntryNotFoundError:
            return None
        return 0 if file.is_cached else file.file_size or 0

    action = f"The cache {folder} lacks {shards[0]}, and fetching it from the Hugging Face hub"
    with _explained(action), ThreadPoolExecutor(SIZE_REQUESTS) as pool:
        sizes = dict(zip(shards, pool.map(new_bytes, shards), strict=True))
        absent = [shard for shard, size in sizes.items() if size is None]
        # Some repositories keep the index of the model that they were converted from.
        if absent and SINGLE_FILE not in all_shards(folder):
            single = new_bytes(SINGLE_FILE)
            if single is not None:
                sizes, absent = {SINGLE_FILE: single}, []
    if absent and not (folder / INDEX_FILE).exists():
        raise ModelError(f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE} on the hub.")
    if absent:
        raise ModelError(f"The index of {model} names {absent[0]}, which is not on the hub.")
    _remove_abandoned_parts(folder)
    return Download(model, folder, cache, list(sizes), sum(filter(None, sizes.values())))


def fetch_weights(model: str, folder: Path, cache: str | None = None) -> None:
    """Download all the shards that `folder` lacks, if the model is on the hub."""
    missing = [shard for shard in all_shards(folder) if not (folder / shard).exists()]
    if missing and not is_folder(model):
        prepare_download(model, folder, cache, missing).run()


def _remove_abandoned_parts(folder: Path) -> None:
    """Delete what killed downloads left. Each has a name of its own, so none is ever resumed."""
    for part in folder.parent.with_name("blobs").glob("*.*.incomplete"):
        with suppress(OSError):  # Another host may get there first.
            if time.time() - part.stat().st_mtime > ABANDONED_SECONDS:
                part.unlink()


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Turn any error of the hub's into one that says that `action` failed, and why."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The hub's errors have no common base across its HTTP clients.
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason += ". Make room there, or give --download-dir a folder on a larger disk."
        raise ModelError(f"{action} failed: {reason}") from None
