"""What a checkpoint's config says of its weights, in the same terms for every container."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import msgspec

from lockstep.model.errors import ConfigError
from lockstep.model.quantization.encodings import INTEGER_VALUES, ScaleType
from lockstep.model.quantization.formats import FP4, FP8, INT4, INT8, NVFP4, WHOLE_ROW, WeightFormat

Shape = tuple[int, int]  # Out features and in features.
Fields = TypeVar("Fields")

# A block is the part of a weight that shares one scale. ALL stands for all of that dimension.
ALL = WHOLE_ROW
PER_TENSOR: Shape = (ALL, ALL)
PER_CHANNEL: Shape = (1, ALL)
DEFAULT_BLOCK: Shape = (128, 128)
# A larger group has its scale repeated in memory, so that inputs can be cut at any multiple of it.
MAX_GROUP_SIZE = 128
SMALLER_GROUP_SIZES = (16, 32, 64)


class Scheme(NamedTuple):
    """How a weight is quantised: the block that shares a scale, and its format in memory."""

    block: Shape
    format: WeightFormat


MXFP4_SCHEME = Scheme((1, FP4.group_size), FP4)
NVFP4_SCHEME = Scheme((1, NVFP4.group_size), NVFP4)


def fp8_scheme(block: Shape) -> Scheme:
    group_size = _group_size(block)
    square = block[0] == block[1] == group_size != WHOLE_ROW
    return Scheme(block, replace(FP8, group_size=group_size, transposable=square))


def integer_scheme(bits: int, block: Shape, scales: ScaleType, zero_points: bool) -> Scheme:
    base = {4: INT4, 8: INT8}[bits]
    fmt = replace(base, scales=scales, group_size=_group_size(block), zero_points=zero_points)
    return Scheme(block, fmt)


def _group_size(block: Shape) -> int:
    return WHOLE_ROW if block[1] == ALL else math.gcd(block[1], MAX_GROUP_SIZE)


@dataclass(frozen=True)
class Modules:
    """A set of modules, by their names in the checkpoint."""

    names: frozenset[str] = frozenset()  # Each also stands for the modules within it.
    patterns: tuple[re.Pattern[str], ...] = ()  # These match from the start of a name.

    @classmethod
    def matching(cls, *patterns: str, names: Iterable[str] = ()) -> "Modules":
        try:
            return cls(frozenset(names), tuple(map(re.compile, patterns)))
        except re.error as error:
            raise ConfigError(
                f"names modules by {error.pattern!r}, which is not a regular expression: {error}."
            ) from None

    @classmethod
    def containing(cls, parts: Iterable[str]) -> "Modules":
        """The modules that have one of `parts` anywhere in their names, between dots.

        Such lists are written both as globs and as regular expressions, so `*` and `.*` are alike.
        """
        texts = (part.replace("\\.", ".").replace(".*", "*").strip(".") for part in parts)
        either = "|".join(re.escape(text).replace(r"\*", ".*") for text in texts)
        return cls.matching(rf"(.*\.)?({either})(\.|$)") if either else cls()

    def has_any(self, names: Collection[str]) -> bool:
        for name in names:
            parents = accumulate(name.split("."), "{}.{}".format)
            if not self.names.isdisjoint(parents) or any(p.match(name) for p in self.patterns):
                return True
        return False


# No container quantises these unless it names them: routers are not always linear layers.
ROUTERS = r"(gate|router|router\.layer)"
LINEAR_LAYERS = Modules.matching(rf"(?!.*\.{ROUTERS}$)")
ROUTED_EXPERTS = Modules.containing(["experts"])


class Rule(NamedTuple):
    """Says that the `targets` which are not `ignored` have that scheme, or are not quantised."""

    scheme: Scheme | None
    targets: Modules
    ignored: Modules = Modules()


@dataclass(frozen=True)
class QuantizationConfig:
    """What the readers and the memory plan need of a checkpoint's quantisation config."""

    rules: tuple[Rule, ...] = ()  # The first that applies to a module decides.
    # How `qweight` tensors are packed: "awq", "gptq" or "gptq_v2".
    qweight_layout: str | None = None

    def scheme_of(self, names: Collection[str]) -> Scheme | None:
        """Return the scheme of a module that the checkpoint has under one of these names."""
        for scheme, targets, ignored in self.rules:
            if targets.has_any(names) and not ignored.has_any(names):
                return scheme
        return None

    def blocks(self, *formats: WeightFormat) -> list[Shape]:
        """Return the blocks of the schemes that have the values of one of these formats."""
        values = [each.values for each in formats]
        return [s.block for s, _, _ in self.rules if s and s.format.values in values]

    @property
    def default_scheme(self) -> Scheme | None:
        """The scheme of the most general rule, which is the last."""
        return self.rules[-1].scheme if self.rules else None

    @property
    def block(self) -> Shape:
        """The part of a weight that shares one scale, where it is in FP8 with square blocks."""
        schemes = (scheme for scheme, _, _ in self.rules if scheme and scheme.format.transposable)
        return max((scheme.block for scheme in schemes), default=DEFAULT_BLOCK)


def parse(stored: Any, fields: type[Fields]) -> Fields:
    """Convert a quantisation config's JSON to a struct."""
    try:
        return msgspec.convert(stored, fields)
    except msgspec.ValidationError as error:
        raise ConfigError(f"has a quantisation config that is not valid: {error}.") from None


def unsupported(container: str, key: str, value: object, supported: str) -> ConfigError:
    return ConfigError(
        f"has {container} quantisation with {key} {value!r}, which is not supported. "
        f"Supported: {supported}."
    )


def check_among(container: str, key: str, value: object, supported: Collection[object]) -> None:
    if value not in tuple(supported):
        listed = ", ".join(str(each) for each in supported if each is not None)
        raise unsupported(container, key, value, listed)


def check_bits(container: str, key: str, bits: int) -> None:
    check_among(container, key, bits, INTEGER_VALUES)


def checked_block(container: str, key: str, value: object) -> Shape:
    """Return the block that a group size or a pair of sizes stands for."""
    match value:
        case -1:
            return PER_CHANNEL
        case int(columns) if _is_group_size(columns):
            return 1, columns
        case [int(rows), int(columns)] if rows > 0 and _is_group_size(columns):
            return rows, columns
    raise unsupported(container, key, value, "16, 32, 64 or a multiple of 128 inputs to a scale")


def _is_group_size(size: int) -> bool:
    return size in SMALLER_GROUP_SIZES or (size > 0 and size % MAX_GROUP_SIZE == 0)
