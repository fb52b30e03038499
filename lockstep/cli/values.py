"""Parsers for the values of flags. Each raises an error that says what it expected."""

import argparse
import math
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import msgspec

from lockstep.ranks.options import Drill, DrillKind

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
DRILL_KINDS = get_args(DrillKind)


def int_range(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    """Return a parser for whole numbers within these bounds, inclusive."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"-?\d{1,19}", text) or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected a whole number from {minimum} to {maximum}")
        return int(text)

    return parse


def token_count(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    """Return a parser for numbers of tokens. As in vLLM, 32k is 32,000 and 32K is 32,768."""

    def parse(text: str) -> int:
        if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([km])|(\d{1,9})([KM])", text):
            unit = match[2] or f"{match[4].lower()}i"
            text = str(int(Decimal(match[1] or match[3]) * UNITS[unit]))
        try:
            return int_range(minimum, maximum)(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{error}, such as 8000, 8k or 8K (8192)") from None

    return parse


def context_length(text: str) -> int | None:
    """Parse --max-model-len. None stands for the longest context that fits."""
    try:
        return None if text.lower() in ("auto", "-1") else token_count(2)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None


def batch_size(text: str) -> int | str:
    try:
        return text if text == "auto" else int_range(1, 4096)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None


def float_range(minimum: float, maximum: float) -> Callable[[str], float]:
    """Return a parser for numbers within these bounds, inclusive."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"expected a number from {minimum:g} to {maximum:g}")
        return value

    return parse


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not match or (count := int(float(match[1]) * UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError("expected a size such as 500000000, 500MB or 4GiB")
    return count


def chat_template(text: str) -> str:
    """Return `text` if it is a Jinja template, or else the contents of the file that it names."""
    if "{{" in text or "{%" in text:
        return text
    try:
        return Path(text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"expected a UTF-8 file or a template: {error}") from None


def api_key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a key, but it is empty")
    return text.strip()


def drill(text: str) -> Drill:
    match = re.fullmatch(r"(\w+):(\d{1,9}):([1-9]\d{0,8})", text)
    if not match or match[1] not in DRILL_KINDS:
        raise argparse.ArgumentTypeError(
            f"expected KIND:RANK:N, where N counts from 1 and KIND is one of "
            f"{', '.join(DRILL_KINDS)}"
        )
    fields = {"kind": match[1], "rank": int(match[2]), "admission": int(match[3])}
    return msgspec.convert(fields, Drill)


def one_of(
    choices: Collection[str], advice: str, aliases: Mapping[str, str] | None = None
) -> Callable[[str], str]:
    """Return a parser that resolves `aliases`, and gives `advice` for what is not a choice."""

    def parse(text: str) -> str:
        if (name := (aliases or {}).get(text, text)) not in choices:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not supported (choose from {', '.join(choices)}). {advice}"
            )
        return name

    return parse


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected a JSON object: {error}") from None


def _word_list(text: str) -> list[str]:
    """Parse a JSON list of strings, or words between commas."""
    if not text.lstrip().startswith("["):
        return [word.strip() for word in text.split(",") if word.strip()]
    try:
        return msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"expected a JSON list of strings: {error}") from None


def origins(text: str) -> list[str]:
    words = _word_list(text)
    for word in words:
        # A browser's Origin header has no path, so an origin with one would never match.
        if not re.fullmatch(r"\*|null|[\w+.-]+://[^/*\s]+", word):
            raise argparse.ArgumentTypeError(
                f"expected * or an origin without a path, such as https://example.com, not {word!r}"
            )
    return words


def url_paths(text: str) -> list[str]:
    words = _word_list(text)
    if not all(word.startswith("/") for word in words):
        raise argparse.ArgumentTypeError("expected paths such as /health,/metrics")
    return words
