#!/bin/sh
# Installs the last commit in each way, into a temporary folder, and runs a job with
# each from the shell and from C. The builds share CARGO_TARGET_DIR, which is target/install unless
# it is set. PROFILE=dev makes them quicker. Cargo keeps its own clone in ~/.cargo/git.
set -eu

repository=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$repository/target/install}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

has() {
    grep -q -- "$2" "$1" || { echo "$1 lacks: $2" >&2; exit 1; }
}

# try PREFIX runs a job from the shell, and one with the program `submit`.
try() {
    for program in source/bin/*.rs; do
        "$1/bin/$(basename "$program" .rs)" --version
    done
    env -i HOME="$work" PATH=/usr/bin:/bin "$1/bin/xced" -- sh -ec '
        xcectl run -- echo from the shell
        ./submit sh -c "echo from C > c.out"
        cat c.out && rm c.out' > said
    has said '^from the shell$'
    has said '^from C$'
}

# link ROOT builds `submit` with what pkg-config says of the library that is installed below ROOT.
link() {
    folder=$(dirname "$(find "$1" -name xceclient.pc)")
    flags=$(PKG_CONFIG_LIBDIR=$folder PKG_CONFIG_SYSROOT_DIR=${2:-} pkg-config --cflags --libs xceclient)
    # shellcheck disable=SC2086 # a list of words
    cc -Wall -Wextra -Werror source/examples/c/submit.c $flags -Wl,-rpath,"$(dirname "$folder")" -o submit
}

git clone --quiet "$repository" source

echo "== make install"
make -C source install PREFIX="$work/prefix"
link "$work/prefix"
try "$work/prefix"
MANPATH=$work/prefix/share/man man xcectl-submit > page
has page --array
bash -c '. prefix/share/bash-completion/completions/xcectl
    COMP_WORDS=(xcectl submit --arr) COMP_CWORD=2; _xcectl xcectl --arr submit; echo $COMPREPLY' > words
has words '^--array$'
# It prints what it has to object to.
MANPATH=$work/prefix/share/man systemd-analyze verify prefix/lib/systemd/system/*.service > objections 2>&1
if grep . objections; then exit 1; fi
make -C source uninstall PREFIX="$work/prefix"
if find prefix ! -type d | grep .; then exit 1; fi

echo "== make deb"
rm -f "$CARGO_TARGET_DIR"/xce_*.deb
make -C source deb
dpkg-deb --field "$CARGO_TARGET_DIR"/xce_*.deb Depends > depends
has depends libc6
dpkg-deb --extract "$CARGO_TARGET_DIR"/xce_*.deb package
link "$work/package" "$work/package"
try "$work/package/usr"
package/usr/bin/xced -c package/etc/xce/controller.conf --check

# It gives no library, so `submit` stays the package's.
echo "== cargo install"
cargo install --locked --git "file://$work/source" --root "$work/cargo" --profile "${PROFILE:-release}"
try "$work/cargo"

# try_python SOURCE installs the package into a new environment, and uses nothing but that.
try_python() {
    rm -rf python
    python3 -m venv python
    XCE_PROFILE="${PROFILE:-release}" python/bin/pip install --quiet "$1"
    env -i PATH=/usr/bin:/bin python/bin/python -c '
import xce
with xce.LocalCluster(), xce.Executor() as pool:
    print(pool.submit(lambda: "from Python").result())' > said
    has said '^from Python$'
    try "$work/python"
}

echo "== make wheel"
rm -rf "$CARGO_TARGET_DIR/wheels"
make -C source wheel
try_python "$CARGO_TARGET_DIR"/wheels/xce-*.whl

echo "== pip install from git"
try_python "git+file://$work/source#subdirectory=python"

echo "Every way works."
