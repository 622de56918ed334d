from contextlib import ExitStack

import pytest

from tests.support.desk import URL, Desk
from tests.support.postgres import shared_postgres
from tests.support.relay import flow


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/store.db"
    else:
        with shared_postgres().database() as url:
            yield url


@pytest.fixture
def desk(store, tmp_path):
    with ExitStack() as stack:

        def make(limit="5/10s", more="", others="", serve=True, top=""):
            return Desk(
                stack, tmp_path, store, f"{top}\n{flow('f', URL, limit, more)}{others}", serve
            )

        yield make
