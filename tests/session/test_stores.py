from contextlib import aclosing
from typing import get_args

import pytest

from harness.session.items import Item
from harness.session.memory import MemoryStore
from harness.session.sqlite import SqliteStore
from harness.testing.stores import StoreConformance, every_kind_of_item


class TestMemoryStore(StoreConformance):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestSqliteStore(StoreConformance):
    @pytest.fixture
    async def store(self):
        async with aclosing(SqliteStore()) as store:
            yield store


def test_the_suite_knows_every_kind_of_item():
    assert {type(item) for item in every_kind_of_item()} == set(get_args(get_args(Item)[0]))
