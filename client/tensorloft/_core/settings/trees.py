"""Settings of the tensor store."""

from dataclasses import dataclass

import click

from tensorloft._core.settings.option import option


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """The options of `serve` for uploads, the trash, garbage, compaction and free space."""

    gc_interval_s: float = option(
        600.0, "Seconds between garbage collections; 0 turns them off.", click.FloatRange(0)
    )
    trash_days: float = option(
        7.0,
        "Days for which data that users delete can be restored from the trash.",
        click.FloatRange(0, 36_500),
    )
    compact_after_s: float = option(
        86400.0,
        "Age in seconds after which versions are compacted while the server is idle.",
        click.FloatRange(0),
    )
    compact_idle_s: float = option(
        30.0,
        "Seconds without a save or a load before history is compacted; 0 turns automatic "
        "compaction off.",
        click.FloatRange(0),
    )
    upload_idle_s: float = option(
        60.0,
        "Seconds of silence after which an unfinished upload may be garbage collected.",
        click.FloatRange(0.1),
    )
    reserve_mb: int = option(32, "Disk space that saves and logging leave free.", click.IntRange(0))
