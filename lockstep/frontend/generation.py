"""One request in progress: its choices, and how many tokens they have used."""

from dataclasses import dataclass

import msgspec

from lockstep.frontend.protocol.options import Json
from lockstep.frontend.receipts.receipt import FORMAT, Receipt, ReceiptParameters, spell_digests
from lockstep.frontend.submission import ServedBy
from lockstep.frontend.text.output import OutputProcessor
from lockstep.frontend.text.tokenizer import Tokenizer
from lockstep.frontend.token_trace import TokenTrace


@dataclass
class Generation:
    """There are `n` choices for each prompt, numbered prompt by prompt."""

    id: str
    model_name: str
    created: int  # In seconds since 1970.
    tokenizer: Tokenizer
    streamed: bool
    n: int
    choices: list[OutputProcessor]
    traces: list[TokenTrace]  # One for each choice.
    served_by: ServedBy  # What gave its latest token.
    grammar: tuple[str | None, str | None] = None, None  # As it was validated, with its frame.

    def receipt(self, index: int) -> Json | None:
        """Return an ended choice's receipt. None unless one set of weights gave it some tokens."""
        trace, request = self.traces[index], self.choices[index].request
        if len(trace.origins) != 1 or (origin := next(iter(trace.origins))) is None:
            return None
        parameters = ReceiptParameters.of(request, *self.grammar)
        answer = trace.tokens, spell_digests(trace.digests)
        receipt = Receipt(FORMAT, self.model_name, origin, request.prompt, parameters, *answer)
        return dict(msgspec.to_builtins(receipt, str_keys=True))

    @property
    def model_fields(self) -> Json:
        """The fields by which a reply says what has made it."""
        fields: Json = {"system_fingerprint": self.served_by.fingerprint}
        version = self.served_by.weight_version
        return fields if version is None else fields | {"weight_version": version}

    @property
    def num_prompt_tokens(self) -> int:
        """The length of all prompts. Each counts once, however many choices it has."""
        return sum(len(choice.request.prompt) for choice in self.choices[:: self.n])

    @property
    def num_cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self.n])

    @property
    def num_completion_tokens(self) -> int:
        return sum(choice.num_generated for choice in self.choices)

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(choice.num_reasoning_tokens for choice in self.choices)
