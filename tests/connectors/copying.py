"""What the tests of the copy path share."""

import pytest
import torch

from kvcached import Scope, accel
from kvcached.connectors._shared import pages, transfer
from kvcached.connectors._shared.link import Link
from tests.connectors.fake_cuda import FakeCuda

SCOPE = Scope(model="test", dtype="bfloat16", block_size=1)
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="no GPU")
CPU_PATHS = ["native", "numpy", "faked kernel", "faked dma", "faked torch"]
PATHS = CPU_PATHS + [
    pytest.param(f"cuda {way}", marks=needs_gpu) for way in ("kernel", "dma", "torch")
]
PACKING_PATHS = ["native", "numpy", "faked kernel", pytest.param("cuda kernel", marks=needs_gpu)]
needs_native = pytest.mark.skipif(not accel.ENABLED, reason="no native extension")


def fake_cuda_with(monkeypatch):
    if HAS_GPU:
        pytest.skip("the real CUDA is tested instead")
    return FakeCuda(monkeypatch)


def take_path(path, monkeypatch):
    """Make new `Pages` copy in that way. Returns the device for their tensors, and the way."""
    kind, _, way = path.partition(" ")
    monkeypatch.setattr(pages, "_failed_ways", set())
    monkeypatch.setenv(pages.WAY_VARIABLE, way)
    if kind == "faked":
        fake_cuda_with(monkeypatch)
    elif kind == "numpy":
        monkeypatch.setattr(accel, "ENABLED", False)
    elif kind == "native" and not accel.ENABLED:
        pytest.skip("the native extension is not built, or is turned off")
    return "cuda" if kind == "cuda" else "cpu", way or "host"


@pytest.fixture
def fake_cuda(monkeypatch):
    return fake_cuda_with(monkeypatch)


@pytest.fixture
def open_link(monkeypatch, make_daemon):
    """Its links close first, while CUDA is still faked and the daemons run."""
    links = []
    yield lambda daemon: links.append(Link(daemon.uds, timeout=30)) or links[-1]
    for link in links:
        transfer.close(link)


@pytest.fixture
def link(open_link, daemon):
    return open_link(daemon)


def noise(*shape, device="cpu"):
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)


def kv(*shape, device="cpu", seed=0):
    """Values that pack as real keys and values do."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.bfloat16().to(device)


def block_of(layers, page):
    """The stored format: each tensor's page in turn, with its elements in row-major order."""
    parts = (layer[page].cpu().contiguous().view(torch.uint8) for layer in layers)
    return b"".join(part.numpy().tobytes() for part in parts)


def start_save(link, memory, digests, numbers, parent=None, **options):
    options = {"parent": parent, "layers": 1, "fence": memory.fence()} | options
    return transfer.start_save(link, memory, SCOPE, digests, numbers, **options)


def save(*arguments, **options):
    return start_save(*arguments, **options).result(60)


def load(link, memory, digests, numbers, **options):
    return transfer.load(link, memory, digests, numbers, **{"fence": memory.fence()} | options)
