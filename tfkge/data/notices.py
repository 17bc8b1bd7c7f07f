"""Messages about how a dataset was read and split."""

import logging
from collections.abc import Iterable

from tfkge.utils.errors import Message

_log = logging.getLogger("tfkge.data")


class Notices:
    """Logs messages, and collects them for `Graph.notices`."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self.messages = list(messages)

    def info(self, message: str | Message) -> None:
        """Records a choice that loses nothing."""
        self._record(logging.INFO, message)

    def warn(self, message: str | Message) -> None:
        """Records anything that changes which facts are learnt or held out."""
        self._record(logging.WARNING, message)

    def _record(self, level: int, message: str | Message) -> None:
        self.messages.append(Message("{}", message).render(as_flags=True))
        _log.log(level, message)


def format_count(count: int, noun: str) -> str:
    """Formats as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_row(row: Iterable[str]) -> str:
    """Formats cells for a message, in at most 100 characters."""
    text = ", ".join(map(repr, row))
    return text if len(text) <= 100 else text[:97] + "..."
