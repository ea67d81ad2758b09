"""A version as callers see it, and what they say of a new one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from tensorloft._core.errors import InvalidInput, Unavailable
from tensorloft._core.limits import METADATA_BYTES
from tensorloft._core.names import whole_number
from tensorloft._core.refs import Ref, tree_name
from tensorloft._values.manifests.pieces import checked_pieces
from tensorloft._values.structure.outline import Outline
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest

_EPOCH: Final = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, kw_only=True)
class Version:
    """One immutable version of a tree. You can pass it wherever a ref is accepted.

    A `Version` always means the same version. Its `ref` can come to name a different version after
    the store is restored from a backup.
    """

    name: str
    number: int
    """Versions are numbered from 1. The number is 0 if it was saved offline and is not on the
    server yet.
    """
    step: int | None
    size_bytes: int
    """The size of all its tensors, including those that it shares with other versions."""
    sent_bytes: int
    """The size of the tensors that had to be sent, because the server did not have them yet."""
    leaf_count: int = field(repr=False)
    metadata: dict[str, Any] = field(hash=False)
    created: datetime = field(repr=False)
    trial_id: int | None = field(repr=False)
    metrics: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    """Its scores: those passed to the save, those from `Loft.score`, and those from evaluators."""
    aliases: list[str] = field(default_factory=list, repr=False, compare=False)
    """The aliases that pointed at the version when this record was fetched."""
    created_by: str = field(default="", repr=False, compare=False)
    """The user who saved it. Empty if that is not known."""
    attempt_id: int | None = field(default=None, repr=False, compare=False)
    """The id of the `Attempt` that saved it."""
    inputs: list[str] = field(default_factory=list, repr=False, compare=False)
    """The refs that `compute` or `publish` made it from."""
    abandoned: bool = field(default=False, repr=False, compare=False)
    """Set by `Trial.versions` if the trial went back to an earlier checkpoint, or started over."""

    @property
    def ref(self) -> str:
        return f"{self.name}@{self.number}"

    def __str__(self) -> str:
        return self.ref


def decode_version(message: pb.Version) -> Version:
    return Version(
        name=message.name,
        number=message.number,
        step=message.step if message.HasField("step") else None,
        size_bytes=message.size_bytes,
        sent_bytes=message.sent_bytes,
        leaf_count=message.leaf_count,
        metadata=json.loads(message.metadata_json or "{}"),
        created=message.create_time.ToDatetime(UTC),
        trial_id=message.trial_id if message.HasField("trial_id") else None,
        metrics=dict(sorted(message.metrics.items())),
        aliases=list(message.aliases),
        created_by=message.created_by,
        attempt_id=message.attempt_id if message.HasField("attempt_id") else None,
        inputs=list(message.inputs),
        abandoned=message.abandoned,
    )


def spooled_version(new: pb.NewVersion, name: str, manifest: Manifest) -> Version:
    """Return what is known of a version that the server has not seen yet."""
    message = pb.Version(
        name=name,
        step=new.step if new.HasField("step") else None,
        size_bytes=checked_pieces(Outline(manifest), complete=False)[1],
        leaf_count=len(manifest.leaves),
        metadata_json=new.metadata_json,
        metrics=new.metrics,
    )
    message.create_time.GetCurrentTime()
    return decode_version(message)


def ref_text(ref: str | Version) -> str:
    """Return what a request names the version by."""
    if isinstance(ref, Version) and not ref.number:
        raise Unavailable(
            f"this version of {ref.name!r} was saved offline, and has no number until "
            "`tensorloft upload` has sent it; then ask for it by name"
        )
    if isinstance(ref, Version):
        created_us = (ref.created - _EPOCH) // timedelta(microseconds=1)
        return Ref(ref.name, ref.number, created_us=created_us).exactly
    return Ref.parse(ref).exactly


def describe_version(
    name: str, step: int | None, metadata: Mapping[str, Any] | None
) -> pb.NewVersion:
    """Check what a saver says of a version, before any work is done for it."""
    return pb.NewVersion(
        name=tree_name(name),
        step=None if step is None else whole_number(step, "the step"),
        metadata_json=metadata_json(metadata),
    )


def metadata_json(metadata: Mapping[str, Any] | None) -> str:
    if metadata is None:
        return ""
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f"metadata must be a dict, not {type(metadata).__name__}")
    try:
        text = json.dumps(dict(metadata), default=_plain, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(
            f"the metadata cannot be written as JSON ({error}); put that value in the tree"
        ) from None
    METADATA_BYTES.check(len(text), "the metadata")
    return text


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # A scalar or small array of NumPy, torch or JAX.
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")
