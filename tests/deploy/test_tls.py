import ssl
import subprocess
import sys

import pytest
import trustme

import tensorloft
from tests.deploy.usage import refused, use_everything

NAME = "loft.example.test"


@pytest.fixture
def issue(tmp_path):
    """Write a certificate, two levels below `ca.pem`, and return the arguments that name it."""
    root = trustme.CA()
    root.cert_pem.write_to_path(tmp_path / "ca.pem")

    def write(*names, **options):
        made = root.create_child_ca().issue_cert(*names, **options)
        (tmp_path / "cert.pem").write_bytes(b"".join(each.bytes() for each in made.cert_chain_pems))
        made.private_key_pem.write_to_path(tmp_path / "key.pem")
        return ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]

    return write


def test_everything_works_on_a_certificate_for_the_public_name_alone(start_server, issue, tmp_path):
    server = start_server(*issue(f"*.{NAME}"))
    assert server.http.startswith("https://")
    trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    trust.check_hostname = False
    use_everything(server, lanes=["grpc", "auto"], tls=trust)

    local = {"TENSORLOFT_DATA": str(server.data)}
    subprocess.run([sys.executable, "-m", "tensorloft_server.healthcheck"], env=local, check=True)
    subprocess.run([sys.executable, "-m", "tensorloft", "ls"], env=local, check=True)


def test_a_client_trusts_only_its_authority_and_the_right_name(start_server, issue, tmp_path):
    arguments = issue("127.0.0.1")
    for path in arguments[1::2]:  # As Windows saves them.
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    server = start_server(*arguments, "--tls-ca", tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    use_everything(server, tls=ssl.create_default_context(cafile=tmp_path / "ca.pem"))

    def ask(address=server.address, **options):
        with tensorloft.connect(address, server.token, retry_s=0, **options) as loft:
            return loft.trees()

    windows = tmp_path / "windows.pem"
    windows.write_text((tmp_path / "ca.pem").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert ask(ca_file=windows) == ask(ca_file=tmp_path / "ca.pem")
    for options in {"ca_file": tmp_path / "other.pem"}, {"ca_file": windows, "tls_name": NAME}:
        with pytest.raises(tensorloft.Unavailable, match="cannot agree on TLS"):
            ask(**options)
    with pytest.raises(tensorloft.Unavailable, match="cannot agree on TLS"):
        ask(f"grpcs://{server.address}")
    with pytest.raises(tensorloft.Unavailable, match="grpcs://"):
        ask()
    with pytest.raises(tensorloft.InvalidInput, match="no PEM certificate"):
        ask(ca_file=tmp_path / "key.pem")


def test_an_unusable_certificate_is_refused_at_the_start(issue, tmp_path):
    arguments = issue(NAME)
    assert "both" in refused(tmp_path, *arguments[:2])
    assert "matching" in refused(tmp_path, *arguments[:3], tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    assert "did not sign" in refused(tmp_path, *arguments, "--tls-ca", tmp_path / "other.pem")
