"""Pod boards on a cluster whose CA has no key identifiers, as those of older clusters have not."""

import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import tensorloft
from tests.deploy.usage import log_losses
from tests.support.server import ServerProcess, wait_for

PEM = serialization.Encoding.PEM


class StrictServer(ServerProcess):
    module = "tests.deploy.strict_x509"


class NoPods(BaseHTTPRequestHandler):
    """An API server that lists no pods, and notes who asks."""

    def do_GET(self):
        self.server.methods.append(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", 13)
        self.end_headers()
        self.wfile.write(b'{"items": []}')

    do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass


def certificate(name, key, signing_key, extension):
    now, (subject, issuer) = datetime.now(UTC), map(x509.Name.from_rfc4514_string, (name, "CN=ca"))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    )
    return (
        builder.add_extension(extension, True).sign(signing_key, hashes.SHA256()).public_bytes(PEM)
    )


@pytest.fixture
def cluster(tmp_path):
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca = certificate("CN=ca", ca_key, ca_key, x509.BasicConstraints(True, None))
    own = certificate("CN=api", key, ca_key, x509.SubjectAlternativeName([x509.DNSName("api")]))
    own += key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "old.pem").write_bytes(ca)
    (tmp_path / "pair.pem").write_bytes(own)
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "pair.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), NoPods) as api:
        api.socket, api.methods = tls.wrap_socket(api.socket, server_side=True), []
        threading.Thread(target=api.serve_forever, args=(0.02,), daemon=True).start()
        yield api
        api.shutdown()


@pytest.fixture
def serve(cluster, tmp_path):
    def serve(*arguments, ca="old.pem", name="api"):
        place = {
            "server": f"https://127.0.0.1:{cluster.server_port}",
            "certificate-authority": str(tmp_path / ca),
            "tls-server-name": name,
        }
        config = {
            "clusters": [{"name": "c", "cluster": place}],
            "users": [{"name": "c", "user": {"token": "t"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "current-context": "c",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        env = {"KUBECONFIG": str(tmp_path / "kubeconfig")}
        return StrictServer(tmp_path / "data", "--kubernetes-image", "x", *arguments, env=env)

    return serve


@pytest.mark.parametrize(
    ("arguments", "trust", "words"),
    [
        ([], {}, "Key Identifier.*--kubernetes-legacy-ca"),
        (["--kubernetes-legacy-ca"], {"ca": "other.pem"}, "issuer.*check the CA"),
        (["--kubernetes-legacy-ca"], {"name": "another"}, "mismatch.*server's name"),
    ],
)
def test_a_board_fails_at_once_with_the_reason_that_the_cluster_is_not_trusted(
    cluster, serve, arguments, trust, words
):
    with serve(*arguments, **trust) as server, server.connect() as loft:
        assert "certificate was rejected" in server.log()
        with pytest.raises(tensorloft.TensorloftError, match=words):
            loft.boards.launch(trial_ids=[log_losses(loft).id], pool="kubernetes")
    assert cluster.methods == []


def test_an_admin_can_accept_an_older_ca(cluster, serve):
    with serve("--kubernetes-legacy-ca") as server, server.connect() as loft:
        loft.boards.launch(trial_ids=[log_losses(loft).id], pool="kubernetes", wait=False)
        wait_for(lambda: "POST" in cluster.methods)
    assert "certificate" not in server.log()
