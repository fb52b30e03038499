"""The limits of the queue, and which requests give way when it is full."""

from collections import Counter
from dataclasses import dataclass

from lockstep.frontend.errors import ApiError
from lockstep.frontend.submission import Submission
from lockstep.ranks.leader.protocol import EngineReady
from lockstep.scheduler.request import ErrorCode, Failure

# One place of the queue in this many is kept for requests of one choice. A request that has begun
# is never shed, so a few that have many choices could otherwise shut out everyone else.
SINGLE_CHOICE_SHARE = 16
SHED = Failure(
    ErrorCode.QUEUE_FULL,
    "The queue is full, and this request has given its place to one of a higher priority, or of a "
    "client that holds less of it. Try again shortly.",
)


@dataclass(slots=True)
class _Held:
    open: int  # Choices that have not ended.
    unstarted: int  # Those of them that have had no slot yet.
    has_begun: bool = False


class QueueRoom:
    """Counts a request's choices until they end, and its tokens until all of them have started."""

    def __init__(self) -> None:
        self._held: dict[Submission, _Held] = {}  # In the order of arrival.
        self._choices = self._tokens = 0

    def add(self, submission: Submission) -> None:
        count = len(submission.requests)
        self._held[submission] = _Held(count, count)
        self._choices += count
        self._tokens += submission.size

    def note_start(self, submission: Submission) -> None:
        """Note that one of its choices has got a slot for the first time."""
        self._held[submission].has_begun = True
        self._stop_waiting(submission)

    def note_end(self, submission: Submission, has_started: bool) -> None:
        if not has_started:
            self._stop_waiting(submission)
        held = self._held[submission]
        held.open, self._choices = held.open - 1, self._choices - 1
        if not held.open:
            del self._held[submission]

    def to_shed(self, new: Submission, limits: EngineReady, preempted: int) -> set[Submission]:
        """Return the requests that must go for `new` to fit, or raise an ApiError that refuses it.

        `preempted` is the number of tokens in sequences that are back in rank 0's queue.
        """
        count, max_tokens = len(new.requests), limits.max_queue_tokens
        capacity = limits.max_batch_size + limits.max_queue_size
        if count > capacity:
            raise ApiError(f"{count} choices are more than the server holds ({capacity}).")
        if max_tokens and new.prompt_tokens > max_tokens:
            raise ApiError(
                f"These prompts have {new.prompt_tokens} prompt tokens in all, and the queue holds "
                f"{max_tokens}. Send fewer prompts at once."
            )
        if count > 1:
            capacity -= limits.max_queue_size // SINGLE_CHOICE_SHARE
        shed: set[Submission] = set()
        fair = limits.scheduling_policy == "fair"
        # An empty queue takes any request that has passed so far.
        if (excess := min(self._choices + count - capacity, self._choices)) > 0:
            held = {each: held.open for each, held in self._held.items()} | {new: count}
            shed |= self._give_way(new, held, excess, fair, f"{limits.max_queue_size} requests")
        tokens = self._tokens + preempted - sum(each.size for each in shed)
        if max_tokens and (excess := min(tokens + new.size - max_tokens, tokens)) > 0:
            waiting = (each for each, held in self._held.items() if held.unstarted)
            held = {each: each.size for each in (*waiting, new) if each not in shed}
            shed |= self._give_way(new, held, excess, fair, f"{max_tokens} prompt tokens")
        return shed

    def _give_way(
        self, new: Submission, amounts: dict[Submission, int], excess: int, fair: bool, limit: str
    ) -> set[Submission]:
        """Find requests that have not begun, matter less than `new`, and hold `excess` in all.

        The first to go has the worst priority, then the key and then the flow that hold the
        most, and then it is the newest.
        """
        by_key, by_flow = Counter[str](), Counter[tuple[str, str]]()

        def count(submission: Submission, amount: int) -> None:
            request = submission.requests[0]
            by_key[request.tenancy.key] += amount * fair
            by_flow[request.tenancy.key, request.flow] += amount * fair

        def unimportance(submission: Submission) -> tuple[int, float, int]:
            request = submission.requests[0]
            key, weight = request.tenancy.key, request.tenancy.weight
            return request.priority, by_key[key] / weight, by_flow[key, request.flow]

        for each, amount in amounts.items():
            count(each, amount)
        waiting = (each for each in amounts if each is not new and not self._held[each].has_begun)
        shed = set()
        for each in sorted(waiting, key=unimportance)[::-1]:
            if unimportance(each) > unimportance(new):
                shed.add(each)
                count(each, -amounts[each])
                if (excess := excess - amounts[each]) <= 0:
                    return shed
        message = f"The queue is full ({limit}). Try again shortly."
        raise ApiError.from_failure(Failure(ErrorCode.QUEUE_FULL, message))

    def _stop_waiting(self, submission: Submission) -> None:
        held = self._held[submission]
        held.unstarted -= 1
        if not held.unstarted:
            self._tokens -= submission.size
