"""The two ways from messages to a prompt's text: a Jinja template, or a family's own encoding."""

import inspect
from collections.abc import Iterator
from typing import Any, Protocol

from jinja2.utils import Namespace

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text import typescript_tools


class Renderer(Protocol):
    """Renders messages and tools, given in the form that chat templates expect."""

    reserved_names: set[str]  # These cannot be the names of variables.

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        """Return the prompt's text. It may raise any exception, as a template can."""

    def reads(self, name: str) -> bool:
        """Return whether it mentions a variable or a message's field of this name."""


class JinjaRenderer:
    """Transformers runs the template in Jinja's immutable sandbox."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._apply = hf_tokenizer.apply_chat_template
        self._source = str(hf_tokenizer.chat_template)
        # A variable with one of these names would not reach the template. It would set an option
        # of transformers, or even replace the template.
        parameters = inspect.signature(self._apply).parameters
        self.reserved_names = {*parameters, "self", "messages", "conversations"} - {"documents"}

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        supplied: Json = {}
        if self.reads(".append("):
            supplied["namespace"] = _namespace_with_own_lists
        if tools and self.reads(typescript_tools.VARIABLE):
            supplied[typescript_tools.VARIABLE] = typescript_tools.declare_tools(tools)
        text = self._apply(
            messages,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tokenize=False,
            **supplied | variables,
        )
        return str(text)

    def reads(self, name: str) -> bool:
        return name in self._source


class _OwnList:
    """A list that a template has made itself, and may change. The sandbox forbids that of a `list`.

    Some of Kimi's templates keep the ids of calls in one.
    """

    def __init__(self) -> None:
        self._items: list[Any] = []
        self.append, self.pop = self._items.append, self._items.pop

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __add__(self, other: list[Any]) -> list[Any]:
        return self._items + other


def _namespace_with_own_lists(*given: Any, **values: Any) -> Namespace:
    return Namespace(*given, **{k: _OwnList() if v == [] else v for k, v in values.items()})
