"""Generate docs/reference.md and docs/commands.md; with `--check`, fail if they are out of date.

The library is read from its source and never imported, so the result depends neither on the
version of Python nor on which frameworks are installed.
"""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import click

from tensorloft._cli.main import COMMANDS, cli

ROOT = Path(__file__).resolve().parent.parent
NOTICE = (
    "<!-- Generated from the docstrings by `make reference`. Edit those, and not this page. -->"
)
LEADING_NAMES = ("connect", "Loft", "Trial")
SECTIONS = {"Args:": "Argument", "Attributes:": "Attribute", "Raises:": "Raises"}
OPERATORS = ("__array__", "__call__", "__dlpack__", "__getitem__", "__iter__", "__len__")
SIGNATURE_WIDTH = 100

Function = ast.FunctionDef | ast.AsyncFunctionDef
Assignment = ast.Assign | ast.AnnAssign


# Markdown


def escaped(text: str) -> str:
    """Return prose on one line, in which only code spans are markup."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(p if p.startswith("`") else re.sub(r"[<*]", r"\\\g<0>", p) for p in parts)


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(escaped(cell).replace("|", r"\|") for cell in line) + " |"
        for line in lines
    )


def fenced(code: str, language: str = "py") -> str:
    """The tests run the blocks that are marked `python`, and a signature cannot be run."""
    return f"```{language}\n{textwrap.dedent(code).strip()}\n```"


def link(title: str) -> str:
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"[{title}](#{anchor})"


def prose(docstring: str | None) -> Iterator[str]:
    """Yield a docstring's paragraphs, with `Args:` and its like as tables."""
    for paragraph in filter(None, re.split(r"\n\s*\n", inspect.cleandoc(docstring or ""))):
        first, _, rest = paragraph.partition("\n")
        if first in SECTIONS:
            entries = (each.partition(":") for each in re.split(r"\n(?=\S)", textwrap.dedent(rest)))
            rows = [[f"`{names}`".replace(", ", "`, `"), text] for names, _, text in entries]
            yield table([SECTIONS[first], "When" if first == "Raises:" else "Meaning"], rows)
        elif first == "\b":  # Click's mark for lines that are not to be wrapped.
            yield fenced(rest, "sh")
        elif first.startswith((" ", ">>>")):
            yield fenced(paragraph)
        else:
            yield "\n".join(map(escaped, re.split(r"\n(?=- )", paragraph)))


# The library


class Module:
    """The parsed source of one of the client's modules."""

    def __init__(self, name: str) -> None:
        path = ROOT.joinpath("client", *name.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        self.name = name
        self.source = path.read_text(encoding="utf-8")
        self.tree = ast.parse(self.source)
        self.definitions = dict(named_statements(self.tree.body))

    @functools.cache  # noqa: B019  (Modules last as long as the script.)
    def find(self, name: str) -> "Definition | None":
        """Follow imports to where `name` is defined, if that is in the client's own code."""
        if name in self.definitions:
            return Definition(self, *self.definitions[name])
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom) and re.match(
                r"tensorloft\b(?!\.proto)", node.module
            ):
                for alias in node.names:
                    if name == (alias.asname or alias.name):
                        return module(node.module).find(alias.name)
        return None

    def public_names(self) -> list[str]:
        if "__all__" in self.definitions:
            return ast.literal_eval(self.definitions["__all__"][0].value)
        return [
            name
            for name, (node, _) in self.definitions.items()
            if not (name.startswith("_") or isinstance(node, Assignment))
        ]

    def text(self, node: ast.AST) -> str:
        """Return an expression as it was written, on one line. `ast.unparse` varies by version."""
        text = " ".join(ast.get_source_segment(self.source, node).split())
        return re.sub(r"(?<=[(\[]) |,? (?=[)\]])", "", text)

    def annotation(self, node: ast.AST) -> str:
        is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
        return (node.value if is_quoted else self.text(node)).replace("builtins.", "")


module = functools.cache(Module)


@dataclass(frozen=True)
class Definition:
    """A class, a function or an assignment, with its docstring."""

    module: Module
    node: ast.stmt
    docstring: str | None

    @property
    def decorators(self) -> set[str]:
        return {self.module.text(each).split(".")[-1] for each in self.node.decorator_list}

    @property
    def is_public(self) -> bool:
        return any(self == home.find(name) for home, name in public_names())


def named_statements(body: list[ast.stmt]) -> Iterator[tuple[str, tuple[ast.stmt, str | None]]]:
    """Yield what a module or a class defines. A string after an assignment is its docstring."""
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.ClassDef | Function):
            if not any(getattr(each, "attr", "") == "setter" for each in node.decorator_list):
                yield node.name, (node, ast.get_docstring(node))
        elif isinstance(node, Assignment):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name):
                yield target.id, (node, ast.get_docstring(ast.Module([following], [])))


