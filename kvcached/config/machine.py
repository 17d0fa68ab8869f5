"""What would trouble a valid config on this machine. Nothing is created or changed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvcached.config.schema import GIB, Config


def machine_warnings(config: Config) -> Iterator[str]:
    kv, cluster, security = config.kv, config.cluster, config.security
    folders = [
        *(("ssd_dir", folder) for folder in kv.ssd_dir if kv.ssd_bytes),
        ("index_dir", kv.index_dir if kv.index != "memory" else None),
        ("uds", kv.uds and kv.uds.parent),
        ("ram_path", kv.ram_path and kv.ram_path.parent),
        ("trace_path", kv.trace_path and kv.trace_path.parent),
    ]
    for key, folder in folders:
        if folder and (trouble := _folder_trouble(folder)):
            yield f"kv.{key}: {trouble}"

    files = {f"cluster.etcd_{part}_file": getattr(cluster, f"etcd_{part}_file") for part in _PEM}
    if security.require_mtls:
        files |= {f"security.{part}_file": getattr(security, f"{part}_file") for part in _PEM}
    for key, file in files.items():
        if file and not (os.path.isfile(file) and os.access(file, os.R_OK)):
            yield f"{key}: {file} is missing or unreadable"

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if kv.ram_bytes > memory:
        yield f"kv.ram_gib = {kv.ram_gib} exceeds the {memory / GIB:.2f} GiB of memory"
    ram_paths = [kv.ram_path] if kv.ram_path else []
    for key, paths, gib in (("ram", ram_paths, kv.ram_gib), ("ssd", kv.ssd_dir, kv.ssd_gib)):
        if paths and (total := _total_bytes(paths) / GIB) < gib:
            names = " and ".join(map(str, paths))
            yield f"kv.{key}_gib = {gib} exceeds the {total:.2f} GiB of {names}'s file system"


_PEM = ("ca", "cert", "key")


def _total_bytes(paths: Sequence[Path]) -> int:
    """The size of their file systems, each counted once."""
    parts = {os.stat(part).st_dev: part for part in map(_existing_part, paths)}
    return sum(shutil.disk_usage(part).total for part in parts.values())


def _folder_trouble(folder: Path) -> str:
    existing = _existing_part(folder)
    if not os.path.isdir(existing):
        return f"{existing} is not a folder"
    writable = os.access(existing, os.W_OK | os.X_OK)
    if existing == folder:
        return "" if writable else f"{folder} is not writable"
    return f"{folder} does not exist" + (" yet" if writable else f" and {existing} is not writable")


def _existing_part(path: Path) -> Path:
    return next(part for part in (path, *path.parents) if os.path.exists(part))
