"""Finds the receipts in what a user has saved: receipts, choices, replies or a job's results."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from lockstep.frontend.errors import ApiError
from lockstep.frontend.receipts.receipt import FORMAT, Receipt

# Files that were concatenated have a byte-order mark between their values.
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
MAX_NAME_LENGTH = 200


class Claim(NamedTuple):
    """One answer that is to be verified."""

    name: str
    receipt: Receipt | None  # None for a choice that has none.


def read_claims(data: bytes, check: Callable[[str], None] = lambda text: None) -> list[Claim]:
    """Read any number of JSON values, one after another. Raises an ApiError with the cause.

    `check` sees the text before it is parsed.
    """
    try:
        check(text := data.decode(json.detect_encoding(data)))
        values = list(_values(text))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The receipts are not valid JSON: {error}") from None
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    claims = [each for n, item in enumerate(items, 1) for each in _claims(item, f"item {n}")]
    if not any(claim.receipt for claim in claims):
        raise ApiError('There is no receipt here. A request asks for one with `"receipt": true`.')
    return claims


def _values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while (space := BETWEEN_VALUES.match(text, end)) and space.end() < len(text):
        value, end = decoder.raw_decode(text, space.end())
        yield value


def _claims(item: Any, name: str) -> Iterator[Claim]:
    match item:
        case {"logits_digest": _}:
            yield Claim(name, _receipt(item, name))
        case {"custom_id": _, "error": dict()}:  # A job's record of an error has no answer.
            return
        case {"custom_id": custom_id, "response": {"body": {"choices": list(choices)}}}:
            yield from _of_choices(choices, json.dumps(custom_id)[:MAX_NAME_LENGTH])
        case {"choices": list(choices)}:
            yield from _of_choices(choices, name)
        case {"receipt": _}:
            yield _of_choice(item, name)
        case _:
            raise ApiError(f"{name} is not a receipt, a choice, a reply or a batch job's result.")


def _of_choices(choices: list[Any], name: str) -> Iterator[Claim]:
    for index, choice in enumerate(choices):
        yield _of_choice(choice, f"{name}, choice {index}" if choices[1:] else name)


def _of_choice(choice: Any, name: str) -> Claim:
    if not isinstance(choice, dict):
        raise ApiError(f"{name} is not a choice.")
    if choice.get("receipt") is None:
        return Claim(name, None)
    return Claim(name, _receipt(choice["receipt"], name))


def _receipt(fields: Any, name: str) -> Receipt:
    if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
        raise ApiError(f"{name} has format {fields['format']!r:.20}; this release reads {FORMAT}.")
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=Receipt)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ApiError(f"{name} is not a valid receipt: {error}") from None
