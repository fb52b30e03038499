"""Reads an expert profile: how many rows went to each expert, as `/expert-profile` reports."""

import json
from pathlib import Path
from typing import Annotated

import msgspec

FORMAT = 1
MAX_FILE_BYTES = 16 << 20


class ExpertProfile(msgspec.Struct):
    format: int
    # For each MoE layer. If the drafter has such a layer, it comes last.
    rows: list[list[Annotated[int, msgspec.Meta(ge=0)]]]


def read_profile(name: str, layers: int, experts: int) -> list[list[int]]:
    """Return the rows by layer and expert, or raise ValueError. `layers` leaves out a drafter's."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
        stored = json.loads(data)  # Unlike msgspec, it takes UTF-16 and a byte order mark.
        if isinstance(stored, dict) and stored.get("format", FORMAT) != FORMAT:
            raise ValueError(f"this release reads format {FORMAT}, not {stored['format']!r:.20}")
        rows = msgspec.convert(stored, ExpertProfile).rows
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"Cannot read the expert profile {name}: {error}") from None
    if len(rows) - layers not in (0, 1) or any(len(layer) != experts for layer in rows):
        raise ValueError(
            f"The expert profile {name} is another model's: this one has {layers} MoE layers of "
            f"{experts} experts."
        )
    return rows
