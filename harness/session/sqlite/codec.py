"""Encodes items and inputs for the SQLite store, each as a version, a checksum and JSON, and decodes them."""

import asyncio
import zlib
from collections.abc import Sequence
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from harness.errors import UsageError
from harness.session.errors import StoreError, UnknownFormatError
from harness.session.inputs import Input
from harness.session.items import ITEM_VERSION, Item
from harness.session.sqlite.tables import Record

T = TypeVar("T")

_BYTES_BETWEEN_YIELDS = 128 << 10


class Codec(Generic[T]):
    """Converts values of one type to and from records."""

    def __init__(self, adapter: TypeAdapter[T]) -> None:
        self._adapter = adapter

    def encode(self, value: T) -> Record:
        """The value's record. Raises UsageError if it would not read back."""
        try:
            body = self._adapter.dump_json(value)
            # Stored, one value that does not read back (an infinity, say) would end its session for good.
            self._adapter.validate_json(body)
        except ValueError as error:
            detail = _first_problem(error) if isinstance(error, ValidationError) else error
            raise UsageError(f"This {type(value).__name__} cannot be stored as JSON: {detail}") from None
        return Record(ITEM_VERSION, zlib.crc32(body), body)

    async def decode(self, records: Sequence[Record], session_id: str) -> list[T]:
        """The records' values. It yields now and then, so that a long session does not hold up the others."""
        values = []
        since_yield = 0
        for record in records:
            values.append(self._decode(record, session_id))
            since_yield += len(record.body)
            if since_yield > _BYTES_BETWEEN_YIELDS:
                since_yield = 0
                await asyncio.sleep(0)
        return values

    def _decode(self, record: Record, session_id: str) -> T:
        if record.version not in range(1, ITEM_VERSION + 1):
            unknown = f"version {record.version!r}"
        elif not isinstance(record.body, bytes) or zlib.crc32(record.body) != record.checksum:
            raise StoreError(
                f"The session {session_id!r} is damaged: an item fails its checksum. Restore a backup."
            )
        else:
            try:
                # One model reads every version: a later one only adds kinds, and fields with defaults.
                return self._adapter.validate_json(record.body)
            except ValidationError as error:
                unknown = _first_problem(error)
        raise UnknownFormatError(
            f"The session {session_id!r} holds an item that this Farhand does not know ({unknown})."
            " Upgrade Farhand to open it."
        )


def _first_problem(error: ValidationError) -> str:
    """Without the value at fault, which may be a secret."""
    problem = error.errors()[0]
    if problem["type"] == "union_tag_invalid":
        return f"kind {problem['ctx']['tag']!r}"
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"


class Codecs:
    """The codecs for items and for inputs."""

    def __init__(self) -> None:
        self.items: Codec[Item] = Codec(TypeAdapter(Item))
        self.inputs: Codec[Input] = Codec(TypeAdapter(Input))
