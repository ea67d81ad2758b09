"""The server's settings. They live with the client so that `serve --help` needs no server."""

from dataclasses import dataclass

from tensorloft._settings.access import AccessSettings
from tensorloft._settings.boards import BoardSettings
from tensorloft._settings.core import CoreSettings
from tensorloft._settings.kubernetes import KubernetesSettings
from tensorloft._settings.programs import ProgramSettings
from tensorloft._settings.trees import TreeSettings


@dataclass(frozen=True, kw_only=True)
class Settings(
    KubernetesSettings, ProgramSettings, BoardSettings, TreeSettings, AccessSettings, CoreSettings
):
    """Each field is an option of `serve`, `--like-this`, and a variable, `TENSORLOFT_LIKE_THIS`."""
