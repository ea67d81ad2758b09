"""How the proxy, a worker and the server authenticate each other.

A worker answers only requests that carry its own secret. It can read nothing by itself: each
request brings a short-lived credential for one board, which it passes on to the server.
"""

import datetime
import re
from typing import Final

from tensorloft._core.errors import Unauthenticated
from tensorloft_server.boards.worker.contract import (
    SECRET_HEADER,
    TICKET_HEADER,
    Ticket,
    WorkerConfig,
)
from tensorloft_server.runtime import tls
from tensorloft_server.runtime.context import Runtime

_CREDENTIAL: Final = "board credential"
_CREDENTIAL_LIFETIME_S: Final = 300
_CERTIFICATE: Final = re.compile("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.S)


class WorkerAuth:
    """Issues workers' secrets and certificates, and boards' credentials."""

    def __init__(self, runtime: Runtime) -> None:
        self._signer = runtime.signer
        self._server_name = runtime.endpoints.tls_name or ""
        roots = tls.roots_file(runtime.settings)
        # Certificates only: the same file may hold the server's key.
        found = _CERTIFICATE.findall(roots.read_text(encoding="latin-1")) if roots else []
        self._roots_pem = "".join(f"{each}\n" for each in found)

    def new_worker(
        self, worker_id: str, arguments: tuple[str, ...] = ()
    ) -> tuple[WorkerConfig, bytes | None]:
        """Return a worker's configuration and, with TLS, the fingerprint to expect of it."""
        identity_pem, fingerprint = _new_identity(worker_id) if self._roots_pem else ("", None)
        config = WorkerConfig(self._secret(worker_id), arguments, identity_pem, self._roots_pem)
        return config, fingerprint

    def headers(
        self, worker_id: str, board_id: str, provider_address: str, weights: bool = False
    ) -> dict[str, str]:
        """Return what lets one request to a worker read one board."""
        credential = self._signer.sign(_CREDENTIAL, [board_id, weights], _CREDENTIAL_LIFETIME_S)
        ticket = Ticket(board_id, credential, provider_address, self._server_name)
        return {SECRET_HEADER: self._secret(worker_id), TICKET_HEADER: ticket.to_json()}

    def claim(self, credential: str | None) -> tuple[str, bool]:
        """Return the id of a credential's board, and whether its visitor may see weights."""
        if not credential:
            raise Unauthenticated("this service is for board workers; open a board instead")
        board_id, weights = self._signer.verify(_CREDENTIAL, credential)
        return board_id, weights

    def _secret(self, worker_id: str) -> str:
        return self._signer.sign("worker secret", worker_id)


def _new_identity(worker_id: str) -> tuple[str, bytes]:
    """Return a key with its self-signed certificate, and that certificate's SHA-256.

    The proxy pins it, so that no worker needs the server's key and no authority need know a pod.
    """
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, worker_id)])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now)
        .not_valid_after(now + datetime.timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    identity = private + certificate.public_bytes(pem.Encoding.PEM)
    return identity.decode(), certificate.fingerprint(hashes.SHA256())
