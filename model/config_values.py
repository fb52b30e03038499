"""Refuses the values in a config.json that no model has, and names their keys.

The rules go by a key's name, so a new family's keys are covered without being listed. Published
configs also carry keys that nothing reads, with any value. So a value is refused only if it is
read, if it would make reading take for ever, or if reading fails.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lockstep.model.errors import ConfigError, ModelError

SIZE = re.compile(
    r"(_size|(?<!mscale_all)_dim|_rank|_heads?|_experts|(num|n)_\w*layers|_groups?|_interval"
    r"|_expand|_per_tok|dense_replace|position_embeddings)$"
)
# The sizes for which 0 means that the model has no such part.
MAY_BE_ZERO = re.compile(r"shared|first_k_dense|mtp|nextn|hash")
# The first pattern that matches a size's key gives its limit. Each is far above any published
# model's, and low enough that a dry run takes seconds.
LIMITS = (
    (re.compile(r"position|window|length|chunk|index_topk"), 1 << 30),
    (re.compile(r"vocab"), 1 << 22),
    (re.compile(r"layers|_iters"), 1 << 10),
    (re.compile(r"(experts|_per_tok|heads?|groups?|head_dim|d_state)$"), 1 << 12),
    (re.compile(r""), 1 << 18),
)
POSITIVE = re.compile(
    r"(theta|(?<!long_)(?<!short_)factor|eps|epsilon|_multiplier|logits_scaling|beta_(fast|slow))$"
)
NOT_NEGATIVE = re.compile(r"mscale(_all_dim)?$")
MAX_FLOAT = 1e30  # Within float32's range.
# transformers computes with these, and gives no error if they make no sense.
ALWAYS_READ = re.compile(
    r"rope_(scaling\.|parameters\.|theta|head_dim)|rotary|full_attention_interval|num_hash_layers"
)
# The objects whose keys are the language model's too, unlike a vision tower's.
NESTED = re.compile(r"text_config|rope_scaling|rope_parameters|main|compress|\w+_attention")
OBJECT = re.compile(r"(_config|rope_scaling|rope_parameters(\.main|\.compress)?)$")
LIST = re.compile(r"(_types|_ratios)$")
DTYPE = re.compile(r"(text_config\.)?(torch_)?dtype")


class BadValueError(ConfigError):
    """Names a key as transformers spells it, which may not be as the file does."""


@contextmanager
def values_checked(stored: dict[str, Any], zero_keys: tuple[str, ...] = ()) -> Iterator[None]:
    """Check a config's JSON before it is read, and name the keys at fault if reading it fails.

    The `zero_keys` are sizes that a family gives as 0, because it has no such part.
    """
    values = {k: v for k, v in _entries(stored) if v != 0 or k.split(".")[-1] not in zero_keys}
    faults = {
        path: fault
        for path, value in values.items()
        if (fault := _fault(path, value) or _type_fault(path, value))
    }
    for path, fault in faults.items():
        value = values[path]
        is_huge = type(value) is int and value > 1 and SIZE.search(path)
        if is_huge or (ALWAYS_READ.search(path) and value is not None):
            raise ConfigError(f"has {fault}.")
    try:
        yield
    except Exception as error:  # transformers fails on a bad value with errors of many types.
        if isinstance(error, ConfigError) and not isinstance(error, BadValueError):
            raise
        if isinstance(error, ModelError) and not isinstance(error, ConfigError):
            raise ConfigError(f"cannot be served. {error}") from error
        if not (blamed := _blamed(str(error), values, list(faults))):
            raise
        listed = "; and ".join(faults[path] for path in blamed)
        raise ConfigError(f"has {listed}.") from None


def checked(key: str, value: Any) -> Any:
    """Return the value of a key that is being read, unless its name shows it to be wrong."""
    # A family may read a number of experts to learn that a model has none, and so is dense.
    is_absent = value is None or (key.endswith("experts") and value == 0)
    if not is_absent and (fault := _fault(key, value)):
        raise BadValueError(f"has {fault}.")
    return value


def check_field(key: str, value: object) -> None:
    """Check the value of a typed field, whose type shows it to be a number whatever its name."""
    if type(value) is int and (fault := _size_fault(key, value)):
        raise BadValueError(f"has {fault}.")
    if type(value) is float and not 0 <= value <= MAX_FLOAT:
        raise ConfigError(f"has {key} {value!r}, but it must be a number from 0 to {MAX_FLOAT:g}.")


def _blamed(error: str, values: dict[str, object], faulty: list[str]) -> list[str]:
    """Return those of the `faulty` paths that may have caused the error."""
    # null often stands for a default, so it is at fault only if the error says so.
    suspects = [path for path in faulty if values[path] is not None or "None" in error]
    keys = {path: path.rpartition(".")[2] for path in values}
    if named := [path for path in suspects if keys[path] in error]:
        return named
    # An error that quotes some other key explains itself.
    is_quoted = any(f"'{key}'" in error or f"has {key} " in error for key in keys.values())
    return [] if is_quoted else suspects


def _entries(stored: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in stored.items():
        if isinstance(value, dict) and NESTED.fullmatch(key):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _fault(path: str, value: Any) -> str | None:
    """Say what is wrong with the value at a dotted path of keys, if anything is."""
    if SIZE.search(path):
        return _size_fault(path, value)
    is_number = type(value) in (int, float)
    if NOT_NEGATIVE.search(path) and not (is_number and 0 <= value <= MAX_FLOAT):
        return f"{path} {value!r:.40}, but it must be a number from 0 to {MAX_FLOAT:g}"
    if not POSITIVE.search(path):
        return None
    # A base of 1 would give every dimension the same frequency.
    minimum = 1 if path.endswith("theta") else 0
    maximum = 1 if path.endswith("partial_rotary_factor") else MAX_FLOAT
    if is_number and minimum < value <= maximum:
        return None
    return f"{path} {value!r:.40}, but it must be a number above {minimum}, up to {maximum:g}"


def _type_fault(path: str, value: object) -> str | None:
    """Like `_fault`, for a value as the file has it that is not meant to be a number."""
    if OBJECT.search(path) and not isinstance(value, dict | None):
        return f"{path} {value!r:.40}, but it must be an object"
    if LIST.search(path) and not isinstance(value, list):
        return f"{path} {value!r:.40}, but it must be a list"
    if DTYPE.fullmatch(path) and not isinstance(vars(torch).get(str(value)), torch.dtype):
        return f"{path} {value!r:.40}, but it must name a type, such as 'bfloat16'"
    return None


def _size_fault(path: str, value: object) -> str | None:
    key = path.rpartition(".")[2]
    minimum = 0 if MAY_BE_ZERO.search(key) else 1
    maximum = next(limit for pattern, limit in LIMITS if pattern.search(key))
    if type(value) is int and minimum <= value <= maximum:
        return None
    return f"{path} {value!r:.40}, but it must be a whole number from {minimum} to {maximum}"
