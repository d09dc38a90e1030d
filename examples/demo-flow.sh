#!/bin/sh
# A small real workflow: finds the commonest long words in XCE's manual, and then shows what a
# change reruns. Run it on a throw-away cluster with `xced -- sh examples/demo-flow.sh [REPORT]`.
set -eu

examples=$(cd "$(dirname "$0")" && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
report=$(realpath -m "${1:-$folder/report.html}")
cd "$folder"
mkdir texts
cp "$examples"/../docs/*.md texts
cp "$examples/flow/words.toml" .

show() {
    printf '\n$ %s\n' "$1" >&2
    eval "$1"
}

show 'xcectl flow run words.toml --report "$report"'
show 'cat top.txt'
show 'touch texts/*.md && xcectl flow run words.toml'
show 'echo "a few short words" >> texts/jobs.md && xcectl flow run words.toml --dry-run'
show 'xcectl flow run words.toml'
show 'rm top.txt && xcectl flow run words.toml && cat top.txt'
[ $# = 0 ] || printf '\nThe timeline of the first run is in %s\n' "$report" >&2
