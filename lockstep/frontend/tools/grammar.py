"""The grammars that make a model's tool calls fit their schemas."""

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.tools.base import ToolFormat
from lockstep.frontend.tools.rules import GAP, Rules
from lockstep.frontend.tools.signature import Signature


def calls_only(
    tool_format: ToolFormat, tools: dict[str, Signature], parallel: bool, rules: Rules
) -> str:
    """Return the expression for an answer that is one call, or with `parallel` one or more."""
    markers = rules.one_of(map(rules.token, tool_format.markers))
    before = literal(tool_format.before_marker) if tool_format.before_marker else ""
    if tool_format.optional_token:
        before = f"{rules.token(tool_format.optional_token)}? {before}"
    block = f"{GAP} {before} {markers} {tool_format.block_rule(tools, parallel, rules)}"
    return f"({block})+" if parallel and tool_format.one_call_per_block else block


def text_and_calls(
    tool_format: ToolFormat, tools: dict[str, Signature], parallel: bool, rules: Rules
) -> str:
    """Return the expression for any answer in which each call fits its schema."""
    loose, before = tool_format.loose_starts, tool_format.before_marker
    openings = [rules.text_through(before + marker, *loose) for marker in tool_format.markers]
    for marker in filter(rules.has_token, tool_format.markers):
        openings.append(f"{rules.text_without(*loose, then=before)} {rules.token(marker)}")
    if (token := tool_format.optional_token) and rules.has_token(token):
        text = rules.text_without(*loose, *tool_format.markers)
        openings += (f"{text} {rules.token(token)} {literal(m)}" for m in tool_format.markers)
    block = f"{rules.one_of(openings)} {tool_format.block_rule(tools, parallel, rules)}"
    text = rules.text_without(*loose)
    return f"({block})* {text}" if parallel else f"{block} | {text}"
