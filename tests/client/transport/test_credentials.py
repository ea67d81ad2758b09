"""Addresses, tokens and saved logins, as people really type and save them."""

import json
import subprocess
import sys

import pytest

from tensorloft import InvalidInput, Unavailable
from tensorloft._transport.credentials import find_credentials, login_file


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("TENSORLOFT_DATA", str(tmp_path))


def find(address=None, token=None):
    return find_credentials(address, token, None)


@pytest.mark.parametrize(
    ("typed", "addresses", "tls"),
    [
        ("loft", ("loft:7070",), False),
        ("\ufeff Loft:80\r\n", ("loft:80",), False),
        ('"loft:80"', ("loft:80",), False),
        ("HTTP://loft:80/", ("loft:80",), False),
        ("dns:///loft:80", ("loft:80",), False),
        ("grpcs://loft", ("loft:7070",), True),
        ("https://loft/", ("loft:443",), True),
        ("[::1]:80", ("[::1]:80",), False),
        ("a:1, b:2; a:1,", ("a:1", "b:2"), False),
        (["a:1", " b:2\n"], ("a:1", "b:2"), False),
    ],
)
def test_an_address_is_read_however_it_was_typed(typed, addresses, tls):
    found = find(typed, "t")
    assert (found.addresses, found.tls) == (addresses, tls)


@pytest.mark.parametrize("typed", ["a:0", "a:70000", "a:b", "ftp://a", "a/path", "a b", ",", "::1"])
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(InvalidInput, match="HOST:PORT"):
        find(typed, "t")


@pytest.mark.parametrize(
    "typed", ["tl_aB", "\ufefftl_aB\r\n", " tl_aB\u00a0", "'tl_aB'", "Bearer tl_aB", "tl_aB\u200b"]
)
def test_a_token_is_read_however_it_was_pasted(typed, monkeypatch):
    assert find("a", typed).token == "tl_aB"
    monkeypatch.setenv("TENSORLOFT_TOKEN", typed)
    assert find("a").token == "tl_aB"


def test_a_token_that_cannot_be_a_header_is_refused():
    with pytest.raises(InvalidInput, match="copy it again"):
        find("a", "tl_a\nb…")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_connection_file_is_read_however_it_was_saved(tmp_path, encoding):
    text = json.dumps({"address": "a:1", "token": "t"}, indent=2)
    (tmp_path / "connection.json").write_text(text, encoding, newline="\r\n")
    assert (find().addresses, find().token) == (("a:1",), "t")


def test_arguments_come_before_the_environment_a_login_and_a_local_server(tmp_path, monkeypatch):
    with pytest.raises(Unavailable, match="tensorloft serve"):
        find()
    (tmp_path / "connection.json").write_text('{"address": "127.0.0.1:1", "token": "local"}')
    assert find().token == find("localhost:1").token == "local"
    login_file().parent.mkdir(parents=True)
    login_file().write_text('{"address": "team:1", "token": "login"}')
    assert find().token == "login"
    monkeypatch.setenv("TENSORLOFT_TOKEN", "variable")
    assert (find().addresses, find().token) == (("team:1",), "variable")
    assert find(token="argument").token == "argument"


def test_a_saved_token_goes_to_no_other_server(tmp_path):
    (tmp_path / "connection.json").write_text('{"address": "a:1", "token": "t"}')
    assert find("b:1").token is find("a:1,b:1").token is None


@pytest.mark.parametrize("text", ["", "[]", '{"token": "t"}'])
def test_a_damaged_connection_file_is_named(tmp_path, text):
    (tmp_path / "connection.json").write_text(text)
    with pytest.raises(InvalidInput, match=r"connection\.json"):
        find()


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        ("import tensorloft", set()),
        ("from tensorloft._cli.main import cli; cli(['--help'], standalone_mode=False)", set()),
        ("import tensorloft; tensorloft.connect('127.0.0.1:1', 't')", {"grpc", "numpy"}),
    ],
)
def test_the_client_imports_nothing_heavy(code, allowed):
    heavy = {"aiohttp", "grpc", "jax", "numpy", "rich", "sqlalchemy", "tensorboard", "torch"}
    script = f"{code}; import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]
    assert heavy & set(imported.split()) <= allowed
