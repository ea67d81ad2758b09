"""The `kubernetes` pool: a pod for each board, through the cluster's API server."""

import json
import logging
import math
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

import urllib3
from kubernetes import client, config

from tensorloft._core.errors import (
    AlreadyExists,
    InvalidInput,
    NotFound,
    TensorloftError,
    Unavailable,
)
from tensorloft_server.boards.pools.base import Phase, WorkerSpec, WorkerStatus
from tensorloft_server.boards.pools.pods import STORE_LABEL, WORKER_LABEL, Pods, pod_name, status_of
from tensorloft_server.runtime.context import Runtime

log = logging.getLogger(__name__)

_TIMEOUT_S: Final = 5
_LOG_INTERVAL_S: Final = 3.0
_LOG_LINES: Final = 1000
_CLOCK_SLACK_S: Final = 60
_UNVERIFIED: Final = re.compile(r"certificate verify failed: ([^(]*)")
# OpenSSL's words for what only VERIFY_X509_STRICT refuses.
_STRICT_ONLY: Final = re.compile("Key Identifier|key usage extension|not marked critical")


class _Untrusted(InvalidInput):
    """The API server's certificate is refused, which no waiting will change."""


@dataclass
class _LogPosition:
    """How much of a pod's log has been read, and when."""

    read_at: float = -math.inf
    stamp: str = ""
    """Of the last line returned. A kubelet's stamps have a fixed width, so they sort as text."""


class KubernetesPool:
    """A `Pool` that keeps nothing it needs in this process, so any replica can drive it."""

    name: Final = "kubernetes"
    local: Final = False

    def __init__(self, runtime: Runtime) -> None:
        self.capacity = runtime.settings.kubernetes_pool_size
        self._namespace = runtime.settings.kubernetes_namespace
        self._selector = f"{STORE_LABEL}={runtime.store.id}"
        self._pods = Pods(runtime.settings, runtime.store.id)
        configuration = _configuration()
        self._api = client.CoreV1Api(client.ApiClient(configuration))
        if runtime.settings.kubernetes_legacy_ca:
            # The client has no setting for this. urllib3 adds the CA and the client's certificate.
            pools = self._api.api_client.rest_client.pool_manager
            pools.connection_pool_kw["ssl_context"] = _lenient_tls(configuration)
        self._seen: dict[str, WorkerStatus] = {}
        self._logs: dict[str, _LogPosition] = {}
        try:  # A missing permission should stop the start.
            self.observe()
        except (Unavailable, _Untrusted) as error:
            log.warning("the server cannot start pods for boards at the moment: %s", error)

    def start(self, spec: WorkerSpec) -> None:
        with suppress(AlreadyExists):  # The reply to an earlier try was lost.
            _call(self._api.create_namespaced_pod, self._namespace, self._pods.manifest(spec))

    def observe(self) -> Mapping[str, WorkerStatus]:
        listing = _call(
            self._api.list_namespaced_pod, self._namespace, label_selector=self._selector
        )
        self._seen = {
            pod["metadata"]["labels"][WORKER_LABEL]: status_of(pod)
            for pod in json.loads(listing)["items"]
            if WORKER_LABEL in pod["metadata"]["labels"]
        }
        self._logs = {worker: self._logs.get(worker, _LogPosition()) for worker in self._seen}
        return self._seen

    def output(self, worker_id: str) -> Sequence[str]:
        position, now = self._logs.get(worker_id), time.monotonic()
        if position is None:
            return []
        has_failed = self._seen[worker_id].phase is Phase.FAILED
        if now - position.read_at < _LOG_INTERVAL_S and not has_failed:
            return []
        since_s = int(now - position.read_at) + _CLOCK_SLACK_S if position.stamp else None
        position.read_at = now
        try:
            text = _call(
                self._api.read_namespaced_pod_log,
                pod_name(worker_id),
                self._namespace,
                timestamps=True,
                since_seconds=since_s,
                tail_lines=_LOG_LINES,
            )
        except TensorloftError:
            return []  # It has not started, or its node is away; neither harms the board.
        stamped = [line.partition(" ") for line in text.rstrip("\n").split("\n")]
        lines = [line for stamp, _, line in stamped if stamp > position.stamp]
        position.stamp = max(position.stamp, stamped[-1][0])
        return lines

    def stop(self, worker_id: str) -> None:
        with suppress(NotFound):
            _call(self._api.delete_namespaced_pod, pod_name(worker_id), self._namespace)

    def close(self) -> None:
        self._api.api_client.close()


def _configuration() -> Any:
    configuration = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            config.load_kube_config(client_configuration=configuration)
    except config.ConfigException as error:
        raise InvalidInput(
            "--kubernetes-image needs a cluster; run the server inside a Kubernetes cluster, or "
            f"set KUBECONFIG ({error})"
        ) from None
    configuration.retries = 0  # The reconciler asks again, and has other boards to see to.
    return configuration


def _lenient_tls(configuration: Any) -> ssl.SSLContext:
    """Check the chain, the name and the dates, as kubectl does, but not the form of extensions."""
    context = urllib3.util.create_urllib3_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not configuration.verify_ssl:
        context.check_hostname = False
    elif not configuration.ssl_ca_cert:
        context.load_default_certs()
    return context


def _check_trust(failure: str) -> None:
    if not (unverified := _UNVERIFIED.search(failure)):
        return
    remedy = (
        "an admin must check the CA and the API server's name in the kubeconfig, and the system "
        "clock"
    )
    if _STRICT_ONLY.search(reason := unverified[1].strip()):
        remedy = (
            "the cluster's CA is too old for the strict X.509 checks of Python 3.13 and later; an "
            "admin must renew the CA, or start the server with --kubernetes-legacy-ca"
        )
    raise _Untrusted(f"the Kubernetes API server's certificate was rejected ({reason}): {remedy}")


def _call(method: Callable[..., Any], *arguments: object, **options: object) -> str:
    """Return the response's text. The client's own models cost more than the call does."""
    try:
        response = method(
            *arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_S
        )
        status, body = response.status, response.data
    except client.ApiException as error:
        status, body = error.status or 0, error.body or error.reason
    except (urllib3.exceptions.HTTPError, OSError) as error:
        _check_trust(str(error))
        raise Unavailable(f"the Kubernetes API server is unreachable ({error})") from None
    text = body.decode(errors="replace") if isinstance(body, bytes) else str(body)
    if 200 <= status < 300:
        return text
    with suppress(ValueError, KeyError, TypeError):
        text = json.loads(text)["message"]
    if status == 0:
        _check_trust(text)
    if status in (0, 429) or status >= 500:
        raise Unavailable(f"the Kubernetes API server is temporarily unavailable: {text}")
    kind = {404: NotFound, 409: AlreadyExists}.get(status, InvalidInput)
    raise kind(f"Kubernetes refused: {text}")
