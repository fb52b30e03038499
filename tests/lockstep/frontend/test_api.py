"""The HTTP API on two real ranks, through OpenAI's client."""

import json
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.deploy.manifests import queries
from tests.support.checkpoints import VOCAB
from tests.support.processes import Server, wait_for
from tests.support.rig import plain_tokens, prompt

HELLO = [{"role": "user", "content": "Héllo"}]
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(glm):
    options = "--speculative mtp --num-drafts 3 --max-num-seqs 2 --max-queue-size 2"
    with Server(glm, options) as server:
        yield server
        assert server.interrupt() == 130
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def tokenizer(glm):
    return AutoTokenizer.from_pretrained(glm)


def test_a_chat_is_the_same_streamed_or_not(server, glm, tokenizer):
    params = {"model": server.model, "messages": HELLO, "temperature": 0, "extra_body": IDS}
    whole = server.client.chat.completions.create(**params, max_tokens=40)
    *chunks, last = server.client.chat.completions.create(
        **params, max_completion_tokens=40, stream=True, stream_options={"include_usage": True}
    )
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    (choice,) = whole.choices
    assert choice.token_ids == plain_tokens(glm, ids, 40)
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [t for chunk in chunks for t in chunk.choices[0].token_ids] == choice.token_ids
    assert chunks[0].choices[0].delta.role == choice.message.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (whole.object, last.object) == ("chat.completion", "chat.completion.chunk")
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.total_tokens) == (len(ids), len(ids) + 40)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_a_reply_can_be_sent_back_as_it_came(server):
    create = server.client.chat.completions.create
    first = create(model=server.model, messages=HELLO, max_tokens=3).choices[0].message
    parts = {"role": "user", "content": [{"type": "text", "text": "And?"}]}
    second = create(model=server.model, messages=[*HELLO, first.model_dump(), parts], max_tokens=3)
    assert second.usage.prompt_tokens > 40


def test_a_completion_takes_text_or_token_ids(server, tokenizer):
    ids = tokenizer.encode("Once upon")
    answers = [server.tokens(form, None) for form in ("Once upon", ["Once upon"], ids, [ids])]
    assert answers == [answers[0]] * 4
    assert len(answers[0]) == 16


def test_a_seed_fixes_a_sample(server):
    def sample(**more):
        return server.tokens(prompt(6), 30, temperature=1, **more)

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert sample(top_p=1e-9) == sample(top_p=0) == server.tokens(prompt(6), 30)


def test_text_ids_and_usage_end_together_at_a_stop_string(server, tokenizer):
    tokens = server.tokens(prompt(11), 60)

    def text(count):
        return tokenizer.decode(tokens[:count], skip_special_tokens=True)

    stops = [text(60)[at : at + 5] for at in range(3, 100, 4)]
    for stop in [stop for stop in stops if stop.isascii()][:8]:
        count = next(count for count in range(61) if stop in text(count))
        whole = server.complete(prompt(11), 60, stop=stop)
        chunks = [c.choices[0] for c in server.complete(prompt(11), 60, stop=[stop], stream=True)]
        (choice,) = whole.choices
        assert choice.text == "".join(c.text for c in chunks) == text(60).partition(stop)[0]
        assert choice.token_ids == [t for c in chunks for t in c.token_ids] == tokens[:count]
        assert whole.usage.completion_tokens == count
        assert choice.finish_reason == chunks[-1].finish_reason == "stop"
    assert whole.usage.completion_tokens > 8


def test_eos_ends_an_answer_unless_it_is_ignored(server):
    for seed in range(30):
        sampling = {"temperature": 2, "seed": seed}
        if 0 in (tokens := server.tokens([9], 300, **sampling)):
            break
    (choice,) = server.complete([9], 300, ignore_eos=False, **sampling).choices
    assert (choice.token_ids, choice.finish_reason) == (tokens[: tokens.index(0) + 1], "stop")


