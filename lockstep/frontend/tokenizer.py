"""From a prompt or a chat to token ids."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jinja2
from transformers import AutoTokenizer

from lockstep.frontend.errors import ApiError

# Longer inputs queue for one thread, where they hold up neither streams nor short prompts.
INLINE_CHARACTERS = 8192


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._full = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._core = self._full.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        self._thread = ThreadPoolExecutor(1)
        self.eos_tokens = frozenset(_declared_eos(folder)) | {self._full.eos_token_id} - {None}

    def decode(self, tokens: list[int]) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=True))

    async def encode(self, text: str) -> list[int]:
        return await self._run(lambda: self._encode(text, special=True), len(text))

    async def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        size = sum(len(message["content"]) + 16 for message in messages)
        return await self._run(lambda: self._encode(self._render(messages), special=False), size)

    async def _run(self, work: Callable[[], list[int]], size: int) -> list[int]:
        if size <= INLINE_CHARACTERS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _encode(self, text: str, special: bool) -> list[int]:
        # The batch form is the one that releases the interpreter's lock.
        return list(self._core.encode_batch_fast([text], add_special_tokens=special)[0].ids)

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not self._full.chat_template:
            raise ApiError("This model has no chat template, so it can only continue raw text.")
        try:
            text = self._full.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(message, param="messages") from None
        return str(text)


def _declared_eos(folder: Path) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        if (folder / name).exists():
            declared = json.loads((folder / name).read_bytes()).get("eos_token_id")
            if declared is not None:
                return declared if isinstance(declared, list) else [declared]
    return []
