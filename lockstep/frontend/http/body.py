"""Parses a request's body into one of the schema's types, with limits on its size and depth."""

from typing import Any, TypeVar

import msgspec

from lockstep.frontend.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_DEPTH = 64

# Some clients always send these parameters. Where a route does not support one, it is still
# accepted with this value, which asks for nothing.
NEUTRAL_VALUES: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "use_beam_search": False,
    "include_stop_str_in_output": False,
}

Body = TypeVar("Body", bound=msgspec.Struct)


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", 413)


def parse_json_object(data: bytes | str, what: str = "The body") -> dict[str, Any]:
    """Decode a JSON object, or raise an ApiError whose message calls the data `what`."""
    too_deep = ApiError(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels.")
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"{what} is not a valid JSON object: {error}") from None
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
    if level:
        raise too_deep
    return fields


def parse_body(fields: dict[str, Any], body_type: type[Body], defaults: dict[str, Any]) -> Body:
    """Convert decoded JSON to `body_type`. A null counts as absent, and unknown fields fail."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() - set(body_type.__struct_fields__):
        if fields[name] != NEUTRAL_VALUES.get(name):
            message = f"The parameter `{name}` is not supported."
            raise ApiError(message, code="unsupported_parameter", param=name)
    try:
        return msgspec.convert(defaults | fields, body_type)
    except msgspec.ValidationError as error:
        param = str(error).rpartition("`$.")[2].removesuffix("`") if "`$." in str(error) else None
        raise ApiError(f"Invalid request: {error}", param=param) from None
