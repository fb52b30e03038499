"""The routes that only count or convert tokens. Their work happens on a worker thread."""

from collections.abc import Iterable

import msgspec

from lockstep.frontend.anthropic.schema import MessagesRequest
from lockstep.frontend.errors import ApiError
from lockstep.frontend.openai.chat import conversation
from lockstep.frontend.openai.schema import DetokenizeRequest, TokenizeRequest
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.service import Service


def tokenize(service: Service, body: TokenizeRequest) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either `prompt` or `messages`.")
    tokenizer = service.model.tokenizer
    text = service.model.chat.render(conversation(body)) if body.prompt is None else body.prompt
    count, ids, strings = 0, [], []
    for piece in tokenizer.encode_in_pieces(text, body.add_special_tokens and not body.messages):
        count += len(piece)
        ids.append(msgspec.json.encode(piece))
        if body.return_token_strs:
            strings.append(msgspec.json.encode([*map(tokenizer.token_string, piece)]))
    return {
        "count": count,
        "max_model_len": service.engine.limits.max_seq_len,
        "tokens": _joined(ids),
        "token_strs": _joined(strings) if body.return_token_strs else None,
    }


def detokenize(service: Service, body: DetokenizeRequest) -> Json:
    tokens, limits = body.tokens, service.engine.limits
    if len(tokens) > limits.max_seq_len:
        raise ApiError(f"{len(tokens)} tokens exceed the context of {limits.max_seq_len}.")
    if max(tokens, default=0) >= limits.vocab_size:
        raise ApiError(f"Token id {max(tokens)} is outside the vocabulary.", param="tokens")
    return {"prompt": service.model.tokenizer.decode(tokens, keep_special=True)}


def count_tokens(service: Service, body: MessagesRequest) -> Json:
    text = service.model.chat.render(service.messages.conversation(body))
    pieces = service.model.tokenizer.encode_in_pieces(text, add_special=False)
    return {"input_tokens": sum(map(len, pieces))}


def _joined(arrays: Iterable[bytes]) -> msgspec.Raw:
    """Join JSON arrays into one. As a list, millions of tokens would take ten times the memory."""
    return msgspec.Raw(b"[%s]" % b",".join(filter(None, (array[1:-1] for array in arrays))))
