"""Masking the secrets in what a job records, before that is spooled or sent.

Text is searched with one expression for each literal beginning, which `re` finds many times
faster than it finds one of several alternatives.
"""

import functools
import os
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, Final, TypeVar, cast

T = TypeVar("T")

MASK: Final = "***"

_SHORTEST_VARIABLE: Final = 8  # A shorter value would be found in ordinary words and numbers.
_LONGEST_NAME: Final = 100
_NAME_CHARACTERS: Final = string.ascii_letters + string.digits + "_-."
_WORDS: Final = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

# These are matched against a name's words in lower case, joined by "_".
_ISSUERS: Final = (
    "api|access|secret|private|auth|oauth|account|license|subscription|client|master|admin|bot|"
    "hf|hub|huggingface|wandb|comet|neptune|mlflow|openai|anthropic|aws|azure|github|gh|gitlab|"
    "slack|db|tensorloft"
)
_SECRET_NAME: Final = re.compile(
    r"(password|passwd|passphrase|secrets?|credentials?|authorization|._pwd)$"
    rf"|(^|_)({_ISSUERS})_?(token|key|pass)$|(^|_)(api|access|secret)_?(tokens|keys)$|^token$"
)
_VOCABULARY_NAME: Final = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|eot|eod|start|end|stop|special|image|video|audio|class|"
    r"placeholder|initializer|instance|prefix|suffix|first|last|next|per)_token$"
)
_SETTING: Final = re.compile(r"(?i)|true|false|none|null|-?\d{1,5}(\.\d+)?|<.*>|\[[A-Z_]*\]")
_GENERATED: Final = re.compile(r"(?=[A-Za-z]{0,64}\d)(?=\d{0,64}[A-Za-z])[A-Za-z\d]{16}")
_WANDB_KEY: Final = re.compile(r"(local-)?[a-f\d]{40}")

_ENDINGS: Final = (
    *("token", "key", "pass", "pwd", "secret", "credential", "authorization", "sig"),
    *("auth", "wandb"),
)
_ASSIGNMENTS: Final = [
    re.compile(
        ending + r"""(?:s|word|wd|phrase|nature)?(?:_?\d+)?(?=\\?["']?"""
        r"""(?:[ \t]*[:=][ \t]*|(?P<space>,?[ \t]+)(?!["']?--))"""
        r"""(?:b?\\?"(?P<double>[^"\n]{0,4096}?)\\?"|b?'(?P<single>[^'\n]{0,4096})'"""
        r"""|(?:bearer |basic |token )?(?P<bare>(?:(?![,&;][\w.-]{1,64}=)[^\s"']){1,4096})))"""
    )
    for ending in _ENDINGS
]
_ARGUMENT: Final = re.compile(r"([\w.+/-]+)=(.*)", re.DOTALL)
_OPTION: Final = re.compile(r"--?[A-Za-z][\w.-]*")


def _key(beginning: str, rest: str) -> str:
    return rf"{beginning}(?<![A-Za-z\d]{beginning}){rest}"


# The secret is the group, or else the whole match.
_SHAPES: Final = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"""://[^\s/:"'\[]{0,256}:([^\s/"]{1,1024})@""",
        r"""://[^\s/:@"'\[]{0,256}:(?!\d+[/?#,])([^\s@"']{1,1024})@""",  # With a "/" in it.
        r"://((?=[A-Za-z_]*\d)\w{20,})(?::[\w-]*)?@",  # A token in place of the user's name.
        r"hooks\.slack\.com/\w+/([\w/]+)",
        r"/api/webhooks/\d+/([\w-]+)",
        r"Bearer ([\w.~+/=-]{16,})",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)",
        _key("tl_", r"(?=[\w-]{0,42}[A-Z])[\w-]{43}(?![\w-])"),
        _key("hf_", r"[A-Za-z\d]{30,}"),
        _key("wandb_v1_", r"\w{30,}"),
        _key("sk-", r"(?=[\w-]{0,200}[A-Za-z\d]{16})[\w-]{20,}"),
        _key("gh", r"[pousr]_[A-Za-z\d]{30,}"),
        _key("github_pat_", r"\w{30,}"),
        _key("glpat-", r"[\w-]{20,}"),
        _key("xox", r"[abeprs]-[\w-]{10,}"),
        _key("AKIA", r"[A-Z\d]{16}\b"),
        _key("ASIA", r"[A-Z\d]{16}\b"),
        _key("AIza", r"[\w-]{35}"),
        _key("eyJ", r"[\w-]{8,4096}\.eyJ[\w-]+\.[\w-]*"),
    )
]


