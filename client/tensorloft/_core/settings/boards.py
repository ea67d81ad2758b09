"""Settings of boards and their pools."""

from dataclasses import dataclass

import click

from tensorloft._core.settings.option import option

_COUNT = click.IntRange(0)


@dataclass(frozen=True, kw_only=True)
class BoardSettings:
    """The options of `serve` for boards' quotas, pools and timeouts."""

    lazy_shared_worker: bool = option(
        False, "Start the shared TensorBoard worker on first use instead of with the server."
    )
    shared_boards_per_user: int = option(
        1000, "Maximum number of live boards for each user in the shared pool.", _COUNT
    )
    dedicated_boards_per_user: int = option(
        16, "Maximum number of live boards for each user in the other pools.", _COUNT
    )
    process_pool_size: int = option(
        16, "Number of workers in this replica's process pool; further boards are queued.", _COUNT
    )
    board_idle_timeout_s: float = option(
        300.0,
        "Default idle seconds after which a board outside the shared pool ends; 0 means never.",
        click.FloatRange(0, 365 * 86400),
    )
    board_start_timeout_s: float = option(
        600.0,
        "Seconds that a board's worker may take to start answering.",
        click.FloatRange(1, 86400),
    )
    board_lease_s: float = option(
        15.0,
        "Seconds that a replica may be silent before another replica takes over its boards.",
        click.FloatRange(1, 3600),
    )
