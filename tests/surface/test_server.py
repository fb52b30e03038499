"""Replies, errors, headers, metrics and flight records, from one server on two real ranks."""

import json
import re
from collections import defaultdict
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import LOCKSTEP, Command, Server, free_port, status_of, wait_for
from tests.surface.compare import assert_listed, fields, under

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BATCH, QUEUE = 16, 4
MESSAGES = [{"role": "user", "content": "Hi"}]
SHORT = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# The model is made to think, and then to call a tool.
FULL_CHAT = {
    "messages": MESSAGES,
    "max_tokens": 200,
    "tools": [{"type": "function", "function": {"name": "now"}}],
    "tool_choice": {"type": "function", "function": {"name": "now"}},
    "logit_bias": {"258": 100, "70": 50},
    "thinking_token_budget": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "prompt_logprobs": 1,
    "return_token_ids": True,
}
FULL_COMPLETION = SHORT | {"logprobs": 1, "prompt_logprobs": 1, "return_token_ids": True}

ENVELOPE = (
    "id object created model system_fingerprint "
    + under("choices", "index finish_reason stop_reason")
    + under(
        "usage",
        "prompt_tokens completion_tokens total_tokens prompt_tokens_details.cached_tokens "
        "completion_tokens_details.reasoning_tokens",
    )
)
PROMPT_LOGPROBS = under("prompt_logprobs.*", "logprob rank decoded_token")
EXTRAS = under("choices", "token_ids" + PROMPT_LOGPROBS)
CHAT_LOGPROBS = " choices.logprobs.refusal" + under(
    "choices.logprobs.content", "token logprob bytes" + under("top_logprobs", "token logprob bytes")
)
MESSAGE = "role content reasoning reasoning_content" + under(
    "tool_calls", "id type function.name function.arguments"
)
COMPLETION = under(
    "choices", "text" + under("logprobs", "tokens token_logprobs top_logprobs.* text_offset")
)
MAPS = ["prompt_logprobs", "choices.prompt_logprobs", "choices.logprobs.top_logprobs"]
# A route, a request, and the reply's `object`, finish reason and fields beside the envelope's.
REPLIES = {
    "plain chat": (
        CHAT,
        {"messages": MESSAGES, "guided_choice": ["yes"], "logit_bias": {"258": -100}},
        "chat.completion",
        "stop",
        "choices.logprobs" + under("choices.message", "role content refusal"),
    ),
    "full chat": (
        CHAT,
        FULL_CHAT,
        "chat.completion",
        "tool_calls",
        EXTRAS
        + "prompt_token_ids"
        + CHAT_LOGPROBS
        + PROMPT_LOGPROBS
        + under("choices.message", MESSAGE + "refusal"),
    ),
    "streamed chat": (
        CHAT,
        FULL_CHAT | STREAM,
        "chat.completion.chunk",
        "tool_calls",
        EXTRAS
        + "prompt_token_ids"
        + CHAT_LOGPROBS
        + under("choices.delta", MESSAGE + "tool_calls.index"),
    ),
    "plain completion": (
        COMPLETIONS,
        SHORT,
        "text_completion",
        "length",
        "choices.logprobs choices.text",
    ),
    "full completion": (
        COMPLETIONS,
        FULL_COMPLETION,
        "text_completion",
        "length",
        EXTRAS + COMPLETION + "choices.prompt_token_ids",
    ),
    "streamed completion": (
        COMPLETIONS,
        FULL_COMPLETION | STREAM,
        "text_completion",
        "length",
        EXTRAS + COMPLETION + "choices.prompt_token_ids",
    ),
}
RESPONSE = """
    id object created_at model status error incomplete_details instructions previous_response_id
    store max_output_tokens temperature top_p tools tool_choice parallel_tool_calls metadata
    text.format.type reasoning.effort reasoning.summary truncation system_fingerprint
    output.id output.type output.status output.summary output.role output.content.type
    output.content.text output.content.annotations output.content.logprobs
    usage.input_tokens usage.output_tokens usage.total_tokens
    usage.input_tokens_details.cached_tokens usage.input_tokens_details.cache_write_tokens
    usage.output_tokens_details.reasoning_tokens
"""
ANTHROPIC_MESSAGE = """
    id type role model stop_reason stop_sequence system_fingerprint
    content.type content.thinking content.signature content.id content.name content.input
    usage.input_tokens usage.output_tokens usage.cache_read_input_tokens
    usage.cache_creation_input_tokens
"""
CALLING = {"tools": [{"name": "now"}], "tool_choice": {"type": "tool", "name": "now"}}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 2}}
OTHER_PROTOCOLS = [
    (
        "/v1/responses",
        {"input": "Hi", "reasoning": {"effort": "minimal"}, "guided_choice": ["yes"]},
        RESPONSE,
    ),
    ("/v1/messages", {"messages": MESSAGES} | CALLING | THINKING, ANTHROPIC_MESSAGE),
    ("/v1/messages/count_tokens", {"messages": MESSAGES}, "input_tokens"),
]
MODEL_CARD = "id object created owned_by max_model_len"
HEADERS = "date server x-request-id content-type"
JSON_HEADERS = f"{HEADERS} content-length"
STREAM_HEADERS = f"{HEADERS} cache-control transfer-encoding"

