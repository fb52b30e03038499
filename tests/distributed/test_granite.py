"""The default model's real weights, fetched from the hub."""

import gc
import json
import sys
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from lockstep.model.loading import hub
from lockstep.ranks.options import DEFAULT_MODEL
from lockstep.scheduler.request import Request
from tests.support import weather
from tests.support.checkpoints import oracle, oracle_logits
from tests.support.processes import Command, Server
from tests.support.rig import Rig

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Without a system message the template would put today's date in the prompt.
QUESTION = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "What is the capital of France, and its river?"},
]
PERSON = "Return a JSON object with keys name and age for: Bob is 31."


@pytest.fixture(scope="module")
def folder():
    """A failed download is a failure. A skip would hide that the only real weights never ran."""
    folder = hub.fetch_config_files(DEFAULT_MODEL)
    hub.fetch_weights(DEFAULT_MODEL, folder)
    return folder


def answer(folder, dtype, request):
    result = Rig(folder, dtype=dtype, max_seq_len=256).run([request])["r"]
    gc.collect()  # Gigabytes of weights, held by a cycle.
    return result


def check_json_mode_and_a_tool_call(server):
    ask = partial(
        server.client.chat.completions.create, model=DEFAULT_MODEL, temperature=0, max_tokens=40
    )
    reply = ask(
        messages=[QUESTION[0] | {"content": "Be helpful."}, {"role": "user", "content": PERSON}],
        response_format={"type": "json_object"},
    )
    assert json.loads(reply.choices[0].message.content) == {"name": "Bob", "age": 31}
    reply = ask(
        messages=[{"role": "system", "content": weather.SYSTEM}, weather.QUESTION],
        tools=[{"type": "function", "function": weather.FUNCTION}],
    )
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_each_client_library_completes_a_tool_loop_with_real_granite():
    with Server(DEFAULT_MODEL) as server:
        check_json_mode_and_a_tool_call(server)
        command = [sys.executable, "-m", "tests.support.clients", server.url, DEFAULT_MODEL]
        with Command(command) as run:
            assert run.finish(400) == 0
            loops = [json.loads(line) for line in run.output.splitlines() if line.startswith("{")]
    assert len(loops) == 6
    for loop in loops:
        assert (loop["cities"], "Oslo" in loop["answer"]) == (["Oslo"], True), loop
        assert "17" in loop["answer"], loop


def test_real_granite_agrees_with_transformers_and_answers_on_two_ranks(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    with Server(DEFAULT_MODEL) as server:
        stream = server.client.chat.completions.create(
            model=DEFAULT_MODEL,
            messages=QUESTION,
            temperature=0,
            max_tokens=24,
            stream=True,
            extra_body={"return_token_ids": True},
        )
        choices = [chunk.choices[0] for chunk in stream]
        assert server.events("rank ready")[0]["kernels"].startswith("native")
        server.interrupt()
    text = "".join(choice.delta.content for choice in choices)
    assert "Paris" in text
    assert "Seine" in text
    served = [token for choice in choices for token in choice.token_ids]

    request = Request("r", prompt, len(served))
    half, full = (answer(folder, dtype, request) for dtype in ("bfloat16", "float32"))
    assert half.tokens == served
    model = oracle(folder)
    wanted = oracle_logits(model, prompt, full.tokens)
    torch.testing.assert_close(torch.stack(full.logits), wanted, atol=2e-3, rtol=0)
    assert full.tokens == wanted.argmax(1).tolist()

    # Rounding flips experts, so bf16 is held to the distribution. Transformers' own bf16 is
    # 0.001 to 0.011 nats from its float32 on prompts like this one.
    wanted = oracle_logits(model, prompt, served).log_softmax(1)
    divergence = wanted.exp() * (wanted - torch.stack(half.logits).log_softmax(1))
    assert divergence.sum(1).mean() < 0.02
