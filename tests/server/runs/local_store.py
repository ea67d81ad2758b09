"""The domains in this process, on a store that a test can reach into."""

from contextlib import contextmanager

import sqlalchemy as sa

from tensorloft._core.settings import Settings
from tensorloft.proto.v1 import runs_pb2 as pb
from tensorloft_server.access.caller import Caller
from tensorloft_server.domains import Domains
from tensorloft_server.runs.series.queries import PointQuery
from tensorloft_server.runs.wire import decode_batch
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store

ADMIN = Caller(1, "admin", "", is_admin=True, roles={}, workspace_id=1)


class Store:
    """The service on a catalog that the test can reach into."""

    def __init__(self, runtime):
        self.runtime, self.catalog = runtime, runtime.catalog
        self.domains = Domains(runtime)
        self.domains.access.bootstrap(None)
        self.runs = self.domains.runs
        self.trial = self.runs.open_trial(ADMIN, "sweep", "a")[0]
        self.sequence = 0

    def log(self, steps=(), media=(), tag="loss"):
        self.sequence += 1
        scalars = [{"tag": tag, "steps": steps, "values": [step / 2 for step in steps]}]
        request = pb.LogRequest(
            trial_id=self.trial.id,
            writer_id="w",
            sequence=self.sequence,
            scalars=scalars,
            media=media,
        )
        return self.runs.log(ADMIN, decode_batch(request))

    def steps(self, tag="loss", **query):
        return self.runs.read_scalars(ADMIN, "sweep", "a", tag, PointQuery(**query))[
            0
        ].steps.tolist()

    def run(self, statement):
        with self.catalog.write() as connection:
            result = connection.execute(statement)
            return result.scalar() if result.returns_rows else None

    def flip_a_bit(self, table):
        data = self.run(
            sa.select(table.c.data).order_by(sa.func.length(table.c.data).desc()).limit(1)
        )
        self.run(
            table.update()
            .where(table.c.data == data)
            .values(data=data[:-1] + bytes([data[-1] ^ 1]))
        )


@contextmanager
def opened(data, database=None, blobs=None, **settings):
    settings = Settings(data=data, **settings)
    catalog = open_catalog(data, database)
    try:
        store = open_store(catalog, open_blobs(data, blobs))
        yield Store(Runtime(settings, store, Endpoints(settings, 0, 0)))
    finally:
        catalog.close()
