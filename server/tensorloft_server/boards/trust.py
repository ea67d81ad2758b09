"""What proxy, worker and server show each other.

A worker answers only requests that carry its own secret. It can read nothing by itself: each
request brings a short-lived credential for one board, which it passes on to the server.
"""

import datetime
import ssl
from typing import Final

from tensorloft._errors import Unauthenticated
from tensorloft_server.boards.worker.contract import (
    SECRET_HEADER,
    TICKET_HEADER,
    Ticket,
    WorkerConfig,
)
from tensorloft_server.runtime import Runtime

_CREDENTIAL: Final = "board credential"
_CREDENTIAL_LIFETIME_S: Final = 300


class Trust:
    def __init__(self, runtime: Runtime) -> None:
        settings = runtime.settings
        self._signer = runtime.signer
        self._roots_pem = self._server_name = ""
        if settings.tls_cert:
            self._roots_pem = _certificates((settings.tls_ca or settings.tls_cert).read_bytes())
            self._server_name = _name_on(settings.tls_cert.read_bytes())

    def new_worker(
        self, worker_id: str, arguments: tuple[str, ...] = ()
    ) -> tuple[WorkerConfig, bytes | None]:
        """Return a worker's configuration and, with TLS, the fingerprint to expect of it."""
        identity_pem, fingerprint = _new_identity(worker_id) if self._roots_pem else ("", None)
        config = WorkerConfig(self._secret(worker_id), arguments, identity_pem, self._roots_pem)
        return config, fingerprint

    def headers(self, worker_id: str, board_id: str, provider_address: str) -> dict[str, str]:
        """Return what lets one request to a worker read one board."""
        credential = self._signer.sign(_CREDENTIAL, board_id, _CREDENTIAL_LIFETIME_S)
        ticket = Ticket(board_id, credential, provider_address, self._server_name)
        return {SECRET_HEADER: self._secret(worker_id), TICKET_HEADER: ticket.to_json()}

    def board_id(self, credential: str | None) -> str:
        if not credential:
            raise Unauthenticated("this service is for board workers; open a board instead")
        return str(self._signer.verify(_CREDENTIAL, credential))

    def _secret(self, worker_id: str) -> str:
        return self._signer.sign("worker secret", worker_id)


def _certificates(pem: bytes) -> str:
    """Return the certificates alone, as the same file may hold the server's key."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    found = x509.load_pem_x509_certificates(pem)
    return "".join(ssl.DER_cert_to_PEM_cert(each.public_bytes(Encoding.DER)) for each in found)


def _name_on(pem: bytes) -> str:
    """Return a name that the certificate is good for. Workers dial an address that may not be."""
    from cryptography import x509

    certificate = x509.load_pem_x509_certificate(pem)
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        return str(common[0].value) if common else ""
    found = [*names.get_values_for_type(x509.DNSName), *names.get_values_for_type(x509.IPAddress)]
    return str(found[0]).replace("*", "board") if found else ""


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
