#!/bin/sh
# Checks the worker's cgroup v2 path in a QEMU guest, for machines whose own cgroups have no memory
# controller or must be left alone. The guest is emulated, has no network device and no disk, and
# runs cgroup-vm/checks.sh. It needs no root.
#
#   apt-get install qemu-system-x86 busybox-static cpio
#   cargo build && tests/cgroup-vm.sh [FOLDER OF THE PROGRAMS]
#
# KERNEL names a kernel image. Without it, Debian's is downloaded once and kept in the build folder.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
target=${CARGO_TARGET_DIR:-$here/../target}
programs=${1:-$target/debug}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

kernel=${KERNEL:-$target/cgroup-vm/vmlinuz}
if [ -z "${KERNEL:-}" ] && [ ! -e "$kernel" ]; then
    package=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: //p')
    (cd "$work" && apt-get download -qq "$package")
    dpkg-deb --fsys-tarfile "$work"/*.deb | tar -x -C "$work" --wildcards '*/vmlinuz*'
    install -D -m 644 "$(find "$work" -name 'vmlinuz*' -type f)" "$kernel"
fi

root=$work/root
umask 022
mkdir -p "$root/bin" "$root/etc" "$root/proc" "$root/sys" "$root/dev" "$root/tmp"
cp "$(command -v busybox)" "$root/bin/busybox"
for program in xced xcectl xce-worker; do
    strip -o "$root/bin/$program" "$programs/$program"
done
ldd "$root"/bin/xce* | grep -o '[[:space:]]/[^ ]*' | sort -u | while read -r library; do
    install -D "$library" "$root$library"
done
install "$here/cgroup-vm/checks.sh" "$root/init"
(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) > "$work/initramfs"

timeout --foreground 15m qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 1G -nodefaults \
    -nic none -display none -serial stdio -no-reboot -kernel "$kernel" -initrd "$work/initramfs" \
    -append 'console=ttyS0 loglevel=1 panic=-1' < /dev/null | tee "$work/console"
grep -q '^all checks passed' "$work/console"
