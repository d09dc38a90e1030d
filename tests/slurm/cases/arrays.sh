# Arrays: their variables, files, rows and exit code.
cat > job.sh <<'END'
#!/bin/sh
echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP $SLURM_ARRAY_TASK_COUNT
echo $SLURM_JOB_ID >> ids
echo $SLURM_ARRAY_JOB_ID >> array-ids
exit $SLURM_ARRAY_TASK_ID
END
id=$(sbatch --parsable --wait --array=1-7:3 job.sh)
echo "exit $?"
cat "slurm-${id}_1.out" "slurm-${id}_4.out" "slurm-${id}_7.out"
sort -u ids | wc -l
sort -u array-ids | sed "s/^$id$/ID/"
id=$(sbatch --parsable --wait -a 0,12 -J name -w n1 -o '%x.%A.%3a.%%.txt' -e 'each-%j' --wrap 'test -e each-$SLURM_JOB_ID')
echo "exit $?"
ls name.* | sed "s/\.$id\./.ID./"
id=$(sbatch --parsable --hold --array=1-5,9%2 --wrap true)
scancel "${id}_2"
squeue -h -j "$id" -o '%i %t %r' | sed "s/^$id/ID/"
squeue -h -r -j "$id" -o '%F %K' | sort | sed "s/^$id/ID/"
scancel "${id}_[3-5]"
squeue -h -j "$id" -o %i | sed "s/^$id/ID/"
scancel "$id"
