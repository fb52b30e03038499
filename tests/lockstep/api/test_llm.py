"""`lockstep.LLM`, as programs use it."""

import asyncio
import json
import math
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import lockstep
from lockstep import SamplingParams
from lockstep.scheduler import request as engine
from tests.support import checkpoints
from tests.support.processes import Command, alive, torchrun, wait_for
from tests.support.rig import Rig, prompt

pytestmark = pytest.mark.slow

QUIET = {"use_tqdm": False}
SAMPLED = SamplingParams(temperature=0.8, seed=3, logprobs=2, max_tokens=12, ignore_eos=True)
# It has no `__main__` guard, and modules of its own that have the names of Lockstep's.
SCRIPT = """
import json, os, sys
import model, scheduler
import torch.distributed as dist
from safetensors.torch import load_file
import lockstep

dist.init_process_group("gloo")
with lockstep.LLM(sys.argv[1], ranks=2) as llm:
    llm.update_weights(load_file(sys.argv[2] + "/model.safetensors"))
    params = lockstep.SamplingParams(temperature=0, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": [5, 6]}, params)
dist.barrier()
print(json.dumps([model.WHOSE, scheduler.WHOSE, result.outputs[0].token_ids]))
"""
ROUGH_SCRIPT = """
import os, signal, sys, threading, time
import lockstep, psutil

def attempt(token):
    try:
        (result,) = llm.generate({"prompt_token_ids": [token]}, use_tqdm=False)
        print(result.prompt_token_ids, flush=True)
    except RuntimeError as error:
        print(error, flush=True)

llm = lockstep.LLM(sys.argv[1], ranks=2)
(front_end,) = (
    each for each in psutil.Process().children(True) if each.cmdline()[-1] == "lockstep.frontend"
)
front_end.suspend()  # So the pause lasts until it is interrupted.
threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
try:
    llm.pause("wait")
except KeyboardInterrupt:
    front_end.resume()
    attempt(4)
llm.resume()
reading, writing = os.pipe()
if os.fork() == 0:
    attempt(5)
    print(os.getpid(), flush=True)
    os.write(writing, b".")
else:
    os.read(reading, 1)
    attempt(6)
time.sleep(100)
"""


@pytest.fixture(scope="module")
def llm(granite):
    before = set(psutil.Process().children(recursive=True))
    options = {"max_num_seqs": 2, "max_queue_size": 1, "enable_return_routed_experts": True}
    with lockstep.LLM(granite, seed=0, enable_prefix_caching=True, **options) as made:
        started = set(psutil.Process().children(recursive=True)) - before
        yield made
    # A process closes its files, which is what `close` waits for, just before it ends.
    wait_for(lambda: started and not any(map(alive, started)), 0.5)
    with pytest.raises(RuntimeError, match="has been closed"):
        made.generate("a")


def expected(folder, tokens):
    sampling = engine.SamplingParams(0.8, seed=3, logprobs=2)
    answer = Rig(folder).run([engine.Request("r", tokens, 12, sampling=sampling)])["r"]
    return answer.tokens, [each.logprob for each in answer.logprobs]


def bits(result):
    (output,) = result.outputs
    pairs = zip(output.token_ids, output.logprobs, strict=True)
    return output.token_ids, [logprobs[token].logprob for token, logprobs in pairs]


def test_results_come_in_order_however_few_fit_the_queue(llm, granite, capsys):
    prompts = [prompt(3 + n, n) for n in range(9)]
    kinds = [list, np.array, torch.tensor] * 3
    given = [{"prompt_token_ids": kind(each)} for kind, each in zip(kinds, prompts, strict=True)]
    results = llm.generate(given, SAMPLED)
    assert "9/9" in capsys.readouterr().err
    assert [result.prompt_token_ids for result in results] == prompts
    assert bits(results[-1]) == expected(granite, prompts[-1])
    output = results[0].outputs[0]
    assert output.cumulative_logprob == pytest.approx(sum(bits(results[0])[1]))
    assert output.routed_experts.shape == (3 + 12 - 1, 3, 3) and output.finish_reason == "length"


def test_text_chats_and_parameters_for_each_prompt_inside_an_event_loop(llm):
    choice = SamplingParams(structured_outputs={"choice": ["yes", "no"]}, n=2, max_tokens=None)
    messages = [{"role": "user", "content": "?"}]

    async def cell():  # A notebook runs its cells in one.
        text = "<|turn|>user\n?<|end|><|turn|>assistant\n"
        return llm.chat(messages, SAMPLED, **QUIET), llm.generate([text, "a"], [SAMPLED, choice])

    (chat,), (plain, chosen) = asyncio.run(cell())
    assert chat.outputs[0].text == plain.outputs[0].text != "" and chosen.prompt == "a"
    assert {output.text for output in chosen.outputs} <= {"yes", "no"}
    assert len(llm.chat([messages] * 3, **QUIET)) == 3 and llm.generate([]) == []


