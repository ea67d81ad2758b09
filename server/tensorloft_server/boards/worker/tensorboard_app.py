"""Stock TensorBoard as a WSGI application, reading from the server that proxied each request."""

import argparse
import functools
import io
import ssl
import zipfile
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Final
from wsgiref.types import WSGIApplication

import grpc
from tensorboard import assets
from tensorboard.backend import application
from tensorboard.data import grpc_provider
from tensorboard.plugins.audio.audio_plugin import AudioPlugin
from tensorboard.plugins.core.core_plugin import CorePluginLoader
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin
from tensorboard.plugins.distribution.distributions_plugin import DistributionsPlugin
from tensorboard.plugins.graph.graphs_plugin import GraphsPlugin
from tensorboard.plugins.histogram.histograms_plugin import HistogramsPlugin
from tensorboard.plugins.image.images_plugin import ImagesPlugin
from tensorboard.plugins.mesh.mesh_plugin import MeshPlugin
from tensorboard.plugins.metrics.metrics_plugin import MetricsPlugin
from tensorboard.plugins.pr_curve.pr_curves_plugin import PrCurvesPlugin
from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
from tensorboard.plugins.text.text_plugin import TextPlugin

from tensorloft_server.boards.worker import fast_json, fast_points
from tensorloft_server.boards.worker.contract import Ticket
from tensorloft_server.boards.worker.fast_hparams import HParamsPlugin
from tensorloft_server.boards.worker.projector import ProjectorPlugin

ticket: Final[ContextVar[Ticket]] = ContextVar("ticket")
"""That of the request which this thread is answering."""

# In the order of their tabs. Those left out read files, and one installed by a third party might
# carry one board's data over to the next.
_PLUGINS: Final = (
    MetricsPlugin,
    ScalarsPlugin,
    CustomScalarsPlugin,
    ImagesPlugin,
    AudioPlugin,
    GraphsPlugin,
    DistributionsPlugin,
    HistogramsPlugin,
    TextPlugin,
    PrCurvesPlugin,
    HParamsPlugin,
    MeshPlugin,
    ProjectorPlugin,
)
_EVERY_POINT: Final = 2**31 - 1
_CALL_TIMEOUT_S: Final = 120
_CHANNEL_OPTIONS: Final = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


def build(arguments: Sequence[str], roots_pem: str) -> WSGIApplication:
    fast_json.install()
    core = CorePluginLoader()
    parser = argparse.ArgumentParser()
    core.define_flags(parser)
    flags = parser.parse_args(arguments)
    # Users write 0 for "all", as `--logdir` takes it. To a data provider it means "none".
    flags.samples_per_plugin = {
        plugin: count or _EVERY_POINT for plugin, count in (flags.samples_per_plugin or {}).items()
    }
    provider = fast_points.Provider("Tensorloft", _TicketedStub(roots_pem))
    app: WSGIApplication = application.TensorBoardWSGIApp(
        flags, [core, *_PLUGINS], provider, _assets
    )
    return app


def _assets() -> io.BytesIO:
    """Return TensorBoard's static files as a ZIP, made fit to be served under a prefix."""
    result = io.BytesIO()
    stock = assets.get_default_assets_zip_provider()
    with stock() as file, zipfile.ZipFile(file) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            if name == "index.html":
                target.writestr(name, source.read(name).replace(b"url(/font-", b"url(font-"))
            elif not name.startswith("tf-imports/"):  # The debugger's editor: 7 MB to compress.
                target.writestr(name, source.read(name))
    return result


class _TicketedStub:
    """A data-provider stub whose every call goes where the ticket says, with its credential."""

    def __init__(self, roots_pem: str) -> None:
        self._roots_pem = roots_pem

    def __getattr__(self, method: str) -> Callable[[Any], Any]:
        held = ticket.get()
        return functools.partial(
            getattr(_stub(held.provider_address, held.provider_name, self._roots_pem), method),
            metadata=(("authorization", f"Bearer {held.credential}"),),
            timeout=_CALL_TIMEOUT_S,
        )


@functools.lru_cache(maxsize=32)
def _stub(address: str, name: str, roots_pem: str) -> Any:
    if not roots_pem:
        return grpc_provider.make_stub(grpc.insecure_channel(address, _CHANNEL_OPTIONS))
    system = ssl.get_default_verify_paths().cafile
    roots = roots_pem.encode() + (Path(system).read_bytes() if system else b"")
    options = [*_CHANNEL_OPTIONS, *([("grpc.ssl_target_name_override", name)] if name else [])]
    return grpc_provider.make_stub(
        grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), options)
    )
