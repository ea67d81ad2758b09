"""One run, as its training script sees it."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from tensorloft._errors import TensorloftError
from tensorloft._limits import HPARAMS_BYTES, LOGGED_VALUE_BYTES
from tensorloft._questions.trial import TrialQuestions
from tensorloft._runs import values as plain
from tensorloft._runs.sender import Sender
from tensorloft._trees.checkpoints import TrialCheckpoints
from tensorloft.proto.v1 import runs_pb2 as pb

if TYPE_CHECKING:
    from tensorloft._loft import Loft


class Trial(TrialCheckpoints, TrialQuestions):
    """From `Loft.trial`. Threads may share it.

    The `log` methods check and copy their values, and return without waiting for the network.
    A `wall_time` is in seconds since the epoch, and is now by default.
    """

    def __init__(self, loft: "Loft", message: pb.Trial, sender: Sender) -> None:
        self._loft = loft
        self.id = message.id
        self.name = message.name
        self.experiment = message.experiment_name
        self._sender = sender
        self._checked_tags: set[str] = set()

    def log(self, values: Mapping[str, Any], step: int, *, wall_time: float | None = None) -> None:
        """Log scalars by tag: numbers, or NumPy, torch or JAX arrays of one element.

        The keys of nested dicts are joined by "/". If one value is refused, none is logged.
        """
        pairs = []
        # The usual call, with tags seen before, is checked by one lookup a value.
        if type(values) is dict and self._checked_tags.issuperset(values):
            for tag, value in values.items():
                if type(value) is not float:
                    if isinstance(value, Mapping):
                        pairs = self._checked(values)
                        break
                    value = plain.as_number(value, repr(tag))
                pairs.append((tag, value))
        else:
            pairs = self._checked(values)
        self._sender.add_scalars(plain.as_step(step), _seconds(wall_time), pairs)

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Add to the trial's hyperparameters. What is not a number, bool or string becomes text."""
        flat = {name: plain.as_hparam(value) for name, value in plain.flattened(hparams)}
        HPARAMS_BYTES.check(len(str(flat).encode()), "this set of hyperparameters")
        self._sender.add_hparams(flat)

    def log_histogram(
        self, tag: str, values: Any, step: int, *, bins: int = 30, wall_time: float | None = None
    ) -> None:
        """Log how the finite numbers of an array fall into `bins` buckets of one width."""
        self._log_media(tag, step, wall_time, histogram=plain.as_histogram(values, bins))

    def log_image(self, tag: str, image: Any, step: int, *, wall_time: float | None = None) -> None:
        """Log an array, a PIL image, or the bytes of a PNG, JPEG or GIF file.

        An array is (height, width), with 1 to 4 channels last or first if it has any. Integers
        run from 0 to 255, and floats from 0 to 1.
        """
        self._log_media(tag, step, wall_time, image=plain.as_image(image))

    def log_text(self, tag: str, text: str, step: int, *, wall_time: float | None = None) -> None:
        """Log text, which a board shows as Markdown."""
        self._log_media(tag, step, wall_time, text=plain.as_text(text))

    def flush(self) -> None:
        """Return once the server has stored everything logged so far.

        Raises:
            Unavailable: The server stored nothing for `patience_s`. The points are kept.
            TensorloftError: Points were given up on since the last flush.
        """
        self._sender.flush()

    def close(self) -> None:
        """Flush, but give up on the points, and raise, if the server stays away."""
        self._sender.flush(give_up=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # A loss is logged as well, so it need not hide why the training stopped.
        with suppress(*([TensorloftError] if kind else [])):
            self.close()

    def __repr__(self) -> str:
        return f"<Trial {self.id} {self.experiment!r} {self.name!r}>"

    def _checked(self, values: Mapping[str, Any]) -> list[tuple[str, float]]:
        pairs = [(tag, plain.as_number(value, repr(tag))) for tag, value in plain.flattened(values)]
        self._checked_tags.update(tag for tag, _ in pairs)
        return pairs

    def _log_media(self, tag: str, step: int, wall_time: float | None, **value: Any) -> None:
        point = pb.MediaPoint(
            tag=plain.as_tag(tag), step=plain.as_step(step), wall_time=_seconds(wall_time), **value
        )
        LOGGED_VALUE_BYTES.check(point.ByteSize(), f"the value of {tag[:80]!r}")
        self._sender.add_media(point)


def _seconds(wall_time: float | None) -> float:
    return time.time() if wall_time is None else plain.as_number(wall_time, "wall_time")
