import pytest
from network_cache import install_caches


@pytest.fixture(scope="session", autouse=True)
def network_cache():
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_caches(monkeypatch)
        yield
