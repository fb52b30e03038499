"""The lists that a running server cannot give whole: routes, request fields and fixed texts."""

import asyncio

import httpx
import msgspec
import pytest
from msgspec import inspect

from tests.surface import internals
from tests.surface.compare import assert_listed, under, values

GET, POST = {"GET", "HEAD"}, {"POST"}
ROUTES = {
    "/v1/chat/completions": POST,
    "/v1/completions": POST,
    "/v1/responses": POST,
    "/v1/responses/{id}": GET | {"DELETE"},
    "/v1/messages": POST,
    "/v1/messages/count_tokens": POST,
    "/v1/verify": POST,
    "/tokenize": POST,
    "/detokenize": POST,
    "/v1/models": GET,
    "/v1/models/{id}": GET,
    "/health": GET,
    "/metrics": GET,
    "/expert-profile": GET,
    "/inference/v1/generate": POST,
}
# The routes of --enable-weight-updates, with their parameters in the notation below.
CONTROLS = {
    "/pause": 'mode="abort" clear_cache=true wait_for_inflight_requests=false'
    + values("mode", "abort wait keep"),
    "/resume": "",
    "/sleep": 'level=1 mode="abort"' + values("mode", "abort wait keep"),
    "/wake_up": "tags=[]" + values("tags", "weights kv_cache scheduling"),
    "/reset_prefix_cache": "",
    "/init_weight_transfer_engine": "init_info!"
    + under("init_info", "master_address! master_port! world_size! rank_offset=1 group_name")
    + under("init_info", "backend backend:gloo backend:nccl"),
    "/start_weight_update": "",
    "/update_weights": "weight_version weight_dir update_info"
    + under("update_info", "names! dtype_names! shapes!"),
    "/finish_weight_update": "weight_version",
    "/update_weight_version": "new_version!",
}
ROUTES |= dict.fromkeys(CONTROLS, POST)
ROUTES |= dict.fromkeys(["/is_paused", "/is_sleeping", "/weight_info", "/get_world_size"], GET)

