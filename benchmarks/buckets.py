"""Saving the model to S3, straight to the bucket and through the server. The bucket is MinIO's."""

import http.client
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmarks import workloads
from benchmarks.harness import Bench, Bound, Contestant, Missing, Ratio, Row, Timing, peak_mb
from benchmarks.servers import running


def run(bench: Bench) -> Iterator[Row]:
    cpu_s: dict[str, list[float]] = {"http": [], "grpc": []}
    with ExitStack() as stack:
        bucket = stack.enter_context(_bucket(bench.scratch / "minio"))
        server = stack.enter_context(bench.server("--blobs", bucket))
        model = workloads.model()

        def contestant(lane: str) -> Contestant:
            loft = stack.enter_context(server.connect(lane=lane))
            save = workloads.saving(loft, "model", model, model)

            def work() -> object:
                before_s = server.cpu_s()
                version = save.work()
                cpu_s[lane].append(server.cpu_s() - before_s)
                return version

            return replace(save, name=f"`{lane}` lane", work=work)

        direct, relayed = bench.race(*map(contestant, cpu_s))
        yield Ratio("Save the model to S3, `http` lane", direct, relayed)
        direct, relayed = (Timing(f"`{lane}` lane", taken[1:]) for lane, taken in cpu_s.items())
        yield Ratio("The server's CPU for that", direct, relayed, target=5, aim=20)
        yield Bound("The server's peak memory meanwhile", peak_mb(server.pid), 500, "MB")


@contextmanager
def _bucket(folder: Path) -> Iterator[str]:
    """Run MinIO on loopback, and yield a URL in it. The environment leads there meanwhile."""
    if not (program := shutil.which("minio")):
        raise Missing("`minio` is not installed; `make programs` adds it")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    user, password = "benchmarks", secrets.token_hex(16)
    (folder / "data" / "bucket").mkdir(parents=True)
    own = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": user,
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    ours = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": user,
        "AWS_SECRET_ACCESS_KEY": password,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def answers() -> bool:
        with suppress(OSError), closing(http.client.HTTPConnection(address, timeout=5)) as link:
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200
        return False

    command = [program, "server", folder / "data", "--quiet", "--address", address]
    with (
        running(command, folder / "log", answers, env=own),
        mock.patch.dict(os.environ, ours, clear=True),
    ):
        yield "s3://bucket/store"
