"""Reads the YAML file of `--config`, whose keys are the names of flags."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import yaml

BOOLEAN_TAG, NULL_TAG = "tag:yaml.org,2002:bool", "tag:yaml.org,2002:null"


class Entry(NamedTuple):
    """One key of the file, with its value."""

    key: str
    line: int
    # A scalar as it was written, since YAML would read `off` as false and `1.10` as 1.1. A list or
    # a mapping is JSON.
    text: str
    truth: bool | None  # The value, if YAML reads it as true or false.
    items: list[str] | None  # The items as they were written, if it is a list of scalars.


def read_config_file(name: str) -> list[Entry]:
    """Return the file's entries in order.

    An empty file or value is refused: if a template failed to fill it in, the server might
    otherwise start without its API key.
    """
    path = Path(name).expanduser()
    try:
        if path.exists() and not path.is_file():
            raise ValueError("every rank reads it, so it must be a regular file")
        with path.open("rb") as file:
            return _entries(yaml.SafeLoader(file))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise argparse.ArgumentTypeError(f"cannot read --config {name}: {error}") from None


def _entries(loader: yaml.SafeLoader) -> list[Entry]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("expected lines such as `max-model-len: 32k`")
    loader.flatten_mapping(root)
    entries = []
    for key, node in root.value:
        line = key.start_mark.line + 1
        if node.tag == NULL_TAG:
            raise ValueError(f"{key.value} has no value; fill it in, or remove line {line}")
        truth = loader.construct_yaml_bool(node) if node.tag == BOOLEAN_TAG else None
        text, items = node.value, None
        if not isinstance(node, yaml.ScalarNode):
            text = json.dumps(loader.construct_object(node, deep=True), default=str)
            if all(isinstance(item, yaml.ScalarNode) for item in node.value):
                items = [item.value for item in node.value]
        entries.append(Entry(str(key.value), line, text, truth, items))
    return entries
