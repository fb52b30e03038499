"""A choice that has been accepted, with all that it takes to go on with it on other ranks."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from lockstep.frontend.submission import Submission
from lockstep.scheduler.request import ErrorCode, Failure, Request, RequestOutput

RESUME_MISMATCH = Failure(
    ErrorCode.RESUME_MISMATCH,
    "The request was resumed one token early, and that token came out differently, so the answer "
    "would not be the same. The request can be retried.",
)


@dataclass(slots=True, eq=False)
class OpenRequest:
    request: Request
    submission: Submission  # The client's request, of which this is one choice.
    prompt_index: int  # Which of that one's prompts it has.
    was_held: bool  # Whether it arrived while the ranks took no requests.
    # Every token so far, including any that the loop detector has since undone.
    history: list[int] = field(default_factory=list)
    # Whether the present weights gave the last of them, and so must give it again.
    can_repeat: bool = False
    was_sent: bool = False  # To any ranks, at any time.
    has_started: bool = False  # Whether it has had a slot, on any ranks.
    is_running: bool = False  # Whether it has had a slot since it was last sent.
    crashes: int = 0  # How many it was running in.
    cached_tokens: int = 0  # As the client was first told.
    _repeats: bool = False  # Whether the next token is the last one again.

    def to_send(self, max_seq_len: int) -> Request:
        """Return the request for ranks that know nothing of it. It resumes one token early."""
        request, is_new = self.request, not (self.was_sent or self.was_held)
        self.was_sent = True
        if is_new:
            return request
        self._repeats = self.can_repeat
        # New ranks may have found less memory, and so have a shorter context.
        room = max(max_seq_len - len(request.prompt), len(self.history) + 1)
        return replace(
            request,
            max_tokens=min(request.max_tokens or room, room),
            resumed=self.history[: len(self.history) - self._repeats],
        )

    def take(self, output: RequestOutput) -> RequestOutput | None:
        """Note an output, and return the part of it that the client has not had yet, if any."""
        if not output.tokens:
            return output
        if self._repeats:
            self._repeats = False
            if output.tokens[0] != self.history[-1]:
                return RequestOutput(output.request_id, failure=RESUME_MISMATCH)
            output = replace(
                output,
                tokens=output.tokens[1:],
                logprobs=output.logprobs[1:],
                routed_experts=output.routed_experts[1:],
                digests=output.digests[1:],
                prompt_logprobs=[],
                prompt_routed_experts=b"",
            )
            if not (output.tokens or output.finish_reason):
                return None
        if not self.history:
            self.cached_tokens = output.cached_tokens
        elif output.cached_tokens != self.cached_tokens:
            output = replace(output, cached_tokens=self.cached_tokens)
        self.history += output.tokens
        self.can_repeat = True
        return output
