"""Each reason why a server cannot start must end it with one clear message."""

import json
import os
import shutil
import socket
import sys

import pytest

from lockstep.collectives.group import Group
from lockstep.ranks.options import Drill
from lockstep.ranks.startup.consensus import StartupError
from tests.support import checkpoints
from tests.support.processes import LOCKSTEP, Command, torchrun
from tests.support.rig import Rig


def startup_error(command):
    """Run a command that must fail to start, and return the one error that it logs."""
    with Command([*command, "--log-format", "json"]) as run:
        assert run.finish() == 1
        (error,) = [event for event in run.events() if event["level"] != "info"]
        assert command[: len(LOCKSTEP)] != LOCKSTEP or "Traceback" not in run.log
        return error["event"]


def serve(model, *options, ranks=2):
    return [*LOCKSTEP, "serve", model, "--ranks", ranks, "--device", "cpu", "--port", 0, *options]


def on_two_ranks(first, second):
    """Return a torchrun command line that gives each of two ranks its own arguments."""
    script = (
        f'if [ "$RANK" = 0 ]; then own="{first}"; else own="{second}"; fi; '
        f'exec {sys.executable} -m lockstep serve $own --device cpu --port 0 "$@"'
    )
    return [*torchrun(2), "--no-python", "--", "sh", "-c", script, "sh"]


@pytest.fixture
def copy(glm, tmp_path):
    return shutil.copytree(glm, tmp_path / "copy")


@pytest.mark.slow
def test_a_missing_folder(tmp_path):
    assert f"{tmp_path}/nothing does not exist" in startup_error(serve(tmp_path / "nothing"))


@pytest.mark.slow
def test_a_checkpoint_truncated_on_one_rank(glm, copy):
    os.truncate(copy / "model.safetensors", 100_000)
    assert f"{copy}/model.safetensors is missing, truncated" in startup_error(
        on_two_ranks(glm, copy)
    )


@pytest.mark.slow
def test_a_nan_in_an_expert_that_only_one_rank_reads(copy):
    name = "model.layers.1.mlp.experts.7.down_proj.weight"
    checkpoints.edit(copy, lambda tensors: tensors[name][3, 5].fill_(float("nan")))
    assert startup_error(serve(copy)).startswith(f"cannot start: {name} in {copy}")


def startup_error_in_process(folder, **options):
    with pytest.raises(StartupError) as caught:
        Rig(folder, **options)
    return str(caught.value)


def test_an_unsupported_family(copy):
    (copy / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "'bert' is not supported. Supported: deepseek_v3" in startup_error_in_process(copy)


def test_more_ranks_than_experts(granite):
    assert "8 ranks but only 7 experts" in startup_error_in_process(granite, group=Group(0, 8))


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_looked_for(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_next", "num_experts": 4096}')
    message = startup_error_in_process(tmp_path)
    assert "for a context of 4096 tokens, but its budget is" in message
    assert "No flags would make it fit" in message


@pytest.mark.slow
def test_a_busy_port(glm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in startup_error(
            serve(glm, "--port", port, ranks=1)
        )


@pytest.mark.slow
def test_ranks_with_different_options(glm):
    message = startup_error(on_two_ranks(glm, f"{glm} --block-size 8"))
    assert "--block-size: rank 0 has the default, but rank 1 has 8" in message


@pytest.mark.slow
def test_ranks_with_different_weights(glm, tmp_path):
    other = checkpoints.build("glm4_moe", tmp_path, seed=1)
    assert "differ in checkpoint" in startup_error(on_two_ranks(glm, other))


@pytest.mark.slow
def test_a_damaged_tokenizer(copy):
    (copy / "tokenizer.json").write_text("{}")
    assert "Cannot load the tokenizer" in startup_error(serve(copy, ranks=1))


def test_a_drill_that_the_kernels_would_not_notice(glm):
    error = startup_error_in_process(glm, drill=(Drill("result", 0, 1),), kernels="torch")
    assert "needs the native or the Triton kernels" in error


@pytest.mark.slow
def test_a_rank_that_hangs_in_the_warm_up_step_ends_the_server(glm, tmp_path):
    options = "--device cpu --port 0 --log-format json --join-timeout 5 --step-timeout 5"
    module = ["-m", "tests.distributed.hanging_rank", tmp_path]
    with Command([*torchrun(2), *module, "serve", glm, *options.split()]) as run:
        assert run.finish() == 1
        cause = "stopping: rank 1 stalled while running the warm-up step: no progress for 5 s"
        assert {event["culprit"] for event in run.events(cause)} == {1}
