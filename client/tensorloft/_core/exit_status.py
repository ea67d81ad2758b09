"""Learning the status that a program gives to `sys.exit`, which Python hides from exit handlers.

The interpreter reads the `code` of a `SystemExit` that nobody has caught, just before it runs the
exit handlers. It is the only reader that has no Python frame, so watching that attribute tells a
real exit from one that was caught, however the exception was raised.
"""

import functools
import gc
import sys
from typing import NoReturn

_uncaught: SystemExit | None = None


def system_exit() -> SystemExit | None:
    """Return the `SystemExit` that is ending the program, or else one that is being handled."""
    handled = sys.exception()
    return _uncaught or (handled if isinstance(handled, SystemExit) else None)


@functools.cache
def watch_system_exit() -> None:
    """Begin to watch. Reading and setting `code` work as before."""
    import ctypes

    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> object:
        global _uncaught
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            _uncaught = SystemExit(code)  # The original would keep the program's frames alive.
        return code

    [attributes] = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(SystemExit)


def make_exit_raise_an_instance() -> None:
    """Python 3.11 creates no exception object for a `sys.exit` that passes no `try` or `with`.

    This has to run on import, since `sys.exit(main())` looks the function up before `main` runs.
    """
    original = sys.exit

    @functools.wraps(original)
    def exit(status: str | int | None = None, /) -> NoReturn:
        try:
            original(status)
        except SystemExit:
            raise

    if sys.version_info < (3, 12):
        sys.exit = exit
