#!/bin/sh
# A job that checkpoints and resumes. It adds up the numbers from 1 to LAST, and runs COMMAND as the
# work of each step.
#
#   xcectl submit examples/checkpoint.sh 600 sleep 1
#   xcectl checkpoint ID && xcectl logs -f ID     # until it says "saved"
#   xcectl requeue ID                             # or drain its host; it goes on from that step
#
#XCE --checkpoint-signal USR1
#XCE --checkpoint-every 10m
#XCE --checkpoint-before 30s
set -eu

# The handler only takes note, so that no checkpoint holds half a step.
asked=false
trap 'asked=true' USR1

last=${1:?usage: checkpoint.sh LAST [COMMAND...]}
shift
state=$XCE_CHECKPOINT_DIR/state

save() {
    # A rename leaves the old state or the new one, whenever the job is killed.
    echo "$step $sum" > "$state.new"
    sync "$state.new"
    mv "$state.new" "$state"
    echo "saved step $step"
    # The state is safe even if the controller cannot be told.
    xcectl checkpoint --done || true
}

step=0 sum=0
[ ! -e "$state" ] || read -r step sum < "$state"
echo "attempt $XCE_ATTEMPT starts after step $step"

while [ "$step" -lt "$last" ]; do
    "$@"
    step=$((step + 1))
    sum=$((sum + step))
    if $asked; then
        asked=false
        save
    fi
done
echo "the sum is $sum"
