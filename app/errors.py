"""Errors whose message is written for the user, who sees it without a traceback."""


class TailraceError(Exception):
    """Base of every error that Tailrace raises on purpose."""

    status = 503  # over HTTP


class StartupError(TailraceError):
    """The model or the settings cannot be served."""


class RequestError(TailraceError, ValueError):
    """One request is at fault. `param` names its field, where there is one."""

    status = 400

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class AuthenticationError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class UnknownModelError(RequestError):
    status = 404


class UploadTimeoutError(RequestError):
    status = 408


class ConflictError(RequestError):
    """The server is in no state for this call."""

    status = 409


class BodyTooLargeError(RequestError):
    status = 413


class OverloadedError(TailraceError):
    """The waiting queue is full."""

    status = 429


class EngineError(TailraceError):
    """The engine could not finish a valid request."""


class InternalError(EngineError):
    """A fault of our own. Its cause goes to the log, since it may quote a request."""

    status = 500

    def __init__(self, message: str = "Internal error; see the server's log.") -> None:
        super().__init__(message)


def drop_frames(error: Exception) -> None:
    """Once it is handled. Its frames hold the request, in cycles that are seldom collected."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def excerpt(value: object, length: int = 80) -> str:
    """Quote a client's value for a message: escaped, and short however long it was."""
    shown = repr(value)
    return shown if len(shown) <= length else shown[:length] + "..."


def first_line(error: Exception) -> str:
    """A library's error, short enough for one sentence. Some have no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
