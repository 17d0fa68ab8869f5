"""Builds the Python environments in which real engines run, with nothing but pip and a compiler.

    python scripts/engine_env.py torch .venv-torch    torch and transformers
    python scripts/engine_env.py vllm .venv-vllm      vLLM, with kernels for an x86-64 CPU
    python scripts/engine_env.py vllm FOLDER --release 0.35.0

The slow parts, one install of torch and the compiled kernels, live in the user's cache folder and
are shared by every environment and every clone.
"""

import argparse
import contextlib
import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TORCH = "2.14.0"  # what the tested releases of vLLM pin
TORCHVISION = "0.29.2"
NEWEST_VLLM = "0.36.0"
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvcached"

# vLLM's own CPU build fetches oneDNN and triton-cpu from GitHub. These kernels need neither.
KERNELS = """cpu_attn torch_bindings sgl-kernels/fla cpu_fused_moe utils spec_decode_utils cpu_isa
    mamba_cpu sampling_kernels fp8_quant activation layernorm mla_decode pos_encoding
    dynamic_4bit_int_moe_cpu block_table input_batch topk_topp_exact"""
COMPILER_FLAGS = """-std=c++20 -O2 -fPIC -fopenmp -mavx2 -mf16c -w -DNDEBUG -DVLLM_CPU_EXTENSION
    -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=_C"""


def say(message: str) -> None:
    print(f"==> {message}", flush=True)


def run(*command: str | Path, **variables: str) -> None:
    if subprocess.run(command, env=os.environ | variables, check=False).returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def pip(environment: Path, *arguments: str | Path, **variables: str) -> None:
    run(environment / "bin/python", "-m", "pip", "--quiet", *arguments, **variables)


def install(environment: Path, *arguments: str | Path) -> None:
    pip(environment, "install", "--no-compile", *arguments)


def site_packages(environment: Path) -> Path:
    return environment / "lib" / PYTHON / "site-packages"


