"""A real server under a trainer's control: new weights, pauses and sleep."""

import base64
import io
import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from lockstep.scheduler.request import Request, SamplingParams
from tests.support import checkpoints
from tests.support.processes import Command, Server, free_port, wait_for
from tests.support.rig import Rig, prompt

pytestmark = pytest.mark.slow

KEY, GENERATE = "key", "/inference/v1/generate"
OPTIONS = "--enable-weight-updates --enable-return-routed-experts --max-restarts 9"
PROMPT, SAMPLING = prompt(40), {"temperature": 0.8, "seed": 3, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def running_server(granite):
    with Server(
        granite, f"{OPTIONS} --api-key {KEY} --step-timeout 8 --async-scheduling"
    ) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
        server.process.terminate()
        assert server.finish(30) == 0  # And no staged file is left.


@pytest.fixture
def server(running_server, granite):
    post(running_server, "/update_weights", weight_dir=str(granite), weight_version="first")
    return running_server


@pytest.fixture
def new(granite, tmp_path):
    return checkpoints.retrained(granite, tmp_path / "new")


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def post(server, route, status=200, **body):
    reply = server.http.post(route, json=body or None)
    assert reply.status_code == status, reply.text
    return reply.json()


def generate(server, max_tokens=12, status=200, **more):
    sampling = SAMPLING | {"max_tokens": max_tokens, "stop": None} | more
    return post(server, GENERATE, status, token_ids=PROMPT, sampling_params=sampling)


def bits(reply):
    (choice,) = reply["choices"]
    return choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]


def fresh(folder, count=12, resumed=None):
    sampling = SamplingParams(0.8, seed=3, logprobs=1)
    answer = Rig(folder).run([Request("r", PROMPT, count, sampling=sampling, resumed=resumed)])["r"]
    return answer.tokens, [each.logprob for each in answer.logprobs]


def under_way(server, pool, max_tokens, **more):
    before = server.metric("generation_tokens_total")
    reply = pool.submit(generate, server, max_tokens, **more)
    wait_for(lambda: server.metric("generation_tokens_total") > before)
    return reply


def train(server, folder, behaviour):
    command = [sys.executable, "-m", "tests.distributed.trainer", server.url, KEY, folder]
    with Command([*command, behaviour]) as trainer:
        assert trainer.finish() == 0


def test_the_routes_need_the_key_and_refuse_bad_parameters(server):
    assert server.http.post("/pause", headers={"x-api-key": "other"}).status_code == 401
    info = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[2]]}
    group = {"master_address": "127.0.0.1", "master_port": 1, "world_size": 2}
    for route, body, message in [
        ("/pause?mode=later", {}, "mode"),
        ("/sleep?level=7", {}, "level"),
        ("/wake_up?tags=weights&tags=all", {}, "tags"),
        ("/update_weights", {}, "either `weight_dir` or `update_info`"),
        ("/update_weights", {"weight_dir": "a\0b"}, "weight_dir"),
        ("/update_weights", {"weight_dir": "a" * 999}, "name too long"),
        ("/update_weights", {"update_info": info | {"shapes": []}}, "the same tensors"),
        ("/update_weights", {"update_info": info | {"packed": True}}, "packed"),
        ("/update_weights", {"update_info": info}, "in no group"),
        ("/init_weight_transfer_engine", {"init_info": group}, "do not fit in a group of 2"),
    ]:
        assert message in post(server, route, 400, **body)["error"]["message"]
    post(server, "/finish_weight_update", 409)
    assert generate(server)["weight_version"] == "first"


