"""A real Kubernetes API server on loopback, and the part of a kubelet that boards need."""

import json
import os
import re
import secrets
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

from tests.support import needs
from tests.support.server import wait_for
from tests.support.services import Service, fetch, free_port

NODE = "node-1"


class Etcd(Service):
    def __init__(self):
        program = needs.program("etcd")
        super().__init__()
        self.url, peer = (f"http://127.0.0.1:{port}" for port in (self.port, free_port()))
        self.command = [
            *(program, "--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", f"default={peer}", "--unsafe-no-fsync"),
        ]

    def answers(self):
        return fetch(f"{self.url}/health")[0] == 200


class ApiServer(Service):
    def __init__(self, etcd):
        program, self._kubectl = needs.program("kube-apiserver"), needs.program("kubectl")
        super().__init__()
        self.url, self._token = f"https://127.0.0.1:{self.port}", secrets.token_hex(16)
        self.authority = trustme.CA(key_type=trustme.KeyType.RSA)
        self.authority.cert_pem.write_to_path(self.folder / "ca.pem")
        self.certificate = self.authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
        self.certificate.private_key_and_cert_chain_pem.write_to_path(self.folder / "pair.pem")
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        self.command = [
            *(program, "--etcd-servers", etcd.url, "--secure-port", self.port),
            *("--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1"),
            *("--tls-cert-file", "pair.pem", "--tls-private-key-file", "pair.pem"),
            *("--token-auth-file", "tokens.csv", "--authorization-mode", "RBAC"),
            *("--service-account-key-file", "pair.pem", "--service-account-issuer", self.url),
            *("--service-account-signing-key-file", "pair.pem"),
            *("--service-cluster-ip-range", "10.0.0.0/24", "--endpoint-reconciler-type", "none"),
            # No controller runs here to give each namespace its default account.
            *("--disable-admission-plugins", "ServiceAccount"),
        ]
        self._admin = self.kubeconfig("admin", self._token)

    def answers(self):
        trust = ssl.create_default_context(cafile=self.folder / "ca.pem")
        return fetch(f"{self.url}/readyz", self._token, trust)[0] == 200

    def kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "ca.pem")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments, document=None, kubeconfig=None, check=True):
        """Run as the cluster's admin unless told otherwise, on the namespace of boards."""
        command = [self._kubectl, "--kubeconfig", kubeconfig or self._admin]
        command += [] if "--kustomize" in arguments else ["--namespace", "tensorloft-boards"]
        done = subprocess.run(
            [*command, "--cache-dir", self.folder / "cache", *arguments],
            input=json.dumps(document),
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def pods(self, selector=""):
        return json.loads(self.kubectl("get", "pods", "-l", selector, "-o", "json"))["items"]


def container_environment(container, pod_ip):
    """Resolve a container's `env` as a kubelet does: `$(NAME)` is a variable and `$$` is `$`."""
    resolved = {}
    for entry in container["env"]:
        if "valueFrom" in entry:
            assert entry["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
            resolved[entry["name"]] = pod_ip
        else:
            resolved[entry["name"]] = re.sub(
                r"\$\$|\$\((\w+)\)",
                lambda match: resolved.get(match[1], match[0]) if match[1] else "$",
                entry["value"],
            )
    return resolved


class Kubelet:
    """Runs a pod's own command and environment as a process, when a test tells it to."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._processes = {}
        self._output = {}
        self._listener = ThreadingHTTPServer(("127.0.0.1", 0), self._log_handler())
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        cluster.certificate.configure_cert(tls)
        self._listener.socket = tls.wrap_socket(self._listener.socket, server_side=True)
        threading.Thread(target=self._listener.serve_forever, daemon=True).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._listener.server_port}},
        }
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}, "status": status}
        cluster.kubectl("create", "-f", "-", document=node)

    def report(self, pod, **status):
        patch = json.dumps({"status": status})
        name = pod["metadata"]["name"]
        self._cluster.kubectl("patch", "pod", name, "--subresource=status", "--patch", patch)

    def report_container(self, pod, state, **status):
        container = {"name": "board", "image": "x", "imageID": "", "restartCount": 0}
        ready = "running" in state
        self.report(
            pod, containerStatuses=[{**container, "ready": ready, "state": state}], **status
        )

    def run(self, pod):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": NODE}}
        self._cluster.kubectl(
            "create", "-f", "-", document={"apiVersion": "v1", "kind": "Binding", **binding}
        )
        # Pods share a port, so each gets a loopback address of its own.
        address = f"127.{os.getpid() % 200 + 1}.{os.getpid() // 200 % 256}.{len(self._output) + 1}"
        path = {"PATH": str(Path(sys.executable).parent)}
        process = self._processes[name] = subprocess.Popen(
            container["command"],
            env={**path, **container_environment(container, address)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        lines = self._output[name] = []
        threading.Thread(target=_stamp, args=(process.stdout, lines), daemon=True).start()

        def listening():
            assert process.poll() is None, lines
            with socket.socket() as probe:
                port = container["readinessProbe"]["tcpSocket"]["port"]
                return probe.connect_ex((address, port)) == 0

        wait_for(listening)
        ready = [{"type": "Ready", "status": "True"}]
        self.report_container(
            pod, {"running": {}}, phase="Running", podIP=address, conditions=ready
        )

    def finish_deletion(self, pod):
        """Wait until someone has asked for the pod to go, then end it."""
        name = pod["metadata"]["name"]
        query = "get", "pod", name, "-o", "jsonpath={.metadata.deletionTimestamp}"
        wait_for(lambda: self._cluster.kubectl(*query), what="the pod's deletion")
        self._processes[name].terminate()
        self._processes[name].wait(60)
        self._cluster.kubectl("delete", "pod", name, "--force", "--grace-period=0")

    def close(self):
        self._listener.shutdown()
        self._listener.server_close()
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _log_handler(self):
        output = self._output

        class Logs(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(output.get(self.path.split("/")[3], ())).encode())

            def log_message(self, *arguments):
                pass

        return Logs


def _stamp(output, lines):
    with output:
        for line in output:
            lines.append(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z {line}")


@contextmanager
def running_cluster():
    """Yield an API server that has the shipped manifests."""
    with ExitStack() as stack:
        cluster = stack.enter_context(ApiServer(stack.enter_context(Etcd())))
        manifests = needs.ROOT / "deploy/kubernetes"
        cluster.kubectl("apply", "--kustomize", manifests, "--warnings-as-errors")
        yield cluster
