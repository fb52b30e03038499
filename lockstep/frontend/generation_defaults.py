"""Turns generation_config.json into the defaults of requests. No setting is passed over."""

from typing import Any, NamedTuple

import msgspec

from lockstep.config import FrontendConfig
from lockstep.frontend.protocol.options import GenerationOptions, Json

# Each of these is the default of the request's parameter of the same name.
PARAMETERS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "bad_words_ids",
)  # fmt: skip
# transformers' other ways to change an answer, each with the value that asks for nothing.
UNSUPPORTED: Json = {
    "begin_suppress_tokens": [], "sequence_bias": [], "force_words_ids": [], "constraints": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "min_length": 0, "min_new_tokens": 0,
    "no_repeat_ngram_size": 0, "num_beams": 1, "penalty_alpha": 0, "dola_layers": None,
    "typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0, "guidance_scale": 1,
    "exponential_decay_length_penalty": None, "token_healing": False, "watermarking_config": None,
}  # fmt: skip


class GenerationDefaults(NamedTuple):
    parameters: Json
    max_tokens: int | None  # For a chat that gives none.
    max_tokens_limit: int | None  # For every request, as vLLM takes an override of the above.

    @classmethod
    def read(cls, generation_config: Json, config: FrontendConfig) -> "GenerationDefaults":
        stored = generation_config if config.generation_config == "auto" else {}
        overrides = config.override_generation_config
        for key, neutral in UNSUPPORTED.items():
            if stored.get(key, neutral) != neutral:
                raise ValueError(
                    f"generation_config.json sets {key}, which is not supported. To serve the "
                    "model without that file's defaults, give --generation-config vllm"
                )
        greedy = {"temperature": 0} if stored.get("do_sample") is False else {}
        values = stored | greedy | overrides
        parameters = {key: values[key] for key in PARAMETERS if key in values}
        max_tokens = values.get("max_new_tokens")
        try:
            if suppressed := msgspec.convert(stored.get("suppress_tokens", []), list[int]):
                banned: Any = parameters.get("bad_words_ids", [])
                parameters["bad_words_ids"] = [*banned, *([token] for token in suppressed)]
            if stops := stored.get("stop_strings"):
                parameters["stop"] = stops
            msgspec.convert(parameters | {"max_tokens": max_tokens}, GenerationOptions)
        except (msgspec.ValidationError, TypeError) as error:
            source = "generation_config.json" + (" or its override" if overrides else "")
            raise ValueError(f"{source} has a bad default: {error}") from None
        return cls(parameters, max_tokens, overrides.get("max_new_tokens"))
