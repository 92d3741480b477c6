"""What code chose for a session, in the terms of the gate's own settings."""

import contextlib
from collections.abc import Mapping, Sequence

from pytest_ortperf.config import options as option_names
from pytest_ortperf.config import providers
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.worker.watch.events import SessionBuilt


def options_of(chosen: Mapping[str, str], libraries: Sequence[str] = ()) -> dict[str, str]:
    """A session's options as the gate spells them. Those that it has no name for are left out."""
    options = {option_names.CUSTOM_OPS: "\n".join(libraries)} if libraries else {}
    for name, value in chosen.items():
        with contextlib.suppress(UsageError):
            key = option_names.parse_key(name, "")
            options[key] = option_names.parse_value(key, value, "")
    return options


def provider_of(built: SessionBuilt) -> providers.Provider:
    return providers.lookup(built.provider) or providers.CPU
