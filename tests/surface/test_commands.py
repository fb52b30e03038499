"""Commands, flags, environment variables, exit statuses, and what `plan` and batch jobs write."""

import argparse
import json
import re

import pytest

from tests.support.processes import LOCKSTEP, Command
from tests.surface import internals
from tests.surface.compare import assert_listed, fields, under

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Each flag with its aliases, and what it takes: nothing, values, or one of some choices.
SWITCH, VALUE, VALUES, OPTIONAL, ANY_NUMBER = "nothing", "one", "one or more", "at most one", "any"
ARITIES = {0: SWITCH, None: VALUE, "+": VALUES, "?": OPTIONAL, "*": ANY_NUMBER}


def one_of(choices, arity=VALUE):
    return arity, set(choices.split())


CARDS = "A10 L4 L40S A100-40GB A100 H20 H100 H200 B200 RTX-PRO-6000"
HELP = {"-h --help": SWITCH}
# vLLM's flags that are accepted, and change nothing.
IGNORED_SWITCHES = """
    --aggregate-engine-logging --cudagraph-metrics --disable-cascade-attn
    --disable-chunked-mm-input --disable-custom-all-reduce --disable-fastapi-docs
    --disable-frontend-multiprocessing --disable-hybrid-kv-cache-manager --disable-log-requests
    --disable-log-stats --disable-mm-preprocessor-cache --disable-nccl-for-dp-synchronization
    --disable-uvicorn-access-log --enable-chunked-prefill --enable-ep-weight-filter
    --enable-eplb --enable-flashinfer-autotune --enable-log-requests --enable-mfu-metrics
    --enable-prompt-tokens-details --enable-reasoning --enable-request-id-headers
    --fully-sharded-loras --kv-cache-metrics --language-model-only
    --skip-mm-profiling --trust-remote-code --use-tqdm-on-load
"""
IGNORED_WITH_VALUE = """
    --additional-config --all2all-backend --api-server-count --attention-backend
    --attention-config --compilation-config --cp-kv-cache-interleave-size --cpu-offload-gb
    --data-parallel-backend --dbo-decode-token-threshold --dbo-prefill-token-threshold
    --dcp-comm-backend --decode-context-parallel-size --distributed-executor-backend
    --distributed-timeout-seconds --eplb-config --expert-placement-strategy
    --gdn-prefill-backend --guided-decoding-backend --kernel-config --kv-offloading-backend
    --kv-offloading-size --limit-mm-per-prompt --linear-backend
    --lora-dtype --mamba-backend --mamba-block-size --mamba-cache-mode --max-cpu-loras
    --max-cudagraph-capture-size --max-log-len --max-long-partial-prefills --max-lora-rank
    --max-loras --max-num-partial-prefills --max-parallel-loading-workers
    --max-seq-len-to-capture --media-io-kwargs --mm-encoder-attn-backend --mm-encoder-tp-mode
    --mm-processor-cache-gb --mm-processor-cache-type --mm-processor-kwargs
    --model-loader-extra-config --moe-backend --num-gpu-blocks-override --num-scheduler-steps
    --optimization-level --performance-mode --prefix-caching-hash-algo
    --safetensors-load-strategy --stream-interval --swap-space --ubatch-size --uvicorn-log-level
"""
IGNORED = {
    **{f"{flag} --no-{flag[2:]}": SWITCH for flag in IGNORED_SWITCHES.split()},
    **dict.fromkeys(IGNORED_WITH_VALUE.split(), VALUE),
    "--no-enable-expert-parallel": SWITCH,
    "--cuda-graph-sizes": VALUES,
    "--cudagraph-capture-sizes": VALUES,
    "--kv-transfer-config": VALUE,
    "--chat-template-content-format": one_of("auto string"),
    "--config-format": one_of("auto hf"),
    "--convert": one_of("auto none"),
    "--load-format": one_of("auto hf safetensors fastsafetensors instanttensor runai_streamer"),
    "--mamba-cache-dtype": one_of("auto float32"),
    "--mamba-ssm-cache-dtype": one_of("auto float32"),
    "--max-logprobs": one_of("20"),
    "--model-impl": one_of("auto vllm"),
    "--prefill-context-parallel-size": one_of("1"),
    "--response-role": one_of("assistant"),
    "--runner": one_of("auto generate"),
    "--task": one_of("auto generate"),
}
ENGINE = HELP | {
    "--ranks --tensor-parallel-size -tp": VALUE,
    "--attention-replicas": VALUE,
    "--expert-return": one_of("auto all-reduce routed"),
    "--config": VALUE,
    "--data-parallel-size": VALUE,
    "--data-parallel-size-local": VALUE,
    "--data-parallel-start-rank": VALUE,
    "--pipeline-parallel-size": VALUE,
    "--enable-expert-parallel": SWITCH,
    "--model": VALUE,
    "--revision": VALUE,
    "--download-dir": VALUE,
    "--device": one_of("auto cpu cuda"),
    "--kernels": one_of("auto torch native triton"),
    "--threads": VALUE,
    "--dtype": one_of("auto bfloat16 float32"),
    "--quantization -q": one_of("int8 int4"),
    "--expert-profile": VALUE,
    "--num-redundant-experts": VALUE,
    "--speculative": one_of("auto off lookup mtp self dflash"),
    "--draft-model": VALUE,
    "--dflash-gamma": VALUE,
    "--num-drafts": VALUE,
    "--speculative-config": VALUE,
    "--max-seq-len --max-model-len": VALUE,
    "--max-batch-size --max-num-seqs": VALUE,
    "--max-queue-size": VALUE,
    "--max-prefill-tokens --max-num-batched-tokens": VALUE,
    "--block-size": VALUE,
    "--kv-cache-dtype": one_of("auto bfloat16 fp8"),
    "--kv-cache-memory-bytes": VALUE,
    "--gpu-memory-utilization": VALUE,
    "--adaptive-prefill --no-adaptive-prefill": SWITCH,
    "--enable-prefix-caching --no-enable-prefix-caching": SWITCH,
    "--shared-memory --no-shared-memory": SWITCH,
    "--numa-bind --no-numa-bind": SWITCH,
    "--enforce-eager --no-enforce-eager": SWITCH,
    "--step-timeout": VALUE,
    "--drill": VALUE,
    "--logprobs-mode": one_of("raw_logprobs processed_logprobs"),
    "--enable-return-routed-experts --no-enable-return-routed-experts": SWITCH,
    "--enable-weight-updates --no-enable-weight-updates": SWITCH,
    "--max-restarts": VALUE,
    "--min-ranks": VALUE,
    "--log-level": one_of("debug info warning error"),
    "--log-format": one_of("text json"),
    "--nnodes": VALUE,
    "--node-rank": VALUE,
    "--master-addr": VALUE,
    "--master-port": VALUE,
    "--headless": SWITCH,
    "--join-timeout": VALUE,
    "--shutdown-timeout": VALUE,
    "--host": VALUE,
    "--probe-port": VALUE,
    "--flight-dir": VALUE,
    "--flight-tokens": SWITCH,
    "--ssm-rollback-mode": one_of("snapshot replay"),
    "--ssm-h-dtype": one_of("f32 f16-pool"),
    "--ssm-cache-slots": VALUE,
    "--ssm-decode-ring-slots": VALUE,
    "--content-loop-watchdog --no-content-loop-watchdog": SWITCH,
    "--served-model-name": VALUES,
    "--chat-template": VALUE,
    "--tool-call-parser": one_of(
        "granite glm45 glm47 hermes qwen3_coder deepseek_v3 deepseek_v31 deepseek_v4 "
        "deepseek_v32 kimi_k2 llama3_json minimax_m2 mistral mistral_v11 mistral_v13 openai "
        "nemotron_json hy_v3 hy_v4"
    ),
    "--enable-auto-tool-choice": SWITCH,
    "--reasoning-parser": one_of(
        "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm45 glm47 holo2 hy_v3 hy_v4 "
        "kimi_k2 ling3 mimo minimax_m2 nemotron_v3 olmo3 poolside_v1 qwen3 step3 step3p5 step5 "
        "minimax_m2_append_think mistral openai_gptoss none"
    ),
    "--reasoning-config": VALUE,
    "--force-greedy": SWITCH,
    "--default-chat-template-kwargs": VALUE,
    "--hf-overrides": VALUE,
    "--generation-config": one_of("auto vllm"),
    "--override-generation-config": VALUE,
    "--disable-any-whitespace --no-disable-any-whitespace": SWITCH,
    "--structured-outputs-config": VALUE,
    "--strict-parameters --no-strict-parameters": SWITCH,
    "--allowed-origins": VALUES,
    "--disable-access-log-for-endpoints": VALUE,
    "--expert-metrics --no-expert-metrics": SWITCH,
    "--share-prefix-cache --no-share-prefix-cache": SWITCH,
    "--scheduling-policy": one_of("fair fcfs priority"),
    "--long-prefill-token-threshold": VALUE,
    "--async-scheduling --no-async-scheduling": SWITCH,
    "--enable-dbo --no-enable-dbo": SWITCH,
    "--tokenizer-mode": one_of("auto hf slow deepseek_v32 deepseek_v4"),
}
SERVE = ENGINE | {
    "MODEL": OPTIONAL,
    "--api-key": VALUES,
    "--api-key-file": VALUE,
    "--admin-key": VALUE,
    "--port": VALUE,
}
GENERATE = ENGINE | {
    "PROMPT": OPTIONAL,
    "--input -i": VALUE,
    "--output -o": VALUE,
    "--retry-errors": SWITCH,
    "--raw": SWITCH,
    "--max-tokens": VALUE,
    "--temperature": VALUE,
    "--seed": VALUE,
}
BENCH = HELP | {
    "MODEL": OPTIONAL,
    "--url": VALUE,
    "--api-key": VALUE,
    "--llama-bin": VALUE,
    "--gguf": VALUE,
    "--gguf-q8": VALUE,
    "--gguf-q4": VALUE,
    "--ik-bin": VALUE,
    "--vllm": VALUE,
    "--formats": one_of("stored int8 int4 fp8 mxfp4 nvfp4", VALUES),
    "--contexts": VALUES,
    "--packed-dir": VALUE,
    "--threads": VALUE,
    "--suite": one_of(
        "speed sampling latency long int8 drafts drafters placement overheads limit prefill memory"
        " crosscheck faults scrape front-end isolation quantized kv-cache peers groups group-faults"
        " model-faults tolerances"
        " scale resume restarts weight-updates python receipts width",
        VALUES,
    ),
    "--json": VALUE,
    "--plot": VALUE,
    "--random": one_of(
        "deepseek_v3 deepseek_v4 glm4_moe gpt_oss granitemoehybrid qwen3_5_moe_text qwen3_moe"
        " qwen3_next glm5_next_text hy_v3 hy_v4 kimi_linear mimo_v2_flash mistral4"
    ),
    "--fp8": SWITCH,
    "--runs": VALUE,
}
COMMANDS = {
    "serve": SERVE | IGNORED,
    "plan": SERVE | IGNORED | {"--device-memory": VALUE, "--card": one_of(CARDS), "--json": SWITCH},
    "generate": GENERATE | IGNORED,
    "verify": ENGINE | IGNORED | {"FILE": VALUE, "--model": VALUE},
    "check": HELP | {"--device": one_of("auto cpu cuda"), "--ranks": VALUE, "--timeout": VALUE},
    "explain": HELP | {"PATH": ANY_NUMBER},
    "bench": BENCH,
}
BENCH_DEFAULTS = {
    "MODEL": MODEL,
    "--suite": ["speed", "sampling", "latency"],
    "--runs": 5,
    "--contexts": [5120],
}


