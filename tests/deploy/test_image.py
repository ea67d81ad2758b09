"""The Dockerfile's image, built by `make image` and run by Buildah, which needs no engine.

Buildah runs it in a chroot, on this machine's network. `scripts/image_base.sh` provides its base.
"""

import json
import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

import tensorloft
from tests.deploy.usage import use_everything
from tests.support import needs
from tests.support.server import wait_for

STORAGE = needs.ROOT / ".tools/containers/storage.conf"
USER_ID = 10001
LOOPBACK = ("TENSORLOFT_HOST=127.0.0.1", "TENSORLOFT_PORT=0", "TENSORLOFT_HTTP_PORT=0")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, cwd=needs.ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Container:
    """A container of an image, which keeps its volume from one command to the next."""

    def __init__(self, image):
        self.name = run("buildah", "from", "--pull-never", image)
        self.config = json.loads(run("buildah", "inspect", self.name))["Docker"]["config"]
        self.prefix = "buildah", "run", *(f"--env={each}" for each in LOOPBACK), self.name, "--"

    def run(self, *command):
        return run(*self.prefix, *command)

    def is_healthy(self):
        kind, *check = self.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return subprocess.run([*self.prefix, *check], capture_output=True).returncode == 0

    @contextmanager
    def serving(self, log_path):
        """Run the image's own command, and at the end of the block stop it as an engine does."""
        command = [*self.prefix, *self.config["Entrypoint"], *self.config["Cmd"]]
        with log_path.open("wb") as log:
            buildah = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_for(lambda: buildah.poll() is not None or self.is_healthy(), 120, "its health")
            assert buildah.poll() is None, log_path.read_text()
            [process] = [e for e in buildah.children(recursive=True) if e.name() == "tensorloft"]
            told = json.loads(self.run("cat", "/data/connection.json"))
            yield SimpleNamespace(
                **told,
                process=process,
                connect=lambda **more: tensorloft.connect(told["address"], told["token"], **more),
            )
            family = [process, *process.children(recursive=True)]
            process.terminate()
            assert buildah.wait(60) == 0, log_path.read_text()
            assert psutil.wait_procs(family, 60)[1] == []
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*buildah.children(recursive=True), buildah]:
                    each.kill()
        assert "stopped" in log_path.read_text() and "Traceback" not in log_path.read_text()


@pytest.fixture
def container(monkeypatch):
    needs.program("buildah")
    if not STORAGE.exists():
        needs.missing("the image has no base; run scripts/image_base.sh")
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(STORAGE))
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")
    image = f"tensorloft-{uuid.uuid4().hex[:8]}"
    with ExitStack() as made:
        run(needs.program("make"), "image", "ENGINE=buildah", f"IMAGE={image}", "ARGS=--pull-never")
        made.callback(run, "buildah", "rmi", image)
        container = Container(image)
        made.callback(run, "buildah", "rm", container.name)
        yield container


@pytest.mark.timeout(600)
def test_the_image_serves_as_its_own_user_and_keeps_its_data_over_a_clean_stop(container, tmp_path):
    assert "TENSORLOFT_HOST=0.0.0.0" in container.config["Env"]
    assert set(container.config["ExposedPorts"]) == {"7070/tcp", "7071/tcp"}
    assert not container.is_healthy()

    with container.serving(tmp_path / "first.log") as server:
        ref, _ = use_everything(server)
        assert "model" in container.run("tensorloft", "ls")
        if os.geteuid() == 0:  # Otherwise the container's ids stand for others on this machine.
            family = [server.process, *server.process.children(recursive=True)]
            assert {each.uids().effective for each in family} == {USER_ID}
    assert container.run("stat", "--format=%u", "/data/catalog.sqlite") == str(USER_ID)
    assert not container.is_healthy()

    with container.serving(tmp_path / "second.log") as server, server.connect() as loft:
        assert loft.load(ref)["b"].tobytes() == b"abcd"
        assert loft.fsck(deep=True) == []