@functools.cache
def public_modules() -> list[Module]:
    integrations = ROOT.glob("client/tensorloft/integrations/[!_]*")
    names = sorted(f"tensorloft.integrations.{path.stem}" for path in integrations)
    return [module(name) for name in ("tensorloft", "tensorloft.programs", *names)]


def public_names() -> list[tuple[Module, str]]:
    return [(each, name) for each in public_modules() for name in each.public_names()]


def parameter_text(source: Module, node: ast.arg, default: ast.expr | None = None) -> str:
    annotation = f": {source.annotation(node.annotation)}" if node.annotation else ""
    return node.arg + annotation + (f" = {source.text(default)}" if default else "")


def unpacked_keywords(source: Module, node: ast.arg | None) -> list[str]:
    """Return the keywords that `**options: Unpack[...]` stands for, and none for anything else.

    A TypedDict has no defaults, so they come from the function beside it that takes its keys.
    """
    annotation = source.annotation(node.annotation) if node and node.annotation else ""
    if not (unpacked := re.fullmatch(r"Unpack\[(\w+)\]", annotation)):
        return []
    options = source.find(unpacked[1])
    for each, _ in options.module.definitions.values():
        given = each.args if isinstance(each, Function) else None
        if given and {keyword.arg for keyword in given.kwonlyargs} == members(options).keys():
            parameter = functools.partial(parameter_text, options.module)
            return list(map(parameter, given.kwonlyargs, given.kw_defaults))
    sys.exit(f"No function beside {unpacked[1]} takes just its keys as keywords")


def signature(name: str, function: Definition, is_method: bool) -> str:
    source, given = function.module, function.node.args
    parameter = functools.partial(parameter_text, source)
    unpacked = unpacked_keywords(source, given.kwarg)
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = list(map(parameter, positional, defaults))
    if len(given.posonlyargs) > is_method:
        parts.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs or unpacked:
        parts.append(f"*{parameter(given.vararg) if given.vararg else ''}")
    parts += map(parameter, given.kwonlyargs, given.kw_defaults)
    parts += unpacked
    if given.kwarg and not unpacked:
        parts.append(f"**{parameter(given.kwarg)}")
    parts = parts[is_method:]
    returns = function.node.name != "__init__" and function.node.returns
    end = f" -> {source.annotation(returns)}" if returns else ""
    line = f"{name}({', '.join(parts)}){end}"
    if len(line) <= SIGNATURE_WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){end}"])


def members(owner: Definition) -> dict[str, Definition]:
    """Return what a class defines, and what it inherits from classes that have no entry."""
    found = {}
    for base in filter(None, (owner.module.find(owner.module.text(b)) for b in owner.node.bases)):
        if isinstance(base.node, ast.ClassDef) and not base.is_public:
            found |= members(base)
    own = named_statements(owner.node.body)
    return found | {name: Definition(owner.module, *each) for name, each in own}


def takes_private_class(function: Definition) -> bool:
    """Such a constructor is not for users, who get the object from another call."""
    names = re.findall(r"\b[A-Z]\w+", signature("", function, True))
    used = filter(None, map(function.module.find, names))
    return any(isinstance(each.node, ast.ClassDef) and not each.is_public for each in used)


def attribute_row(name: str, member: Definition) -> list[str]:
    node, source = member.node, member.module
    kind = node.returns if isinstance(node, Function) else getattr(node, "annotation", None)
    value = getattr(node, "value", None)
    default = f" = {source.text(value)}" if isinstance(value, ast.Constant | ast.Tuple) else ""
    shown = f"`{source.annotation(kind)}`" if kind else ""
    return [f"`{name}{default}`", shown, member.docstring or ""]


def describe_class(name: str, owner: Definition) -> Iterator[str]:
    found = members(owner)
    constructor = found.get("__init__")
    if constructor and not takes_private_class(constructor):
        yield fenced(signature(name, constructor, True))
        yield from prose(owner.docstring)
        yield from prose(constructor.docstring)
    else:
        yield from prose(owner.docstring)
    bases = [owner.module.text(each) for each in owner.node.bases]
    if shown := [b for b in bases if not (base := owner.module.find(b)) or base.is_public]:
        yield f"Subclass of {', '.join(f'`{each}`' for each in shown)}."
    if "__enter__" in found:
        yield "It is a context manager."
    public = {k: v for k, v in found.items() if k in OPERATORS or not k.startswith("_")}
    methods = {
        key: each
        for key, each in public.items()
        if isinstance(each.node, Function) and not each.decorators & {"property", "cached_property"}
    }
    if rows := [attribute_row(key, each) for key, each in public.items() if key not in methods]:
        yield table(["Attribute", "Type", "Meaning"], rows)
    has_hooks = bool(bases) and ".integrations." in owner.module.name
    for key, method in methods.items():
        if has_hooks and not method.docstring:  # Only the framework calls it.
            continue
        on_class = method.decorators & {"classmethod", "staticmethod"}
        called = f"{name}.{key}" if on_class else key
        yield f"#### `{name}.{key}`"
        yield fenced(signature(called, method, "staticmethod" not in method.decorators))
        yield from prose(method.docstring)


