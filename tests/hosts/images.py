"""The tests' container images, which are built outside the guests, and Apptainer for them."""

import functools
import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from cluster import USERS, WORK, head, host, node1, node2, on_each
from guests import REPOSITORY, local, until

APPTAINER = (REPOSITORY / "target/apptainer").resolve()
# What the images set for themselves.
VARIABLES = {"OMP_NUM_THREADS": "99", "CUDA_VISIBLE_DEVICES": "9", "LANG": "of-the-image"}
FOLDER = "/home/images"


def libraries_of(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False)
    return {Path(path) for path in re.findall(r"(/\S+) \(0x", listed.stdout)}


def apptainer_archive():
    """As little of conda-forge's build as runs a SIF."""
    programs = [APPTAINER / "bin" / it for it in ["apptainer", "squashfuse_ll", "fuse-overlayfs"]]
    programs.append(APPTAINER / "libexec/apptainer/bin/starter")
    own = [it for it in libraries_of(programs) if it.resolve().is_relative_to(APPTAINER)]
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", dereference=True) as archive:
        for path in [*programs, APPTAINER / "etc/apptainer", APPTAINER / "var/apptainer"]:
            archive.add(path, path.relative_to(APPTAINER))
        for name in {library.name for library in own}:
            archive.add(APPTAINER / "lib" / name, f"lib/{name}")
    return stream.getvalue()


def busybox_tree(name):
    """A root file system with no C library. Its /version tells it from a host."""
    root = WORK / name
    shutil.rmtree(root, ignore_errors=True)
    for folder in ["bin", "dev", "etc", "proc", "sys", "tmp", "home"]:
        (root / folder).mkdir(parents=True)
    busybox = shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if applet != "busybox":
            (root / "bin" / applet).symlink_to("busybox")
    (root / "version").write_text("image\n")
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    return root


def publish(root):
    """Puts NAME.sif and NAME.tar into the guests' shared folder."""
    definition, sif = root.with_suffix(".def"), root.with_suffix(".sif")
    exports = "".join(f"export {name}={value}\n" for name, value in VARIABLES.items())
    definition.write_text(f"Bootstrap: localimage\nFrom: {root}\n%environment\n{exports}")
    build = [APPTAINER / "bin/apptainer", "--silent", "build", "--force", sif, definition]
    local(*build, env={"PATH": f"{APPTAINER}/bin:/usr/bin:/bin", "HOME": str(WORK)})
    head.ok(f"mkdir -p {FOLDER}")
    head.write(f"{FOLDER}/{sif.name}", sif.read_bytes())
    head.write(f"{FOLDER}/{root.name}.tar", subprocess.check_output(["tar", "-cC", root, "."]))


@functools.cache
def install_runtimes():
    """Does what a site does for containers, and publishes the image `tools`."""
    archive = apptainer_archive()

    def install(node):
        if not node.holds("command -v apptainer"):
            node.ok("mkdir -p /opt/apptainer; tar -xC /opt/apptainer", stdin=archive)
        node.ok("""
            ln -sf /opt/apptainer/bin/* /usr/local/bin
            for user in ann bob; do install -d -m700 -o $user -g $user /var/tmp/$user; done
            systemctl restart xce-worker; sync""")
        until("both are offered", lambda: "+" in host(node.name)["labels"].get("container", ""))

    on_each([node1, node2], install)
    # Podman cannot keep its layers on NFS.
    for user in USERS:
        head.ok("mkdir -p .config/containers", user)
        store = f'[storage]\ndriver = "overlay"\ngraphroot = "/var/tmp/{user}/storage"\n'
        head.write(".config/containers/storage.conf", store, user)
    publish(busybox_tree("tools"))
    head.ok(f"mkdir -p {FOLDER}/tools; tar -xf {FOLDER}/tools.tar -C {FOLDER}/tools")


def import_into_podman(node, user, name):
    """Gives the user the image localhost/NAME, in a login session."""
    changes = [f"--change 'ENV {key}={value}'" for key, value in VARIABLES.items()]
    node.ok(f"podman import -q {' '.join(changes)} {FOLDER}/{name}.tar localhost/{name}", user)
