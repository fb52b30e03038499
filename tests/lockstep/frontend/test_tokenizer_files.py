"""Tokenizers that come as tiktoken's or SentencePiece's files, and files that are malformed."""

import base64
import io
import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers

from lockstep.config import FrontendConfig
from lockstep.frontend.grammar.build import json_rule
from lockstep.frontend.grammar.schema import Schema, WorkBudget
from lockstep.frontend.openai.completions import CompletionsEndpoint
from lockstep.frontend.openai.schema import CompletionRequest
from lockstep.frontend.preprocess import Preprocessor
from lockstep.frontend.served_model import ServedModel
from lockstep.frontend.text.byte_level import BYTE_OF
from lockstep.frontend.text.detokenizer import Detokenizer
from lockstep.ranks.leader.protocol import EngineReady
from lockstep.ranks.sampling.grammar import GrammarCompiler
from lockstep.scheduler.request import RequestOutput
from tests.lockstep.frontend.test_output import QUESTION, answer
from tests.support.checkpoints import VOCAB
from tests.support.scripted import ScriptedServer, text_model

LINES = [*Path(__file__).read_text().splitlines(True), *["世界世界 the pear, a ripe pear\n"] * 20]
# As Kimi's does, it has Unicode's scripts, an intersection of classes, and a look-ahead.
PATTERN = [
    r"\p{Han}+",
    r" ?[\p{L}&&[^\p{Han}]]+(?i:'s)?",
    r"\p{N}{1,2}+",
    r"\s+(?!\S)",
    r"[^\s\p{L}\p{N}]+",
    r"\s+",
]
NUM_RANKS = 500
SPECIAL = {"[BOS]": 500, "[EOS]": 501, "<|im_end|>": 502, "<think>": 506, "</think>": 507}
CONFIG = FrontendConfig(["m"])


