"""One line of progress on a terminal, for the plugin and the command alike."""

import contextlib
import os

from pytest_ortperf.domain.text import one_line

# The text goes after the cursor, which is then put back, so that other output is not disturbed.
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_NO_WRAPPING, _WRAPPING = "\x1b[?7l", "\x1b[?7h"
_CLEAR_TO_THE_END, _FAINT, _PLAIN = "\x1b[K", "\x1b[2m", "\x1b[0m"


class Progress:
    """It shows nothing until it is opened on a terminal."""

    def __init__(self) -> None:
        self._terminal: int | None = None

    def open(self, descriptor: int) -> None:
        """The descriptor is copied, so that progress still shows once pytest captures it."""
        takes_escapes = os.environ.get("TERM") != "dumb" and os.name != "nt"
        if self._terminal is None and takes_escapes and os.isatty(descriptor):
            self._terminal = os.dup(descriptor)

    def show(self, text: str) -> None:
        """An empty text clears the line."""
        if self._terminal is not None:
            shown = f"{_CLEAR_TO_THE_END}{_FAINT}{' ' if text else ''}{one_line(text)}{_PLAIN}"
            with contextlib.suppress(OSError):
                os.write(self._terminal, f"{_SAVE_CURSOR}{_NO_WRAPPING}{shown}{_WRAPPING}{_RESTORE_CURSOR}".encode())

    def close(self) -> None:
        if self._terminal is not None:
            self.show("")
            os.close(self._terminal)
            self._terminal = None
