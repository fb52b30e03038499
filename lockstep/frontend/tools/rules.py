"""Collects the rules of a Lark grammar for tool calls."""

from collections.abc import Callable, Iterable
from typing import Any

from lockstep.frontend.grammar.build import check_grammar_size, json_rule, literal
from lockstep.frontend.grammar.schema import Schema

ANY_TEXT = "/(?s:.*)/"
GAP = r"/[ \n]{1,4}/?"


class Rules:
    """Each method returns a Lark expression, and defines the rules that it needs."""

    def __init__(
        self, added_token: Callable[[str], int | None], one_line: bool, after: str = ""
    ) -> None:
        """With `after`, each grammar first takes any text up to and including that."""
        self._added_token = added_token
        self._one_line = one_line
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._lead = after and f"{self.text_through(after)} {GAP}"

    def source(self, start: str) -> str:
        start = f"{self._lead} ({start})" if self._lead else start
        return check_grammar_size("\n".join([f"start: {start}", *self._lines]))

    def rule(self, expression: str, options: str = "", prefix: str = "r") -> str:
        """Name an expression. Equal ones share a rule, which keeps many tools' grammar small."""
        key = prefix + options, expression
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{self._names[key]}{options}: {expression}")
        return self._names[key]

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def json(self, schema: Schema, node: Any) -> str:
        return self.rule(json_rule(schema, node, self._one_line))

    def json_object(self, schema: Schema) -> str:
        return self.json(schema, schema.root | {"type": "object"})

    def token(self, text: str) -> str:
        """Match `text`, as one token if the tokenizer has it."""
        token = self._added_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def has_token(self, text: str) -> bool:
        return self._added_token(text) is not None

    def text_without(self, *forbidden: str, then: str = "") -> str:
        """Match, as one lexeme, any text that holds none of `forbidden`, followed by `then`."""
        text = ANY_TEXT
        if forbidden:
            text = f"({text} & ~({text} ({' | '.join(map(literal, forbidden))}) {text}))"
        return self.rule(f"{text} {literal(then)}" if then else text, prefix="T")

    def text_through(self, ending: str, *forbidden: str) -> str:
        """Match any text up to and including the first `ending`, however that is tokenized."""
        return self.rule(self.text_without(*forbidden, then=ending), "[lazy]")

    def text_until(self, before: str, token: str) -> str:
        """Match any text, then `before`, and then `token` as `Rules.token` does."""
        if self.has_token(token):
            return f"{self.text_without(token, then=before)} {self.token(token)}"
        return self.text_through(before + token)
