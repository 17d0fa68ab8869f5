"""What the object tier finds in a bucket: names, and the tables of packs."""

from collections.abc import Iterator

from fuzz.parts import FIRST_PUT_NS, LONG_SCOPE, Choices, round_trip, sample_meta
from kvcached.address import Address
from kvcached.block import checksum
from kvcached.services.tiers.objects.index import Index, Pack
from kvcached.wire import objects

_TABLE, _SEALED_TABLE, _NAME, _SEALED_NAME = range(4)
_SEAL_BYTES = _NAME_SEAL_CHARS = 16


def seeds() -> Iterator[bytes]:
    for metas in ([sample_meta(n) for n in (1, 2, 3, 5)], [sample_meta(2, 4096, LONG_SCOPE)]):
        raw = objects.pack_table(objects.Table.of(metas))
        yield bytes([_TABLE]) + raw
        yield bytes([_SEALED_TABLE]) + raw[_SEAL_BYTES:]
    for name in (objects.PackName(7, 3, 400, 9000), objects.MarksName(2, 7, FIRST_PUT_NS)):
        yield bytes([_NAME]) + str(name).encode()
        yield bytes([_SEALED_NAME]) + str(name).encode()[:-_NAME_SEAL_CHARS]


def check(data: bytes) -> None:
    choices = Choices(data)
    kind, raw = choices.among(range(4)), choices.rest()
    if kind == _TABLE:
        _check_table(raw)
    elif kind == _SEALED_TABLE:
        _check_table(objects.MAGIC + checksum(raw).to_bytes(8, "little") + raw)
    else:
        name = raw.decode(errors="replace")
        name += f"{checksum(name.encode()):016x}" if kind == _SEALED_NAME else ""
        for parsed in (objects.parse_pack_name(name), objects.parse_marks_name(name)):
            assert parsed is None or str(parsed) == name, "a name that no node would have given"


def _check_table(raw: bytes) -> None:
    if not (table := round_trip(objects.unpack_table, objects.pack_table, raw)):
        return
    assert len(raw) == objects.table_bytes(table.scope, table.blocks)
    index = Index()
    index.add(pack := Pack("name", table, len(raw), 0))
    addresses = [Address(row.digest, row.layer) for row in table.rows()]
    for address in addresses:
        place = index.find(address)
        assert place and place.row.digest == address.digest
        assert len(raw) <= pack.offsets[place.position] <= pack.size - place.row.size
    index.remove("name")
    assert not (index.size or index.blocks or index.scopes or any(map(index.find, addresses)))
