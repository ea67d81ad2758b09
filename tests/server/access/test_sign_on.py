"""Single sign-on against a real provider, on two replicas behind a path prefix."""

import asyncio
import json
import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer
from joserfc import jwk, jwt

from tensorloft import InvalidInput, PermissionDenied, Unauthenticated, Unavailable
from tensorloft._core.settings import Settings
from tensorloft.proto.v1 import access_pb2 as pb
from tensorloft_server.access.caller import Role
from tensorloft_server.access.sign_on.groups import Rule, parse_rules
from tensorloft_server.access.sign_on.provider import Attempt, Provider
from tests.server.access.identity_provider import PUBLIC, SECRET, Browser, IdentityProvider
from tests.server.access.test_every_route import LOGIN, SIGN_ON_ROUTES
from tests.support.people import Visitor, new_person
from tests.support.server import CLIENT_FORKS, ServerProcess, wait_for

CODE_PAGE = f"{PUBLIC}/login/terminal/code"


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    made = IdentityProvider(tmp_path_factory.mktemp("provider"))
    made.start()
    yield made
    made.stop()


@pytest.fixture(scope="module")
def pair(tmp_path_factory, provider, backend_arguments, request):
    folder = tmp_path_factory.mktemp("sign-on")
    (folder / "secret").write_text(f"{SECRET}\r\n")
    database = f"sqlite:///{folder}/catalog.sqlite"
    if "--database" in backend_arguments:
        database = request.getfixturevalue("postgres").new_database()
    arguments = (
        *("--database", database, "--blobs", folder / "blobs", "--public-url", PUBLIC),
        *("--oidc-issuer", f"{provider.issuer}/", "--oidc-client-id", "loft"),
        *("--oidc-client-secret-file", folder / "secret"),
        *(
            "--oidc-roles",
            "*=1:viewer; cn=ml,dc=lab=vision:editor; leads=vision:admin; lab=gone:admin",
        ),
        *("--oidc-admin-group", "ops", "--oidc-required-group", "lab"),
    )
    with (
        ServerProcess(folder / "a", *arguments) as one,
        ServerProcess(folder / "b", *arguments) as other,
    ):
        with one.connect() as loft:
            loft.access.add_workspace("vision")
        yield one, other
    assert "Traceback" not in one.log() + other.log()


@pytest.fixture
def admin(pair):
    with pair[0].connect() as loft:
        yield loft.access


@pytest.fixture
def subject():
    return uuid.uuid4().hex


@pytest.fixture
def sign_in(provider, pair, subject):
    """Sign the test's person in, in a new browser, and return the page that they end on."""

    def sign_in(*groups, name=subject):
        provider.describe(subject, preferred_username=name, name="<Ada>", groups=groups)
        return Browser(pair).sign_in(subject)

    return sign_in


def user_of(admin, subject):
    return next((user for user in admin.users() if user.subject == subject), None)


def test_groups_give_and_take_rights_and_those_granted_by_hand_stay(admin, sign_in, subject):
    def rights_after(*groups):
        page = sign_in("lab", *groups)
        assert (page.status_code, page.url) == (200, f"{PUBLIC}/account"), page.text
        assert "&lt;Ada&gt;" in page.text
        roles = {each.username: each.role for each in admin.members("vision")}
        return roles.get(subject), user_of(admin, subject).admin

    assert rights_after("cn=ml,dc=lab", "ops") == (pb.ROLE_EDITOR, True)
    assert rights_after() == (None, False)
    admin.grant(subject, "viewer", workspace="vision")
    admin.update_user(subject, admin=True)
    assert rights_after("leads", "cn=ml,dc=lab", "ops") == (pb.ROLE_ADMIN, True)
    assert rights_after() == (pb.ROLE_VIEWER, True)
    entry = admin.audit(target=subject, action="role")[0]
    assert dict(entry.details) == {"role": "viewer", "was": "admin", "by": "groups"}


def test_a_name_opens_no_account_until_an_admin_links_it(pair, admin, sign_in, subject):
    ada = new_person(pair[0], "a password")
    sign_in("lab", "ops", name=f"{ada.name}@example.com")
    assert user_of(admin, subject).name == f"{ada.name}-2"

    pair[1].cli("user", "link", ada.name, subject)
    assert admin.tokens(f"{ada.name}-2") == []
    assert not any(user.admin for user in admin.users() if user.name == f"{ada.name}-2")
    sign_in("lab", name="renamed")
    assert [each.description for each in admin.tokens(ada.name)] == ["", "single sign-on"]
    pair[1].cli("user", "unlink", ada.name)
    assert user_of(admin, subject) is None


