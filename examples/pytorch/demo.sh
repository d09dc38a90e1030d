#!/bin/sh
# Trains through 2, 3 and 1 members, on three workers of this machine. It needs PyTorch's torchrun.
#
#     xced -- sh examples/pytorch/demo.sh
set -eu
command -v torchrun > /dev/null || { echo "torchrun is missing: pip install torch" >&2; exit 1; }

here=$(cd "$(dirname "$0")" && pwd)
folder=$(mktemp -d)
workers=
# shellcheck disable=SC2086 # a list of pids
trap 'kill $workers 2> /dev/null; wait; rm -rf "$folder"' EXIT
cd "$folder"
xcectl access issue --role worker -o workers.access 2> /dev/null

start_worker() {
    xce-worker --access workers.access --name "$1" --state-dir "$1" --cpus 1 \
        --label demo=yes --label address=127.0.0.1 2> "$1.log" &
    workers="$workers $!"
}

await_checkpoint_on() {
    until grep -qs "^saved step .* on $1\$" "xce-$job.r0.g0.out"; do
        xcectl members "$job" > /dev/null || { xcectl logs "$job"; exit 1; }
        sleep 0.1
    done
}

start_worker one
start_worker two
until xcectl submit --dry-run --nodes 2 --require demo=yes -- true > /dev/null; do sleep 0.1; done
job=$(xcectl submit --nodes 1:3 --require demo=yes --env OMP_NUM_THREADS=1 -- \
    python3 "$here/member.py" "$here/train.py")
await_checkpoint_on 2

echo "A third host joins, and the job grows into it."
start_worker three
await_checkpoint_on 3

echo "It is resized to one member."
xcectl resize "$job" 1
xcectl wait "$job"

grep -E '^(generation|training|finished)' "xce-$job.r0.g0.out"
xcectl show "$job" | sed -n '/^MEMBER/,$p'
