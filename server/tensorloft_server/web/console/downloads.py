"""Downloads of a version's weights and files, streamed from the store as the browser reads."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import chain
from typing import Final
from urllib.parse import quote

from aiohttp import web

from tensorloft._core.errors import InvalidInput, NotFound
from tensorloft._values.weights.export import Export, origin_metadata
from tensorloft._values.weights.models import version_files
from tensorloft._values.weights.safetensors import encode_safetensors
from tensorloft_server.trees.ranges import Chunk
from tensorloft_server.trees.versions import StoredVersion
from tensorloft_server.web.console.page_requests import PageRequest, view
from tensorloft_server.web.streaming import next_batch

routes: Final = web.RouteTableDef()


@routes.get("/w/{workspace}/download")
@view
def _download(page: PageRequest) -> web.Response:
    trees = page.domains.trees
    version = trees.resolve(page.caller, page.query("ref"))
    outline = trees.outline(version)
    if path := page.query("file"):
        if not (file := version_files(outline, version.ref).get(path)):
            raise NotFound(f"{version.ref} has no file {path[:200]!r}; see its list of files")
        chunks = page.domains.ranges.read(version, file, range(file.size_bytes))
        return _attachment(path.rpartition("/")[2], file.size_bytes, chunks)

    def fetch(numbers: Sequence[int]) -> Iterator[memoryview]:
        chunks = chain.from_iterable(trees.read_each(version, numbers))
        return (memoryview(each).cast("B") for each in chunks if len(each))

    metadata = json.loads(version.metadata_json or "{}")
    whole = trees.outlines.whole(version)  # The file's metadata has the leaves that are no tensors.
    try:
        export = Export(version.ref, whole, fetch, metadata=metadata, dequantize=True)
        size_bytes, parts = encode_safetensors(export, export.rows)
    except InvalidInput as error:
        raise InvalidInput(
            f"{version.ref} cannot be downloaded as a single safetensors file, so use "
            f"`tensorloft pull`: {error}"
        ) from None
    name = f"{_file_stem(version)}.safetensors"
    return _attachment(name, size_bytes, parts)


@routes.get("/w/{workspace}/metadata")
@view
def _metadata(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    origin = page.domains.trees.outline(version).manifest.origin
    both = {
        "version": json.loads(version.metadata_json or "{}"),
        "file": dict(origin_metadata(origin, version.ref)),
    }
    text = json.dumps(both, ensure_ascii=False, indent=1, default=repr).encode(errors="replace")
    name = f"{_file_stem(version)}.json"
    return _attachment(name, len(text), iter([text]))


def _file_stem(version: StoredVersion) -> str:
    return f"{version.name.replace('/', '-')}-{version.number}"


def _attachment(name: str, size_bytes: int, chunks: Iterator[Chunk]) -> web.Response:
    """The length is told first, so a browser knows a download that damage has cut short."""

    first = next_batch(chunks)  # Here, an error can still become a page.

    async def body() -> AsyncIterator[bytes]:
        yield first
        while batch := await asyncio.to_thread(next_batch, chunks):
            yield batch

    headers = {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Length": str(size_bytes),
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return web.Response(body=body(), headers=headers)
