"""The server's own requests, to a bucket that is busy, slow, limited or wrongly set up."""

import base64
import hashlib
import http.client
import json
import os
import random
import ssl
import time
from contextlib import closing
from functools import partial
from itertools import repeat
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import botocore.session
import pytest
import trustme

import tensorloft
from tensorloft import InvalidInput, StorageFull, Unavailable
from tensorloft._core.limits import GIB, MIB
from tensorloft_server.storage.blobs import promptly
from tensorloft_server.storage.s3 import S3Blobs
from tensorloft_server.storage.s3_client import PATIENT, PROMPT
from tests.deploy import bucket_proxy as faults
from tests.deploy.bucket_proxy import PASSING_FAULTS, SLOW_DOWN, BucketProxy, answering
from tests.deploy.usage import refused
from tests.support.relay import Relay
from tests.support.server import wait_for
from tests.support.services import fetch, free_port
from tests.support.trees import noise, same

DATA = random.Random(0).randbytes(8 * MIB + 5)
SIZES = {"small": 10, "one request": MIB, "parts": len(DATA)}
TOKEN = "the-session-token"
EXPIRED = answering(
    400, "ExpiredToken", "The provided token has expired.", f"<Token-0>{TOKEN}</Token-0>"
)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None))


@pytest.fixture
def proxy(s3, monkeypatch):
    with BucketProxy(s3) as own:
        monkeypatch.setenv("AWS_ENDPOINT_URL", own.url)
        yield own


@pytest.fixture
def connect(s3, proxy):
    def connect(**changes):
        blobs = S3Blobs(s3.new_prefix(), patience=PATIENT._replace(**changes))
        put(blobs, "first", b"1")
        return blobs

    return connect


@pytest.fixture
def role(s3, proxy, monkeypatch, tmp_path):
    """A pod's credentials agent on loopback, with temporary keys, in place of the lasting ones."""
    sts = botocore.session.Session().create_client("sts", "us-east-1", endpoint_url=s3.endpoint)
    keys = sts.assume_role(RoleArn="arn:minio:iam:::role/tests", RoleSessionName="tests")
    keys = {**keys["Credentials"], "Expiration": "2999-01-01T00:00:00Z"}
    document = json.dumps({**keys, "Token": keys["SessionToken"]}).encode()
    with BucketProxy(s3) as agent:
        agent.misbehave(repeat(lambda asked: not asked.reply(200, document, {})))
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{agent.url}/v1/credentials")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        yield agent


def put(blobs, key, data):
    with blobs.create(key, len(data)) as writer:
        writer.write(data)


def whole(blobs, key):
    return b"".join(blobs.read(key, 0, GIB, MIB))


def send(url, data, headers):
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as link:
        link.request("PUT", f"{parts.path}?{parts.query}", data, headers)
        response = link.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize(
    ("size", "method", "target"),
    [
        ("small", "PUT", ""),
        ("one request", "PUT", ""),
        ("parts", "POST", "?uploads"),
        ("parts", "PUT", "partNumber=2"),
        ("parts", "POST", "uploadId="),
        ("small", "GET", ""),
    ],
)
def test_a_request_has_ten_tries(proxy, connect, size, method, target):
    blobs, data = connect(), DATA[: SIZES[size]]
    proxy.misbehave(PASSING_FAULTS, method, target)
    put(blobs, "a", data)
    assert whole(blobs, "a") == data
    assert len(proxy.requests) == 10

    proxy.misbehave(repeat(SLOW_DOWN), method, target)
    with pytest.raises(Unavailable, match="overloaded; try again"):
        put(blobs, "b", data)
        whole(blobs, "b")
    assert len(proxy.requests) == 10


def test_the_tries_end_when_their_time_is_up(proxy, connect):
    blobs = connect(total_s=0)
    proxy.misbehave(repeat(SLOW_DOWN))
    with pytest.raises(Unavailable, match="overloaded"):
        whole(blobs, "first")
    assert len(proxy.requests) == 2


def test_an_upload_ends_in_spite_of_a_lost_reply_or_an_error_after_200(proxy, connect):
    blobs = connect()
    proxy.misbehave([answering(200, "InternalError"), faults.losing_the_reply], "POST", "uploadId")
    put(blobs, "a", DATA)
    assert whole(blobs, "a") == DATA
    assert len(proxy.requests) == 3


@pytest.mark.parametrize("size", SIZES)
def test_the_bucket_refuses_bytes_that_were_damaged_on_their_way(proxy, connect, size):
    def damaging(handler):
        data = handler.body()
        data[0] ^= 1
        handler.body = lambda: data

    blobs = connect()
    proxy.misbehave(repeat(damaging), "PUT")
    with pytest.raises(Unavailable):
        put(blobs, "a", DATA[: SIZES[size]])
    assert [each.key for each in blobs.list("")] == ["first"]


def test_the_tests_bucket_refuses_an_unsigned_header_as_amazon_does(s3):
    blobs, md5 = S3Blobs(s3.new_prefix()), hashlib.md5(b"1").digest()
    checked = {"Content-MD5": base64.b64encode(md5).decode()}
    unsigned = blobs._sign("put_object", blobs._object("a"), 60)
    status, answer = send(unsigned, b"1", checked)
    assert status == 403 and b"HeadersNotSigned: content-md5" in answer
    assert send(blobs.part_url("a", blobs.begin_parts("a"), 0, md5, 60), b"1", checked)[0] == 200


