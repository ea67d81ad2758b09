"""The index of a sharded model, such as `model.safetensors.index.json`."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Self, TypeVar

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import HEADER_BYTES
from tensorloft._formats.detect import NotWeights
from tensorloft._formats.disk import SourceFile, sibling
from tensorloft._values.weights.json_text import json_object

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class ShardIndex:
    """The files of a sharded model, and which of them holds each tensor."""

    shards: Sequence[Path]
    file_of: Mapping[str, Path] = field(default_factory=dict)
    """The shard of each tensor that the index lists."""
    metadata_json: str = ""

    @classmethod
    def read(cls, file: SourceFile) -> Self:
        subject = f"the index {file.path}"
        HEADER_BYTES.check(file.size_bytes, subject)
        with file.open() as stream:
            index = json_object(stream.read(), subject)
        weight_map, metadata = index.get("weight_map"), index.get("metadata")
        if not weight_map or not isinstance(weight_map, dict):
            raise InvalidInput(
                f'{file.path} is not a shard index: it has no "weight_map" from tensors to files; '
                "name the weights file or its folder"
            )
        found: dict[str, Path] = {}
        for name, entry in weight_map.items():
            if not isinstance(entry, str):
                raise InvalidInput(f"{subject} gives {name[:200]!r} no file name: {entry!r:.80}")
            if entry not in found:
                found[entry] = _find_shard(file.path, entry)
        return cls(
            sorted(set(found.values()), key=lambda path: str(path).casefold()),
            {name: found[entry] for name, entry in weight_map.items()},
            json.dumps(metadata) if isinstance(metadata, dict) else "",
        )

    def among(self, paths: Collection[Path]) -> Self:
        """Raise `NotWeights` unless every shard is one of `paths`, which are to be pushed."""
        for shard in self.shards:
            if shard not in paths:
                raise NotWeights(f"the shard {shard} is not among the files being pushed")
        return self

    def select(self, contents: Sequence[Mapping[str, _Value]]) -> list[dict[str, _Value]]:
        """Given what each shard holds, return what each adds to the model.

        A tensor that the index omits is kept. For one that is in two shards, the index decides.
        """
        held = dict(zip(self.shards, contents, strict=True))
        for name, shard in self.file_of.items():
            if name not in held[shard]:
                raise InvalidInput(
                    f"the index says that the tensor {name[:200]!r} is in {shard}, but it is "
                    "missing there; download the index and the shards again"
                )
        file_of = dict(self.file_of)
        for shard, tensors in held.items():
            for name in tensors:
                if file_of.setdefault(name, shard) != shard and name not in self.file_of:
                    raise InvalidInput(
                        f"the tensor {name!r:.200} is in both {file_of[name]} and {shard}, and no "
                        "index says which is right; remove the duplicate"
                    )
        return [
            {name: value for name, value in tensors.items() if file_of[name] == shard}
            for shard, tensors in held.items()
        ]


def _find_shard(index: Path, entry: str) -> Path:
    # Judged by its text, not by where it resolves to, as a cache links each shard to elsewhere.
    # Windows's rules know both separators, and drives too.
    relative = PureWindowsPath(entry.strip())
    if relative.anchor or ".." in relative.parts or not relative.parts:
        raise InvalidInput(
            f"the index {index} names {entry[:200]!r}, which is outside its folder; shards must be "
            "in the same folder as their index"
        )
    if not entry.strip().isprintable() or not (shard := sibling(index, relative.as_posix())):
        raise InvalidInput(
            f"the index {index} names the shard {entry[:200]!r}, which is missing; put all the "
            "shards in the index's folder"
        )
    return shard
