"""A real identity provider, and a browser that signs in through it."""

import json
import re
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.parse import urljoin

import requests

from tests.support import needs

SECRET = "s3cret: +%/"
PUBLIC = "http://127.0.0.1:1/loft"
"""Stands for a proxy that strips a prefix. `Browser` plays the proxy, so nothing connects to it."""


class IdentityProvider:
    """`oidc-provider` from npm, which keeps its port over restarts."""

    def __init__(self, folder):
        self._folder, self._people = folder, {}
        shutil.copytree(Path(__file__).with_name("provider"), folder, dirs_exist_ok=True)
        quietly = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-update-notifier"]
        subprocess.run([needs.program("npm"), "ci", *quietly], cwd=folder, check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.issuer = f"http://127.0.0.1:{self._port}"

    def describe(self, subject, **claims):
        self._people[subject] = claims
        (self._folder / "people.json").write_text(json.dumps(self._people))

    def start(self):
        arguments = "provider.mjs", str(self._port), "people.json", f"{PUBLIC}/login/sso/callback"
        self._process = subprocess.Popen(
            [needs.program("node"), *arguments], cwd=self._folder, stdout=subprocess.PIPE, text=True
        )
        assert "listening\n" in self._process.stdout

    def stop(self):
        with self._process:
            self._process.kill()


class Browser:
    """Keeps cookies and follows redirects. Its requests to `PUBLIC` go to each replica in turn."""

    def __init__(self, replicas):
        self._replicas = list(replicas)
        self.cookies = requests.cookies.RequestsCookieJar()

    def open(self, url, form=None, stop_at=None):
        """Return the last reply, with the URL that the browser shows; or the URL of `stop_at`."""
        while not (stop_at and stop_at in url):
            headers = {"Accept": "text/html"}
            method = "GET" if form is None else "POST"
            asked = requests.Request(
                method, url, headers, data=form, cookies=self.cookies
            ).prepare()
            if url.startswith("http://127.0.0.1:1/"):
                assert url.startswith(f"{PUBLIC}/")
                self._replicas.reverse()
                asked.url = asked.url.replace(PUBLIC, self._replicas[0].http, 1)
            with requests.Session() as session:
                session.trust_env = False
                reply = session.send(asked, allow_redirects=False, timeout=60)
            requests.cookies.extract_cookies_to_jar(self.cookies, asked, reply.raw)
            if not reply.is_redirect:
                reply.url = url
                return reply
            url, form = urljoin(url, reply.headers["Location"]), None
        return url

    def sign_in(self, subject, url=f"{PUBLIC}/login/sso?next=/account", stop_at=None):
        """Fill in the provider's login and consent pages, as far as it shows them."""
        page = self.open(url, stop_at=stop_at)
        while prompt := re.search(r'name="prompt" value="(\w+)"', getattr(page, "text", "")):
            form = {"prompt": prompt[1], "login": subject, "password": "any"}
            page = self.open(page.url, form, stop_at)
        return page

    def submit(self, page, **fields):
        csrf = re.search(r'name="csrf" value="(\w+)"', page.text)[1]
        return self.open(page.url, {"csrf": csrf, **fields})
