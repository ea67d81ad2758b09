import functools

import pytest

from tests.support import needs


@pytest.fixture
def endpoint(server, workspace, monkeypatch):
    """The workspace's `HF_ENDPOINT`. A request of this process's client to any other fails."""
    hub, url = needs.module("huggingface_hub"), f"{server.http}/hub/{workspace}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def stay_here(request):
        assert str(request.url).startswith(f"{url}/"), request.url

    hub.close_session()
    hub.get_session().event_hooks["request"].insert(0, stay_here)
    yield url
    hub.close_session()


@pytest.fixture
def api(server, endpoint):
    """Hugging Face's own client, on the same workspace as `loft`."""
    return needs.module("huggingface_hub").HfApi(endpoint, server.token)


@pytest.fixture
def snapshot(api, tmp_path):
    return functools.partial(api.snapshot_download, cache_dir=tmp_path / "cache")
