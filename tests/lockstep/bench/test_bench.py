"""`lockstep bench`: its arithmetic, and short runs on tiny models."""

import gc
import itertools
import json
import re

import pytest

from lockstep.bench import (
    check_cost,
    faults,
    front_end,
    isolation,
    receipts,
    resume,
    scrape,
    tolerances,
)
from lockstep.bench.bandwidth import bytes_read
from lockstep.bench.client import BenchError, Client, Stream, decode_rate
from lockstep.bench.context import BenchContext
from lockstep.bench.drafts import acceptance_for
from lockstep.bench.latency import smoothness
from lockstep.bench.run import SUITES as SUITE_FUNCTIONS
from lockstep.bench.scrape import delays
from lockstep.bench.synthetic import write_random
from lockstep.cli.arguments import SUITES
from lockstep.scheduler.request import ErrorCode, Failure
from tests.support import checkpoints
from tests.support.processes import LOCKSTEP, Command, Server
from tests.support.rig import Rig, plain_tokens


def test_the_rate_counts_only_the_time_when_all_streams_decode():
    early = Stream(0, [], [1.0, 5.0, 5.5, 6.0, 6.5])
    late = Stream(0, [], [5.0, 5.5, 6.0, 6.5, 6.6, 6.7])
    assert decode_rate([early, late]) == pytest.approx(4.0)
    with pytest.raises(BenchError, match="never decoded at the same time"):
        decode_rate([early, Stream(0, [], [7.0, 8.0])])


@pytest.mark.parametrize(
    ("tokens", "drafts", "acceptance"), [(1.5, 1, 0.5), (1.75, 2, 0.5), (2.1, 1, "never")]
)
def test_the_acceptance_that_breaks_even(tokens, drafts, acceptance):
    assert acceptance_for(tokens, drafts) == acceptance


@pytest.mark.slow
def test_bench_reports_every_workload_as_text_json_and_a_plot(granite, tmp_path):
    files = ["--json", tmp_path / "all.json", "--plot", tmp_path / "plot.svg"]
    with Server(granite, "--no-enable-prefix-caching --api-key key", ranks=1) as server:
        for key, problem in ((None, "needs an API key"), ("wrong", "refused the API key")):
            with pytest.raises(BenchError, match=problem):
                Client(server.url, key).token_times(1)
        command = [*LOCKSTEP, "bench", "--url", server.url, "--runs", 1, *files]
        with Command(command, env={"LOCKSTEP_API_KEY": "", "VLLM_API_KEY": "key"}) as run:
            assert run.finish() == 0
            printed = run.output
    suites = json.loads((tmp_path / "all.json").read_text())["suites"]
    speed, sampling, latency = (tables[0]["rows"] for tables in suites.values())
    assert [(row["Lockstep"][0] > 0, row["Ratio"]) for row in speed] == [(True, None)] * 3
    assert printed.count("| not run | not run |") == 3
    assert [row["Decoding"] for row in sampling] == ["Sampled", "Greedy", "JSON schema"] * 2
    assert [row["Clients"] for row in latency] == [1, 2, 4, 8, 16]
    for row, name in itertools.product(latency, ("First token", "Between tokens")):
        assert 0 < row[f"{name}, p50 ms"] <= row[f"{name}, p99 ms"]
    (arriving,) = suites["latency"][1]["rows"]
    assert arriving["p99 over p50"][0] >= 1
    assert "Between tokens, ms" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_bench_starts_its_own_servers_and_scores_int8(granite):
    command = [*LOCKSTEP, "bench", granite, "--runs", 1, "--suite", "int8"]
    with Command(command, env={"CUDA_VISIBLE_DEVICES": "", "LOCKSTEP_API_KEY": "key"}) as run:
        assert run.finish() == 0
        (change,) = re.findall(r"\| int8 \| 4088 \| .* \| (.*)% \|", run.output)
    assert 0 < abs(float(change)) < 2


