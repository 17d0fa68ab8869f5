"""Makes the kernel drop strangers' packets on TCP sockets that a plugin has opened."""

import os
import socket
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress

from kvcached.endpoint import IpNetwork

_SO_ATTACH_FILTER = 26
# Classic BPF, as in linux/filter.h.
_LOAD, _LOAD_SAVED, _SAVE, _AND, _SHIFT, _IF_EQUAL, _RETURN = 0x20, 0x60, 0x02, 0x54, 0x74, 0x15, 6
_IP_HEADER = 0xFFF00000
_KEEP, _DROP = 0xFFFFFFFF, 0
_VERSION_SLOT = 4
_MAX_INSTRUCTIONS = 4096

_Instruction = tuple[int, int, int, int]
"""The operation, how many instructions to skip if it holds and if not, and the operand."""


def filter_port(port: int, networks: Sequence[IpNetwork]) -> None:
    """Let only `networks` reach this process's TCP sockets on `port`, or raise `OSError`.

    Connections inherit the filter of their listener, and the handshake validates their address.
    """
    program = _program(networks)
    if len(program) > _MAX_INSTRUCTIONS:
        raise OSError("too many networks for a socket filter")
    code = array("B", b"".join(struct.pack("HBBI", *step) for step in program))
    argument = struct.pack("HP", len(program), code.buffer_info()[0])
    is_listening = False
    for name in os.listdir("/proc/self/fd"):
        if sock := _socket_on(port, name):
            with sock:
                sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, argument)
                is_listening |= bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    if not is_listening:
        raise OSError(f"it has no TCP listener on port {port}")


def _socket_on(port: int, descriptor: str) -> socket.socket | None:
    """A duplicate of the descriptor, if it is a TCP socket with that local port."""
    with suppress(OSError):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
            with socket.socket(fileno=os.dup(int(descriptor))) as sock:
                is_tcp = sock.family != socket.AF_UNIX and sock.proto == socket.IPPROTO_TCP
                if is_tcp and sock.getsockname()[1] == port:
                    return socket.socket(fileno=sock.detach())
    return None


def _program(networks: Sequence[IpNetwork]) -> list[_Instruction]:
    # Save the IP version and the source's words. IPv4's source is IPv6's second word of it.
    program = [(_LOAD, 0, 0, _IP_HEADER), (_SHIFT, 0, 0, 28), (_SAVE, 0, 0, _VERSION_SLOT)]
    for slot in range(4):
        program += [(_LOAD, 0, 0, _IP_HEADER + 8 + 4 * slot), (_SAVE, 0, 0, slot)]
    for network in networks:
        words = zip(
            [1] if network.version == 4 else range(4),
            struct.iter_unpack("!I", network.netmask.packed),
            struct.iter_unpack("!I", network.network_address.packed),
            strict=True,
        )
        tests = [(_VERSION_SLOT, _KEEP, network.version)]
        tests += [(slot, mask, value) for slot, (mask,), (value,) in words if mask]
        rule = [(_RETURN, 0, 0, _KEEP)]
        for slot, mask, value in tests:
            masking = [] if mask == _KEEP else [(_AND, 0, 0, mask)]
            rule = [(_LOAD_SAVED, 0, 0, slot), *masking, (_IF_EQUAL, 0, len(rule), value), *rule]
        program += rule
    return [*program, (_RETURN, 0, 0, _DROP)]
