"""What a family's way of writing tool calls must provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

# Each tool's name, and the JSON schema of its arguments.
Schemas = dict[str, dict[str, Any]]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Format(ABC):
    openers: tuple[str, ...]  # Any of these begins the calls, which last to the answer's end.
    markup: tuple[str, ...]  # Where these are special tokens, their text is still needed.

    @abstractmethod
    def read(self, text: str, schemas: Schemas) -> list[Call]:
        """The calls in `text`, which begins with an opener. Raises ValueError if it has none."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """Earlier calls, for a chat template that does not know of them."""

    @abstractmethod
    def grammar(self, schemas: Schemas, several: bool, token: Callable[[str], str]) -> str:
        """Lark that allows only calls. `token` gives the expression for a piece of markup."""


def tagged_calls(text: str) -> list[str]:
    """What stands between each <tool_call> and its </tool_call>."""
    *closed, rest = text.split("</tool_call>")
    if "<tool_call>" in rest:
        raise ValueError("the last call is not closed")
    return [call.partition("<tool_call>")[2] for call in closed]


def elements(text: str, closer: str, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """`text` must be nothing but matches of `pattern`, each followed by `closer`."""
    *parts, rest = text.split(closer)
    matches = [match for part in parts if (match := pattern.fullmatch(part))]
    if rest.strip() or len(matches) < len(parts):
        raise ValueError(f"what comes before {closer} is malformed")
    return matches
