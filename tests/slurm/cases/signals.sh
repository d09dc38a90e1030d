# scancel --signal reaches the steps, and with --batch the script.
cat > job.sh <<'END'
#!/bin/bash
trap 'echo script got USR2 >> log' USR2
trap 'echo script got USR1 >> log' USR1
srun sh -c 'trap "echo task got USR1 >> log" USR1; echo ready >> log; until [ -e go ]; do sleep 0.1; done' 2> /dev/null &
until [ -e go ]; do sleep 0.1; done
wait
END
has() { until grep -qs "$1" log; do sleep 0.1; done; }
id=$(sbatch --parsable job.sh)
has ready
scancel "$id" --signal SIGUSR1
has 'task got'
scancel -b -s USR2 "$id"
has 'script got'
squeue -h -j "$id" -o %T
touch go
until [ -z "$(squeue -h -j "$id")" ]; do sleep 0.1; done
cat log

# A job with no step gets no signal, which is no failure.
id=$(sbatch --parsable --wrap 'echo no step >> log; sleep 60')
has 'no step'
scancel --signal TERM "$id" 2> /dev/null
echo "without a step: $?"
squeue -h -j "$id" -o %T
scancel "$id"
