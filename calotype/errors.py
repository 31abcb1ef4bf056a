"""The errors that callers see."""


class CalotypeError(Exception):
    """Base of every error that Calotype raises on purpose."""


class InvalidRequestError(CalotypeError, ValueError):
    """An argument, option or checkpoint cannot be used. Trying again unchanged will not help."""


class QueueFullError(CalotypeError):
    """The engine already holds `max_queue_size` requests. Try again later."""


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


def describe(error: BaseException) -> str:
    """One phrase for an error, with its type unless the message was written for users."""
    return sendable(str(error) if isinstance(error, CalotypeError) else f"{type(error).__name__}: {error}")


def sendable(text: str) -> str:
    """`text` with lone surrogates escaped. File names can hold them, and a message cannot."""
    return text.encode(errors="backslashreplace").decode()