def test_a_url_for_amazon_is_regional_and_signs_the_md5(s3, monkeypatch):
    """Signing sends nothing."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    url = urlsplit(S3Blobs("s3://my-bucket/loft").part_url("a", "id", 0, bytes(16), 60))
    assert (url.hostname, url.path) == ("s3.eu-west-1.amazonaws.com", "/my-bucket/loft/a")
    query = parse_qs(url.query)
    assert query["X-Amz-SignedHeaders"] == ["content-md5;host"]
    assert "/eu-west-1/s3/" in query["X-Amz-Credential"][0]
    assert "checksum" not in url.query.lower()


def test_the_start_a_probe_and_calls_during_an_outage_are_prompt(s3, proxy):
    def tries(fault):
        proxy.misbehave(repeat(fault))
        with pytest.raises(Unavailable):
            whole(blobs, "a")
        return len(proxy.requests)

    blobs = S3Blobs(s3.new_prefix())
    assert tries(SLOW_DOWN) == PROMPT.tries
    with promptly():
        assert tries(SLOW_DOWN) == PROMPT.tries
    assert tries(faults.resetting) == 10
    assert tries(faults.resetting) == PROMPT.tries
    proxy.misbehave([])
    put(blobs, "a", b"1")
    assert tries(SLOW_DOWN) == 10


def test_a_slow_transfer_is_left_to_finish(proxy, connect):
    blobs = connect(silence_s=2)
    proxy.misbehave([faults.moving_at(3 * MIB)], "PUT")
    put(blobs, "a", DATA[: 8 * MIB])
    assert len(proxy.requests) == 1
    proxy.misbehave([faults.moving_at(3 * MIB)], "GET")
    assert whole(blobs, "a") == DATA[: 8 * MIB]
    assert [each.range for each in proxy.requests].count(f"bytes=0-{8 * MIB - 1}") == 1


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


def test_a_server_without_keys_or_a_role_says_so(s3, role, monkeypatch, tmp_path):
    role.misbehave(repeat(answering(404)))
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    with pytest.raises(Unavailable, match="no AWS keys, and cannot get credentials from a role"):
        S3Blobs(s3.new_prefix())

    monkeypatch.delenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    key, secret = (s3.environment[f"AWS_{each}"] for each in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"))
    keys = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
    (tmp_path / "credentials").write_text(keys)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    blobs = S3Blobs(s3.new_prefix())
    for use in partial(whole, blobs, "a"), partial(blobs.signed_url, "a", 60):
        with pytest.raises(
            Unavailable, match="no AWS keys, and cannot get credentials from a role"
        ):
            use()
    monkeypatch.setenv("AWS_PROFILE", "default")
    put(blobs := S3Blobs(s3.new_prefix()), "a", b"1")
    assert whole(blobs, "a") == b"1"


def test_saves_go_straight_to_the_bucket_with_a_role_and_under_kms(
    s3, proxy, role, start_server, monkeypatch
):
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms")
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", s3.kms_key)
    location = s3.new_prefix()
    server, tree = start_server("--blobs", location), [noise(0, 9 * MIB), noise(1, 2 * MIB)]
    with Relay(server) as relay, relay.connect(lane="auto") as loft:
        assert same(loft.load(loft.save("t", tree)), tree)
        assert relay.moved_bytes < 100_000
        assert loft.fsck(deep=True) == []
    blobs = S3Blobs(location)
    heads = [blobs._client.head_object(**blobs._object(each.key)) for each in blobs.list("")]
    assert [each["ServerSideEncryption"] for each in heads] == ["aws:kms"] * 3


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
    "grant s3:(Get|Put)Object": answering(403, "AccessDenied", "Access Denied"),
    "correct AWS_SECRET_ACCESS_KEY": answering(
        403,
        "SignatureDoesNotMatch",
        more=f"<CanonicalRequest>x-amz-security-token:{TOKEN}</CanonicalRequest>",
    ),
    "response in the server's log": answering(400, "InvalidRequest", "Something else"),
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
    with pytest.raises(Unavailable, match=r"is unreachable.*AWS_ENDPOINT_URL"):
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
            put(S3Blobs(s3.new_prefix()), "a", DATA[:size_bytes])
    assert kinds == ["AES256"] * 3

    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "kms")
    with pytest.raises(InvalidInput, match="use AES256, aws:kms"):
        S3Blobs(s3.new_prefix())


def test_a_customers_key_goes_with_every_request_and_to_no_client(s3, proxy, monkeypatch):
    keys, key = [], base64.b64encode(bytes(range(32))).decode()

    def noting(asked):
        """It answers by itself, since MinIO takes such a key only over TLS."""
        keys.append(asked.headers["x-amz-server-side-encryption-customer-key"])
        data = b"<Result><UploadId>1</UploadId></Result>"
        asked.body()
        is_head = asked.command == "HEAD"
        length = {"Content-Length": len(DATA)} if is_head else {}
        asked.reply(200, b"" if is_head else data, {"ETag": "1", **length})
        return True

    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "sse-c")
    monkeypatch.setenv("AWS_SSE_CUSTOMER_KEY_BASE64", key)
    proxy.misbehave(repeat(noting))
    put(blobs := S3Blobs(s3.new_prefix()), "a", DATA)
    whole(blobs, "a")
    assert keys == [key] * 6
    assert not blobs.takes_parts and "customer" not in blobs.signed_url("a", 60).lower()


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
    server, abandoned_counts = start_server("--blobs", s3.new_prefix(), "--upload-idle-s", 3), []

    def collecting_meanwhile(handler):
        data = handler.body()
        handler.body = lambda: data
        time.sleep(4)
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
