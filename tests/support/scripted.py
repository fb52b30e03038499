"""The real front end on loopback, in front of a model that says what a test tells it to.

Random weights cannot decide to think, or to call a tool. Where a request has a grammar, every
scripted token must be one that the grammar allows.
"""

import asyncio
import json
import socket
import threading
from functools import cache

import anthropic
import httpx
import llguidance
import openai

from lockstep.config import FrontendConfig, Keys
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.http.server import HttpServer
from lockstep.frontend.served_model import ENCODINGS, ServedModel
from lockstep.frontend.service import Service
from lockstep.frontend.tools import TOOL_FORMATS, harmony
from lockstep.ranks.leader.protocol import EngineReady
from lockstep.scheduler.reasoning import ReasoningStage, initial_reasoning_state
from lockstep.scheduler.request import ErrorCode, Failure, RequestOutput
from tests.support import checkpoints

END_TOKEN = 0
NUM_CACHED = 1  # How many tokens of every prompt are said to have been in the cache.
FORBIDDEN = "The grammar forbids the script"
MARKERS = [
    "<think>",
    "</think>",
    *dict.fromkeys(token for each in TOOL_FORMATS.values() for token in each.special_tokens),
]


def text_model(folder, template=None, model_type="qwen3_moe", markers=MARKERS, **config):
    """Return a served model that has a tokenizer and a template, and no weights."""
    if model_type == "gpt_oss":  # In Harmony, <|end|> ends a message and not the turn.
        checkpoints.save_tokenizer(folder, [*markers, harmony.RETURN])
        swap_tokens(folder, harmony.END, harmony.RETURN)
    else:
        checkpoints.save_tokenizer(folder, markers)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if model_type in ENCODINGS:
        (folder / "chat_template.jinja").unlink()
    config = FrontendConfig(["m"], chat_template=template, **config)
    return ServedModel(folder, config), config


def swap_tokens(folder, first, second):
    for path in folder.glob("tokenizer*.json"):
        parts = path.read_text().split(first)
        path.write_text(second.join(part.replace(second, first) for part in parts))


@cache
def grammar_tokenizer(model):
    eos_tokens = sorted(model.eos_tokens)
    return llguidance.LLTokenizer(model.tokenizer.to_json(), checkpoints.VOCAB, eos_tokens)


def matcher(model, source):
    made = llguidance.LLMatcher(grammar_tokenizer(model), source, log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def grammar_failure(model, request, tokens):
    """Return a failure if the request's grammar forbids one of these tokens."""
    reasoning, grammar = request.sampling.reasoning, matcher(model, request.sampling.grammar)
    state = initial_reasoning_state(reasoning)
    for at, token in enumerate(tokens):
        state = reasoning.advance(state, token) if reasoning else state
        answers = state.stage is ReasoningStage.ANSWERING
        if answers and not grammar.consume_token(token):
            said = model.tokenizer.decode(tokens[: at + 1], True)
            return Failure(ErrorCode.INVALID_GRAMMAR, f"{FORBIDDEN}: {said!r}")
    return None


class ScriptedEngine(EngineClient):
    def __init__(self, model, context):
        super().__init__()
        self.limits = EngineReady(checkpoints.VOCAB, context, 8)
        self.state.ranks_connected()
        self.state.ranks_ready()
        self.scripts, self.requests = [], []
        self._model, self._tasks = model, set()

    def submit(self, submission):
        """Give each choice the next script: a text, or a text and then a failure."""
        outputs = []
        for request in submission.requests:
            self.requests.append(request)
            script = self.scripts.pop(0) if self.scripts else "Hello."
            text, failure = (script, None) if isinstance(script, str) else script
            tokens, ends = self._model.tokenizer.encode(text), self._model.eos_tokens
            tokens += [] if tokens and tokens[-1] in ends else [min(ends)]
            del tokens[request.max_tokens :]
            if request.sampling.grammar:
                failure = grammar_failure(self._model, request, tokens) or failure
            for at, token in enumerate(tokens, 1):
                reason = None if at < len(tokens) else "stop" if token in ends else "length"
                output = RequestOutput(request.id, [token], NUM_CACHED, reason)
                if reason and failure:
                    output = RequestOutput(request.id, failure=failure)
                outputs.append(output)
        self._tasks.add(task := asyncio.create_task(self._say(submission, outputs)))
        task.add_done_callback(self._tasks.discard)

    async def _say(self, submission, outputs):
        """The reader gets a turn after each token, so that each makes a chunk of its own."""
        for output in outputs:
            submission.put(output, self.served_by)
            await asyncio.sleep(0)


class ScriptedServer:
    def __init__(self, model, config, api_key=None, context=20_000, keys=None):
        self.model, self._config, self._key, self._context = model, config, api_key, context
        self._keys = keys or Keys.numbered([api_key] if api_key else [])

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.engine = ScriptedEngine(self.model, self._context)
        self.service = Service(self.engine, self.model, self._config)
        self._server = HttpServer(self.service, self._keys)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        options = {"api_key": self._key or "-", "max_retries": 0, "timeout": 60}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)
        headers = {"x-api-key": self._key or ""}
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, headers=headers)
        return self

    def __exit__(self, *error):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(30)

    def say(self, *scripts):
        self.engine.scripts[:] = scripts

    def allows(self, fields, *scripts):
        """Return for each script whether the grammar of a chat with these fields allows it."""
        allowed = []
        for script in scripts:
            self.say(script)
            body = {"messages": [{"role": "user", "content": "?"}]} | fields
            response = self.http.post("/v1/chat/completions", json=body)
            assert response.is_success or FORBIDDEN in response.text, response.text
            allowed.append(response.is_success)
        return allowed

    @property
    def num_connections(self):
        return len(self._server.server_state.connections)

    @property
    def num_open_replies(self):
        return len(self._server.server_state.tasks)

    @property
    def request(self):
        """The last request that reached the engine."""
        return self.engine.requests[-1]

    @property
    def prompt(self):
        return self.model.tokenizer.decode(self.request.prompt, keep_special=True)
