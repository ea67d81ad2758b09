"""The `kubernetes` pool against a real API server, under the shipped manifests."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import pytest

import tensorloft
from tensorloft._core.settings import Settings
from tensorloft.proto.determined.task.v1 import task_pb2
from tensorloft_server.boards.pools.pods import WORKER_LABEL, Pods
from tests.deploy.cluster import NODE, Kubelet, container_environment, running_cluster
from tests.deploy.usage import LOSSES, curve, log_losses, refused
from tests.support.server import ServerProcess, wait_for
from tests.support.services import fetch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as api_server:
        yield api_server


@pytest.fixture(scope="module")
def kubelet(cluster):
    with closing(Kubelet(cluster)) as played:
        yield played


@pytest.fixture(scope="module")
def account(cluster):
    """The kubeconfig of the server's service account."""
    token = cluster.kubectl("create", "token", "tensorloft", "--namespace", "tensorloft")
    return cluster.kubeconfig("server", token.strip())


@pytest.fixture(scope="module")
def server(cluster, account, postgres, s3, tmp_path_factory, private_home):
    """The Deployment's own command and environment, with the secret that the docs describe."""
    query = "get", "deployment", "tensorloft", "--namespace", "tensorloft", "-o", "json"
    (container,) = json.loads(cluster.kubectl(*query))["spec"]["template"]["spec"]["containers"]
    program, verb = container["command"]
    assert verb == "serve"
    folder = tmp_path_factory.mktemp("kubernetes")
    (folder / "pod.yaml").write_text("nodeSelector:\n  disk: fast\n", "utf-8-sig", newline="\r\n")
    environment = {
        **container_environment(container, "127.0.0.1"),
        "TENSORLOFT_DATABASE": postgres.new_database(),
        "TENSORLOFT_BLOBS": s3.new_prefix(),
        "TENSORLOFT_KUBERNETES_POD_SPEC": str(folder / "pod.yaml"),
        "TENSORLOFT_DRAIN_S": "0",
        "KUBECONFIG": str(account),
    }
    command = [Path(sys.executable).with_name(program)]
    with ServerProcess(folder / "data", env=environment, command=command) as own:
        yield own
    assert "Traceback" not in own.log(), own.log()


@pytest.fixture
def launch(loft, cluster):
    def launch(**options):
        trial_ids = [log_losses(loft).id]
        board = loft.boards.launch(trial_ids=trial_ids, pool="kubernetes", wait=False, **options)
        return board, wait_for(lambda: cluster.pods(f"tensorloft/board={board.id}"))[0]

    return launch


def reaching(loft, board, state):
    wanted = task_pb2.State.Value(f"STATE_{state}")
    wait_for(lambda: loft.boards.get(board.id).state == wanted, what=state)
    return loft.boards.get(board.id)


def log_of(loft, board):
    return "\n".join(line.text for line in loft.boards.logs(board.id))


def test_a_board_goes_from_launch_through_curves_to_kill(server, loft, cluster, kubelet, launch):
    title = "$(POD_IP) costs $$5"
    board, pod = launch(tensorboard_args=["--window_title", title])
    (container,) = pod["spec"]["containers"]
    assert pod["spec"]["securityContext"]["runAsNonRoot"]
    assert pod["spec"]["nodeSelector"] == {"disk": "fast"}
    assert not pod["spec"]["automountServiceAccountToken"]
    assert container["resources"]["limits"] == {"cpu": "1", "memory": "1Gi"}
    assert server.token not in json.dumps(pod)

    kubelet.report_container(pod, {"waiting": {"reason": "ContainerCreating"}})
    reaching(loft, board, "PULLING")
    kubelet.run(pod)
    reaching(loft, board, "RUNNING")
    assert curve(server.http, server.token, board) == LOSSES
    _, environment = fetch(f"{server.http}{board.service_address}data/environment", server.token)
    assert json.loads(environment)["window_title"] == title
    (running,) = cluster.pods(f"tensorloft/board={board.id}")
    direct = f"http://{running['status']['podIP']}:{container['ports'][0]['containerPort']}"
    assert fetch(f"{direct}/data/runs")[0] in (401, 403)
    wait_for(lambda: "TensorBoard is ready" in log_of(loft, board))
    assert NODE in log_of(loft, board)

    server.restart()  # The pod is not the server's child, and is found again.
    assert wait_for(lambda: curve(server.http, server.token, board)) == LOSSES
    loft.boards.kill(board.id)
    kubelet.finish_deletion(pod)
    assert "kill" in reaching(loft, board, "TERMINATED").exit_status
    assert cluster.pods() == []


