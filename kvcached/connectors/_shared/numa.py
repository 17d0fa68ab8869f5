"""Which NUMA node a GPU hangs on."""

import functools
from pathlib import Path

import torch

PCI_DEVICES = Path("/sys/bus/pci/devices")


@functools.cache
def numa_node_of(device: torch.device) -> int | None:
    """None if torch or the machine does not say."""
    try:
        gpu = torch.cuda.get_device_properties(device)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        node = int((PCI_DEVICES / address / "numa_node").read_text())
    except Exception:  # It is only a preference, and no save may fail for it.
        return None
    return node if node >= 0 else None