@pytest.mark.slow
def test_the_quantized_suite_compares_packed_weights_with_floats_and_with_the_plan(qwen3):
    bench = BenchContext(str(qwen3), threads=1, runs=1, url=None, llama_cpp=None, llama_cpp_q8=None)
    perplexities, memories = SUITE_FUNCTIONS["quantized"](bench)
    assert [row["Format"] for row in perplexities.rows] == ["INT4", "NVFP4"]
    for row in perplexities.rows:
        assert row["Packed"] != row["Unquantised"]
        assert abs(float(row["Packed"]) / float(row["Expanded"]) - 1) < 1e-4
    assert all(0 < row["Peak, MB"] < row["Plan's total, MB"] for row in memories.rows)


def test_a_stall_shows_in_the_tail_and_a_prompt_is_timed_to_its_first_token():
    stream = Stream(0, [], list(itertools.accumulate([0.25] * 48 + [2.0] * 3)))
    prompts = [Stream(1, [], [2.0]), Stream(4, [], [7.0])]
    assert list(smoothness([stream], prompts).values()) == [250, 2000, 8, 256]
    in_chunks = Stream(0, [], sorted(stream.arrivals * 3))
    assert smoothness([in_chunks], prompts) == smoothness([stream], prompts)
    with pytest.raises(BenchError, match="in one chunk"):
        smoothness([Stream(0, [], [1.0, 1.0])], prompts)


def test_a_scrape_is_charged_with_the_longest_gap_that_it_touches():
    arrivals = [0, 10, 20, 37, 47, 57]
    assert delays(arrivals, [(1, 2), (18, 21), (30, 31), (50, 60)]) == [0, 7, 7]


@pytest.mark.slow
def test_the_scrape_suite_has_deepseeks_number_of_series(monkeypatch):
    monkeypatch.setattr(scrape, "STREAM_TOKENS", 300)
    bench = BenchContext("", 1, 1, None, None, None)
    with bench.stack:
        table, turns = scrape.scrape_suite(bench)
    gc.unfreeze()
    with_experts, without = (row["Series"] for row in table.rows)
    assert with_experts - without == 58 * 256
    assert min(turns.rows[0]["Longest turn, ms"]) > 0


@pytest.mark.slow
def test_the_front_end_suite_streams_every_token(granite, monkeypatch):
    for name, value in {"LOADS": [(40, 400)], "SECONDS": 1, "ONE_LAYER_TOKENS": 4}.items():
        monkeypatch.setattr(front_end, name, value)
    bench = BenchContext(str(granite), 1, 1, None, None, None)
    with bench.stack:
        ((stand_in,), (one_layer,)) = (table.rows for table in front_end.front_end_suite(bench))
    assert 0 < stand_in["Streamed, tokens/s"][0] <= 400 and stand_in["Tokens in a chunk"][0] >= 1
    assert one_layer["Lockstep, tokens/s"][0] > 0


@pytest.mark.slow
def test_beside_each_heavy_request_the_server_answers_others(granite, monkeypatch):
    monkeypatch.setattr(isolation, "WATCH_SECONDS", 2)
    bench = BenchContext(str(granite), 2, 1, None, None, None)
    with bench.stack:
        rows = [row for table in SUITE_FUNCTIONS["isolation"](bench) for row in table.rows]
    assert len(rows) == 28
    for row in rows:
        assert re.fullmatch(r"(\d+ of 200){2}", row["Short requests"] + row["/health"]), row
        assert "500" not in row["Their statuses"], row


def test_every_suite_can_be_asked_for():
    assert tuple(SUITE_FUNCTIONS) == SUITES


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_next"])
def test_a_random_checkpoint_is_served_and_its_bytes_are_counted(family, tmp_path):
    fields = checkpoints.COMMON | checkpoints.FAMILIES[family] | {"model_type": family}
    reads = []
    for fp8 in (False, True):
        (folder := tmp_path / str(fp8)).mkdir()
        write_random(folder, fields, fp8)
        assert len(set(plain_tokens(folder, [5, 6, 7], 8))) > 1
        weights, read = bytes_read(folder)
        assert read < weights == Rig(folder, kernels="torch").plan.breakdown(0).weights
        reads.append(read)
    assert reads[1] < 0.9 * reads[0]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_faults_suite_sees_no_changed_token_and_names_every_faulty_rank(monkeypatch, ranks):
    monkeypatch.setattr(faults, "RANKS", (ranks,))
    bench = BenchContext("", threads=1, runs=1, url=None, llama_cpp=None, llama_cpp_q8=None)
    with bench.stack:
        ((*places, total, several),) = (table.rows for table in faults.faults_suite(bench))
    assert total["Flips"] == 200 and several["Flips"] > 40
    assert total[faults.WRONG_TOKEN] == total[faults.NOT_NAMED] == 0
    never_named = {row["Place"] for row in places if not row[faults.NAMED]}
    assert never_named <= {"Embedding", "Drafter"}  # A request reads few of the first's rows.


