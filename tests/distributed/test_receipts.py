"""Receipts from real servers, verified over HTTP and by `lockstep verify` on other ranks."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import LOCKSTEP, Command, Server

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24, "receipt": True}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 30}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
MARKERS = {"start_token": 1, "end_token": 2}
STOPS = {"stop": "aaa", "allowed_token_ids": [66]}
TO_THE_END = {"sampling_params": {"ignore_eos": True}}
ASKED = [
    ("/v1/chat/completions", CHAT | {"n": 2, "presence_penalty": 1, "logit_bias": {"70": 3}}),
    ("/v1/chat/completions", CHAT | {"guided_json": SCHEMA, "max_tokens": 90}),
    ("/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": "required"}),
    ("/v1/completions", {"prompt": "a b", "temperature": 0, "bad_words": ["c"], "receipt": True}),
    ("/v1/completions", {"prompt": "a", "max_tokens": 99, "receipt": True} | STOPS),
    ("/inference/v1/generate", {"token_ids": [5] * 100, "receipt": True} | TO_THE_END),
]  # fmt: skip


@pytest.fixture(scope="module")
def server(granite):
    options = "--max-seq-len 400 -dp 2 -q int8 --tool-call-parser hermes"
    with Server(granite, options) as running:
        yield running


@pytest.fixture(scope="module")
def replies(server):
    with ThreadPoolExecutor(len(ASKED)) as pool:
        asked = pool.map(lambda each: server.http.post(each[0], json=each[1]), ASKED)
        return [each.json() for each in asked]


@pytest.fixture(scope="module")
def receipt(server):
    reply = server.complete([5, 6, 7], 12, 1, extra={"receipt": True}, seed=-(2**63))
    return reply.choices[0].receipt


def results(server, body):
    content = body if isinstance(body, bytes) else json.dumps(body)
    answer = server.http.post("/v1/verify", content=content).raise_for_status().json()
    assert answer["verified"] == all(each["status"] == "verified" for each in answer["results"])
    return [(each["status"], each["position"]) for each in answer["results"]]


def changed(receipt, path, value):
    *parents, last = path
    part = receipt = copy.deepcopy(receipt)
    for name in parents:
        part = part[name]
    part[last] = value(part[last]) if callable(value) else value
    return receipt


def verify(file, *options):
    with Command([*LOCKSTEP, "verify", file, *options]) as command:
        return command.finish(), command.output.splitlines() or command.log


def test_the_format(server, receipt):
    digest, origin = receipt["logits_digest"], receipt["origin"]
    assert receipt == {
        "format": 1,
        "model": server.model,
        "origin": origin | {"revision": None, "quantization": "int8", "kv_cache_dtype": "auto"},
        "prompt_token_ids": [5, 6, 7],
        "parameters": {
            "seed": "-9223372036854775808", "temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0,
            "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1,
            "logit_bias": {}, "min_tokens": 0, "bad_words_ids": [], "allowed_token_ids": None,
            "stop_token_ids": [], "reasoning": None, "grammar": None, "grammar_frame": None,
        },
        "token_ids": server.tokens([5, 6, 7], 12, temperature=1, seed=-(2**63)),
        "logits_digest": digest,
    }  # fmt: skip
    assert len(bytes.fromhex(digest)) == 4 * 12 and len(origin) == 7
    assert origin.keys() >= {"model_digest", "release", "kernels", "dtype"}


def test_every_kind_of_answer_is_verified(server, replies):
    assert all("choices" in each for each in replies), replies
    assert results(server, replies) == [("verified", None)] * 7
    stopped, full = (each["choices"][0]["receipt"] for each in replies[-2:])
    assert len(stopped["token_ids"]) == replies[-2]["usage"]["completion_tokens"] < 99
    assert len(full["prompt_token_ids"] + full["token_ids"]) == 400


def test_a_stream_ends_with_the_same_receipt(server, receipt):
    stream = server.complete([5, 6, 7], 12, 1, extra={"receipt": True}, seed=-(2**63), stream=True)
    *earlier, last = (getattr(chunk.choices[0], "receipt", None) for chunk in stream)
    assert last == receipt and not any(earlier)


@pytest.mark.parametrize(
    ("path", "value", "position"),
    [
        (("token_ids", 4), lambda token: token ^ 1, 4),
        (("token_ids", 11), 10**9, 11),
        (("prompt_token_ids", 0), 9, 0),
        (("logits_digest",), lambda d: d[:63] + "01"[d[63] == "0"] + d[64:], 7),
        (("parameters", "allowed_token_ids"), [3], 0),
    ],
)
def test_a_forgery_differs_at_its_first_position(server, receipt, path, value, position):
    assert results(server, changed(receipt, path, value)) == [("differs", position)]


def test_so_do_another_seed_and_an_answer_that_goes_on_after_a_stop(server, receipt):
    assert results(server, changed(receipt, ("parameters", "seed"), "1"))[0][0] == "differs"
    stops = changed(receipt, ("parameters", "stop_token_ids"), receipt["token_ids"][:1])
    assert results(server, stops) == [("differs", 1)]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *((("origin", name), "other") for name in ("model_digest", "release", "kernels")),
        (("prompt_token_ids",), [5] * 390),
        (("token_ids", 0), 10**9),
        (("parameters", "grammar"), "start: ("),
        (("parameters", "reasoning"), MARKERS | {"end_token": 10**30}),
    ],
)
def test_a_receipt_that_cannot_be_run_harms_no_other(server, receipt, path, value):
    found = results(server, [changed(receipt, path, value), receipt, {"receipt": None}])
    assert [status for status, _ in found] == ["unverifiable", "verified", "unverifiable"]


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        (("format",), 2, "format 2"),
        (("logits_digest",), "00", "8 digits"),
        (("parameters", "temperature"), float("nan"), "temperature"),
        (("parameters", "seed"), "9" * 19, "64 bits"),
        (("parameters", "reasoning"), MARKERS | {"min_tokens": 10**30}, "64"),
        (("parameters", "grammar"), "\ud800", "not a valid receipt"),
        (("parameters", "top_a"), 1, "top_a"),
    ],
)  # fmt: skip
def test_a_malformed_receipt_is_refused(server, receipt, path, value, complaint):
    response = server.http.post("/v1/verify", content=json.dumps(changed(receipt, path, value)))
    assert response.status_code == 400 and complaint in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[1]", b"[" * 999, b'{"choices": [1]}', b"\xff\xff"])
def test_so_is_a_body_that_holds_none(server, body):
    assert server.http.post("/v1/verify", content=body).status_code == 400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_receipts_may_be_indented_and_stand_one_after_another(server, receipt, encoding):
    text = (json.dumps(receipt, indent=2) + "\n").replace("\n", "\r\n")
    assert results(server, text.encode(encoding) * 2) == [("verified", None)] * 2


def test_other_protocols_refuse_to_give_one(server):
    for route, body in {"/v1/responses": {"input": "a"}, "/v1/messages": CHAT}.items():
        response = server.http.post(route, json=body | {"model": server.model, "receipt": True})
        assert response.status_code == 400 and "receipt" in response.text


def test_the_command_loads_the_receipts_model_on_other_ranks(replies, receipt, tmp_path):
    (file := tmp_path / "replies.json").write_text(json.dumps(replies))
    status, lines = verify(file, "--ranks", 3)
    assert status == 0 and len(lines) == 7 and lines[1].startswith("item 1, choice 1: verified.")
    file.write_text(json.dumps(changed(receipt, ("token_ids", 4), lambda token: token ^ 1)))
    status, (line,) = verify(file)
    assert status == 1 and line.startswith("item 1: differs. At position 4,")


def test_the_command_tells_a_difference_from_all_else(receipt, qwen3, tmp_path):
    (file := tmp_path / "receipt.json").write_text(json.dumps(receipt))
    status, (line,) = verify(file, "--model", qwen3)
    assert status == 2 and "for the model" in line
    assert verify(file, "--model", tmp_path)[0] == 3
    file.write_text(json.dumps(changed(receipt, ("origin", "release"), "0.0.1")))
    status, log = verify(file)
    assert status == 2 and "release '0.0.1'" in log


def test_a_batch_jobs_results_are_verified(server, granite, tmp_path):
    bodies = {"good": CHAT, "error": {"messages": []}}
    lines = ({"custom_id": k, "url": "/v1/chat/completions", "body": v} for k, v in bodies.items())
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = ["generate", "--model", granite, "-q", "int8", "-i", source, "-o", tmp_path / "out"]
    with Command([*LOCKSTEP, *job, "--device", "cpu"]) as command:
        assert command.finish() == 0
    assert results(server, (tmp_path / "out").read_bytes()) == [("verified", None)]
    status, (line,) = verify(tmp_path / "out")
    assert status == 0 and line.startswith('"good": verified.')


def test_a_server_whose_bits_can_differ_gives_none(granite):
    with Server(granite, "--content-loop-watchdog", ranks=1) as server:
        response = server.http.post("/v1/chat/completions", json=CHAT)
    assert response.status_code == 400 and "--content-loop-watchdog" in response.text
