"""Finds reasoning whose tags are ordinary text to the tokenizer, and so unknown to the ranks."""

from collections.abc import Iterator

from lockstep.frontend.text.stop_strings import partial_match_start
from lockstep.scheduler.reasoning import ReasoningStage

THINK, END_THINK = "<think>", "</think>"


class ThinkTags:
    """Reasoning happens at most once, and only at the start of an answer."""

    def __init__(self, stage: ReasoningStage) -> None:
        self._stage = stage
        self.pending = ""  # The text that is being held back, since it may begin a tag.

    def push(self, text: str) -> Iterator[str | None]:
        """Yield the text that is known to be no tag, and None for each tag."""
        text, self.pending = self.pending + text, ""
        if self._stage is ReasoningStage.BEFORE:
            if text.lstrip().startswith(THINK):
                self._stage, text = ReasoningStage.THINKING, text.lstrip().removeprefix(THINK)
                yield None
            elif THINK.startswith(text.lstrip()):
                self.pending = text
                return
            else:
                self._stage = ReasoningStage.ANSWERING
        if self._stage is ReasoningStage.THINKING:
            reasoning, tag, text = text.partition(END_THINK)
            cut = len(reasoning) if tag else partial_match_start(reasoning, END_THINK)
            self.pending = reasoning[cut:]
            yield reasoning[:cut]
            if tag:
                self._stage = ReasoningStage.ANSWERING
                yield None
        yield text
