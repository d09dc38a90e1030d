#!/bin/sh
# A small real batch: counts the primes below two million in twenty pieces, then adds them up.
# Run it on a throw-away cluster with `xced -- sh examples/demo.sh`.
set -eu

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

show() {
    printf '\n$ xcectl %s\n' "$*" >&2
    xcectl "$@"
}

cat > count.sh <<'SCRIPT'
#!/bin/sh
#XCE --name count --array 0-19 --time 1m --stdout counts/%a
first=$((XCE_ARRAY_INDEX * 100000))
seq $first $((first + 99999)) | factor | awk 'NF == 2' | wc -l
SCRIPT

cat > total.sh <<'SCRIPT'
#!/bin/sh
#XCE --name total
cat counts/* | awk '{ total += $1 } END { print total, "primes below two million" }'
SCRIPT

show hosts
count=$(show submit count.sh)
echo "$count"
total=$(show submit --after-ok "$count" total.sh)
echo "$total"
show jobs
show wait "$count" "$total"
show logs "$total"
show jobs