def write_json(path, value):
    path.write_text(json.dumps(value))


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """A checkpoint's files as Kimi K2 has them, and tiktoken's own reading of them."""
    folder, trained = tmp_path_factory.mktemp("kimi"), tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([*LINES, "1234 " * 99], NUM_RANKS, show_progress=False)
    ranks = {bytes(map(BYTE_OF.get, token)): id_ for token, id_ in trained.get_vocab().items()}
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    code = f"raise SystemExit\nclass Own:\n    pat_str = '|'.join({PATTERN!r})"
    (folder / "tokenization_own.py").write_text(code)
    added = {id_: {"content": text, "special": id_ < 506} for text, id_ in SPECIAL.items()}
    own = {"auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}, "tokenizer_class": "Own"}
    named = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    write_json(folder / "tokenizer_config.json", own | named)
    own = {"auto_map": {"AutoConfig": "tokenization_own.Own"}}
    write_json(folder / "config.json", own | {"model_type": "kimi_k2", "eos_token_id": 501})
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    pattern = "|".join(PATTERN)
    return folder, tiktoken.Encoding(
        "own", pat_str=pattern, mergeable_ranks=ranks, special_tokens=SPECIAL
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A checkpoint whose only tokenizer is a SentencePiece model like that of Llama 2."""
    folder, written = tmp_path_factory.mktemp("llama"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.strip() for line in LINES if line.isascii() or "pear" in line),
        model_writer=written,
        model_type="bpe",
        vocab_size=VOCAB - 8,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    write_json(folder / "config.json", {"model_type": "mixtral", "vocab_size": VOCAB})
    return folder, sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())


def texts():
    rng, extras = random.Random(0), ["🙂", "é", " ", "   ", "\n\n", "1234123", "IT'S", "世界", "界"]
    return ["".join(rng.choices([*LINES, *extras * 30], k=8)) for _ in range(200)]


def test_a_tiktoken_model_gives_tiktokens_ids(kimi):
    (_, oracle), model = kimi, ServedModel(kimi[0], CONFIG)
    for text in [*texts(), "a<|im_end|> b<think>c"]:
        tokens = model.tokenizer.encode(text, add_special=True)
        assert tokens == oracle.encode(text, allowed_special="all")
        assert model.tokenizer.decode(tokens, keep_special=True) == text
    assert model.tokenizer.decode([502, 503, 506]) == "<think>"
    assert (model.eos_tokens, model.reasoning_markers) == ({501, 502}, ("<think>", "</think>"))


def test_a_sentencepiece_model_gives_sentencepieces_ids_after_one_bos(llama):
    tokenizer, oracle = ServedModel(llama[0], CONFIG).tokenizer, llama[1]
    for text in (text for text in texts() if "<" not in text):
        assert tokenizer.encode(text, add_special=True) == oracle.encode(text, add_bos=True)
        assert tokenizer.decode(oracle.encode(text)) == text
    assert tokenizer.encode("<s>a", add_special=True).count(oracle.bos_id()) == 1


@pytest.mark.parametrize("kind", ["kimi", "llama"])
def test_a_grammar_and_the_text_agree_on_each_tokens_bytes(request, kind):
    model, text = ServedModel(request.getfixturevalue(kind)[0], CONFIG), " the 世界🙂\n pear"
    tokenizer = model.tokenizer
    compiler = GrammarCompiler(tokenizer.to_json(), sorted(model.eos_tokens), 1000)
    for seed in range(10):
        # The second option keeps the grammar from settling the tokens itself.
        grammar = compiler.compile_now(f"start: {json.dumps(text, ensure_ascii=False)} | /[^é]*é/")
        rng, tokens, rest = random.Random(seed), [], text.encode()
        while rest:
            allowed = grammar.allowed().nonzero()[0].tolist()
            token = rng.choice([t for t in allowed if rest.startswith(tokenizer.token_bytes(t))])
            grammar.push(token)
            tokens.append(token)
            rest = rest.removeprefix(tokenizer.token_bytes(token))
        assert grammar.allowed()[tokenizer.eos_token]
        pieces = list(map(Detokenizer(tokenizer, keep_special=False).push, tokens))
        assert "".join(pieces) == text and "🙂" in pieces


@pytest.mark.parametrize("kind", ["kimi", "llama"])
def test_text_that_a_grammar_forces_gets_no_space_of_the_tokenizers(request, kind):
    model = ServedModel(request.getfixturevalue(kind)[0], CONFIG)
    compiler = GrammarCompiler(model.tokenizer.to_json(), sorted(model.eos_tokens), 1000)
    expected = {"a": "the 世界🙂", "pear": [1, 2]}
    schema = Schema({"const": expected}, strict=True, budget=WorkBudget())
    for seed in range(30):
        grammar = compiler.compile_now(f"start: {json_rule(schema, schema.root, one_line=False)}")
        rng, tokens = random.Random(seed), []
        while (token := int(rng.choice(grammar.allowed().nonzero()[0]))) not in model.eos_tokens:
            grammar.push(token)
            tokens.append(token)
        assert json.loads(model.tokenizer.decode_part(tokens)) == expected


def test_a_completion_keeps_the_space_of_its_first_token_unless_that_begins_the_text(llama):
    model = ServedModel(llama[0], CONFIG)
    for prompt, expected in [("a ripe", " pear"), ([llama[1].bos_id()], "pear")]:
        request = CompletionsEndpoint().parse(CompletionRequest(prompt=prompt)).request
        (choice,) = Preprocessor(model, EngineReady(VOCAB, 99)).prepare(request).choices("", None)
        output = RequestOutput("", llama[1].encode("pear"), finish_reason="length")
        assert choice.process(output).text == expected


def test_a_chat_drops_that_space_only_at_the_start_of_a_message(llama):
    source = "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ ending }}"
    model = ServedModel(llama[0], FrontendConfig(["m"], chat_template=source))
    begun = [QUESTION, {"role": "assistant", "content": "a ripe"}]
    for fields, expected in [
        ({}, "pear"),
        ({"chat_template_kwargs": {"ending": "\n"}}, " pear"),
        ({"messages": begun, "continue_final_message": True}, " pear"),
        ({"structured_outputs": {"regex": " pear"}}, " pear"),
    ]:
        assert answer(model, "pear", "length", **fields).text == expected


def test_a_bad_word_is_known_with_and_without_its_space(llama):
    model = ServedModel(llama[0], CONFIG)
    request = CompletionsEndpoint().parse(CompletionRequest(prompt="a", bad_words=["pear"])).request
    (prompt,) = Preprocessor(model, EngineReady(VOCAB, 99)).prepare(request).prompts
    assert list(map(model.tokenizer.decode_part, prompt.sampling.bad_words)) == ["pear", " pear"]


@pytest.mark.parametrize("source", ["{{ bos_token }}", ""])
def test_a_chat_has_one_bos_whether_or_not_its_template_writes_it(llama, source):
    config = FrontendConfig(["m"], chat_template=source + "{{ messages[0].content }}")
    with ScriptedServer(ServedModel(llama[0], config), config) as server:
        server.openai.chat.completions.create(model="m", messages=[QUESTION])
        counted = server.http.post("/tokenize", json={"messages": [QUESTION]}).json()
    assert counted["tokens"] == server.request.prompt == llama[1].encode("?", add_bos=True)


def test_a_base_model_completes_text_and_refuses_a_chat(llama):
    with ScriptedServer(ServedModel(llama[0], CONFIG), CONFIG) as server:
        server.say("pear\n🙂")
        reply = server.openai.completions.create(model="m", prompt="a ripe", echo=True)
        refusal = server.http.post("/v1/chat/completions", json={"messages": [QUESTION]})
    assert reply.choices[0].text == "a ripe pear\n🙂"
    assert refusal.status_code == 400 and "has no chat template" in refusal.text


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    text_model(folder)
    return folder, None


@pytest.mark.parametrize(
    ("kind", "name", "content", "complaint"),
    [
        ("plain", "generation_config.json", {"eos_token_id": "2"}, "must be a token id"),
        ("plain", "generation_config.json", {"eos_token_id": [0, True]}, "must be a token id"),
        ("plain", "generation_config.json", {"eos_token_id": [0, -1]}, "token -1, outside"),
        ("plain", "generation_config.json", {"top_k": "many"}, "bad default"),
        ("plain", "generation_config.json", b"{", "not valid JSON"),
        ("plain", "generation_config.json", b"[]", "must hold a JSON object"),
        ("plain", "config.json", {"eos_token_id": "</s>"}, "must be a token id"),
        ("plain", "config.json", {"text_config": {"vocab_size": 9, "eos_token_id": 9}}, "of 9"),
        ("llama", "tokenizer_config.json", {"eos_token": 7}, "bad value"),
        ("plain", "tokenizer_config.json", b"\xff", "not valid JSON"),
        ("plain", "special_tokens_map.json", b"", "not valid JSON"),
        ("plain", "tokenizer.json", b"{}", "malformed"),
        ("plain", "chat_template.jinja", b"{% if %}", "line 1"),
        ("plain", "chat_template.jinja", b"\xff", "not UTF-8"),
        ("llama", "tokenizer.model", b"version https://git-lfs", "not a SentencePiece model"),
        ("kimi", "tiktoken.model", b"YQ== 0\n?? 1", "line 2"),
        ("kimi", "tiktoken.model", b"YQ== 0", "every byte"),
        ("kimi", "tokenization_own.py", b"pat_str = '('", "bad `pat_str`"),
        ("kimi", "tokenization_own.py", b"pat_str = (", "not valid Python"),
        ("kimi", "tokenizer_config.json", {"added_tokens_decoder": {3: {"content": "x"}}}, "id 3"),
    ],
)
def test_a_malformed_file_is_refused_by_name(request, tmp_path, kind, name, content, complaint):
    path = shutil.copytree(request.getfixturevalue(kind)[0], tmp_path / "model") / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | content)
    with pytest.raises(ValueError, match=complaint) as caught:
        ServedModel(path.parent, CONFIG)
    assert name in str(caught.value)


def test_a_tiktoken_model_without_its_pattern_is_refused(kimi, tmp_path):
    folder = shutil.copytree(kimi[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.py"))
    with pytest.raises(ValueError, match=r"no tokenization_\*\.py"):
        ServedModel(folder, CONFIG)
