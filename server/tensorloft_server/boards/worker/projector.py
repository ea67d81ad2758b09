"""The projector's tab and static files. The server answers its data routes."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin, projector
from werkzeug import Request

_FOLDER: Final = Path(projector.__file__).with_name("tf_projector_plugin")
_FILES: Final = {
    "index.js": "text/javascript",
    "projector_binary.html": "text/html",
    "projector_binary.js": "text/javascript",
}
_NAME_IN_QUERY: Final = re.compile(rb"([?&](?:run|name)=)\$\{(\w+)\}")


class ProjectorPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """TensorBoard's projector, without the half that reads a log folder."""

    plugin_name = "projector"

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        return {f"/{name}": Request.application(functools.partial(_serve, name)) for name in _FILES}

    def is_active(self) -> bool:
        return False  # The data provider's list of plugins decides.

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", disable_reload=True)


def _serve(name: str, request: Request) -> Any:
    return http_util.Respond(request, _content(name), _FILES[name])


@functools.cache
def _content(name: str) -> bytes:
    """Return a file made fit for a path prefix, and for names with `&`, `#`, `+` or `%`."""
    data = (_FOLDER / name).read_bytes().replace(b"url(/font-", b"url(../../../font-")
    return _NAME_IN_QUERY.sub(rb"\1${encodeURIComponent(\2)}", data)
