"""The options that every client command takes."""

import functools
from collections.abc import Callable
from typing import Any

import click

import tensorloft


def with_loft(command: Callable[..., None]) -> Callable[..., None]:
    """Add the connection options, and pass an open `Loft` as the first argument."""

    @click.option("--workspace", "-w", help="Workspace name or id.  [default: workspace 1]")
    @click.option("--address", help="Server, as HOST:PORT.  [default: TENSORLOFT_ADDRESS]")
    @click.option("--token", help="Access token.  [default: TENSORLOFT_TOKEN]")
    @click.option("--ca-file", help="PEM file of the certificate authority to trust; implies TLS.")
    @functools.wraps(command)
    def connected(
        *,
        workspace: str | None,
        address: str | None,
        token: str | None,
        ca_file: str | None,
        **arguments: Any,
    ) -> None:
        with tensorloft.connect(address, token, workspace, ca_file=ca_file) as loft:
            command(loft, **arguments)

    return connected
