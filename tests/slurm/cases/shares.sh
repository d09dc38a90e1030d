# Steps that share one task's CPUs, or ask for more than their job has; and a job across nodes.
cat > packed.sh <<'END'
#!/bin/sh
#SBATCH -n1 -c4 --mem=400
for step in 1 2 3 4; do
    srun -n1 -c1 --mem=50 --exact sh -c "touch began.$step; until [ \$(ls began.* | wc -l) = 4 ]; do sleep 0.1; done" &
done
wait
echo all four ran together
srun -n1 -c64 echo too many CPUs || echo refused
srun -n1 --mem=1T echo too much memory || echo refused
srun -n1 --gres=gpu:2 echo too many GPUs || echo refused
[ "$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')" = "$PWD/packed.sh" ] && echo found
END
sbatch --wait --quiet --output packed.out --error /dev/null packed.sh
cat packed.out

sbatch --wait --quiet --output wide.out -n8 --mem=500 --wrap 'echo $SLURM_JOB_NUM_NODES; srun echo x | wc -l'
cat wide.out

held=$(sbatch --parsable --hold --array 1-5 --wrap true)
squeue --noheader --jobs "${held}_4" --format %i | sed "s/^$held//"
squeue --noheader --jobs "$held" --format '%n|%x|%v|%y|%O|%d'
scancel "$held"
