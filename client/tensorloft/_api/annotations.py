"""A trial's labels and note: sent at once if the server is there, and otherwise spooled."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from tensorloft._api.launch import Launch
from tensorloft._api.logged_values import as_text
from tensorloft._core.errors import InvalidInput, Unavailable
from tensorloft._values.labels import checked_labels, checked_note
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft.proto.v1.runs_pb2_grpc import RunServiceStub


def describe(
    labels: str | Iterable[str] | None, note: str | None, *, from_launch: bool = False
) -> pb.Annotation | None:
    """Return the change, or None if there is none. Raises `InvalidInput`."""
    if labels is None and note is None:
        return None
    annotation = pb.Annotation(from_launch=from_launch)
    if labels is not None:
        if not isinstance(labels, Iterable):
            raise InvalidInput(f"labels must be a list of strings, not {labels!r:.80}")
        listed = checked_labels([labels] if isinstance(labels, str) else labels)
        annotation.labels.SetInParent()
        annotation.labels.values.extend(listed)
    if note is not None:
        annotation.note = checked_note(as_text(note))
    return annotation


def send(launch: Launch, annotation: pb.Annotation, spool: Callable[[pb.Annotation], None]) -> None:
    request = pb.AnnotateTrialRequest(trial_id=launch.destination.trial_id, annotation=annotation)
    if launch.origin is None:  # It was opened for reading, and so has no place in the spool.
        launch.session.runs.AnnotateTrial(request)
        return
    if request.trial_id:
        with suppress(Unavailable):
            launch.session.outbox.connection.stub(RunServiceStub).AnnotateTrial(request)
            return
    annotation.time = time.time()
    spool(annotation)
