"""The identity provider: OpenID Connect's authorization code flow, with PKCE."""

import base64
import hashlib
import ipaddress
import json
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final
from urllib.parse import quote_plus

import aiohttp
from yarl import URL

from tensorloft._core.errors import InvalidInput, PermissionDenied, Unavailable
from tensorloft._core.settings import Settings
from tensorloft._core.text import printable, read_secret

log = logging.getLogger(__name__)

_DISCOVERY: Final = "/.well-known/openid-configuration"
_ENDPOINTS: Final = "authorization_endpoint", "token_endpoint", "jwks_uri"
# Only those with a public key: neither "none" nor a shared secret proves who signed.
_ALGORITHMS: Final = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_GOOGLE: Final = "https://accounts.google.com"
_GRAPH_USERINFO: Final = "/oidc/userinfo"
_CLOCK_SKEW_S: Final = 120
_TIMEOUT_S: Final = 10
_LARGEST_REPLY_BYTES: Final = 1 << 20


@dataclass(frozen=True)
class Attempt:
    """The secrets of one trip to the provider, which only its browser holds meanwhile."""

    state: str = field(default_factory=lambda: secrets.token_urlsafe(18))
    nonce: str = field(default_factory=secrets.token_urlsafe, repr=False)
    verifier: str = field(default_factory=secrets.token_urlsafe, repr=False)


@dataclass(frozen=True)
class Identity:
    """A person, as the provider vouches for them. Only `subject` says who they are."""

    subject: str
    suggested_name: str
    display_name: str
    groups: frozenset[str] | None
    """None if the provider did not say."""
    groups_problem: str = ""
    """Why it did not, and the remedy."""


