"""Describing what makes an attempt fail: an exception, a signal or an exit status."""

import signal
import sys
import traceback
from typing import Final

from tensorloft._core.kept_output import SUMMARY_CHARACTERS, TRACEBACK_CHARACTERS, shortened
from tensorloft._core.masking import mask_secrets
from tensorloft._core.terminal import fold
from tensorloft._transport.outbox import exits
from tensorloft.proto.v1.runs_pb2 import Cause

_SIGNAL_STATUS: Final = 128


def present_cause(told: str = "") -> Cause:
    """Describe the exception that this thread is handling, or else what is ending the program.

    A reason that the program passed as `told` takes precedence over both.
    """
    if told:
        return _cause(told, "", None)
    error = sys.exception() or exits.ending()
    if error is None:
        return Cause(summary="The program closed the trial as failed.")
    trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
    if exits.is_sigterm(error):
        return _cause("It was ended by SIGTERM.", trace, _SIGNAL_STATUS + signal.SIGTERM)
    if isinstance(error, KeyboardInterrupt):
        return _cause("It was ended by SIGINT (Ctrl-C).", trace, _SIGNAL_STATUS + signal.SIGINT)
    if not isinstance(error, SystemExit):
        described = traceback.TracebackException(type(error), error, None, compact=True)
        lines = (each for each in described.format_exception_only() if not each.startswith(" "))
        return _cause(next(lines, type(error).__name__), trace, 1)
    if not exits.is_failure(error):  # Lightning answers SIGTERM with such an exception.
        return _cause(f"It was ended by {type(error).__name__}.", trace, 0)
    if isinstance(error.code, int):
        status = error.code & 0xFF if abs(error.code) >= 2**31 else int(error.code)
        return _cause(f"It exited with status {status}.", trace, status)
    return _cause(f"It exited with status 1: {error.code}", trace, 1)


def _cause(summary: str, trace: str, exit_code: int | None) -> Cause:
    summary, trace = (
        mask_secrets(fold(each.encode(errors="backslashreplace").decode()))
        for each in (summary, trace)
    )
    return Cause(
        summary=shortened(" ".join(summary.split()), SUMMARY_CHARACTERS),
        traceback=shortened(trace, TRACEBACK_CHARACTERS),
        exit_code=exit_code,
    )
