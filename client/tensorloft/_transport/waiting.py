"""A stream that is read for as long as it takes, and that a fork or a close ends at once."""

import os
from typing import Any

import grpc

from tensorloft._transport.connection import Connection, _Call
from tensorloft._transport.forks import inside_grpc


class WaitingCall(_Call):
    """One try of an RPC whose responses may be long in coming. Any thread may cancel it."""

    def __init__(
        self,
        connection: Connection,
        method: str,
        request: Any,
        response_class: Any,
        timeout_s: float | None = None,
    ) -> None:
        super().__init__(connection, method, request)
        codecs = {
            "request_serializer": type(request).SerializeToString,
            "response_deserializer": response_class.FromString,
        }
        self._pid = os.getpid()
        self._is_cancelled = False
        self._responses = self.invoke("unary_stream", codecs, timeout_s)

    def next(self) -> Any:
        """Return the next response, or None if the call is over and should be made again."""
        if self._pid != os.getpid():
            return None
        try:
            with inside_grpc(self.cancel, grace_s=0):
                return next(self._responses, None)
        except ValueError:  # The channel is closed.
            return None
        except grpc.RpcError as error:
            assert self._channel
            if self._is_cancelled or self._channels.was_interrupted(self._key, self._channel):
                return None
            raise self._failure(error) from None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._pid == os.getpid():
            with inside_grpc(lambda: None):
                self._responses.cancel()
