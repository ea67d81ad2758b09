"""`tensorloft login`, `logout` and `whoami`."""

import json
import os
import sys
from typing import Final

import click

import tensorloft
from tensorloft._cli.connect import with_loft
from tensorloft._core.errors import TensorloftError, Unauthenticated
from tensorloft._core.files import write_private
from tensorloft._core.text import printable, read_secret, trimmed
from tensorloft._transport.credentials import Credentials, find_credentials, login_file

password_stdin_option: Final = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input."
)


def piped_secret(noun: str) -> str:
    return read_secret(sys.stdin.buffer.read(), f"the {noun} on standard input")


@click.command("login")
@click.argument("name", required=False)
@click.option("--address", help="Server, as HOST:PORT.  [default: the server in use]")
@password_stdin_option
@click.option("--token", help="Log in with this token instead of a name and password.")
@click.option("--token-stdin", is_flag=True, help="Read the token from standard input.")
@click.option("--link", is_flag=True, help="Print a single-use link that logs a browser in as you.")
@click.option("--ca-file", help="PEM file of the certificate authority to trust; implies TLS.")
@click.option("--workspace", "-w", help="Check that you may use this workspace.")
def login_command(
    name: str | None,
    address: str | None,
    password_stdin: bool,
    token: str | None,
    token_stdin: bool,
    link: bool,
    ca_file: str | None,
    workspace: str | None,
) -> None:
    """Log in as NAME, and remember the server and the token for later commands.

    If you give no NAME and the server has single sign-on, you get a code to confirm in any browser.
    A password is sent to another machine only over TLS (grpcs://), unless the address explicitly
    begins with grpc://.
    """
    if token_stdin:
        token = piped_secret("token")
    if token and (name or password_stdin):
        raise click.UsageError("give a name and a password, or a token, but not both")
    server = find_credentials(address, token, ca_file)
    if link and not name:
        token = server.token
    elif not token:
        token = None if name or password_stdin else _by_sign_on(server)
        token = token or _by_password(server, name, piped=password_stdin or not sys.stdin.isatty())
    with _connect(server, token, workspace) as loft:
        me = loft.access.whoami()
        if workspace:
            loft.access.members()
        if link:
            click.echo(loft.access.login_link())
            return
    saved = {
        "address": _address(server),
        "token": find_credentials(_address(server), token, None).token,
        "ca_file": server.ca_file and str(server.ca_file.resolve()),
        "tls_name": server.tls_name,
    }
    write_private(login_file(), json.dumps(saved, indent=2) + "\n")
    click.echo(f"Logged in to {saved['address']} as {printable(me.name)}.")
    if trimmed(os.environ.get("TENSORLOFT_TOKEN")):
        click.echo("TENSORLOFT_TOKEN is set and overrides this login; unset it.", err=True)


@click.command("logout")
@click.option("--workspace", "-w", expose_value=False, hidden=True)
def logout_command() -> None:
    """Revoke and forget the saved login. An API token is forgotten but not revoked."""
    try:
        saved = json.loads(login_file().read_bytes())
        address, token = saved["address"], saved["token"]
        tls = {key: saved.get(key) for key in ("ca_file", "tls_name")}
        with tensorloft.connect(address, token, "", **tls) as loft:
            loft.access.logout()
    except FileNotFoundError:
        click.echo("There is no saved login.", err=True)
        return
    except (Unauthenticated, ValueError, LookupError, TypeError):
        pass  # There is nothing left to revoke.
    except TensorloftError as error:
        click.echo(
            f"The token could not be revoked, and works until it expires: {printable(str(error))}",
            err=True,
        )
    login_file().unlink()
    click.echo("Logged out.")


@click.command("whoami")
@with_loft
def whoami_command(loft: "tensorloft.Loft") -> None:
    """Show which user you are logged in as."""
    me = loft.access.whoami()
    kind = "a server admin" if me.admin else "a user"
    server = f"{loft._session.connection.address} (Tensorloft {loft.access.server_version()})"
    click.echo(printable(f"{me.name}, {kind} of {server}"))


def _by_sign_on(server: Credentials) -> str | None:
    """Return None if the server has no single sign-on."""

    def show(url: str, code: str) -> None:
        text = f"In a browser on any machine, open {url}\nand enter the code {code}\nWaiting..."
        click.echo(printable(text, keep_lines=True), err=True)

    with _connect(server, None) as loft:
        return loft.access.sign_on(show) if loft.access.has_single_sign_on() else None


def _by_password(server: Credentials, name: str | None, piped: bool) -> str:
    if piped and not name:
        raise click.UsageError("give a user name, as in `tensorloft login NAME --password-stdin`")
    server.check_safe_for_password()
    with _connect(server, None) as loft:
        loft.access.server_version()  # A wrong address is reported before anything is typed.
        username: str = name or click.prompt("User name", err=True)
        if piped:
            return loft.access.login(username, piped_secret("password"))
        return loft.access.login(username, click.prompt("Password", hide_input=True, err=True))


def _address(server: Credentials) -> str:
    scheme = "grpcs://" if server.tls else "grpc://" if server.is_plaintext_chosen else ""
    return ",".join(f"{scheme}{each}" for each in server.addresses)


def _connect(
    server: Credentials, token: str | None, workspace: str | None = None
) -> "tensorloft.Loft":
    return tensorloft.connect(
        _address(server), token, workspace or "", ca_file=server.ca_file, tls_name=server.tls_name
    )