# A route, a request, and the error's status, code and param.
REFUSALS = [
    (COMPLETIONS, {"prompt": ""}, 400, "invalid_prompt", "prompt"),
    (COMPLETIONS, SHORT | {"max_tokens": 10**6}, 400, "context_length_exceeded", None),
    (COMPLETIONS, SHORT | {"guided_regex": "("}, 400, "invalid_grammar", None),
    (COMPLETIONS, SHORT | {"best_of": 2}, 400, "unsupported_parameter", "best_of"),
    (COMPLETIONS, SHORT | {"temperature": 3}, 400, None, "temperature"),
    (COMPLETIONS, SHORT | {"model": "other"}, 404, "model_not_found", "model"),
    (COMPLETIONS, {"prompt": "a" * (4 << 20)}, 413, None, None),
    ("/absent", {}, 404, None, None),
    ("/health", {}, 405, None, None),
]

# Each metric, without the prefix `lockstep:`, with its type and its labels.
GAUGE, COUNTER = ("gauge", {"model_name"}), ("counter", {"model_name"})
HISTOGRAM = "histogram", {"model_name", "le"}
METRICS = {
    "num_requests_running": GAUGE,
    "num_requests_waiting": GAUGE,
    "kv_cache_usage_perc": GAUGE,
    "prompt_tokens_total": COUNTER,
    "generation_tokens_total": COUNTER,
    "request_success_total": ("counter", {"model_name", "finished_reason"}),
    "prefix_cache_queries_total": COUNTER,
    "prefix_cache_hits_total": COUNTER,
    "num_preemptions_total": COUNTER,
    "return_overflows_total": COUNTER,
    "spec_decode_num_drafts_total": COUNTER,
    "spec_decode_num_draft_tokens_total": COUNTER,
    "spec_decode_num_accepted_tokens_total": COUNTER,
    "time_to_first_token_seconds": HISTOGRAM,
    "inter_token_latency_seconds": HISTOGRAM,
    "request_time_per_output_token_seconds": HISTOGRAM,
    "e2e_request_latency_seconds": HISTOGRAM,
    "request_queue_time_seconds": HISTOGRAM,
    "request_prefill_time_seconds": HISTOGRAM,
    "request_decode_time_seconds": HISTOGRAM,
    "request_inference_time_seconds": HISTOGRAM,
    "request_prompt_tokens": HISTOGRAM,
    "request_generation_tokens": HISTOGRAM,
    "request_prefill_kv_computed_tokens": HISTOGRAM,
    "request_params_max_tokens": HISTOGRAM,
    "request_max_num_generation_tokens": HISTOGRAM,
    "request_params_n": HISTOGRAM,
    "prompt_tokens_cached_total": COUNTER,
    "steps_total": COUNTER,
    "step_phase_seconds_total": ("counter", {"phase"}),
    "expert_rows_total": ("counter", {"layer", "expert"}),
    "rank_expert_rows_total": ("counter", {"rank"}),
    "group_requests_running": ("gauge", {"group"}),
    "group_kv_cache_usage_perc": ("gauge", {"group"}),
    "group_rows_total": ("counter", {"group"}),
    "verdicts_total": ("counter", {"path"}),
    "content_loops_total": ("counter", {"outcome"}),
    "verdict_mismatches_total": ("counter", set()),
    "rank_faults_total": ("counter", {"rank", "part"}),
    "not_finite_total": ("counter", set()),
    "ranks_left_out": ("gauge", set()),
    "restarts_total": ("counter", set()),
    "resumed_requests_total": ("counter", set()),
    "weight_updates_total": ("counter", set()),
    "paused": ("gauge", set()),
}
# Those above `steps_total` are also served with the prefix `vllm:`, as are these.
VLLM_METRICS = dict(list(METRICS.items())[: list(METRICS).index("steps_total")]) | {
    "gpu_cache_usage_perc": GAUGE,
    "gpu_prefix_cache_queries_total": COUNTER,
    "gpu_prefix_cache_hits_total": COUNTER,
    "time_per_output_token_seconds": HISTOGRAM,
    "cache_config_info": ("gauge", {"block_size", "num_gpu_blocks", "enable_prefix_caching"}),
}
LABEL_VALUES = {
    "model_name": "tiny",
    "finished_reason": "stop length",
    "phase": "idle schedule announce verify propose verdict",
    "path": "device host",
    "outcome": "rewound streamed too_many_rollbacks no_snapshot",
    "rank": "0 1",
}
SECONDS_BUCKETS = """
    0.001 0.0015 0.0025 0.004 0.006 0.01 0.015 0.025 0.04 0.06 0.1 0.15 0.25 0.4 0.6
    1.0 1.5 2.5 4.0 6.0 10.0 15.0 25.0 40.0 60.0 100.0 150.0 250.0 400.0 600.0 1000.0 +Inf
"""
TOKENS_BUCKETS = """
    1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 2000.0 5000.0
    10000.0 20000.0 50000.0 100000.0 200000.0 500000.0 +Inf
"""

