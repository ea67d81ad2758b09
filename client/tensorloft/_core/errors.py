"""The errors that callers see, and how each crosses the wire."""

from collections.abc import Mapping
from typing import Final, NamedTuple


class TensorloftError(Exception):
    """The base class of all Tensorloft errors. The message names the cause and the remedy."""


class InvalidInput(TensorloftError):
    """An argument or a file is malformed or unsupported."""


class LimitExceeded(InvalidInput):
    """An input exceeds one of the documented limits."""


class ProgramError(InvalidInput):
    """A program could not be compiled, or failed or was stopped while it ran."""


class NotFound(TensorloftError):
    """The name or id does not exist, or the caller is not allowed to see it."""


class AlreadyExists(TensorloftError):
    """The name is taken."""


class Conflict(TensorloftError):
    """The request is well formed, but the current state does not allow it."""


class Unauthenticated(TensorloftError):
    """The token or password is missing, wrong, expired or revoked."""


class PermissionDenied(TensorloftError):
    """The caller's role does not allow this."""


class QuotaExceeded(TensorloftError):
    """The workspace or the caller has reached a quota of the server."""


class StorageFull(TensorloftError):
    """The server has no disk space for the write. Reads and deletes still work."""


class CorruptData(TensorloftError):
    """Stored bytes are missing or fail their checksum. The damaged data was not returned."""


class Unavailable(TensorloftError):
    """The server, its database or its bucket is unreachable or busy. Retrying is safe."""


class DeadlineExceeded(Unavailable):
    """No answer came in time, so the call may or may not have taken effect."""


class InternalError(TensorloftError):
    """A fault in the server. The message has a request id to look up in the server's log."""


class WireError(NamedTuple):
    grpc_status: str
    http_status: int
    reason: str


REASON_TRAILER: Final = "tensorloft-reason"

WIRE_ERRORS: Final[Mapping[type[TensorloftError], WireError]] = {
    InvalidInput: WireError("INVALID_ARGUMENT", 400, "INVALID_INPUT"),
    LimitExceeded: WireError("INVALID_ARGUMENT", 400, "LIMIT_EXCEEDED"),
    ProgramError: WireError("INVALID_ARGUMENT", 400, "PROGRAM_ERROR"),
    NotFound: WireError("NOT_FOUND", 404, "NOT_FOUND"),
    AlreadyExists: WireError("ALREADY_EXISTS", 409, "ALREADY_EXISTS"),
    Conflict: WireError("FAILED_PRECONDITION", 409, "CONFLICT"),
    Unauthenticated: WireError("UNAUTHENTICATED", 401, "UNAUTHENTICATED"),
    PermissionDenied: WireError("PERMISSION_DENIED", 403, "PERMISSION_DENIED"),
    QuotaExceeded: WireError("RESOURCE_EXHAUSTED", 429, "QUOTA_EXCEEDED"),
    StorageFull: WireError("RESOURCE_EXHAUSTED", 507, "STORAGE_FULL"),
    CorruptData: WireError("DATA_LOSS", 500, "CORRUPT_DATA"),
    Unavailable: WireError("UNAVAILABLE", 503, "UNAVAILABLE"),
    DeadlineExceeded: WireError("DEADLINE_EXCEEDED", 504, "DEADLINE_EXCEEDED"),
    InternalError: WireError("INTERNAL", 500, "INTERNAL"),
}


def wire_error(error: TensorloftError) -> WireError:
    """Return the row of the error's nearest class that has one."""
    kinds = (kind for kind in type(error).__mro__ if kind in WIRE_ERRORS)
    return WIRE_ERRORS[next(kinds, InternalError)]


for _kind in (TensorloftError, *WIRE_ERRORS):
    _kind.__module__ = "tensorloft"  # Tracebacks then show the name that callers import.
