"""Each way of packing against the reference, and the self-test. None needs a daemon."""

import contextlib
import mmap
import re

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcached import InvalidRequest, accel
from kvcached.connectors._shared import cuda, transfer
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.layout import Layout
from kvcached.connectors._shared.packing import packer, reference
from kvcached.connectors._shared.packing.packer import Packer
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors._shared.settings import Settings
from kvcached.errors import FormatError
from kvcached.wire.packed import HEADER_BYTES, format_of
from tests.connectors.copying import (
    PACKING_PATHS,
    block_of,
    fake_cuda_with,
    kv,
    needs_native,
    noise,
    take_path,
)

FILLER = 0xA5
# Zeros, denormals, infinities, NaNs and the largest number.
ODD_VALUES = [0, 0x8000, 1, 0x807F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x7F7F]
# Tensors, and the runs and values of a page in each. Some end in a short tile.
SHAPES = [(5, 1, 4096), (3, 7, 1024), (2, 131, 64), (1, 1, 20544)]


def seeded(path):
    """Triton's interpreter is a hundred times slower than the others."""
    return settings(max_examples=3 if "faked" in path else 20, derandomize=True, deadline=None)


def fill(values, kind, draw):
    """Give one block's values, as 16-bit integers, one kind of content."""
    count = len(values)
    values[:] = kv(count, seed=int(draw.integers(99))).view(torch.uint16).numpy()
    if kind == "odd values":
        values[draw.choice(count, 200)] = draw.choice(ODD_VALUES, 200)
    elif kind == "one odd value":
        values[:] = draw.choice(ODD_VALUES)
    elif kind == "padding":
        values[count - draw.choice([100, 3000, 9000]) :] = 0
    elif kind == "scales":
        values += (
            (draw.integers(-100, 100, count // 4096 + 1) << 7).repeat(4096)[:count].astype("u2")
        )
    elif kind == "noise":
        values[:] = draw.integers(0, 1 << 16, count)
    elif kind in ("just fits", "one too many"):
        values[:] = 0x3F80
        step, exceptions = draw.choice([1, 63]), count // 64 + (kind == "one too many")
        values[: step * exceptions : step] = 0x5001 if step == 1 else 0x2001


KINDS = ["kv", "odd values", "one odd value", "padding", "scales", "noise"]
KINDS += ["just fits", "one too many"]


class Rig:
    """Three pages, with a gap after each run, and an arena of which two blocks are pinned."""

    def __init__(self, device, shape):
        self.shape = tensors, runs, width = shape
        self.storage = noise(tensors, 3, runs, 2 * width + 16, device=device)
        self.layers = list(self.storage.view(torch.bfloat16)[..., :width])
        self.memory = Pages(self.layers, pack=True)
        self.form, self.packer = self.memory.format, Packer(self.memory, None)
        self.size = self.packer.size_to_save(layers=7)
        stride = -(-self.size // 4096) * 4096
        self.arena = Arena(memoryview(mmap.mmap(-1, 3 * stride)), stride)
        self.arena.view[:] = bytes([FILLER]) * len(self.arena.view)
        self.offsets = [stride, 2 * stride, 0]

    def put(self, page, values):
        tensors, runs, width = self.shape
        parts = torch.from_numpy(values.view("i2")).view(tensors, runs, width)
        self.storage.view(torch.int16)[:, page, :, :width] = parts

    def unpack(self, pages=(0, 1, 2)):
        """How many blocks were good. No byte between the runs may change."""
        gaps, offsets = self.storage[..., -16:].clone(), [self.offsets[page] for page in pages]
        count = self.packer.write(pages, self.arena, offsets, [self.size] * len(pages))
        assert torch.equal(self.storage[..., -16:], gaps)
        assert self.memory.packing_way, "it fell back to another way"
        return count

    def __enter__(self):
        if self.memory.gpu:
            with cuda.on_device(self.memory.gpu):
                self.arena.pin_next_piece()
                self.arena.pin_next_piece()
        return self

    def __exit__(self, *_):
        while self.arena.pieces:
            with cuda.on_device(self.memory.gpu):
                self.arena.unpin_last_piece()


def compare_with_the_reference(rig, kinds, seed):
    draw, size, plains = numpy.random.default_rng(seed), rig.size, []
    for page, kind in enumerate(kinds):
        fill(values := numpy.empty(rig.form.plain_bytes // 2, "u2"), kind, draw)
        rig.put(page, values)
        plains.append(values.tobytes())
    packed = [reference.pack(rig.form, plain) for plain in plains]
    for kind, block in zip(kinds, packed, strict=True):
        assert block or kind in ("noise", "padding", "one too many", "scales")
        assert not (block and kind in ("noise", "one too many"))
    rig.packer = Packer(rig.memory, rig.memory.fence())
    assert rig.packer.unfit(range(3)) == {page for page in range(3) if not packed[page]}
    assert rig.packer.read(range(3), rig.arena, rig.offsets, [size] * 3) == all(packed)
    for offset, block in zip(rig.offsets, packed, strict=True):
        room = rig.arena.view[offset : offset + rig.arena.piece_bytes]
        assert room[size:] == bytes([FILLER]) * (len(room) - size)
        assert not block or room[:size] == block.ljust(size, b"\0")
        room[: rig.form.bytes] = block or bytes(rig.form.bytes)
    rig.storage.random_(256)
    rig.packer = Packer(rig.memory, rig.memory.fence())
    assert rig.unpack() == [*packed, None].index(None)
    for page in range(3):
        assert not packed[page] or block_of(rig.layers, page) == plains[page]


@pytest.mark.parametrize("path", PACKING_PATHS)
def test_any_bytes_pack_as_the_reference_does_and_come_back(path, monkeypatch):
    device, _ = take_path(path, monkeypatch)
    monkeypatch.setattr(packer, "_STAGING_BYTES", 90_000)
    monkeypatch.setattr(cuda, "_FLAG_BYTES", 1)
    for number in range(3):
        with Rig(device, SHAPES[number]) as rig:
            compare_with_the_reference(rig, (2 * KINDS)[3 * number : 3 * number + 3], 0)

    @seeded(path)
    @given(st.sampled_from(SHAPES), st.tuples(*[st.sampled_from(KINDS)] * 3), st.integers(0, 999))
    def compare(shape, kinds, seed):
        with Rig(device, shape) as rig:
            compare_with_the_reference(rig, kinds, seed)

    compare()


def damages(form):
    """Offsets in a block, and what to write there. The last tile must be short."""
    last = HEADER_BYTES + 4 * (form.tiles - 1)
    return {
        "a later version": (3, b"\x02"),
        "another size": (6, b"\x10"),
        "a base past the last": (HEADER_BYTES + 3, b"\x79"),
        "an end past the list": (last, b"\xff\xff\xff"),
        "an end before its start": (last, b"\0\0\0"),
        "an end in the zeros": (last, form.max_exceptions.to_bytes(3, "little")),
        "exceptions out of order": (form.exceptions_at, b"\xff\x0f"),
        "an exception outside its tile": (form.exceptions_at + 4, b"\xff\x0f"),
        "all ones": (HEADER_BYTES, b"\xff" * (form.bytes - HEADER_BYTES)),
    }


@pytest.mark.parametrize("path", PACKING_PATHS)
def test_a_damaged_block_is_refused_or_read_as_the_reference_reads_it(path, monkeypatch):
    device, _ = take_path(path, monkeypatch)
    with Rig(device, SHAPES[1]) as rig:
        form, values = rig.form, numpy.full(rig.form.plain_bytes // 2, 0x3F80, "u2")
        values[[5, 9, -1]] = 0
        good = reference.pack(form, values.tobytes())

        def is_accepted(edits):
            damaged = bytearray(good)
            for at, raw in edits:
                damaged[at : at + len(raw)] = raw
            rig.arena.view[: form.bytes] = damaged
            expected = None
            with contextlib.suppress(FormatError):
                expected = reference.unpack(form, damaged)
            others = rig.storage[:, :2].clone()
            assert rig.unpack([2]) == bool(expected)
            assert torch.equal(rig.storage[:, :2], others)
            assert not expected or block_of(rig.layers, 2) == expected
            return bool(expected)

        assert not [name for name, edit in damages(form).items() if is_accepted([edit])]
        places = st.integers(0, 31) | st.integers(form.exceptions_at - 4, form.exceptions_at + 8)

        @seeded(path)
        @given(st.lists(st.tuples(places, st.binary(min_size=1, max_size=2)), max_size=3))
        def compare(edits):
            is_accepted(edits)

        compare()


def test_packed_bytes_are_those_of_version_1():
    values = numpy.full(64, 0x3F80, "<u2")
    values[:3] = 0xBE01, 0x4102, 0x7FC0
    lows, codes = "0102c0" + "80" * 61, "1e77" + "77" * 30
    head = b"KVP\x01".hex() + "80000000" + "0100003d"
    expected = head.ljust(256, "0") + lows + codes + "02f0"
    assert reference.pack(format_of(128), values.tobytes()).hex() == expected


@needs_native
@pytest.mark.parametrize("width", [8192, 1000, 3 * 683])
def test_a_batch_large_enough_for_threads_and_streaming_stores(width):
    storage = kv(64, 64, width + 64).transpose(0, 1)
    memory, target = Pages([storage[..., :width]], pack=True), torch.zeros_like(storage)
    size = Packer(memory, None).size_to_save(1)
    stride = -(-size // 4096) * 4096
    arena, offsets = Arena(memoryview(mmap.mmap(-1, 64 * stride))), range(0, 64 * stride, stride)
    assert Packer(memory, None).read(range(64), arena, offsets, [size] * 64)
    assert arena.view[:size] == reference.pack(memory.format, block_of([storage[..., :width]], 0))
    loader = Packer(Pages([target[..., :width]]), None)
    assert loader.write(range(64), arena, offsets, [size] * 64) == 64
    assert torch.equal(target[..., :width], storage[..., :width])
    assert not target[..., width:].any()


@pytest.mark.parametrize(("name", "piece_bytes"), [("pack_blocks", 8192), ("unpack_tiles", 128)])
def test_the_kernels_compile_for_an_h100_with_wide_accesses(name, piece_bytes):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from kvcached.connectors._shared.packing import kernels

    constants = kernels.constants(Layout.flat(1 << 40, piece_bytes, piece_bytes))
    signature = {"table": "*i64"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(getattr(kernels, name), signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernels.WARPS})
    assert compiled.asm["cubin"]
    into_pages = "st" if name == "unpack_tiles" else "ld"
    assert re.search(rf"{into_pages}\.global\.v2\.b64", compiled.asm["ptx"])


@needs_native
def test_only_bfloat16_is_packed_and_only_on_request(monkeypatch):
    def way(*tensors, pack=True):
        return transfer.pages_of(tensors or [kv(2, 1 << 15)], pack=pack).packing_way

    assert (way(), way(pack=Settings().pack)) == ("native", None)
    for dtype in (torch.float16, torch.float32, torch.float8_e4m3fn, torch.uint8):
        assert not way(kv(2, 1 << 15), kv(2, 1 << 15).to(dtype))
    assert not way(kv(2, 8192))  # It would save no page.
    with monkeypatch.context() as patch:
        patch.setattr(accel, "ENABLED", False)
        assert way() == "numpy"
    fake_cuda_with(monkeypatch)
    assert way() == "packing kernel"
    with pytest.raises(InvalidRequest, match="pack must be true or false"):
        Settings.parse({"pack": "false"}, "here")


@pytest.mark.parametrize("path", PACKING_PATHS)
def test_the_self_test_passes_and_leaves_no_trace(path, monkeypatch, caplog):
    device, _ = take_path(path, monkeypatch)
    layers = [kv(4, 3, 2048, device=device, seed=seed) for seed in range(2)]
    layers.append(layers[0])  # A layer that shares another's KV.
    before, memory = torch.stack(layers), transfer.pages_of(layers, pack=True)
    transfer.self_test(memory, range(4))
    assert torch.equal(torch.stack(layers), before)
    assert memory.packing_way
    assert not caplog.records


@needs_native
@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("pack_pages", lambda real, *_: [], "differ from the reference's"),
        ("unfit_pages", lambda real, *_: [], "noise was taken to fit"),
        ("unpack_pages", lambda real, *_: [], "unpacked pages differ"),
        ("unpack_pages", lambda real, *a: real(*a)[:0], "malformed block was taken"),
    ],
)
def test_packing_that_fails_the_self_test_is_turned_off(monkeypatch, caplog, name, fault, reason):
    take_path("native", monkeypatch)
    real = getattr(accel.native, name)
    monkeypatch.setattr(accel.native, name, lambda *arguments: fault(real, *arguments))
    memory = transfer.pages_of([kv(3, 1 << 15)], pack=True)
    transfer.self_test(memory, range(3))
    assert (memory.way, memory.packing_way, memory.has_native_packing) == ("host", None, False)
    [record] = caplog.records
    assert re.search(f"stores them plain.*{reason}", record.getMessage())


def test_pages_that_the_kernels_do_not_fit_stay_plain_and_say_so(monkeypatch, caplog):
    fake_cuda_with(monkeypatch)
    memory = transfer.pages_of([kv(1, 1024, 40)[..., :32]], pack=True)
    transfer.self_test(memory, [0])
    assert not memory.packing_way
    assert "stores them plain" in caplog.text
    assert transfer.pages_of([kv(1, 1 << 15)], pack=True).packing_way
