# srun, inside a job and outside.
cat > job.sh <<'END'
#!/bin/sh
#SBATCH --nodes=2 --ntasks-per-node=2 --output=out
srun -l sh -c 'echo $SLURM_STEP_ID $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS' | sort
scontrol show hostnames | sort | xargs
srun -N1 -n1 -w n2 sh -c 'echo $SLURM_STEP_ID $SLURM_NODEID $SLURM_STEP_NODELIST $SLURMD_NODENAME $SLURM_NTASKS'
srun -n2 --ntasks-per-node=1 -o 'task-%s-%t-%n' sh -c 'echo $SLURM_PROCID'
grep . task-*
srun sh -c 'exit $SLURM_PROCID' 2> /dev/null
echo "exit $?"
echo input | srun -n2 --ntasks-per-node=1 cat
srun -n9 --ntasks-per-node=5 true 2> /dev/null || echo refused
srun -K sh -c '[ $SLURM_PROCID = 1 ] && exit 4; exec sleep 1000' 2> /dev/null || echo ended
END
sbatch -QW job.sh
cat out
echo typed | srun -w n1 sh -c 'cat; echo $SLURM_JOB_NAME $SLURM_STEP_ID $SLURM_PROCID $SLURMD_NODENAME; exit 7'
echo "exit $?"
srun -N2 -n3 --label printenv SLURM_NODEID < /dev/null | sort
srun no-such-program < /dev/null || echo "not found"