# `name!` is required, `name=JSON` has that default, and the rest default to null. A field with a
# fixed set of values has an entry `name:value` for each.
SHARED = """
    model stream=false max_tokens min_tokens=0 temperature=1.0 top_p=1.0 top_k=0 min_p=0.0 seed
    presence_penalty=0.0 frequency_penalty=0.0 repetition_penalty=1.0 logit_bias={} stop=[]
    stop_token_ids=[] ignore_eos=false skip_special_tokens=true structured_outputs guided_json
    guided_regex guided_choice guided_grammar cache_salt="" bad_words=[] allowed_token_ids
    include_stop_str_in_output=false priority=0 truncate_prompt_tokens truncation_side="left"
    truncation_side:left truncation_side:right bad_words_ids=[]
""" + under("structured_outputs", "json json_object regex choice grammar disable_any_whitespace")
SAMPLING = (
    SHARED
    + "stream_options n=1 prompt_logprobs return_token_ids=false response_format user metadata"
    + " routed_experts_prompt_start=0 receipt=false"
    + under("stream_options", "include_usage continuous_usage_stats")
    + under("response_format", "type! type:text type:json_object type:json_schema json_schema")
    + under("response_format.json_schema", "schema! name description strict")
)
CALLED = 'function.name! function.arguments="{}" type="function" type:function '
TOOL = 'type="function" type:function function!' + under(
    "function", "name! description parameters strict"
)
CONVERSATION = (
    " tools=[] chat_template_kwargs={} add_generation_prompt=true continue_final_message=false"
    + under("messages", "role! content name tool_calls tool_call_id reasoning reasoning_content")
    + under("messages", "refusal function_call")
    + under("messages", values("role", "system developer user assistant tool"))
    + under("messages.content", "type! text refusal thinking")
    + values("messages.content.type", "text input_text output_text refusal thinking")
    + under("messages.tool_calls", CALLED + 'id="" function!')
    + under("tools", TOOL)
)
EFFORTS = "none minimal low medium high xhigh max"
TOOL_CHOICE = ' parallel_tool_calls=true tool_choice="auto"' + values(
    "tool_choice", "auto none required"
)
CHAT = (
    "messages! max_completion_tokens logprobs=false top_logprobs=0 thinking_token_budget "
    "min_thinking_tokens=0 documents include_reasoning=true reasoning_effort"
    + values("reasoning_effort", EFFORTS)
    + TOOL_CHOICE
    + under("tool_choice", CALLED + "function type:allowed_tools allowed_tools")
    + under("tool_choice.allowed_tools", 'tools! mode="auto" mode:auto mode:required')
    + under("tool_choice.allowed_tools.tools", TOOL)
)
PART = "type! text refusal" + values(
    "type", "input_text output_text text refusal reasoning_text summary_text"
)
RESPONSES_TOOL = "type! name description parameters strict format tools"
RESPONSES = (
    "input=[] instructions previous_response_id store=true max_output_tokens tools=[] text "
    "text.format reasoning reasoning.effort include=[] metadata={} chat_template_kwargs={}"
    + values("reasoning.effort", EFFORTS)
    + under("input", "type id role content summary call_id name namespace arguments input output")
    + values("input.type", "message reasoning function_call function_call_output item_reference")
    + values("input.type", "custom_tool_call custom_tool_call_output")
    + values("input.role", "system developer user assistant")
    + "".join(under(f"input.{name}", PART) for name in ("content", "summary", "output"))
    + under("tools", RESPONSES_TOOL)
    + TOOL_CHOICE
    + under("tool_choice", "type! name mode mode:auto mode:required tools")
    + values("tool_choice.type", "function custom allowed_tools")
    + under("tool_choice.tools", RESPONSES_TOOL)
    + under("text.format", "type! schema name description strict")
    + values("text.format.type", "text json_object json_schema")
)
BLOCK = (
    "type! text thinking id name input tool_use_id content is_error tool_name title source context"
    + values("type", "text thinking redacted_thinking tool_use tool_result tool_reference document")
)
OUTPUT_FORMAT = "type! type:json_schema schema!"
MESSAGES = (
    "messages! system=[] stop_sequences=[] tools=[] tool_choice thinking output_config "
    "output_format chat_template_kwargs={} thread thread.type!"
    + values("thread.type", "create continue")
    + under("messages", "role! content!" + values("role", "user assistant system"))
    + under("messages.content", BLOCK)
    + under("system", BLOCK)
    + under("tools", "name type description input_schema strict")
    + under("tool_choice", "type! name disable_parallel_tool_use")
    + values("tool_choice.type", "auto any tool none")
    + under("thinking", "type! budget_tokens display display:summarized display:omitted")
    + values("thinking.type", "enabled adaptive between_tools disabled")
    + under("output_config", "effort format" + values("effort", EFFORTS))
    + under("output_config.format", OUTPUT_FORMAT)
    + under("output_format", OUTPUT_FORMAT)
)
TOKENIZE = "model prompt messages add_special_tokens=true return_token_strs=false"
REQUESTS = {
    "/v1/chat/completions": SAMPLING + CONVERSATION + CHAT,
    "/v1/completions": SAMPLING + "prompt! logprobs echo=false add_special_tokens=true",
    "/v1/responses": SHARED + RESPONSES,
    "/v1/messages": SHARED + MESSAGES,
    "/tokenize": TOKENIZE + CONVERSATION,
    "/detokenize": "tokens! model",
    "/inference/v1/generate": "token_ids! sampling_params={} model stream stream_options "
    "cache_salt priority receipt",
    **CONTROLS,
}
NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "use_beam_search": False,
    "include_stop_str_in_output": False,
}
ENGINE_ERRORS = {
    "invalid_prompt": (400, "invalid_request_error"),
    "context_length_exceeded": (400, "invalid_request_error"),
    "invalid_grammar": (400, "invalid_request_error"),
    "client_too_slow": (408, "invalid_request_error"),
    "queue_full": (429, "rate_limit_error"),
    "verdict_mismatch": (500, "server_error"),
    "not_finite": (500, "server_error"),
    "commit_failed": (500, "server_error"),
    "resume_mismatch": (500, "server_error"),
    "repeated_crash": (500, "server_error"),
    "unavailable": (503, "server_error"),
}


