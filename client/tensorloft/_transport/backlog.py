"""Points that a trial has logged, and the batches that they are sent in."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from tensorloft._core.limits import MIB
from tensorloft._values.hparams import encode_hparams
from tensorloft.proto.v1 import runs_pb2 as pb

BATCH_BYTES: Final = 2 * MIB
SCALAR_BYTES: Final = 26
_COLUMN_POINTS: Final = 1 << 15


@dataclass
class Batch:
    request: pb.LogRequest
    points: int = 0
    size_bytes: int = 0


@dataclass
class Backlog:
    """Points that are in no batch yet, kept in whatever form is quickest to add to."""

    scalars: dict[str, list[Any]] = field(default_factory=dict)
    """By tag: step, wall time, value, step, and so on."""
    media: list[pb.MediaPoint] = field(default_factory=list)
    hparams: dict[str, bool | float | str] = field(default_factory=dict)
    size_bytes: int = 0

    def __bool__(self) -> bool:
        return bool(self.scalars or self.media or self.hparams)

    def points(self) -> int:
        return sum(map(len, self.scalars.values())) // 3 + len(self.media) + len(self.hparams)

    def batches(self) -> list[Batch]:
        """Return at least one batch. The requests do not yet say whose they are."""
        cut = [Batch(pb.LogRequest(hparams=encode_hparams(self.hparams)), len(self.hparams))]
        parts: list[pb.ScalarPoints | pb.MediaPoint] = [*self._columns(), *self.media]
        for part in parts:
            if cut[-1].size_bytes >= BATCH_BYTES:
                cut.append(Batch(pb.LogRequest()))
            if isinstance(part, pb.ScalarPoints):
                cut[-1].request.scalars.append(part)
                cut[-1].points += len(part.steps)
            else:
                cut[-1].request.media.append(part)
                cut[-1].points += 1
            cut[-1].size_bytes += part.ByteSize()
        return cut

    def _columns(self) -> list[pb.ScalarPoints]:
        return [
            pb.ScalarPoints(tag=tag, steps=part[::3], wall_times=part[1::3], values=part[2::3])
            for tag, column in self.scalars.items()
            for part in _parts(column, 3 * _COLUMN_POINTS)
        ]


def _parts(column: list[Any], size: int) -> Iterator[list[Any]]:
    return (column[start : start + size] for start in range(0, len(column), size))
