"""What the server counts, for Prometheus. No label holds anything that a caller chose."""

import logging
from typing import Final

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

log = logging.getLogger(__name__)

disable_created_metrics()  # type: ignore[no-untyped-call]

REQUESTS: Final = Counter(
    "tensorloft_requests", "Requests that have ended.", ["listener", "method", "outcome"]
)
REQUEST_SECONDS: Final = Histogram(
    "tensorloft_request_seconds",
    "How long requests took.",
    ["listener", "method"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
)
OPEN_CALLS: Final = Gauge("tensorloft_open_calls", "gRPC calls in progress.", ["kind"])
GRPC_BYTES: Final = Counter("tensorloft_grpc_bytes", "Bytes of gRPC messages.", ["direction"])
READY: Final = Gauge("tensorloft_ready", "Whether the last probe succeeded.", ["part"])
FREE_BYTES: Final = Gauge("tensorloft_free_bytes", "Free disk space in the blob folder; NaN on S3.")

# What an operator wants to see without asking for every request.
_NOTABLE: Final = {"PERMISSION_DENIED", "QUOTA_EXCEEDED", "STORAGE_FULL", "CORRUPT_DATA", "STALLED"}


def record_request(listener: str, method: str, outcome: str, duration_s: float) -> None:
    """Count and log a request that has ended."""
    REQUESTS.labels(listener, method, outcome).inc()
    REQUEST_SECONDS.labels(listener, method).observe(duration_s)
    level = logging.INFO if outcome in _NOTABLE else logging.DEBUG
    if log.isEnabledFor(level):
        duration_ms = round(duration_s * 1e3, 1)
        fields = {"method": method, "outcome": outcome, "duration_ms": duration_ms}
        log.log(level, "%s %s in %s ms", method, outcome, duration_ms, extra={"fields": fields})
