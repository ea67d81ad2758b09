"""Settings of programs."""

from dataclasses import dataclass

import click

from tensorloft._core.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ProgramSettings:
    """The options of `serve` for programs and findings."""

    program_timeout_s: float = option(
        60.0, "Seconds that one run of a program may take.", click.FloatRange(0.01, 1e6)
    )
    program_memory_mib: int = option(
        2048, "Memory, in MiB, that one run of a program may use.", click.IntRange(16, 1 << 30)
    )
    program_workers: int = option(4, "How many programs may run at once.", click.IntRange(1))
    no_measuring: bool = option(
        False, "Measure a trial's checkpoints only on request, instead of after each save."
    )