def added(*values):
    return [(None, value) for value in values]


# A command line, words to add to it, and each setting that they change, as (default, new value).
# Settings are found by their values, so that their Python names are free to change.
ARRIVALS = [
    ("serve", "other", [(MODEL, "other"), ([MODEL], ["other"])]),
    ("serve", "--model other", [(MODEL, "other"), ([MODEL], ["other"])]),
    ("serve", "--port 8001", [(8000, 8001)]),
    ("serve", "--api-key a", added("a", 1.0)),
    # With several keys there are no experts' metrics.
    ("serve", "--api-key a b", [*added("a", 1.0, 0, "b", 1.0, 0), (True, False)]),
    ("serve", "--api-key-file keys.toml", added("k", 2.0, -1)),
    ("serve", "--admin-key c", [(None, "c")]),
    ("serve", "--share-prefix-cache", [(False, True)]),
    ("serve", "--scheduling-policy fcfs", [("fair", "fcfs")]),
    ("serve", "--async-scheduling", [(None, True)]),
    ("serve", "--enable-dbo", [(None, True)]),
    ("serve", "--long-prefill-token-threshold 64", [(0, 64)]),
    ("serve", "--tokenizer-mode deepseek_v4", [("auto", "deepseek_v4")]),
    ("serve", "--revision v2", [(None, "v2")]),
    ("serve", "--download-dir there", [(None, "there")]),
    ("serve", "--device cpu", [("auto", "cpu")]),
    ("serve", "--kernels torch", [("auto", "torch")]),
    ("serve", "--threads 3", [(None, 3)]),
    ("serve", "--dtype float32", [("auto", "float32")]),
    ("serve", "--quantization int8", [(None, "int8")]),
    ("serve", "--expert-profile load.json", [(None, "load.json")]),
    ("serve --expert-profile load.json", "--num-redundant-experts 3", [(0, 3)]),
    ("serve", "--speculative mtp", [("auto", "mtp")]),
    ("serve", "--draft-model small", [(None, "small")]),
    ("serve --draft-model small", "--dflash-gamma 5", [(None, 5)]),
    ("serve", "--num-drafts 16", [(None, 16)]),
    ("serve", "--max-seq-len 99", [(None, 99)]),
    ("serve", "--max-batch-size 7", [(32, 7)]),
    ("serve", "--max-batch-size auto", [(32, "auto")]),
    ("serve", "--max-queue-size 0", [(1024, 0)]),
    ("serve", "--max-prefill-tokens 64", [(None, 64)]),
    ("serve", "--block-size 32", [(None, 32)]),
    ("serve", "--kv-cache-dtype fp8", [("auto", "fp8")]),
    ("serve", "--kv-cache-dtype fp8_e4m3", [("auto", "fp8")]),
    ("serve", "--kv-cache-memory-bytes 500MB", [(None, 500_000_000)]),
    ("serve", "--kv-cache-memory-bytes 4GiB", [(None, 4 << 30)]),
    ("serve", "--gpu-memory-utilization 0.5", [(0.9, 0.5)]),
    ("serve", "--no-adaptive-prefill", [(True, False)]),
    ("serve", "--no-enable-prefix-caching", [(True, False)]),
    ("serve", "--no-shared-memory", [(True, False)]),
    ("serve", "--numa-bind", [(None, True)]),
    ("serve -tp 2", "--attention-replicas 2", [(None, 2)]),
    ("serve", "--expert-return routed", [("auto", "routed")]),
    ("serve", "--enforce-eager", [(False, True)]),
    ("serve", "--step-timeout 5", [(60.0, 5.0)]),
    ("serve", "--drill token:1:2", [([], [["token", 1, 2]])]),
    *(
        ("serve", f"--drill {kind}:1:2", [([], [[kind, 1, 2]])])
        for kind in ("router", "norm", "expert", "head", "sum", "sampler", "nan", "result")
    ),
    ("serve", "--drill accept:0:1 --drill state:1:3", [([], [["accept", 0, 1], ["state", 1, 3]])]),
    ("serve", "--log-level debug", [("info", "debug")]),
    ("serve", "--log-format json", [("text", "json")]),
    ("serve --ranks 2", "--ranks 4", [(2, 4)]),
    ("serve --ranks 2 --master-addr host0", "--nnodes 2", [(1, 2)]),
    ("serve --nnodes 2 --master-addr host0", "--node-rank 1", [(0, 1)]),
    ("serve --ranks 2", "--master-addr host0", [("127.0.0.1", "host0")]),
    ("serve --ranks 2", "--master-port 1234", [(29500, 1234)]),
    ("serve", "--join-timeout 5", [(1800.0, 5.0)]),
    ("serve", "--shutdown-timeout 5", [(300.0, 5.0)]),
    ("serve", "--host ::1", [("127.0.0.1", "::1")] * 2),  # For the API, and for the probes.
    ("serve", "--probe-port 8001", [(None, 8001)]),
    ("serve", "--flight-dir there", [(None, "there")]),
    ("serve", "--flight-tokens", [(False, True)]),
    ("serve --ranks 2", "--max-restarts 3", [(0, 3)]),
    ("serve --ranks 2 --max-restarts 2", "--min-ranks 1", [(None, 1)]),
    ("serve", "--logprobs-mode processed_logprobs", [("raw_logprobs", "processed_logprobs")]),
    ("serve", "--enable-return-routed-experts", [(False, True)]),
    ("serve", "--enable-weight-updates", [(False, True)] * 2),  # For the ranks and the front end.
    ("serve", "--ssm-rollback-mode replay", [("snapshot", "replay")]),
    ("serve", "--ssm-h-dtype f16-pool", [("f32", "f16-pool")]),
    ("serve", "--ssm-cache-slots 3", [(16, 3)]),
    ("serve", "--ssm-decode-ring-slots 3", [(None, 3)]),
    ("serve", "--content-loop-watchdog", [(False, True)] * 2),  # For the ranks and the front end.
    ("serve", "--served-model-name a b", [([MODEL], ["a", "b"])]),
    ("serve", "--chat-template {{messages}}", [(None, "{{messages}}")]),
    ("serve", "--tool-call-parser hermes", [(None, "hermes")]),
    ("serve", "--reasoning-parser none", [(None, "none")]),
    ("serve", "--force-greedy", [(False, True)]),
    ("serve", "--strict-parameters", [(False, True)]),
    ("serve", "--disable-any-whitespace", [(False, True)]),
    ("serve", '--structured-outputs-config {"disable_any_whitespace":true}', [(False, True)]),
    ("serve", '--reasoning-config {"reasoning_parser":"qwen3"}', [(None, "qwen3")]),
    ("serve", '--default-chat-template-kwargs {"thinking":false}', [(None, False)]),
    ("serve", '--hf-overrides {"rope_theta":5}', [(None, 5)]),
    ("serve", '--rope-scaling {"factor":4}', [(None, 4)]),
    ("serve", "--generation-config vllm", [("auto", "vllm")]),
    ("serve", '--override-generation-config {"top_k":5}', [(None, 5)]),
    ("serve", "--allowed-origins http://a http://b", [([], ["http://a", "http://b"])]),
    ("serve", "--disable-access-log-for-endpoints /a,/b", [([], ["/a", "/b"])]),
    ("serve", "--no-expert-metrics", [(True, False)]),
    ("serve", "--config port.yaml", [(8000, 8001)]),
    ("serve", '--speculative-config {"method":"ngram"}', [("auto", "lookup")]),
    ("serve -tp 2", "--data-parallel-size 3", [(2, 6), (1, 3)]),
    ("serve -tp 2", "--pipeline-parallel-size 3", [(2, 6)]),
    ("serve -dp 4 --master-addr host0", "--data-parallel-size-local 2", [(1, 2)]),
    ("serve -dp 4 -dpl 2 --master-addr host0", "--data-parallel-start-rank 2", [(0, 1)]),
    ("serve", "--enable-expert-parallel", []),
    ("serve", "--enable-auto-tool-choice", []),
    ("serve", "--headless", []),
    ("generate Hi", "--model other", [(MODEL, "other"), ([MODEL], ["other"])]),
    ("generate -i a -o out", "--retry-errors", [(False, True)]),
    ("generate Hi", "--raw", [(False, True)]),
    ("generate Hi", "--max-tokens 9", [(None, 9)]),
    ("generate Hi", "--temperature 0.5", [(0.0, 0.5)]),
    ("generate Hi", "--seed 9", [(None, 9)]),
    ("generate -i a -o out", "--input b", [("a", "b")]),
    ("generate -i a -o out", "--output other", [("out", "other")]),
]

