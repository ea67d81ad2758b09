import re

import pytest

from tests.support.people import Visitor, new_person


@pytest.fixture(scope="module")
def ada(server):
    return new_person(server, "secret password")


def test_a_stranger_logs_in_and_comes_back_to_the_page_they_wanted(server, ada):
    browser = Visitor(server, browser=True)
    asked = browser.get("/w/1/trees?prefix=a%26b")
    assert asked.status == 303
    wanted = re.search(r'name="next" value="(.*?)"', browser.get(asked.headers["Location"]).text)[1]

    refused = browser.post("/login", username=ada.name, password="wrong", next=wanted)
    assert (refused.status, browser.cookies) == (401, {})
    assert "password is wrong" in refused.text
    assert f'value="{wanted}"' in refused.text

    entered = browser.post("/login", username=ada.name, password=ada.password, next=wanted)
    assert entered.headers["Location"] == "/w/1/trees?prefix=a%26b"
    assert browser.get("/").headers["Location"] == "/w/1/boards"


@pytest.mark.parametrize(
    "elsewhere",
    [
        "https://example.invalid/",
        "//example.invalid",
        "/%5Cexample.invalid",
        "/%09/example.invalid",
        "/%0D%0AA:b",
    ],
)
def test_a_login_never_leads_off_the_server(server, loft, elsewhere):
    link = loft.access.login_link().replace("next=/", f"next={elsewhere}")
    assert Visitor(server).get(link).headers["Location"] == "/"


def test_logging_out_revokes_the_cookies_token(server, ada):
    browser = Visitor(server, browser=True).log_in(ada)
    copied = dict(browser.cookies)
    assert browser.post("/logout", csrf=browser.csrf()).headers["Location"] == "/login"
    browser.cookies = copied
    assert browser.get("/account").headers["Location"] == "/login?next=/account"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_origin_cannot_log_a_browser_in(server, ada, headers):
    browser = Visitor(server, browser=True)
    assert browser.post("/login", headers, username=ada.name, password=ada.password).status == 403
    assert not browser.cookies


def test_a_form_needs_this_logins_own_hidden_field(server, loft, ada):
    browser, other = (Visitor(server, browser=True).log_in(ada) for _ in range(2))
    ours, before = {"Origin": server.http}, loft.access.tokens(ada.name)
    for wrong in "", "\u00e9", other.csrf():
        assert browser.post("/account/tokens", ours, csrf=wrong).status == 403
    assert loft.access.tokens(ada.name) == before
    made = browser.post("/account/tokens", ours, csrf=browser.csrf(), expires_in="90d")
    with server.connect(token=re.search(r'value="(tl_.*?)"', made.text)[1]) as client:
        assert client.access.whoami().name == ada.name


def test_a_form_sent_again_revokes_no_token_and_makes_no_second(server, loft):
    grace = new_person(server, "secret password")
    browser = Visitor(server, browser=True).log_in(grace)
    form = {"csrf": browser.csrf(), "request_id": "one page", "description": "job"}
    secret = re.search(r'value="(tl_.*?)"', browser.post("/account/tokens", **form).text)[1]
    before = loft.access.tokens(grace.name)
    again = browser.post("/account/tokens", **form)
    assert "still works" in browser.get(again.headers["Location"]).text
    assert loft.access.tokens(grace.name) == before
    assert Visitor(server, secret).get("/account").status == 200
    assert "tl_" in browser.post("/account/tokens", **{**form, "description": "other"}).text


def test_revoking_the_servers_own_token_warns_of_what_will_stop(server, loft):
    own = next(each for each in loft.access.tokens() if "connection.json" in each.description)
    page = Visitor(server, server.token).get(f"/account/tokens/{own.id}/revoke").text
    assert "the server's own token" in page


def test_the_workspace_and_a_forms_page_outlast_a_login(server, workspace):
    grace = new_person(server, "secret password", roles={workspace: "editor"})
    browser = Visitor(server, browser=True).log_in(grace)
    home = re.search(
        r'href="(/w/\d+/boards)" aria-current="page"', browser.get(f"/w/{workspace}/boards").text
    )[1]
    browser.post("/logout", csrf=browser.csrf())
    late = browser.post(home, {"Referer": f"{server.http}{home}?show=live"})
    assert late.headers["Location"] == f"/login?next={home}%3Fshow%3Dlive"
    assert browser.log_in(grace).get("/").headers["Location"] == home != "/w/1/boards"


def test_a_password_is_changed_on_the_account_page(server, loft):
    grace = new_person(server, "old password")
    browser = Visitor(server, browser=True).log_in(grace)

    def change(**fields):
        return browser.post(
            "/account/password", csrf=browser.csrf(), password="new password", **fields
        )

    assert re.search(
        'id="again-problem".*differ', change(current="old password", again="other").text
    )
    assert change(current="guess", again="new password").status == 403
    assert change(current="old password", again="new password").status == 303
    assert loft.access.login(grace.name, "new password")


def test_a_user_with_no_workspace_is_told_so(server, loft):
    grace = new_person(server)
    loft.access.remove_member(grace.name, workspace=1)
    browser = Visitor(server, grace.token)
    assert "no role in any workspace" in browser.get(browser.get("/").headers["Location"]).text


def test_behind_a_reverse_proxy_links_keep_its_prefix_and_the_cookie_is_secure(start_server):
    server = start_server("--public-url", "https://loft.example.invalid/team/")
    with server.connect() as client:
        link = client.access.login_link("/account")
    assert link.startswith("https://loft.example.invalid/team/login/once?")
    browser = Visitor(server, browser=True)
    entered = browser.get(link.replace("/team", "", 1))
    assert entered.headers["Location"] == "/team/account"
    assert "Secure" in entered.headers["Set-Cookie"]
    addresses = re.findall(r'(?:href|src|action)="(.*?)"', browser.get("/account").text)
    assert len(addresses) > 5
    assert all(each.startswith("/team/") for each in addresses)
    public = {"Origin": "https://loft.example.invalid"}
    assert browser.post("/logout", public, csrf=browser.csrf()).status == 303
