"""Reduces a client's JSON schema to what llguidance can enforce, with its references resolved."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, permutations
from math import factorial
from typing import Any

import regex
from referencing import Registry
from referencing.jsonschema import DRAFT201909, specification_with

from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.options import Json
from lockstep.scheduler.request import ErrorCode

# Keywords whose value is a schema or a list of them, and those whose value maps names to schemas.
SCHEMA_KEYWORDS = {
    "anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalItems", "additionalProperties",
}  # fmt: skip
MAPPING_KEYWORDS = {"properties", "patternProperties"}
BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
PLAIN_KEYWORDS = BOUND_KEYWORDS | {
    "type", "const", "enum", "required", "minItems", "maxItems", "minProperties", "maxProperties",
    "minLength", "maxLength", "pattern", "format", "multipleOf",
}  # fmt: skip
UNENFORCED_KEYWORDS = {
    "not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
# llguidance enforces these in most schemas, and in the rest passes over them or loosens them.
LOOSE_KEYWORDS = {
    "oneOf", "minProperties", "maxProperties", "patternProperties", "multipleOf", "additionalItems",
    "propertyNames",
}  # fmt: skip
# Any other format is an annotation.
FORMATS = (
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
)  # fmt: skip
# Look-arounds, word boundaries and back-references, after any number of escaped backslashes.
BEYOND_AUTOMATA = re.compile(r"(?<!\\)(\\\\)*(\(\?<?[=!]|\\[bBk1-9])")
# One part of a pattern. If it only narrows what the rest matches, it is the group `test`.
PATTERN_PART = regex.compile(
    r"(?P<test>\(\?<?[=!](?P<inner>(?:(?&atom)|\((?&inner)\))*+)\)|\\[bB])"
    r"|(?P<atom>\\.|\[(?:\\.|[^\]\\])*+\]|[^()\\\[])",
    regex.DOTALL,
)
MAX_LOOSENED_LENGTH = 1024
SAFE_BOUND = 2**53
# An array of unique items out of this many values is enforced by listing all its 326 forms.
MAX_UNIQUE_VALUES = 5
MAX_WORK = 200_000
CHARACTERS_PER_PART = 64
REFERENCE_PREFIX = "#/$defs/"


class WorkBudget:
    """Bounds the work on one request's schemas, which references can multiply without limit."""

    def __init__(self) -> None:
        self._left = MAX_WORK

    def spend(self, parts: int) -> None:
        self._left -= parts
        if self._left < 0:
            message = f"The schemas have over {MAX_WORK} parts once their references are followed."
            raise ApiError(message, code=ErrorCode.INVALID_GRAMMAR.value)