class Provider:
    """Sends browsers to the provider, and checks what they bring back.

    Its metadata and keys are fetched at each login, so keys may rotate at any time, and nothing
    else in the server waits for it. Methods raise `Unavailable` if it is down or misbehaves.
    """

    def __init__(self, settings: Settings, redirect_uri: str) -> None:
        self.issuer = issuer_of(settings)
        if not settings.oidc_client_id:
            raise InvalidInput(
                "--oidc-issuer needs --oidc-client-id; pass the client id that is registered with "
                "the identity provider"
            )
        self._client_id = settings.oidc_client_id
        path = settings.oidc_client_secret_file
        self._secret = path and read_secret(path.read_bytes(), f"the client secret in {path}")
        self._scope = " ".join(
            dict.fromkeys(["openid", *settings.oidc_scopes.replace(",", " ").split()])
        )
        self._groups_claim = settings.oidc_groups_claim
        self._redirect_uri = redirect_uri

    async def authorization_url(self, attempt: Attempt) -> str:
        metadata = await self._metadata()
        challenge = base64.urlsafe_b64encode(hashlib.sha256(attempt.verifier.encode()).digest())
        url = URL(metadata["authorization_endpoint"]).update_query(
            response_type="code",
            client_id=self._client_id,
            redirect_uri=self._redirect_uri,
            scope=self._scope,
            state=attempt.state,
            nonce=attempt.nonce,
            code_challenge=challenge.rstrip(b"=").decode(),
            code_challenge_method="S256",
        )
        return str(url)

    async def identify(self, attempt: Attempt, code: str) -> Identity:
        """Trade the code that a browser brought back. Raises `PermissionDenied` if it is spent."""
        metadata = await self._metadata()
        tokens = await self._exchange(metadata, attempt, code)
        keys = await self._fetch(metadata["jwks_uri"])
        claims = self._verified(str(tokens.get("id_token")), keys, metadata["issuer"], attempt)
        # Many providers keep the profile and the groups out of the ID token.
        complete = self._groups(claims) is not None and "preferred_username" in claims
        bearer = {"Authorization": f"Bearer {tokens.get('access_token')}"}
        if not complete and "userinfo_endpoint" in metadata:
            profile = await self._fetch(metadata["userinfo_endpoint"], headers=bearer)
            if profile.get("sub") != claims["sub"]:
                raise self._fault(
                    "returned the profile of a different person from the one who signed in"
                )
            claims = profile | claims
        name = claims.get("preferred_username") or claims.get("email") or ""
        groups, problem = self._groups(claims), ""
        if groups is None and self._has_too_many_groups(claims):
            groups = await self._groups_from_graph(str(metadata.get("userinfo_endpoint")), bearer)
            problem = (
                "you have too many groups for the provider to list them (an overage). An admin can "
                "add User.ReadBasic.All and GroupMember.Read.All to --oidc-scopes, or have Entra "
                "send only the groups that are assigned to this application"
            )
        elif groups is None and self.issuer == _GOOGLE:
            problem = (
                "this account belongs to no Google Workspace domain (it has no `hd` claim). Sign "
                "in with your organization's account"
            )
        elif groups is None:
            problem = (
                f"the provider sent no {self._groups_claim!r} claim. Either you are in no group, "
                "or an admin must check --oidc-groups-claim, --oidc-scopes and the provider's "
                "settings"
            )
        return Identity(claims["sub"], str(name), str(claims.get("name") or ""), groups, problem)

    async def _metadata(self) -> dict[str, Any]:
        metadata = await self._fetch(self.issuer + _DISCOVERY)
        if str(metadata.get("issuer")).rstrip("/") != self.issuer:
            raise self._fault(
                f"reports its issuer as {metadata.get('issuer')!r:.200}; set --oidc-issuer to that "
                "value"
            )
        for name in _ENDPOINTS:
            if not isinstance(metadata.get(name), str):
                raise self._fault(f"names no {name}")
        return metadata

    async def _exchange(
        self, metadata: Mapping[str, Any], attempt: Attempt, code: str
    ) -> dict[str, Any]:
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": self._redirect_uri,
            "code_verifier": attempt.verifier,
        }
        headers = {}
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if self._secret and "client_secret_basic" in methods:
            pair = f"{quote_plus(self._client_id)}:{quote_plus(self._secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:  # Beside that header, Okta takes even the id for a second set of credentials.
            form["client_id"] = self._client_id
            if self._secret:
                form["client_secret"] = self._secret
        return await self._fetch(metadata["token_endpoint"], form, headers)

    def _verified(self, id_token: str, keys: Any, issuer: str, attempt: Attempt) -> dict[str, Any]:
        from joserfc import errors, jwk, jws, jwt  # A server with no provider starts without it.

        issuers = [issuer, issuer.removeprefix("https://")] if issuer == _GOOGLE else [issuer]
        expected = jwt.JWTClaimsRegistry(
            leeway=_CLOCK_SKEW_S,
            iss={"essential": True, "values": issuers},
            aud={"essential": True, "value": self._client_id},
            azp={"value": self._client_id},
            nonce={"essential": True, "value": attempt.nonce},
            exp={"essential": True},
            sub={"essential": True},
        )
        # Providers add header fields of their own.
        registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        try:
            claims = jwt.decode(id_token, jwk.KeySet.import_key_set(keys), registry=registry).claims
            expected.validate(claims)
        except (errors.JoseError, ValueError, LookupError, TypeError) as error:
            raise self._fault(f"sent an ID token that is not valid ({error})") from None
        if not is_subject(claims["sub"]):
            raise self._fault("sent a subject that is not 1 to 255 printable characters")
        return claims

    def _groups(self, claims: Mapping[str, Any]) -> frozenset[str] | None:
        """A claim's name may hold dots, as a URL does, or be a path, as `realm_access.roles` is."""
        found: Any = claims
        whole = self._groups_claim
        for name in [whole] if whole in claims else whole.split("."):
            found = found.get(name) if isinstance(found, Mapping) else None
        if found is None and whole == "groups":
            found = claims.get("hd")  # Google has no groups, and names the account's domain.
        if found is None:
            return None
        names = list(map(str, found if isinstance(found, list) else [found]))
        # Keycloak may send paths. "/lab" is `lab`, but "/guests/lab" is another group.
        return frozenset((*names, *(name.removeprefix("/") for name in names)))

    def _has_too_many_groups(self, claims: Mapping[str, Any]) -> bool:
        referred = claims.get("_claim_names")
        return isinstance(referred, Mapping) and self._groups_claim in referred

    async def _groups_from_graph(
        self, userinfo: str, bearer: dict[str, str]
    ) -> frozenset[str] | None:
        """Ask Microsoft Graph, which serves Entra's user info, for the ids of a person's groups.

        The address in the token's `_claim_sources` may be of an older API, and is not followed.
        """
        if not userinfo.endswith(_GRAPH_USERINFO):
            return None
        url = f"{userinfo.removesuffix(_GRAPH_USERINFO)}/v1.0/me/getMemberGroups"
        body = aiohttp.JsonPayload({"securityEnabledOnly": False})
        try:
            ids = (await self._fetch(url, body, bearer)).get("value")
        except Unavailable:  # The reason is in the log.
            return None
        return frozenset(map(str, ids)) if isinstance(ids, list) else None

    async def _fetch(
        self,
        url: str,
        form: Mapping[str, str] | aiohttp.JsonPayload | None = None,
        headers: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        timeout, body = aiohttp.ClientTimeout(_TIMEOUT_S), b""
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.request(
                    "POST" if form else "GET",
                    url,
                    data=form,
                    headers=headers,
                    allow_redirects=False,
                ) as response,
            ):
                while len(body) < _LARGEST_REPLY_BYTES and (
                    part := await response.content.readany()
                ):
                    body += part
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) or f"no answer in {_TIMEOUT_S} s"
            raise self._fault(f"cannot be reached ({cause})") from None
        try:
            reply = dict(json.loads(body))
        except (ValueError, TypeError):
            raise self._fault(f"answered {url} with status {response.status} and no JSON") from None
        # Okta's older errors have names of their own.
        parts = (reply.get(key) for key in ("error", "error_description", "errorSummary"))
        reason = printable(": ".join(str(part) for part in parts if part)[:400])
        if reply.get("error") == "invalid_grant":
            raise PermissionDenied(
                f"this sign-in has been used or has expired ({reason}); sign in again"
            )
        if reply.get("error") == "invalid_client":
            raise self._fault(f"refuses this server's --oidc-client-id or client secret ({reason})")
        if response.status != 200:
            raise self._fault(f"answered {url} with status {response.status} ({reason})")
        return reply

    def _fault(self, what: str) -> Unavailable:
        text = printable(f"the identity provider at {self.issuer} {what}")
        log.warning("%s", text)
        return Unavailable(f"{text}; try again, or tell an admin. Passwords and tokens still work")


def issuer_of(settings: Settings) -> str:
    """Return the issuer as accounts are filed under it, or raise `InvalidInput`."""
    issuer = (settings.oidc_issuer or "").removesuffix(_DISCOVERY).rstrip("/")
    try:
        url = URL(issuer)
        host = url.host or ""
        safe = (
            url.scheme == "https" or host == "localhost" or ipaddress.ip_address(host).is_loopback
        )
        if safe and host and url.scheme in ("http", "https"):
            return issuer
    except ValueError:
        pass
    raise InvalidInput(
        f"--oidc-issuer is {issuer!r}; pass an https:// URL, or an http:// URL on a loopback "
        "address"
    )


def is_subject(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 255 and value.isprintable()
