"""What argparse does with the flags whose values are not simply stored."""

import argparse
import itertools
from typing import Any

from lockstep.cli.values import json_object


class JsonAction(argparse.Action):
    """Takes a JSON object, and merges it into what the same flag was given before."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(type=json_object, metavar="JSON", **keywords)

    def __call__(self, _: object, namespace: object, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, _merge(getattr(namespace, self.dest, {}), value))


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return `old` updated by `new` at every depth. A key that ends in + extends a list."""
    merged = dict(old)
    for key, value in new.items():
        if key.endswith("+") and isinstance(value, list):
            earlier = merged.get(key[:-1])
            merged[key[:-1]] = earlier + value if isinstance(earlier, list) else value
        elif isinstance(value, dict):
            earlier = merged.get(key)
            merged[key] = _merge(earlier if isinstance(earlier, dict) else {}, value)
        else:
            merged[key] = value
    return merged


class JoinAction(argparse.Action):
    """Stores one list, for a flag that takes several values of which each is a list."""

    def __call__(self, _: object, namespace: object, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, list(itertools.chain(*value)))


class RanksAction(argparse.Action):
    """Stores the number of ranks, and also keeps it under the name by which it was given.

    The names differ beside --data-parallel-size, which multiplies only --tensor-parallel-size.
    """

    def __call__(self, _: object, namespace: object, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, value)
        setattr(namespace, "total_ranks" if flag == "--ranks" else "tensor_parallel_size", value)


class IgnoreAction(argparse.Action):
    """Adds the flag's name to `ignored_flags`. Its value, which may hold a secret, is dropped."""

    def __call__(self, _: object, namespace: object, value: Any, flag: str | None = None) -> None:
        vars(namespace).setdefault("ignored_flags", []).append(flag)
