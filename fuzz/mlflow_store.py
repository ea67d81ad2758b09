"""A run's folder in MLflow's `mlruns`: its description, a metric, a param, a tag and a table."""

from fuzz.folders import NEXT_FILE, folder_of
from fuzz.tracked_runs import check_run
from tensorloft._api.trackers.mlflow_folders import FolderRun

_FILES = {
    "meta.yaml": b"run_name: a\nstatus: 3\nstart_time: 1000\nend_time: null\n",
    "metrics/loss": b"1000 0.5\n1001 nan 1\n1002 -inf 2 test abc\n",
    "params/lr": b"1e-4",
    "tags/mlflow.loggedArtifacts": b'[{"path": "t.json", "type": "table"}]',
    "artifacts/t.json": b'{"columns": ["a"], "data": [[1]]}',
}


def seeds() -> list[bytes]:
    return [NEXT_FILE.join(_FILES.values())]


def check(data: bytes) -> None:
    with folder_of(data, list(_FILES)) as folder:
        check_run(lambda remarks: FolderRun(folder, remarks))
