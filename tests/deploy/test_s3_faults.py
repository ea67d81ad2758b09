"""The server's own requests, to a bucket that is busy, slow, limited or wrongly set up."""

import base64
import json
import os
import random
import ssl
import time
from functools import partial
from itertools import repeat

import pytest
import trustme

import tensorloft
from tensorloft import StorageFull, Unavailable
from tensorloft._core.limits import GIB, MIB
from tensorloft_server.storage.blobs import promptly
from tensorloft_server.storage.s3 import S3Blobs
from tensorloft_server.storage.s3_http import PATIENT, PROMPT
from tests.deploy import bucket_proxy as faults
from tests.deploy.bucket_proxy import PASSING_FAULTS, SLOW_DOWN, BucketProxy, answering
from tests.deploy.usage import refused
from tests.support.server import wait_for
from tests.support.services import fetch, free_port
from tests.support.trees import noise, same

DATA = random.Random(0).randbytes(8 * MIB + 5)
SIZES = {"small": 10, "one request": MIB, "parts": len(DATA)}
QUICK = PATIENT._replace(first_pause_s=0.001, longest_pause_s=0.002)
TOKEN = "the-session-token"
EXPIRED = answering(
    400, "ExpiredToken", "The provided token has expired.", f"<Token-0>{TOKEN}</Token-0>"
)


@pytest.fixture
def proxy(s3, monkeypatch):
    with BucketProxy(s3) as own:
        monkeypatch.setenv("AWS_ENDPOINT_URL", own.url)
        yield own


@pytest.fixture
def connect(s3, proxy):
    def connect(**changes):
        blobs = S3Blobs(s3.new_prefix(), patience=QUICK._replace(**changes))
        put(blobs, "first", b"1")
        return blobs

    return connect


