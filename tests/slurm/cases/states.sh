# Holding, dependencies, cancelling, and what the listings say meanwhile.
reaches() {
    until [ "$(squeue -h -t all -j "$1" -o %T)" = "$2" ]; do sleep 0.1; done
    squeue -h -t all -j "$1" -o '%j %T %t'
}
first=$(sbatch --parsable -H -J first -w n1 -c2 -t 10 --wrap 'until [ -e go ]; do sleep 0.1; done; exit 1')
second=$(sbatch --parsable -J second -d "afternotok:$first" --wrap 'echo second >> order')
third=$(sbatch --parsable -J third --dependency="afterok:$second,afterany:$first" --wrap 'echo third >> order')
twin=$(sbatch --parsable -J third -d singleton --wrap 'echo twin >> order')
later=$(sbatch --parsable -J later --begin=now+1hour --wrap true)
squeue -j "$first,$later" -S i -o '%.9P %.8j %.2t %.10M %.6D %R'
squeue -n nothing
squeue --me -O Name,StateCompact:.4,Partition:8,NumCPUs -n first
squeue --name first --format='%.8j|%3j|%D %C %l %M' --noheader
scontrol release "$first"
reaches "$first" RUNNING
squeue -h -w n1 -t R -o '%j %R %N'
sinfo
sinfo -h -N -o '%N %c %t %T %C %P'
scontrol update "JobId=$first" TimeLimit=5
scontrol show job "$first" | tr ' ' '\n' | grep -E '^(JobName|JobState|TimeLimit|Partition|NodeList|NumCPUs)='
scontrol suspend "$first"
reaches "$first" SUSPENDED
scontrol resume "$first"
touch go
reaches "$twin" COMPLETED
cat order
squeue -h -t all -j "$first,$third" -S i -o '%j %T %r'
scancel --name later
reaches "$later" CANCELLED
scancel -Q "$later"
echo "exit $?"
squeue -j 99999 || echo "no such job"
squeue -h | wc -l