FLIGHT_RECORD = (
    "format run rank ranks cause mismatch position steps.step steps.plan_digest steps.collectives"
    + under("steps.plan", "request slot start rows drafts armed propose token_ids")
    + under("steps.verdicts", "accepted next_token num_drafts position fingerprint fault")
    + under("steps.verdicts", "layer not_finite")
    + under("steps.layers", "residual normed routing sum")
)
POSITION = r"in (announce|verify|propose|verdict) of step \d+"


@pytest.fixture(scope="module")
def server(thinker):
    """The server, with its answers to the requests that have to come first."""
    port = free_port()
    options = (
        f"--served-model-name tiny --max-batch-size {BATCH} --max-queue-size {QUEUE} "
        f"--speculative mtp --num-drafts 1 --probe-port {port} --flight-tokens "
        "--drill token:1:1 --drill token:1:2"
    )
    with Server(thinker, options) as server:
        server.probes = f"http://127.0.0.1:{port}"
        server.early_profile = server.http.get("/expert-profile")
        server.drilled = server.http.post(COMPLETIONS, json=SHORT)
        server.drilled_stream = server.http.post(COMPLETIONS, json=SHORT | STREAM)
        server.http.post(COMPLETIONS, json=SHORT).raise_for_status()
        wait_for(lambda: server.http.get("/expert-profile").is_success)
        yield server


def events(text):
    *data, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in data)
    return [json.loads(event.removeprefix("data: ")) for event in data]


def described(body):
    assert_listed("fields of an error", fields(body), under("error", "message type param code"))
    return body["error"]["type"], body["error"]["code"], body["error"]["param"]


@contextmanager
def long_stream(server, choices):
    body = SHORT | STREAM | {"max_tokens": 4000, "n": choices}
    with server.http.stream("POST", COMPLETIONS, json=body) as response:
        assert response.status_code == 200
        yield response


