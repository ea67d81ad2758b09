"""Freeze a store and its backup, once for each format and schema. `make release` runs this."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from alembic.config import Config
from alembic.script import ScriptDirectory

from tensorloft_server.storage.store import FORMAT_VERSION
from tests.promises import contents
from tests.support.server import ServerProcess

FOLDER = Path(__file__).with_name("stores")


def present_archive():
    config = Config()
    config.set_main_option("script_location", "tensorloft_migrations:.")
    revision = ScriptDirectory.from_config(config).get_current_head()
    return FOLDER / f"format-{FORMAT_VERSION}-schema-{revision}.tar.xz"


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def freeze(archive):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with ServerProcess(scratch / "data") as server, server.connect() as admin:
            token = contents.fill(server, scratch)
            seen = contents.observe(server, token, scratch)
            admin.backup(scratch / "backup")
        (scratch / "seen.json").write_text(json.dumps({"token": token, "seen": seen}, indent=1))
        with tarfile.open(archive, "x:xz") as tar:
            for part in "data", "backup", "seen.json":
                tar.add(scratch / part, part, filter=_without_owner)


if __name__ == "__main__" and not present_archive().exists():
    sys.orig_argv[0] = "python"  # A trial records its command, and the path is this machine's.
    freeze(present_archive())
