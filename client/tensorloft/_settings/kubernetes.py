"""Settings of the `kubernetes` pool."""

from dataclasses import dataclass

from tensorloft._settings.option import option


@dataclass(frozen=True, kw_only=True)
class KubernetesSettings:
    kubernetes_image: str | None = option(None, "Image for board pods; turns that pool on.")
