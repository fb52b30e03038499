"""Gives gpt-oss's chat template its messages, tools and effort in the only form that it takes."""

import json
from typing import Any

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.renderers import Renderer

# The model knows only low, medium and high.
NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class HarmonyRenderer:
    def __init__(self, template: Renderer) -> None:
        self._template = template
        self.reserved_names = template.reserved_names

    def reads(self, name: str) -> bool:
        return self._template.reads(name)

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        variables: Json,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
    ) -> str:
        is_off = variables.get("enable_thinking") is False
        if effort := "none" if is_off else variables.get("reasoning_effort"):
            variables = variables | {"reasoning_effort": NEAREST_EFFORTS.get(effort, effort)}
        return self._template.render(
            list(map(_message, messages)),
            [tool | {"function": _function(tool["function"])} for tool in tools],
            variables,
            add_generation_prompt,
            continue_final_message,
        )


def _message(message: Json) -> Json:
    """Reasoning is called `thinking`. Beside a call, the template takes it or content, not both."""
    parts = [message.get("reasoning_content")]
    if "tool_calls" in message:
        parts, message = [*parts, message["content"]], message | {"content": ""}
    thinking = "\n\n".join(filter(None, parts))
    return message | {"thinking": thinking} if thinking else message


def _function(function: Json) -> Json:
    """The template needs a description."""
    parameters = function.get("parameters", {})
    if isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {k: _property(v) for k, v in properties.items()}}
    return {"description": ""} | function | {"parameters": parameters}


def _property(schema: Any) -> Any:
    """The template adds the default of a choice to a string, whatever its type."""
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
