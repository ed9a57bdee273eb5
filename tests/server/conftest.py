import pytest

from tests.server.harness import embedded


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def server(tmp_path):
    async with embedded(tmp_path) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """What `--database` would be given, for each kind of database."""
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
