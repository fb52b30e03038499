"""Decides from a request's tools which calls are parsed, and which grammar constrains them."""

from collections.abc import Mapping
from typing import NamedTuple

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.checks import WholeSchema
from lockstep.frontend.grammar.schema import Schema, WorkBudget
from lockstep.frontend.protocol.request import Conversation, ToolChoice
from lockstep.frontend.tools.base import CallRules, ToolFormat
from lockstep.frontend.tools.grammar import calls_only, text_and_calls
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
ANSWER = "@answer"


class OutputPlan(NamedTuple):
    grammar: str | None
    # If this is set too, it is the grammar of the whole output, in which `grammar` is `ANSWER`.
    frame: str | None = None
    call_rules: CallRules | None = None  # None if no tool may be called.
    tool_schemas: Mapping[str, WholeSchema] = {}  # Of the tools whose calls must fit them.


def callable_tools(conversation: Conversation) -> dict[str, Signature]:
    """Return the tools that `tool_choice` lets the model call."""
    tools, choice = {tool.name: tool for tool in conversation.tools}, conversation.tool_choice
    if len(tools) < len(conversation.tools):
        raise ApiError("Two tools have the same name.", param="tools")
    names = list(tools) if choice.names is None else choice.names
    if choice.mode == "none" or (choice.mode == "auto" and not names):
        return {}
    if not names or not tools.keys() >= set(names):
        raise ApiError("`tool_choice` asks for a tool that is not in `tools`.", param="tool_choice")
    budget = WorkBudget()
    return {
        tool.name: Signature(
            Schema(tool.parameters or NO_ARGUMENTS, bool(tool.strict), budget), tool.text_key
        )
        for tool in map(tools.__getitem__, dict.fromkeys(names))
    }


def promised_schemas(tools: dict[str, Signature], choice: ToolChoice) -> dict[str, WholeSchema]:
    """Return the schemas that a call is promised to fit: all if one is required, or the strict."""
    return {
        name: WholeSchema.of(tool.schema)
        for name, tool in tools.items()
        if tool.schema.strict or choice.mode == "required"
    }


def plan_output(
    conversation: Conversation, answer_grammar: str | None, tool_format: ToolFormat, rules: Rules
) -> OutputPlan:
    """`answer_grammar` is the structured output that the request asks for, if any."""
    signatures, choice = callable_tools(conversation), conversation.tool_choice
    if not signatures:
        return OutputPlan(answer_grammar)
    types = {name: signature.types for name, signature in signatures.items()}
    arguments = tool_format, signatures, choice.parallel, rules
    constrained = CallRules(types, choice.parallel, by_grammar=True)
    schemas = promised_schemas(signatures, choice)
    if choice.mode == "required":
        return OutputPlan(rules.source(calls_only(*arguments)), None, constrained, schemas)
    if answer_grammar is not None:
        either = rules.source(f"{ANSWER} | {calls_only(*arguments)}")
        return OutputPlan(answer_grammar, either, constrained._replace(only_at_start=True), schemas)
    if schemas:
        return OutputPlan(rules.source(text_and_calls(*arguments)), None, constrained, schemas)
    return OutputPlan(None, None, CallRules(types, choice.parallel))
