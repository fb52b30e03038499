"""The record that fixes what a server answers. It is made once, when the first ranks have loaded.

The front end keeps it, and hands it to ranks that restart, which then read no config again. Only a
weight update changes it.
"""

import hashlib
import json

import msgspec

from lockstep.ranks.options import Options
from lockstep.scheduler.commands import WeightSource

# The options that make another model of the same files, and those that only change its answers.
MODEL_OPTIONS = ("hf_overrides", "dtype", "quantization", "ssm_h_dtype")
ANSWER_OPTIONS = ("logprobs_mode", "content_loop_watchdog")


def digest(value: object) -> str:
    """Return a short hash of JSON values, in whatever order their keys stand."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


class TextDigests(msgspec.Struct, frozen=True):
    """What the front end has read, which it never reads again."""

    tokenizer: str = ""
    template: str = ""
    settings: str = ""  # The defaults of requests, and how answers are parsed.


class ModelFiles(msgspec.Struct, frozen=True):
    """What a checkpoint has apart from its weights and its tokenizer."""

    configs: dict[str, bytes]  # By the file's name.
    commit: str | None  # None if it was given as a folder.


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    release: str
    kernels: str  # The variant.
    options: Options  # Rank 0's, with the dtype that was chosen.
    model: ModelFiles
    draft_model: ModelFiles | None
    expert_loads: list[list[int]]
    stored: bytes  # Its `StoredTensors`, from which any number of ranks can plan without weights.
    text: TextDigests
    weights: WeightSource

    def model_digest(self) -> str:
        """Identify the model, on any processor. Batch results store this, so it must not change."""
        options, configs = self.options, self.model.configs
        return digest(
            {
                "config": {name: json.loads(text) for name, text in configs.items()},
                "options": {name: getattr(options, name) for name in MODEL_OPTIONS},
                "fp8_cache": options.kv_cache_dtype == "fp8",
                "tokenizer": self.text.tokenizer,
                "template": self.text.template,
                "weights": self.weights.digest,
            }
        )

    def why_bits_may_differ(self) -> str | None:
        """Name the option, if any, under which a prefill may not give an answer's bits again."""
        options = self.options
        if self.kernels.startswith("torch"):
            return "--kernels torch"
        if options.ssm_h_dtype != "f32":
            return f"--ssm-h-dtype {options.ssm_h_dtype}"
        return "--content-loop-watchdog" if options.content_loop_watchdog else None

    def fingerprint(self) -> str:
        """Identify all that an answer depends on, which leaves out ranks, batches and drafts."""
        options = [getattr(self.options, name) for name in ANSWER_OPTIONS]
        parts = [self.model_digest(), self.release, self.kernels, options, self.text.settings]
        return f"fp_{digest(parts)}"