def replace(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    if not count:
        sys.exit(f"{path} no longer contains {pattern!r}: this script is for vLLM {NEWEST_VLLM}")
    path.write_text(text)


@contextlib.contextmanager
def cached(name: str) -> Iterator[tuple[Path, bool]]:
    """Yields a folder in the cache and whether it must be filled. One process fills it."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        missing = not (folder / "complete").exists()
        if missing:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        yield folder, missing
        (folder / "complete").touch()


def create_with_torch(environment: Path) -> Path:
    """Makes an empty environment that sees the shared torch, and returns torch's folder."""
    with cached(f"torch-{TORCH}-{PYTHON}") as (shared, missing):
        if missing:
            say(f"installing torch {TORCH} into {shared} (about 3 GB to download, once)")
            venv.create(shared, with_pip=True, symlinks=True)
            install(shared, f"torch=={TORCH}", f"torchvision=={TORCHVISION}")
    venv.create(environment, with_pip=True, symlinks=True, clear=True)
    (site_packages(environment) / "shared-torch.pth").write_text(f"{site_packages(shared)}\n")
    return site_packages(shared) / "torch"


def fetch_vllm_source(environment: Path, folder: Path, release: str) -> Path:
    # pip runs a source archive's setup.py even to download it.
    install(environment, "setuptools>=77,<81", "setuptools-scm", "setuptools-rust", "wheel")
    pip(
        environment,
        *("download", "--no-deps", "--no-binary=vllm", "--no-build-isolation"),
        *("--dest", folder, f"vllm=={release}"),
        VLLM_TARGET_DEVICE="empty",
        VLLM_VERSION_OVERRIDE=release,
    )
    with tarfile.open(folder / f"vllm-{release}.tar.gz") as archive:
        wanted = re.compile(r"[^/]+/(csrc|requirements)/")
        archive.extractall(folder, [m for m in archive if wanted.match(m.name)], filter="data")
    return folder / f"vllm-{release}"


def compile_kernels(source: Path, torch: Path, library: Path) -> None:
    kernels = source / "csrc/cpu"
    run(sys.executable, kernels / "generate_cpu_attn_dispatch.py")
    replace(kernels / "torch_bindings.cpp", r"(// Quantization\n#if) [^/]*\n", r"\1 0\n")
    compiler = os.environ.get("CXX", "g++")
    includes = [
        source / "csrc",
        torch / "include",
        torch / "include/torch/csrc/api/include",
        Path(sys.base_prefix) / "include" / PYTHON,
    ]
    flags = [*COMPILER_FLAGS.split(), *(f"-I{folder}" for folder in includes)]

    def compile_one(name: str) -> Path:
        run(compiler, *flags, "-c", kernels / f"{name}.cpp", "-o", kernels / f"{name}.o")
        print(f"    {name}", flush=True)
        return kernels / f"{name}.o"

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        in_this_release = [name for name in KERNELS.split() if (kernels / f"{name}.cpp").exists()]
        objects = list(pool.map(compile_one, in_this_release))
    libraries = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    run(compiler, "-shared", "-fopenmp", *objects, *libraries, "-o", library)


def use_kernels(package: Path, library: Path) -> None:
    """Makes vLLM use these kernels, and no instruction set that they lack, on any x86-64 CPU."""
    shutil.copy(library, package / "_C.abi3.so")
    # vLLM picks a name by the CPU's features. Two copies in one process would abort it.
    for name in ("_C_AVX2", "_C_AVX512"):
        (package / f"{name}.abi3.so").unlink(missing_ok=True)
        (package / f"{name}.abi3.so").symlink_to("_C.abi3.so")
    feature = re.compile(rb"torch\.cpu\._is_(avx512_bf16|amx_tile)_supported\(\)")
    for path in package.rglob("*.py"):
        source, count = feature.subn(b"False", path.read_bytes())
        if count:
            path.write_bytes(source)


def build_torch(environment: Path) -> None:
    create_with_torch(environment)
    say("installing transformers")
    install(environment, "transformers>=5.27,<6", "peft")


def build_vllm(environment: Path, release: str) -> None:
    if platform.machine() != "x86_64":
        sys.exit("this builds vLLM for x86-64 only; elsewhere, install vLLM as its makers describe")
    if not shutil.which(os.environ.get("CXX", "g++")):
        sys.exit("vLLM's CPU kernels need a C++ compiler: install g++, or set CXX")
    torch = create_with_torch(environment)
    with cached(f"vllm-{release}-torch-{TORCH}-{PYTHON}") as (built, missing):
        if missing:
            say(f"compiling vLLM {release}'s CPU kernels into {built} (a few minutes, once)")
            with tempfile.TemporaryDirectory() as scratch:
                source = fetch_vllm_source(environment, Path(scratch), release)
                shutil.copy(source / "requirements/common.txt", built)
                compile_kernels(source, torch, built / "kernels.so")
    say(f"installing vLLM {release}")
    install(environment, "--requirement", built / "common.txt", "numba==0.65.0")
    install(environment, "--no-deps", "--only-binary=vllm", f"vllm=={release}")
    package = site_packages(environment) / "vllm"
    use_kernels(package, built / "kernels.so")
    # Let x86 use the model runner that other CPUs use when they have no Triton.
    cpu = package / "platforms/cpu.py"
    replace(cpu, r"if cls.get_cpu_architecture\(\) == CpuArchEnum.X86 and not HAS_TRITON", "if 0")
    replace(cpu, r"(return not HAS_TRITON) and .*", r"\1")


def main() -> None:
    parser = argparse.ArgumentParser(description="Builds an environment for a real engine.")
    parser.add_argument("engine", choices=["torch", "vllm"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", default=NEWEST_VLLM, help="of vLLM")
    arguments = parser.parse_args()
    if arguments.engine == "vllm":
        build_vllm(arguments.folder.absolute(), arguments.release)
    else:
        build_torch(arguments.folder.absolute())


if __name__ == "__main__":
    main()
