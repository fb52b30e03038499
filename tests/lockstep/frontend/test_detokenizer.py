"""Incremental detokenization and stop strings."""

import random

from lockstep.frontend.text.detokenizer import Detokenizer, StopStrings
from lockstep.frontend.text.tokenizer import Tokenizer


def test_text_never_breaks_inside_a_character(granite):
    tokenizer, text = Tokenizer(granite), "naïve 世界 🙂!"
    detokenizer = Detokenizer(tokenizer.decode)
    pieces = [detokenizer.push(token) for token in tokenizer._encode(text, add_special=False)]
    assert [piece for piece in pieces if piece] == list(text)


def test_pieces_add_up_to_the_whole_even_for_invalid_bytes(granite):
    tokenizer = Tokenizer(granite)
    for seed in range(50):
        tokens = random.Random(seed).choices(range(515), k=200)
        detokenizer = Detokenizer(tokenizer.decode)
        pieces = [*map(detokenizer.push, tokens), detokenizer.pending_text()]
        assert "".join(pieces) == tokenizer.decode(tokens)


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
        while at < len(text) and not stop_strings.stopped:
            size = rng.randint(1, 6)
            sent += stop_strings.push(text[at : at + size])
            at += size
            assert expected.startswith(sent)
        assert sent + stop_strings.pending == expected
