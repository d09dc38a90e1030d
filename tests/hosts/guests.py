"""QEMU guests on a bridge in the caller's network namespace, and commands in them over ssh."""

import os
import shlex
import socket
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).resolve()
IMAGES = BUILT / "hosts"
# The release of Debian that stands beside Debian 12.
NEWEST = os.environ.get("NEWEST", "sid")
# How long a condition or a command may take. It only ends tests that have already failed.
PATIENCE = int(os.environ.get("PATIENCE", "300"))


def until(what, condition):
    """Polls until the condition gives something, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.5)
    return found


def local(*words, **options):
    return subprocess.run([str(word) for word in words], check=True, **options)


def make_network(work):
    for line in ["link add guests type bridge", "addr add 10.46.0.1/24 dev guests"]:
        local("ip", *line.split())
    local("ip", "link", "set", "guests", "up")
    local("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", work / "key")


def image_of(release):
    """The folder with the release's disk and kernel, which are built if they are out of date."""
    folder = IMAGES / release
    sources = [HERE / "image.sh", *(HERE / "guest").rglob("*")]
    disk = folder / "disk"
    if not disk.exists() or any(it.stat().st_mtime > disk.stat().st_mtime for it in sources):
        print(f"Building a guest of Debian {release}", flush=True)
        IMAGES.mkdir(parents=True, exist_ok=True)
        with open(IMAGES / f"{release}.log", "w") as log:
            local(HERE / "image.sh", release, folder, stdout=log, stderr=log)
    return folder


def accelerator():
    """KVM where the processor can virtualise. Some machines have a /dev/kvm without that."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if flags & {"vmx", "svm"} and os.access("/dev/kvm", os.W_OK):
        return ["-accel", "kvm", "-cpu", "host"]
    return ["-accel", "tcg", "-cpu", "Nehalem"]


class Guest:
    def __init__(self, work, name, number, release):
        self.work, self.name, self.number, self.release = work, name, number, release
        self.address = f"10.46.0.{number}"
        self.process = None

    def __repr__(self):
        return self.name

    def boot(self):
        image, tap = IMAGES / self.release, f"tap{self.number}"
        local("ip", "tuntap", "add", tap, "mode", "tap")
        local("ip", "link", "set", tap, "master", "guests", "up")
        key = (self.work / "key.pub").read_text().split()[1]
        # An emulator translates a program afresh for each address, hence `norandmaps`. A guest that
        # boots on a busy machine can misjudge its TSC several times over, hence `clocksource`.
        options = (
            "root=/dev/nvme0n1 rw console=ttyS0 quiet net.ifnames=0 mitigations=off "
            "clocksource=hpet norandmaps cryptomgr.notests no_timer_check "
            f"systemd.hostname={self.name} guest.address={self.address} guest.key={key}"
        )
        mac = f"52:54:00:00:00:{self.number}"
        self.process = subprocess.Popen(
            [
                *["qemu-system-x86_64", *accelerator(), "-M", "q35", "-smp", "2", "-m", "1536M"],
                *["-nodefaults", "-display", "none", "-kernel", image / "kernel"],
                *["-append", options, "-serial", f"file:{self.work}/{self.name}.console"],
                *["-monitor", f"unix:{self.work}/{self.name}.monitor,server,nowait"],
                *["-drive", f"if=none,id=disk,format=raw,snapshot=on,file={image}/disk"],
                *["-device", "nvme,drive=disk,serial=disk", "-device", "virtio-rng-pci"],
                *["-netdev", f"tap,id=net,ifname={tap},script=no,downscript=no"],
                *["-device", f"virtio-net-pci,netdev=net,mac={mac},romfile="],
            ],
            stdin=subprocess.DEVNULL,
        )

    def wait_for_boot(self):
        until(f"{self} has booted", lambda: self.run("true").returncode == 0)

    def reset(self):
        """Presses the reset button, so that nothing is stopped or synced."""
        self.hang_up()
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(f"{self.work}/{self.name}.monitor")
            monitor.sendall(b"system_reset\n")
            answer = b""
            while answer.count(b"(qemu)") < 2:
                answer += monitor.recv(4096)

    def stop(self):
        self.hang_up()
        if self.process:
            self.process.kill()
            self.process.wait()

    def hang_up(self, user="root"):
        subprocess.run([*self.ssh(user), "-O", "exit"], stderr=subprocess.DEVNULL, check=False)

    def ssh(self, user):
        options = {
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "error",
            "BatchMode": "yes",
            "ConnectTimeout": 60,
            "KexAlgorithms": "curve25519-sha256",
            "ControlMaster": "auto",
            "ControlPath": f"{self.work}/{self.name}.{user}",
            "ControlPersist": 600,
        }
        words = [word for option in options.items() for word in ("-o", "{}={}".format(*option))]
        return ["ssh", "-F", "none", "-i", self.work / "key", *words, f"{user}@{self.address}"]

    def run(self, script, user="root", stdin=b""):
        """Runs a script under `sh -e`, in a login session of the user."""
        command = [*self.ssh(user), "exec sh -ec " + shlex.quote(script)]
        return subprocess.run(
            command, input=stdin, capture_output=True, timeout=PATIENCE, check=False
        )

    def ok(self, script, user="root", stdin=b""):
        """The output of a script that must succeed."""
        ran = self.run(script, user, stdin)
        said = (ran.stdout + ran.stderr).decode(errors="replace")
        assert ran.returncode == 0, f"{user}@{self} exited with {ran.returncode}: {script}\n{said}"
        return ran.stdout.decode().strip()

    def holds(self, script, user="root"):
        return self.run(script, user).returncode == 0

    def write(self, path, contents, user="root", mode="644"):
        contents = contents.encode() if isinstance(contents, str) else contents
        self.ok(f"cat > {path}; chmod {mode} {path}", user, contents)