def describe(name: str, definition: Definition) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(definition.node, ast.ClassDef):
        yield from describe_class(name, definition)
        return
    if isinstance(definition.node, Function):
        yield fenced(signature(name, definition, False))
    else:
        yield fenced(f"{name} = {definition.module.text(definition.node.value)}")
    yield from prose(definition.docstring)


def type_aliases(definitions: Iterable[Definition], shown: str) -> list[list[str]]:
    """Return a row for each private alias that the text `shown` of these definitions uses."""
    found = {}
    for definition in definitions:
        for name in re.findall(r"\b[A-Z]\w+", definition.module.text(definition.node)):
            alias = definition.module.find(name) if re.search(rf"\b{name}\b", shown) else None
            if alias and getattr(getattr(alias.node, "annotation", None), "id", "") == "TypeAlias":
                value = alias.module.annotation(alias.node.value)
                found[name] = [f"`{name}`", f"`{value}`", alias.docstring or ""]
    return sorted(found.values())


def is_error(definition: Definition) -> bool:
    return definition.module.name == "tensorloft._core.errors"


def library_page() -> Iterator[str]:
    yield "# Library reference"
    yield NOTICE
    yield (
        "Every public name. The [glossary](architecture.md#glossary) defines the terms, and the "
        "[command](commands.md) has a page of its own. Any call to a server can also raise "
        "`Unauthenticated`, `PermissionDenied` or `Unavailable`."
    )
    for home in public_modules():
        found = {name: home.find(name) for name in home.public_names()}
        if missing := [name for name, each in found.items() if each is None]:
            sys.exit(f"Cannot find where {home.name} gets {missing[0]}; import it by its full name")
        errors = {name: each for name, each in found.items() if is_error(each)}
        names = [name for name in (*LEADING_NAMES, *found) if name in found.keys() - errors.keys()]
        names = list(dict.fromkeys(names))
        yield f"## `{home.name}`"
        yield from prose(ast.get_docstring(home.tree))
        yield ", ".join(map(link, [f"`{name}`" for name in names] + ["Errors"] * bool(errors)))
        entries = "\n\n".join(part for name in names for part in describe(name, found[name]))
        yield entries
        if aliases := type_aliases(found.values(), entries):
            yield f"### Type aliases of `{home.name}`"
            yield "These shorten the signatures above, and are not for importing."
            yield table(["Alias", "Stands for", "Meaning"], aliases)
        if errors:
            rows = [
                [f"`{name}`", f"`{each.module.text(each.node.bases[0])}`", each.docstring]
                for name, each in errors.items()
            ]
            yield "### Errors"
            yield table(["Error", "Subclass of", "Meaning"], rows)


# The command


def option_rows(command: click.Command) -> list[list[str]]:
    context = click.Context(command)
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = filter(None, (each.get_help_record(context) for each in options))
    return [[f"`{flags}`", meaning] for flags, meaning in records]


def describe_command(path: str, command: click.Command, common: list[list[str]]) -> Iterator[str]:
    yield f"{'#' * (2 + path.count(' '))} `{path}`"
    if isinstance(command, click.Group):
        yield from prose(command.help)
        for name, each in command.commands.items():
            if not each.hidden:
                yield from describe_command(f"{path} {name}", each, common)
        return
    yield fenced(" ".join([path, *command.collect_usage_pieces(click.Context(command))]), "text")
    yield from prose(command.help)
    rows = option_rows(command)
    if all(row in rows for row in common):
        rows = [row for row in rows if row not in common]
    else:
        yield "It takes only the options below." if rows else "It takes no options."
    if rows:
        yield table(["Option", "Meaning"], rows)


def commands_page() -> Iterator[str]:
    command = functools.partial(cli.get_command, click.Context(cli))
    common = option_rows(command("whoami"))  # It connects, and has no option of its own.
    yield "# Command reference"
    yield NOTICE
    yield "Every command and option of `tensorloft`. `--help` after any command prints the same."
    yield table(
        ["For", "Commands"],
        [
            [section, ", ".join(link(f"`tensorloft {name}`") for name in names)]
            for section, names in COMMANDS.items()
        ],
    )
    yield "Unless it says otherwise, a command also takes these options, to reach a server:"
    yield table(["Option", "Meaning"], common)
    for section, names in COMMANDS.items():
        yield f"## {section}"
        for name in names:
            yield from describe_command(f"tensorloft {name}", command(name), common)


def main() -> None:
    for name, page in ("docs/reference.md", library_page), ("docs/commands.md", commands_page):
        path, text = ROOT / name, "\n\n".join(page()) + "\n"
        if "--check" not in sys.argv:
            path.write_text(text, encoding="utf-8", newline="\n")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{name} is out of date; run `make reference`")


if __name__ == "__main__":
    main()
