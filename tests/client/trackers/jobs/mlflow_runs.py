"""Writes the same runs to both stores with the real MLflow, and prints what it reads back."""

import json
import math
import os

import numpy as np
import sqlalchemy as sa
from mlflow import MlflowClient
from mlflow.entities import Metric

# Making its database takes about a hundred migrations, which need not wait for the disk.
sa.event.listen(sa.Engine, "connect", lambda each, _: each.execute("PRAGMA synchronous = OFF"))
recorded = {}
for store, uri in ("folder/mlruns", "folder/mlruns"), ("db/mlflow.db", "sqlite:///db/mlflow.db"):
    os.makedirs(os.path.dirname(store))
    client = MlflowClient(uri)
    artifacts = os.path.abspath("db/mlruns/1") if store.endswith(".db") else None
    experiment = client.create_experiment("vision", artifacts)
    tags = {"team": "a", "mlflow.note.content": "A note"}
    good, bad, gone = (
        client.create_run(experiment, 1_700_000_000_000 + n, tags, "same").info.run_id
        for n in range(3)
    )
    client.log_param(good, "lr", 1e-4)
    client.log_param(good, "opt/name", "adam")
    client.log_param(good, "amp", True)
    values = [0.1, 1 / 3, math.nan, math.inf, -math.inf, 5e-324]
    client.log_batch(
        good, [Metric("val/loss", v, 1_700_000_001_000 + n, 10 * n) for n, v in enumerate(values)]
    )
    for value in 1, 2, 3:
        client.log_metric(good, "stepless", value, timestamp=1_700_000_002_000 + value)
    client.log_metric(good, "acc", 0.5, step=7, dataset_name="test", dataset_digest="abc")
    for step in 1, 2:
        picture = np.full((2, 3, 3), step, np.uint8)
        client.log_image(good, picture, key="val/sample", step=step, synchronous=True)
    client.log_image(good, picture, "plots/last.png")
    client.log_table(good, {"prompt": ["a"], "score": [1]}, "samples.json")
    client.log_text(good, "weights", "model/MLmodel")
    client.set_terminated(good)
    client.set_terminated(bad, "KILLED")
    client.delete_run(gone)
    recorded[store] = {
        "params": client.get_run(good).data.params,
        "metrics": {
            key: [(e.step, e.timestamp, e.value) for e in client.get_metric_history(good, key)]
            for key in ("val/loss", "stepless")
        },
    }
print(json.dumps(recorded))
