"""An expert profile: the rows that each expert has taken, as `/expert-profile` gives them."""

import json
from pathlib import Path
from typing import Annotated

import msgspec

FORMAT = 1
LARGEST_FILE = 16 << 20


class ExpertProfile(msgspec.Struct):
    format: int
    rows: list[list[Annotated[int, msgspec.Meta(ge=0)]]]  # For each MoE layer, a drafter's last.


def read_profile(name: str, layers: int, experts: int) -> list[list[int]]:
    """`layers` are the model's own MoE layers. Raises ValueError with what is wrong."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise ValueError(f"it is over {LARGEST_FILE} bytes")
        stored = json.loads(data)  # Which, unlike msgspec, takes UTF-16 and a byte order mark.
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