@pytest.fixture
def role(s3, proxy, monkeypatch, tmp_path):
    """A pod's credentials agent, in place of the keys. Every source of a role's is on loopback."""
    keys = {
        "AccessKeyId": s3.environment["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": s3.environment["AWS_SECRET_ACCESS_KEY"],
        "Token": "",
        "Expiration": "2999-01-01T00:00:00Z",
    }
    (tmp_path / "token").write_text(TOKEN)
    with BucketProxy(s3) as agent:
        agent.misbehave(repeat(lambda asked: not asked.reply(200, json.dumps(keys).encode(), {})))
        # Passed as arguments, which obstore cannot overlook as it might a variable.
        agent.settings = {
            "endpoint": proxy.url,
            "container_credentials_full_uri": f"{agent.url}/v1/credentials",
            "container_authorization_token_file": str(tmp_path / "token"),
            "metadata_endpoint": agent.url,
        }
        monkeypatch.setattr("tensorloft_server.storage.s3._environment", lambda: agent.settings)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        yield agent


def put(blobs, key, data):
    with blobs.create(key, len(data)) as writer:
        writer.write(data)


def whole(blobs, key):
    return b"".join(blobs.read(key, 0, GIB, MIB))


def relay(blobs, key, data):
    """Write as the `grpc` lane does: a part whose bytes can be read only once."""
    handle = blobs.begin_parts(key)
    chunks = (memoryview(data)[at : at + 100_000] for at in range(0, len(data), 100_000))
    receipt = blobs.write_part(key, handle, 0, range(len(data)), chunks)
    blobs.finish_parts(key, handle, len(data), [receipt])


@pytest.mark.parametrize(
    ("write", "size", "method", "target"),
    [
        (put, "small", "PUT", ""),
        (put, "one request", "PUT", ""),
        (put, "parts", "POST", "uploads="),
        (put, "parts", "PUT", "partNumber=2"),
        (put, "parts", "POST", "uploadId="),
        (put, "small", "GET", ""),
        (relay, "one request", "PUT", ""),
    ],
)
def test_a_request_has_ten_tries(proxy, connect, write, size, method, target):
    blobs, data = connect(), DATA[: SIZES[size]]
    proxy.misbehave(PASSING_FAULTS, method, target)
    write(blobs, "a", data)
    assert whole(blobs, "a") == data
    assert len(proxy.requests) == 10

    proxy.misbehave(repeat(SLOW_DOWN), method, target)
    with pytest.raises(Unavailable, match="overloaded; try again"):
        write(blobs, "b", data)
        whole(blobs, "b")
    assert len(proxy.requests) == 10


def test_an_upload_ends_in_spite_of_a_lost_reply_or_an_error_after_200(proxy, connect):
    blobs = connect()
    proxy.misbehave([answering(200, "InternalError"), faults.losing_the_reply], "POST", "uploadId")
    relay(blobs, "a", DATA[:MIB])
    assert whole(blobs, "a") == DATA[:MIB]
    assert len(proxy.requests) == 3


def test_the_start_a_probe_and_calls_during_an_outage_are_prompt(s3, proxy):
    def tries(fault):
        proxy.misbehave(repeat(fault))
        with pytest.raises(Unavailable):
            whole(blobs, "a")
        return len(proxy.requests)

    blobs = S3Blobs(s3.new_prefix(), patience=QUICK)
    assert tries(SLOW_DOWN) == PROMPT.tries
    with promptly():
        assert tries(SLOW_DOWN) == PROMPT.tries
    assert tries(faults.resetting) == 10
    assert tries(faults.resetting) == PROMPT.tries
    proxy.misbehave([])
    put(blobs, "a", b"1")
    assert tries(SLOW_DOWN) == 10


@pytest.mark.parametrize("write", [put, relay])
def test_a_slow_transfer_is_left_to_finish(proxy, connect, write):
    blobs = connect(silence_s=1)
    proxy.misbehave([faults.moving_at(2 * MIB)], "PUT")
    write(blobs, "a", DATA[: 3 * MIB])
    assert len(proxy.requests) == 1
    proxy.misbehave([faults.moving_at(2 * MIB)] if write is put else [], "GET")
    assert whole(blobs, "a") == DATA[: 3 * MIB]
    assert len(proxy.requests) == 1


def test_a_stalled_transfer_is_tried_again(proxy, connect):
    blobs = connect(silence_s=0.5)
    proxy.misbehave([faults.stalling, faults.never_answering], "PUT", "partNumber=1")
    put(blobs, "a", DATA)
    assert len(proxy.requests) >= 3
    proxy.misbehave([faults.stalling, faults.cutting_at(MIB)], "GET")
    assert whole(blobs, "a") == DATA


def test_a_role_writes_and_reads_through_a_busy_bucket(proxy, role, connect):
    blobs = connect()
    for name, size_bytes in SIZES.items():
        proxy.misbehave(PASSING_FAULTS, "PUT")
        put(blobs, name, DATA[:size_bytes])
        assert whole(blobs, name) == DATA[:size_bytes]


def test_a_server_without_keys_or_a_role_says_so(s3, role):
    role.misbehave(repeat(answering(404)))
    for _ in "the pod's agent", "the instance's":
        blobs = S3Blobs(s3.new_prefix(), patience=QUICK)
        for use in partial(whole, blobs, "a"), partial(blobs.signed_url, "a", 60):
            with pytest.raises(Unavailable, match="has no keys, and cannot get a role's"):
                use()
        role.settings.pop("container_credentials_full_uri", None)


REFUSALS = {
    "set AWS_REGION to eu-west-1": answering(
        400,
        "AuthorizationHeaderMalformed",
        "The authorization header is malformed; the region 'us-east-1' is wrong; "
        "expecting 'eu-west-1'",
        "<Region>eu-west-1</Region>",
    ),
    "set AWS_REGION to the bucket's": answering(301, "PermanentRedirect"),
    "key has expired": EXPIRED,
    "correct AWS_SESSION_TOKEN": answering(400, "InvalidToken", "", f"<Token-0>{TOKEN}</Token-0>"),
    "clock": answering(403, "RequestTimeTooSkewed"),
    "server's clock": answering(403, "AccessDenied", "Request has expired"),
    "grant s3:(Get|Put)Object": answering(403, "AccessDenied", "Access Denied"),
    "correct AWS_SECRET_ACCESS_KEY": answering(
        403,
        "SignatureDoesNotMatch",
        more=f"<CanonicalRequest>x-amz-security-token:{TOKEN}</CanonicalRequest>",
    ),
    "answer in the server's log": answering(400, "InvalidRequest", "Something else"),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_is_not_repeated_and_names_its_cause_without_secrets(
    proxy, connect, caplog, words
):
    blobs = connect()
    writes = [partial(put, blobs, "a", DATA[:size_bytes]) for size_bytes in SIZES.values()]
    for use in partial(whole, blobs, "first"), *writes:
        proxy.misbehave(repeat(REFUSALS[words]))
        with pytest.raises(Unavailable, match=words) as caught:
            use()
        assert len(proxy.requests) == 1
        assert "try again" not in str(caught.value)
        assert str(caught.value) in caplog.text
    assert len(caplog.records) <= 2
    assert TOKEN not in caplog.text and "X-Amz-" not in caplog.text


def test_a_full_bucket_is_named_when_it_refuses_before_the_end_of_a_write(proxy, connect):
    blobs = connect()
    proxy.misbehave(repeat(answering(507, "XMinioStorageFull", early=True)))
    with pytest.raises(StorageFull):
        put(blobs, "a", DATA[: 4 * MIB])


def test_an_endpoint_that_is_closed_or_not_trusted_is_named(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Unavailable, match=r"does not answer.*AWS_ENDPOINT_URL"):
        whole(S3Blobs(s3.new_prefix()), "a")

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with BucketProxy(s3, tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        for size_bytes in SIZES.values():
            with pytest.raises(Unavailable, match=r"not trusted.*AWS_CA_BUNDLE"):
                put(S3Blobs(s3.new_prefix()), "a", DATA[:size_bytes])
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        put(blobs := S3Blobs(s3.new_prefix()), "a", DATA)
        assert whole(blobs, "a") == DATA


def test_every_write_goes_through_the_proxy_that_the_environment_names(s3, proxy, monkeypatch):
    logins = []
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ada:p%40ss@"))
    proxy.misbehave(
        repeat(lambda asked: logins.append(asked.headers["Proxy-Authorization"])), "PUT"
    )
    for size_bytes in 10, MIB:
        put(S3Blobs(s3.new_prefix()), "a", DATA[:size_bytes])
    assert logins == [f"Basic {base64.b64encode(b'ada:p@ss').decode()}"] * 2


def test_every_write_asks_for_the_encryption_that_the_environment_names(s3, proxy, monkeypatch):
    kinds = []

    def noting(asked):
        kinds.append(asked.headers["x-amz-server-side-encryption"])
        return answering(403, "AccessDenied")(asked)

    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "AES256")
    proxy.misbehave(repeat(noting))
    for size_bytes in SIZES.values():
        with pytest.raises(Unavailable):
            put(blobs := S3Blobs(s3.new_prefix()), "a", DATA[:size_bytes])
    assert kinds == ["AES256"] * 3
    assert not blobs.takes_parts


def test_a_server_does_not_start_on_a_bucket_that_it_cannot_use(s3, tmp_path):
    for blobs, changed, words in [
        ("s3://no-such-bucket/x", {}, "does not exist"),
        (s3.new_prefix(), {"AWS_ACCESS_KEY_ID": "nobody"}, "correct AWS_ACCESS_KEY_ID"),
        (s3.new_prefix(), {"AWS_SECRET_ACCESS_KEY": "mistyped"}, "correct AWS_SECRET_ACCESS_KEY"),
    ]:
        said = refused(tmp_path, "--blobs", blobs, env={**os.environ, **changed})
        assert words in said.splitlines()[-1]
        assert "mistyped" not in said and s3.environment["AWS_SECRET_ACCESS_KEY"] not in said


def test_gc_frees_space_without_bulk_delete(s3, proxy, start_server):
    location = s3.new_prefix()
    proxy.misbehave(repeat(answering(501, "NotImplemented")), "POST", "?delete")
    with start_server("--blobs", location).connect() as loft:
        loft.delete(loft.save("t", noise(0, MIB)).ref)
        assert loft.gc(empty_trash=True).freed_bytes >= MIB
    assert list(S3Blobs(location).list("packs")) == []
    assert proxy.requests == []


@pytest.mark.parametrize("size_bytes", [MIB, 9 * MIB])
def test_an_upload_is_not_collected_while_the_bucket_is_slow_to_take_it(
    s3, proxy, start_server, size_bytes
):
    server, abandoned_counts = start_server("--blobs", s3.new_prefix(), "--upload-idle-s", 1), []

    def collecting_meanwhile(handler):
        data = handler.body()
        handler.body = lambda: data
        time.sleep(1.5)
        abandoned_counts.append(loft.gc().abandoned_upload_count)

    proxy.misbehave([collecting_meanwhile], "PUT")
    with server.connect(lane="grpc") as loft:
        assert same(loft.load(loft.save("t", noise(0, size_bytes))), noise(0, size_bytes))
    assert abandoned_counts == [0]


def test_a_job_keeps_its_checkpoints_while_an_admin_renews_the_key(s3, proxy, start_server, caplog):
    server = start_server("--blobs", s3.new_prefix())
    with server.connect(retry_s=0) as loft, server.connect() as job, job.trial("e", "t") as trial:
        loft.save("before", noise(0, MIB))
        proxy.misbehave(repeat(EXPIRED))
        for use in partial(loft.load, "before"), partial(loft.save, "t", noise(1, MIB)):
            with pytest.raises(tensorloft.Unavailable, match="key has expired; an admin must"):
                use()
        saves = [trial.save_async(noise(step, MIB), step) for step in (2, 3)]
        wait_for(lambda: "key has expired" in caplog.text)
        wait_for(lambda: b"blobs" in fetch(f"{server.http}/readyz")[1])
        assert fetch(f"{server.http}/readyz")[0] == 200  # Logins and scalars still work.
        server.stop()
        proxy.misbehave([])
        server.start()
        for step, save in enumerate(saves, 2):
            assert same(job.load(save.result(60)), noise(step, MIB))
    assert "key has expired" in server.log() and TOKEN not in server.log()
