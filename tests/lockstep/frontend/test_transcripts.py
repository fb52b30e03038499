"""Each tool format, spelt out as its models write it. No marker here comes from the product."""

import pytest

from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from tests.lockstep.frontend.test_output import TOOLS, Answer, answer
from tests.support.scripted import text_model
from tests.support.templates import HARMONY, TEMPLATES
from tests.support.transcripts import TRANSCRIPTS

CALLS = [Call("weather", {"city": "Oslo", "days": 2}), Call("now", {})]


def test_every_format_has_a_transcript():
    assert TRANSCRIPTS.keys() == TOOL_FORMATS.keys()


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_a_transcript_is_read_and_written(name, tmp_path):
    if name == "openai":
        model, _ = text_model(tmp_path, HARMONY, "gpt_oss")
    else:
        model, _ = text_model(tmp_path, TEMPLATES["hermes"], tool_call_parser=name)
    text, calls = TRANSCRIPTS[name], CALLS[:1] if name == "openai" else CALLS
    said = text.removeprefix("<|start|>assistant")
    assert answer(model, said, tools=TOOLS) == Answer("", "tool_calls", "", calls)
    assert TOOL_FORMATS[name].render(calls) == text