def mask_secrets(value: T) -> T:
    """Return text, a command's list of arguments or a plain config with `***` for each secret.

    A secret is known by the name that it is given, by its place in a URL, by the shape of a
    well-known kind of key, or as the value of an environment variable with a secret's name. Give
    text in whole lines, since half of a secret is not recognized.
    """
    known = [
        text
        for name, raw in os.environ.copy().items()
        if len(text := raw.strip()) >= _SHORTEST_VARIABLE
        and _is_secret(name, text)
        and not (os.path.isabs(text) and os.path.exists(text))
    ]
    return cast(T, _masked(value, "", known))


def _masked(value: Any, name: str, known: Sequence[str]) -> Any:
    if isinstance(value, dict):
        inherits = _SECRET_NAME.search(_spelled(name))  # As all that is under `credentials` does.
        return {
            key: _masked(each, name if inherits else f"{name}/{key}", known)
            for key, each in value.items()
        }
    if isinstance(value, list):
        pairs = zip([None, *value], value, strict=False)
        return [_masked_argument(each, before, name, known) for before, each in pairs]
    if isinstance(value, str | int) and _is_secret(name, str(value)):
        return MASK
    if not isinstance(value, str):
        return value
    parts: list[str] = []
    done = 0
    for start, end in sorted(_secret_spans(value, known)):
        if start > done or not parts:
            parts += value[done:start], MASK
        done = max(done, end)
    return "".join((*parts, value[done:]))


def _masked_argument(value: Any, before: Any, name: str, known: Sequence[str]) -> Any:
    """Mask an item of a list, which may be a command. A secret there may hold spaces and quotes."""
    if isinstance(value, str):
        if (pair := _ARGUMENT.fullmatch(value)) and _is_secret(pair[1], pair[2]):
            return f"{pair[1]}={MASK}"
        if isinstance(before, str) and _OPTION.fullmatch(before) and not value.startswith("--"):
            name = before
    return _masked(value, name, known)


def _secret_spans(text: str, known: Sequence[str]) -> Iterator[tuple[int, int]]:
    for secret in known:
        start = text.find(secret)
        while start >= 0:
            yield start, start + len(secret)
            start = text.find(secret, start + len(secret))
    for shape in _SHAPES:
        for found in shape.finditer(text):
            yield found.span(found.lastindex or 0)
    lower = text.replace("\u0130", "I").lower()  # That letter alone would become two.
    for assignment in _ASSIGNMENTS:
        for found in assignment.finditer(lower):
            before = text[max(0, found.end() - _LONGEST_NAME) : found.end()]
            name = before[len(before.rstrip(_NAME_CHARACTERS)) :]
            if found["space"] and not name.startswith("-"):
                continue
            start, end = found.span(found.lastgroup or 0)
            value = text[start:end].rstrip(",;)}") if found["bare"] else text[start:end]
            if _is_secret(name, value):
                yield start, start + len(value)


def _is_secret(name: str, value: str) -> bool:
    """Go by the end of the name, as `hub_token` is a secret and `pad_token_id` is not."""
    words = _spelled(name)
    if _SECRET_NAME.search(words):
        return not _SETTING.fullmatch(value)
    if words.endswith("token") and not _VOCABULARY_NAME.search(words):
        return len(value) > 5 and not _SETTING.fullmatch(value)
    if words.endswith("wandb"):  # Some trainers take the key as `--use_wandb KEY`.
        return bool(_WANDB_KEY.fullmatch(value))
    # Most keys are those of a dict, as `metric_key` is, and `auth` may name a method.
    return words.endswith(("key", "sig", "signature", "auth")) and bool(_GENERATED.search(value))


@functools.lru_cache(4096)
def _spelled(name: str) -> str:
    return "_".join(_WORDS.findall(name)).lower()
