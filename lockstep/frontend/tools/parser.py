"""Separates an answer's tool calls from its text, however that text is split into pieces."""

import json

from lockstep.frontend.text.detokenizer import StopStrings
from lockstep.frontend.tools.base import Schemas, ToolFormat


class ToolCallParser:
    """Parses the tool calls of one choice. They are returned whole, once the answer has ended."""

    def __init__(self, tool_format: ToolFormat, schemas: Schemas, parallel: bool) -> None:
        self._format = tool_format
        self._schemas = schemas
        self._parallel = parallel
        self._marker_finder = StopStrings(list(tool_format.start_markers))
        self._call_text: list[str] = []

    def push(self, text: str) -> str:
        """Add text, and return the part that is known to come before any call."""
        if not self._marker_finder.stopped:
            return self._marker_finder.push(text)
        self._call_text.append(text)
        return ""

    def finish(self) -> tuple[str, list[tuple[str, str]]]:
        """Return the remaining text, and each call's name and JSON arguments.

        If the calls are malformed or name an unknown tool, they are returned as text.
        """
        if not self._marker_finder.stopped:
            return self._marker_finder.pending, []
        text = self._marker_finder.remainder + "".join(self._call_text)
        try:
            calls = [
                (call.name, json.dumps(call.arguments, ensure_ascii=False, allow_nan=False))
                for call in self._format.parse(text, self._schemas)
            ]
            for _, arguments in calls:
                arguments.encode()  # This raises if a JSON escape has left a lone surrogate.
        except (ValueError, RecursionError):
            return text, []
        if not calls or any(name not in self._schemas for name, _ in calls):
            return text, []
        return "", calls if self._parallel else calls[:1]
