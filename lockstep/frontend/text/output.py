"""One choice, from tokens to reasoning, text and calls. It reads one token at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lockstep.frontend.openai.schema import Parameters
from lockstep.frontend.served_model import Profile
from lockstep.frontend.text.detokenizer import Detokenizer, StopStrings
from lockstep.frontend.tools.parser import CallReader
from scheduler.reasoning import ReasoningStage, initial_reasoning_state
from scheduler.request import Request, RequestOutput, TokenLogprobs


@dataclass(slots=True)
class Delta:
    """What a step added to a choice. Text, token ids, scores and usage end at the same token."""

    index: int
    first: bool
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenLogprobs] = field(default_factory=list)
    prompt_scores: list[TokenLogprobs] = field(default_factory=list)
    finish: str | None = None
    rewound_to: int | None = None  # If so, see `Choice.reread`. It never is on a stream.

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.tokens += later.tokens
        self.scores += later.scores
        self.finish = later.finish


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        body: Parameters,
        profile: Profile,
        new_reader: Callable[[], CallReader] | None,
    ) -> None:
        self.index = index
        self.request = request
        self.cached_tokens = 0
        self.finish: str | None = None
        self._body = body
        self._silent = body.max_tokens == 0  # Only its prompt is wanted.
        self._new_reader = new_reader
        tokenizer = profile.tokenizer
        markup = profile.tool_format.markup if new_reader else ()
        self._markup = {tokenizer.added_token(text): text for text in markup}
        self._decode = partial(tokenizer.decode, special=not body.skip_special_tokens)
        self._begin()

    def _begin(self) -> None:
        sampling = self.request.sampling
        self.generated = 0
        self.thought = initial_reasoning_state(sampling.reasoning)
        self._calls = self._new_reader() if self._new_reader else None
        self._detokenizer = Detokenizer(self._decode)
        self._stops = StopStrings(self._body.stops)
        # White space that sets off thinking or a call is not part of the answer.
        self._trimming = bool(self._calls or (sampling.reasoning and sampling.grammar is None))

    def read(self, output: RequestOutput) -> Delta:
        delta = Delta(self.index, not self.generated, prompt_scores=output.prompt_logprobs)
        self.cached_tokens = output.cached_tokens
        for token in () if self._silent else output.tokens:
            delta.tokens.append(token)
            self._take(token, delta)
            if self._stops.stopped:
                break
        delta.scores = output.logprobs[: len(delta.tokens)]
        if output.finish_reason and not self._stops.stopped:
            self._flush(delta)
            self._answer(self._stops.held, delta)
        delta.finish = "stop" if self._stops.stopped else output.finish_reason
        if self._silent:
            delta.finish = "length"
        if delta.finish and self._calls:
            rest, delta.calls = self._calls.finish()
            delta.text += rest
            if delta.calls and delta.finish == "stop":
                delta.finish = "tool_calls"
        self.finish = delta.finish
        delta.rewound_to = None if delta.finish else output.rewound_to
        return delta

    def reread(self, whole: Delta, count: int) -> Delta:
        """All of the choice so far, once the watchdog has left only `count` tokens of it."""
        self._begin()
        output = RequestOutput(
            self.request.id,
            whole.tokens[:count],
            self.cached_tokens,
            logprobs=whole.scores,
            prompt_logprobs=whole.prompt_scores,
        )
        return self.read(output)

    def _take(self, token: int, delta: Delta) -> None:
        self.generated += 1
        thinking = self.request.sampling.reasoning
        thought = thinking.advance(self.thought, token) if thinking else self.thought
        if (thought.stage is ReasoningStage.THINKING) != (
            self.thought.stage is ReasoningStage.THINKING
        ):
            self._flush(delta)
        elif token in self._markup:
            self._flush(delta, self._markup[token])
        elif token not in self.request.stop_tokens:
            self._write(self._detokenizer.push(token), delta)
        self.thought = thought

    def _flush(self, delta: Delta, more: str = "") -> None:
        self._write(self._detokenizer.rest() + more, delta)
        self._detokenizer = Detokenizer(self._decode)

    def _write(self, text: str, delta: Delta) -> None:
        if self.thought.stage is ReasoningStage.THINKING:
            delta.reasoning += text
        elif self.generated < self.request.sampling.min_tokens:
            self._answer(text, delta)
        else:
            self._answer(self._stops.push(text), delta)

    def _answer(self, text: str, delta: Delta) -> None:
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        delta.text += self._calls.push(text) if self._calls else text
