"""What a tool's schema says of its arguments, for the formats that write them one by one.

Those formats write a string without quotes, so only the schema can tell "3.10" from 3.1.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import islice, product
from typing import Any, NamedTuple

from lockstep.frontend.grammar.schema import Schema

TYPE_NAMES = {
    str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip
ALL_TYPES = frozenset(TYPE_NAMES.values())
STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}
# Without `type`, these keywords still show what their author meant.
IMPLIED_TYPES = {"properties": "object", "items": "array"} | dict.fromkeys(
    STRING_KEYWORDS, "string"
)
# A grammar offers only this many of the forms that `anyOf` gives to a tool's arguments.
MAX_VARIANTS = 64


class ValueType(NamedTuple):
    """The values that a schema may allow. An integer counts as both "integer" and "number"."""

    types: frozenset[str] = ALL_TYPES
    texts: frozenset[str] | None = None  # The only strings that are allowed, if they are listed.
    constrained: bool = False  # Whether strings have a pattern, a format or a length.

    @property
    def bare(self) -> bool:
        """Whether a grammar can have the value written without quotes, and leave no doubt."""
        return self.types - {"null"} == {"string"} and not self.constrained

    def intersection(self, other: "ValueType") -> "ValueType":
        listed = [each.texts for each in (self, other) if each.texts is not None]
        texts = frozenset.intersection(*listed) if listed else None
        return ValueType(self.types & other.types, texts, self.constrained or other.constrained)

    def union(self, other: "ValueType") -> "ValueType":
        strings = [each for each in (self, other) if "string" in each.types]
        listed = [each.texts for each in strings if each.texts is not None]
        texts = frozenset[str]().union(*listed) if len(listed) == len(strings) else None
        constrained = any(each.constrained for each in strings)
        return ValueType(self.types | other.types, texts, constrained)


NO_VALUE = ValueType(frozenset())


class Variant(NamedTuple):
    """One form of a tool's arguments."""

    properties: dict[str, Any]
    required: frozenset[str] = frozenset()
    additional: Any = None  # The schema of the other keys, if the tool's schema gives one.

    @property
    def size(self) -> int:
        return 1 + len(self.properties) + len(self.required)

    def intersection(self, other: "Variant") -> "Variant":
        properties = self.properties | other.properties
        for key in self.properties.keys() & other.properties.keys():
            properties[key] = {"allOf": [self.properties[key], other.properties[key]]}
        additional = other.additional if self.additional in (None, True) else self.additional
        return Variant(properties, self.required | other.required, additional)


class ArgumentTypes(NamedTuple):
    """What the parser keeps of a tool's schema."""

    by_key: dict[str, ValueType]
    others: ValueType
    text_key: str | None = None  # See `Tool.text_key`.

    def of(self, key: str) -> ValueType:
        return self.by_key.get(key, self.others)


class Signature:
    """Looks through references, `allOf`, `anyOf` and `oneOf`, so that spelling does not matter."""

    def __init__(self, schema: Schema, text_key: str | None = None) -> None:
        self.schema = schema
        # By the identity of a node, which is kept alive beside its result. An entry is made before
        # its node is read, which ends a cycle of references.
        self._value_types: dict[int, tuple[Any, ValueType]] = {}
        self._variants: dict[int, list[Variant]] = {}
        self.variants = self._variants_of(schema.root)
        by_key: dict[str, ValueType] = {}
        for variant in self.variants:
            for key, node in variant.properties.items():
                by_key[key] = self._counted(by_key.get(key, NO_VALUE).union(self.value_type(node)))
        others = self._any_of(variant.additional for variant in self.variants)
        self.types = ArgumentTypes(by_key, others, text_key)

    def value_type(self, node: Any) -> ValueType:
        if not isinstance(node, dict):
            return ValueType()
        if id(node) not in self._value_types:
            self._value_types[id(node)] = node, ValueType()
            parts = [self.value_type(part) for part in self._conjuncts(node)]
            parts += [self._any_of(options) for options in _alternatives(node)]
            self._value_types[id(node)] = node, reduce(ValueType.intersection, parts, _own(node))
        return self._counted(self._value_types[id(node)][1])

    def _counted(self, value_type: ValueType) -> ValueType:
        self.schema.budget.spend(len(value_type.texts or ()) // 8)
        return value_type

    def _any_of(self, nodes: Iterable[Any]) -> ValueType:
        return reduce(ValueType.union, map(self.value_type, nodes), NO_VALUE)

    def _conjuncts(self, node: dict[str, Any]) -> list[Any]:
        targets = [self.schema.target(node)] if "$ref" in node else []
        return targets + _listed(node, "allOf")

    def _variants_of(self, node: Any) -> list[Variant]:
        if not isinstance(node, dict):
            return [Variant({})]
        if id(node) not in self._variants:
            required = frozenset(map(str, _listed(node, "required")))
            own = Variant(node.get("properties", {}), required, node.get("additionalProperties"))
            variants = self._variants[id(node)] = [own]
            factors = [self._variants_of(part) for part in self._conjuncts(node)]
            for options in _alternatives(node):
                objects = (each for each in options if "object" in self.value_type(each).types)
                factors.append([form for each in objects for form in self._variants_of(each)])
            for factor in filter(None, factors):
                pairs = list(islice(product(variants, factor[:MAX_VARIANTS]), MAX_VARIANTS))
                self.schema.budget.spend(sum(each.size for pair in pairs for each in pair))
                variants = [first.intersection(second) for first, second in pairs]
            self._variants[id(node)] = variants
        return self._variants[id(node)]


def _own(node: dict[str, Any]) -> ValueType:
    """Return what a schema allows by its own keywords."""
    named = [node["type"]] if isinstance(node.get("type"), str) else _listed(node, "type")
    named = named or [IMPLIED_TYPES[keyword] for keyword in node if keyword in IMPLIED_TYPES]
    types = frozenset(map(str, named)) & ALL_TYPES or ALL_TYPES
    if "number" in types:
        types |= {"integer"}
    own = ValueType(types, None, not STRING_KEYWORDS.isdisjoint(node))
    if values := [node["const"]] if "const" in node else _listed(node, "enum"):
        texts = frozenset(value for value in values if isinstance(value, str))
        return own.intersection(ValueType(frozenset(TYPE_NAMES[type(v)] for v in values), texts))
    return own


def _alternatives(node: dict[str, Any]) -> list[list[Any]]:
    return [options for keyword in ("anyOf", "oneOf") if (options := _listed(node, keyword))]


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
