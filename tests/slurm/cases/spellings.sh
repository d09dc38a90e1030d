# Times, sizes and host lists.
field() {
    id=$(sbatch --parsable --hold "$1" --wrap true)
    echo "$1 $(squeue -h -j "$id" -o "$2")"
    scancel "$id"
}
for time in 5 90 1:30 0:10:0 25:00:00 2-3 1-2:30 1-0:0:1 0 UNLIMITED infinite; do field "--time=$time" %l; done
for size in 954 954M 1500m 2G 2gb 512MB 2048K 1024; do field "--mem=$size" %m; done
scontrol show hostnames 'n[01-03,7],m2,r[1-2]c[8-9]' | xargs
SLURM_JOB_NODELIST='a[9-11]' SLURM_NODELIST='a[9-11]' scontrol show hostname | xargs
scontrol show hostlist n01,n02,n03,n7,n8,m2,head,n9,n10
scontrol show hostlistsorted n3,n1,m1,n2
