"""Settings of the `kubernetes` pool."""

from dataclasses import dataclass
from pathlib import Path

import click

from tensorloft._core.settings.option import option


@dataclass(frozen=True, kw_only=True)
class KubernetesSettings:
    """The options of `serve` that describe board pods."""

    kubernetes_image: str | None = option(
        None, "Image for board pods; setting it enables the kubernetes pool."
    )
    kubernetes_namespace: str = option("tensorloft-boards", "Namespace of board pods.")
    kubernetes_pool_size: int = option(
        100,
        "Maximum number of board pods across all replicas; further boards are queued.",
        click.IntRange(0),
    )
    kubernetes_cpu: str = option("1", "CPU limit of a board pod.")
    kubernetes_memory: str = option("1Gi", "Memory limit of a board pod.")
    kubernetes_legacy_ca: bool = option(
        False, "Accept a cluster CA that lacks the extensions that strict X.509 checks require."
    )
    kubernetes_pod_spec: Path | None = option(
        None,
        "YAML file of further fields for a board pod's spec, such as nodeSelector.",
        click.Path(exists=True, dir_okay=False, path_type=Path),
    )
