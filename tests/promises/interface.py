"""The public interface as lines of text. `make release` records them in `interface.txt`.

Each line is one thing that a program may rely on, so a later release keeps every line, except
those that the changelog names.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import tempfile
import typing
from contextlib import closing
from pathlib import Path

import click

import tensorloft
from tensorloft import integrations
from tensorloft._cli.main import cli
from tensorloft._core.errors import WIRE_ERRORS
from tensorloft._core.settings import Settings
from tensorloft_server.domains import Domains
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tensorloft_server.web.listener import build_app

RECORD = Path(__file__).with_name("interface.txt")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
PROTOCOLS = {
    *("__array__", "__call__", "__dlpack__", "__dlpack_device__", "__enter__", "__exit__"),
    *("__getitem__", "__iter__", "__len__"),
}
# These come from a call, so how they are constructed is not promised.
RETURNED = {
    *("Access", "Boards", "Collected", "Computation", "Damage", "Experiment", "GgufHeader"),
    *("LazyTensor", "LeafDiff", "Loft", "ScalarSummary", "Scalars", "SeriesInfo", "TensorStats"),
    *("Trial", "TrialInfo", "TrialSummary", "Usage", "Version"),
}
# What their classes have, such as hooks, is theirs to promise.
FRAMEWORKS = ("lightning.", "torch.", "transformers.")


@functools.cache
def integration_modules():
    """Return each by its name, or None for one whose framework is not installed."""
    found = {}
    for each in pkgutil.iter_modules(integrations.__path__, f"{integrations.__name__}."):
        if "._" not in each.name:
            try:
                found[each.name] = importlib.import_module(each.name)
            except ImportError:
                found[each.name] = None
    return found


def keywords_of(options):
    """Return a TypedDict's keys and defaults, from the function beside it that takes them."""
    for _, function in inspect.getmembers(inspect.getmodule(options), inspect.isfunction):
        parameters = inspect.signature(function).parameters.values()
        keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
        if {each.name for each in keywords} == options.__annotations__.keys():
            return keywords
    raise LookupError(f"no function beside {options.__name__} takes just its keys as keywords")


def parameters_of(function):
    """Yield a function's parameters, with `**options: Unpack[...]` as its keywords."""
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            yield from keywords_of(*typing.get_args(each.annotation))
        elif each.name != "self":
            yield each


def of_callable(name, function):
    parameters = list(parameters_of(function))
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    yield f"python {name}({', '.join(required)})"
    for position, each in enumerate(parameters):
        place = position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"python {name} [{place}] {each.name}{default}"


def of_class(name, kind):
    if issubclass(kind, Exception):
        bases = (base.__name__ for base in kind.__mro__[1:] if base.__module__ == "tensorloft")
        yield from (f"python {name} is a {base}" for base in (*bases, "Exception"))
        return
    if kind.__name__ not in RETURNED and not issubclass(kind, enum.Enum):
        yield from of_callable(name, kind)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tensorloft")]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    for base in kind.__mro__:
        if base.__module__.startswith(FRAMEWORKS):
            members -= set(vars(base))
    for member in members:
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        value = getattr(kind, member, None)
        is_field = dataclasses.is_dataclass(kind) and member in kind.__dataclass_fields__
        if inspect.isroutine(value) and callable(value) and not (is_field or member in PROTOCOLS):
            yield from of_callable(f"{name}.{member}", value)
        else:
            yield f"python {name}.{member}"


def of_module(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.isclass(value):
            yield from of_class(name, value)
        elif inspect.isfunction(value):
            yield from of_callable(name, value)
        else:
            yield f"python {name}"


def of_integrations():
    """One that cannot be imported here is taken to be as it was recorded."""
    for name, module in integration_modules().items():
        if module:
            yield from of_module(module)
        else:
            yield from (line for line in recorded() if line.startswith(f"python {name}."))


def of_command(name, command):
    required = [each.opts[0] for each in command.params if each.required]
    yield f"command {name}" + "".join(f" {each.upper()}" for each in required)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, each in enumerate(arguments):
        yield f"command {name} [{position}] {each.name}{'...' * (each.nargs < 0)}"
    for each in set(command.params) - set(arguments):
        for flag in *each.opts, *each.secondary_opts:
            yield f"command {name} {flag}{' VALUE' * (not each.is_flag)}"
        for choice in getattr(each.type, "choices", ()):
            yield f"command {name} {each.opts[0]} {choice}"
        if each.envvar:
            yield f"command {name} ${each.envvar}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from of_command(f"{name} {child}", command.get_command(context, child))


def routes():
    with tempfile.TemporaryDirectory() as name, closing(open_catalog(Path(name), None)) as catalog:
        settings = Settings(data=Path(name))
        store = open_store(catalog, open_blobs(Path(name), None))
        app = build_app(Domains(Runtime(settings, store, Endpoints(settings, 0, 0))))
    return (f"route {each.method} {each.resource.canonical}" for each in app.router.routes())


def present():
    return {
        *of_module(tensorloft),
        *of_module(tensorloft.programs),
        *of_integrations(),
        *of_command("tensorloft", cli),
        *routes(),
        *(f"error {kind.__name__} {' '.join(map(str, row))}" for kind, row in WIRE_ERRORS.items()),
    }


def recorded():
    return set(RECORD.read_text(encoding="utf-8").splitlines())


def names_of(line):
    """Return the names by which a changelog may mention a line: its subject, or its own detail."""
    kind, _, rest = line.partition(" ")
    if kind == "route":
        return {rest.split()[1]}
    if kind == "error":
        return {rest.split()[0]}
    if kind == "command":
        words, detail = re.match(r"((?:\b[a-z][\w-]* ?)+)\$?(--?[\w-]+|(?<=\$)\w+)?", rest).groups()
        path, separator = words.split(), " "
    else:
        dotted, detail = re.match(r"([\w.]+)(?: \[\w+\] (\w+))?", rest).groups()
        path, separator = dotted.split("."), "."
    return {detail, *(separator.join(path[start:]) for start in range(len(path)))} - {None}


def unannounced(lines, changelog):
    """Return the lines that no backticks name in the changelog's topmost section."""
    newest = "".join(re.split("(?m)^## ", changelog)[1:2])
    named = {re.sub(r"^\$|[(=].*", "", each) for each in re.findall("`([^`]+)`", newest)}
    return sorted(line for line in lines if named.isdisjoint(names_of(line)))


def broken():
    """Return the recorded lines that have changed or gone with no word in the changelog."""
    changelog = CHANGELOG.read_text(encoding="utf-8") if CHANGELOG.exists() else ""
    return unannounced(recorded() - present(), changelog)


if __name__ == "__main__":
    if absent := [name for name, module in integration_modules().items() if not module]:
        sys.exit(f"A release records every integration; install the framework of {absent[0]}")
    if lost := broken():
        sys.exit("Keep these, or name them in backticks in CHANGELOG.md:\n" + "\n".join(lost))
    RECORD.write_text("".join(f"{line}\n" for line in sorted(present())), encoding="utf-8")