def flight_records(server, pattern):
    """Wait for both ranks' records. They are under XDG_STATE_HOME, in lockstep/flights."""
    paths = [
        wait_for(lambda r=rank: min(server.flight_dir.glob(f"*{pattern}*{r}.json"), default=None))
        for rank in range(2)
    ]
    return [(path.name, json.loads(path.read_text())) for path in paths]


@pytest.mark.parametrize("name", REPLIES)
def test_the_fields_of_a_reply(server, name):
    route, body, kind, finish, listed = REPLIES[name]
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        parts, headers, media = events(response.text), STREAM_HEADERS, "text/event-stream"
    else:
        parts, headers, media = [response.json()], JSON_HEADERS, "application/json"
    assert_listed(f"fields of a {name}", fields(parts, MAPS), ENVELOPE + listed)
    assert_listed(f"headers of a {name}", response.headers.keys(), headers)
    assert response.headers["content-type"] == media
    assert {(part["object"], part["model"]) for part in parts} == {(kind, "tiny")}
    assert parts[0]["id"].startswith("chatcmpl-" if route == CHAT else "cmpl-")
    reasons = [choice["finish_reason"] for part in parts for choice in part["choices"]]
    assert reasons == [None] * (len(reasons) - 1) + [finish]


@pytest.mark.parametrize(("route", "body", "listed"), OTHER_PROTOCOLS)
def test_the_fields_of_a_reply_in_another_protocol(server, route, body, listed):
    forced = {"max_tokens": 400, "logit_bias": FULL_CHAT["logit_bias"] | {"259": -100}}
    reply = server.http.post(route, json=body | forced).json()
    assert_listed(f"fields of {route}", fields(reply), listed)


@pytest.mark.parametrize(
    ("route", "body", "listed"),
    [
        ("/tokenize", {"prompt": "Hi"}, "count max_model_len tokens token_strs"),
        ("/tokenize", {"messages": MESSAGES}, "count max_model_len tokens token_strs"),
        ("/detokenize", {"tokens": [70]}, "prompt"),
        ("/v1/models", None, "object" + under("data", MODEL_CARD)),
        ("/v1/models/tiny", None, MODEL_CARD),
        ("/expert-profile", None, "format rows"),
    ],
)
def test_the_fields_of_the_other_routes(server, route, body, listed):
    response = server.http.request("POST" if body else "GET", route, json=body)
    assert_listed(f"fields of {route}", fields(response.json()), listed)
    assert_listed(f"headers of {route}", response.headers.keys(), JSON_HEADERS)


def test_the_fixed_values_of_the_other_routes(server):
    models = server.http.get("/v1/models").json()
    (card,) = models["data"]
    assert (models["object"], card["object"], card["owned_by"]) == ("list", "model", "lockstep")
    assert server.http.get("/expert-profile").json()["format"] == 1


def test_health_and_the_probes(server):
    health = server.http.get("/health", headers={"x-request-id": "mine"})
    assert (health.status_code, health.text, health.headers["x-request-id"]) == (200, "", "mine")
    wait_for(lambda: status_of(f"{server.probes}/ready") == 200)
    wait_for(lambda: status_of(f"{server.probes}/live") == 200)
    wait_for(lambda: status_of(f"{server.probes}/health") == 404)


@pytest.mark.parametrize(("route", "body", "status", "code", "param"), REFUSALS)
def test_a_refusal(server, route, body, status, code, param):
    response = server.http.post(route, json=body)
    assert response.status_code == status
    assert described(response.json()) == ("invalid_request_error", code, param)
    assert_listed("headers of an error", response.headers.keys(), JSON_HEADERS)


def test_the_error_for_an_expert_profile_before_the_first_request(server):
    assert server.early_profile.status_code == 409
    assert described(server.early_profile.json()) == ("invalid_request_error", None, None)


