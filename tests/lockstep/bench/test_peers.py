"""The benchmark's peers and weight formats. Scripts that print as ik_llama.cpp does stand in."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from lockstep.bench import agent_turns, width
from lockstep.bench.bandwidth import bytes_read
from lockstep.bench.client import BenchError, WorkloadRates
from lockstep.bench.context import BenchContext
from lockstep.bench.gguf_values import write_checkpoint
from lockstep.bench.llama_cpp import IkLlamaCpp
from lockstep.bench.packed import PRESETS, packed_copy
from lockstep.bench.vllm import check_venv, run_vllm
from lockstep.cli.arguments import BENCH_FORMATS
from lockstep.model.loading.config import read_config
from lockstep.model.quantization.rounding import ON_LOAD_FORMATS
from tests.support.processes import LOCKSTEP, Command

SINGLE = """
case "$*" in *"-p 512 -n 64 -rtr 1"*) ;; *) exit 2;; esac
echo '['
echo '============ Repacked 169 tensors'
printf '  {\\n    "avg_ts": %s,\\n    "stddev_ts": 0.0\\n  },\\n' 300.5 25.25
"""
BATCHED_TABLE = """
echo '|    PP |     TG |    B | S_PP t/s |   T_TG s | S_TG t/s |' >&2
echo '|-------|--------|------|----------|----------|----------|' >&2
echo '|   128 |     32 |   16 |   400.00 |    4.000 |   128.00 |' >&2
"""
BATCHED = f"""
case "$*" in *"-npp 128 -ntg 32 -npl 16 -rtr -fa off"*) ;; *) exit 2;; esac
{BATCHED_TABLE}"""


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def ik_llama_cpp(folder, single=SINGLE, batched=BATCHED):
    script(folder / "llama-bench", single)
    script(folder / "llama-batched-bench", batched)
    (folder / "model.gguf").touch()
    return IkLlamaCpp(folder, folder / "model.gguf", threads=1)


def test_ik_llama_cpp_repacks_and_its_rates_are_found_among_its_other_output(tmp_path):
    assert ik_llama_cpp(tmp_path).workload_rates() == WorkloadRates(300.5, 25.25, 128.0)


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        ({"single": "echo bad magic >&2; exit 3"}, "llama-bench failed with status 3: bad magic"),
        ({"single": "echo '[]'"}, "llama-bench printed no result"),
        ({"batched": "true"}, "llama-batched-bench printed no result"),
    ],
)
def test_a_peer_that_gives_no_result_is_named(scripts, message, tmp_path):
    with pytest.raises(BenchError, match=message):
        ik_llama_cpp(tmp_path, **scripts).workload_rates()


def test_a_vllm_that_does_not_start_has_its_log_shown(tmp_path):
    with pytest.raises(BenchError, match="takes a virtual environment"):
        check_venv(tmp_path)
    script(tmp_path / "bin/python", 'echo "no AVX-512, and $VLLM_NO_USAGE_STATS"; exit 1')
    with (
        pytest.raises(BenchError, match="did not start:\nno AVX-512, and 1"),
        run_vllm(tmp_path, tmp_path, threads=1),
    ):
        pass


def test_a_ggufs_tensors_get_a_checkpoints_names_and_order(granite, tmp_path):
    head_dim = read_config(granite, 1).head_dim
    rows = torch.arange(2.0 * head_dim)[:, None]
    gate, up = torch.zeros(3, 1, 1), torch.ones(3, 1, 1)
    tensors = {"blk.1.ffn_up_exps": up, "blk.1.ffn_gate_exps": gate, "blk.0.attn_k": rows}
    tensors |= {"blk.0.attn_v": rows, "token_embd": rows.clone()}
    write_checkpoint(((f"{k}.weight", v) for k, v in tensors.items()), granite, tmp_path / "out")
    found = load_file(tmp_path / "out" / "model.safetensors")
    experts = found.pop("model.layers.1.block_sparse_moe.input_linear.weight")
    assert experts.tolist() == [[[0], [1]]] * 3
    head = [*range(0, head_dim, 2), *range(1, head_dim, 2)]
    assert {name: values.flatten().tolist() for name, values in found.items()} == {
        "model.layers.0.self_attn.k_proj.weight": head + [head_dim + row for row in head],
        "model.layers.0.self_attn.v_proj.weight": list(range(2 * head_dim)),
        "model.embed_tokens.weight": list(range(2 * head_dim)),
    }
    with pytest.raises(BenchError, match=r"has a tensor blk\.0\.ssm_a\.weight"):
        write_checkpoint([("blk.0.ssm_a.weight", rows)], granite, tmp_path / "other")


def test_fewer_bits_read_fewer_bytes_and_more_streams_read_more_experts(granite):
    stored, int8, int4 = (bytes_read(granite, each)[1] for each in (None, "int8", "int4"))
    assert stored > int8 > int4
    (weights, one), (_, many) = (bytes_read(granite, None, n, context=0) for n in (1, 16))
    assert one < many < weights


def test_every_format_can_be_asked_for():
    assert ("stored", *ON_LOAD_FORMATS, *PRESETS) == BENCH_FORMATS


@pytest.mark.slow
def test_the_peers_suite_sets_each_format_against_its_own_gguf(granite, tmp_path, pytestconfig):
    peer = ik_llama_cpp(tmp_path)
    # Lockstep takes vLLM's flags, so it stands in for vLLM.
    serve = f'cd {pytestconfig.rootpath}; shift 2; exec {sys.executable} -m lockstep serve "$@"'
    script(tmp_path / "bin/python", serve)
    flags = ["--ik-bin", tmp_path, "--gguf-q8", peer.gguf, "--vllm", tmp_path]
    flags += ["--json", tmp_path / "a"]
    with Command([*LOCKSTEP, "bench", granite, "--runs", 1, "--suite", "peers", *flags]) as run:
        assert run.finish(280) == 0
    rates, scores = (t["rows"] for t in json.loads((tmp_path / "a").read_text())["suites"]["peers"])
    assert [row["ik_llama.cpp"] for row in rates[2:7]] == [None, [300.5], [25.25], [128.0], None]
    assert rates[5]["Ratio to ik_llama.cpp"] == rates[5]["Lockstep"][0] / 128
    assert [bool(row["vLLM"]) for row in rates] == [True] * 3 + [False] * 6
    assert rates[1]["Limit"] < rates[4]["Limit"] < rates[7]["Limit"] < rates[8]["Limit"]
    assert len({row["Perplexity"] for row in scores}) == 3


@pytest.mark.slow
def test_the_long_and_width_suites_give_the_peer_the_same_sizes(granite, tmp_path, monkeypatch):
    for module, name, value in ((width, "MANY_STREAMS", 20), (agent_turns, "CHAT_BYTES", 2000)):
        monkeypatch.setattr(module, name, value)
    peer = ik_llama_cpp(tmp_path, "true", f'echo "$*" >> {tmp_path / "calls"}; {BATCHED_TABLE}')
    bench = BenchContext(str(granite), 1, 1, None, None, None, None, {None: peer}, contexts=[300])
    (long,), (many, turns, starts) = width.long_suite(bench), width.width_suite(bench)
    assert [line.partition("-npp ")[2] for line in (tmp_path / "calls").open()] == [
        "300 -ntg 32 -npl 1 -rtr -fa on\n",
        "128 -ntg 32 -npl 20 -rtr -fa off\n",
    ]
    for row, theirs in zip(long.rows + many.rows, [400, 128] * 2, strict=True):
        assert row["Ratio to ik_llama.cpp"] == row["Lockstep"][0] / theirs
    assert [row["Milliseconds"][0] > 0 for row in turns.rows] == [True] * 3
    assert [row["Ratio of the times"][0] > 0 for row in starts.rows] == [True] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_limit_suite_packs_a_format_once(qwen3, tmp_path):
    store = tmp_path / "packed"
    flags = ["--formats", "stored", "nvfp4", "--packed-dir", store, "--json", tmp_path / "a"]
    with Command([*LOCKSTEP, "bench", qwen3, "--runs", 1, "--suite", "limit", *flags]) as run:
        assert run.finish(280) == 0
    stored, nvfp4 = json.loads((tmp_path / "a").read_text())["suites"]["limit"][0]["rows"]
    assert nvfp4["Read for a token, GB"] < stored["Read for a token, GB"]
    (copy,) = store.iterdir()
    written = copy.stat().st_mtime_ns
    assert packed_copy(str(qwen3), "nvfp4", store).stat().st_mtime_ns == written
    with pytest.raises(BenchError, match="is quantised already"):
        packed_copy(str(copy), "fp8", store)
