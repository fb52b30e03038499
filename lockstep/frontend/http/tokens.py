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
    if body.prompt is None:
        pieces = tokenizer.encode_chat(service.model.chat.render(conversation(body)))
    else:
        pieces = tokenizer.encode_in_pieces(body.prompt, body.add_special_tokens)
    count, ids, strings = 0, [], []
    for piece in pieces:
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
    pieces = service.model.tokenizer.encode_chat(text)
    return {"input_tokens": sum(map(len, pieces))}


def _joined(arrays: Iterable[bytes]) -> msgspec.Raw:
    """Join JSON arrays into one. As a list, millions of tokens would take ten times the memory."""
    return msgspec.Raw(b"[%s]" % b",".join(filter(None, (array[1:-1] for array in arrays))))
