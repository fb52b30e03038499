"""Log-probabilities in the three forms that clients read them in."""

from collections.abc import Sequence
from itertools import accumulate

from lockstep.frontend.text.tokenizer import Tokenizer
from scheduler.request import TokenLogprobs

Scored = Sequence[tuple[int, TokenLogprobs | None]]  # A prompt's first token has no score.


def for_chat(scored: Scored, tokenizer: Tokenizer) -> dict[str, object]:
    def described(token: int, logprob: float) -> dict[str, object]:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    content = [
        described(token, score.logprob) | {"top_logprobs": [described(*top) for top in score.top]}
        for token, score in scored
        if score
    ]
    return {"content": content}


def for_completion(
    scored: Scored, tokenizer: Tokenizer, offset: int
) -> tuple[dict[str, object], int]:
    """Also returns the text offset of the token after these."""

    def alternatives(token: int, score: TokenLogprobs) -> dict[str, float]:
        # Different tokens can read the same. Backwards, so that the likeliest is the one kept.
        pairs = reversed([*score.top, (token, score.logprob)])
        by_text = {tokenizer.decode([other], special=True): logprob for other, logprob in pairs}
        return dict(sorted(by_text.items(), key=lambda pair: -pair[1]))

    texts = [tokenizer.decode([token], special=True) for token, _ in scored]
    *offsets, end = accumulate(map(len, texts), initial=offset)
    return {
        "tokens": texts,
        "token_logprobs": [score and score.logprob for _, score in scored],
        "top_logprobs": [score and alternatives(token, score) for token, score in scored],
        "text_offset": offsets,
    }, end


def for_prompt(scored: Scored, tokenizer: Tokenizer) -> list[object]:
    """vLLM's `prompt_logprobs`."""

    def by_id(token: int, score: TokenLogprobs) -> dict[str, object]:
        ranked = [(other, logprob, rank) for rank, (other, logprob) in enumerate(score.top, 1)]
        return {
            str(id_): {"logprob": p, "rank": rank, "decoded_token": tokenizer.decode([id_], True)}
            for id_, p, rank in [*ranked, (token, score.logprob, score.rank)]
        }

    return [score and by_id(token, score) for token, score in scored]
