"""Tensorloft outside the checkout: from a git URL, and by the Dockerfile and the Compose file.

No container engine is used. The files' own commands run as plain processes, with their paths,
hosts and ports moved to a folder of the test's and to loopback.
"""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.deploy.usage import LOSSES, curve, use_everything
from tests.support import needs
from tests.support.server import ServerProcess, wait_for
from tests.support.services import Postgres, Service, free_port

SECRETS = {"POSTGRES_PASSWORD": "for-the-database", "S3_SECRET_KEY": "for-the-bucket"}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def instructions():
    text = (needs.ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE)


def compose(*arguments, secrets=SECRETS):
    command = [needs.program("docker-compose"), "--env-file", os.devnull, *arguments]
    environment = {"PATH": os.environ["PATH"], **secrets}
    return subprocess.run(command, cwd=needs.ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Run the Dockerfile's build stage, and return the folder that the image has as /app."""
    root = tmp_path_factory.mktemp("image")
    (root / "src").mkdir()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # The stage's ENV would only compile and download everything afresh.
    environment = {**os.environ, "PATH": path, "UV_SYSTEM_CERTS": "1"}
    sent = re.findall("^!(.*)", (needs.ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for verb, rest in instructions()[1:]:
        if verb == "FROM":
            break
        if verb == "RUN":
            moved = re.sub(r"(?<!\S)/(?=src|app)", f"{root}/", rest)
            run("sh", "-c", moved, cwd=root / "src", env=environment)
        if verb == "COPY":
            *sources, target = rest.split()
            (root / "src" / target).mkdir(exist_ok=True)
            for source in sources:
                assert source.partition("/")[0] in sent
                if (needs.ROOT / source).is_dir():
                    shutil.copytree(needs.ROOT / source, root / "src" / target, dirs_exist_ok=True)
                else:
                    shutil.copy(needs.ROOT / source, root / "src" / target)
    (root / "src").rename(root / "left-behind")
    yield root / "app"
    shutil.rmtree(root)


class ComposeS3(Service):
    """The Compose file's SeaweedFS."""

    def __init__(self, services):
        program = needs.program("weed")
        super().__init__()
        self._services, self._master_port = services, free_port()
        ports = {
            f"{part}.port{protocol}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for protocol in ("", ".grpc")
        }
        ports |= {"master.port": self._master_port, "s3.port": self.port}
        self._master = f"127.0.0.1:{self._master_port}.{ports['master.port.grpc']}"
        self.command = [
            program,
            *services["s3"]["command"],
            *(f"-{name}={port}" for name, port in ports.items()),
            *(f"-dir={self.folder}", "-s3.ip.bind=127.0.0.1"),
        ]
        self.options["env"] = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            **services["s3"]["environment"],
        }

    def answers(self):
        check = [
            each.replace("8333", str(self.port)) for each in health_check(self._services["s3"])
        ]
        return subprocess.run(check, **self.options).returncode == 0

    def make_bucket(self):
        job = self._services["bucket"]
        script = job["command"][0].replace("127.0.0.1:9333", self._master)
        return run(*job["entrypoint"], script, cwd=self.folder, timeout=120, **self.options)

    def __exit__(self, *exception):
        super().__exit__()
        for port in re.findall(r"port(?:\.grpc)?=(\d{4,})", " ".join(self.command)):
            for socket in glob.glob(f"/tmp/seaweedfs-*-{port}.sock"):
                os.unlink(socket)


def health_check(service):
    kind, *command = service["healthcheck"]["test"]
    assert kind == "CMD"
    return command


def test_the_dockerfile_and_the_workflow_pass_their_linters():
    run(needs.program("hadolint"), "Dockerfile", cwd=needs.ROOT)
    run(needs.program("actionlint"), ".github/workflows/ci.yml", cwd=needs.ROOT)
    assert dict(instructions())["USER"] == "10001:10001"


def test_compose_has_no_built_in_password_and_publishes_on_loopback():
    for name in SECRETS:
        others = {key: value for key, value in SECRETS.items() if key != name}
        assert name in compose("config", secrets=others).stderr
    services = json.loads(compose("config", "--format", "json").stdout)["services"]
    published = [port for each in services.values() for port in each.get("ports", ())]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}


def test_the_compose_stack_runs_on_the_images_install(image, tmp_path, monkeypatch):
    needs.program("wget")
    services = json.loads(compose("config", "--format", "json").stdout)["services"]
    login, own = services["postgres"]["environment"], services["server"]
    assert own["command"] == ["serve"]
    monkeypatch.chdir(tmp_path)
    with (
        Postgres(login["POSTGRES_USER"], login["POSTGRES_PASSWORD"]) as database,
        ComposeS3(services) as bucket,
    ):
        database.new_database(login["POSTGRES_DB"])
        bucket.make_bucket()
        assert re.search(r'"fsync":\s+true', bucket.make_bucket())  # Every `up` runs it again.
        http_port = free_port()
        moves = {"5432": database.port, "8333": bucket.port, "7071": http_port}
        environment = {
            name: re.sub(r"[\w.]+:(\d{4})", lambda match: f"127.0.0.1:{moves[match[1]]}", value)
            for name, value in own["environment"].items()
        }
        environment |= {"PATH": str(image / "bin"), "TENSORLOFT_DATA": str(tmp_path / "data")}
        entrypoint = json.loads(dict(instructions())["ENTRYPOINT"])
        server = ServerProcess(tmp_path / "data", env=environment, command=entrypoint)
        server.http_port = http_port
        assert subprocess.run(health_check(own), env=environment).returncode == 1
        with server:
            run(*health_check(own), env=environment)
            use_everything(server)
            first_admin = "user", "add", "ada", "--admin", "--password-stdin"
            run(*entrypoint, *first_admin, input="a long password\n", env=environment)
            login = "login", "ada", "--address", server.address, "--password-stdin"
            elsewhere = {"PATH": environment["PATH"], "HOME": str(tmp_path / "home")}
            run(*entrypoint, *login, input="a long password\n", env=elsewhere)
            run(*entrypoint, "fsck", "--deep", env=elsewhere)
        assert "Traceback" not in server.log()


def test_a_git_url_gives_a_light_client_and_with_the_extra_a_server(tmp_path, server, monkeypatch):
    uv, git = needs.program("uv"), needs.program("git")
    clone, venv = tmp_path / "repository", tmp_path / "venv"
    git_there = git, "-c", "user.name=tests", "-c", "user.email=", "--git-dir", clone / ".git"
    run(git, "init", "--quiet", clone)
    sources = "pyproject.toml", "README.md", "client", "server", "migrations"
    run(*git_there, "--work-tree", needs.ROOT, "add", *sources, cwd=needs.ROOT)
    run(*git_there, "commit", "--no-gpg-sign", "--message", "The working tree")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_SYSTEM_CERTS", "1")
    run(uv, "venv", "--python", sys.executable, venv)
    pins = re.findall(r"^\S+==[^\\\n]+", (needs.ROOT / "requirements/server.txt").read_text(), re.M)
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    install = uv, "pip", "install", "--python", venv, "--constraint", "pins.txt"
    command = [venv / "bin/tensorloft"]

    run(*install, f"git+{clone.as_uri()}")
    installed = run(uv, "pip", "freeze", "--python", venv).lower()
    assert not re.search("sqlalchemy|tensorboard|aiohttp", installed)
    save_file({"w": np.arange(6.0)}, "model.safetensors")
    remote = "--address", server.address, "--token", server.token
    run(*command, "push", "model.safetensors", "from-git", *remote)
    run(*command, "pull", "from-git", "back.safetensors", *remote)
    assert load_file("back.safetensors")["w"].tolist() == list(range(6))
    refusal = subprocess.run([*command, "serve"], capture_output=True, text=True)
    assert "`server` extra" in refusal.stderr

    run(*install, f"tensorloft[server] @ git+{clone.as_uri()}")
    with needs.module("tensorboardX").SummaryWriter("logs/run") as writer:
        for step, loss in enumerate(LOSSES):
            writer.add_scalar("loss", loss, step)
    with (
        ServerProcess(tmp_path / "data", "logs", "model.safetensors", command=command) as own,
        own.connect() as loft,
    ):
        (board,) = loft.boards.list()
        assert wait_for(lambda: curve(own.http, own.token, board)) == LOSSES
        assert loft.load("model")["w"].tolist() == list(range(6))
    shutil.rmtree(venv)
