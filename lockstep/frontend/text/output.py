"""Turns the tokens of one choice into reasoning, text and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lockstep.frontend.openai.schema import GenerationRequest
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.detokenizer import Detokenizer, StopStrings
from lockstep.frontend.tools.parser import ToolCallParser
from scheduler.reasoning import ReasoningStage, initial_reasoning_state
from scheduler.request import Request, RequestOutput, TokenLogprobs


@dataclass(slots=True)
class Delta:
    """What one step has added to a choice.

    After a stop string, the text, token ids, log-probabilities and usage all end at the same token.
    """

    index: int
    first: bool  # Whether this is the choice's first delta.
    text: str = ""
    reasoning: str = ""
    tool_calls: list[tuple[str, str]] = field(default_factory=list)  # Names and JSON arguments.
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None
    # If the loop detector has cut the answer back, this many tokens remain and the caller must
    # call `OutputProcessor.rewind`. That never happens to a streamed request.
    rewound_to: int | None = None

    def extend(self, later: "Delta") -> None:
        """Append a later delta of the same choice to this one."""
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


class OutputProcessor:
    """Detokenizes one choice, applies its stop strings, and separates reasoning and tool calls.

    It takes one token at a time, so the result does not depend on how many tokens each step gave.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        body: GenerationRequest,
        model: ServedModel,
        new_tool_parser: Callable[[], ToolCallParser] | None,
    ) -> None:
        self.index = index
        self.request = request
        self.cached_tokens = 0
        self._body = body
        self._prompt_only = body.max_tokens == 0
        self._new_tool_parser = new_tool_parser
        tokenizer = model.tokenizer
        # The tool parser needs the text of these tokens, even where decoding would skip them.
        special_tokens = model.tool_format.special_tokens if new_tool_parser else ()
        self._tool_token_texts = {tokenizer.added_token(text): text for text in special_tokens}
        self._decode = partial(tokenizer.decode, keep_special=not body.skip_special_tokens)
        self._reset()

    def _reset(self) -> None:
        sampling = self.request.sampling
        self.num_generated = 0
        self.reasoning_state = initial_reasoning_state(sampling.reasoning)
        self._tool_parser = self._new_tool_parser() if self._new_tool_parser else None
        self._detokenizer = Detokenizer(self._decode)
        self._stops = StopStrings(self._body.stops)
        # White space that only sets off the reasoning or a tool call is not part of the answer.
        self._strip_leading_space = bool(
            self._tool_parser or (sampling.reasoning and sampling.grammar is None)
        )

    def process(self, output: RequestOutput) -> Delta:
        """Take one step's output for this choice, and return what it adds to the response."""
        delta = Delta(self.index, not self.num_generated, prompt_logprobs=output.prompt_logprobs)
        self.cached_tokens = output.cached_tokens
        for token in () if self._prompt_only else output.tokens:
            delta.tokens.append(token)
            self._add_token(token, delta)
            if self._stops.stopped:
                break
        delta.logprobs = output.logprobs[: len(delta.tokens)]
        if output.finish_reason and not self._stops.stopped:
            self._flush(delta)
            self._add_answer_text(self._stops.pending, delta)
        delta.finish_reason = "stop" if self._stops.stopped else output.finish_reason
        if self._prompt_only:
            delta.finish_reason = "length"
        if delta.finish_reason and self._tool_parser:
            rest, delta.tool_calls = self._tool_parser.finish()
            delta.text += rest
            if delta.tool_calls and delta.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        delta.rewound_to = None if delta.finish_reason else output.rewound_to
        return delta

    def rewind(self, so_far: Delta, num_tokens: int) -> Delta:
        """Start again from the first `num_tokens` of `so_far`, and return what replaces it."""
        self._reset()
        output = RequestOutput(
            self.request.id,
            so_far.tokens[:num_tokens],
            self.cached_tokens,
            logprobs=so_far.logprobs,
            prompt_logprobs=so_far.prompt_logprobs,
        )
        return self.process(output)

    def _add_token(self, token: int, delta: Delta) -> None:
        self.num_generated += 1
        reasoning, before = self.request.sampling.reasoning, self.reasoning_state
        after = reasoning.advance(before, token) if reasoning else before
        if (after.stage is ReasoningStage.THINKING) != (before.stage is ReasoningStage.THINKING):
            self._flush(delta)  # The token starts or ends the reasoning, and is not shown.
        elif token in self._tool_token_texts:
            self._flush(delta, self._tool_token_texts[token])
        elif token not in self.request.stop_tokens:
            self._add_text(self._detokenizer.push(token), delta)
        self.reasoning_state = after

    def _flush(self, delta: Delta, suffix: str = "") -> None:
        """Add any text that the detokenizer is holding back, followed by `suffix`."""
        self._add_text(self._detokenizer.pending_text() + suffix, delta)
        self._detokenizer = Detokenizer(self._decode)

    def _add_text(self, text: str, delta: Delta) -> None:
        """Add text to the reasoning or the answer. Stop strings apply to the answer alone."""
        if self.reasoning_state.stage is ReasoningStage.THINKING:
            delta.reasoning += text
        elif self.num_generated < self.request.sampling.min_tokens:
            self._add_answer_text(text, delta)
        else:
            self._add_answer_text(self._stops.push(text), delta)

    def _add_answer_text(self, text: str, delta: Delta) -> None:
        if self._strip_leading_space:
            text = text.lstrip()
            self._strip_leading_space = not text
        delta.text += self._tool_parser.push(text) if self._tool_parser else text