def test_a_folder_replaces_the_weights_and_a_wrong_one_does_not(server, granite, glm, new):
    assert bits(generate(server)) == fresh(granite)
    error = post(server, "/update_weights", 400, weight_dir=str(glm))["error"]
    assert error["code"] == "invalid_weights" and "another model" in error["message"]
    assert (reply := generate(server))["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert bits(reply) == fresh(granite)

    damaged = shutil.copytree(new, new.with_name("damaged"))
    checkpoints.edit(damaged, lambda tensors: tensors["model.norm.weight"].div_(0))
    assert (
        "infinity"
        in post(server, "/update_weights", 400, weight_dir=str(damaged))["error"]["message"]
    )
    assert bits(reply := generate(server)) == fresh(granite) and reply["weight_version"] == "first"

    version = post(server, "/update_weights", weight_dir=str(new))["weight_version"]
    assert version == str(int(server.metric("weight_updates_total")))
    assert bits(generate(server)) == fresh(new)
    chat = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 2}
    for route, body in {
        "chat/completions": chat,
        "messages": chat,
        "responses": {"input": "?"},
    }.items():
        reply = post(server, f"/v1/{route}", **body | {"max_output_tokens": 2})
        assert reply["weight_version"] == version


def test_tokens_in_and_out_with_their_experts_streamed_or_not(server):
    whole = generate(server, prompt_logprobs=0, n=2)
    first = whole["choices"][0]
    assert whole["request_id"] and first["token_ids"] != whole["choices"][1]["token_ids"]
    assert first["logprobs"]["content"][0]["token"] == f"token_id:{first['token_ids'][0]}"
    assert [int(next(iter(each))) for each in whole["prompt_logprobs"][1:]] == PROMPT[1:]
    experts = np.load(io.BytesIO(base64.b64decode(first["routed_experts"])))
    assert experts.shape == (40 + 12 - 1, 3, 3) and set(experts.flat) == set(range(7))

    sampling = SAMPLING | {"max_tokens": 12, "routed_experts_prompt_start": 30}
    body = {"token_ids": PROMPT, "sampling_params": sampling, "stream": True}
    *lines, last = server.http.post(GENERATE, json=body).text.split("\n\n")[:-1]
    choices = [json.loads(line[6:])["choices"][0] for line in lines]
    assert [t for each in choices for t in each["token_ids"]] == first["token_ids"]
    later = np.load(io.BytesIO(base64.b64decode(choices[-1]["routed_experts"])))
    assert last == "data: [DONE]" and (later == experts[30:]).all()