def test_the_disabled_and_those_outside_the_required_group_stay_out(admin, sign_in, subject):
    assert sign_in("ops").status_code == 403
    assert user_of(admin, subject) is None
    sign_in("lab", "ops")
    assert "only members of the group" in sign_in("ops").text.lower()
    assert (user_of(admin, subject).admin, admin.tokens(subject)) == (False, [])
    admin.update_user(subject, active=False)
    assert "is not active" in sign_in("lab").text
    assert admin.tokens(subject) == []
    assert admin.audit(target=subject, limit=1)[0].details["reason"] == "disabled"


def test_the_login_page_offers_it_and_keeps_the_destination(provider, pair, subject):
    provider.describe(subject, groups=["lab"])
    browser, wanted = Browser(pair), f"{PUBLIC}/w/1/trees?find=a%26b&from=0"
    page = browser.open(f"{PUBLIC}/login?next=/w/1/trees%3Ffind%3Da%2526b%26from%3D0").text
    link = re.search(r'href=".*(/login/sso.*?)".*>Log in with single sign-on<', page)[1]
    assert browser.sign_in(subject, PUBLIC + link).url == wanted


def test_a_sign_in_ends_once_on_this_server_in_the_browser_that_began_it(provider, pair, subject):
    provider.describe(subject, groups=["lab"])
    browser, start = Browser(pair), f"{PUBLIC}/login/sso?next=//example.invalid"
    first, second = (browser.sign_in(subject, start, stop_at="/callback?") for _ in range(2))
    assert Browser(pair).open(first).status_code == 400
    # The code of one attempt with the state of another: the PKCE verifier does not fit.
    swapped = re.sub(r"state=[\w-]+", re.search(r"state=[\w-]+", first)[0], second)
    assert browser.open(swapped).status_code == 403
    assert browser.open(first).url.startswith(f"{PUBLIC}/w/")
    assert browser.open(first).status_code == 400


def test_a_headless_terminal_logs_in_by_a_code_that_no_link_carries(
    provider, pair, subject, tmp_path
):
    provider.describe(subject, preferred_username=subject, groups=["lab"])
    env = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path)}
    output = tmp_path / "output"
    with output.open("w") as file, open(os.devnull) as nothing:
        login = CLIENT_FORKS.start(
            *("-m", "tensorloft", "login", "--address", pair[0].address),
            stdin=nothing,
            stdout=file,
            stderr=file,
            env=env,
        )
    try:
        shown = wait_for(lambda: re.search(r"open (\S+)\n.*code (\S+)\n", output.read_text()))
        url, code = shown.groups()
        assert url == f"{PUBLIC}/login/terminal"
        browser = Browser(pair)
        page = browser.sign_in(subject, url)
        assert code not in browser.open(f"{CODE_PAGE}?code={code}&answer=approve").text
        assert browser.open(CODE_PAGE, {"code": code, "answer": "approve"}).status_code == 403
        assert Browser(pair).open(CODE_PAGE, {"code": code}).url.startswith(f"{PUBLIC}/login?")
        assert browser.submit(page, code="AAAA-AAAA").status_code == 404
        page = browser.submit(page, code=f" {code.lower()} ")
        assert "127.0.0.1" in page.text
        assert login.poll() is None
        assert "is logged in" in browser.submit(page, code=code, answer="approve").text
        assert login.wait(60) == 0
    finally:
        login.kill()
    token = json.loads((tmp_path / "tensorloft/login.json").read_text())["token"]
    with pair[1].connect(token=token) as own:
        assert own.access.whoami().name == subject
        with pytest.raises(PermissionDenied, match="single sign-on"):
            own.access.set_password("a way around the provider")


def test_no_route_logs_a_stranger_in_or_takes_their_code(pair):
    for route, needs in SIGN_ON_ROUTES.items():
        for token in None, "tl_wrong":
            stranger = Visitor(pair[0], token)
            status = stranger.send(*route.split()).status
            assert status == 401 if needs is LOGIN else status < 500, route
            assert "auth" not in stranger.cookies


