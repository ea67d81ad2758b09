"""Downloads by the Hugging Face Hub's protocol, beside a bare server and the `http` lane."""

import http.client
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from huggingface_hub import HfApi, constants, utils
from safetensors.numpy import load, load_file

from benchmarks.bare_hub import mirroring
from benchmarks.harness import Bench, Contestant, Ratio, Row
from benchmarks.workloads import Tree, assert_equal

TENSORS = 64
TENSOR_BYTES = 4 << 20
SHARDS = 4
BARE = "A bare server that checks and sends"


def run(bench: Bench) -> Iterator[Row]:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    utils.disable_progress_bars()
    random, out = np.random.default_rng(0), bench.scratch / "out"
    model = {f"w{n}": np.frombuffer(random.bytes(TENSOR_BYTES), np.uint8) for n in range(TENSORS)}

    def check_folder(folder: Path) -> None:
        assert_equal(_joined(list(map(load_file, folder.glob("*.safetensors")))), model)
        shutil.rmtree(out)

    with (
        bench.server() as server,
        server.connect(lane="http") as loft,
        mirroring(server.http, bench.scratch) as bare_url,
    ):
        shard_bytes = TENSORS * TENSOR_BYTES // SHARDS
        loft.publish(loft.save("saved", model), "team/model", shard_bytes=shard_bytes, notice=len)
        shards = [name for name in loft.files("team/model") if name.endswith(".safetensors")]

        def fetching(name: str, url: str) -> Contestant:
            return Contestant(
                name,
                partial(_fetch_all, url, server.token, shards),
                lambda files: assert_equal(_joined([load(e.tobytes()) for e in files]), model),
            )

        def downloading(name: str, url: str) -> Contestant:
            download = HfApi(f"{url}/hub/default", server.token).snapshot_download
            return Contestant(
                name, lambda: Path(download("team/model", cache_dir=out)), check_folder
            )

        ours, bare, lane = bench.race(
            fetching("tensorloft", server.http),
            fetching(BARE, bare_url),
            Contestant(
                "`load`, `http` lane",
                lambda: loft.load("team/model"),
                lambda found: assert_equal(found, model),
            ),
            warm_gib=0.5,
            least_s=10,
        )
        work = "Fetch 4 shards of 64 MiB from `/hub` into memory"
        yield Ratio(work, ours, bare, target=0.7, aim=1)
        yield Ratio(work, ours, lane, aim=0.8)
        ours, bare, pull = bench.race(
            downloading("tensorloft", server.http),
            downloading(BARE, bare_url),
            Contestant(
                "`pull`, `http` lane", lambda: loft.pull("team/model", out)[0].parent, check_folder
            ),
            warm_gib=0.5,
        )
    work = "The same to disk, by `snapshot_download`"
    yield Ratio(work, ours, bare, target=0.8, aim=1)
    yield Ratio(work, ours, pull, aim=0.8)


def _fetch_all(url: str, token: str, names: list[str]) -> list[np.ndarray]:
    """Fetch the files side by side, as `snapshot_download` does, with a cheap client."""

    def fetch(name: str) -> np.ndarray:
        link = http.client.HTTPConnection(urlsplit(url).netloc)
        path = f"/hub/default/team/model/resolve/main/{name}"
        link.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        with link.getresponse() as response:
            data = np.empty(response.length or 0, np.uint8)
            assert response.readinto(data.data) == len(data)
        link.close()
        return data

    with ThreadPoolExecutor(len(names)) as threads:
        return list(threads.map(fetch, names))


def _joined(shards: list[Tree]) -> Tree:
    return {name: array for shard in shards for name, array in shard.items()}