def test_a_new_release_never_runs_beside_old_replicas(cluster):
    query = "get", "deployment", "tensorloft", "--namespace", "tensorloft", "-o", "json"
    assert json.loads(cluster.kubectl(*query))["spec"]["strategy"] == {"type": "Recreate"}


def test_an_idle_board_loses_its_pod(loft, kubelet, launch):
    board, pod = launch(idle_timeout_s=1)
    kubelet.run(pod)
    kubelet.finish_deletion(pod)
    assert "idle" in reaching(loft, board, "TERMINATED").exit_status


@pytest.mark.parametrize(
    ("state", "status", "words"),
    [
        ({"waiting": {"reason": "ErrImagePull", "message": "no such tag"}}, {}, "no such tag"),
        ({"terminated": {"reason": "OOMKilled", "exitCode": 137}}, {}, "ran out of memory"),
        ({"terminated": {"exitCode": 3, "message": "bad luck\n"}}, {}, "code 3 (bad luck)"),
        ({}, {"phase": "Failed", "reason": "Evicted", "message": "no disk"}, "Evicted: no disk"),
    ],
)
def test_a_failed_pod_gives_its_reason(loft, cluster, kubelet, launch, state, status, words):
    board, pod = launch()
    kubelet.report_container(pod, state, **status)
    assert words in reaching(loft, board, "TERMINATED").exit_status
    wait_for(lambda: cluster.pods() == [])


def test_a_pod_that_fits_nowhere_says_why_and_one_that_is_removed_ends_its_board(
    loft, cluster, kubelet, launch
):
    board, pod = launch()
    why = {"reason": "Unschedulable", "message": "0/3 nodes: Insufficient memory"}
    kubelet.report(pod, conditions=[{"type": "PodScheduled", "status": "False", **why}])
    wait_for(lambda: why["message"] in log_of(loft, board))
    cluster.kubectl("delete", "pod", pod["metadata"]["name"])
    assert reaching(loft, board, "TERMINATED").exit_status


def test_a_refusal_by_the_cluster_is_told_to_the_user(loft, cluster):
    cluster.kubectl("create", "quota", "none", "--hard", "pods=0")
    usage = json.dumps({"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}})
    cluster.kubectl("patch", "quota", "none", "--subresource=status", "--patch", usage)
    try:
        with pytest.raises(tensorloft.TensorloftError, match="exceeded quota"):
            loft.boards.launch(trial_ids=[log_losses(loft).id], pool="kubernetes")
    finally:
        cluster.kubectl("delete", "quota", "none")


def test_orphans_are_collected_but_another_stores_pods_are_not(loft, cluster, launch):
    board, pod = launch()
    for name, changed in ("orphan", {}), ("stranger", {"tensorloft/store": "other"}):
        labels = {**pod["metadata"]["labels"], WORKER_LABEL: name, **changed}
        copy = {**pod, "metadata": {"name": f"board-{name}", "labels": labels}}
        cluster.kubectl("create", "-f", "-", document=copy)
    loft.boards.kill(board.id)
    wait_for(lambda: [each["metadata"]["name"] for each in cluster.pods()] == ["board-stranger"])
    cluster.kubectl("delete", "pod", "board-stranger")


@pytest.mark.parametrize(
    "question",
    [
        "get secrets",
        "create pods --subresource=exec",
        "patch pods",
        "create pods --namespace=tensorloft",
        "list pods --all-namespaces",
    ],
)
def test_the_server_may_do_no_more_than_it_needs(cluster, account, question):
    answer = cluster.kubectl("auth", "can-i", *question.split(), kubeconfig=account, check=False)
    assert answer.strip() == "no"


def test_a_server_without_a_cluster_or_its_role_does_not_start(account, tmp_path):
    elsewhere = "--kubernetes-image", "tensorloft", "--kubernetes-namespace", "default"
    for config, words in (account, "cannot list"), (tmp_path / "none", "needs a cluster"):
        assert words in refused(tmp_path, *elsewhere, env={**os.environ, "KUBECONFIG": str(config)})


def test_settings_that_describe_no_pod_are_refused(tmp_path):
    with pytest.raises(tensorloft.InvalidInput, match="--kubernetes-memory"):
        Pods(Settings(kubernetes_memory="2 GB"), "store")
    for text in "containers: []", "- a list", "a: [", "nodeSelector:\n  pool:\xa0boards":
        (tmp_path / "pod.yaml").write_text(text)
        with pytest.raises(tensorloft.InvalidInput, match="--kubernetes-pod-spec"):
            Pods(Settings(kubernetes_pod_spec=tmp_path / "pod.yaml"), "store")
