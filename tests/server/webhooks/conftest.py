import pytest

from tests.support.receiver import Receiver


@pytest.fixture
def receiver(server):
    with Receiver() as started:
        yield started
        with server.connect() as admin:  # Its port may soon be another's.
            for each in admin.webhooks.list():
                if f":{started.server_port}/" in each.url:
                    admin.webhooks.remove(each)