def test_models_health_and_metrics(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == (server.model, 4096)
    assert server.client.models.retrieve(server.model) == card
    assert server.http.get("/health").status_code == 200

    def read():
        names = ["spec_decode_num_accepted_tokens_total", "generation_tokens_total"]
        paths = [server.metric("verdicts_total", path=path) for path in ("device", "host")]
        return [*paths, *map(server.metric, names)]

    wait_for(lambda: server.metric("num_requests_running") == 0)
    before = read()
    server.tokens(prompt(4), 50)
    device, host, accepted, generated = (b - a for a, b in zip(before, read(), strict=True))
    assert (device + accepted, host, generated) == (50, 0, 50)
    assert accepted > 0
    server.tokens(prompt(4), 1, temperature=1)
    assert read()[:2] == [before[0] + device, before[1] + 1]


def test_latencies_phases_and_expert_load_add_up(server, glm):
    def read():
        time.sleep(0.2)  # Rank 0 reports the expert load shortly after the last tokens.
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        sums = Counter()
        for sample in (sample for family in families for sample in family.samples):
            label = sample.labels.get("phase") or sample.labels.get("layer") or ""
            sums[sample.name.removeprefix("lockstep:") + label] += sample.value
        return sums

    before, began = read(), time.monotonic()
    server.tokens(prompt(40, seed=77), 30)
    took, after = time.monotonic() - began, read()
    increase = {name: after[name] - before[name] for name in after}
    for name in ("time_to_first_token", "request_queue_time", "e2e_request_latency"):
        assert increase[f"{name}_seconds_count"] == 1
    assert increase["inter_token_latency_seconds_count"] == increase["steps_total"] - 1
    assert (increase["request_prompt_tokens_sum"], increase["request_generation_tokens_sum"]) == (
        40,
        30,
    )
    parts = [
        increase[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")
    ]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(increase["e2e_request_latency_seconds_sum"])
    assert increase["inter_token_latency_seconds_sum"] == pytest.approx(parts[2])
    phases = [f"step_phase_seconds_total{p}" for p in ("schedule", "verify", "propose", "verdict")]
    assert all(0 < increase[phase] < took for phase in phases)

    rows = 40 + increase["steps_total"] - 1 + increase["spec_decode_num_draft_tokens_total"]
    top_k = json.loads((glm / "config.json").read_text())["num_experts_per_tok"]
    assert increase["expert_rows_total0"] == rows * top_k
    layers = sum(value for name, value in increase.items() if name.startswith("expert_rows"))
    assert increase["rank_expert_rows_total"] == layers
    assert all(server.metric("rank_expert_rows_total", rank=r) > 0 for r in "01")

    profile = server.http.get("/expert-profile").json()
    assert (profile["format"], sum(profile["rows"][0])) == (1, after["expert_rows_total0"])

    exported = server.http.get("/metrics").text
    for name in re.findall(r"lockstep:\w+", " ".join(queries())):
        assert re.search(f"^{name}[ {{]", exported, re.MULTILINE), name


COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# Each case has a route, a body, the status, and words that the error message must contain.
BAD_REQUESTS = {
    "malformed": (COMPLETIONS, b'{"prompt": ', 400, "not a valid JSON"),
    "not an object": (COMPLETIONS, b"[1]", 400, "JSON object"),
    "not UTF-8": (COMPLETIONS, b'{"prompt": "\xff"}', 400, "not a valid JSON"),
    "half a character": (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "not a valid JSON"),
    "deep": (COMPLETIONS, b'{"prompt": ' + b"[" * 10**6, 400, "nested too deeply"),
    "huge": (COMPLETIONS, {"prompt": "x" * (4 << 20)}, 413, "limit of 4194304 bytes"),
    "no prompt": (COMPLETIONS, {}, 400, "prompt"),
    "empty text": (COMPLETIONS, {"prompt": ""}, 400, "empty"),
    "empty ids": (COMPLETIONS, {"prompt": [], "stream": True}, 400, "empty"),
    "overlong": (COMPLETIONS, {"prompt": "x" * 9000, "stream": True}, 400, "9000 tokens"),
    "too many tokens": (COMPLETIONS, {"prompt": "x", "max_tokens": 10**18}, 400, "length is 4096"),
    "outside": (COMPLETIONS, {"prompt": [1, VOCAB]}, 400, "outside the vocabulary"),
    "negative": (COMPLETIONS, {"prompt": [-1]}, 400, "outside the vocabulary"),
    "enormous": (COMPLETIONS, {"prompt": [10**30]}, 400, "outside the vocabulary"),
    "not ids": (COMPLETIONS, {"prompt": [1, True]}, 400, "token ids"),
    "temperature": (COMPLETIONS, {"prompt": "x", "temperature": -1}, 400, "temperature"),
    "top_p": (COMPLETIONS, {"prompt": "x", "top_p": -1}, 400, "top_p"),
    "seed": (COMPLETIONS, {"prompt": "x", "seed": 2**64}, 400, "seed"),
    "max_tokens": (COMPLETIONS, {"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
    "empty stop": (COMPLETIONS, {"prompt": "x", "stop": [""]}, 400, "stop"),
    "many stops": (COMPLETIONS, {"prompt": "x", "stop": ["a"] * 17}, 400, "16"),
    "n": (COMPLETIONS, {"prompt": "x", "n": 129}, 400, "128"),
    "prompts": (COMPLETIONS, {"prompt": ["x"] * 65, "n": 2}, 400, "at most 128"),
    "too many choices": (COMPLETIONS, {"prompt": "x", "n": 5}, 400, "more than the server holds"),
    "nesting": (CHAT, b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "64 levels"),
    "logprobs": (COMPLETIONS, {"prompt": "x", "logprobs": 21}, 400, "logprobs"),
    "too many logprobs": (
        CHAT,
        {"messages": HELLO, "n": 99, "logprobs": True, "top_logprobs": 9},
        400,
        "1000000",
    ),
    "top alone": (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "needs `logprobs"),
    "penalty": (COMPLETIONS, {"prompt": "x", "presence_penalty": 3}, 400, "presence_penalty"),
    "min_p": (COMPLETIONS, {"prompt": "x", "min_p": 2}, 400, "min_p"),
    "top_k": (COMPLETIONS, {"prompt": "x", "top_k": -2}, 400, "top_k"),
    "bias key": (COMPLETIONS, {"prompt": "x", "logit_bias": {"a": 1}}, 400, "logit_bias"),
    "bias id": (
        COMPLETIONS,
        {"prompt": "x", "logit_bias": {VOCAB: 1}},
        400,
        "outside the vocabulary",
    ),
    "stop id": (
        COMPLETIONS,
        {"prompt": "x", "stop_token_ids": [VOCAB]},
        400,
        "outside the vocabulary",
    ),
    "min_tokens": (
        COMPLETIONS,
        {"prompt": "x", "min_tokens": 9, "max_tokens": 3},
        400,
        "min_tokens",
    ),
    "regex": (COMPLETIONS, {"prompt": "x", "guided_regex": "(", "stream": True}, 400, "unclosed"),
    "schema": (COMPLETIONS, {"prompt": "x", "guided_json": {"type": "colour"}}, 400, "colour"),
    "remote": (
        COMPLETIONS,
        {"prompt": "x", "guided_json": {"$ref": "other.json"}},
        400,
        "cannot be used",
    ),
    "big schema": (
        COMPLETIONS,
        {"prompt": "x", "guided_regex": "a" * 200_000},
        400,
        "131072 bytes",
    ),
    "grammar": (COMPLETIONS, {"prompt": "x", "guided_grammar": "root ::= ("}, 400, "grammar"),
    "two": (
        COMPLETIONS,
        {"prompt": "x", "guided_regex": "a", "guided_choice": ["a"]},
        400,
        "Only one",
    ),
    "no tool": (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "not in `tools`"),
    "no thinking": (CHAT, {"messages": HELLO, "thinking_token_budget": 5}, 400, "does not think"),
    "kwargs": (
        CHAT,
        {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
        400,
        "cannot be set",
    ),
    "detokenize": ("/detokenize", {"tokens": [VOCAB]}, 400, "outside the vocabulary"),
    "unsupported": (CHAT, {"messages": HELLO, "best_of": 2}, 400, "`best_of` is not supported"),
    "allowed id": (COMPLETIONS, {"prompt": "x", "allowed_token_ids": [VOCAB]}, 400, "outside"),
    "truncation": (COMPLETIONS, {"prompt": "x", "truncate_prompt_tokens": 0}, 400, "at least 1"),
    "2 million ids": (COMPLETIONS, b'{"prompt": [' + b"1," * 2 * 10**6 + b"1]}", 400, "length is"),
    "no messages": (CHAT, {"messages": []}, 400, "messages"),
    "image": (CHAT, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "image"),
    "template": (CHAT, {"messages": [{"role": "assistant", "content": ""}]}, 400, "speaks first"),
    "model": (CHAT, {"messages": HELLO, "model": "other"}, 404, "`other` does not exist"),
    "route": ("/v1/embeddings", {}, 404, "/v1/embeddings"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_bad_input_is_named_and_the_server_goes_on(server, name):
    route, body, status, cause = BAD_REQUESTS[name]
    response = server.http.post(
        route, content=body if isinstance(body, bytes) else json.dumps(body)
    )
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert cause in error["message"]
    assert len(server.tokens([3], 2)) == 2


def test_neutral_values_are_accepted(server):
    neutral = {"n": 1, "presence_penalty": 0, "logit_bias": {}, "logprobs": None, "user": "u"}
    assert server.tokens([3], 5, **neutral) == server.tokens([3], 5)


def open_request(server, stream):
    """Start a long request on a raw socket, so that the test can disconnect at any time."""
    body = json.dumps({"prompt": [3], "max_tokens": 4000, "stream": stream} | IDS).encode()
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body))
    connection.sendall(body)
    return connection


def test_a_full_queue_gets_429_and_clients_that_leave_free_their_places(server):
    def load():
        return [server.metric(f"num_requests_{state}") for state in ("running", "waiting")]

    finished = server.metric("request_success_total", finished_reason="length")
    connections = []
    for stream, expected in [(True, [1, 0]), (False, [2, 0]), (True, [2, 1]), (False, [2, 2])]:
        connections.append(open_request(server, stream))
        wait_for(lambda expected=expected: load() == expected)
    with pytest.raises(openai.RateLimitError) as caught:
        server.tokens([3], 1)
    assert caught.value.response.headers["retry-after"] == "1"
    for expected in ([2, 1], [2, 0], [1, 0], [0, 0]):
        connections.pop().close()
        wait_for(lambda expected=expected: load() == expected)
    assert server.metric("request_success_total", finished_reason="length") == finished
    assert server.metric("kv_cache_usage_perc") == 0


def test_concurrent_requests_get_their_own_answers(server, glm):
    prompts = [prompt(5 + 9 * n, seed=n) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda ids: server.tokens(ids, 40), prompts))
    assert answers == [plain_tokens(glm, ids, 40) for ids in prompts]
