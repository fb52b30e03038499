"""Turns the tokens of one choice into events: reasoning, text and tool calls."""

from functools import reduce
from typing import NamedTuple

from lockstep.frontend.grammar.checks import SchemaChecks
from lockstep.frontend.harmony.channels import Channels, Header
from lockstep.frontend.protocol.events import (
    CallEnd,
    CallStart,
    Delta,
    Event,
    Finish,
    Reasoning,
    Text,
    append_event,
)
from lockstep.frontend.text.detokenizer import Detokenizer
from lockstep.frontend.text.stop_strings import HiddenStops, StopStrings
from lockstep.frontend.text.think_tags import END_THINK, THINK, ThinkTags
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.tools.base import CallRules, ToolFormat
from lockstep.frontend.tools.harmony import call_header
from lockstep.frontend.tools.parser import ReasoningCalls, ToolCallParser
from lockstep.scheduler.reasoning import ReasoningStage, initial_reasoning_state
from lockstep.scheduler.request import Request, RequestOutput


class OutputSettings(NamedTuple):
    """How all choices of a request are read."""

    tokenizer: Tokenizer
    stops: HiddenStops
    include_stop: bool
    keep_special: bool
    prompt_only: bool  # The ranks always generate a token, which such a request does not want.
    tool_format: ToolFormat
    stop_token_ids: frozenset[int] = frozenset()  # The request's own, without the model's.
    call_rules: CallRules | None = None  # None if no tool may be called.
    returns_reasoning: bool = True
    # Whether blank lines at the start, and after the reasoning, only set the answer off.
    trims_start: bool = False
    trims_after_reasoning: bool = False
    starts_turn: bool = False  # Whether the answer is free text that begins a chat's message.
    has_channels: bool = False  # Whether the answer is a series of Harmony's messages.
    starts_in_header: bool = False  # Whether, after any reasoning, one of their headers is due.
    # Where the prompt leaves the reasoning, if its tags are ordinary text.
    text_reasoning: ReasoningStage | None = None
    reasons_in_answer: bool = False  # Whether the reasoning stays in the text, with its tags.
    schemas: SchemaChecks | None = None  # None if no grammar follows a schema.


