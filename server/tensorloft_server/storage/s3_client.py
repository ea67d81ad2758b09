"""botocore's S3 client, as the `AWS_*` variables describe it and as every S3 service takes it."""

import base64
import os
import ssl
import time
from functools import partial
from typing import Any, Final, NamedTuple

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError

from tensorloft._core.errors import InvalidInput
from tensorloft._core.text import trimmed
from tensorloft_server.storage import s3_errors

_IDLE_CONNECTIONS: Final = 64


class Patience(NamedTuple):
    """How long a request to S3 is tried. The pauses between its tries are botocore's."""

    tries: int
    silence_s: float
    """A try that moves no bytes for this long has stalled."""
    total_s: float
    """A try that fails this long after the first did is the last."""


PATIENT: Final = Patience(tries=10, silence_s=30, total_s=60)
PROMPT: Final = Patience(tries=3, silence_s=5, total_s=1)


def variable(*names: str) -> str | None:
    """Return the first that is set. botocore would keep the line end of a Windows env file."""
    return next(filter(None, (trimmed(os.environ.get(name)) for name in names)), None)


def new_session() -> botocore.session.Session:
    """Return what clients share: the region, the authorities and the keys, or a role's."""
    session = botocore.session.Session(profile=(profile := variable("AWS_PROFILE")))
    if not profile:  # A person's own ~/.aws must not take the place of the machine's role.
        session.set_config_variable("config_file", os.devnull)
        session.set_config_variable("credentials_file", os.devnull)
    if region := variable("AWS_REGION", "AWS_DEFAULT_REGION") or (None if profile else "us-east-1"):
        session.set_config_variable("region", region)
    # Left alone, botocore trusts a list of its own, and not this machine's.
    if authorities := variable("AWS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile:
        session.set_config_variable("ca_bundle", authorities)
    key, secret = variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        session.set_credentials(key, secret, variable("AWS_SESSION_TOKEN"))
    return session


def new_client(
    session: botocore.session.Session, bucket: str, patience: Patience, endpoint: str | None = None
) -> Any:
    """Return a client for `endpoint`, or else for the one that the environment names."""
    endpoint = endpoint or variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    is_virtual = _is_true("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
    if endpoint:
        scheme, _, rest = endpoint.partition("://")
        if scheme.lower() not in ("http", "https"):
            raise InvalidInput(f"the S3 endpoint {endpoint!r} must begin with http:// or https://")
        endpoint = f"{scheme.lower()}://{rest.removeprefix(f'{bucket}.' * is_virtual)}"
    config = Config(
        signature_version="s3v4",  # For a URL, botocore would use version 2, which KMS refuses.
        s3={
            "addressing_style": "virtual" if is_virtual else "path",
            "payload_signing_enabled": False,  # A signed Content-MD5 covers every body.
        },
        # botocore's own checksums come as CRC trailers, which R2, B2, GCS and older Ceph refuse.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"mode": "standard", "total_max_attempts": patience.tries},
        connect_timeout=patience.silence_s,  # This one also holds while a body is sent.
        read_timeout=patience.silence_s,
        max_pool_connections=_IDLE_CONNECTIONS,
    )
    client: Any = session.create_client("s3", endpoint_url=endpoint, config=config)
    client.meta.events.register("response-received.s3", partial(_end_tries, patience.total_s))
    return client


class Encryption(NamedTuple):
    """The arguments that ask for server-side encryption."""

    of_new_objects: dict[str, Any]
    customer_key: dict[str, Any]
    """With SSE-C, every request for an object's bytes needs these. They must not reach clients."""

    @classmethod
    def from_environment(cls) -> "Encryption":
        kind = variable("AWS_SERVER_SIDE_ENCRYPTION")
        if kind == "sse-c":
            return cls._with_customer_key(variable("AWS_SSE_CUSTOMER_KEY_BASE64") or "")
        if kind not in (None, "AES256", "aws:kms", "aws:kms:dsse"):
            raise InvalidInput(
                f"AWS_SERVER_SIDE_ENCRYPTION is {kind!r}; "
                "use AES256, aws:kms, aws:kms:dsse or sse-c"
            )
        arguments = {
            "ServerSideEncryption": kind,
            "SSEKMSKeyId": kind and variable("AWS_SSE_KMS_KEY_ID"),
            "BucketKeyEnabled": kind and _is_true("AWS_SSE_BUCKET_KEY_ENABLED"),
        }
        return cls({name: value for name, value in arguments.items() if value}, {})

    @classmethod
    def _with_customer_key(cls, text: str) -> "Encryption":
        try:
            key = base64.b64decode(text, validate=True)
        except ValueError:
            key = b""
        if len(key) != 32:
            raise InvalidInput("sse-c needs a key of 32 bytes in AWS_SSE_CUSTOMER_KEY_BASE64")
        arguments = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
        return cls(arguments, arguments)


def _is_true(name: str) -> bool:
    return (variable(name) or "").lower() in ("1", "true", "yes", "on")


def _end_tries(
    total_s: float, context: dict[str, Any], exception: Any, parsed_response: Any, **_: Any
) -> None:
    """After each try, raise its failure where botocore would go on and should not."""
    if not exception and "Error" not in parsed_response:
        return
    failure = exception or ClientError(parsed_response, "S3")
    now = time.monotonic()
    if (
        now - context.setdefault("failed_at", now) > total_s
        or s3_errors.code_of(failure) == "ExpiredToken"  # A role's keys are renewed long before.
        # botocore would follow the bucket there, but go on signing clients' URLs for this region.
        or s3_errors.is_in_other_region(failure)
    ):
        raise failure
