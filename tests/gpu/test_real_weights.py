"""Published checkpoints on one GPU. They are skipped if neither the hub nor its cache has them."""

import pytest
from transformers import AutoTokenizer

from lockstep.model.errors import ModelError
from lockstep.model.loading import hub
from lockstep.ranks.options import DEFAULT_MODEL
from lockstep.scheduler.request import Request
from tests.gpu.gpus import DEVICE, needs_device
from tests.support.checkpoints import assert_agrees
from tests.support.processes import Server
from tests.support.rig import Rig

pytestmark = [needs_device, pytest.mark.timeout(600)]

# Without a system message Granite's template would put today's date in the prompt.
QUESTION = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "What is the capital of France?"},
]


@pytest.fixture(scope="module", params=[DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def folder(request):
    try:
        folder = hub.fetch_config_files(request.param)
        hub.fetch_weights(request.param, folder)
    except ModelError as error:
        pytest.skip(f"No real weights: {error}")
    return folder


def test_real_logits_agree_with_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    requests = [Request("r", prompt, 8)]
    answers = Rig(folder, device=DEVICE, dtype="float32", max_seq_len=128).run(requests)
    assert_agrees(folder, requests, answers, tolerance=2e-3)


@pytest.mark.parametrize("options", ["", "--quantization int4 --kv-cache-dtype fp8"])
def test_a_real_model_answers_through_http(folder, options):
    with Server(folder, f"--max-seq-len 256 {options}", ranks=1, device=DEVICE) as server:
        reply = server.client.chat.completions.create(
            model=server.model, messages=QUESTION, temperature=0, max_tokens=24
        )
        server.interrupt()
    assert "Paris" in reply.choices[0].message.content
