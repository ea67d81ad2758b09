"""Where a local server is by default, and the file by which clients find it."""

import os
from pathlib import Path
from typing import Final

import platformdirs

from tensorloft._core.text import unquoted

DEFAULT_PORT: Final = 7070
CONNECTION_FILE: Final = "connection.json"


def default_data_folder() -> Path:
    chosen = unquoted(os.environ.get("TENSORLOFT_DATA"))
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path("tensorloft")