# The names of the runtime term's parts are internal.
PLAN = (
    "fits ring_slots max_batch_size max_seq_len kv_tokens sequence_bytes budget free rank "
    "data_parallel_size attention_replicas layouts "
    "runtime_parts.* notes warnings suggestions min_ranks"
) + under(
    "terms",
    "weights arena ssm_pool replay_ring ssm_h_stage prefix_snapshots gdn_scratch runtime "
    "per_sequence decode_ring kv",
)


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in (
        "LOCKSTEP_API_KEY",
        "VLLM_API_KEY",
        "LOCKSTEP_ADMIN_KEY",
        "LOCAL_WORLD_SIZE",
        "RANK",
    ):
        monkeypatch.delenv(name, raising=False)


def commands():
    actions = internals.parser()._actions
    return next(a.choices for a in actions if isinstance(a, argparse._SubParsersAction))


def flags(parser):
    return {" ".join(a.option_strings) or a.metavar: a for a in parser._actions}


def takes(action):
    arity = ARITIES[action.nargs]
    return (arity, set(action.choices)) if action.choices else arity


def settings(line):
    """Return each setting that a command line leads to, by its place in the configuration."""

    def plain(value):
        if isinstance(value, dict):
            return plain(list(value.values()))
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    def walk(value, path):
        if isinstance(value, dict):
            for name, item in value.items():
                yield from walk(item, (*path, name))
        else:
            yield path, plain(value)

    return dict(walk(dict(enumerate(internals.configuration(line.split()))), ()))


