"""Tokenization in pieces, incremental detokenization, and stop strings."""

import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lockstep.frontend.errors import ApiError
from lockstep.frontend.text import long_text
from lockstep.frontend.text.detokenizer import Detokenizer, TextOffsets
from lockstep.frontend.text.stop_strings import StopStrings
from lockstep.frontend.text.tokenizer import Tokenizer

SOURCE = Path(__file__).read_text()


@pytest.fixture(scope="module")
def tokenizer(granite):
    return Tokenizer(granite)


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def trained(request, tmp_path_factory):
    """A tokenizer with real merges. The second kind merges across words, and marks the start."""
    core = tokenizers.Tokenizer(models.BPE())
    if request.param == "byte level":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        core.normalizer = normalizers.Prepend(" ")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "<end of it>"], vocab_size=900)
    core.train_from_iterator(SOURCE.splitlines(True), trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("trained")
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return Tokenizer(folder), core


def test_a_text_in_pieces_has_the_tokens_of_the_whole(trained, monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_LENGTH", 200)
    (tokenizer, core), rng = trained, random.Random(0)
    parts = [*SOURCE.splitlines(True), *["<end of it>", "1" * 301, " " * 299, "世界" * 99] * 9]
    for _ in range(20):
        text = "".join(rng.choices(parts, k=100))
        assert tokenizer.encode(text, add_special=True) == core.encode(text).ids
    assert len(list(tokenizer.encode_in_pieces(text, False))) > 10


def test_a_text_without_a_break_is_encoded_whole_or_refused(trained):
    tokenizer, core = trained
    assert tokenizer.encode("e" * 100_001, True) == core.encode("e" * 100_001).ids
    with pytest.raises(ApiError, match="over 131072 characters in a row"):
        tokenizer.encode("e" * 200_000)


def test_text_never_breaks_inside_a_character(tokenizer):
    text, detokenizer = "naïve 世界 🙂!", Detokenizer(tokenizer, False)
    pieces = [detokenizer.push(token) for token in tokenizer.encode(text)]
    assert [piece for piece in pieces if piece] == list(text)


def test_pieces_add_up_to_the_whole_even_for_invalid_bytes(tokenizer):
    high_bytes = [token for token in range(258) if tokenizer.token_bytes(token) >= b"\x80"]
    for seed in range(100):
        rng = random.Random(seed)
        tokens = rng.choices(high_bytes + [1] * 20 if seed % 2 else range(515), k=200)
        detokenizer = Detokenizer(tokenizer, False)
        pieces = [*map(detokenizer.push, tokens), detokenizer.pending_text]
        assert "".join(pieces) == tokenizer.decode(tokens)


@pytest.mark.parametrize("kind", ["special", "outside the tokenizer", "invalid byte"])
def test_no_run_of_tokens_is_decoded_again_and_again(tokenizer, kind, monkeypatch):
    token = {"special": 1, "outside the tokenizer": 514}.get(kind, tokenizer.encode("é")[1])
    lengths, decode = [0], tokenizer.decode_part
    monkeypatch.setattr(
        tokenizer, "decode_part", lambda ids, keep: lengths.append(len(ids)) or decode(ids, keep)
    )
    detokenizer = Detokenizer(tokenizer, False)
    text = "".join(map(detokenizer.push, [token] * 2000 + tokenizer.encode("🙂")))
    assert text == decode([token] * 2000) + "🙂"
    assert max(lengths) < 25


def test_offsets_point_into_the_text(tokenizer):
    first, second = tokenizer.encode("é")
    tokens = [*tokenizer.encode("a世<|turn|>b"), first, *tokenizer.encode("c"), first, second]
    assert tokenizer.decode(tokens) == "a世b\ufffdcé"
    offsets = map(TextOffsets(Detokenizer(tokenizer, False), 10).push, tokens)
    assert [offset - 10 for offset in offsets] == [0, 1, 1, 1, 2, 2, 3, 4, 5, 5]


def test_stop_strings_cut_at_the_same_place_at_any_split():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randrange(3))]
        matches = (
            text[: end - max(len(s) for s in stops if text[:end].endswith(s))]
            for end in range(21)
            if text[:end].endswith(tuple(stops))
        )
        expected = next(matches, text)
        stop_strings, sent, at = StopStrings(stops), "", 0
        while at < len(text) and not stop_strings.found:
            size = rng.randint(1, 6)
            sent += stop_strings.push(text[at : at + size])
            at += size
            assert expected.startswith(sent)
        assert sent + stop_strings.pending == expected
