"""Finds a model's files, and downloads them if it is given as a Hugging Face hub id."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from model.errors import ModelError

# The last holds the instructions in DeepSeek-V4's prompts. It is read as text, and never run.
CONFIG_AND_TOKENIZER_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "encoding/encoding_dsv4.py"]
CONFIG_FILES = ["config.json", "*.index.json"]
WEIGHT_FILES = ["model*.safetensors"]


def fetch_config_files(
    model: str,
    revision: str | None = None,
    cache: str | None = None,
    files: list[str] = CONFIG_AND_TOKENIZER_FILES,
) -> Path:
    """Return the model's folder, after downloading `files` into it if the model is on the hub.

    The weights come later, so that a model which is refused costs no long download.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise ModelError(f"--revision is for a hub id, but {model} is a folder.")
        return path.resolve()
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise ModelError(f"The model folder {model} does not exist.") from None
    return _download(model, files, revision, cache)


def fetch_weights(model: str, folder: Path, cache: str | None = None) -> None:
    """Download the weights into `folder`, from the same commit as its config."""
    if not Path(model).expanduser().is_dir():
        commit = folder.name  # The hub's cache names a snapshot's folder after its commit.
        _download(model, WEIGHT_FILES, commit, cache)


def _download(model: str, patterns: list[str], revision: str | None, cache: str | None) -> Path:
    try:
        return Path(
            snapshot_download(model, allow_patterns=patterns, revision=revision, cache_dir=cache)
        )
    except Exception as error:  # The hub's errors have no common base across its HTTP clients.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{model} is not a folder here, and fetching it from the Hugging Face hub failed: "
            f"{reason}"
        ) from None
