"""Formats log-probabilities for chats, for completions and for prompts.

Each token's entry is encoded at once, since a million small dictionaries would take 400 MB.
"""

from collections.abc import Sequence

import msgspec

from lockstep.api.outputs import Logprob
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.scheduler.request import TokenLogprobs

# Token ids with their log-probabilities. Those of a prompt's first token are None.
TokensWithLogprobs = Sequence[tuple[int, TokenLogprobs | None]]


def _encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def for_chat(tokens: TokensWithLogprobs, tokenizer: Tokenizer) -> Json:
    """Return the `logprobs` of a chat's choice."""

    def describe(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = [
        _encoded(
            describe(token, logprobs.logprob)
            | {"top_logprobs": [describe(*top) for top in logprobs.top]}
        )
        for token, logprobs in tokens
        if logprobs
    ]
    return {"content": content, "refusal": None}


def by_token_id(tokens: TokensWithLogprobs) -> Json:
    """Return the `logprobs` of /inference/v1/generate. Trainers read either spelling of an id."""

    def describe(token: int, logprob: float, rank: int) -> Json:
        return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob, "rank": rank}

    content = [
        _encoded(
            describe(token, logprobs.logprob, logprobs.rank)
            | {"top_logprobs": [describe(*top, rank) for rank, top in enumerate(logprobs.top, 1)]}
        )
        for token, logprobs in tokens
        if logprobs
    ]
    return {"content": content}


def for_completion(tokens: TokensWithLogprobs, tokenizer: Tokenizer, offsets: list[int]) -> Json:
    """Return the `logprobs` of a completion's choice."""

    def alternatives(token: int, logprobs: TokenLogprobs) -> msgspec.Raw:
        # Different tokens can have the same text. In reverse order, the likeliest one is kept.
        candidates = reversed([*logprobs.top, (token, logprobs.logprob)])
        by_text = {
            tokenizer.decode_part([other], keep_special=True): logprob
            for other, logprob in candidates
        }
        return _encoded(dict(sorted(by_text.items(), key=lambda pair: -pair[1])))

    return {
        "tokens": [tokenizer.decode_part([token], keep_special=True) for token, _ in tokens],
        "token_logprobs": [logprobs and logprobs.logprob for _, logprobs in tokens],
        "top_logprobs": [logprobs and alternatives(token, logprobs) for token, logprobs in tokens],
        "text_offset": offsets,
    }


def by_id(token: int, logprobs: TokenLogprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """Return a token's log-probability, and then those of the likeliest tokens, as vLLM does."""
    ranked = [(other, logprob, rank) for rank, (other, logprob) in enumerate(logprobs.top, 1)]
    own = token, logprobs.logprob, logprobs.rank  # It comes first, and keeps its own rank.
    return {
        id_: Logprob(logprob, rank, tokenizer.decode_part([id_], keep_special=True))
        for id_, logprob, rank in [own, *ranked, own]
    }


def for_prompt(tokens: TokensWithLogprobs, tokenizer: Tokenizer) -> list[object]:
    """Return `prompt_logprobs`, in vLLM's format."""
    return [logprobs and _encoded(by_id(token, logprobs, tokenizer)) for token, logprobs in tokens]
