"""Lightning: a logger, checkpoints, and paths of the form `tensorloft://REF`.

See docs/lightning.md.
"""

try:
    import lightning.pytorch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{__name__} needs Lightning ({error}); install tensorloft[lightning]",
        name=error.name,
    ) from error

from tensorloft.integrations.lightning._callback import TensorloftCheckpoint
from tensorloft.integrations.lightning._logger import TensorloftLogger
from tensorloft.integrations.lightning._paths import open_checkpoint

__all__ = ["TensorloftCheckpoint", "TensorloftLogger", "open_checkpoint"]
