"""Dataclasses to strict JSON values and back, checked against their annotations."""

import dataclasses
import functools
import json
import numbers
import typing
from collections.abc import Mapping
from math import isfinite
from typing import Any

# Strict JSON has no such numbers, so they are stored as text that float() and JavaScript both read.
_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_PLAIN = {type(None), bool, int, str}
_MAX_DEPTH = 8  # also ends a list that contains itself

_annotations = functools.cache(typing.get_type_hints)
_compact = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def to_plain(value: object, depth: int = 0) -> Any:
    """Copy `value` as strict JSON values. Any other object, a tensor above all, leaves only its type."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, str):
        return str.__str__(value)  # a plain copy, also of a subclass such as an enum
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        number = float(value)
        return number if isfinite(number) else _SPELLINGS[str(number)]
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(to_plain(key, depth + 1)): to_plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and depth < _MAX_DEPTH:
        return [to_plain(item, depth + 1) for item in value]
    return f"<{type(value).__name__}>"


def encode(value: object) -> Any:
    """Like `to_plain`, but opens dataclasses, alone or in lists."""
    if dataclasses.is_dataclass(value):
        # A history has thousands of fields, and nearly all are plain already.
        return {
            name: item if type(item) in _PLAIN or (type(item) is float and isfinite(item)) else encode(item)
            for name, item in vars(value).items()
        }
    return [encode(item) for item in value] if isinstance(value, list) else to_plain(value)


def json_text(value: object, indent: str = "") -> str:
    """A line for each record or list of numbers. `json.dumps(indent=...)` is larger, and far slower."""
    inner = indent + " "
    if isinstance(value, list) and value and isinstance(value[0], dict):
        lines = [inner + _compact(item) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    if isinstance(value, dict) and value:
        lines = [f"{inner}{_compact(key)}: {json_text(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return _compact(value)


def decode(kind: Any, value: Any, where: str) -> Any:
    """Rebuild a `kind` from what `encode` made of it, or raise a ValueError that names the place."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return to_plain(value)
    if type(None) in arguments:
        return None if value is None else decode(arguments[0], value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where)
    if origin is list and isinstance(value, list):
        return [decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: decode(arguments[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    if type(value) is int and abs(value) >= 2**63 and kind is int:
        raise ValueError(f"{where} is out of range")
    if kind is float and (type(value) is int or value in _SPELLINGS.values()):
        return float(str(value))  # through text, where an integer too large is Inf and not an error
    if type(value) is kind:
        return value
    expected = "dict" if dataclasses.is_dataclass(kind) else kind.__name__
    raise ValueError(f"{where} should be of type {expected}, not {type(value).__name__}")


def _decode_fields(kind: Any, stored: dict[str, Any], where: str) -> Any:
    # Unknown keys are passed over and absent ones take their defaults, so a format can gain fields.
    values = {}
    for field in dataclasses.fields(kind):
        place = f"{where}.{field.name}"
        if field.name in stored:
            values[field.name] = decode(_annotations(kind)[field.name], stored[field.name], place)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place} is missing")
    return kind(**values)