def test_the_error_for_a_mismatch(server):
    assert server.drilled.status_code == 500
    for body in (server.drilled.json(), events(server.drilled_stream.text)[-1]):
        assert described(body) == ("server_error", "verdict_mismatch", None)


def test_the_error_for_a_full_queue(server):
    with long_stream(server, BATCH + QUEUE):
        response = server.http.post(COMPLETIONS, json=SHORT)
    wait_for(lambda: server.metric("num_requests_running") == 0)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert described(response.json()) == ("rate_limit_error", "queue_full", None)


def test_the_metrics(server):
    text = server.http.get("/metrics").text
    found, values = {}, defaultdict(set)
    for family in text_string_to_metric_families(text):
        name = family.name + ("_total" if family.type == "counter" else "")
        found[name] = family.type, {label for sample in family.samples for label in sample.labels}
        for sample in family.samples:
            for label, value in sample.labels.items():
                values[(name, label) if label == "le" else label].add(value)
    theirs = {f"vllm:{n}": (kind, {*tags, "engine"}) for n, (kind, tags) in VLLM_METRICS.items()}
    assert_listed("metrics", found, theirs | {f"lockstep:{n}": kind for n, kind in METRICS.items()})
    for label, listed in LABEL_VALUES.items():
        assert_listed(f"values of the label {label}", values[label], listed)
    for name in (name for name, kind in METRICS.items() if kind == HISTOGRAM):
        listed = SECONDS_BUCKETS if name.endswith("seconds") else TOKENS_BUCKETS
        listed = "1.0 2.0 5.0 10.0 20.0 +Inf" if name == "request_params_n" else listed
        assert_listed(f"buckets of {name}", values[f"lockstep:{name}", "le"], listed)


def test_the_flight_record_of_a_mismatch(server):
    for rank, (name, record) in enumerate(flight_records(server, "step")):
        assert_listed("fields of a flight record", fields(record), FLIGHT_RECORD)
        assert name == f"flight-{record['run']}-step{record['mismatch']:09}-rank{rank}.json"
        assert re.fullmatch(r"\d{8}T\d{6}-[0-9a-f]{4}", record["run"])
        assert (record["format"], record["rank"], record["ranks"]) == (1, rank, 2)
        assert record["cause"] == "the ranks disagreed"
        assert re.fullmatch(POSITION, record["position"])
        first = record["steps"][0]
        for kind in ("shards", "sum"):
            pattern = rf"the {kind} of \d+ bytes in verify of step 0"
            assert any(re.fullmatch(pattern, each) for each in first["collectives"])
        assert first["collectives"][-1] == "the exchange in verdict of step 0"
        assert first["verdicts"][0]["fault"] == "none"
    with Command([*LOCKSTEP, "explain", server.flight_dir]) as run:
        assert run.finish(60) == 0


@pytest.mark.slow
def test_the_json_of_bench(server, tmp_path):
    options = ["--url", server.url, "--suite", "sampling", "--runs", 1]
    with Command([*LOCKSTEP, "bench", *options, "--json", tmp_path / "bench.json"]) as run:
        assert run.finish() == 0
    report = json.loads((tmp_path / "bench.json").read_text())
    # The tables' columns are internal.
    listed = "format version model threads suites.sampling.title suites.sampling.rows.*"
    assert_listed("fields of bench --json", fields(report, ["suites.sampling.rows"]), listed)
    assert report["format"] == 1


def test_what_a_dead_rank_leaves(server):
    """This ends the server, so it comes last."""
    with long_stream(server, 1) as response:
        server.rank(1).kill()
        last = events(response.read().decode())[-1]
    assert described(last) == ("server_error", "unavailable", None)
    assert server.finish(60) != 0
    for rank, (name, record) in enumerate(flight_records(server, "stop")):
        assert name == f"flight-{record['run']}-stop-rank{rank}.json"
        assert record["mismatch"] is None
        assert re.match(f"rank 1 exited {POSITION}", record["cause"])
    line = next(line for line in server.events() if line["event"].startswith("stopping:"))
    assert line.keys() >= {"culprit", "step", "phase"}
