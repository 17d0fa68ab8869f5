"""Two things that pyverbs cannot do, done on the C structs that its objects wrap.

The offsets are those of libibverbs' stable ABI. Where a struct lies in its wrapper is pyverbs'
own affair, so that is checked against a known field before anything is used.
"""

import ctypes
import functools
import os
import struct
from typing import Any

_QP_NUMBER = 52  # struct ibv_qp
_REMOTE_QP_NUMBER = 28  # struct ibv_qp_attr
_WINDOW_KEY = 16  # struct ibv_mw


def modify_pair(pair: Any, attributes: Any, mask: int) -> None:
    """`ibv_modify_qp`, without the GIL that pyverbs would hold. Raises `OSError`."""
    raw_pair = _checked(_pointer_in(pair, 0), _QP_NUMBER, pair.qp_num)
    raw_attributes = _checked(_own_fields(attributes), _REMOTE_QP_NUMBER, attributes.dest_qp_num)
    if code := _library().ibv_modify_qp(raw_pair, raw_attributes, mask):
        raise OSError(code, f"cannot connect the RDMA pair: {os.strerror(code)}")


def key_field(window: Any) -> ctypes.c_uint32:
    """A window's `rkey`, which whoever binds a window of type 2 must keep current."""
    return ctypes.c_uint32.from_address(
        _checked(_pointer_in(window, 1), _WINDOW_KEY, window.rkey) + _WINDOW_KEY
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libibverbs.so.1")
    library.ibv_modify_qp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    return library


def _own_fields(wrapper: Any) -> int:
    """The address of the first field that a Cython class adds to its base's."""
    return id(wrapper) + type(wrapper).__mro__[1].__basicsize__


def _pointer_in(wrapper: Any, position: int) -> int:
    field = _own_fields(wrapper) + position * ctypes.sizeof(ctypes.c_size_t)
    return ctypes.c_size_t.from_address(field).value


def _checked(address: int, offset: int, expected: int) -> int:
    """`address`, if the u32 at `offset` is as expected. The kernel reads it, so nothing crashes."""
    reading, writing = os.pipe()
    try:
        os.write(writing, (ctypes.c_char * 4).from_address(address + offset))
        if os.read(reading, 4) == struct.pack("I", expected):
            return address
    except OSError:
        pass
    finally:
        os.close(reading)
        os.close(writing)
    raise OSError("this release of pyverbs lays out its objects in an unknown way")
