"""A dense model's real weights, fetched from the hub."""

import pytest
import torch
from transformers import AutoTokenizer

from lockstep.model.loading import hub
from lockstep.scheduler.request import Request
from tests.support.checkpoints import oracle, oracle_logits
from tests.support.processes import Server
from tests.support.rig import Rig

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_real_smollm2_agrees_with_transformers_and_answers_on_two_ranks():
    with Server(MODEL, "--kv-cache-dtype fp8") as server:
        (choice,) = server.client.chat.completions.create(
            model=MODEL,
            messages=QUESTION,
            temperature=0,
            max_tokens=24,
            extra_body={"return_token_ids": True},
        ).choices
        steps = server.http.post("/tokenize", json={"prompt": "Steps:\n\n1. Mix"}).json()
        server.interrupt()
    assert 1116 in steps["tokens"]  # The blank line, which a rebuilt tokenizer makes two tokens.
    assert "Paris" in choice.message.content

    folder = hub.fetch_config_files(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    requests = [Request("r", prompt, len(choice.token_ids))]
    one_rank = Rig(folder, kv_cache_dtype="fp8", max_seq_len=128).run(requests)["r"]
    assert one_rank.tokens == choice.token_ids

    answer = Rig(folder, dtype="float32", max_seq_len=128).run(requests)["r"]
    wanted = oracle_logits(oracle(folder), prompt, answer.tokens)
    torch.testing.assert_close(torch.stack(answer.logits), wanted, atol=2e-3, rtol=0)
    assert answer.tokens == wanted.argmax(1).tolist()
