"""The server's settings. They live with the client so that `serve --help` needs no server."""

from dataclasses import dataclass

from tensorloft._core.settings.access import AccessSettings
from tensorloft._core.settings.boards import BoardSettings
from tensorloft._core.settings.kubernetes import KubernetesSettings
from tensorloft._core.settings.programs import ProgramSettings
from tensorloft._core.settings.server import CoreSettings
from tensorloft._core.settings.trees import TreeSettings


@dataclass(frozen=True, kw_only=True)
class Settings(
    KubernetesSettings, ProgramSettings, BoardSettings, TreeSettings, AccessSettings, CoreSettings
):
    """Each field is an option of `serve`, `--like-this`, and a variable, `TENSORLOFT_LIKE_THIS`."""