def accepted(kind, path="", inside=()):
    """Yield what a type accepts, in the notation of the lists above."""
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from accepted(member, path, inside)
    elif isinstance(kind, inspect.ListType):
        yield from accepted(kind.item_type, path, inside)
    elif isinstance(kind, inspect.LiteralType):
        yield from (f"{path}:{value}" for value in kind.values)
    elif isinstance(kind, inspect.StructType) and kind.cls not in inside:
        for field in kind.fields:
            name = f"{path}.{field.encode_name}".lstrip(".")
            default = field.default
            if field.default_factory is not msgspec.NODEFAULT:
                default = field.default_factory()
            if field.required:
                yield f"{name}!"
            elif default is None:
                yield name
            else:
                yield f"{name}={msgspec.json.encode(default).decode()}"
            yield from accepted(field.type, name, (*inside, kind.cls))


def test_the_routes():
    found = {
        route.path_format.format_map(dict.fromkeys(route.param_convertors, "{id}")): route.methods
        for route in internals.routes()
    }
    assert_listed("routes", found, ROUTES)
    assert_listed("probe routes", internals.probe_routes(), "/live /ready")


@pytest.mark.parametrize("route", REQUESTS)
def test_the_fields_of_a_request(route):
    found = set(accepted(inspect.type_info(internals.REQUEST_TYPES[route])))
    assert_listed(f"request fields of {route}", found, REQUESTS[route])


@pytest.mark.parametrize(
    "route", ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
)
def test_the_parameters_that_are_accepted_where_they_ask_for_nothing(route):
    returned = {"parsed": {}, "audio": None, "function_call": None, "annotations": []}
    messages = [{"role": "assistant"} | returned]
    needed = {"/v1/completions": {"prompt": "a"}, "/detokenize": {"tokens": []}}
    internals.parse_strictly(route, needed.get(route, {"messages": messages}) | NEUTRAL)
    with pytest.raises(Exception, match="`best_of` is not supported"):
        internals.parse_strictly(route, needed.get(route, {"messages": messages}) | {"best_of": 2})


def test_the_errors_that_come_from_the_ranks():
    found = {
        body["error"]["code"]: (status, body["error"]["type"])
        for status, body in internals.engine_errors()
    }
    assert_listed("error codes", found, ENGINE_ERRORS)


def test_the_error_for_a_missing_key():
    async def ask():
        transport = httpx.ASGITransport(internals.application(["key"]))
        async with asyncio.timeout(30), httpx.AsyncClient(transport=transport) as client:
            return await client.get("http://127.0.0.1/v1/models")

    response = asyncio.run(ask())
    error = response.json()["error"]
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert (error["code"], error["type"]) == ("invalid_api_key", "invalid_request_error")


KINDS = "broadcast", "exchange", "sum", "gather", "dispatch", "combine", "shards", "scatter"


@pytest.mark.parametrize(("size", "words"), [(512, " of 512 bytes"), (0, "")])
def test_how_a_flight_record_names_a_collective(size, words):
    listed = [
        f"the {kind}{words} in {phase} of step 3"
        for kind in KINDS
        for phase in ("start", "announce", "verify", "propose", "verdict")
    ]
    assert_listed("collectives", internals.collective_texts(3, size), listed)


def test_how_a_flight_record_names_a_position():
    positions = [
        "while joining",
        "while loading",
        "while setting up NCCL or shared memory",
        "while capturing CUDA graphs",
        "while running the warm-up step",
        "while updating",
        "in start of step 3",
    ]
    assert_listed("positions", internals.position_texts(3), positions)


def test_how_a_flight_record_names_a_fault():
    assert_listed(
        "faults",
        internals.fault_texts(),
        "none draft commit not_finite host_reading logits sum head expert weights router norm "
        "attention embedding sampler buffer dispute return shard_sent shard_received",
    )


def test_how_a_metric_names_the_part_at_fault():
    parts = "attention norm router expert sum head logits sampler verdict weights dispatch"
    assert_listed("parts", internals.part_texts(), parts + " embedding buffer gather")
