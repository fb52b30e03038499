"""Between text and token ids."""

import asyncio
import inspect
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenizers.decoders import ByteLevel
from transformers import AutoTokenizer

from lockstep.frontend.errors import ApiError
from scheduler.request import ErrorCode, Failure

# Longer inputs queue for one thread, where they hold up neither streams nor short prompts.
INLINE_BYTES = 8192
MAX_QUEUED = 64
ENDING = re.compile(r"""[\n.!?\u3002\uff01\uff1f]["')\]*\u201d\u2019]*\s*\Z""")

# Byte-level vocabularies spell the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self._full = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._full.chat_template = chat_template or self._full.chat_template
        self._core = self._full.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        self._added = {id_: token.content for id_, token in self._full.added_tokens_decoder.items()}
        self._thread = ThreadPoolExecutor(1)
        self._queued = 0
        # These would steer transformers itself, or replace the template, instead of reaching it.
        own = inspect.signature(self._full.apply_chat_template).parameters
        self._reserved = {*own, "self", "messages", "conversations"} - {"documents"}
        self.eos_token: int | None = self._full.eos_token_id
        self.template_knows_calls = "tool_calls" in str(self._full.chat_template)

    def to_json(self) -> str:
        return str(self._core.to_str())

    def added_token(self, text: str) -> int | None:
        return next((id_ for id_, content in self._added.items() if content == text), None)

    def decode(self, tokens: list[int], special: bool = False) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=not special))

    def sentence_end_tokens(self) -> frozenset[int]:
        """The tokens that end a line or a sentence."""
        texts = self._core.decode_batch([[token] for token in range(self._core.get_vocab_size())])
        return frozenset(token for token, text in enumerate(texts) if ENDING.search(text))

    def spellings(self, tokens: list[int]) -> list[str]:
        return [self._core.id_to_token(token) for token in tokens]

    def token_bytes(self, token: int) -> bytes:
        """Exact even for a token that is only part of a character."""
        if token not in self._added and isinstance(self._core.decoder, ByteLevel):
            spelling = self._core.id_to_token(token) or ""
            if all(character in BYTE_OF for character in spelling):
                return bytes(BYTE_OF[character] for character in spelling)
        return self.decode([token], special=True).encode()

    async def encode(self, text: str, special: bool = True) -> list[int]:
        return await self._run(lambda: self._encode(text, special), len(text))

    async def encode_chat(
        self, size: int, variables: dict[str, Any], **arguments: Any
    ) -> list[int]:
        """`arguments` are for `apply_chat_template`, and `variables` for the template itself."""
        if not self._full.chat_template:
            raise ApiError("This model has no chat template. Give it one with --chat-template.")
        if reserved := sorted(self._reserved & variables.keys()):
            message = f"`{reserved[0]}` cannot be set through chat_template_kwargs."
            raise ApiError(message, param="chat_template_kwargs")
        return await self._run(
            lambda: self._encode(self._render(arguments | variables), False), size
        )

    async def _run(self, work: Callable[[], list[int]], size: int) -> list[int]:
        if size <= INLINE_BYTES:
            await asyncio.sleep(0)  # A request may have many such prompts.
            return work()
        if self._queued >= MAX_QUEUED:
            message = f"{MAX_QUEUED} long prompts are waiting to be read. Try again shortly."
            raise ApiError.of(Failure(ErrorCode.QUEUE_FULL, message))
        self._queued += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._queued -= 1

    def _encode(self, text: str, special: bool) -> list[int]:
        # The batch form is the one that releases the interpreter's lock.
        return list(self._core.encode_batch_fast([text], add_special_tokens=special)[0].ids)

    def _render(self, arguments: dict[str, Any]) -> str:
        try:  # Transformers runs the template in Jinja's immutable sandbox.
            return str(self._full.apply_chat_template(**arguments, tokenize=False))
        except Exception as error:  # A template can raise whatever Python's operators can.
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(message, param="messages") from None
