"""Tests XCE's package on real hosts: QEMU guests with systemd, cgroups, NFS and containers.

    tests/hosts/run.py [NAME...]     boots the guests, runs the tests, and ends the guests
    tests/hosts/run.py --bench       runs benches/cgroups.sh in a guest instead of the tests
    tests/hosts/run.py --stay        boots the guests, and keeps them until it is interrupted
    tests/hosts/run.py --again [--install] [NAME...]     runs tests in the guests of `--stay`

A NAME is a section such as `cgroups`, or any other part of a test's name. `--install` first
upgrades the guests to the newest package. All of this needs root, and happens in a network
namespace.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import guests
import sections

STAYING = guests.IMAGES / "staying"


def bench():
    from cluster import WORK, node1

    benches = guests.REPOSITORY / "benches"
    guests.local("cc", "-O2", "-pthread", benches / "c/spawn_loop.c", "-o", WORK / "loop")
    node1.write("loop", (WORK / "loop").read_bytes(), mode="755")
    node1.write("cgroups.sh", (benches / "cgroups.sh").read_bytes(), mode="755")
    print(node1.ok("./cgroups.sh ./loop 1000"))
    return 0


def run_tests(arguments):
    return bench() if arguments.bench else sections.run(arguments.names)


def again(arguments):
    import cluster

    if arguments.install:
        cluster.on_each(cluster.GUESTS, cluster.install_package)
        cluster.on_each(cluster.GUESTS, lambda it: it.ok("systemctl try-restart xced xce-worker"))
    return run_tests(arguments)


def from_scratch(arguments):
    import cluster

    guests.make_network(cluster.WORK)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for guest in cluster.GUESTS:
            guest.boot()
        cluster.on_each(cluster.GUESTS, guests.Guest.wait_for_boot)
        if arguments.stay:
            STAYING.write_text(f"{os.getpid()} {cluster.WORK}")
        print("The guests have booted", flush=True)
        cluster.prepare_site()
        cluster.on_each(cluster.GUESTS, cluster.install_package)
        cluster.follow_the_manual()
        print("The cluster is up", flush=True)
        if arguments.stay:
            signal.pause()
        return run_tests(arguments)
    finally:
        for guest in cluster.GUESTS:
            for user in cluster.USERS:
                guest.hang_up(user)
            guest.stop()
        shutil.rmtree(cluster.WORK)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    for flag in ["--bench", "--stay", "--again", "--install"]:
        parser.add_argument(flag, action="store_true")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    if "HOSTS_WORK" in os.environ:
        return again(arguments) if arguments.again else from_scratch(arguments)

    if arguments.again:
        pid, os.environ["HOSTS_WORK"] = STAYING.read_text().split()
        enter = ["nsenter", "--net", "--target", pid]
    else:
        # The disks are built first, since the namespace has no way out.
        for release in ["bookworm", guests.NEWEST]:
            guests.image_of(release)
        os.environ["HOSTS_WORK"] = tempfile.mkdtemp(prefix="xce-hosts-")
        enter = ["unshare", "--net"]
    os.execvp(enter[0], [*enter, sys.executable, "-B", Path(__file__).resolve(), *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
