"""Separates an answer's calls from its text, in a way that no split of the text can change."""

import json

from lockstep.frontend.text.detokenizer import StopStrings
from lockstep.frontend.tools.base import Format, Schemas


class CallReader:
    """For one choice. Calls are given out whole, when the answer has ended."""

    def __init__(self, form: Format, schemas: Schemas, several: bool) -> None:
        self._format = form
        self._schemas = schemas
        self._several = several
        self._opening = StopStrings(list(form.openers))
        self._written: list[str] = []

    def push(self, text: str) -> str:
        """The part of `text` that is known to come before any call."""
        if not self._opening.stopped:
            return self._opening.push(text)
        self._written.append(text)
        return ""

    def finish(self) -> tuple[str, list[tuple[str, str]]]:
        """The rest of the text, and each call's name and JSON. What is no valid call stays text."""
        if not self._opening.stopped:
            return self._opening.held, []
        text = self._opening.rest + "".join(self._written)
        try:
            calls = [
                (call.name, json.dumps(call.arguments, ensure_ascii=False, allow_nan=False))
                for call in self._format.read(text, self._schemas)
            ]
            for _, arguments in calls:
                arguments.encode()  # An escape may have left half a character.
        except (ValueError, RecursionError):
            return text, []
        if not calls or any(name not in self._schemas for name, _ in calls):
            return text, []
        return "", calls if self._several else calls[:1]
