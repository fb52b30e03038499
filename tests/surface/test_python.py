"""The Python API's names, arguments and defaults."""

import inspect

import pytest

import lockstep
from tests.surface.compare import assert_listed

METHODS = {
    "__init__": "model * seed=None device_ids=None **options",
    "close": "",
    "generate": "prompts sampling_params=None * use_tqdm=True",
    "chat": "messages sampling_params=None * use_tqdm=True tools=None chat_template_kwargs=None "
    "add_generation_prompt=True continue_final_message=False",
    "update_weights": "weights * weight_version=None",
    "pause": "mode='abort' clear_cache=True",
    "resume": "",
    "sleep": "level=1 mode='abort'",
    "wake_up": "tags=None",
    "reset_prefix_cache": "",
}
SAMPLING_PARAMS = (
    "* n=1 temperature=1.0 top_p=1.0 top_k=0 min_p=0.0 seed=None presence_penalty=0.0 "
    "frequency_penalty=0.0 repetition_penalty=1.0 max_tokens=16 min_tokens=0 stop=None "
    "stop_token_ids=None include_stop_str_in_output=False ignore_eos=False "
    "skip_special_tokens=True logprobs=None prompt_logprobs=None logit_bias=None "
    "allowed_token_ids=None bad_words=None structured_outputs=None receipt=False"
)
RESULTS = {
    "RequestOutput": "request_id prompt prompt_token_ids outputs prompt_logprobs "
    "num_cached_tokens weight_version system_fingerprint",
    "CompletionOutput": "index text token_ids finish_reason logprobs cumulative_logprob "
    "stop_reason routed_experts receipt",
    "Logprob": "logprob rank decoded_token",
}


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1].replace(",", "")


def test_the_names():
    assert_listed("names", lockstep.__all__, " ".join(["LLM", "SamplingParams", *RESULTS]))


def test_the_arguments():
    public = (name for name in vars(lockstep.LLM) if name == "__init__" or name[0] != "_")
    assert_listed("methods", {n: arguments(getattr(lockstep.LLM, n)) for n in public}, METHODS)
    assert arguments(lockstep.SamplingParams) == SAMPLING_PARAMS


@pytest.mark.parametrize("name", RESULTS)
def test_the_fields_of_a_result(name):
    assert_listed(name, getattr(lockstep, name).__struct_fields__, RESULTS[name])
