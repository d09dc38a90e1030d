#!/bin/sh
# Runs each of cases/*.sh on a real Slurm, and shows how its output differs from the .out file
# beside it. `make test` holds XCE to the same files. With --record, it writes them instead.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
[ -n "${SLURM_SANDBOX:-}" ] || exec "$here/with-real-slurm.sh" "$0" "$@"

status=0
for case in "$here"/cases/*.sh; do
    cd "$(mktemp -d -p "$SLURM_SANDBOX")"
    sh "$case" > ../printed 2> ../said || { cat ../said; status=1; }
    if [ "${1:-}" = --record ]; then cp ../printed "${case%.sh}.out"; fi
    diff -u "${case%.sh}.out" ../printed || status=1
done
exit $status