def changes(before, after):
    return [(before.get(path), new) for path, new in after.items() if new != before.get(path)]


def test_the_commands():
    assert_listed("commands", commands(), list(COMMANDS))
    found = [name for name in flags(internals.parser()) if name]
    assert_listed("flags before the command", found, ["-h --help", "--version"])


@pytest.mark.parametrize("command", COMMANDS)
def test_the_flags(command):
    found = {name: takes(action) for name, action in flags(commands()[command]).items()}
    assert_listed(f"flags of {command}", found, COMMANDS[command])


def test_the_defaults_of_bench():
    found = {name: action.default for name, action in flags(commands()["bench"]).items()}
    found = {name: value for name, value in found.items() if value and name not in HELP}
    assert_listed("defaults of bench", found, BENCH_DEFAULTS)


@pytest.mark.parametrize(("line", "words", "listed"), ARRIVALS, ids=[row[1] for row in ARRIVALS])
def test_a_flag_has_its_default_and_arrives(line, words, listed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).touch()
    (tmp_path / "port.yaml").write_text("port: 8001")
    (tmp_path / "keys.toml").write_text('a = {key = "k", weight = 2, highest_priority = -1}')
    found = changes(settings(line), settings(f"{line} {words}"))
    assert len(found) >= len(listed), f"{words} is accepted, but does not reach all its settings"
    assert sorted(found, key=repr) == sorted(listed, key=repr), f"{words}: (default, new value)"


