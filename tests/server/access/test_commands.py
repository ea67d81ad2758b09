import json
import os
import pty
import stat
import subprocess

import pytest

import tensorloft
from tensorloft._core.text import read_secret
from tensorloft._core.units import duration_s
from tests.support.people import new_person
from tests.support.server import COMMAND


@pytest.fixture
def newcomer(server, tmp_path):
    """Run commands as someone with no address, token or saved login."""
    blank = {"TENSORLOFT_ADDRESS": "", "TENSORLOFT_TOKEN": "", "XDG_CONFIG_HOME": str(tmp_path)}
    return lambda *arguments, **options: server.cli(*arguments, env=blank, **options)


def test_a_script_adds_a_user_who_logs_in_and_out(server, cli, newcomer, workspace, tmp_path):
    cli("user", "add", workspace, "--admin", "--password-stdin", input="\ufeffa long one \r\n")
    login = "login", workspace.upper(), "--address", f" {server.address}/", "--password-stdin"
    assert "invalid credentials" in newcomer(*login, input="wrong\n", check=False).stderr
    saved = tmp_path / "tensorloft" / "login.json"
    assert not saved.exists()

    newcomer(*login, input="a long one")
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert newcomer("whoami").stdout.startswith(f"{workspace}, a server admin")
    assert newcomer("login", "--link").stdout.startswith(f"{server.http}/login/once?code=")

    token = json.loads(saved.read_text())["token"]
    newcomer("logout")
    assert not saved.exists()
    with server.connect(token=token) as client, pytest.raises(tensorloft.Unauthenticated):
        client.access.whoami()


def test_a_password_leaves_loopback_unencrypted_only_if_the_address_says_so(server, loft, newcomer):
    ada = new_person(server, "a long one", admin=True)
    address = server.address.replace("127.0.0.1", "0.0.0.0")  # This server, by no loopback name.
    login = "login", ada.name, "--password-stdin"
    change = "user", "password", "--password-stdin", "--token", ada.token
    for command in login, change:
        refused = newcomer(*command, "--address", address, input=ada.password, check=False)
        assert f"grpc://{address}" in refused.stderr
    assert {each.action for each in loft.access.audit(target=ada.name)}.isdisjoint(
        {"login.succeed", "user.password"}
    )
    newcomer(*login, "--address", f"grpc://{address}", input=ada.password)
    newcomer(*login, input=ada.password)  # The saved address keeps the choice.


def test_a_token_is_made_used_to_log_in_listed_and_revoked(server, cli, newcomer, workspace):
    assert "no password" in cli("user", "add", workspace).stderr
    secret = cli("token", "create", "ci", "--user", workspace, "--expires-in", "1d 12H").stdout
    newcomer("login", "--address", server.address, "--token-stdin", input=secret)
    [listed] = json.loads(newcomer("token", "list", "--json").stdout)
    assert (listed["username"], listed["kind"], listed["description"]) == (workspace, "api", "ci")
    cli("token", "revoke", listed["id"])
    assert "revoked" in newcomer("whoami", check=False).stderr


def test_roles_are_granted_listed_and_taken_away(server, cli, loft, workspace):
    ada = new_person(server)
    cli("workspace", "grant", workspace, ada.name, "Viewer")
    assert cli("workspace", "members").stdout.splitlines()[1].split()[1:] == [ada.name, "viewer"]
    cli("workspace", "revoke", workspace, ada.name)
    assert loft.access.members() == []
    cli("workspace", "add", f"{workspace}-a")
    cli("workspace", "rename", f"{workspace}-a", f"{workspace}-b")
    assert json.loads(cli("workspace", "list", "--json").stdout)[-1]["name"] == f"{workspace}-b"


def test_an_admin_resets_a_password_and_disables_a_user(server, cli, loft):
    ada = new_person(server)
    command = "user", "password", ada.name, "--password-stdin"
    assert "at least 8 characters" in cli(*command, input="x", check=False).stderr
    cli(*command, input="eight888")
    assert loft.access.login(ada.name, "eight888")
    cli("user", "edit", ada.name, "--disable", "--display-name", "Ada")
    listed = json.loads(cli("user", "list", "--json").stdout)[-1]
    assert (listed["display_name"], listed["active"], listed["admin"]) == ("Ada", False, False)


def test_on_a_terminal_login_asks_and_does_not_echo_the_password(server, tmp_path):
    ada = new_person(server, "typed by hand")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "login", "--address", server.address],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "XDG_CONFIG_HOME": str(tmp_path)},
        start_new_session=True,
    ) as login:
        os.close(theirs)
        shown = ""
        for prompt, answer in ("User name:", ada.name), ("Password:", ada.password), ("Logged", ""):
            while prompt not in shown:
                shown += os.read(ours, 1024).decode()
            os.write(ours, f"{answer}\n".encode())
    os.close(ours)
    assert login.returncode == 0
    assert ada.password not in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("around", ["{}", "{}\n", "{}\r\n", "\r\n  {} \t\r\n\r\n"])
def test_a_secret_reads_the_same_however_it_was_saved(encoding, around):
    assert (
        read_secret(around.format('"P\u00e4ss word"').encode(encoding), "it") == '"P\u00e4ss word"'
    )


@pytest.mark.parametrize(
    ("data", "cause"), [(b"\r\n", "empty"), (b"a\nb", "one line"), (b"p\xe4ss", "UTF-8")]
)
def test_a_doubtful_secret_is_refused_with_the_cause(data, cause):
    with pytest.raises(tensorloft.InvalidInput, match=cause):
        read_secret(data, "it")


def test_durations_read_as_people_and_go_write_them():
    spellings = "90", " 90S ", "1.5m", "1m30s", "1 m 30 s", "0h1m30s", "90000ms"
    assert {duration_s(each) for each in spellings} == {90}
    for wrong in "", "soon", "-5m", "1h30", "5y", "nan":
        with pytest.raises(tensorloft.InvalidInput):
            duration_s(wrong)
