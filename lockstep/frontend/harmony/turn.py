"""Plans an answer in Harmony: where its prompt ends, and what its messages may be.

The ranks know reasoning only as what precedes one token. So where they must limit the reasoning,
or apply a grammar after it, the prompt opens the analysis message, and <|end|> is that token. The
grammar then has the headers of the messages that follow. Otherwise the model writes every header.
"""

from typing import NamedTuple

from lockstep.frontend.grammar.build import literal
from lockstep.frontend.grammar.schema import Schema, WorkBudget
from lockstep.frontend.protocol.request import Conversation
from lockstep.frontend.tools.base import CallRules
from lockstep.frontend.tools.harmony import ASSISTANT, CHANNEL, END, MESSAGE, START, Harmony
from lockstep.frontend.tools.plan import ANSWER, OutputPlan, callable_tools, promised_schemas
from lockstep.frontend.tools.rules import Rules
from lockstep.frontend.tools.signature import Signature


class Turn(NamedTuple):
    plan: OutputPlan
    channel: str | None = None  # That of the message in which the prompt ends, if it ends in one.

    def open(self, prompt: str, conversation: Conversation) -> str:
        """Return the prompt, with the header of that message."""
        if self.channel is None or conversation.continue_final_message:
            return prompt
        return f"{prompt.removesuffix(ASSISTANT)}{ASSISTANT}{CHANNEL}{self.channel}{MESSAGE}"


def plan_turn(
    conversation: Conversation, answer_grammar: str | None, rules: Rules, watches_loops: bool
) -> Turn:
    """`watches_loops` says that the ranks must tell reasoning from the answer in any case."""
    thinking, choice = conversation.thinking, conversation.tool_choice
    tools = callable_tools(conversation)
    calls = CallRules({name: tool.types for name, tool in tools.items()}, choice.parallel)
    plan = OutputPlan(
        answer_grammar, None, calls if tools else None, promised_schemas(tools, choice)
    )
    is_required = choice.mode == "required"
    if conversation.continue_final_message:
        if is_required:
            grammar = rules.source(f"{rules.token(END)} {_call_rule(tools, rules)}")
            return Turn(plan._replace(grammar=grammar), "final")
        return Turn(plan, "final")
    has_budget = thinking.enabled is False or thinking.max_tokens is not None
    if thinking.enabled is False and not (tools or thinking.min_tokens or thinking.max_tokens):
        return Turn(plan, "final")
    limits_calls = bool(plan.tool_schemas)
    forbids_calls = bool(conversation.tools) and not tools
    # Without a grammar, the model could follow a spent budget with a second analysis message.
    if not (answer_grammar or has_budget or limits_calls or forbids_calls):
        return Turn(plan, "analysis" if thinking.min_tokens or watches_loops else None)
    if is_required:
        return Turn(plan._replace(grammar=rules.source(_call_rule(tools, rules))), "analysis")
    if not (answer_grammar or limits_calls):  # The tools' schemas are then not to be enforced.
        tools = dict.fromkeys(tools, Signature(Schema({}, strict=False, budget=WorkBudget())))
    endings = [_call_rule(tools, rules)] if tools else []
    if answer_grammar:
        frame = rules.source(rules.one_of([f"{_header('final', rules)} {ANSWER}", *endings]))
        return Turn(plan._replace(frame=frame), "analysis")
    text = rules.text_without()
    preamble = f"({_header('commentary', rules)} {text} {rules.token(END)})?" if tools else ""
    ending = rules.one_of([f"{_header('final', rules)} {text}", *endings])
    return Turn(plan._replace(grammar=rules.source(f"{preamble} {ending}")), "analysis")


def _header(channel: str, rules: Rules) -> str:
    start, before_channel, message = map(rules.token, (START, CHANNEL, MESSAGE))
    return f'{start} "assistant" {before_channel} {literal(channel)} {message}'


def _call_rule(tools: dict[str, Signature], rules: Rules) -> str:
    return f"{rules.token(START)} {Harmony().block_rule(tools, False, rules)}"
