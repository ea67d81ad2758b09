"""What `serve` does through the public client once it is up: its PATHs and the demo."""

import glob
import logging
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import tensorloft
from tensorloft._core.discovery import default_data_folder
from tensorloft._core.errors import InvalidInput, NotFound, TensorloftError
from tensorloft._core.progress import byte_progress
from tensorloft._core.settings import Settings
from tensorloft._core.settings.paths import ServedPath
from tensorloft._core.text import printable
from tensorloft._core.units import human_bytes
from tensorloft_server.serve import demo as demonstration

log = logging.getLogger(__name__)


@contextmanager
def run_startup_tasks(
    connection: Mapping[str, str], settings: Settings, paths: Sequence[ServedPath], demo: bool
) -> Iterator[Callable[[], None]]:
    """Import and follow the paths, and yield what prints their links. Safe to do at every start."""
    with ExitStack() as stack:
        loft = stack.enter_context(
            tensorloft.connect(
                connection["address"],
                connection["token"],
                workspace=1,
                ca_file=connection.get("ca_file"),
                tls_name=connection.get("tls_name"),
            )
        )
        boards: dict[str, str] = {}
        trees = []
        for each in paths:
            if each.tree is not None:
                trees += _import(loft, each, each.tree, settings.data)
            if each.experiment is not None:
                experiment_id = stack.enter_context(_following(loft, each.path, each.experiment))
                boards[each.experiment] = _find_or_launch_board(loft, experiment_id)
        if demo:
            boards[demonstration.EXPERIMENT] = _find_or_launch_board(loft, demonstration.run(loft))

        def print_links() -> None:
            views = {demonstration.EXPERIMENT: demonstration.VIEW} if demo else {}
            lines = [
                f"Board on {name}:\n  {loft.boards.url(board)}{views.get(name, '')}"
                for name, board in boards.items()
            ]
            lines += [f"Stored {tree.ref} ({human_bytes(tree.size_bytes)})" for tree in trees]
            commands = [["show", tree.name] for tree in trees[:1]]
            commands += demonstration.commands_to_try() if demo else []
            if commands:
                lines.append("\nTry, in another terminal:")
                lines += [f"  {_command(settings)} {shlex.join(each)}" for each in commands]
            for board in list(boards.values())[-1:]:
                again = f"tensorloft board open {board[:8]}"
                lines.append(f"\nEach link logs in one browser; run `{again}` to get another link.")
            if lines:
                print(printable("\n".join(["", *lines, ""]), keep_lines=True), flush=True)

        yield print_links


def _import(
    loft: tensorloft.Loft, served: ServedPath, name: str, data: Path
) -> list[tensorloft.Version]:
    log.info("importing %s", served.path)
    # Logs are sent as curves, and may still be growing. Of their folder, only the top is a model.
    exclude = [] if served.experiment is None else ["*tfevents*", "*/"]
    with suppress(ValueError):
        inside = data.resolve().relative_to(served.path.resolve())
        exclude.append(f"/{glob.escape(inside.as_posix())}")
    try:
        return [loft.push(served.path, name, exclude=exclude, notice=log.info, unless_stored=True)]
    except InvalidInput as error:
        if served.experiment is None:
            raise
        log.warning("the weights beside the logs were not imported: %s", error)
        return []


@contextmanager
def _following(loft: tensorloft.Loft, path: Path, name: str) -> Iterator[int]:
    """Send what the folder has, yield its experiment's id, and go on sending until the end."""
    log.info("reading %s", path)
    stop = threading.Event()
    chosen = None if name == (path if path.is_dir() else path.parent).name else name
    reported: set[str] = set()

    def notice(text: str) -> None:
        if text not in reported:
            reported.add(text)
            log.warning("%s", text)

    def follow() -> None:
        try:
            loft.sync(path, chosen, follow=True, stop=stop, notice=notice)
        except TensorloftError as error:
            log.error("stopped following %s for new data: %s", path, error)

    with byte_progress(f"Reading {name}") as progress:
        try:
            experiment = loft.sync(path, chosen, notice=notice, progress=progress)
        except (NotFound, InvalidInput):  # Nothing can be read yet, which following will report.
            (at_once := threading.Event()).set()
            experiment = loft.sync(path, chosen, follow=True, stop=at_once)
    thread = threading.Thread(target=follow, name="following a folder", daemon=True)
    thread.start()
    try:
        yield experiment.id
    finally:
        stop.set()
        thread.join()


def _find_or_launch_board(loft: tensorloft.Loft, experiment_id: int) -> str:
    """Return the id of the board that an earlier start opened, or of a new one."""
    for board in loft.boards.list(experiment_ids=[experiment_id], states=["live"]):
        shows = list(board.experiment_ids), list(board.trial_ids)
        if shows == ([experiment_id], []) and board.resource_pool == "shared":
            return loft.boards.wait(board.id).id
    return loft.boards.launch([experiment_id]).id


def _command(settings: Settings) -> str:
    """Return how another terminal reaches this server's command and data folder."""
    script = Path(sys.executable).with_name("tensorloft")
    program = shlex.quote(
        os.path.relpath(script) if script.is_relative_to(Path.cwd()) else "tensorloft"
    )
    if "TENSORLOFT_DATA" in os.environ or settings.data != default_data_folder():
        return f"TENSORLOFT_DATA={shlex.quote(str(settings.data.absolute()))} {program}"
    return program
