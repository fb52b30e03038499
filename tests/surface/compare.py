"""Comparisons whose messages say what was taken away, added or changed."""

from collections.abc import Mapping


def assert_listed(what, found, listed):
    """Compare two collections of names, or two mappings. A string holds names between spaces."""
    listed = listed.split() if isinstance(listed, str) else listed
    problems = []
    if gone := set(listed) - set(found):
        problems.append(f"taken away, which breaks users: {sorted(map(str, gone))}")
    if added := set(found) - set(listed):
        problems.append(f"added without being listed: {sorted(map(str, added))}")
    if isinstance(listed, Mapping):
        problems += [
            f"changed: {name} is listed as {value!r}, but is {found[name]!r}"
            for name, value in listed.items()
            if name in found and found[name] != value
        ]
    if problems:
        raise AssertionError("\n  ".join([f"{what}:", *problems]))


def fields(value, maps=(), path=""):
    """Return the dotted path of each innermost field in JSON, looking through its lists.

    The keys of the objects at the paths in `maps` are data, and are written as `*`.
    """
    if isinstance(value, list):
        found = {field for item in value for field in fields(item, maps, path)}
    elif isinstance(value, dict):
        found = set()
        for key, item in value.items():
            name = "*" if path in maps else key
            found |= fields(item, maps, f"{path}.{name}" if path else name)
    else:
        found = set()
    # A field that is null in one place and an object in another counts as the object.
    parents = {field[:at] for field in found for at, letter in enumerate(field) if letter == "."}
    return found - parents or {path}


def under(prefix, names):
    return "".join(f" {prefix}.{name} " for name in names.split())


def values(name, listed):
    return "".join(f" {name}:{value} " for value in listed.split())
