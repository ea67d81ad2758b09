"""Pushing and pulling weights files. Their readers and writers are imported on first use."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorloft._trees.methods import TreeMethods
from tensorloft._trees.outline import Outline
from tensorloft._trees.versions import Version

if TYPE_CHECKING:
    from tensorloft._formats.table import TensorTable


class FileMethods(TreeMethods):
    def push(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Version:
        """Store a weights file as a new version of the tree `name`, with the file's own metadata.

        safetensors, GGUF and `.npz` become a flat dict, `.npy` one array, and a PyTorch file the
        tree that it holds.

        Args:
            path: A file, a shard index, any split of a GGUF model, or a folder with one model.
            progress: Called with the bytes done and the bytes in all.

        Raises:
            NotFound: There is nothing at `path`.
            InvalidInput: It is damaged, incomplete, a Git LFS pointer or an unsafe pickle.
        """
        from tensorloft._formats.readers import read_weights

        with read_weights(path) as encoded:
            return self._save_encoded(
                name, encoded, step=step, metadata=metadata, progress=progress
            )

    def _import_once(self, path: str | os.PathLike[str], name: str) -> Version:
        """Push, unless some version of `name` already holds just this."""
        from tensorloft._formats.readers import read_weights

        with read_weights(path) as encoded:
            return self._save_encoded(name, encoded, unless_stored=True)

    def pull(
        self,
        ref: str | Version,
        file: str | os.PathLike[str],
        *,
        path: object = (),
        shard_bytes: int | None = None,
        dequantize: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Path]:
        """Write any version to a weights file, and return the files written.

        Tensors are named by their paths, joined by ".". Nothing appears, and no old file is
        touched, until every byte has been verified and is on disk.

        Args:
            file: Ends in `.safetensors`, `.gguf`, `.npz` or `.npy`. A folder gets the shards or
                splits that the model was pushed in.
            path: Write only this part of the tree.
            shard_bytes: Cut a safetensors or GGUF model into files of at most this much data.
            dequantize: Write quantised tensors as float32.
            progress: Called with the bytes done and the bytes in all.

        Raises:
            InvalidInput: The format cannot hold one of the leaves, or two would share a name.
            StorageFull: The local disk is full.
        """
        from tensorloft._formats.export import Export
        from tensorloft._formats.writers import write_weights

        opened = self._open(ref)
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

    def table(self, ref: str | Version) -> "TensorTable":
        """Return the names, dims and types of a version's tensors, without moving their data."""
        from tensorloft._formats.table import table_of

        return table_of(self._open(ref).outline)

    def file_metadata(self, ref: str | Version) -> Mapping[str, Any]:
        """Return the metadata of the safetensors or GGUF file that a version was pushed from."""
        from tensorloft._formats.export import origin_metadata

        opened = self._open(ref)
        return origin_metadata(opened.outline.manifest.origin, opened.version.ref)
