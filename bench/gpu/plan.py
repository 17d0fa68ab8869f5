"""What is measured: at full size for a GPU of 48 GiB or more, and in small for a rehearsal."""

from dataclasses import dataclass, field

from bench.figures import GIB, KIB, MIB

PAGE_TOKENS = 16


@dataclass(frozen=True)
class Plan:
    device: str = "cuda"
    ways: tuple[str, ...] = ("kernel", "dma")
    bus_bytes: int = GIB
    shapes: dict[str, tuple[int, int]] = field(
        default_factory=lambda: {
            "8B": (32, 64 * KIB),
            "70B/8": (80, 8 * KIB),
            "0.5B": (24, 8 * KIB),
        }
    )
    """Layers, and the bytes of a page in each."""
    copied_tokens: tuple[int, ...] = (2048, 32768)
    copies_ram_gib: float = 8
    page_sizes: tuple[int, ...] = tuple(KIB << power for power in range(2, 9))
    sweep_bytes: int = 256 * MIB
    model: dict[str, object] = field(
        default_factory=lambda: {
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "torch_dtype": "bfloat16",
        }
    )
    host_cache_gib: float = 68
    """Room for all the documents."""
    prompt_tokens: tuple[int, ...] = (2048, 8192, 32000)
    batch: tuple[int, int] = (64, 2048)
    """Prompts, and the tokens of each. So too `documents`."""
    documents: tuple[int, int] = (46, 10_000)
    new_tokens: int = 32
    decode_steps: int = 200


FULL = Plan()
REHEARSAL = Plan(
    device="cpu",
    ways=("host",),
    bus_bytes=16 * MIB,
    shapes={"tiny": (8, 4 * KIB)},
    copied_tokens=(2048,),
    copies_ram_gib=1 / 16,
    page_sizes=(4 * KIB, 64 * KIB),
    sweep_bytes=4 * MIB,
    model={
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "torch_dtype": "float32",
    },
    host_cache_gib=1 / 32,
    prompt_tokens=(128, 512),
    batch=(4, 128),
    documents=(12, 384),
    new_tokens=4,
    decode_steps=10,
)