class OutputProcessor:
    """Detokenizes one choice, applies its stop strings, and separates reasoning and tool calls.

    It takes one token at a time, so the result does not depend on how many tokens each step gave.
    """

    def __init__(self, index: int, request: Request, settings: OutputSettings) -> None:
        self.index = index
        self.request = request
        self.settings = settings
        self.cached_tokens = 0
        # The tool parser needs the text of these tokens, even where decoding would skip them.
        special_tokens = settings.tool_format.special_tokens if settings.call_rules else ()
        special_tokens = () if settings.has_channels else special_tokens
        self._tool_token_texts = {settings.tokenizer.added_token(t): t for t in special_tokens}
        looks_at_text = settings.stops.stops or settings.text_reasoning is not None
        self._reads_plainly = not (looks_at_text or settings.has_channels)
        self._reset()

    def _reset(self) -> None:
        settings, sampling = self.settings, self.request.sampling
        self.num_generated = 0
        self.reasoning_state = initial_reasoning_state(sampling.reasoning)
        self._thinking = self.reasoning_state.stage is ReasoningStage.THINKING
        self._tags = None
        if (stage := settings.text_reasoning) is not None:
            self._tags, self._thinking = ThinkTags(stage), stage is ReasoningStage.THINKING
        self._shows_tag = False  # Whether the text has a <think> that is still open.
        self.events: list[Event] = []  # All so far, but only if there are schemas to check.
        self._detokenizer = self.new_detokenizer()
        self._stops = StopStrings(settings.stops.stops)
        # The white space that the answer has begun with. None once the answer is under way.
        self._leading_space = "" if settings.trims_start else None
        self._events: list[Event] = []
        self._calls_complete: list[bool] = []
        self._num_analysis_tokens = 0
        self._channels = None
        if settings.has_channels:
            self._channels = Channels(settings.tokenizer, settings.starts_in_header)
        # The kinds of event that have had text, which a line break sets off from a new message's.
        self._written: set[type[Event]] = set()
        self._tool_parser = self._reasoning_calls = None
        if rules := settings.call_rules:
            self._tool_parser = ToolCallParser(settings.tool_format, rules)
            reasons = sampling.reasoning or self._tags
            if reasons and not (rules.by_grammar or settings.has_channels):
                self._reasoning_calls = ReasoningCalls(settings.tool_format, rules)

    @property
    def num_reasoning_tokens(self) -> int:
        return self.reasoning_state.length + self._num_analysis_tokens

    def new_detokenizer(self) -> Detokenizer:
        """Return one for the start of the answer, where the prompt decides what a space means."""
        settings, prompt = self.settings, self.request.prompt
        tokenizer = settings.tokenizer
        if settings.starts_turn:
            starts_text = not tokenizer.token_bytes(prompt[-1])[-1:].isspace()
        else:
            starts_text = not any(tokenizer.has_text(token, False) for token in reversed(prompt))
            starts_text = starts_text and not self.request.sampling.grammar
        return Detokenizer(tokenizer, settings.keep_special, starts_text)

    def process(self, output: RequestOutput) -> Delta:
        """Take one step's output for this choice, and return what it adds to the response."""
        delta = Delta(self.index, not self.num_generated, prompt_logprobs=output.prompt_logprobs)
        self._events, self.cached_tokens = delta.events, output.cached_tokens
        if self.settings.prompt_only:
            self._emit(Finish("length"))
            return delta
        if self._add_plain_tokens(output.tokens):
            delta.tokens += output.tokens
        else:
            for token in output.tokens:
                delta.tokens.append(token)
                self._add_token(token)
                if self._stops.found:
                    break
        delta.logprobs = output.logprobs[: len(delta.tokens)]
        if self._stops.found or output.finish_reason:
            self._finish(output.finish_reason or "stop", delta.tokens[-1:])
        else:
            delta.rewound_to = output.rewound_to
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

    def _add_plain_tokens(self, tokens: list[int]) -> bool:
        """Do what `_add_token` would, if each token only adds its text. Returns whether it did.

        Nearly all tokens are of this kind, and it takes far fewer Python calls.
        """
        if not (self._reads_plainly and self.request.stop_tokens.isdisjoint(tokens)):
            return False
        if not (texts := self._detokenizer.whole_texts(tokens)):
            return False
        if reasoning := self.request.sampling.reasoning:
            markers = reasoning.start_token, reasoning.end_token
            if self._is_lead_token() or any(marker in tokens for marker in markers):
                return False
            self.reasoning_state = reduce(reasoning.advance, tokens, self.reasoning_state)
        self.num_generated += len(tokens)
        # What a call's parser makes of bad text may depend on how much of it comes at once.
        is_split = self._tool_parser or self._leading_space is not None
        for text in texts if is_split else ["".join(texts)]:
            self._add_untagged_text(text)
        return True

    def _add_token(self, token: int) -> None:
        self.num_generated += 1
        if self._is_reasoning_marker(token):
            self._flush()
            self._add_hidden_token(token)
            self._pass_reasoning_marker()
        elif self._is_lead_token():
            return
        elif token in self.request.stop_tokens and not self.settings.include_stop:
            self._add_hidden_token(token)
        elif self._channels and self.reasoning_state.stage is not ReasoningStage.THINKING:
            header, tokens = self._channels.push(token)
            self._add_to_message(header, tokens)
            if not tokens:
                self._add_hidden_token(token)
        elif token in self._tool_token_texts:
            self._flush(self._tool_token_texts[token])
        else:
            self._add_content_token(token)

    def _add_content_token(self, token: int) -> None:
        if not self.settings.tokenizer.has_text(token, self.settings.keep_special):
            self._add_hidden_token(token)
        # The ranks count the other kind of reasoning, which two tokens enclose.
        is_counted = self.reasoning_state.stage is ReasoningStage.THINKING
        self._num_analysis_tokens += self._thinking and not is_counted
        self._add_text(self._detokenizer.push(token))

    def _pass_reasoning_marker(self) -> None:
        self._thinking = not self._thinking
        if not self._thinking:
            self._end_reasoning(cut_off=False)

    def _add_to_message(self, header: Header | None, tokens: list[int]) -> None:
        """Add tokens to one of Harmony's messages. A `header` begins a new one."""
        if header:
            self._begin_message(header)
        for token in tokens:
            self._add_content_token(token)

    def _begin_message(self, header: Header) -> None:
        self._flush()
        if self._stops.found:
            return
        self._add_answer_text(self._stops.pending)
        self._stops.pending = ""
        rules, name = self.settings.call_rules, (header.recipient or "").removeprefix("functions.")
        is_call = rules is not None and name in rules.tools
        self._thinking = header.channel == "analysis" and not is_call
        if is_call:
            self._add_answer_text(call_header(name))
            return
        if (Reasoning if self._thinking else Text) in self._written:
            self._add_text("\n")
        if header.recipient:  # A call to no listed tool stays text, as it does in other formats.
            self._add_text(f"to={header.recipient} ")
        elif not (header.is_closed or self._thinking):
            self._leading_space = ""

    def _is_reasoning_marker(self, token: int) -> bool:
        """Advance the reasoning's state, and return whether this token starts or ends it."""
        if not (reasoning := self.request.sampling.reasoning):
            return False
        was_thinking = self.reasoning_state.stage is ReasoningStage.THINKING
        self.reasoning_state = reasoning.advance(self.reasoning_state, token)
        is_thinking = self.reasoning_state.stage is ReasoningStage.THINKING
        if was_thinking:
            return self._thinking and not is_thinking
        # Inside a call's arguments, such as a file to write, the marker is only text.
        return is_thinking and not (self._tool_parser and self._tool_parser.in_call)

    def _is_lead_token(self) -> bool:
        """Return whether the last token was white space that a grammar let precede reasoning."""
        reasoning = self.request.sampling.reasoning
        before = self.reasoning_state.stage is ReasoningStage.BEFORE
        return bool(reasoning and reasoning.only_as_first_token and before)

    def _add_hidden_token(self, token: int) -> None:
        """Let the stop strings see a token that is not shown, if one of them names it."""
        placeholder = self.settings.stops.placeholders.get(token)
        if not placeholder or self.num_generated < self.request.sampling.min_tokens:
            return
        self._flush()
        if not self._thinking or placeholder in self.settings.stops.stops:
            self._add_answer_text(self._stops.push(placeholder))

    def _flush(self, suffix: str = "") -> None:
        """Add any text that the detokenizer is holding back, followed by `suffix`."""
        self._add_text(self._detokenizer.pending_text + suffix)
        self._detokenizer = Detokenizer(self.settings.tokenizer, self.settings.keep_special)

    def _add_text(self, text: str) -> None:
        for part in self._tags.push(text) if self._tags else (text,):
            if part is None:
                self._pass_reasoning_marker()
            else:
                self._add_untagged_text(part)

    def _add_untagged_text(self, text: str) -> None:
        """Add text to the reasoning or the answer. Stop strings apply to the answer alone."""
        if not text or self._stops.found:
            return
        if self._thinking:
            calls = self._reasoning_calls
            self._emit(Reasoning(calls.push(text) if calls else text))
        elif self.num_generated < self.request.sampling.min_tokens:
            self._add_answer_text(self._trim_start(text))
        else:
            self._add_answer_text(self._stops.push(self._trim_start(text)))

    def _trim_start(self, text: str) -> str:
        """Drop blank lines, or a lone space, before the answer. Indentation is kept."""
        if self._leading_space is None:
            return text
        text = self._leading_space + text
        rest = text.lstrip()
        indentation = text[: len(text) - len(rest)].rpartition("\n")[2]
        self._leading_space = None if rest else indentation
        return rest if indentation == " " or not rest else indentation + rest

    def _add_answer_text(self, text: str) -> None:
        if text := self.settings.stops.hide(text):
            self._emit_answer(self._tool_parser.push(text) if self._tool_parser else [Text(text)])

    def _end_reasoning(self, cut_off: bool) -> None:
        if self._reasoning_calls:
            self._emit(Reasoning(self._reasoning_calls.finish(cut_off)))
        if self._shows_tag and not cut_off:
            self._emit(Reasoning(END_THINK))
        if self.settings.trims_after_reasoning and not self.settings.reasons_in_answer:
            self._leading_space = ""

    def _finish(self, reason: str, last_token: list[int]) -> None:
        stops = self.settings.stops
        if self._channels:
            self._add_to_message(*self._channels.finish(cut_off=reason != "stop"))
        self._flush()
        if self._tags:
            self._add_untagged_text(self._tags.pending)
        found = self._stops.found and stops.spell(self._stops.found)
        reason, cut_off = ("stop", True) if found else (reason, reason != "stop")
        if self._thinking:
            self._end_reasoning(cut_off)
        self._add_answer_text(
            found if found and self.settings.include_stop else self._stops.pending
        )
        if self._tool_parser:
            self._emit_answer(self._tool_parser.finish(cut_off))
        if self._reasoning_calls:
            for event in self._reasoning_calls.calls:
                self._emit(event)
        if reason == "stop" and self._calls_complete and all(self._calls_complete):
            reason = "tool_calls"
        asked = self.settings.stop_token_ids if not (found or cut_off) else ()
        self._emit(Finish(reason, found, next((t for t in last_token if t in asked), None)))

    def _emit_answer(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CallStart) and self._reasoning_calls:
                # The answer makes a call of its own, so any in the reasoning was a draft.
                self._emit(Reasoning(self._reasoning_calls.release()))
            self._emit(event)

    def _emit(self, event: Event) -> None:
        self._written.add(type(event))
        if isinstance(event, CallEnd):
            self._calls_complete.append(event.complete)
        if self.settings.schemas:
            self.events.append(event)
        if isinstance(event, Reasoning) and self.settings.reasons_in_answer:
            event, self._shows_tag = Text(("" if self._shows_tag else THINK) + event.text), True
        if self.settings.returns_reasoning or not isinstance(event, Reasoning):
            append_event(self._events, event)
