"""The events that an answer consists of, in the order in which the model wrote them."""

from dataclasses import dataclass, field

from msgspec import Struct

from lockstep.scheduler.request import TokenLogprobs


class Reasoning(Struct, frozen=True):
    text: str


class Text(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    """A tool call begins. Only its `CallArguments` come between this and its `CallEnd`."""

    name: str


class CallArguments(Struct, frozen=True):
    """More of the JSON object that holds the call's arguments."""

    text: str


class CallEnd(Struct, frozen=True):
    # If the call was cut off or malformed, its arguments are only the beginning of valid JSON.
    complete: bool = True


class Finish(Struct, frozen=True):
    reason: str  # "stop", "length", "tool_calls", or "abort" after a pause.
    stop_string: str | None = None
    stop_token: int | None = None  # One of the request's `stop_token_ids`.

    @property
    def stop_reason(self) -> str | int | None:
        """What vLLM reports under that name."""
        return self.stop_token if self.stop_string is None else self.stop_string


Event = Reasoning | Text | CallStart | CallArguments | CallEnd | Finish


def append_event(events: list[Event], event: Event) -> None:
    """Append an event, joining its text to that of the last one if they are of one kind."""
    if not isinstance(event, (Reasoning, Text, CallArguments)):
        events.append(event)
    elif events and isinstance(last := events[-1], type(event)):
        events[-1] = type(event)(last.text + event.text)
    elif event.text:
        events.append(event)


@dataclass(slots=True)
class Delta:
    """What one step has added to a choice.

    After a stop string, the text, token ids, log-probabilities and usage all end at the same token.
    """

    index: int
    first: bool  # Whether this is the choice's first delta.
    events: list[Event] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    # If the loop detector has cut the answer back, this many tokens remain and the caller must
    # call `OutputProcessor.rewind`. That never happens to a streamed request.
    rewound_to: int | None = None

    @property
    def finish(self) -> Finish | None:
        last = self.events[-1] if self.events else None
        return last if isinstance(last, Finish) else None

    @property
    def finish_reason(self) -> str | None:
        return finish.reason if (finish := self.finish) else None

    @property
    def text(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, Text)])

    @property
    def reasoning(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, Reasoning)])

    def extend(self, later: "Delta") -> None:
        """Append a later delta of the same choice to this one."""
        for event in later.events:
            append_event(self.events, event)
        self.tokens += later.tokens
        self.logprobs += later.logprobs
