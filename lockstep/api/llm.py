"""`lockstep.LLM`: generates text, and takes new weights, from a Python program."""

import json
import os
import random
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec
from tqdm.auto import tqdm

from lockstep.api.outputs import RequestOutput
from lockstep.api.protocol import (
    GENERATE,
    LOAD_STAGED,
    READY,
    TENSORS,
    Answer,
    Limits,
    ServedTensors,
    decode_array,
)
from lockstep.api.sampling_params import SamplingParams, request_fields
from lockstep.api.server import Server

if TYPE_CHECKING:
    from torch import Tensor

Prompt = str | Mapping[str, Any]
Message = Mapping[str, Any]
PauseMode = Literal["abort", "wait", "keep"]

DEFAULT_OPTIONS: dict[str, Any] = {
    "enable_weight_updates": True,
    "log_level": "warning",
    "step_timeout": 60,
}
PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


class LLM:
    """A model on ranks of its own, in processes that end with this object or with the program.

    `options` are the flags of `lockstep serve`, with underscores. `seed` gives a seed to each
    request that has none. `device_ids` picks the ranks' GPUs, of those that this process sees.
    Several threads may use one `LLM` at once.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        seed: int | None = None,
        device_ids: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        options.pop("enable_sleep_mode", None)  # vLLM needs to be asked for that.
        options = DEFAULT_OPTIONS | {k: v for k, v in options.items() if v is not None}
        flags = [word for name, value in options.items() for word in _flag(name, value)]
        self._server = Server([f"--model={os.fspath(model)}", *flags], _visible(device_ids))
        self._close = weakref.finalize(self, self._server.close)
        self._seeds = None if seed is None else random.Random(seed)
        self._updating = threading.Lock()
        self._stopped_by: dict[str, int] = {}  # The threads that have called `pause` and `sleep`.
        try:
            limits = self._call(READY, answer_type=Limits)
        except BaseException:
            self.close()
            raise
        self._max_open = 2 * limits.max_batch_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the ranks, and wait until all their processes have gone."""
        self._close()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt, which is a text or `{"prompt_token_ids": [...]}`.

        Without `sampling_params`, the checkpoint's defaults apply. A request that is refused
        raises ValueError, and one that fails RuntimeError. The others are then stopped.
        """
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._run(list(map(_prompt_fields, listed)), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, through the chat template."""
        is_one = bool(messages) and isinstance(messages[0], Mapping)
        template = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        conversations = [messages] if is_one else messages
        bodies = [{"chat": template | {"messages": each}} for each in conversations]
        return self._run(bodies, sampling_params, use_tqdm)

    def update_weights(
        self,
        weights: "str | os.PathLike[str] | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]",
        *,
        weight_version: str | int | None = None,
    ) -> str:
        """Load a checkpoint's folder, or replace tensors by its names or by transformers'.

        Returns the new version. Wrong weights raise ValueError, and the old ones stay.
        """
        body: dict[str, Any] = {"weight_version": weight_version}
        if isinstance(weights, str | os.PathLike):
            body["weight_dir"] = os.path.abspath(os.path.expanduser(weights))
            with self._update_turn():
                return str(self._call("/update_weights", body)["weight_version"])
        from lockstep.api.staging import staged
        from lockstep.api.tensor_names import StoredTensors

        if not (given := dict(weights)):
            raise ValueError("`weights` holds no tensor.")
        with self._update_turn():
            served = self._call(TENSORS, answer_type=ServedTensors)
            path = Path(served.staging_file)
            with staged(StoredTensors(given, served), path):
                return str(self._call(LOAD_STAGED, body | {"file": path.name})["weight_version"])

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Run no request until `resume`. Open ones are aborted, waited for, or kept for later."""
        self._stop("/pause", {"mode": mode, "clear_cache": clear_cache}, remedy="resume")

    def resume(self) -> None:
        self._call("/resume")
        self._stopped_by.pop("resume", None)

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Give back the memory of the weights and the caches, until `wake_up`."""
        self._stop("/sleep", {"level": level, "mode": mode}, remedy="wake_up")

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if not self._call("/wake_up", {"tags": tags})["is_sleeping"]:
            self._stopped_by.pop("wake_up", None)

    def reset_prefix_cache(self) -> bool:
        return bool(self._call("/reset_prefix_cache")["success"])

    def _stop(self, route: str, body: object, remedy: str) -> None:
        try:
            self._call(route, body)
        except (ValueError, TypeError, RuntimeError):  # It was refused, or never sent.
            raise
        except BaseException:  # After Ctrl-C, the server still carries it out.
            self._stopped_by[remedy] = threading.get_ident()
            raise
        self._stopped_by[remedy] = threading.get_ident()

    def _update_turn(self) -> AbstractContextManager[object]:
        """Updates take turns, because the end of one deletes the file that another is writing."""
        self._server.check_owner()
        return self._updating

    def _call(self, route: str, body: object = None, answer_type: Any = Any) -> Any:
        answers: SimpleQueue[Answer] = SimpleQueue()
        self._server.call(route, body, answers.put)
        return msgspec.json.decode(_check(answers.get()), type=answer_type)

    def _run(
        self,
        bodies: list[dict[str, Any]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Keep enough requests open to fill the batch, and return their results in order."""
        self._server.check_owner()
        for remedy, thread in list(self._stopped_by.items()):
            if thread == threading.get_ident():
                raise RuntimeError(f"This call would wait for ever. Call {remedy}() first.")
        unsent = iter(enumerate(self._with_params(bodies, params)))
        answers: SimpleQueue[Answer] = SimpleQueue()
        indexes: dict[int, int] = {}  # Of the open requests, by the ids of their calls.
        results: dict[int, RequestOutput] = {}
        decoder = msgspec.json.Decoder(RequestOutput, dec_hook=decode_array)
        progress = tqdm(total=len(bodies), desc="Prompts", unit="prompt", disable=not use_tqdm)
        try:
            while len(results) < len(bodies):
                while len(indexes) < self._max_open and (following := next(unsent, None)):
                    indexes[self._server.call(GENERATE, following[1], answers.put)] = following[0]
                answer = answers.get()
                index = indexes.pop(answer.id)
                results[index] = decoder.decode(_check(answer, f"Prompt {index}: "))
                results[index].prompt = bodies[index].get("text")
                progress.update()
        finally:
            progress.close()
            for call_id in indexes:
                self._server.cancel(call_id)
        return [results[index] for index in range(len(bodies))]

    def _with_params(
        self, bodies: list[dict[str, Any]], params: SamplingParams | Sequence[SamplingParams] | None
    ) -> list[dict[str, Any]]:
        by_prompt = params if isinstance(params, Sequence) else [params] * len(bodies)
        if len(by_prompt) != len(bodies):
            raise ValueError(
                f"There are {len(bodies)} prompts, but {len(by_prompt)} SamplingParams."
            )
        complete = []
        for body, own in zip(bodies, by_prompt, strict=True):
            fields = request_fields(own) if own else {"max_tokens": SamplingParams().max_tokens}
            if self._seeds and fields.get("seed") is None:
                fields["seed"] = self._seeds.getrandbits(63)
            complete.append(body | {"params": fields})
        return complete


def _prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if not isinstance(prompt, Mapping) or not prompt.keys() <= PROMPT_KEYS:
        raise TypeError(f'A prompt is a text or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}.')
    return {
        "text": prompt.get("prompt"),
        "token_ids": prompt.get("prompt_token_ids"),
        "cache_salt": prompt.get("cache_salt"),
    }


def _flag(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple):
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"]


def _visible(device_ids: Sequence[int] | None) -> dict[str, str]:
    if device_ids is None:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and max(device_ids, default=0) > visible.count(","):
        raise ValueError(f"device_ids is {device_ids}, but CUDA_VISIBLE_DEVICES is {visible}.")
    names = (visible.split(",")[index] if visible else str(index) for index in device_ids)
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def _check(answer: Answer, prefix: str = "") -> msgspec.Raw:
    if answer.status >= 400:
        error = ValueError if answer.status < 500 else RuntimeError
        raise error(prefix + msgspec.json.decode(answer.body, type=str))
    return answer.body
