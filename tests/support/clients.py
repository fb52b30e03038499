"""A whole tool loop through each client library, run as a program of its own.

`python -m tests.support.clients URL MODEL` prints one line of JSON for each loop.
"""

import asyncio
import json
import os
import sys

# Otherwise LiteLLM fetches its table of prices on import, and the Agents SDK uploads traces.
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_AGENTS_DISABLE_TRACING": "1"}

import agents
import anthropic
import litellm
import openai

from tests.support.weather import FUNCTION, QUESTION, SYSTEM

URL, MODEL = sys.argv[1:]
CONNECTION = {"api_key": "-", "max_retries": 0, "timeout": 120}
MAX_TOKENS = 50

asked_for = []


def get_weather(city: str) -> str:
    """The weather now."""
    asked_for.append(city)
    return '{"celsius": -17, "sky": "snow"}'


def chat_loop(complete):
    asked = {"tools": [{"type": "function", "function": FUNCTION}], "temperature": 0}
    messages = [{"role": "system", "content": SYSTEM}, QUESTION]
    called = complete(messages=messages, max_tokens=MAX_TOKENS, **asked).choices[0].message
    (call,) = called.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += called, {"role": "tool", "tool_call_id": call.id, "content": result}
    return complete(messages=messages, max_tokens=MAX_TOKENS, **asked).choices[0].message.content


def openai_chat():
    client = openai.OpenAI(base_url=f"{URL}/v1", **CONNECTION)
    return chat_loop(lambda **asked: client.chat.completions.create(model=MODEL, **asked))


def openai_responses():
    create = openai.OpenAI(base_url=f"{URL}/v1", **CONNECTION).responses.create
    asked = {"model": MODEL, "instructions": SYSTEM, "tools": [{"type": "function"} | FUNCTION]}
    asked |= {"temperature": 0, "max_output_tokens": MAX_TOKENS}
    first = create(input=QUESTION["content"], **asked)
    (call,) = first.output
    result = get_weather(**json.loads(call.arguments))
    output = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    return create(input=[output], previous_response_id=first.id, **asked).output_text


def anthropic_runner():
    runner = anthropic.Anthropic(base_url=URL, **CONNECTION).beta.messages.tool_runner(
        model=MODEL,
        max_tokens=MAX_TOKENS,
        system=SYSTEM,
        messages=[QUESTION],
        tools=[anthropic.beta_tool(get_weather)],
        max_iterations=2,
        stream=True,
        extra_body={"temperature": 0},
    )
    return runner.until_done().content[0].text


def agents_sdk():
    async def run():
        client = openai.AsyncOpenAI(base_url=f"{URL}/v1", **CONNECTION)
        agent = agents.Agent(
            name="forecaster",
            instructions=SYSTEM,
            model=agents.OpenAIResponsesModel(MODEL, client),
            tools=[agents.function_tool(get_weather)],
            model_settings=agents.ModelSettings(temperature=0, max_tokens=2 * MAX_TOKENS),
        )
        result = agents.Runner.run_streamed(agent, QUESTION["content"], max_turns=2)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


def litellm_loop(provider, path):
    connection = {"model": f"{provider}/{MODEL}", "api_base": URL + path, **CONNECTION}

    def complete(**asked):
        chunks = litellm.completion(stream=True, **connection, **asked)
        return litellm.stream_chunk_builder(list(chunks))

    try:
        complete(messages=[QUESTION | {"content": "long " * 200_000}])
    except litellm.ContextWindowExceededError:
        return chat_loop(complete)
    return "An overlong prompt was not recognised."


LOOPS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_runner,
    "openai-agents": agents_sdk,
    "litellm as vLLM": lambda: litellm_loop("hosted_vllm", "/v1"),
    "litellm as Anthropic": lambda: litellm_loop("anthropic", ""),
}
for name, loop in LOOPS.items():
    answer = loop()
    print(json.dumps({"client": name, "cities": asked_for, "answer": answer}), flush=True)
    asked_for.clear()
