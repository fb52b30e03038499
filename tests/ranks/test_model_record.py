"""What the digests of a served model depend on."""

import pytest
from msgspec.structs import replace

from lockstep.ranks.model_record import ModelFiles, ModelRecord, TextDigests
from lockstep.ranks.options import Options
from lockstep.ranks.startup.startup import Startup
from lockstep.scheduler.commands import WeightSource
from tests.model.quantization.test_other_libraries import FIXTURES

OPTIONS = Options("some/model", dtype="bfloat16")
RECORD = ModelRecord(
    release="1",
    kernels="avx2",
    options=OPTIONS,
    model=ModelFiles({"config.json": b'{"a": 1, "b": 2}'}, None),
    draft_model=None,
    expert_loads=[],
    stored=b"",
    text=TextDigests("tokenizer", "template", "settings"),
    weights=WeightSource(digest="weights"),
)


def test_the_digest_that_batch_results_store_stays_what_it_is():
    assert RECORD.model_digest() == "a53e2c3a3e48d496"
    startup = Startup(Options(str(FIXTURES / "awq"), device="cpu", max_seq_len=16))
    startup.read_config()
    startup.load()
    assert startup.weights.digest == "0ba6a5951c00ea74"


@pytest.mark.parametrize(
    ("changes", "is_same_model", "has_same_answers"),
    [
        ({"model": ModelFiles({"config.json": b'{"b":2,\n"a":1}'}, "commit")}, True, True),
        ({"weights": WeightSource("there", digest="weights")}, True, True),
        ({"options": replace(OPTIONS, model="copy", max_batch_size=1, num_drafts=3)}, True, True),
        ({"kernels": "avx512"}, True, False),
        ({"release": "2"}, True, False),
        ({"text": replace(RECORD.text, settings="other")}, True, False),
        ({"options": replace(OPTIONS, content_loop_watchdog=True)}, True, False),
        ({"text": replace(RECORD.text, template="other")}, False, False),
        ({"text": replace(RECORD.text, tokenizer="other")}, False, False),
        ({"weights": WeightSource(digest="other")}, False, False),
        ({"model": ModelFiles({"config.json": b'{"a": 1, "b": 3}'}, None)}, False, False),
        ({"options": replace(OPTIONS, quantization="int8")}, False, False),
        ({"options": replace(OPTIONS, hf_overrides={"a": 2})}, False, False),
    ],
)
def test_which_changes_count(changes, is_same_model, has_same_answers):
    other = replace(RECORD, **changes)
    assert (other.model_digest() == RECORD.model_digest()) == is_same_model
    assert (other.fingerprint() == RECORD.fingerprint()) == has_same_answers
