#!/bin/sh
# Builds a guest's disk and kernel from a Debian release. The guest has what a site's host has, and
# nothing of XCE. This needs root. MIRROR names another mirror than Debian's own.
#
#   tests/hosts/image.sh RELEASE FOLDER
set -eu

release=$1 folder=$2 root=$2/root mirror=${MIRROR:-http://deb.debian.org/debian}
# The cloud kernel boots from NVMe by itself, so the smallest maker of an initramfs will do.
packages="linux-image-cloud-amd64 tiny-initramfs kmod udev systemd systemd-sysv libpam-systemd dbus
    dbus-user-session iproute2 procps openssh-server openssh-client nfs-kernel-server libpmix2
    podman crun runc uidmap fuse-overlayfs fuse3"

# Whatever is mounted in the guest's tree goes with the namespace.
inside() {
    INITRD=No DEBIAN_FRONTEND=noninteractive unshare --mount --pid --fork --mount-proc --root "$root" "$@"
}

rm -rf "$folder"
mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
printf '%s\n' force-unsafe-io 'path-exclude=/usr/share/doc/*' 'path-exclude=/usr/share/locale/*' \
    > "$root/etc/dpkg/dpkg.cfg.d/small"
unshare --mount debootstrap --variant=minbase "$release" "$root" "$mirror"
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
# The packages are fetched as this machine's are, through its proxy if it has one.
grep -hs '^Acquire::.*;$' /etc/apt/apt.conf.d/* > "$root/etc/apt/apt.conf.d/acquire" || true
# shellcheck disable=SC2086 # a list of words
inside apt-get install -qq -y --no-install-recommends $packages
inside apt-get clean
rm "$root/usr/sbin/policy-rc.d"

cp -R "$(dirname "$0")/guest/." "$root"
inside sh /root/prepare.sh
cp "$root"/boot/vmlinuz-* "$folder/kernel"
mke2fs -q -t ext4 -d "$root" "$folder/disk.part" 6G
rm -rf "$root"
mv "$folder/disk.part" "$folder/disk"