def test_a_terminal_that_is_refused_is_told(provider, pair, admin, subject):
    provider.describe(subject, groups=["lab"])

    def refuse(url, code):
        browser = Browser(pair)
        browser.submit(browser.sign_in(subject, url), code=code, answer="refuse")

    with pytest.raises(Unauthenticated, match="refused"):
        admin.sign_on(refuse)


def test_first_logins_at_once_make_one_user(provider, pair, admin, subject):
    provider.describe(subject, preferred_username=subject, groups=["lab"])
    with ThreadPoolExecutor(4) as threads:
        pages = list(threads.map(lambda _: Browser(pair).sign_in(subject), range(4)))
    assert {page.status_code for page in pages} == {200}
    assert [user.name for user in admin.users() if subject in user.name] == [subject]


def test_a_provider_that_is_down_harms_nothing_and_may_return_with_new_keys(
    provider, pair, admin, sign_in
):
    ada = new_person(pair[0], "a password")
    assert sign_in("lab").status_code == 200
    provider.stop()
    try:
        page = sign_in("lab")
        assert page.status_code == 503
        assert f"provider at {provider.issuer} cannot be reached" in page.text
        assert admin.login(ada.name, ada.password)
    finally:
        provider.start()
    assert sign_in("lab").status_code == 200


def test_with_nothing_configured_there_is_no_single_sign_on(server, loft, cli):
    assert not loft.access.has_single_sign_on()
    assert Visitor(server).get("/login/sso").status == 404
    assert "single sign-on" not in Visitor(server).get("/login").text
    assert "give a user name" in cli("login", check=False).stderr


@pytest.mark.parametrize(
    "fault", [None, "iss", "aud", "azp", "nonce", "exp", "sub", "key", "shared secret", "userinfo"]
)
def test_only_an_id_token_that_is_right_in_every_way_is_believed(fault):
    """No real provider sends these, so a mock does."""
    attempt, key = Attempt(), jwk.ECKey.generate_key()

    async def answer(request):
        issuer = str(request.url.origin())
        claims = {"iss": issuer, "aud": ["loft", "x"], "azp": "loft", "sub": "s"}
        claims |= {"nonce": attempt.nonce, "exp": time.time() + 600, "realm": {"roles": ["a"]}}
        if fault in claims:
            claims[fault] = 1 if fault == "exp" else "other\0"
        algorithm, signing = "ES256", jwk.ECKey.generate_key() if fault == "key" else key
        keys = [key.as_dict(private=False)]
        if fault == "shared secret":
            algorithm, signing = "HS256", jwk.OctKey.generate_key()
            keys = [signing.as_dict()]
        endpoints = "authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint"
        reply = {**dict.fromkeys(endpoints, issuer), "issuer": issuer, "keys": keys}
        reply["id_token"] = jwt.encode({"alg": algorithm}, claims, signing)
        return web.json_response({**reply, "sub": "other" if fault == "userinfo" else "s"})

    async def identify():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        async with MockServer(app) as mock:
            issuer = str(mock.make_url("/"))
            settings = Settings(
                oidc_issuer=issuer, oidc_client_id="loft", oidc_groups_claim="realm.roles"
            )
            return await Provider(settings, PUBLIC).identify(attempt, "code")

    if fault is None:
        assert asyncio.run(identify()).groups == {"a"}
    else:
        with pytest.raises(Unavailable, match=r"not valid|subject|different person"):
            asyncio.run(identify())


def test_settings_that_cannot_work_are_refused_with_the_remedy():
    assert parse_rules(" a b = team : Admin ;\n") == [Rule("a b", "team", Role.ADMIN)]
    assert parse_rules("none") == []
    for rules in "a=team", "a=team:owner", "a=x:viewer,b=y:editor":
        with pytest.raises(InvalidInput, match="GROUP=WORKSPACE:ROLE"):
            parse_rules(rules)
    for issuer in None, "example.invalid", "http://example.invalid":
        with pytest.raises(InvalidInput, match="https://"):
            Provider(Settings(oidc_issuer=issuer, oidc_client_id="loft"), PUBLIC)
    with pytest.raises(InvalidInput, match="--oidc-client-id"):
        Provider(Settings(oidc_issuer="https://example.invalid"), PUBLIC)
