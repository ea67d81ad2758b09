"""Settings of boards and their pools."""

from dataclasses import dataclass

import click

from tensorloft._core.settings.option import option

_COUNT = click.IntRange(0)


@dataclass(frozen=True, kw_only=True)
class BoardSettings:
    """The options of `serve` for boards' quotas, pools and timeouts."""

    lazy_shared_worker: bool = option(
        False, "Start the shared TensorBoard worker on first use, and not with the server."
    )
    shared_boards_per_user: int = option(1000, "Most live shared boards of one user.", _COUNT)
    dedicated_boards_per_user: int = option(
        16, "Most live boards of one user in the other pools.", _COUNT
    )
    process_pool_size: int = option(
        16, "Workers of the process pool on this replica; further boards queue.", _COUNT
    )
    board_idle_timeout_s: float = option(
        300.0,
        "Default idle time after which a board outside the shared pool ends; 0 is never.",
        click.FloatRange(0, 365 * 86400),
    )
    board_start_timeout_s: float = option(
        600.0, "How long a board's worker may take to answer.", click.FloatRange(1, 86400)
    )
    board_lease_s: float = option(
        15.0,
        "How long a replica may be silent before another takes over its boards.",
        click.FloatRange(1, 3600),
    )
