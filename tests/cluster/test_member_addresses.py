from ipaddress import ip_address

from kvcached.cluster.gate import AddressGate
from kvcached.cluster.member_addresses import MemberAddresses
from kvcached.wire.addresses import pack_addresses, unpack_addresses


async def test_a_member_behind_nat_vouches_for_no_address():
    inside, listed, other = map(ip_address, ("192.0.2.2", "198.51.100.1", "192.0.2.3"))
    member = MemberAddresses(AddressGate(()), transport=None)
    member._own, member._sources = {inside}, {inside}

    async def confirmed():
        return unpack_addresses(await member.answer(pack_addresses([listed, inside, other])))

    assert await confirmed() == []
    member._own.add(listed)
    assert await confirmed() == [inside]
