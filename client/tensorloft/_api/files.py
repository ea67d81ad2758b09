"""Pushing and pulling weights files. Their readers and writers are imported on first use."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorloft._api.loading import open_version
from tensorloft._api.saving import Save
from tensorloft._api.session import Session
from tensorloft._values.structure.outline import Outline
from tensorloft._values.versions import Version, describe_version

if TYPE_CHECKING:
    from tensorloft._formats.table import TensorTable


def push(
    session: Session,
    path: str | os.PathLike[str],
    name: str,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Version:
    from tensorloft._formats.readers import read_weights

    with read_weights(path) as encoded:
        return Save(session, describe_version(name, step, metadata)).now(encoded, progress)


def import_once(session: Session, path: str | os.PathLike[str], name: str) -> Version:
    """Push, unless some version of `name` already holds just this."""
    from tensorloft._formats.readers import read_weights

    with read_weights(path) as encoded:
        return Save(session, describe_version(name, None, None), unless_stored=True).now(encoded)


def pull(
    session: Session,
    ref: str | Version,
    file: str | os.PathLike[str],
    *,
    path: object = (),
    shard_bytes: int | None = None,
    dequantize: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[Path]:
    from tensorloft._formats.export import Export
    from tensorloft._formats.writers import write_weights

    opened = open_version(session, ref)
    manifest, numbers = opened.outline.subtree(path)
    export = Export(
        opened.version.ref,
        opened.outline if manifest is opened.outline.manifest else Outline(manifest),
        lambda wanted: opened.chunks([numbers[number] for number in wanted]),
        metadata=opened.version.metadata,
        dequantize=dequantize,
        progress=progress,
    )
    return write_weights(export, file, shard_bytes)


def table(session: Session, ref: str | Version) -> "TensorTable":
    from tensorloft._formats.table import TensorTable
    from tensorloft._values.table import table_of

    stored = table_of(open_version(session, ref).outline)
    return TensorTable(stored.blocks, stored.tensors)


def file_metadata(session: Session, ref: str | Version) -> Mapping[str, Any]:
    from tensorloft._formats.export import origin_metadata

    opened = open_version(session, ref)
    return origin_metadata(opened.outline.manifest.origin, opened.version.ref)
