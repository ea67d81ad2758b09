"""Which way is better, as a metric's name tells it."""

import re
from typing import Final, Literal

_FALLS: Final = re.compile(r"loss|err|perplexity|ppl", re.I)
_RISES: Final = re.compile(
    r"acc|reward|return|score|f1|auc|bleu|rouge|precision|recall|exact_match|dice|psnr|ssim|ndcg"
    r"|(?<![a-z])(m?iou|map|mrr)(?![a-z])",
    re.I,
)


def mode_of(tag: str) -> Literal["min", "max"] | None:
    """Return "min" for a name such as `val_loss`, "max" for one such as `accuracy`, or None."""
    if _FALLS.search(tag):
        return "min"
    return "max" if _RISES.search(tag) else None
