"""Any tree name has a repo id that the Hub's clients take, and that leads back to that name."""

import re

from huggingface_hub.utils import validate_repo_id

from tensorloft import InvalidInput
from tensorloft._core.refs import tree_name
from tensorloft._formats.listing import is_matched
from tensorloft._values.weights.models import is_state_file, is_state_tensor
from tensorloft_server.trees.repo_ids import VERBS, name_in, repo_id


def seeds() -> list[bytes]:
    names = "sweep/lr=0.1/é", "sweep/a", "gpt2", "datasets/x", "a/tree", "_/b", "m-0123456789ab"
    return [each.encode() for each in (*names, "a/b.git", "global_step1/optimizer.pt")]


def check(data: bytes) -> None:
    try:
        name = tree_name(data.decode(errors="surrogateescape"))
    except InvalidInput:
        return
    repo = repo_id(name)
    validate_repo_id(repo)
    assert re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repo, re.ASCII)  # As llama.cpp checks it.
    assert repo.partition("/")[2] not in VERBS.split("|")
    assert name_in(repo) in (name, None)
    assert repo == name or repo_id(repo) != repo  # A tree that is named so has another id.
    is_state_file(name), is_state_tensor(name), is_matched(name, [name, "*.json"])
