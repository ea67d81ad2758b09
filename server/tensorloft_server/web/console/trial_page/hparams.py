"""Which of a trial's hyperparameters come first, when a framework has logged hundreds."""

import re
from collections.abc import Collection
from typing import Final

MOST_LEADING: Final = 12

_USUAL: Final = re.compile(
    r"(^|[./])_?(lr|learning_rate|(\w*train_)?batch_size|(num_|max_)?(train_)?epochs|max_steps"
    r"|model|model_name|(model_)?name_or_path|optim|optimi[sz]er|weight_decay|warmup\w*|seed"
    r"|lr_scheduler_type|gradient_accumulation_steps|dataset(_name)?)$",
    re.I,
)
# These differ between any two runs, and say nothing about either.
_BOOKKEEPING: Final = re.compile(r"_dir$|run_name$", re.I)


def leading(names: Collection[str], varied: Collection[str]) -> list[str]:
    """Return those in which the experiment's trials differ, and then those that people tune."""
    if len(names) <= MOST_LEADING:
        return list(names)
    telling = {name for name in varied if not _BOOKKEEPING.search(name)}
    usual = set(filter(_USUAL.search, names))
    ranked = sorted(names, key=lambda name: (name not in telling, name not in usual))
    return ([name for name in ranked if name in telling or name in usual] or ranked)[:MOST_LEADING]
