"""The `http` lane: ranges of blobs, by `sendfile`, to whoever has a load plan's signed URL."""

from typing import Final

from aiohttp import web

from tensorloft_server.domains import Domains
from tensorloft_server.trees.loads import BLOB_ROUTE

# Callers chose these bytes, so a browser must never take them for a page.
_HEADERS: Final = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def install(app: web.Application, domains: Domains) -> None:
    async def send_blob(request: web.Request) -> web.FileResponse:
        path = domains.trees.loads.file_of(request.match_info["ticket"])
        return web.FileResponse(path, chunk_size=1 << 20, headers=_HEADERS)

    app.router.add_get(f"{BLOB_ROUTE}/{{ticket}}", send_blob)
