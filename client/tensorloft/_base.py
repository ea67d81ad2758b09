"""What each area's share of `Loft` and of `Trial` builds on."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorloft._connection import Connection

if TYPE_CHECKING:
    from tensorloft._loft import Loft


class LoftBase:
    _connection: Connection
    _on_close: list[Callable[[], None]]
    """Run by `close`, last first, while the connection still works: for unfinished writes."""


class TrialBase:
    _loft: "Loft"
    id: int
    name: str
    experiment: str
    """The name of its experiment."""

    def flush(self) -> None:
        """Return once the server has stored everything logged so far."""
        raise NotImplementedError
