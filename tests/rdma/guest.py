"""Run Python where there is an RDMA device: here if this host has one, else in a Soft-RoCE guest.

    python tests/rdma/guest.py -m pytest tests/rdma

The guest is a Debian kernel under QEMU's emulation. It has no network card, sees this machine's
files read-only, and keeps what it writes in its own memory. The kernel, QEMU and pyverbs are
unpacked into the user's cache folder: installing them would bring in udev and boot-time hooks.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvcached" / "rdma"
LIMIT_SECONDS = int(os.environ.get("RDMA_GUEST_SECONDS", "1800"))
IS_NUMA = bool(os.environ.get("GUEST_NUMA"))
"""Always start a guest, and give it two NUMA nodes."""
TWO_NODES = [
    word
    for node in (0, 1)
    for word in (
        *("-object", f"memory-backend-ram,id=m{node},size=3G"),
        *("-numa", f"node,nodeid={node},cpus={node},memdev=m{node}"),
    )
]
START_MARK = "guest has booted"
BOOTS = 3
"""With two emulated cores, the kernel now and then panics while it patches its own code."""
STATUS_MARK = "guest exit status: "
MODULES = "virtio_pci 9pnet_virtio 9p overlay dummy crc32_generic ib_uverbs rdma_rxe"

INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir /proc /sys /host /changes /new
mount -t proc proc /proc
for module in {MODULES}; do modprobe -q $module; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir /new/dev/shm
mount -t tmpfs -o size=90% tmpfs /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
cp /bin/busybox /new/busybox
exec switch_root /new /bin/sh "$script"
"""

# The address is one that is set aside for documentation, on an interface that leads nowhere.
SCRIPT = """
echo "{start}"
ulimit -l unlimited
ip link set lo up
ip link add d0 mtu 9000 type dummy
ip address add 192.0.2.1/32 dev d0
ip link set d0 up
rdma link add rxe0 type rxe netdev d0
cd {folder} && {command} </dev/null 2>&1
echo "\n{mark}$?"
/busybox poweroff -f
"""


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def apt(*arguments):
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    run(*sudo, "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300", *arguments, env=environment)


def install(*packages):
    states = subprocess.run(
        ["dpkg-query", "-W", "-f", "${db:Status-Status}\n", *packages], capture_output=True
    )
    if states.returncode or set(states.stdout.split()) != {b"installed"}:
        apt("update")
        apt("install", "-y", "--no-install-recommends", *packages)


def cached(name, build):
    """The cache's folder `name`, which `build` fills the first time."""
    folder = CACHE / name
    if not folder.exists():
        print(f"Preparing {folder}", flush=True)
        apt("update")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            (made := Path(scratch) / name).mkdir()
            build(made)
            made.rename(folder)
    return folder


def unpack(folder, *packages):
    with tempfile.TemporaryDirectory() as downloads:
        os.chmod(downloads, 0o777)  # apt downloads as a user of its own
        run("apt-get", "-qq", "download", *packages, cwd=downloads)
        for package in Path(downloads).iterdir():
            run("dpkg", "-x", package, folder)


def unpack_qemu(folder):
    plan = run("apt-get", "-s", "install", "--no-install-recommends", "qemu-system-x86")
    unpack(folder, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE))


def newest_kernel():
    """Debian builds udmabuf, which the dma-buf tests need, only into its later kernels."""
    found = run("apt-cache", "search", "--names-only", "^linux-image-[0-9]")
    names = re.findall(r"^linux-image-[\d.]+(?:-\d+|\+\w+)?-amd64-unsigned(?= )", found, re.M)
    if not names:
        sys.exit("The guest needs one of Debian's amd64 kernels, and apt lists none.")
    return max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def build_boot_files(folder):
    unpacked, image = folder.parent / "unpacked", folder.parent / "image"
    unpack(unpacked, newest_kernel(), "busybox-static")
    busybox = next(unpacked.glob("**/bin/busybox"))
    modules = next(unpacked.glob("**/lib/modules/*"))
    shutil.copy(next(unpacked.glob("boot/vmlinuz-*")), folder / "kernel")

    files = {path.name.split(".")[0].replace("-", "_"): path for path in modules.rglob("*.ko*")}
    (target := image / "lib/modules" / modules.name).mkdir(parents=True)
    wanted = MODULES.split()
    while wanted:
        name = wanted.pop().replace("-", "_")
        if path := files.pop(name, None):  # the others are built in, or already taken
            code = subprocess.check_output(
                [busybox, "xzcat" if path.suffix == ".xz" else "cat", path]
            )
            (target / f"{name}.ko").write_bytes(code)
            needs = re.search(rb"depends=([\w,-]*)\0", code)
            wanted += needs[1].decode().split(",") if needs else []
    run(busybox, "depmod", "-b", image, modules.name)
    (image / "bin").mkdir()
    shutil.copy(busybox, image / "bin")
    (image / "init").write_text(INIT)
    (image / "init").chmod(0o755)
    listing = "\n".join(str(path.relative_to(image)) for path in sorted(image.rglob("*")))
    with open(folder / "initrd", "wb") as initrd:
        subprocess.run(
            [busybox, "cpio", "-o", "-H", "newc"],
            input=listing.encode(),
            stdout=initrd,
            cwd=image,
            check=True,
        )


