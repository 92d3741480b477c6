"""Typed structures that are stored as JSON. Keys that a later release added survive reading and writing."""

import functools
from typing import Any, ClassVar, TypeVar

import msgspec

T = TypeVar("T")
Invalid = msgspec.ValidationError
"""Raised for JSON of the wrong shape. Its text names the place."""


class Document(msgspec.Struct, frozen=True, kw_only=True):
    writes_nulls: ClassVar[bool] = False
    """Whether a field that is None is written as null. Otherwise it is left out."""

    unknown: dict[str, Any] = msgspec.field(default_factory=dict, name="ortperf:unknown")
    """The keys that this release doesn't know, with their values."""


@functools.cache
def _keys(kind: type[Document]) -> dict[str, str]:
    """Each field's key in JSON, and its attribute."""
    return {field.encode_name: field.name for field in msgspec.structs.fields(kind) if field.name != "unknown"}


def from_json(raw: object, kind: type[T]) -> T:
    value = msgspec.convert(raw, kind)
    _keep_unknown_keys(value, raw)
    return value


def _keep_unknown_keys(value: object, raw: Any) -> None:
    if isinstance(value, Document):
        keys = _keys(type(value))
        for key, item in raw.items():
            if key in keys:
                _keep_unknown_keys(getattr(value, keys[key]), item)
            else:
                value.unknown[key] = item
    elif isinstance(value, list):
        for item, raw_item in zip(value, raw, strict=True):
            _keep_unknown_keys(item, raw_item)
    elif isinstance(value, dict):
        for key, item in value.items():
            _keep_unknown_keys(item, raw[key])


def to_json(value: object) -> Any:
    """Plain dicts, lists, strings and numbers."""
    if isinstance(value, Document):
        fields = {key: getattr(value, name) for key, name in _keys(type(value)).items()}
        written = {key: to_json(item) for key, item in fields.items() if item is not None or value.writes_nulls}
        return written | value.unknown
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    return msgspec.to_builtins(value)


def with_unknown_keys_of(old: object, new: T) -> T:
    """`new`, with the unknown keys of the structure that it replaces, at every depth outside lists."""
    if not (isinstance(old, Document) and isinstance(new, Document)):
        return new
    inner = {name: with_unknown_keys_of(getattr(old, name), getattr(new, name)) for name in _keys(type(new)).values()}
    return msgspec.structs.replace(new, unknown=old.unknown | new.unknown, **inner)
