"""Settings as TOML, for a user to paste or for us to add to pyproject.toml."""

from collections.abc import Mapping
from typing import Any

import tomlkit


def _value(value: Any) -> Any:
    """A table stays on its key's line, so that the lines can be moved under any heading."""
    if not isinstance(value, Mapping):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table


def lines_of(heading: str, settings: Mapping[str, Any]) -> str:
    """Empty settings are left out."""
    return f"{heading}\n" + tomlkit.dumps({key: _value(value) for key, value in settings.items() if value})