class Schema:
    """A schema without annotations, in which every `$ref` names an entry of `definitions`.

    What cannot be enforced is left to a check of the answer, or under `strict` refused. What is
    malformed is kept, so that the grammar's compiler reports it if the schema is ever compiled.
    """

    def __init__(self, source: Json, strict: bool, budget: WorkBudget) -> None:
        self.source = source
        self.strict = strict
        self.is_enforced = True  # Whether all that fits `root` fits `source` too.
        self.budget = budget
        self.definitions: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # By the identity of a reference's target.
        self._unread: list[tuple[str, Any]] = []
        # Draft 2019-09 knows both the older and the newer keywords.
        self._draft = specification_with(str(source.get("$schema")), default=DRAFT201909)
        registry: Registry[Any] = Registry().with_resource("", self._draft.create_resource(source))
        with suppress(Exception):  # The library assumes a well-formed schema.
            registry = registry.crawl()
        self.root: Json = self._reduce(source, registry.resolver())
        while self._unread:
            name, target = self._unread.pop()
            self.definitions[name] = self._reduce(target.contents, target.resolver, entered=True)

    def target(self, node: Json) -> Any:
        """Return the schema that `node` refers to. If it cannot be found, that is `True`."""
        return self.definitions.get(str(node.get("$ref")).removeprefix(REFERENCE_PREFIX), True)

    def standalone(self, node: Any) -> Json:
        """Return a part of this schema together with the definitions that it needs."""
        needed: Json = {}
        unvisited = [node]
        while unvisited:
            if isinstance(current := unvisited.pop(), dict):
                unvisited += _subschemas(current)
                name = str(current.get("$ref")).removeprefix(REFERENCE_PREFIX)
                if name in self.definitions and name not in needed:
                    needed[name] = self.definitions[name]
                    unvisited.append(needed[name])
        whole = node if isinstance(node, dict) else {"allOf": [node]}
        return whole | {"$defs": needed} if needed else whole

    def _reduce(self, node: Any, resolver: Any, entered: bool = False) -> Any:
        self.budget.spend(1)
        if isinstance(node, list):
            return [self._reduce(item, resolver) for item in node]
        if not isinstance(node, dict):
            return node
        if not entered and isinstance(node.get("$id"), str):
            with suppress(ValueError):
                resolver = resolver.in_subresource(self._draft.create_resource(node))
        self.budget.spend(len(node))
        self.is_enforced &= LOOSE_KEYWORDS.isdisjoint(node)
        node = self._rewrite(node, resolver)
        reduced: Json = {}
        for keyword, value in node.items():
            if keyword == "$ref":
                reduced[keyword] = self._rename(value, resolver)
            elif keyword in SCHEMA_KEYWORDS:
                reduced[keyword] = self._reduce(value, resolver)
            elif keyword in MAPPING_KEYWORDS and isinstance(value, dict):
                reduced[keyword] = {key: self._reduce(value[key], resolver) for key in value}
            elif keyword in PLAIN_KEYWORDS and self._is_enforced(keyword, value):
                reduced[keyword] = _tighten(keyword, value) if keyword in BOUND_KEYWORDS else value
            elif keyword in UNENFORCED_KEYWORDS:
                self._cannot_enforce(f"`{keyword}`")
        return reduced

    def _is_enforced(self, keyword: str, value: Any) -> bool:
        if keyword == "format":
            return value in FORMATS
        if keyword == "required":
            return isinstance(value, list)
        return value is not None or keyword == "const"

    def _rename(self, reference: Any, resolver: Any) -> Any:
        if (target := _look_up(reference, resolver)) is None:
            return reference
        if id(target.contents) not in self._names:
            name = self._names[id(target.contents)] = f"_{len(self._names)}"
            self._unread.append((name, target))
        return REFERENCE_PREFIX + self._names[id(target.contents)]

    def _rewrite(self, node: Json, resolver: Any) -> Json:
        """Say in keywords that llguidance knows what some of those that it lacks mean."""
        node = dict(node)
        if node.get("nullable") is True and isinstance(node.get("type"), str):  # OpenAPI 3.0.
            node["type"] = [node["type"], "null"]
        if isinstance(options := node.get("oneOf"), list) and "anyOf" not in node:
            # llguidance enforces `oneOf` only if it sees that at most one option can fit, and it
            # does not look through references for that.
            tag = node.get("discriminator")
            if isinstance(tag, dict) and "required" not in node:
                node |= {"anyOf": node.pop("oneOf"), "required": [tag.get("propertyName")]}
            elif self.strict and _exclusive([_follow(o, resolver) for o in options], self.budget):
                node["anyOf"] = node.pop("oneOf")
        if BEYOND_AUTOMATA.search(pattern := str(node.get("pattern"))):
            self._cannot_enforce("a `pattern` with a look-around or a back-reference")
            node["pattern"] = _without_tests(pattern)
        if "propertyNames" in node:
            node |= self._named_properties(node, _follow(node["propertyNames"], resolver))
        if node.get("uniqueItems") is True and node.get("maxItems") not in (0, 1):
            node |= self._unique_arrays(node, _follow(node.get("items"), resolver))
        return node

    def _named_properties(self, node: Json, names: Any) -> Json:
        """Return the keywords that stand for `propertyNames: names`."""
        if isinstance(names, dict):
            constraints = PLAIN_KEYWORDS | SCHEMA_KEYWORDS | UNENFORCED_KEYWORDS | {"$ref"}
            keywords = {key: names[key] for key in constraints - {"type"} if key in names}
            values, closed = node.get("additionalProperties", True), {"additionalProperties": False}
            if not keywords:
                return {}
            if not node.keys() & MAPPING_KEYWORDS:
                if keywords.keys() == {"enum"} and isinstance(keywords["enum"], list):
                    return closed | {
                        "properties": dict.fromkeys(map(str, keywords["enum"]), values)
                    }
                if keywords.keys() == {"pattern"}:
                    return closed | {"patternProperties": {str(keywords["pattern"]): values}}
        if names is not True:
            self._cannot_enforce("this form of `propertyNames`")
        return {}

    def _unique_arrays(self, node: Json, items: Any) -> Json:
        """Return the keywords that stand for `uniqueItems`."""
        values = items.get("enum") if isinstance(items, dict) else None
        if isinstance(values, list) and len(values) <= MAX_UNIQUE_VALUES and "enum" not in node:
            self.budget.spend(
                factorial(len(values)) * (3 + len(str(values)) // CHARACTERS_PER_PART)
            )
            arrays = [
                list(p) for size in range(len(values) + 1) for p in permutations(values, size)
            ]
            return {"enum": [*arrays, None] if "null" in str(node.get("type")) else arrays}
        self._cannot_enforce(f"`uniqueItems` over more than {MAX_UNIQUE_VALUES} possible values")
        return {}

    def _cannot_enforce(self, what: str) -> None:
        self.is_enforced = False
        if self.strict:
            message = f"The schema is `strict`, and {what} cannot be enforced. Remove one of them."
            raise ApiError(message, code=ErrorCode.INVALID_GRAMMAR.value)


def _without_tests(pattern: str) -> str | None:
    """Return a pattern that matches all that this one does, and as little else as is easy."""
    if len(pattern) > MAX_LOOSENED_LENGTH:
        return None
    looser = PATTERN_PART.sub(lambda part: "" if part["test"] else part[0], pattern)
    return None if BEYOND_AUTOMATA.search(looser) else looser


def _look_up(reference: Any, resolver: Any) -> Any:
    """Return a reference's target and that target's resolver, or None. Nothing is fetched."""
    try:
        return resolver.lookup(reference)
    except Exception:  # The library assumes a well-formed schema.
        return None


def _follow(node: Any, resolver: Any) -> Any:
    """Return the target of a reference, or else the node itself."""
    target = _look_up(node.get("$ref"), resolver) if isinstance(node, dict) else None
    return node if target is None else target.contents


def _exclusive(options: list[Any], budget: WorkBudget) -> bool:
    """Return whether each option has a type of its own, or a constant of its own at one key."""
    marks: list[dict[str, str]] = []
    try:
        for option in options:
            budget.spend(len(option.get("required", ())))
            required = {key: option["properties"][key] for key in option.get("required", ())}
            tags = {key: tag["const"] for key, tag in required.items() if "const" in tag}
            kind = "number" if option["type"] == "integer" else option["type"]
            if not isinstance(kind, str):
                return False
            own = {f".{key}": tag for key, tag in tags.items() if isinstance(tag, str)}
            marks.append({"type": kind} | (own if kind == "object" else {}))
    except (AttributeError, KeyError, TypeError):
        return False
    budget.spend(len(marks) * sum(map(len, marks)) // 8)
    return all(
        any(first[key] != second[key] for key in first.keys() & second.keys())
        for first, second in combinations(marks, 2)
    )


def _tighten(keyword: str, bound: Any) -> Any:
    """llguidance fails on bounds such as the greatest float, and a tighter one is as safe."""
    sign = 1 if keyword.lower().endswith("maximum") else -1
    return sign * SAFE_BOUND if type(bound) in (int, float) and sign * bound > 2**63 else bound


def _subschemas(node: Json) -> Iterator[Any]:
    for keyword, value in node.items():
        if keyword in MAPPING_KEYWORDS:
            yield from value.values()
        elif keyword in SCHEMA_KEYWORDS:
            yield from value if isinstance(value, list) else [value]
