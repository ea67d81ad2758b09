"""What `findings` and `first_difference` give, and their messages."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Final

from tensorloft._values.hparams import Hparam, decode_hparams, encode_hparams
from tensorloft._values.structure.paths import Path, decode_path, encode_path
from tensorloft.proto.v1 import programs_pb2 as pb

_PATHS_AT_ONCE: Final = 500


@dataclass(frozen=True, slots=True)
class Finding:
    """A problem, or a possible problem, that the server found in a trial's checkpoints."""

    kind: str
    """One of "nonfinite", "spike", "frozen", "zero_adapter", "identical", "rounding" and
    "backbone"."""
    step: int
    """The step of the first checkpoint that shows the problem."""
    paths: list[Path]
    """The paths of up to 1,000 affected tensors. Spikes are ordered largest first, and other
    findings in the model's order.
    """
    message: str
    """What was seen, and what usually causes it."""
    is_alarm: bool
    """True if something is certainly wrong. False for a note about something that may be intended.
    """


@dataclass(frozen=True, slots=True)
class RunDifference:
    """The first checkpoint at which two runs differ."""

    step: int
    paths: list[Path]
    """The tensors that differ, with the model's largest difference first."""
    relative_norms: list[float | None]
    """For each path, the norm of the difference divided by the first run's norm, if known."""
    hparams: dict[str, tuple[Hparam, Hparam]]
    """The hyperparameters that differ, with both values. A value is None if that run lacks it."""
    last_equal_step: int | None
    """The step of the last checkpoints that were equal, if any were."""
    refs: tuple[str, str] | None
    """The refs of the two checkpoints, to pass to `diff`. None if either has been deleted."""


def encode_finding(finding: Finding) -> pb.Finding:
    return pb.Finding(
        kind=finding.kind,
        step=finding.step,
        paths=[pb.TensorPath(keys=encode_path(path)) for path in finding.paths],
        message=finding.message,
        is_alarm=finding.is_alarm,
    )


def decode_finding(message: pb.Finding) -> Finding:
    paths = [decode_path(each.keys) for each in message.paths]
    return Finding(message.kind, message.step, paths, message.message, message.is_alarm)


def encode_difference(found: RunDifference) -> Iterator[pb.GetFirstDifferenceResponse]:
    ref_a, ref_b = found.refs or ("", "")
    yield pb.GetFirstDifferenceResponse(
        step=found.step,
        last_equal_step=found.last_equal_step,
        ref_a=ref_a,
        ref_b=ref_b,
        hparams_a=encode_hparams({name: a for name, (a, _) in found.hparams.items()}),
        hparams_b=encode_hparams({name: b for name, (_, b) in found.hparams.items()}),
    )
    for start in range(0, len(found.paths), _PATHS_AT_ONCE):
        some = slice(start, start + _PATHS_AT_ONCE)
        yield pb.GetFirstDifferenceResponse(
            paths=[pb.TensorPath(keys=encode_path(path)) for path in found.paths[some]],
            relative_norms=[math.nan if x is None else x for x in found.relative_norms[some]],
        )


def decode_difference(messages: Iterable[pb.GetFirstDifferenceResponse]) -> RunDifference | None:
    whole = pb.GetFirstDifferenceResponse()
    for each in messages:
        whole.MergeFrom(each)
    if not whole.paths:
        return None
    a, b = decode_hparams(whole.hparams_a), decode_hparams(whole.hparams_b)
    return RunDifference(
        whole.step,
        [decode_path(each.keys) for each in whole.paths],
        [None if math.isnan(each) else each for each in whole.relative_norms],
        {name: (a[name], b[name]) for name in a},
        whole.last_equal_step if whole.HasField("last_equal_step") else None,
        (whole.ref_a, whole.ref_b) if whole.ref_a else None,
    )
