"""Loggers that a caller can neither forge lines in nor flood."""

import logging
import textwrap
import time
from collections import Counter

_THROTTLE_LINES = 100
_THROTTLE_SECONDS = 60


def get_logger(name: str) -> logging.Logger:
    """Whatever handlers the program has, each message is one line, and a traceback is indented below it."""
    logger = logging.getLogger(name)
    logger.addFilter(_keep_to_one_line)
    return logger


def one_line(text: str) -> str:
    """`text` with line breaks, terminal codes and other invisible characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _keep_to_one_line(record: logging.LogRecord) -> bool:
    record.msg = one_line(record.getMessage())
    record.args = None
    if record.exc_info:
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = textwrap.indent("\n".join(map(one_line, lines)), "    ")
    return True


class Throttle(logging.Filter):
    """For lines that anyone can cause: each place in the code writes at most 100 a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[tuple[str, int]] = Counter()
        self._until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        now = time.monotonic()
        if now > self._until:
            self._counts.clear()
            self._until = now + _THROTTLE_SECONDS
        place = (record.pathname, record.lineno)
        self._counts[place] += 1
        if self._counts[place] == _THROTTLE_LINES:
            record.msg = f"{record.getMessage()} (more lines like this are left out for up to a minute)"
            record.args = None
        return self._counts[place] <= _THROTTLE_LINES
