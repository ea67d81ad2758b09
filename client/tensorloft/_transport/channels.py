"""The gRPC channels of one connection: their options, and their life across forks."""

import itertools
from typing import Any, Final

import grpc

from tensorloft._core.errors import InvalidInput
from tensorloft._core.files import read_pem
from tensorloft._core.protocol import CLIENT_PING_MS
from tensorloft._transport.credentials import Credentials
from tensorloft._transport.forks import close_before_forks, inside_grpc

# These take turns on channels of their own, so that small calls do not wait behind their bytes.
_BULK_METHODS: Final = ("/ReadBlob", "/UploadPieces", "/UploadPatches")
_BULK_CHANNELS: Final = 2
_OPTIONS: Final = (
    ("grpc.enable_http_proxy", 0),  # `http_proxy` would capture even a loopback address.
    ("grpc.enable_retries", 0),  # Ours are in `Connection`; gRPC's would buffer what is uploaded.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", CLIENT_PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # A stream's reader then does its own waiting, and no thread of gRPC's is in the way of a fork.
    ("SingleThreadedUnaryStream", 1),
)
_SILENCE_OPTIONS: Final = (
    "grpc.min_reconnect_backoff_ms",  # In fact how long connecting may take.
    "grpc.keepalive_timeout_ms",
    "grpc.http2.ping_timeout_ms",
)
_LEAST_SILENCE_S: Final = 3
_MOST_SILENCE_S: Final = 10

ChannelKey = tuple[str, int]

_idle: Final[list[grpc.Channel]] = []
"""A channel that never connects. gRPC shuts down with its last one, and a fork then may hang."""


class Channels:
    """Opens channels on first use. Threads may share it. No channel outlives a fork."""

    def __init__(self, credentials: Credentials, retry_s: float) -> None:
        self.is_closed = False
        self._tls = _tls_credentials(credentials)
        silence_ms = int(1000 * min(max(retry_s, _LEAST_SILENCE_S), _MOST_SILENCE_S))
        self._options: list[tuple[str, Any]] = [*_OPTIONS]
        self._options += [(name, silence_ms) for name in _SILENCE_OPTIONS]
        if credentials.tls_name:
            self._options.append(("grpc.ssl_target_name_override", credentials.tls_name))
        self._bulk_numbers = itertools.cycle(range(1, _BULK_CHANNELS + 1))
        self._open: dict[ChannelKey, grpc.Channel] = {}
        close_before_forks(self._interrupt_all)

    def key_for(self, address: str, method: str) -> ChannelKey:
        return address, next(self._bulk_numbers) if method.endswith(_BULK_METHODS) else 0

    def get(self, key: ChannelKey) -> grpc.Channel:
        if self.is_closed:
            raise InvalidInput("this connection is closed; call tensorloft.connect() again")
        if channel := self._open.get(key):
            return channel
        if not _idle:
            _idle.append(grpc.insecure_channel(key[0], self._options))
        return self._open.setdefault(
            key,
            grpc.secure_channel(key[0], self._tls, self._options)
            if self._tls
            else grpc.insecure_channel(key[0], self._options),
        )

    def was_interrupted(self, key: ChannelKey, channel: grpc.Channel) -> bool:
        return not self.is_closed and self._open.get(key) is not channel

    def interrupt(self, key: ChannelKey) -> None:
        """End the channel's calls. The next one opens it again."""
        if channel := self._open.pop(key, None):
            channel.close()

    def close(self) -> None:
        self.is_closed = True
        with inside_grpc(lambda: None):
            self._interrupt_all()

    def _interrupt_all(self) -> None:
        for key in list(self._open):
            self.interrupt(key)


def _tls_credentials(credentials: Credentials) -> grpc.ChannelCredentials | None:
    if not credentials.tls:
        return None
    try:
        roots = read_pem(credentials.ca_file) if credentials.ca_file else None
    except OSError as error:
        raise InvalidInput(f"cannot read the CA file: {error}") from None
    if roots is not None and b"-----BEGIN CERTIFICATE-----" not in roots:
        raise InvalidInput(f"the CA file {credentials.ca_file} holds no PEM certificate")
    return grpc.ssl_channel_credentials(roots)
