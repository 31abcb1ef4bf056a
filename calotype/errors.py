"""The errors that callers see."""

import contextlib
import errno
from collections.abc import Iterator


class CalotypeError(Exception):
    """Base of every error that Calotype raises on purpose."""


class InvalidRequestError(CalotypeError, ValueError):
    """An argument, option or checkpoint cannot be used. Trying again unchanged will not help."""


class QueueFullError(CalotypeError):
    """There is no room for the request now: for one more, or for its inputs. Try again later."""


class DiffusionRequestAbortedError(CalotypeError):
    """The request was aborted before it finished."""


class GenerationError(CalotypeError, RuntimeError):
    """The request was accepted and then failed. The engine is still usable."""


class EngineDeadError(CalotypeError, RuntimeError):
    """The engine could not start, has failed for good, or was closed."""


_BY_NAME: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        InvalidRequestError,
        QueueFullError,
        DiffusionRequestAbortedError,
        GenerationError,
        EngineDeadError,
        CalotypeError,
        TimeoutError,
        ValueError,
        TypeError,
        RuntimeError,
    )
}


def error_name(error: BaseException) -> str:
    """The name under which `error` crosses a process boundary."""
    return next((name for name, known in _BY_NAME.items() if isinstance(error, known)), "GenerationError")


def rebuild_error(name: str | None, message: str) -> Exception:
    """The inverse of `error_name`."""
    return _BY_NAME.get(name or "", GenerationError)(message)


def is_shortage(error: BaseException) -> bool:
    """Whether the host has run out of something, which is no fault of the caller's."""
    shortages = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in shortages)


@contextlib.contextmanager
def refusing_on_shortage(who: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        if is_shortage(error):
            raise QueueFullError(f"{who} has no room for this request ({describe(error)}); try again later") from error
        raise


def describe(error: BaseException) -> str:
    """One phrase for an error, with its type unless the message was written for users."""
    return sendable(str(error) if isinstance(error, CalotypeError) else f"{type(error).__name__}: {error}")


def sendable(text: str) -> str:
    """`text` with lone surrogates escaped. File names can hold them, and a message cannot."""
    return text.encode(errors="backslashreplace").decode()
