"""A version as callers see it, and what they say of a new one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import METADATA_BYTES
from tensorloft._core.names import whole_number
from tensorloft._core.refs import Ref, tree_name
from tensorloft.proto.v1 import trees_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Version:
    """One immutable version of a tree. It is accepted wherever a ref is."""

    name: str
    number: int
    step: int | None
    size_bytes: int
    """Of all its tensors, however many of them are shared with other versions."""
    sent_bytes: int
    """Of the tensors that the server lacked when it was saved."""
    leaf_count: int = field(repr=False)
    metadata: dict[str, Any] = field(hash=False)
    created: datetime = field(repr=False)
    trial_id: int | None = field(repr=False)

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
    )


def ref_text(ref: str | Version) -> str:
    return ref.ref if isinstance(ref, Version) else str(Ref.parse(ref))


def describe_version(
    name: str, step: int | None, metadata: Mapping[str, Any] | None, trial_id: int | None = None
) -> pb.NewVersion:
    """Check what a saver says of a version, before any work is done for it."""
    return pb.NewVersion(
        name=tree_name(name),
        step=None if step is None else whole_number(step, "the step"),
        metadata_json="" if metadata is None else _metadata_json(metadata),
        trial_id=trial_id,
    )


def _metadata_json(metadata: Mapping[str, Any]) -> str:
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
