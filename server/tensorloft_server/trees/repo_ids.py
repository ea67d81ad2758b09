"""The names that the Hugging Face Hub's clients use: repo ids for trees, and commits for versions.

Clients keep both for good, in scripts and in caches, so neither form may change.
"""

import re
from typing import Final

from blake3 import blake3

from tensorloft_server.trees.versions import StoredVersion

VERBS: Final = "resolve|revision|tree|refs|paths-info|auth-check|commits|discussions"
"""These follow a repo id in a URL, so they cannot be the second part of one."""
COMMIT: Final = re.compile(r"[0-9a-f]{40}")

_SPARE: Final = "_/"
# Clients read these namespaces as the kind of a repo.
_RESERVED: Final = ("_", "api", "buckets", "datasets", "kernels", "models", "spaces")
# What both huggingface_hub and llama.cpp take.
_PART: Final = re.compile(r"\w+([.-]\w+)*", re.ASCII)
_LONGEST_PART: Final = 96
_HASH_BYTES: Final = 6
_HASHED: Final = re.compile(rf"(^|-)[0-9a-f]{{{2 * _HASH_BYTES}}}\Z")
_TIME_DIGITS: Final = 14


def repo_id(name: str) -> str:
    """Return the id of the tree with this name. No two names have the same id."""
    match name.split("/"):
        case [owner, own] if _is_part(owner) and owner not in _RESERVED and _is_last_part(own):
            return name
        case [own] if _is_last_part(own) and not _HASHED.search(own):
            return _SPARE + own
    words = re.findall(r"\w+", name[:80], re.ASCII)
    return _SPARE + "-".join([*words, blake3(name.encode()).hexdigest(_HASH_BYTES)])


def name_in(repo: str) -> str | None:
    """Return the name of the tree that `repo` means, or None if it has only a hash of that."""
    if not repo.startswith(_SPARE):
        return repo
    return None if _HASHED.search(own := repo.removeprefix(_SPARE)) else own


def commit_of(version: StoredVersion) -> str:
    """Return a hash of what the version holds and when it was made, followed by that time.

    No row's id is in it. So it outlasts a move, a restore and a rename, and another store that
    counts the same numbers gives out other commits.
    """
    made = f"{version.created_us:0{_TIME_DIGITS}x}"
    return blake3(version.manifest_digest + made.encode()).hexdigest(20 - len(made) // 2) + made


def created_us_in(commit: str) -> int:
    return int(commit[-_TIME_DIGITS:], 16)


def _is_part(text: str) -> bool:
    return len(text) <= _LONGEST_PART and bool(_PART.fullmatch(text))


def _is_last_part(text: str) -> bool:
    return _is_part(text) and not text.endswith(".git") and text not in VERBS.split("|")
