"""What S3's failures mean, in words for the caller and for the log."""

import html
import re
from typing import Final

from tensorloft._core.errors import StorageFull, TensorloftError, Unavailable

_RESTART: Final = "and restart the server"
_LONGEST_SUMMARY: Final = 600
_ANSWER: Final = re.compile(r"status code|error response|redirect")
# What Ceph, MinIO and others answer when they have no room. Amazon's own S3 has no end.
_FULL: Final = re.compile(r"507 Insufficient Storage|Quota\w*Exceeded")
_CAUSES: Final = {
    r"/latest/(api/token|meta-data)|/credentials|REDACTED|token file": (
        "it has no keys, and cannot get a role's; an admin must give its pod, task or instance a "
        f"role, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY {_RESTART}"
    ),
    r"NoSuchBucket\b": "it does not exist; an admin must create it, or correct --blobs",
    r"PermanentRedirect|IllegalLocationConstraint|InvalidRegion|(?i:region.* wrong)"
    r"|incorrectly configured region": (
        f"it is in another region; an admin must set AWS_REGION to {{region}} {_RESTART}"
    ),
    r"ExpiredToken|TokenRefreshRequired": (
        "the server's key has expired; an admin must renew AWS_ACCESS_KEY_ID, "
        f"AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN {_RESTART}, or give it a role instead"
    ),
    r"InvalidToken": (
        "the session token is wrong or has expired; an admin must correct AWS_SESSION_TOKEN "
        f"{_RESTART}"
    ),
    r"InvalidAccessKeyId": (
        "the server's key is unknown, disabled or expired; an admin must correct "
        f"AWS_ACCESS_KEY_ID, or add the AWS_SESSION_TOKEN of a temporary key, {_RESTART}"
    ),
    r"SignatureDoesNotMatch": (
        f"the secret key is wrong; an admin must correct AWS_SECRET_ACCESS_KEY {_RESTART}"
    ),
    r"RequestTimeTooSkewed|Request has expired|Request is not valid yet": (
        "the server's clock is far from the bucket's; an admin must set it right, as with NTP"
    ),
    r"AccessDenied|403 Forbidden|401 Unauthorized": (
        "access is denied; an admin must grant {action} to the server's key or role"
    ),
    r"CERTIFICATE_VERIFY_FAILED": (
        "its certificate is not trusted; an admin must check the name in AWS_ENDPOINT_URL, and "
        f"name its authority in AWS_CA_BUNDLE, {_RESTART}"
    ),
    r"code: (5\d\d|429|408)|SlowDown|InternalError|RequestTimeout": (
        "it is failing or overloaded; try again later"
    ),
    _ANSWER.pattern: "it refuses the request; an admin will find its answer in the server's log",
}
"""By a pattern in the failure's text. The first that matches holds."""
_NO_ANSWER: Final = (
    "it does not answer; try again, and if that lasts an admin must check AWS_ENDPOINT_URL, "
    "AWS_REGION and the network"
)


def is_unanswered(error: Exception) -> bool:
    """Say whether the request failed without a response."""
    return not _ANSWER.search(str(error))


def explained(error: Exception, action: str) -> TensorloftError:
    """Return the error for a caller whose request needed the permission `action`.

    What only an admin can repair is `Unavailable` too, so that clients keep their saves meanwhile.
    """
    text = summary(error)
    if _FULL.search(text):
        return StorageFull(
            "the server's bucket is full; delete versions and run `tensorloft gc`, or add space"
        )
    if "InvalidCertificate" in str(error):  # Only obstore's dump says so.
        text = "CERTIFICATE_VERIFY_FAILED"
    cause = next((each for mark, each in _CAUSES.items() if re.search(mark, text)), _NO_ANSWER)
    region = re.search(r"(?:<Region>|expecting (?:'|&#39;|&apos;))([\w-]+)", str(error))
    cause = cause.format(action=action, region=region[1] if region else "the bucket's")
    return Unavailable(f"the server cannot use its bucket: {cause}")


def summary(error: Exception) -> str:
    """Return the request, the status, and S3's code and message, on one line.

    The rest is left out: obstore adds a dump of the Rust error, S3 may repeat the session token,
    and a URL's query may be a signature.
    """
    text, _, body = str(error).partition("\n\nDebug source:")[0].partition("<")
    fields = re.findall(r"<(?:Code|Message)>([^<]*)", f"<{body}")
    text = re.sub(r"\?\S*", "", text) + html.unescape(": ".join(fields))
    return " ".join(text.split())[:_LONGEST_SUMMARY]
