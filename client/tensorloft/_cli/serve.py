"""`tensorloft serve`."""

import dataclasses
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from tensorloft._core.errors import InvalidInput
from tensorloft._core.settings import Settings
from tensorloft._core.text import unquoted


def server_module(name: str) -> ModuleType:
    """Import a module of the server, whose dependencies a plain install lacks."""
    if sys.platform == "win32":
        raise InvalidInput(
            "the server does not run on Windows, as it needs POSIX file locks and resource limits; "
            "run it under WSL 2, in a container or on Linux, and connect to it from here"
        )
    try:
        return import_module(f"tensorloft_server.serve.{name}")
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"this command needs the `server` extra ({error.name} is missing); install it with "
            '`pip install ".[server]"` in a checkout of Tensorloft'
        ) from None


class _Setting(click.Option):
    """Takes a value as people type or save it; a blank one means the default."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return unquoted(super().resolve_envvar_value(ctx)) or None

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if isinstance(value, str):
            value = unquoted(value) or self.get_default(ctx)
            if value and isinstance(self.type, click.Path):
                value = Path(value).expanduser()  # No shell has seen a unit file or an env file.
        return super().type_cast_value(ctx, value)


def setting_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add an option for each named field of `Settings`, or with no names for all of them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for field in reversed(dataclasses.fields(Settings)):
            if names and field.name not in names:
                continue
            fixed = field.default is not dataclasses.MISSING
            command = click.option(
                f"--{field.name.replace('_', '-')}",
                cls=_Setting,
                default=field.default if fixed else field.default_factory,
                show_default=fixed,
                envvar=f"TENSORLOFT_{field.name.upper()}",
                **({"is_flag": True} if field.default is False else {}),
                **field.metadata,
            )(command)
        return command

    return decorate


@click.command("serve")
@click.argument(
    "paths", nargs=-1, type=click.Path(exists=True, path_type=Path), metavar="[PATH]..."
)
@click.option(
    "--demo",
    cls=_Setting,
    is_flag=True,
    envvar="TENSORLOFT_DEMO",
    help="Train a small model at a few learning rates, and open a board on it.",
)
@setting_options()
def serve_command(paths: tuple[Path, ...], demo: bool, **settings: Any) -> None:
    """Run the server.

    A PATH that is a log folder is synced continuously and gets a board. A PATH that is a checkpoint
    is imported. Every option can also be set in an environment variable, TENSORLOFT_<OPTION>.
    """
    server = server_module("main")
    import_module("tensorloft_server.storage.catalog").check_database(settings["database"])
    from tensorloft._cli.serve_paths import classify_paths

    server.serve(Settings(**settings), classify_paths(paths), demo)
