"""The cluster that docs/cluster.md describes, set up by that page's own commands."""

import json
import os
import re
import shlex
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from guests import BUILT, NEWEST, PATIENCE, REPOSITORY, Guest, until

WORK = Path(os.environ["HOSTS_WORK"])
head = Guest(WORK, "head", 10, "bookworm")
node1 = Guest(WORK, "node1", 11, "bookworm")
node2 = Guest(WORK, "node2", 12, NEWEST)
NODES = [node1, node2]
GUESTS = [head, *NODES]
USERS = ["ann", "bob"]


def on_each(guests, action):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, guests))


def manual(heading):
    """The text of a section of the page, and its blocks of code."""
    page = (REPOSITORY / "docs/cluster.md").read_text()
    text = re.search(rf"^## {heading}\n(.*?)(?=^## )", page, re.MULTILINE | re.DOTALL)[1]
    return text, re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)


def prepare_site():
    """Sets up what a site has before XCE: ssh for root, and homes on NFS with root squash."""
    head.ok("mkdir -p -m700 .ssh")
    head.write(".ssh/id_ed25519", (WORK / "key").read_bytes(), mode="600")
    head.ok("""
        for user in ann bob; do install -d -m700 -o $user -g $user /home/$user; done
        install -d -m2770 -g lab /home/lab
        echo '/home 10.46.0.0/24(rw,sync,root_squash,no_subtree_check)' > /etc/exports
        systemctl start nfs-server
        # A new server has no clients whose locks it must wait for.
        echo Y > /proc/fs/nfsd/v4_end_grace || true""")
    mount = "echo 'head:/home /home nfs4 defaults 0 0' >> /etc/fstab; mount /home; sync"
    on_each(NODES, lambda node: node.ok(mount))


def install_package(guest):
    package = max(BUILT.glob("xce_*.deb"), key=lambda path: path.stat().st_mtime)
    guest.write("/root/xce.deb", package.read_bytes())
    guest.ok("dpkg -i /root/xce.deb; sync")


def follow_the_manual():
    text, [start] = manual("The controller")
    listen = re.search(r'`(listen = "[^`]*")`', text)[1]
    head.ok(f"sed -i 's/^listen = .*/{listen}/' /etc/xce/controller.conf\n{start}")
    export = re.search(r"^export .*\n", start, re.MULTILINE)[0]

    # Emulated guests can be silent for long, and the tests wait out many graces.
    slow = 'heartbeat_interval = "20s"\\nkill_grace = "5s"'
    head.ok(f"{export}sed -i '1i {slow}' /etc/xce/controller.conf; xcectl reload")

    _, [join] = manual("Each host")
    for node in NODES:
        head.ok(export + join.replace("node1", node.name))
    _, [settings, log_in] = manual("Users")
    head.ok("cat >> /etc/xce/worker.conf", stdin=settings.encode())
    head.ok(export + join.replace("--name node1", "--login --name head").replace("node1", "head"))
    until("every host is up", lambda: [it["state"] for it in admin("hosts")] == ["ok"] * 3)
    for user in USERS:
        said = head.ok(log_in, user)
        assert f"({user})" in said, said
    on_each(NODES, lambda node: node.ok("sync"))


def admin(arguments):
    """What an administrator's `xcectl --json` prints."""
    return json.loads(head.ok(f"xcectl --access /var/lib/xce/admin.access --json {arguments}"))


def host(name):
    return next(row for row in admin("hosts") if row["name"] == name)


def is_logged_in(node, user):
    """Whether logind has the user, or has yet to finish clearing up after the last logout."""
    folder = f"systemctl show --value -p ActiveState user-runtime-dir@$(id -u {user})"
    return node.holds(f"loginctl show-user {user}") or node.ok(folder) != "inactive"


def log_out(node, user):
    """Ends all of the user's sessions."""
    node.hang_up(user)
    node.run(f"loginctl terminate-user {user}")
    until(f"{user} is logged out", lambda: not is_logged_in(node, user))


def end_session(node, user):
    """Ends only the user's ssh session, and waits until logind has acted on that."""
    session = node.ok("echo $XDG_SESSION_ID", user)
    node.hang_up(user)
    node.run(f"loginctl terminate-session {session}")
    until("the session is over", lambda: not node.holds(f"loginctl show-session {session}"))
    closing = f"loginctl show-user {user} -p State | grep -q closing"
    until("logind has settled", lambda: not node.holds(closing))


class Case(unittest.TestCase):
    """A test that works as a user on `guest`, in a new folder of the user's home."""

    guest, user, exports = head, "ann", ""

    def setUp(self):
        self.folder = head.ok(f"mktemp -d /home/{self.user}/test.XXXX", self.user)
        self.unfinished = set()

    def tearDown(self):
        if self.unfinished:
            self.sh(f"xcectl cancel {' '.join(self.unfinished)} || true")

    def sh(self, script):
        return self.guest.ok(f"{self.exports}\ncd {self.folder}\n{script}", self.user)

    def write(self, name, contents):
        head.write(f"{self.folder}/{name}", contents, self.user, mode="755")

    def read(self, name):
        return head.ok(f"cat {self.folder}/{name} 2> /dev/null || true")

    def wait_for(self, name):
        return until(f"{name} is written", lambda: self.read(name))

    def submit(self, options, script):
        job = self.sh(f"xcectl submit {options} -- sh -c {shlex.quote(script)}")
        self.unfinished.add(job)
        return job

    def output_of(self, options, script):
        """What a job prints, which must succeed."""
        return self.sh(f"xcectl run {options} -- sh -ec {shlex.quote(script)} 2>&1")

    def show(self, job):
        return json.loads(self.sh(f"xcectl --json show {job}"))

    def ended(self, job):
        self.sh(f"xcectl wait --timeout {PATIENCE - 10}s {job} || [ $? = 1 ]")
        self.unfinished.discard(job)
        return self.show(job)

    def ends_with(self, job, code, exit_code=None):
        """Waits for the job, and checks the code of its reason."""
        shown = self.ended(job)
        if shown["reason"]["code"] != code or exit_code not in (None, shown["exit_code"]):
            self.fail(f"job {job}: {shown['reason']}\n" + self.sh(f"xcectl logs {job} || true"))
        return shown

    def done(self, job):
        shown = self.ended(job)
        if shown["state"] != "done":
            self.fail(f"job {job}: {shown['reason']}\n" + self.sh(f"xcectl logs {job} || true"))
        return shown


def gate(name):
    """A command that ends once the file exists. Listing the folder makes NFS look again."""
    return f"until ls | grep -qx {name}; do sleep 0.5; done"
