"""JSON from a file or a manifest that anyone may have written."""

import json
from collections import Counter
from typing import Any

from tensorloft._core.errors import InvalidInput


def json_object(text: str | bytes, subject: str) -> dict[str, Any]:
    """Parse an object, in any encoding that JSON is saved in, with or without a byte-order mark."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InvalidInput(f"{subject} has the key {key[:200]!r} twice; remove the duplicate")
        return result

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except ValueError as error:
        raise InvalidInput(f"{subject} is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{subject} is JSON that is nested too deeply") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{subject} is not a JSON object")
    return value
