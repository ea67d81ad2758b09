"""Functions as leaves. They are the only pickles in a tree, and run only when a caller says so."""

import pickle
from collections.abc import Callable
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft.proto.jax.py_host_callback_pb2 import PyHostCallbackProto


class HostCallback:
    """Wraps a function, such as a schedule, to save it in a tree. Call it like the function.

    A callback that was loaded without `trust_callbacks=True` is inert: it cannot be called, but it
    keeps the stored bytes, so it can be saved again.

    Raises `InvalidInput` if `function` is not callable, and when an inert callback is called.
    """

    __slots__ = ("__weakref__", "_function", "_pickled")

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InvalidInput(f"a HostCallback needs a function, not a {type(function).__name__}")
        self._function: Callable[..., Any] | None = function
        self._pickled: bytes | None = None

    @classmethod
    def from_proto(cls, message: PyHostCallbackProto, *, trust: bool = False) -> "HostCallback":
        """Return the callback that `message` stores, which is inert unless `trust` is set.

        With `trust` it is unpickled, which runs whatever code its author chose. Raises
        `InvalidInput` if that fails.
        """
        callback = cls.__new__(cls)
        callback._pickled = message.callable
        callback._function = _unpickle(message.callable) if trust else None
        return callback

    def to_proto(self) -> PyHostCallbackProto:
        """Return the stored form. Raises `InvalidInput` if the function cannot be pickled."""
        if self._function is None:
            return PyHostCallbackProto(callable=self._pickled or b"")
        import cloudpickle

        try:
            return PyHostCallbackProto(callable=cloudpickle.dumps(self._function, protocol=5))
        except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
            raise InvalidInput(
                f"the callback cannot be pickled ({error}); keep locks, files and connections out "
                "of what it refers to"
            ) from error

    @property
    def is_inert(self) -> bool:
        """Whether it was loaded without `trust_callbacks=True`, and so cannot be called."""
        return self._function is None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._function is None:
            raise InvalidInput(
                "this callback is inert, because a stored function can run any code; if you trust "
                "whoever saved it, load with trust_callbacks=True"
            )
        return self._function(*arguments, **keywords)

    def __repr__(self) -> str:
        if self._function is None:
            return f"HostCallback(inert, {len(self._pickled or b'')} bytes)"
        return f"HostCallback({self._function!r})"


def _unpickle(pickled: bytes) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pickle.loads(pickled)
    except Exception as error:  # Unpickling runs code, which may raise anything.
        raise InvalidInput(
            f"the callback cannot be unpickled ({error!r}); load it with the Python version and "
            "the packages that saved it"
        ) from error
    if not callable(function):
        raise InvalidInput(f"the stored callback is a {type(function).__name__}, not a function")
    return function
