"""Which way is better, as a metric's name tells it."""

import re
from typing import Final, Literal

_WORD_START: Final = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")  # As in `valErr`.
_FALLS: Final = re.compile(
    r"(?<!g)loss|perplexity|error"
    r"|(?<![a-z])(errs?|ppl|r?mse|mae|nll|wer|cer|fid|brier|lpips)(?![a-z])"
)
_RISES: Final = re.compile(
    r"acc(?!um)|reward|return|score|f1|auc|bleu|rouge|precision|recall|exact_match|dice|psnr|ssim"
    r"|ndcg|success|win_?rate|pass@|spearman|pearson"
    r"|(?<![a-z])(m?iou|map|mrr|mcc|r2|top_?[15])(?![a-z])"
)


def mode_of(tag: str) -> Literal["min", "max"] | None:
    """Return "min" for a name such as `val_loss`, "max" for one such as `accuracy`, or None.

    This is how `best` and `keep_best` rank when they are given no `mode`. A name whose parts
    disagree, as those of `losses/accuracy` do, gives None.
    """
    modes: set[Literal["min", "max"]] = {
        "min" if _FALLS.search(part) else "max"
        for part in _WORD_START.sub("_", tag).lower().split("/")
        if _FALLS.search(part) or _RISES.search(part)
    }
    return modes.pop() if len(modes) == 1 else None
