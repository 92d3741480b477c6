"""A note is something that a user should know about a case, though it changes no verdict.

Each note is worded where it arises.
"""

from enum import Enum, auto

from msgspec import Struct


class NoteKind(Enum):
    """Only notes that are treated in a special way have a kind of their own."""

    GENERAL = auto()
    STALE_TIMES = auto()
    """A run that stores new times leaves it out."""
    MODEL_OUTSIDE_GIT = auto()
    """It is left out for a model that code downloads for itself."""


class Note(Struct, frozen=True):
    text: str
    kind: NoteKind = NoteKind.GENERAL
    update_advice: str = ""
    """A further sentence that suggests --ort-update."""

    def shown(self, is_updating: bool = False) -> str:
        return self.text + unless_updating(self.update_advice, is_updating)


def unless_updating(advice: str, is_updating: bool) -> str:
    """Advice to pass --ort-update, as a further sentence. A run that is updating doesn't get it."""
    return f" {advice}" if advice and not is_updating else ""
