"""Decisions about one sequence: whether it is armed, when it stops, whether drafts pay."""

from scheduler.request import Sampling

# On a sparse model a second row costs about half a step, so a draft must be right more often.
PAYING_ACCEPTANCE = 0.6
INITIAL_ACCEPTANCE = 0.5
ACCEPTANCE_MEMORY = 0.75


def is_armed(sampling: Sampling) -> bool:
    """True only when the host's pick must be the argmax, so each rank can take it by itself."""
    return sampling.temperature == 0


def apply_stops(
    tokens: list[int], stop_tokens: frozenset[int], room: int
) -> tuple[list[int], str | None]:
    """The tokens to keep of those a step produced, and the finish reason. The earliest wins."""
    for count, token in enumerate(tokens, 1):
        if token in stop_tokens:
            return tokens[:count], "stop"
        if count == room:
            return tokens[:count], "length"
    return tokens, None


def next_acceptance(acceptance: float, right: bool) -> float:
    """A moving average of how often a sequence's first draft was right, verified or not."""
    return ACCEPTANCE_MEMORY * acceptance + (1 - ACCEPTANCE_MEMORY) * right
