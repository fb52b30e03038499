"""A client's request from its acceptance until its outputs have been read."""

import asyncio
from typing import NamedTuple

from lockstep.frontend.receipts.receipt import Origin
from lockstep.scheduler.request import Request, RequestOutput

# A token in a list takes as much memory as this many characters can.
CHARACTERS_PER_TOKEN = 10
# An entry of a set or a dict, or a list in a list, takes as much as this many tokens.
TOKENS_PER_ENTRY = 3


class ServedBy(NamedTuple):
    """The model as it was when a token was made."""

    fingerprint: str = ""
    weight_version: str | None = None  # None unless weights can be updated.
    origin: Origin | None = None


Served = tuple[RequestOutput, ServedBy]


class Submission:
    """Holds the outputs of a request's choices until they are read.

    If the reader falls behind the ranks, a choice's outputs are joined. Most of the front end's
    time goes to chunks and not to tokens, so it then catches up.
    """

    def __init__(self, requests: list[Request], n: int = 1) -> None:
        """There are `n` choices for each prompt, prompt by prompt.

        They may differ only in their ids, prompts, seeds and `max_tokens`.
        """
        self.requests = requests
        self.n = n
        self.prompt_tokens = sum(len(request.prompt) for request in requests[::n])
        # The memory that it holds, in units of a prompt's token.
        self.size = self.prompt_tokens + _shared_size(requests[0])
        self.backlog = 0  # How many outputs have been put since the last read.
        self._unread: list[Served] = []
        self._last: dict[str, Served] = {}  # Each choice's last unread output.
        self._reader: asyncio.Future[None] | None = None

    def put(self, output: RequestOutput, served_by: ServedBy) -> None:
        self.backlog += 1
        last = self._last.get(output.request_id)
        if last and last[1] == served_by and _can_join(last[0], output):
            last[0].tokens.extend(output.tokens)
            last[0].logprobs.extend(output.logprobs)
            last[0].routed_experts.extend(output.routed_experts)
            last[0].digests.extend(output.digests)
            return
        self._last[output.request_id] = served = output, served_by
        self._unread.append(served)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def read(self) -> list[Served]:
        """Return the unread outputs, waiting for the first."""
        if not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        unread, self._unread, self._last, self.backlog = self._unread, [], {}, 0
        return unread


def _can_join(earlier: RequestOutput, later: RequestOutput) -> bool:
    return not (earlier.rewound_to or later.rewound_to or later.finish_reason or later.failure)


def _shared_size(request: Request) -> int:
    sampling = request.sampling
    characters = len(request.cache_salt) + len(sampling.grammar or "")
    entries = len(request.stop_tokens) + len(sampling.logit_bias) + len(sampling.bad_words)
    tokens = len(sampling.allowed_token_ids or ()) + sum(map(len, sampling.bad_words))
    return characters // CHARACTERS_PER_TOKEN + TOKENS_PER_ENTRY * entries + tokens
