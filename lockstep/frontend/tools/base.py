"""The interface of a tool-call format, and helpers for parsing the formats that use tags."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

# Each tool's name, and the JSON schema of its arguments.
Schemas = dict[str, dict[str, Any]]


class Call(NamedTuple):
    """A tool call, with its arguments decoded."""

    name: str
    arguments: dict[str, Any]


class ToolFormat(ABC):
    """How one model family writes tool calls."""

    # Any of these strings starts the calls, which then run to the end of the answer.
    start_markers: tuple[str, ...]
    # The tokenizer may have these as special tokens. Their text is kept even so, for `parse`.
    special_tokens: tuple[str, ...]

    @abstractmethod
    def parse(self, text: str, schemas: Schemas) -> list[Call]:
        """Return the calls in `text`, which begins with a start marker, or raise ValueError."""

    @abstractmethod
    def render(self, calls: list[Call]) -> str:
        """Write earlier calls as the model would, for a chat template that ignores them."""

    @abstractmethod
    def grammar(self, schemas: Schemas, parallel: bool, token_rule: Callable[[str], str]) -> str:
        """Return a Lark grammar that allows one call, or with `parallel` one or more.

        `token_rule` gives the Lark expression for one of `special_tokens`.
        """


def split_tagged_calls(text: str) -> list[str]:
    """Return the text between each <tool_call> and its </tool_call>."""
    *closed, rest = text.split("</tool_call>")
    if "<tool_call>" in rest:
        raise ValueError("the last call is not closed")
    return [call.partition("<tool_call>")[2] for call in closed]


def split_elements(text: str, closing_tag: str, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """Split `text` into matches of `pattern`, each followed by `closing_tag`.

    Raises ValueError if the text holds anything else.
    """
    *parts, rest = text.split(closing_tag)
    matches = [match for part in parts if (match := pattern.fullmatch(part))]
    if rest.strip() or len(matches) < len(parts):
        raise ValueError(f"what comes before {closing_tag} is malformed")
    return matches
