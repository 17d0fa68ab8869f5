"""Each way of copying against torch's own indexing, and the self-test. None needs a daemon."""

import math
import mmap
import random
import re

import pytest
import torch

from kvcached import InvalidRequest
from kvcached.connectors import Unsupported
from kvcached.connectors._shared import cuda, host, pages, plain, transfer
from kvcached.connectors._shared.arena import Arena
from kvcached.connectors._shared.layout import Layout
from tests.connectors.copying import PATHS, block_of, fake_cuda_with, noise, take_path
from tests.connectors.fake_cuda import OUT_OF_MEMORY

PAGES = 6


def random_layers(draw, device):
    """Tensors with their axes in any order, padded and offset, and the memory behind them."""
    unit, layers, storages = draw.choice([1, 2, 4, 8, 16, 16, 16]), [], []
    for _ in range(draw.randint(1, 3)):
        inner = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))]
        width = unit * draw.choice([1, 3, 40, 64, 20_000 // unit // math.prod(inner)])
        shape = [draw.randint(1, 3), PAGES, *inner]
        order = draw.sample(range(len(shape)), len(shape))
        before, after = (unit * draw.choice([0, 0, 1]) for _ in range(2))
        storages.append(noise(*(shape[a] for a in order), before + width + after, device=device))
        tensor = storages[-1].permute(*map(order.index, range(len(shape))), len(shape))
        layers += tensor[..., before : before + width]
    return layers, storages


@pytest.mark.parametrize("path", PATHS)
def test_any_layout_is_copied_exactly_and_nothing_else_is_touched(path, monkeypatch):
    device, way = take_path(path, monkeypatch)
    monkeypatch.setattr(cuda, "_TABLE_BYTES", 64)
    for module, name in ((cuda, "_BOUNCE_BYTES"), (host, "_STEP_BYTES"), (plain, "_STEP_BYTES")):
        monkeypatch.setattr(module, name, 8192)
    for seed in range(30):
        draw = random.Random(seed)
        layers, storages = random_layers(draw, device)
        memory = transfer.pages_of(layers)
        size = memory.block_bytes
        stride = -(-size // 4096) * 4096
        arena = Arena(memoryview(mmap.mmap(-1, 5 * stride)), 4096 * draw.choice([1, 3, 7]))
        if memory.gpu:
            with cuda.on_device(memory.gpu):
                while arena.pinned_bytes < draw.choice([2, 5, 5, 5]) * stride:
                    arena.pin_next_piece()
        numbers = draw.sample(range(PAGES), draw.randint(1, 4))
        offsets = draw.sample(range(0, 5 * stride, stride), len(numbers))

        expected = bytearray(len(arena.view))
        for page, offset in zip(numbers, offsets, strict=True):
            expected[offset : offset + size] = block_of(layers, page)
        memory.read(numbers, arena, offsets, memory.fence())
        assert arena.view == expected, seed

        targets, before = draw.sample(range(PAGES), len(numbers)), [s.clone() for s in storages]
        for layer in layers:
            layer[targets] = layer[numbers]
        after = [storage.clone() for storage in storages]
        for storage, old in zip(storages, before, strict=True):
            storage.copy_(old)
        memory.write(targets, arena, offsets, memory.fence())
        assert all(map(torch.equal, storages, after)), seed
        assert memory.way == way
        while arena.pieces:
            with cuda.on_device(memory.gpu):
                arena.unpin_last_piece()


@pytest.mark.parametrize("path", ["native", "numpy"])
def test_a_batch_large_enough_for_threads_and_streaming_stores(path, monkeypatch):
    take_path(path, monkeypatch)
    layers = [noise(64, 100_001), noise(64, 2, 50_003)[:, :, 1:]]
    memory, numbers = transfer.pages_of(layers), random.Random(0).sample(range(64), 64)
    arena = Arena(memoryview(bytearray(64 * memory.block_bytes)))
    offsets = range(0, len(arena.view), memory.block_bytes)
    memory.read(numbers, arena, offsets, None)
    assert arena.view.obj == b"".join(block_of(layers, page) for page in numbers)
    memory.write(range(64), arena, offsets, None)
    assert arena.view.obj == b"".join(block_of(layers, page) for page in range(64))


@pytest.mark.parametrize(("page", "offset"), [(-1, 0), (4, 0), (0, -1), (0, 1)])
def test_a_page_or_a_block_out_of_bounds_is_refused(page, offset):
    memory = transfer.pages_of([noise(5, 8), noise(4, 8)])
    with pytest.raises(IndexError):
        memory.write([page], Arena(memoryview(bytearray(16))), [offset], None)


def test_the_way_follows_the_length_of_a_run(monkeypatch):
    fake = fake_cuda_with(monkeypatch)
    assert transfer.pages_of([noise(2, 64 << 10) for _ in range(8)]).way == "dma"
    small = transfer.pages_of([noise(2, 8 << 10) for _ in range(8)])
    assert small.way == "kernel"
    assert transfer.pages_of(list(noise(2, 8, 8 << 10).transpose(0, 1))).way == "dma"
    small.fence()
    assert not (fake.allocated or fake.registering_threads or fake.launches)
    monkeypatch.setenv(pages.WAY_VARIABLE, "fast")
    with pytest.raises(InvalidRequest, match="kernel, dma or torch"):
        transfer.pages_of([noise(2, 8)])


@pytest.mark.parametrize(
    ("width", "instruction"),
    [(64 << 10, r"v2\.b64"), (4096, r"v2\.b64"), (4104, "b64"), (100, "b32"), (3, "b8")],
)
def test_the_kernel_compiles_for_an_h100_with_the_widest_stores(width, instruction, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from kvcached.connectors._shared import kernel

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    layout = Layout.flat(1 << 40, width, width)
    constants = kernel.constants(layout, layout.alignment)
    signature = {"table": "*i64"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(triton.jit(kernel.copy_chunks.fn), signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernel.WARPS})
    assert compiled.asm["cubin"]
    assert re.search(rf"st\.global\.{instruction}", compiled.asm["ptx"])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("numbers", [[0], [5, 1, 1, 2, 3, 0]])
def test_the_self_test_passes_and_leaves_no_trace(path, numbers, monkeypatch, caplog):
    device, way = take_path(path, monkeypatch)
    with torch.inference_mode():
        layers = [
            noise(PAGES, 9000, device=device),
            *noise(2, 2, PAGES, 24, device=device).transpose(1, 2),
        ]
    layers.append(layers[0])  # A layer that shares another's KV.
    before, memory = [layer.clone() for layer in layers], transfer.pages_of(layers)
    transfer.self_test(memory, numbers)
    assert all(map(torch.equal, layers, before))
    assert memory.way == way
    assert not caplog.records


def swap_layers(monkeypatch):
    """A fault that a round trip would not show."""
    of = Layout.of
    monkeypatch.setattr(Layout, "of", lambda tensors: of(tensors[::-1]))


def test_a_wrong_way_gives_way_to_plain_copies(monkeypatch, caplog):
    fake = fake_cuda_with(monkeypatch)
    swap_layers(monkeypatch)
    layers = [noise(PAGES, 4096) for _ in range(2)]
    before, memory = torch.stack(layers), transfer.pages_of(layers)
    transfer.self_test(memory, range(PAGES))
    assert memory.way == transfer.pages_of(layers).way == "torch"
    assert "falls back to plain torch copies" in caplog.text
    assert "saved blocks differ" in caplog.text
    assert torch.equal(torch.stack(layers), before)
    assert not fake.registered


def test_the_self_test_sees_a_load_that_does_nothing_and_refuses_if_all_do(monkeypatch):
    monkeypatch.setattr(pages, "_failed_ways", set())
    for module in (host, plain):
        monkeypatch.setattr(module, "copy", lambda *a, copy=module.copy: a[-1] or copy(*a))
    layers = [noise(PAGES, 64)]
    before = layers[0].clone()
    with pytest.raises(Unsupported, match=r"even plain torch copies.*loaded pages differ"):
        transfer.self_test(transfer.pages_of(layers), [1, 2])
    assert torch.equal(layers[0], before)


@pytest.mark.parametrize(
    ("trouble", "width", "way"),
    [
        ({"version": 12040}, 64 << 10, "kernel"),
        ({"address_shift": 4096}, 4096, "kernel"),
        ({"before_register": lambda: OUT_OF_MEMORY}, 64 << 10, "dma"),
    ],
    ids=["an old driver", "other addresses on the device", "no pinning"],
)
def test_a_lesser_host_still_copies_with_one_launch(monkeypatch, trouble, width, way):
    fake = fake_cuda_with(monkeypatch)
    vars(fake).update(trouble)
    memory = transfer.pages_of([noise(PAGES, width)])
    transfer.self_test(memory, range(PAGES))
    assert set(fake.launches) == {memory.way} == {way}


def test_a_way_that_fails_later_is_replaced_within_the_same_copy(monkeypatch, caplog):
    fake = fake_cuda_with(monkeypatch)
    layers = [noise(PAGES, 64 << 10)]
    memory, arena = transfer.pages_of(layers), Arena(memoryview(bytearray(64 << 10)))
    transfer.self_test(memory, [0])
    fake.version = 0
    memory.read([2], arena, [0], None)
    assert arena.view == block_of(layers, 2)
    assert memory.way == "torch"
    assert len(caplog.records) == 1