def test_every_flag_of_serve_and_generate_has_a_row_of_arrivals():
    tried = {word for _, words, _ in ARRIVALS for word in words.split()}
    names = [name for name in SERVE | GENERATE if name.startswith("--")]
    assert [name for name in names if not tried & set(name.split())] == []


def test_the_variables_that_hold_a_key(monkeypatch):
    before = settings("serve")
    for name in ("VLLM_API_KEY", "LOCKSTEP_API_KEY"):  # The later one outranks the earlier.
        monkeypatch.setenv(name, f"from-{name}")
        assert changes(before, settings("serve")) == added(f"from-{name}", 1.0)
    assert changes(before, settings("serve --api-key given")) == added("given", 1.0)
    before = settings("serve")
    monkeypatch.setenv("LOCKSTEP_ADMIN_KEY", "secret")
    assert changes(before, settings("serve")) == [(None, "secret")]


@pytest.mark.parametrize(
    ("line", "status", "output"),
    [("--version", 0, r"lockstep \d+\.\d+\S*\n"), ("serve --unknown", 2, ""), ("explain", 1, "")],
)
def test_exit_statuses(line, status, output):
    with Command([*LOCKSTEP, *line.split()]) as run:
        assert run.finish(60) == status
        assert re.fullmatch(output, run.output)
        assert "Traceback" not in run.log


