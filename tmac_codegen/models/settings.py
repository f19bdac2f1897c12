"""Checked values from a model's config."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from ..runtime import TmacError

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)

_KINDS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    dict: "an object",
    list: "a list",
}


def setting(config: Mapping[str, Any], key: str, kind: type[Value], default: Value | None = None) -> Value:
    """`config[key]`. Null counts as absent, and is an error unless there is a default."""
    value = config.get(key)
    if value is None:
        if default is None:
            raise TmacError(f"the config gives no {key!r}")
        return default
    if type(value) is not kind:  # not isinstance, to which True is an integer
        raise TmacError(f"the config's {key!r} is {value!r:.60}, but must be {_KINDS[kind]}")
    return value


def positive(config: Mapping[str, Any], key: str, kind: type[Number], default: Number | None = None) -> Number:
    """A setting above 0 that fits 32 bits. JSON may write a real number without its point."""
    written = float if kind is float and type(config.get(key)) is not int else int
    value: Any = setting(config, key, written, default)
    if not 0 < value < (1 << 32 if kind is int else 1e38):
        raise TmacError(f"the config's {key!r} is {value}, which is out of range")
    return kind(value)


def strings(config: Mapping[str, Any], key: str, default: tuple[str, ...] = ()) -> list[str]:
    values = setting(config, key, list, list(default))
    if not all(isinstance(value, str) for value in values):
        raise TmacError(f"the config's {key!r} must be a list of strings")
    return values


def matches(pattern: str, module: str) -> bool:
    return _compiled(pattern).match(module) is not None


@cache  # A config may have a pattern for each layer, which is more than `re` keeps.
def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise TmacError(f"the config's pattern {pattern!r} is not a regular expression: {error}") from None
