"""The two ways from messages to a prompt's text: a Jinja template, or a family's own encoding."""

import inspect
import re
from typing import Protocol

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text import typescript_tools

APPEND = re.compile(r"set _ = (?P<list>\w+\.\w+)\.append\((?P<item>\w+)\)(?= -?%})")
POP = re.compile(r"set (?P<name>\w+) = (?P<list>\w+\.\w+)\.pop\(0\)(?= -?%})")


class Renderer(Protocol):
    """Renders messages and tools, given in the form that chat templates expect."""

    reserved_names: set[str]  # These cannot be the names of variables.
    source: str  # What it has taken from the checkpoint or the options.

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

    def __init__(self, templates: dict[str, str], named_tokens: dict[str, str]) -> None:
        """`templates` are by name. Any "tool_use" is for a conversation that has tools."""
        # It needs no vocabulary to render text.
        runner = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **named_tokens)
        runner.chat_template = {name: _without_mutation(text) for name, text in templates.items()}
        self._apply = runner.apply_chat_template
        self.source = "\n".join(templates.values())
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
        return name in self.source


def _without_mutation(source: str) -> str:
    """Rewrite changes to a list in a namespace, which the sandbox forbids, as assignments.

    Some of Kimi's templates keep the ids of calls in such a list.
    """
    source = APPEND.sub(r"set \g<list> = \g<list> + [\g<item>]", source)
    return POP.sub(r"set \g<name> = \g<list>[0] %}{% set \g<list> = \g<list>[1:]", source)
