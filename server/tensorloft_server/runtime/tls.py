"""The server's certificate, and how those who reach it by another name can still verify it."""

import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._core.settings import Settings


def server_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise InvalidInput("TLS needs both --tls-cert and --tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise InvalidInput(
            f"--tls-cert and --tls-key are not a matching, unencrypted PEM pair ({error})"
        ) from None
    return context


def roots_file(settings: Settings) -> Path | None:
    """Return the PEM file that vouches for the server: its authority, or else its own chain."""
    chosen = settings.tls_ca or settings.tls_cert
    return chosen.resolve() if chosen else None


def certified_name(settings: Settings) -> str | None:
    """Return a name on the certificate, for callers that come by loopback or by a pod's address.

    It is read from a handshake with ourselves, which also proves that they will trust it.
    """
    server = server_context(settings)
    if server is None:
        return None
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        client.load_verify_locations(roots_file(settings))
        ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
        for end in ends * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
        certificate: Any = ends[0].getpeercert()
    except OSError as error:
        raise InvalidInput(
            f"--tls-cert has expired, or --tls-ca did not sign it ({error})"
        ) from None
    for kind, name in sorted(certificate.get("subjectAltName", ())):
        if kind in ("DNS", "IP Address"):
            return str(name).replace("*", "tensorloft")
    raise InvalidInput("--tls-cert names no host; issue the certificate with a subjectAltName")
