"""The words that label an embedding's rows, from the tokenizer that is stored with its version."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, Final

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MIB
from tensorloft._core.text import printable
from tensorloft._values.structure.folders import FILES, file_sizes
from tensorloft._values.weights.export import origin_metadata
from tensorloft_server.trees.service import StoredVersion, Trees

log = logging.getLogger(__name__)

_LARGEST_FILE_BYTES: Final = 64 * MIB
_FILES: Final = ("tokenizer.json", "vocab.json", "vocab.txt")
_PADDING_ROWS: Final = 2048
"""Models round their vocabulary up, and some reserve rows for tokens to come."""
_ADDED_ROWS: Final = 16
"""A tokenizer may have a few tokens that the model lacks."""
_OF_WORDS: Final = re.compile(r"emb|wte|shared\.weight|lm_head|output\.weight|decoder\.weight")
_OF_OTHER_THINGS: Final = re.compile(
    r"(?<![a-z])(pos|positions?|positional|wpe|type|patch)(?![a-z])"
)
_SPACE: Final = "\u2581"

# A byte-level tokenizer writes a visible byte as itself, and each other as a letter from U+0100.
_VISIBLE: Final = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF: Final = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


def words_of(trees: Trees, version: StoredVersion) -> Mapping[int, str]:
    """Return the tokens by their ids, or nothing if the version has no readable tokenizer."""
    outline = trees.outline(version)
    sizes = file_sizes(outline.manifest.folder)
    found = (
        path
        for name in _FILES
        for path in (name, f"tokenizer/{name}")
        if 0 < sizes.get(path, 0) <= _LARGEST_FILE_BYTES
    )
    try:
        if path := next(found, None):
            data = b"".join(trees.read(version, outline.leaf_number((FILES, path))))
            words = _in_file(path, data.decode("utf-8-sig"))
        else:
            metadata = origin_metadata(outline.manifest.origin, version.ref)
            words = _numbered(metadata.get("tokenizer.ggml.tokens", []))
    except (InvalidInput, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        log.info(
            "the tokenizer of %s is not in a format from which the projector can read tokens",
            version.ref,
        )
        return {}
    is_byte_level = {"\u0120", "\u010a"} <= set(words.values())  # A space and a line feed.
    return {key: _decoded(word) for key, word in words.items()} if is_byte_level else words


def fits(words: Mapping[int, str], name: str, shape: Sequence[int]) -> bool:
    """Say whether a matrix has a row for each word, and not for positions or anything else."""
    if not words or _OF_OTHER_THINGS.search(name.lower()):
        return False
    spare_count = shape[0] - len(words)
    is_named = bool(_OF_WORDS.search(name.lower()))
    return spare_count == 0 or (is_named and -_ADDED_ROWS <= spare_count <= _PADDING_ROWS)


def as_metadata(words: Mapping[int, str], row_count: int) -> bytes:
    """Return a line for each row. The projector would drop a blank line, and split at a tab."""
    labels = (printable(words.get(row, "").replace(" ", _SPACE)) for row in range(row_count))
    return "".join(f"{label or f'(row {row})'}\n" for row, label in enumerate(labels)).encode()


def _in_file(path: str, text: str) -> dict[int, str]:
    if path.endswith(".txt"):
        return _numbered(re.split("\r?\n", text.removesuffix("\n").removesuffix("\r")))
    parsed = json.loads(text)
    if path.endswith("vocab.json"):
        return _numbered(parsed)
    added = {each["content"]: each["id"] for each in parsed.get("added_tokens") or ()}
    return _numbered(parsed["model"]["vocab"]) | _numbered(added)


def _numbered(tokens: Any) -> dict[int, str]:
    """Take ids by token, a list of tokens, or a list of tokens with their scores."""
    if isinstance(tokens, dict):
        return {key: word for word, key in tokens.items() if isinstance(key, int)}
    return {key: str(e[0] if isinstance(e, list) else e) for key, e in enumerate(tokens)}


def _decoded(token: str) -> str:
    if not all(letter in _BYTE_OF for letter in token):
        return token
    return bytes(map(_BYTE_OF.__getitem__, token)).decode(errors="backslashreplace")
