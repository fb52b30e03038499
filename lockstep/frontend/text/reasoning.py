"""Decides how a chat request may reason."""

from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.request import Conversation
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.control_tokens import unmarked
from lockstep.frontend.text.think_tags import END_THINK, THINK
from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage

# The thinking budget for each effort, where the chat template has no use for the effort itself.
EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}


def reasoning_params(
    conversation: Conversation, prompt: str, model: ServedModel, has_grammar: bool
) -> ReasoningParams | None:
    """Return the request's reasoning settings, or None if the model does not reason."""
    thinking = conversation.thinking
    min_tokens, max_tokens = thinking.min_tokens, thinking.max_tokens
    if (markers := model.reasoning_markers) is None:
        return None
    if max_tokens is not None and min_tokens > max_tokens:
        raise ApiError(
            f"min_thinking_tokens ({min_tokens}) is over thinking_token_budget ({max_tokens})."
        )
    if max_tokens is None and thinking.enabled is False:
        max_tokens = min_tokens  # Some templates have no switch, and always begin to think.
    elif max_tokens is None and thinking.effort in EFFORT_BUDGETS and not model.chat.reads_effort:
        max_tokens = max(EFFORT_BUDGETS[thinking.effort], min_tokens)
    start_token, end_token = map(model.tokenizer.added_token, markers)
    assert start_token is not None and end_token is not None
    return ReasoningParams(
        start_token=start_token,
        end_token=end_token,
        initial_stage=initial_stage(conversation, prompt, markers),
        min_tokens=min_tokens,
        max_tokens=max_tokens,
        only_as_first_token=has_grammar,
        lead_token=None if conversation.continue_final_message else model.reasoning_lead_token,
    )


def open_text_reasoning(conversation: Conversation, prompt: str) -> tuple[str, ReasoningStage]:
    """For tags that are text: return the prompt, and where it leaves the reasoning."""
    thinking = conversation.thinking
    if thinking.min_tokens or thinking.max_tokens:
        raise ApiError(
            f"This model takes no thinking budget, because {END_THINK} is not one token for it."
        )
    stage = initial_stage(conversation, prompt, (THINK, END_THINK))
    if stage is ReasoningStage.THINKING and (thinking.enabled is False or thinking.max_tokens == 0):
        return prompt.rstrip() + END_THINK, ReasoningStage.ANSWERING
    return prompt, stage


def initial_stage(
    conversation: Conversation, prompt: str, markers: tuple[str, str]
) -> ReasoningStage:
    """Return where the prompt leaves the reasoning.

    A marker counts if it is in the message that is continued, or directly before the answer.
    Anywhere else it belongs to an earlier turn, or is a user's text.
    """
    last = conversation.messages[-1]
    begun = last.content if conversation.continue_final_message and last.role == "assistant" else ""
    prompt = unmarked(prompt) if begun else prompt
    start, end = (begun.rfind(marker) for marker in markers)
    if start != end:
        return ReasoningStage.THINKING if start > end else ReasoningStage.ANSWERING
    before = prompt.rstrip().removesuffix(begun.strip()).rstrip()
    if before.endswith(markers[0]):
        return ReasoningStage.THINKING
    return ReasoningStage.ANSWERING if before.endswith(markers) else ReasoningStage.BEFORE
