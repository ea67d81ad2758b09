"""What every domain is given: the settings, the store, and where this server can be reached."""

import threading
import uuid
from dataclasses import dataclass, field

from tensorloft._core.settings import Settings
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.runtime.readiness import Readiness
from tensorloft_server.runtime.signing import Signer
from tensorloft_server.storage.store import Store


@dataclass
class Runtime:
    """What the domains and listeners of one running server share."""

    settings: Settings
    store: Store
    endpoints: Endpoints
    replica_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """New at every start."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """Set when shutdown begins. Endless streams must then end, with `Unavailable`."""

    def __post_init__(self) -> None:
        self.catalog = self.store.catalog
        self.blobs = self.store.blobs
        self.signer = Signer(self.store.secret)
        self.readiness = Readiness(self.store)
