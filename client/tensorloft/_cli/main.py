"""The command table, and the turning of errors into one line and an exit status."""

import os
import sys
from importlib import import_module
from typing import Final

import click

from tensorloft import __version__
from tensorloft._core.errors import TensorloftError

# Section: command: (module, summary). A module is imported only when its command runs, and holds
# it as `NAME_command`.
COMMANDS: Final = {
    "Server": {
        "serve": ("serve", "Run the server."),
    },
    "Runs and boards": {
        "sync": ("runs", "Send a folder of event files to the server."),
        "scalars": ("runs", "Export an experiment's scalars."),
        "experiment": ("runs", "List, rank, rename and delete experiments."),
        "trial": ("runs", "Find, inspect, rename and delete trials."),
        "findings": ("findings", "Show what went wrong in a trial's weights."),
        "first-difference": ("findings", "Find the first checkpoint at which two runs differ."),
        "import": ("files", "Import a folder of checkpoints as a trial."),
        "upload": ("upload", "Send what jobs have left in the spool."),
        "board": ("boards", "Launch, list, open and kill TensorBoards."),
    },
    "Trees": {
        "push": ("files", "Store a weights file or a folder."),
        "pull": ("files", "Write a version to a weights file or a folder."),
        "publish": ("files", "Turn a checkpoint into a model folder without copying it."),
        "ls": ("trees", "List trees, or the versions of a tree."),
        "show": ("files", "Show a version and its tensors."),
        "rm": ("trees", "Delete a version, or a whole tree."),
        "alias": ("aliases", "Name versions, as in model@production."),
        "stats": ("programs", "Summarise each tensor of a version."),
        "diff": ("programs", "Show what differs between two versions."),
        "compute": ("programs", "Evaluate an expression on the server."),
    },
    "Access": {
        "login": ("login", "Log in to a server and remember it."),
        "logout": ("login", "Revoke and forget the saved login."),
        "whoami": ("login", "Show which user you are logged in as."),
        "user": ("access", "Manage users."),
        "audit": ("access", "Show who did what."),
        "token": ("access", "Manage tokens."),
        "workspace": ("access", "Manage workspaces and their members."),
    },
    "Administration": {
        "usage": ("space", "Report the space used and saved."),
        "trash": ("space", "List and restore what has been deleted."),
        "webhook": ("webhooks", "Get notified when a trial fails or an alias moves."),
        "gc": ("space", "Reclaim the space that nothing uses."),
        "compact": ("admin", "Compress the history of trees."),
        "fsck": ("admin", "Check stored data."),
        "backup": ("admin", "Copy a running server's data to a folder."),
        "restore": ("admin", "Create a store from a backup."),
        "move": ("admin", "Copy a stopped server's store to another database and blob store."),
    },
}
_MODULES: Final = {name: row[0] for rows in COMMANDS.values() for name, row in rows.items()}


class _Commands(click.Group):
    """The top-level group, which imports a command only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"tensorloft._cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name.replace('-', '_')}_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, rows in COMMANDS.items():
            with formatter.section(section):
                formatter.write_dl([(name, summary) for name, (_, summary) in rows.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tensorloft")
def cli() -> None:
    """One server for a training run's TensorBoards, tensors and pytrees."""


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach us as statuses anyway.
    try:
        cli(prog_name="tensorloft")
    except (TensorloftError, OSError) as error:
        from tensorloft._core.text import printable

        click.echo(f"Error: {printable(str(error), keep_lines=True)}", err=True)
        sys.exit(1)