@pytest.mark.parametrize(("gpu_memory", "status"), [("80GiB", 0), ("1GiB", 1)])
def test_the_fields_and_exit_status_of_plan(gpu_memory, status, qwen, capsys):
    command = ["plan", str(qwen), "--json", "--device-memory", gpu_memory]
    assert internals.run_command(command) == status
    plan = json.loads(capsys.readouterr().out)
    assert_listed("fields of plan --json", fields(plan, ["runtime_parts"]), PLAN)
    assert plan["fits"] is (status == 0)


def test_plan_exits_with_2_if_it_cannot_use_the_config(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert internals.run_command(["plan", str(tmp_path)]) == 2


def test_the_files_of_a_batch_job(granite, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    lines = [
        {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}},
        {"custom_id": "coded", "url": "/v1/completions", "body": {"prompt": ""}},
        {"custom_id": "uncoded", "url": "/v1/completions", "body": {}},
        {"custom_id": "get", "method": "GET", "url": "/v1/chat/completions", "body": chat},
        {},
    ]
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    requests.write_text("\n".join(map(json.dumps, lines)))
    with Command([*LOCKSTEP, "generate", "--model", granite, "-i", requests, "-o", results]) as run:
        assert run.finish() == 0

    found = {}
    for record in map(json.loads, results.read_text().splitlines()):
        listed = "id custom_id response error checkpoint model_digest request_digest"
        assert_listed("fields of a result", record, listed)
        status = code = None
        if response := record["response"]:
            assert_listed("fields of its response", response, "status_code request_id body")
            status = response["status_code"]
            assert ("choices" if status == 200 else "error") in response["body"]
        if error := record["error"]:
            assert_listed("fields of its error", error, "code message")
            code = error["code"]
        found[record["id"]] = record["custom_id"], status, code
    listed = {
        "batch_req_1": ("chat", 200, None),
        "batch_req_2": ("text", 200, None),
        "batch_req_3": ("coded", 400, "invalid_prompt"),
        "batch_req_4": ("uncoded", 400, "invalid_request"),
        "batch_req_5": ("get", None, "invalid_line"),
        "batch_req_6": (None, None, "invalid_line"),
    }
    assert_listed("results", found, listed)
