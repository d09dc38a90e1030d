# Scripts: directives, their precedence, arguments, stdin, --wrap, and exit codes.
cat > job.sh <<'END'
#!/bin/bash
#SBATCH -J from-script --comment="two words"   # a remark
# An ordinary comment

#SBATCH --output=out.txt
#SBATCH -c2
##SBATCH --job-name=switched-off
echo "$SLURM_JOB_NAME, $SLURM_CPUS_PER_TASK CPUs, $# arguments: $*"
#SBATCH --job-name=too-late
exit 3
END
sbatch --wait job.sh one --two | sed 's/[0-9][0-9]*/ID/'
cat out.txt
SBATCH_JOB_NAME=from-variable sbatch -W --parsable job.sh > id
echo "exit $?"
cat out.txt
SBATCH_JOB_NAME=from-variable sbatch -QW --job-n from-flag --open-mode=append job.sh
cat out.txt
printf '#!/bin/sh\necho right; echo wrong >&2\n' | sbatch -QW -o stdin.out -e stdin.err
cat stdin.out stdin.err
mkdir sub
id=$(sbatch --parsable --wait -D sub --wrap 'echo $SLURM_JOB_NAME; basename $PWD; cd $SLURM_SUBMIT_DIR && ls job.sh')
cat "sub/slurm-$id.out"
echo data > input
sbatch -QW -i input -o out.txt --wrap cat
cat out.txt
echo 'echo no first line' > bare.sh
for wrong in bare.sh missing.sh '--frobnicate job.sh' '-p nowhere job.sh' '--time=soon job.sh' '--mem=1X job.sh'; do
    # shellcheck disable=SC2086
    sbatch $wrong || echo "refused: $wrong"
done
