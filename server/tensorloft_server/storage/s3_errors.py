"""What S3's failures mean, in words for the caller and for the log."""

from typing import Any, Final

from botocore import exceptions
from botocore.parsers import ResponseParserError

from tensorloft._core.errors import StorageFull, TensorloftError, Unavailable

FAILURES: Final = (exceptions.BotoCoreError, exceptions.ClientError, ResponseParserError, OSError)
"""All that botocore raises for a request. An `OSError` is from the file of a role's token."""

_RESTART: Final = "and restart the server"
_LONGEST_SUMMARY: Final = 600
_MISSING: Final = ("404", "NoSuchKey", "NoSuchUpload", "InvalidPart", "EntityTooSmall")
_OTHER_REGION: Final = ("IllegalLocationConstraintException", "InvalidRegion")
# What Ceph and MinIO answer, beside 507, when they have no room. Amazon's own S3 has no end.
_FULL: Final = ("QuotaExceeded", "XMinioAdminBucketQuotaExceeded")
_UNANSWERED: Final = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)
_KEYLESS: Final = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    OSError,
)
_NO_KEYS: Final = (
    "the server has no AWS keys, and cannot get credentials from a role; an admin must give the "
    "server's pod, task or instance a role, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
    f"{_RESTART}"
)
_EXPIRED: Final = (
    "the server's key has expired; an admin must renew AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
    f"and AWS_SESSION_TOKEN {_RESTART}, or give the server a role instead"
)
_BUSY: Final = "the storage service is failing or overloaded; try again later"
_CAUSES: Final = {
    "NoSuchBucket": (
        "the bucket does not exist; an admin must create the bucket, or correct --blobs"
    ),
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": (
        "the session token is wrong or has expired; an admin must correct AWS_SESSION_TOKEN "
        f"{_RESTART}"
    ),
    "InvalidAccessKeyId": (
        "the server's key is unknown, disabled or expired; an admin must correct "
        f"AWS_ACCESS_KEY_ID, or add the AWS_SESSION_TOKEN of a temporary key, {_RESTART}"
    ),
    "SignatureDoesNotMatch": (
        f"the secret key is wrong; an admin must correct AWS_SECRET_ACCESS_KEY {_RESTART}"
    ),
    "RequestTimeTooSkewed": (
        "the server's clock is far from the bucket's; an admin must correct the clock, for example "
        "with NTP"
    ),
    "RequestTimeout": _BUSY,
    "InternalError": _BUSY,
    "SlowDown": _BUSY,
}
"""By S3's error code."""


def code_of(error: Exception) -> str:
    """Return S3's error code, or its status where it sent no code, or else nothing."""
    return str(_answer(error, "Error").get("Code", ""))


def is_missing(error: Exception) -> bool:
    """Say whether the object, the upload or one of its parts is not there."""
    return code_of(error) in _MISSING


def is_unanswered(error: Exception) -> bool:
    return isinstance(error, _UNANSWERED)


def is_keyless(error: Exception) -> bool:
    operation = getattr(error, "operation_name", "")
    return isinstance(error, _KEYLESS) or operation.startswith("AssumeRole")


def is_in_other_region(error: Exception) -> bool:
    is_misdirected = code_of(error) == "AuthorizationHeaderMalformed" and _region(error)
    return bool(is_misdirected) or _status(error) == 301 or code_of(error) in _OTHER_REGION


def explained(error: Exception, action: str) -> TensorloftError:
    """Return the error for a caller whose request needed the permission `action`.

    What only an admin can repair is `Unavailable` too, so that clients keep their saves meanwhile.
    """
    if _status(error) == 507 or code_of(error) in _FULL:
        return StorageFull(
            "the server's bucket is full; delete versions and run "
            "`tensorloft gc --empty-trash`, or add disk space"
        )
    return Unavailable(f"the server cannot use its bucket: {_cause(error, action)}")


def summary(error: Exception) -> str:
    """Return botocore's text on one line. Of S3's answer it has only the code and the message."""
    return " ".join(str(error).split())[:_LONGEST_SUMMARY]


def _cause(error: Exception, action: str) -> str:
    if isinstance(error, exceptions.SSLError):
        return (
            "the endpoint's certificate is not trusted; an admin must check the host name in "
            f"AWS_ENDPOINT_URL, set AWS_CA_BUNDLE to the certificate's authority, {_RESTART}"
        )
    if is_unanswered(error):
        return (
            "the bucket is unreachable; try again, and if the problem persists an admin must check "
            "AWS_ENDPOINT_URL, AWS_REGION and the network"
        )
    if is_keyless(error):
        return _NO_KEYS
    if is_in_other_region(error):
        region = _region(error) or "the bucket's"
        return (
            f"the bucket is in another region; an admin must set AWS_REGION to {region} {_RESTART}"
        )
    if cause := _CAUSES.get(code_of(error)):
        return cause
    if (status := _status(error)) in (401, 403):
        return f"access is denied; an admin must grant {action} to the server's key or role"
    if status in (408, 429) or status >= 500:
        return _BUSY
    return (
        "the bucket refused the request; an admin can find the bucket's response in the server's "
        "log"
    )


def _answer(error: Exception, part: str) -> dict[str, Any]:
    response: Any = error.response if isinstance(error, exceptions.ClientError) else {}
    return dict(response.get(part, {}))


def _status(error: Exception) -> int:
    return int(_answer(error, "ResponseMetadata").get("HTTPStatusCode", 0))


def _region(error: Exception) -> str:
    headers = _answer(error, "ResponseMetadata").get("HTTPHeaders", {})
    return str(_answer(error, "Error").get("Region") or headers.get("x-amz-bucket-region", ""))
