"""A board's pod: what is asked of Kubernetes, and what its answer means."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import yaml
from kubernetes.utils import parse_quantity

from tensorloft._core.errors import InvalidInput
from tensorloft._core.settings import Settings
from tensorloft_server.boards.pools.base import Phase, WorkerSpec, WorkerStatus
from tensorloft_server.runtime.endpoints import join_address

STORE_LABEL: Final = "tensorloft/store"
WORKER_LABEL: Final = "tensorloft/worker"
_PORT: Final = 7072
_USER_ID: Final = 10001  # The image's user.
_IDLE_CPU: Final = "50m"
_POD_IP: Final = "$(POD_IP)"
# A kubelet would try these for ever; a person who waits for a board should hear at once.
_FATAL_REASONS: Final = {
    "ErrImagePull": "its image could not be pulled",
    "ImagePullBackOff": "its image could not be pulled",
    "ErrImageNeverPull": "its image is not on the node",
    "InvalidImageName": "its image's name is not valid",
    "CreateContainerConfigError": "its container could not be configured",
    "CreateContainerError": "its container could not be created",
    "RunContainerError": "its container could not be started",
}


def pod_name(worker_id: str) -> str:
    return f"board-{worker_id}"


class Pods:
    """Makes the pods of one store. Raises `InvalidInput` if the settings describe none."""

    def __init__(self, settings: Settings, store_id: str) -> None:
        self._image = settings.kubernetes_image
        self._store_id = store_id
        self._extra_fields = _extra_spec_fields(settings.kubernetes_pod_spec)
        limits = {"cpu": settings.kubernetes_cpu, "memory": settings.kubernetes_memory}
        for name, quantity in limits.items():
            try:
                parse_quantity(quantity)
            except ValueError:
                raise InvalidInput(
                    f"--kubernetes-{name} is {quantity!r}; write a quantity such as 500m or 2Gi"
                ) from None
        requests = {**limits, "cpu": min(limits["cpu"], _IDLE_CPU, key=parse_quantity)}
        self._resources = {"limits": limits, "requests": requests}

    def manifest(self, spec: WorkerSpec) -> dict[str, Any]:
        # A kubelet expands $(NAME) in values, and they hold a user's flags: only ours may stay.
        own_address = f"address-of-{spec.id}"
        environment = [
            {"name": name, "value": value.replace("$", "$$").replace(own_address, _POD_IP)}
            for name, value in spec.environment(own_address, _PORT).items()
        ]
        container = {
            "name": "board",
            "image": self._image,
            "command": spec.command(),
            "env": [
                {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                *environment,
            ],
            "ports": [{"name": "board", "containerPort": _PORT}],
            "readinessProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 2},
            "resources": self._resources,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": True,
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
        }
        labels = {
            "app.kubernetes.io/name": "tensorloft",
            "app.kubernetes.io/component": "board",
            "tensorloft/board": spec.board_id,
            STORE_LABEL: self._store_id,
            WORKER_LABEL: spec.id,
        }
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": pod_name(spec.id), "labels": labels},
            "spec": {
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "securityContext": {
                    "runAsNonRoot": True,
                    "runAsUser": _USER_ID,
                    "runAsGroup": _USER_ID,
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "terminationGracePeriodSeconds": 2,
                **self._extra_fields,
                "restartPolicy": "Never",
                "containers": [container],
                "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "256Mi"}}],
            },
        }


def status_of(pod: Mapping[str, Any]) -> WorkerStatus:
    """Read a pod, as the API server's JSON has it."""
    node, status = pod["spec"].get("nodeName"), pod.get("status", {})
    place = f"pod {pod['metadata']['name']}{f' on {node}' if node else ''}"
    containers = {each["name"]: each for each in status.get("containerStatuses", ())}
    state = containers.get("board", {}).get("state", {})
    if failure := _failure(pod, state):
        return WorkerStatus(Phase.FAILED, place, detail=failure)
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    if conditions.get("Ready", {}).get("status") == "True" and status.get("podIP"):
        return WorkerStatus(Phase.READY, place, join_address(status["podIP"], _PORT))
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":  # An autoscaler may yet make room.
        detail = _with_cause("the pod cannot be scheduled yet", scheduled)
        return WorkerStatus(Phase.STARTING, place, detail=detail)
    return WorkerStatus(Phase.PULLING if "waiting" in state else Phase.STARTING, place)


def _failure(pod: Mapping[str, Any], state: Mapping[str, Any]) -> str:
    status, ended, waiting = (
        pod.get("status", {}),
        state.get("terminated"),
        state.get("waiting", {}),
    )
    if status.get("phase") == "Failed" and status.get("reason"):
        return _with_cause("Kubernetes ended the pod", status)
    if "deletionTimestamp" in pod["metadata"]:
        return "the pod was deleted"
    if ended and ended.get("reason") == "OOMKilled":
        return (
            "the pod ran out of memory (OOMKilled); the server's --kubernetes-memory option sets "
            "the limit"
        )
    if ended:
        return _with_cause(f"the pod exited with code {ended['exitCode']}", ended)
    if waiting.get("reason") in _FATAL_REASONS:
        return _with_cause(f"the pod cannot start: {_FATAL_REASONS[waiting['reason']]}", waiting)
    return "the pod has ended" if status.get("phase") in ("Failed", "Succeeded") else ""


def _with_cause(words: str, report: Mapping[str, Any]) -> str:
    cause = ": ".join(filter(None, (report.get("reason"), report.get("message", "").strip())))
    return f"{words} ({cause})" if cause else words


def _extra_spec_fields(path: Path | None) -> Mapping[str, Any]:
    try:
        fields = (yaml.safe_load(path.read_bytes()) if path else None) or {}
        if "\\xa0" in ascii(fields):
            raise yaml.YAMLError(
                "the file contains a no-break space; replace it with an ordinary space"
            )
    except yaml.YAMLError as error:
        raise InvalidInput(f"--kubernetes-pod-spec is not valid YAML: {error}") from None
    if not isinstance(fields, dict) or fields.keys() & {
        "containers",
        "restartPolicy",
        "spec",
        "volumes",
    }:
        raise InvalidInput(
            "--kubernetes-pod-spec must hold fields of a pod's spec, such as nodeSelector, but "
            "not containers, restartPolicy or volumes"
        )
    return fields
