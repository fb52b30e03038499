"""Command lines as vLLM's users write them: spellings, --config, and the flags that only it has."""

import json
import os
import re
import shlex
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from structlog.testing import capture_logs

from lockstep.cli import main, vllm_flags
from lockstep.cli.arguments import build_parser
from tests.support.processes import ROOT, Server, wait_for


def configured(line):
    """Return all that a command line would start its ranks with. Nothing is started."""
    parser = build_parser()
    arguments = parser.parse_args(shlex.split(line))
    with (
        mock.patch.object(main, "start_rank") as start,
        mock.patch.object(main, "_launch", start),
        mock.patch.object(main.logs, "configure"),
        capture_logs() as logged,
    ):
        main._run(parser, arguments)
    found = SimpleNamespace(options=main.options_from(arguments), started=start.call_args.args)
    return found, logged


def settings(line):
    return configured(f"serve {line}")[0]


def refusal(line, capsys):
    with pytest.raises(SystemExit) as error:
        settings(line)
    assert error.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


MTP = "--speculative mtp --num-drafts 3"
DFLASH = "--speculative dflash --draft-model d/DFlash --dflash-gamma 20"
SAME_MEANING = [
    ("--max_model_len=99 --max_num-seqs 5", "--max-seq-len 99 --max-batch-size 5"),
    ("--served_model_name a_b --revision=v_1=2", "--served-model-name a_b --revision v_1=2"),
    ("--max-model-len 32k", "--max-seq-len 32000"),
    ("--max-model-len 32K", "--max-seq-len 32768"),
    ("--max-model-len 1M", "--max-seq-len 1048576"),
    ("--max-num-batched-tokens 8.2k", "--max-prefill-tokens 8200"),
    ("--max-model-len 9 --max-model-len auto", ""),
    ("--max-model-len -1", ""),
    ("--kv-cache-memory 4G", "--kv-cache-memory-bytes 4000000000"),
    ("--dtype float --log-level DEBUG", "--dtype float32 --log-level debug"),
    ("--tool-call-parser qwen3_xml", "--tool-call-parser qwen3_coder"),
    ("--tool-call-parser=granite4", "--tool-call-parser hermes"),
    ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""", MTP),
    ("--speculative-config.method ernie_mtp --speculative_config.num_speculative_tokens=3", MTP),
    ("""-sc '{"num_speculative_tokens": 1, "method": "mtp"}' --spec-tokens 3""", MTP),
    ("m -sc.model m -sc.num_speculative_tokens 3", f"m {MTP}"),
    ("-sc.method ngram -sc.prompt_lookup_max 4", "--speculative lookup"),
    ("-sc.model d/DFlash -sc.num_speculative_tokens 20", DFLASH),
    ("--spec-method dflash --spec-model d/DFlash --spec-tokens 20", DFLASH),
    ("--structured-outputs-config.disable_any_whitespace True", "--disable-any-whitespace"),
    ("""--structured-outputs-config '{"backend": "xgrammar"}'""", ""),
    ("--reasoning-config.reasoning_parser glm47", "--reasoning-parser glm47"),
    ("""--allowed-origins '["https://a.test", "*"]'""", "--allowed-origins https://a.test *"),
    (
        "--default-chat-template-kwargs.a.b=false --default-chat-template-kwargs.a.c+ x,y "
        "--default-chat-template-kwargs.a.c+ z --default-chat-template-kwargs.effort_level high",
        """--default-chat-template-kwargs
           '{"a": {"b": false, "c": ["x", "y", "z"]}, "effort_level": "high"}'""",
    ),
    ("--ranks 2 -tp 4", "--ranks 4"),
    ("-dp 4", "--ranks 4 --data-parallel-size 4"),
    ("-tp 2 -dp 4 -pp 3 -ep", "--ranks 24 --data-parallel-size 4"),
    ("--ranks 8 -dp 4 -tp 2", "--ranks 8 --data-parallel-size 4"),
    (
        "-dp 16 -dpl 8 -dpr 8 --data-parallel-address h --data-parallel-rpc-port 55 --headless",
        "--ranks 16 -dp 16 --nnodes 2 --node-rank 1 --master-addr h --master-port 55",
    ),
    ("""-O3 -O 2 -cc.pass_config.fuse=True -cc '{"mode": 3}' --no-enable-eplb m""", "m"),
    ("--cudagraph-capture-sizes 1 2 4 --kv-cache-dtype auto --no-enable-lora --max_loras 4", ""),
    ("""--kv-transfer-config '{"kv_connector":"OffloadingConnector","kv_role":"kv_both"}'""", ""),
]  # fmt: skip


@pytest.mark.parametrize(("theirs", "ours"), SAME_MEANING)
def test_a_line_in_vllms_terms_means_the_same_as_in_ours(theirs, ours):
    assert settings(theirs) == settings(ours)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--enable_lora --ssl-keyfile=k", "--enable-lora is not .*Merge.*\n--ssl-keyfile .*proxy"),
        ("--hf-config-path x", "--hf-config-path is not supported. .*--hf-overrides"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: 'fp8_e5m2' is not supported .*Use fp8"),
        ("--dtype half", "--dtype: 'half' is not supported .*bfloat16"),
        ("--load-format dummy", "--load-format: 'dummy' is not supported"),
        ("--tool-call-parser jamba", "--tool-call-parser: 'jamba' .*Leave the flag out"),
        ("--reasoning-parser seed_oss", "--reasoning-parser: 'seed_oss' is not"),
        ("--reasoning-config.reasoning_end_str END", "--reasoning-config: .*reasoning_end_str"),
        ("--kv-transfer-config.kv_connector NixlConnector", "--kv-transfer-config: .*both prefill"),
        ("--kv-transfer-config.kv_role kv_producer", "--kv-transfer-config: .*both prefill"),
        ("-sc.method eagle3 -sc.model e", "cannot draft with eagle3 from e. Use the method"),
        ("-sc.method mtp -sc.model other", "cannot draft with mtp from other"),
        ("-sc.method mtp --spec-tokens 17", "lower num_speculative_tokens to 16"),
        ("-sc.rejection_sample_method synthetic", "synthetic.*rejection_sample_method"),
        ("-sc.method mtp --speculative off", "sets --speculative to mtp, but it is also given"),
        ("-sc.method", "--speculative-config.method needs a value"),
        ("-sc {method:mtp}", "--speculative-config: expected a JSON object"),
        ("--override-generation-config.top_p 2", r"--override-generation-config: .*1\.0.*top_p"),
        ("--override-generation-config.seed 2", r"config\.seed is not supported.* temperature"),
        ("--structured-outputs-config.enable_in_reasoning true", "can only be false"),
        ("--generation-config folder", "--override-generation-config"),
        ("--allowed-origins https://a.test/", "an origin without a path"),
        ("--disable-access-log-for-endpoints health", "paths such as /health"),
        ("--max-model-len 1.5K", "such as 8000, 8k or 8K .*or auto"),
        ("--port.number 1", "--port does not take JSON"),
        ("--max-model-length 9", "--max-model-length is not a flag .*Did you mean --max-model-len"),
        ("--ranks 4 -tp 2 -dp 4", "It is 4, and they give 8"),
        ("--ranks 6 -dp 4", "These values would: 1, 2, 3, 6"),
        ("-dp 6 -dpl 4", "multiples of --data-parallel-size-local 4"),
        ("-dp 8 -dph", "--data-parallel-hybrid-lb is not supported. Only host 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, message, capsys):
    assert re.search(message, refusal(line, capsys))


@pytest.mark.parametrize("words", ["'-n or -r?'", "'-O3 is what?'", "'--max_tokens is?'", "-- -dp"])
def test_a_prompt_that_starts_like_a_flag_is_still_a_prompt(words):
    _, job = configured(f"generate {words}")[0].started
    assert job.task.prompt == shlex.split(words)[-1]


def test_the_log_names_what_is_ignored_but_not_its_value():
    _, logged = configured("serve -O3 -cc.token=secret -cc.b=1 -sc.method mtp -sc.moe_backend x")
    ignored = ["--compilation-config", "--optimization-level", "--speculative-config.moe_backend"]
    assert [line["flags"] for line in logged] == [ignored]
    assert "secret" not in str(logged)


def test_the_manual_names_every_flag_that_is_ignored_or_refused():
    tables = "IGNORED_SWITCHES IGNORED_WITH_VALUE IGNORED_WITH_VALUES"
    flags = {flag for table in tables.split() for flag in getattr(vllm_flags, table).split()}
    flags |= {*vllm_flags.IGNORED_WITH_CHOICES, *vllm_flags.REFUSED, *vllm_flags.OTHER_NAMES}
    assert not flags - set(re.findall(r"`(-[\w-]+)", (ROOT / "docs/vllm.md").read_text()))


CONFIG = """\
model: from/file  # A comment.
max_model_len: 32K
revision: 1.10
served-model-name: [é, 007]
enable-prefix-caching: false
no-shared-memory: true
enforce-eager: yes
force-greedy: false
enable-lora: false
allowed-origins: []
drill: ["token:0:1", "state:0:2"]
disable-access-log-for-endpoints: [/health, /metrics]
compilation-config: {cudagraph_capture_sizes: [1, 2]}
speculative-config:
  method: mtp
  num_speculative_tokens: 3
"""
AS_FLAGS = """--model from/file --max-seq-len 32768 --revision 1.10 --served-model-name é 007
    --no-enable-prefix-caching --no-shared-memory --enforce-eager
    --disable-access-log-for-endpoints /health,/metrics"""
DRILLS = "--drill token:0:1 --drill state:0:2"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_means_the_same_as_its_flags(encoding, tmp_path):
    (tmp_path / "a.yaml").write_text(CONFIG, encoding, newline="\r\n")
    assert settings("--config a.yaml") == settings(f"{AS_FLAGS} {DRILLS} {MTP}")


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("m --max-seq-len 9", f"{DRILLS} {MTP} m --max-seq-len 9"),
        ("--no-enforce-eager", f"{DRILLS} {MTP} --no-enforce-eager"),
        ("--drill nan:0:5", f"--drill nan:0:5 {MTP}"),
        ("--speculative off", f"{DRILLS} --speculative off"),
        ("""-sc '{"method": "ngram"}'""", f"{DRILLS} --speculative lookup"),
        ("-sc.num_speculative_tokens 2", f"{DRILLS} --speculative mtp --num-drafts 2"),
    ],
)
def test_the_command_line_wins_over_the_file_wherever_it_stands(line, result, tmp_path):
    (tmp_path / "a.yaml").write_text(CONFIG, "utf-8")
    expected = settings(f"{AS_FLAGS} {result}")
    assert settings(f"{line} --config a.yaml") == settings(f"--config=a.yaml {line}") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nmax-num-seqs: many", "a.yaml, line 2: argument .*--max-num-seqs: expected"),
        ("\nenable_lora: true", "a.yaml, line 2: --enable-lora is not supported"),
        ("prot: 1", "a.yaml, line 1: --prot is not a flag .*Did you mean --port"),
        ("enforce-eager: 3", "line 1: enforce-eager must be true or false"),
        ("revision: [a, b]", "line 1: revision takes one value"),
        ("config: a.yaml", "'config' cannot be set in this file"),
        ("port: 1\napi-key:", "api-key has no value; fill it in, or remove line 2"),
        ("api-key: []", "line 1: argument --api-key: expected at least one"),
        ("", "cannot read --config a.yaml: expected lines such as"),
        ("- port", "cannot read --config a.yaml: expected lines such as"),
        ("port: [1", "(?s)cannot read --config a.yaml: .*line 1"),
        ("cc: {a: !!python/name:os.getcwd }", "cannot read --config a.yaml: could not determine"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_place(text, message, tmp_path, capsys):
    (tmp_path / "a.yaml").write_text(text)
    assert re.search(message, refusal("--config a.yaml", capsys))


def test_a_config_file_that_only_one_of_torchruns_ranks_could_read_is_refused(capsys):
    os.mkfifo("pipe")
    assert "must be a regular file" in refusal("--config pipe", capsys)
    assert "No such file" in refusal("--config absent.yaml", capsys)


@pytest.mark.slow
def test_two_ranks_serve_from_a_config_file_and_run_none_of_the_checkpoints_code(glm, tmp_path):
    model, marker = shutil.copytree(glm, tmp_path / "model"), tmp_path / "the code ran"
    (model / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Custom: ...\n")
    for name, classes in {
        "config.json": {"AutoConfig": "custom.Custom", "AutoModelForCausalLM": "custom.Custom"},
        "tokenizer_config.json": {"AutoTokenizer": ["custom.Custom", "custom.Custom"]},
    }.items():
        stored = json.loads((model / name).read_text())
        (model / name).write_text(json.dumps(stored | {"auto_map": classes}))
    (config := tmp_path / "a.yaml").write_text(
        "trust_remote_code: true\nmax-model-len: 2k\ndata-parallel-size: 2\nexpert-metrics: false\n"
        "speculative-config: {method: mtp, num_speculative_tokens: 2}\n"
    )
    options = f"--config {config} --max_model_len=1K -O3 --served-model-name $$a"
    with Server(model, options, env={"HF_MODULES_CACHE": str(tmp_path / "modules")}) as server:
        (card,) = server.http.get("/v1/models").json()["data"]
        assert (card["id"], card["max_model_len"]) == ("$$a", 1024)
        server.model = "$$a"
        server.tokens("Once", 40)
        # Only the last step, for lack of room, can have fewer than the two drafts.
        runs = server.metric("spec_decode_num_drafts_total")
        assert server.metric("spec_decode_num_draft_tokens_total") >= 2 * runs - 2 > 10
        wait_for(lambda: server.http.get("/expert-profile").is_success)
        assert server.metric("rank_expert_rows_total", rank="1")
        assert server.metric("group_rows_total", group="1") == 0
        assert "lockstep:expert_rows" not in server.http.get("/metrics").text
        assert [event["flags"] for event in server.events() if "flags" in event] == [
            ["--trust-remote-code"],
            ["--optimization-level"],
        ]
        assert server.interrupt() == 130
    assert not marker.exists()
