"""The real commands on the stand-in: a server's life, and each way in which a GPU host can fail."""

import subprocess
from importlib.metadata import version

import pytest

from tests.stand_in.cards import H100, NCCL_MIB, PYTHON, needs_stand_in
from tests.support.processes import Command, Server, status_of

pytestmark = [pytest.mark.slow, needs_stand_in]

# If a start got as far as downloading, it would fail on this name instead.
UNKNOWN_MODEL = "nobody/nothing"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def test_the_tests_triton_is_the_one_that_torch_brings_to_gpu_users():
    script = "import torch, triton; print(torch.version.cuda is not None, triton.__version__)"
    found = subprocess.check_output([PYTHON, "-c", script], text=True, timeout=100)
    assert found.split() == ["True", version("triton")]


def serve(folder, options, **env):
    environment = H100.environment() | env
    return Server(
        folder, f"--max-seq-len 300 {options}", python=[PYTHON], device="cuda", env=environment
    )


def test_two_ranks_answer_sleep_and_wake(glm):
    with serve(glm, "--enable-weight-updates", NCCL_GRAPH_REGISTER="1") as server:
        ready = sorted(server.events("rank ready"), key=lambda event: event["rank"])
        found = [(each["device"], each["transport"], each["graphs"]) for each in ready]
        assert found == [("cuda:0", "nccl", True), ("cuda:1", "nccl", True)]
        # A trainer may be on another host, and the user's own setting holds.
        assert server.log.count("NCCL_SOCKET_IFNAME= and NCCL_GRAPH_REGISTER=1") == 2
        measured = server.events("memory plan")[0]["runtime_parts"]["communicator"]
        assert measured == NCCL_MIB << 20
        assert server.tokens([5, 6, 7], 4) == [73, 74, 75, 76]
        for route, is_sleeping in (("/sleep", True), ("/wake_up", False)):
            server.http.post(route).raise_for_status()
            assert server.http.get("/is_sleeping").json() == {"is_sleeping": is_sleeping}
        assert server.tokens([5, 6], 2) == [72, 73]
        assert status_of(f"{server.http.base_url}/health") == 200
        assert server.interrupt() == 130
        assert "refused" not in server.log.replace("request refused", "")


def failed_start(**env):
    command = [PYTHON, "-m", "lockstep", "serve", UNKNOWN_MODEL, "--ranks", 2, "--port", 0]
    with Command([*command, "--log-format", "json"], env=H100.environment() | OFFLINE | env) as run:
        assert run.finish() == 1 and "Traceback" not in run.log
        (reason,) = {e["event"] for e in run.events() if e["event"].startswith("cannot start")}
        return reason, run.log


def test_nccl_starts_before_any_download_on_loopback_and_without_graph_registration():
    reason, log = failed_start()
    assert UNKNOWN_MODEL in reason
    assert log.count("NCCL_SOCKET_IFNAME=lo and NCCL_GRAPH_REGISTER=0") == 2


def test_a_failure_of_nccl_is_given_with_its_cause():
    reason, _ = failed_start(STAND_IN_NCCL_ERROR="Cuda failure 217 'peer access is not supported'")
    assert "NCCL could not be set up" in reason and "peer access is not supported" in reason


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [({"PATH": ""}, "there is no compiler"), ({"CC": "false"}, "cannot run a kernel")],
)
def test_a_host_without_a_working_c_compiler_is_told_what_to_install(compiler, cause, tmp_path):
    reason, _ = failed_start(TRITON_CACHE_DIR=str(tmp_path), **compiler)
    assert cause in reason and "apt-get install gcc python3-dev" in reason


def test_the_check_runs_to_its_end_and_fails_a_card_that_computes_nothing():
    with Command([PYTHON, "-m", "lockstep", "check"], env=H100.environment(gpus=2)) as run:
        assert run.finish() == 1
        assert "2 rank(s) on Stand-in, over nccl" in run.output
        assert "FAILED  Sums over the ranks are exact: not on ranks 0 and 1" in run.output
        assert "FAILED  deepseek_v3 agrees with the reference" in run.output
        assert "of a copy to the next GPU" in run.output and run.output.endswith("\nFAILED\n")
