"""Formats log-probabilities for chats, for completions and for prompts."""

from collections.abc import Sequence
from itertools import accumulate

from lockstep.frontend.text.tokenizer import Tokenizer
from scheduler.request import TokenLogprobs

# Token ids with their log-probabilities. Those of a prompt's first token are None.
TokensWithLogprobs = Sequence[tuple[int, TokenLogprobs | None]]


def for_chat(tokens: TokensWithLogprobs, tokenizer: Tokenizer) -> dict[str, object]:
    """Return the `logprobs` of a chat's choice."""

    def describe(token: int, logprob: float) -> dict[str, object]:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = [
        describe(token, logprobs.logprob)
        | {"top_logprobs": [describe(*top) for top in logprobs.top]}
        for token, logprobs in tokens
        if logprobs
    ]
    return {"content": content}


def for_completion(
    tokens: TokensWithLogprobs, tokenizer: Tokenizer, offset: int
) -> tuple[dict[str, object], int]:
    """Return the `logprobs` of a completion's choice, and the text offset after these tokens."""

    def alternatives(token: int, logprobs: TokenLogprobs) -> dict[str, float]:
        # Different tokens can have the same text. In reverse order, the likeliest one is kept.
        candidates = reversed([*logprobs.top, (token, logprobs.logprob)])
        by_text = {
            tokenizer.decode([other], keep_special=True): logprob for other, logprob in candidates
        }
        return dict(sorted(by_text.items(), key=lambda pair: -pair[1]))

    texts = [tokenizer.decode([token], keep_special=True) for token, _ in tokens]
    *offsets, end = accumulate(map(len, texts), initial=offset)
    return {
        "tokens": texts,
        "token_logprobs": [logprobs and logprobs.logprob for _, logprobs in tokens],
        "top_logprobs": [logprobs and alternatives(token, logprobs) for token, logprobs in tokens],
        "text_offset": offsets,
    }, end


def for_prompt(tokens: TokensWithLogprobs, tokenizer: Tokenizer) -> list[object]:
    """Return `prompt_logprobs`, in vLLM's format."""

    def by_id(token: int, logprobs: TokenLogprobs) -> dict[str, object]:
        ranked = [(other, logprob, rank) for rank, (other, logprob) in enumerate(logprobs.top, 1)]
        return {
            str(id_): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": tokenizer.decode([id_], keep_special=True),
            }
            for id_, logprob, rank in [*ranked, (token, logprobs.logprob, logprobs.rank)]
        }

    return [logprobs and by_id(token, logprobs) for token, logprobs in tokens]
