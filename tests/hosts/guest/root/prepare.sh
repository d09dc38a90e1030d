#!/bin/sh
# Runs once in a guest's tree, while its disk is built.
set -eu

groupadd --gid 2000 lab
useradd --uid 1001 --groups lab --shell /bin/bash ann
useradd --uid 1002 --shell /bin/bash bob
rm -f /etc/hostname
: > /etc/resolv.conf
: > /etc/machine-id
printf '%s\n' '127.0.0.1 localhost' '10.46.0.10 head' '10.46.0.11 node1' '10.46.0.12 node2' \
    > /etc/hosts
echo '/dev/nvme0n1 / ext4 rw 0 0' > /etc/fstab
echo 'AuthorizedKeysFile /etc/ssh/authorized_keys' > /etc/ssh/sshd_config.d/tests.conf
echo 'StrictHostKeyChecking accept-new' > /etc/ssh/ssh_config.d/tests.conf

systemctl enable guest.service
# An emulated guest has no time to spare for these.
systemctl mask getty.target serial-getty@ttyS0.service timers.target ldconfig.service e2scrub_reap.service
systemctl disable nfs-server.service podman.service podman.socket podman-restart.service \
    podman-auto-update.service
