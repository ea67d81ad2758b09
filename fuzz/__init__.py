"""Coverage-guided fuzzing of the parsers, with atheris: `python -m fuzz [TARGET...]`.

A target is a module of this package with `seeds()`, which returns well-formed inputs, and
`check(data)`, which raises only if the parser crashed or gave a wrong result. Refusing the input
with `InvalidInput`, or stored bytes with `CorruptData`, is correct. The tests also run every
target on mutations of its seeds.
"""

TARGETS = (
    *("manifest", "patches", "events", "batches", "programs", "expressions", "search", "names"),
    *("safetensors", "gguf", "npy", "pytorch", "dcp", "orbax", "shards"),
    *("spool", "backups", "projector", "hub", "wandb_log", "mlflow_store"),
)
