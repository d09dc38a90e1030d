#!/bin/sh
# Asks a real Slurm what `make test` holds XCE to.
#
#   compare.sh [--record]   runs each of cases/*.sh, and shows how its output differs from the .out
#                           file beside it. With --record, it writes those files instead.
#   compare.sh --random N   prints the answers to N random requests. answers.jsonl has the first of them,
#                           and SLURM_ANSWERS names another such file for the test that reads it.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ "${1:-}" = --random ]; then
    export SLURM_NODE_CPUS="8 8 8" SLURM_NODE_GPUS=4 SLURM_ACCOUNTING=yes
    exec "$here/with-real-slurm.sh" sh -c 'cd "$SLURM_SANDBOX" && python3 -B "$0" 0 "$1"' "$here/random_jobs.py" "$2"
fi
[ -n "${SLURM_SANDBOX:-}" ] || exec "$here/with-real-slurm.sh" "$0" "$@"

status=0
for case in "$here"/cases/*.sh; do
    cd "$(mktemp -d -p "$SLURM_SANDBOX")"
    sh "$case" > ../printed 2> ../said || { cat ../said; status=1; }
    if [ "${1:-}" = --record ]; then cp ../printed "${case%.sh}.out"; fi
    diff -u "${case%.sh}.out" ../printed || status=1
done
exit $status