def test_a_bad_request_or_an_interrupt_stops_the_others_and_spoils_nothing(llm):
    endless = SamplingParams(max_tokens=4000, ignore_eos=True)
    with pytest.raises(ValueError, match=r"Prompt 1: Token id 9999 is outside"):
        llm.generate(["a", {"prompt_token_ids": [9999]}], endless, **QUIET)
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("a", SamplingParams(temperature=-1), **QUIET)
    with pytest.raises(TypeError, match="prompt_token_ids"):
        llm.generate([1, 2])
    main = threading.main_thread().ident
    if threading.get_ident() == main:
        threading.Timer(0.2, signal.pthread_kill, [main, signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a"] * 999, endless, **QUIET)
    assert llm.generate("a", SAMPLED, **QUIET)[0].outputs[0].finish_reason == "length"


def test_a_value_that_json_would_lose_or_a_misspelt_field_is_refused(llm):
    for name, value in [("temperature", math.nan), ("logit_bias", {5: -math.inf})]:
        with pytest.raises(ValueError, match=f"`{name}` must be finite"):
            llm.generate("a", SamplingParams(**{name: value}), **QUIET)
    with pytest.raises(AttributeError):
        SamplingParams().max_new_tokens = 5


def test_an_answer_has_a_receipt_if_it_asks(llm):
    plain, asking = llm.generate(["a", "a"], [SAMPLED, replace(SAMPLED, receipt=True)], **QUIET)
    assert plain.outputs[0].receipt is None
    assert asking.outputs[0].receipt["token_ids"] == plain.outputs[0].token_ids


def test_a_stop_token_is_the_reason_for_the_stop(llm):
    (result,) = llm.generate("a", SAMPLED, **QUIET)
    token = result.outputs[0].token_ids[2]
    (stopped,) = llm.generate("a", replace(SAMPLED, stop_token_ids=[token]), **QUIET)
    assert (stopped.outputs[0].finish_reason, stopped.outputs[0].stop_reason) == ("stop", token)
    assert stopped.system_fingerprint == result.system_fingerprint is not None


def test_new_weights_sleep_and_pauses(llm, granite, tmp_path):
    def now():
        return llm.generate({"prompt_token_ids": [5]}, SAMPLED, **QUIET)[0]

    tensors = checkpoints.tensors_of(new := checkpoints.retrained(granite, tmp_path / "new"))
    assert llm.update_weights(iter(tensors.items()), weight_version=7) == "7"
    with pytest.raises(ValueError, match="holds NaN"):
        llm.update_weights({"model.norm.weight": torch.full([64], torch.nan)})
    for wrong, cause in [
        ({"model.norm.weight": torch.ones(10**6)}, r"model\.norm\.weight.*1000000"),
        ({"model.norm.weight": torch.ones(64) * 1j}, "unknown type 'torch.complex64'"),
        ({"model.norn.weight": torch.ones(64)}, r"model\.norn\.weight .* no use"),
        ({}, "no tensor"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(wrong)
    folder = Path(llm._call("tensors")["staging_file"]).parent
    assert len(list(folder.iterdir())) == 1 and folder.stat().st_mode & 0o777 == 0o700
    for stop, go_on in ((llm.sleep, llm.wake_up), (llm.pause, llm.resume)):
        stop()
        with pytest.raises(RuntimeError, match=go_on.__name__):
            now()
        go_on()
        assert bits(now()) == expected(new, [5]) and now().weight_version == "7"
    llm.update_weights(torch.compile(checkpoints.oracle(granite)).named_parameters())
    assert llm.reset_prefix_cache() and bits(now()) == expected(granite, [5])
    llm.update_weights(new)
    assert bits(now()) == expected(new, [5])
    llm.update_weights(granite)


def test_a_start_that_fails_says_why(granite):
    with pytest.raises(RuntimeError, match="--max-model-length is not a flag"):
        lockstep.LLM(granite, max_model_length=9)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_that_cannot_load_says_why(granite, ranks):
    with pytest.raises(RuntimeError, match="cannot start: --max-seq-len 9999 is over"):
        lockstep.LLM(granite, max_model_len=9999, ranks=ranks)


def test_under_a_trainers_torchrun_beside_its_own_modules(granite, tmp_path):
    new = checkpoints.retrained(granite, tmp_path / "new")
    (tmp_path / "train.py").write_text(SCRIPT)
    for name in ("model", "scheduler"):
        (tmp_path / f"{name}.py").write_text("WHOSE = 'mine'")
    tokens = Rig(new).run([engine.Request("r", [5, 6], 16)])["r"].tokens
    command = [*torchrun(2), "train.py", granite, new]
    with Command(command, cwd=tmp_path, env={"PYTHONPATH": f".:{tmp_path}"}) as run:
        assert run.finish() == 0
        assert run.output.replace("\n", "") == json.dumps(["mine", "mine", tokens]) * 2


@pytest.mark.parametrize(("ranks", "ending"), [(1, "killed"), (2, "killed"), (2, "forgets")])
def test_no_process_outlives_the_program(granite, ranks, ending):
    script = f"import lockstep, time; llm = lockstep.LLM({str(granite)!r}, ranks={ranks}); "
    script += f"print('up', flush=True); time.sleep({100 if ending == 'killed' else 1})"
    with Command([sys.executable, "-c", script]) as program:
        wait_for(lambda: program.output, 100)
        program.track_descendants()
        if ending == "killed":
            program.process.kill()
        assert program.finish(30) == (-9 if ending == "killed" else 0)


def test_ctrl_c_a_fork_and_a_kill_leave_nothing_hanging(granite):
    with Command([sys.executable, "-c", ROUGH_SCRIPT, granite]) as program:
        wait_for(lambda: program.output.count("\n") == 4 or not alive(program.process), 100)
        paused, in_child, child, in_parent = program.output.splitlines()
        assert "Call resume() first" in paused and "cannot be used after a fork" in in_child
        assert in_parent == "[6]"
        program.track_descendants()
        program.process.kill()
        wait_for(lambda: [each.pid for each in program.processes if alive(each)] == [int(child)])


def test_the_api_imports_no_torch():
    script = "import sys, lockstep; lockstep.LLM; assert 'torch' not in sys.modules"
    with Command([sys.executable, "-c", script]) as program:
        assert program.finish() == 0
