# The variables of a job, and --export.
cat > job.sh <<'END'
#!/bin/bash
for name in "$@"; do echo "$name=${!name-unset}"; done
END
show() {
    options=$1
    shift
    # shellcheck disable=SC2086
    sbatch -QW -o out $options job.sh "$@"
    echo "$options: $(xargs < out)"
}
shape='SLURM_JOB_NUM_NODES SLURM_NNODES SLURM_NTASKS SLURM_NPROCS SLURM_TASKS_PER_NODE SLURM_NTASKS_PER_NODE
    SLURM_CPUS_PER_TASK SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE'
for options in '-w n2' '-N2 -n3' '-N2 --ntasks-per-node=2 -c2' '-n2 -w n1'; do
    # shellcheck disable=SC2086
    show "$options" $shape
done
show '-w n1 --mem=1G -A lab' SLURM_MEM_PER_NODE SLURM_JOB_PARTITION SLURMD_NODENAME SLURM_NODEID SLURM_PROCID \
    SLURM_LOCALID SLURM_STEP_ID SLURM_ARRAY_TASK_ID SLURM_RESTART_COUNT SLURM_JOB_ACCOUNT
show '-w n2' SLURM_JOB_NODELIST SLURM_NODELIST
show --mem-per-cpu=200 SLURM_MEM_PER_CPU SLURM_MEM_PER_NODE
export ONE=1 TWO=2
for options in --export=ALL --export=NONE --export=ONE --export=ALL,TWO=x,THREE=3 --export=ONE,THREE=3; do
    show "$options" ONE TWO THREE
done
id=$(sbatch --parsable -W -o out --wrap 'echo $SLURM_JOB_ID $SLURM_JOBID')
sed "s/$id/ID/g" out
