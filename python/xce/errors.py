"""The exceptions that XCE raises."""

from __future__ import annotations


class Error(Exception):
    """Any failure of XCE's, as against one of the code that it runs."""


class InvalidError(Error, ValueError):
    """The request is malformed, or past a limit."""


class DeniedError(Error):
    """The user may not do this."""


class NotFoundError(Error, LookupError):
    """The job, the queue or the output does not exist."""


class ConflictError(Error):
    """The request does not fit the present state of a job, a queue, a key or a quota."""


class CannotStartError(Error):
    """A job with `now=True` would have to wait."""


class UnreachableError(Error, ConnectionError):
    """There is no usable access file, or no controller answered. Nothing was done."""


class OutcomeUnknownError(Error):
    """The connection was lost after a change had been sent, so it may have been made."""


class CallFailedError(Error):
    """A call neither returned nor raised. `reason` is a code such as `out_of_memory`."""

    def __init__(self, job: str, reason: str, text: str) -> None:
        super().__init__(job, reason, text)
        self.job, self.reason, self.text = job, reason, text

    def __str__(self) -> str:
        return f"job {self.job}: {self.text} ({self.reason})"
