"""What the front end needs to know of the model: its tokens, defaults and formats."""

import json
from pathlib import Path
from typing import Any

import msgspec

from lockstep.config import Habits
from lockstep.frontend.openai.schema import Parameters
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools import FORMATS, USUAL_FORMATS

DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
THINKING_MARKERS = ("<think>", "</think>")


class Profile:
    def __init__(self, folder: Path, habits: Habits) -> None:
        config, generation = _read(folder / "config.json"), _read(folder / "generation_config.json")
        self.names = habits.served_model_name
        self.force_greedy = habits.force_greedy
        self.tokenizer = Tokenizer(folder, habits.chat_template)
        self.sentence_end_tokens = (
            self.tokenizer.sentence_end_tokens() if habits.content_loop_watchdog else None
        )

        usual = config.get("text_config", {}).get("eos_token_id") or config.get("eos_token_id")
        declared = generation.get("eos_token_id", usual)
        ends = [self.tokenizer.eos_token, *(declared if isinstance(declared, list) else [declared])]
        self.eos_tokens = frozenset(token for token in ends if token is not None)

        self.defaults = {key: generation[key] for key in DEFAULTED if key in generation}
        self.max_new_tokens = generation.get("max_new_tokens")
        try:
            msgspec.convert(self.defaults | {"max_tokens": self.max_new_tokens}, Parameters)
        except msgspec.ValidationError as error:
            raise ValueError(f"generation_config.json has a bad default: {error}") from None

        self.tool_format = FORMATS[habits.tool_call_parser or USUAL_FORMATS[config["model_type"]]]
        opener, closer = map(self.tokenizer.added_token, THINKING_MARKERS)
        self.thinking_markers: tuple[int, int] | None = None
        if habits.reasoning_parser != "none" and opener is not None and closer is not None:
            self.thinking_markers = opener, closer
        elif habits.reasoning_parser not in (None, "none"):
            raise ValueError("--reasoning-parser needs the tokens <think> and </think>")


def _read(path: Path) -> dict[str, Any]:
    values = json.loads(path.read_bytes()) if path.exists() else {}
    return {key: value for key, value in values.items() if value is not None}