def test_a_kept_answer_goes_on_under_new_weights(server, granite, new, pool):
    before = generate(server, receipt=True)
    assert post(server, "/v1/verify", **before)["verified"]
    reply = under_way(server, pool, 500, receipt=True)
    assert post(server, "/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    post(server, "/update_weights", weight_dir=str(new), weight_version="second")
    assert server.http.get("/is_paused").json() == {"is_paused": True} and not reply.done()
    post(server, "/resume")
    tokens, logprobs = bits(whole := reply.result(60))
    old, later = whole["choices"][0]["weight_versions"]
    cut = old["end"]
    assert later == {"version": "second", "start": cut, "end": 500} and old["version"] == "first"
    assert (tokens[:cut], logprobs[:cut]) == fresh(granite, cut)
    assert (tokens[cut:], logprobs[cut:]) == fresh(new, 500, resumed=tokens[:cut])
    assert whole["choices"][0]["receipt"] is None
    assert post(server, "/v1/verify", **before)["results"][0]["status"] == "unverifiable"


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_the_open_answers_and_holds_new_ones(server, granite, pool, mode, reason):
    reply = under_way(server, pool, 500)
    post(server, f"/pause?mode={mode}")
    (choice,) = reply.result(5)["choices"]
    assert choice["finish_reason"] == reason
    assert choice["token_ids"] == fresh(granite, len(choice["token_ids"]))[0]
    held = pool.submit(generate, server)
    wait_for(lambda: server.metric("num_requests_waiting") == server.metric("paused") == 1)
    assert server.http.get("/health").status_code == 200 and not held.done()
    post(server, "/resume")
    assert held.result(60)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_resetting_the_prefix_cache_changes_no_open_answer(server, granite, pool):
    reply = under_way(server, pool, 300)
    assert post(server, "/reset_prefix_cache", reset_running_requests=True) == {"success": True}
    assert bits(reply.result(60)) == fresh(granite, 300)
    post(server, "/reset_prefix_cache")
    assert generate(server)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_weights_can_change_during_a_sleep(server, granite, new, tmp_path, pool):
    gone = shutil.copytree(new, tmp_path / "gone")
    post(server, "/update_weights", weight_dir=str(gone))
    post(server, "/sleep?level=2")
    held = pool.submit(generate, server)
    shutil.rmtree(gone)
    assert "is not a folder" in post(server, "/wake_up", 409)["error"]["message"]
    assert post(server, "/wake_up?tags=weights") == {"is_sleeping": True}
    post(server, "/update_weights", weight_dir=str(new))
    assert post(server, "/wake_up?tags=kv_cache") == {"is_sleeping": False}
    assert bits(held.result(60)) == fresh(new)


def test_an_update_during_a_sleep_is_all_or_nothing(server, granite, new):
    checkpoints.edit(new, lambda tensors: tensors["model.norm.weight"].div_(0))
    post(server, "/sleep")
    assert (
        "infinity" in post(server, "/update_weights", 400, weight_dir=str(new))["error"]["message"]
    )
    post(server, "/wake_up")
    assert bits(reply := generate(server)) == fresh(granite) and reply["weight_version"] == "first"


def test_a_checkpoint_that_is_copied_over_while_it_loads_changes_nothing(
    server, granite, new, pool
):
    path, done = new / "model.safetensors", threading.Event()
    data, restarts = path.read_bytes(), server.metric("restarts_total")

    def copy_over_and_over():
        while not done.wait(0.002):
            path.write_bytes(data)

    copying = pool.submit(copy_over_and_over)
    try:
        for _ in range(10):
            post(server, "/update_weights", 400, weight_dir=str(new))
    finally:
        done.set()
    copying.result(10)
    assert bits(generate(server)) == fresh(granite) and server.metric("restarts_total") == restarts


def test_a_trainer_that_is_stopped_holds_nothing_up_for_long(server, granite, pool):
    port = free_port()
    script = f"""import os, signal, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", {port}, 3, is_master=True, wait_for_workers=False)
os.kill(os.getpid(), signal.SIGSTOP)"""
    with Command([sys.executable, "-c", script]) as trainer:
        wait_for(lambda: trainer.process.status() == psutil.STATUS_STOPPED, 60)
        info = {"master_address": "127.0.0.1", "master_port": port, "world_size": 3}
        error = post(server, "/init_weight_transfer_engine", 400, init_info=info)["error"]
        assert "took over 8 s" in error["message"]
        assert bits(generate(server)) == fresh(granite)


def test_a_trainers_tensors_replace_the_weights(server, new):
    train(server, new, "default")
    assert (reply := generate(server))["weight_version"] == "default"
    assert bits(reply) == fresh(new)


def test_a_trainer_that_dies_half_way_changes_nothing(server, granite, new):
    train(server, new, "dies")
    post(server, "/finish_weight_update", 400)
    assert bits(generate(server)) == fresh(granite)
    assert not list(server.temp.glob("lockstep-weights-*/*"))


def test_new_ranks_get_the_updated_weights_or_serve_none(server, new, pool):
    def restart():
        count = server.metric("restarts_total")
        server.rank(1).kill()
        wait_for(lambda: server.metric("restarts_total") > count)

    train(server, new, "named")
    reply = under_way(server, pool, 500)
    restart()
    assert bits(reply.result(90)) == fresh(new, 500)

    post(server, "/sleep")
    restart()
    post(server, "/wake_up")
    assert bits(generate(server)) == fresh(new)

    post(server, "/update_weights", weight_dir=str(new))
    checkpoints.edit(new, lambda tensors: tensors["model.norm.weight"].mul_(2))
    restart()
    assert "has lost its weights" in generate(server, status=503)["error"]["message"]
    assert server.http.get("/health").status_code == 503
    post(server, "/update_weights", weight_dir=str(new))
    assert bits(generate(server)) == fresh(new)
