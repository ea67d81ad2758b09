"""Who gets in by single sign-on, and with what. Mocks do what the large providers document."""

import asyncio
import time
from contextlib import closing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer
from joserfc import jwk, jwt

from tensorloft import InvalidInput, PermissionDenied, Unauthenticated, Unavailable
from tensorloft._core.settings import Settings
from tensorloft_server.access.caller import Role
from tensorloft_server.access.service import Access
from tensorloft_server.access.sign_on.provider import Attempt, Identity, Provider
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store

DAY_US = 86_400 * 10**6
OVERAGE = {"_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {"endpoint": "unused"}}}


@pytest.fixture
def start(tmp_path):
    """Give the access domain of a server with these options, and its admin, on the test's store."""
    with closing(open_catalog(tmp_path, None)) as catalog:
        store = open_store(catalog, open_blobs(tmp_path, None))

        def start(group, **options):
            given = {"oidc_issuer": "http://127.0.0.1:1", "oidc_client_id": "loft", **options}
            settings = Settings(data=tmp_path, oidc_required_group=group, **given)
            access = Access(Runtime(settings, store, Endpoints(settings, 0, 0)))
            return access, access.authenticate(access.bootstrap(None))

        yield start


@pytest.fixture
def identify(tmp_path):
    """Give whom the server sees when the provider sends these claims."""
    attempt, key = Attempt(), jwk.ECKey.generate_key()
    (secret := tmp_path / "secret").write_text("hush")

    async def identify(claims, graph=None, refusal=None):
        async def answer(request):
            issuer = str(request.url.origin())
            if request.path == "/token":
                if refusal or ("client_id" in await request.post()):  # As Okta does.
                    error = {"error": "invalid_request", "error_description": refusal or "multiple"}
                    return web.json_response(error, status=400)
                usual = {"iss": issuer, "aud": "loft", "sub": "s", "exp": time.time() + 600}
                token = jwt.encode({"alg": "ES256"}, usual | claims | {"nonce": attempt.nonce}, key)
                return web.json_response({"id_token": token, "access_token": "a"})
            if request.path == "/v1.0/me/getMemberGroups":
                assert request.headers["Authorization"] == "Bearer a"
                assert await request.json() == {"securityEnabledOnly": False}
                return web.json_response({"value": graph}, status=200 if graph else 403)
            reply = dict.fromkeys(["issuer", "authorization_endpoint", "jwks_uri"], issuer)
            reply["token_endpoint"] = f"{issuer}/token"
            reply["userinfo_endpoint"] = f"{issuer}/oidc/userinfo"
            return web.json_response({**reply, "keys": [key.as_dict(private=False)], "sub": "s"})

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        async with MockServer(app) as mock:
            settings = Settings(
                oidc_issuer=str(mock.make_url("/")),
                oidc_client_id="loft",
                oidc_client_secret_file=secret,
            )
            return await Provider(settings, "http://127.0.0.1:1").identify(attempt, "code")

    return lambda *arguments, **options: asyncio.run(identify(*arguments, **options))


def sign_in(access, name, *groups):
    login = access.sign_on.login(Identity(name, name, "", frozenset(groups)))
    return access.authenticate(login.token)


@pytest.mark.parametrize("group", [None, " "])
def test_the_server_does_not_start_until_it_is_told_who_may_come_in(start, group):
    with pytest.raises(InvalidInput, match="--oidc-required-group"):
        start(group)


@pytest.mark.parametrize(
    ("group", "claims", "graph", "refusal"),
    [
        ("*", {}, None, None),
        ("lab", {}, None, "sent no 'groups' claim"),
        ("lab", {"groups": ["/lab"]}, None, None),
        ("/lab", {"groups": ["/lab"]}, None, None),
        ("lab", {"groups": ["/guests/lab"]}, None, r"your groups as: /guests/lab\."),
        ("example.com", {"hd": "example.com"}, None, None),
        ("example.com", {"hd": "example.org"}, None, "your groups as: example.org"),
        ("example.com", {"email": "a@example.com", "email_verified": True}, None, "not find out"),
        ("id-2", OVERAGE, ["id-1", "id-2"], None),
        ("id-2", OVERAGE, ["id-1"], "your groups as: id-1"),
        ("id-2", OVERAGE, None, "too many groups.*GroupMember.Read.All"),
    ],
)
def test_each_providers_groups_admit_or_say_why_not(start, identify, group, claims, graph, refusal):
    access, _ = start(group)
    identity = identify(claims, graph)
    if refusal:
        with pytest.raises(PermissionDenied, match=refusal):
            access.sign_on.login(identity)
    else:
        assert access.sign_on.login(identity).user.subject == "s"


def test_a_providers_reason_for_refusing_is_shown(identify):
    with pytest.raises(Unavailable, match="invalid_request: PKCE is off"):
        identify({}, refusal="PKCE is off")


def test_with_several_workspaces_a_newcomer_has_only_the_roles_that_were_chosen(start):
    access, admin = start("*")
    assert sign_in(access, "early").roles == {1: Role.EDITOR}
    access.workspaces.create(admin, "vision")
    assert sign_in(access, "late").roles == {}
    assert sign_in(access, "early").roles == {1: Role.EDITOR}
    access, _ = start("*", oidc_roles="*=vision:viewer")
    assert sign_in(access, "early").roles == {2: Role.VIEWER}


def test_api_tokens_expire_cannot_renew_themselves_and_go_with_the_group(start):
    access, _ = start("lab")
    made = access.tokens.create(sign_in(access, "ada", "lab"), "", "", None)
    assert made.token.expires_us - made.token.created_us == 90 * DAY_US
    renewed = access.tokens.create(access.authenticate(made.secret), "", "", 365 * 86_400)
    assert renewed.token.expires_us == made.token.expires_us

    with pytest.raises(PermissionDenied):
        access.sign_on.login(Identity("ada", "ada", "", None))
    assert access.authenticate(made.secret).username == "ada"
    with pytest.raises(PermissionDenied):
        sign_in(access, "ada", "alumni")
    with pytest.raises(Unauthenticated):
        access.authenticate(made.secret)


def test_tokens_from_before_single_sign_on_get_an_expiry(start):
    access, admin = start("*", oidc_token_days=7)
    for name in "ada", "ci":
        access.users.create(admin, name, password=None)
        access.tokens.create(admin, name, "", None)
    access.link_user(admin, "ada", "s")
    [ada], [ci] = (access.tokens.page(admin, name, 0, "")[0] for name in ("ada", "ci"))
    assert (round((ada.expires_us - ada.created_us) / DAY_US), ci.expires_us) == (7, None)
