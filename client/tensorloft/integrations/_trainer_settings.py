"""The Hugging Face Trainer's arguments, as a trial's hyperparameters and retention."""

from collections.abc import Collection, Mapping
from typing import Any, Final

_LABEL_TABLES: Final = {"id2label", "label2id"}  # Thousands of entries, for some classifiers.
_OF_LAUNCH: Final = {
    *("output_dir", "logging_dir", "resume_from_checkpoint", "overwrite_output_dir"),
    *("run_name", "project", "report_to", "disable_tqdm", "hub_model_id", "local_rank"),
    *("do_train", "do_eval", "do_predict"),
    *("_name_or_path", "base_model_name_or_path", "architectures"),
    *("transformers_version", "peft_version"),
}
"""These say where and how a launch ran. A run keeps those of its first launch."""


def hyperparameters(args: Any, state: Any, model: Any, is_first_launch: bool) -> dict[str, Any]:
    values = args.to_dict()
    if args.auto_find_batch_size:
        values["per_device_train_batch_size"] = state.train_batch_size // max(args.n_gpu, 1)
    if hasattr(config := getattr(model, "config", None), "to_dict"):
        values["model"] = config.to_dict()  # type: ignore[union-attr]
    if adapters := getattr(model, "peft_config", None):
        described = {name: each.to_dict() for name, each in adapters.items()}
        values["peft"] = next(iter(described.values())) if len(described) == 1 else described
    return _without(values, _LABEL_TABLES if is_first_launch else _LABEL_TABLES | _OF_LAUNCH)


def rate_in_use(optimizer: Any, asked: float) -> float | None:
    """Return the peak learning rate of a restored optimizer, unless it has the one asked for."""
    groups = getattr(optimizer, "param_groups", ())
    rates = [float(group["initial_lr"]) for group in groups if "initial_lr" in group]
    return None if asked in rates else max(rates, default=None)


def ranking(args: Any) -> dict[str, Any]:
    metric = f"eval/{args.metric_for_best_model.removeprefix('eval_')}"
    return {"metric": metric, "mode": "max" if args.greater_is_better else "min"}


def retention(args: Any) -> dict[str, Any]:
    if (args.save_total_limit or 0) <= 0:
        return {}
    best = {"keep_best": 1, **ranking(args)} if args.metric_for_best_model else {}
    return {"keep_last": args.save_total_limit, **best}


def _without(values: Mapping[Any, Any], names: Collection[str]) -> dict[str, Any]:
    return {
        str(name): _without(value, names) if isinstance(value, Mapping) else value
        for name, value in values.items()
        if name not in names
    }
