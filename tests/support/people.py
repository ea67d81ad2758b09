"""Users other than the admin, and a plain HTTP client that keeps cookies as a browser does."""

import http.client
import json
import re
import uuid
from dataclasses import dataclass
from http.cookies import SimpleCookie
from urllib.parse import urlencode, urlsplit


@dataclass(frozen=True)
class Person:
    name: str
    password: str | None
    token: str


def new_person(server, password=None, *, name=None, admin=False, roles=None):
    """Add a user with an API token. `roles` maps workspaces to roles, besides workspace 1's."""
    name = name or f"u-{uuid.uuid4().hex[:10]}"
    with server.connect() as loft:
        loft.access.add_user(name, password, admin=admin)
        for workspace, role in {1: "editor", **(roles or {})}.items():
            loft.access.grant(name, role, workspace=workspace)
        return Person(name, password, loft.access.create_token(username=name).secret)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        return json.loads(self.text)


class Visitor:
    """Follows no redirect."""

    def __init__(self, server, token=None, browser=False):
        self._netloc = urlsplit(server.http).netloc
        self.cookies = {}
        self.headers = {"Accept": "text/html"} if browser else {}
        if token:
            self.headers["Authorization"] = f"Bearer {token}"

    def send(self, method, url, body=None, headers=None):
        target = urlsplit(url)._replace(scheme="", netloc="").geturl()
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        connection = http.client.HTTPConnection(self._netloc, timeout=60)
        try:
            sent = {**self.headers, **({"Cookie": cookie} if cookie else {}), **(headers or {})}
            connection.request(method, target, body, sent)
            response = connection.getresponse()
            reply = Reply(response.status, response.msg, response.read().decode(errors="replace"))
        finally:
            connection.close()
        for line in reply.headers.get_all("Set-Cookie", []):
            self.cookies.update({name: each.value for name, each in SimpleCookie(line).items()})
        return reply

    def get(self, url, headers=None):
        return self.send("GET", url, headers=headers)

    def post(self, url, headers=None, **fields):
        form = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
        return self.send("POST", url, urlencode(fields, doseq=True), form)

    def log_in(self, person):
        reply = self.post("/login", username=person.name, password=person.password)
        assert reply.status == 303, reply.text
        return self

    def csrf(self):
        return re.search(r'name="csrf" value="(\w+)"', self.get("/account").text)[1]