@pytest.mark.parametrize(
    ("tokens", "logprobs", "blamed", "outcome"),
    [
        ([1, 2], [-1, -2], None, faults.HARMLESS),
        ([1, 3], [-1, -2], (1,), faults.WRONG_TOKEN),
        ([1], [-1.5], None, faults.WRONG_LOGPROB),
        ([1], [-1], (1,), faults.NAMED),
        ([], [], (0, 1), faults.NOT_NAMED),
    ],
)
def test_the_faults_suite_counts_the_worst_that_a_client_got(tokens, logprobs, blamed, outcome):
    failure = blamed and Failure(ErrorCode.VERDICT_MISMATCH, "", blamed)
    expected = faults.Answer([1, 2], [-1, -2], None)
    assert faults.outcome_of(faults.Answer(tokens, logprobs, failure), expected, 1) == outcome


@pytest.mark.slow
def test_the_tolerances_suite_blames_nobody_and_misses_only_small_errors(granite, monkeypatch):
    monkeypatch.setattr(tolerances, "REQUESTS_PER_RUN", 60)
    bench = BenchContext(str(granite), 1, 1, None, None, None, formats=["int4"])
    with bench.stack:
        honest, (missed,) = (table.rows for table in tolerances.tolerances_suite(bench))
    assert [(row["Requests"], row["Failed"]) for row in honest] == [(60, 0), (1, 0)]
    assert all(1000 * (row["Products again"] + row["Heads again"]) < row["Rows"] for row in honest)
    assert all(0 < missed[kind] < 1e-2 for kind in ("Experts", "LM head", "Other matrices"))


@pytest.mark.slow
def test_the_resume_suite_finds_every_answer_equal(monkeypatch):
    monkeypatch.setattr(resume, "FAULTS_PER_RUN", 2)
    bench = BenchContext("", threads=2, runs=1, url=None, llama_cpp=None, llama_cpp_q8=None)
    with bench.stack:
        (table,) = resume.resume_suite(bench)
    total = table.rows[-1]
    assert total["Equal"] == total["Answers"] == 2 * len(resume.LOAD) and total["Choices resumed"]


@pytest.mark.slow
def test_the_suites_for_trainers_time_updates_and_the_python_api(granite, tmp_path):
    command = [*LOCKSTEP, "bench", granite, "--runs", 1, "--json", tmp_path / "a"]
    with Command([*command, "--suite", "weight-updates", "python"]) as run:
        assert run.finish(280) == 0
    (updates, memory), (python,) = json.loads((tmp_path / "a").read_text())["suites"].values()
    assert [len(row["Ratio"]) for row in updates["rows"] + python["rows"]] == [1, 1, 1]
    assert all(row["Peak, MB"] < row["Plan's total, MB"] for row in memory["rows"])


@pytest.mark.slow
def test_the_suites_that_time_the_checks_and_the_receipts(tiny_of, monkeypatch):
    monkeypatch.setattr(check_cost, "LAYOUTS", ((2, "int8"),))
    monkeypatch.setattr(receipts, "ANSWER_TOKENS", 20)
    bench = BenchContext(str(tiny_of("glm_moe_dsa")), 2, 1, None, None, None)
    with bench.stack:
        (costs,), (times,) = check_cost.crosscheck_suite(bench), receipts.receipts_suite(bench)
    assert [row["Time added, %"][0] > -100 for row in costs.rows] == [True] * 3
    assert times.rows[0]["Generating over verifying"][0] > 0
