"""The checkpoint's tokenizer, wrapped so that long inputs do not block the event loop."""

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

# Longer inputs queue for one background thread, where they delay neither streams nor short prompts.
MAX_INLINE_BYTES = 8192
MAX_QUEUED = 64
SENTENCE_END = re.compile(r"""[\n.!?\u3002\uff01\uff1f]["')\]*\u201d\u2019]*\s*\Z""")

# Byte-level vocabularies write printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


class Tokenizer:
    """Encodes text and chats, and decodes token ids."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self._hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._hf_tokenizer.chat_template = chat_template or self._hf_tokenizer.chat_template
        self._backend = self._hf_tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added_tokens = {
            id_: token.content for id_, token in self._hf_tokenizer.added_tokens_decoder.items()
        }
        self._thread = ThreadPoolExecutor(1)
        self._num_queued = 0
        # A template variable with one of these names would not reach the template. It would set
        # an option of transformers, or even replace the template.
        parameters = inspect.signature(self._hf_tokenizer.apply_chat_template).parameters
        self._reserved_names = {*parameters, "self", "messages", "conversations"} - {"documents"}
        self.eos_token: int | None = self._hf_tokenizer.eos_token_id
        self.template_renders_tool_calls = "tool_calls" in str(self._hf_tokenizer.chat_template)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def added_token(self, text: str) -> int | None:
        """Return the id of the added token with exactly this text, or None."""
        return next((id_ for id_, content in self._added_tokens.items() if content == text), None)

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=not keep_special))

    def sentence_end_tokens(self) -> frozenset[int]:
        """Return the tokens that end a line or a sentence."""
        texts = self._backend.decode_batch(
            [[token] for token in range(self._backend.get_vocab_size())]
        )
        return frozenset(token for token, text in enumerate(texts) if SENTENCE_END.search(text))

    def token_strings(self, tokens: list[int]) -> list[str]:
        """Return each token as it is written in the vocabulary."""
        return [self._backend.id_to_token(token) for token in tokens]

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which are exact even if it is only part of a character."""
        if token not in self._added_tokens and isinstance(self._backend.decoder, ByteLevel):
            string = self._backend.id_to_token(token) or ""
            if all(character in BYTE_OF for character in string):
                return bytes(BYTE_OF[character] for character in string)
        return self.decode([token], keep_special=True).encode()

    async def encode(self, text: str, add_special: bool = True) -> list[int]:
        return await self._tokenize(lambda: self._encode(text, add_special), len(text))

    async def encode_chat(
        self, size: int, variables: dict[str, Any], **arguments: Any
    ) -> list[int]:
        """Render the chat template, and return the token ids.

        `size` is the input's length in bytes. `variables` go to the template itself, and
        `arguments` to `apply_chat_template`.
        """
        if not self._hf_tokenizer.chat_template:
            raise ApiError("This model has no chat template. Give it one with --chat-template.")
        if reserved := sorted(self._reserved_names & variables.keys()):
            message = f"`{reserved[0]}` cannot be set through chat_template_kwargs."
            raise ApiError(message, param="chat_template_kwargs")
        return await self._tokenize(
            lambda: self._encode(self._render(arguments | variables), add_special=False), size
        )

    async def _tokenize(self, work: Callable[[], list[int]], size: int) -> list[int]:
        """Run `work` here if its input is small, and otherwise on the background thread."""
        if size <= MAX_INLINE_BYTES:
            await asyncio.sleep(0)  # One request may have many short prompts, so let others run.
            return work()
        if self._num_queued >= MAX_QUEUED:
            message = f"{MAX_QUEUED} long prompts are waiting to be read. Try again shortly."
            raise ApiError.from_failure(Failure(ErrorCode.QUEUE_FULL, message))
        self._num_queued += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._num_queued -= 1

    def _encode(self, text: str, add_special: bool) -> list[int]:
        # Only the batch form of this call releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def _render(self, arguments: dict[str, Any]) -> str:
        try:  # Transformers runs the template in Jinja's immutable sandbox.
            return str(self._hf_tokenizer.apply_chat_template(**arguments, tokenize=False))
        except Exception as error:  # A template can raise any of Python's exceptions.
            message = f"The model's chat template refused the messages: {error}"
            raise ApiError(message, param="messages") from None