def find_pyverbs():
    """What must join `PYTHONPATH` for pyverbs to import."""
    if importlib.util.find_spec("pyverbs"):
        return []
    install("ibverbs-providers", "librdmacm1", f"libpython3.{sys.version_info.minor}")
    version = run("dpkg-query", "-W", "-f", "${Version}", "libibverbs1")
    folder = cached(f"pyverbs-{version}", lambda made: unpack(made, "python3-pyverbs"))
    return [str(folder / "usr/lib/python3/dist-packages")]


def find_qemu():
    """The command that starts QEMU."""
    if shutil.which("qemu-system-x86_64"):
        return ["qemu-system-x86_64"]
    usr = cached("qemu", unpack_qemu) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    return [
        *("env", f"LD_LIBRARY_PATH={libraries}", f"QEMU_MODULE_DIR={libraries}/qemu"),
        *(usr / "bin/qemu-system-x86_64", "-L", usr / "share/qemu", "-L", usr / "share/seabios"),
    ]


def byte_compile(arguments, environment):
    """Import here what the guest will, which would take it minutes to compile."""
    warm = [sys.executable, Path(__file__).with_name("warm.py")]
    subprocess.run(warm, env=environment, check=True)
    if arguments[:2] == ["-m", "pytest"]:
        collect = [sys.executable, *arguments, "--collect-only"]
        subprocess.run(collect, env=environment, stdout=subprocess.DEVNULL)


def boot(qemu, files, command):
    with tempfile.NamedTemporaryFile("w", dir=CACHE, suffix=".sh") as script:
        script.write(f"export PATH={shlex.quote(os.environ['PATH'])}:/usr/sbin:/sbin\n")
        script.write(
            SCRIPT.format(
                folder=shlex.quote(os.getcwd()),
                command=shlex.join(command),
                mark=STATUS_MARK,
                start=START_MARK,
            )
        )
        script.flush()
        # At fixed addresses, every Python process reuses the code that QEMU has translated.
        speed = "norandmaps mitigations=off init_on_alloc=0"
        options = f"console=ttyS0 loglevel=1 panic=-1 {speed} script={script.name}"
        share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
        machine = [
            *("timeout", "--foreground", str(LIMIT_SECONDS), *qemu),
            *("-accel", "tcg", "-cpu", "max,la57=off", "-m", "6G"),
            *(TWO_NODES if IS_NUMA else ()),
            *("-smp", "2,sockets=2" if IS_NUMA else os.environ.get("RDMA_GUEST_CPUS", "2")),
            *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"),
            *("-kernel", files / "kernel", "-initrd", files / "initrd", "-append", options),
            *("-virtfs", share),
        ]
        for _ in range(BOOTS):
            if (status := follow(machine)) is not None:
                return status
    sys.exit(f"The guest did not boot in {BOOTS} tries.")


def follow(machine):
    """Run the guest and show its output. Returns its command's status, or None if it never ran."""
    status, has_booted = None, False
    with subprocess.Popen(
        machine, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as guest:
        for line in guest.stdout:
            if START_MARK in line:
                has_booted = True
            elif line.startswith(STATUS_MARK):
                status = int(line.removeprefix(STATUS_MARK))
            elif status is None:
                print(line, end="", flush=True)
    if status is None and (has_booted or guest.returncode):
        sys.exit(f"The guest crashed or outran its limit of {LIMIT_SECONDS} s.")
    return status


def main(arguments):
    CACHE.mkdir(parents=True, exist_ok=True)
    has_device = not IS_NUMA and any(Path("/sys/class/infiniband").glob("*"))
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        paths = [*filter(None, [os.environ.get("PYTHONPATH")]), *find_pyverbs()]
        settings = {"PYTHONPATH": os.pathsep.join(paths), "KVCACHED_TEST_RDMA": "device"}
        if has_device:
            os.execve(sys.executable, [sys.executable, *arguments], os.environ | settings)
        install("iproute2")
        qemu = find_qemu()
        files = cached(f"boot-{hashlib.sha256(INIT.encode()).hexdigest()[:8]}", build_boot_files)

    settings |= {
        "KVCACHED_TEST_RDMA": "emulated",
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
    }
    byte_compile(arguments, os.environ | settings)
    settings |= {"HOME": "/dev/shm", "TMPDIR": "/dev/shm", "TERM": "dumb", "COLUMNS": "100"}
    assignments = [f"{name}={value}" for name, value in settings.items()]
    return boot(qemu, files, ["env", *assignments, sys.executable, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
