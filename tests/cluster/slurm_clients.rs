//! The command lines of clients that are too heavy to install for every run, with what each client
//! reads from the answers.

use crate::harness::{assert_has, gate};
use crate::slurm::Site;

/// Open OnDemand's separator of fields.
const UNIT: char = '\x1f';

fn submitted_id(printed: &str) -> u64 {
    printed.trim().strip_prefix("Submitted batch job ").unwrap().parse().unwrap()
}

#[test]
fn batchtools_finds_its_running_and_queued_jobs() {
    let site = Site::new();
    let directives = "--job-name=job1 --output=job.log_%a --error=job.log_%a --time=5 --ntasks=1 \
        --cpus-per-task=4 --mem-per-cpu=500 --array=1-3";
    let header = String::from_iter(directives.split(' ').map(|it| format!("#SBATCH {it}\n")));
    site.cluster.write("job", format!("#!/bin/bash\n\n{header}\necho up\n{}\n", gate("go")));
    let id = submitted_id(&site.run("sbatch job").ok());
    for log in ["job.log_1", "job.log_2"] {
        site.cluster.wait_for_lines(log, 1);
    }
    let listed = |states: &str| {
        let squeue = format!("squeue --user=$USER --states={states} --noheader --format=%i -r");
        site.run(&format!("{squeue} | sort")).ok()
    };
    assert_eq!(listed("R,S,CG,RS,SI,SO,ST"), format!("{id}_1\n{id}_2\n"));
    assert_eq!(listed("PD,CF,RF,RH,RQ,SE"), format!("{id}_3\n"));
    site.run(&format!("scancel {id}_3")).ok();
    assert_eq!(listed("PD,CF,RF,RH,RQ,SE"), "");
}

#[test]
fn cromwell_submits_watches_and_kills_a_task() {
    let site = Site::new();
    site.cluster.write("script", format!("basename $PWD; echo trouble >&2; {}", gate("go")));
    let sbatch = "mkdir call; sbatch -J cromwell_00c3d951_sq -D $PWD/call -o $PWD/stdout -e $PWD/stderr \
        -t 600 -p normal -c 2 --mem-per-cpu=100 --wrap \"/bin/bash $PWD/script\"";
    let id = submitted_id(&site.run(sbatch).ok());
    assert_eq!(site.cluster.wait_for_lines("stdout", 1), ["call"]);
    assert_eq!(site.cluster.wait_for_lines("stderr", 1), ["trouble"]);
    assert_has(&site.run(&format!("squeue -j {id}")).ok(), "cromwell");
    site.run(&format!("scancel {id}")).ok();
    assert_eq!(site.cluster.ended(id)["state"], "cancelled");
    assert_has(&site.run("squeue -j 999").failed(), "Invalid job id specified");
}

#[test]
fn toil_chooses_a_partition_and_learns_how_its_job_ended() {
    let site = Site::new();
    let partitions = site.run("sinfo -a -o '%P %G %l %p %c %m'").ok();
    assert_eq!(partitions.lines().nth(1), Some("normal* gpu:2 infinite 0 4 4096"));
    let options = "-J toil_job_3_bad --signal=B:USR2@30 --partition=normal --mem=477 --cpus-per-task=1 \
        --export=ALL,TOIL_RT_LOGGING_LEVEL=INFO,OMP_NUM_THREADS=1 --time=0:600 -o toil.%j.out.log -e toil.%j.err.log";
    let id = site.submit(options, &format!("echo $TOIL_RT_LOGGING_LEVEL; {}; exit 3", gate("go")));
    assert_eq!(site.cluster.wait_for_lines(&format!("toil.{id}.out.log"), 1), ["INFO"]);
    assert_has(&site.run("squeue -h --format '%i %t %M'").ok(), &format!("{id} R "));
    site.cluster.write("go", "");
    site.cluster.ended(id);
    for command in [format!("scontrol show job {id}"), "scontrol show job".into()] {
        let shown = site.run(&command).ok();
        for pair in [&format!("JobId={id} "), "JobState=FAILED", "ExitCode=3:0"] {
            assert_has(&shown, pair);
        }
    }
    let sacct = format!(
        "sacct -n -j {id} --format JobIDRaw,State,ExitCode -P -S 2020-01-01T00:00:00 -E 2099-01-01T00:00:00"
    );
    assert_eq!(site.run(&sacct).ok(), format!("{id}|FAILED|3:0\n{id}.batch|FAILED|3:0\n"));
}

#[test]
fn open_ondemand_describes_the_cluster() {
    let site = Site::new();
    site.submit("-w n1 -n2 --gres=gpu:1", &format!("echo > up; {}", gate("go")));
    site.cluster.wait_for_lines("up", 1);
    let run = |command: &str| site.run(&format!("{command} -M xce")).ok();
    assert_eq!(run("sinfo '-aho %F/%C'").trim(), "1/1/0/2/2/6/0/8");
    let gpus = run("sinfo -ahNO nodehost:100,gres:512,gresused:512,statelong");
    assert_eq!(
        Vec::from_iter(gpus.split_whitespace()).join(" "),
        "n1 gpu:2 gpu:1 mixed n2 gpu:2 gpu:0 idle"
    );
    assert_eq!(
        run("sinfo -ho '\x1e%c\x1f%n\x1f%f'").replace(UNIT, " "),
        "\x1e4 n1 fast\n\x1e4 n2 (null)\n"
    );
    let partition = run("scontrol show part -o");
    let is_pair = |word: &str| word.split_once('=').is_some_and(|(_, value)| !value.is_empty());
    assert!(partition.split_whitespace().all(is_pair), "{partition}");

    let user = xce_system::user_name();
    site.cluster.configure(&format!("account = [{{ name = 'lab', members = ['{user}'] }}]"));
    site.cluster.ok("reload");
    let sacctmgr =
        "sacctmgr -nP show users withassoc format=account,qos where user=$USER cluster=xce";
    assert_eq!(site.run(sacctmgr).ok(), "lab|normal\n");
}

#[test]
fn open_ondemand_follows_a_job_from_its_submission_to_its_history() {
    const QUEUE_FIELDS: &str = "Account JobID BatchHost MinCpus NumCPUs MinTmpDisk NumNodes EndTime \
        Dependency Feature ArrayJobID GroupName GroupID OverSubscribe Sockets JobArrayID Cores Name Threads \
        Comment ArrayTaskID TimeLimit TimeLeft MinMemory TimeUsed ReqNodes NodeList Command Contiguous QOS \
        Partition PriorityLong Reason StartTime StateCompact State UserName UserID Reservation SubmitTime \
        WCKey Licenses ExcNodes CoreSpec Nice SchedNodes SCT WorkDir tres-alloc tres-per-node";
    const HISTORY_FIELDS: &str = "User,Group,JobId,JobName,Elapsed,ReqMem,AllocCPUS,ReqCPUS,Timelimit,\
        State,TotalCPU,MaxRSS,Partition,Submit,Start,End,ReqTRES";

    let site = Site::new();
    let run = |command: &str| site.run(&format!("{command} -M xce"));
    site.cluster.write("script", format!("#!/bin/bash\necho $WANTED; {}", gate("go")));
    let sbatch = "WANTED=a,b sbatch < script -H --no-requeue -D $PWD --mail-type BEGIN -J sys/dashboard/jupyter \
        -o $PWD/log -p normal -t 01:00:00 --gpus-per-node 2 -n 2 --export WANTED --mem 1G -N 1 --parsable";
    assert_eq!(run(sbatch).ok(), "1;xce\n");
    let listed = |wanted: [&str; 4]| {
        let format = QUEUE_FIELDS.replace(' ', ":\x1f,") + ":\x1f,";
        let rows = run(&format!("squeue --all --states=all --noconvert -O '{format}' -j 1")).ok();
        let row = Vec::from_iter(rows.lines().last().unwrap().split(UNIT).map(String::from));
        let position = |name| QUEUE_FIELDS.split(' ').position(|it| it == name).unwrap();
        wanted.map(|name| row[position(name)].clone())
    };
    assert_eq!(
        listed(["StateCompact", "Name", "TimeLimit", "tres-per-node"]),
        ["PD", "sys/dashboard/jupyter", "1:00:00", "gres:gpu:2"]
    );
    run("scontrol release 1").ok();
    assert_eq!(site.cluster.wait_for_lines("log", 1), ["a,b"]);
    assert_eq!(
        listed(["StateCompact", "NodeList", "NumCPUs", "tres-alloc"]),
        ["R", "n1", "2", "cpu=2,gres/gpu=2,mem=1024M,node=1"]
    );
    assert_eq!(run("squeue -h -o %i").ok(), "1\n");
    run("scancel 1").ok();
    site.cluster.ended(1);
    let sacct = format!(
        "sacct -P --delimiter '{UNIT}' -n --units G --allocations -o {HISTORY_FIELDS} -j 1"
    );
    assert_has(&run(&sacct).ok().replace(UNIT, " "), " 1G 2 2 01:00:00 CANCELLED ");

    // These words tell the adapter that a job is no longer known, which it takes for no error.
    for verb in ["hold", "release"] {
        assert_has(&run(&format!("scontrol {verb} 999")).failed(), "Invalid job id specified");
    }
}
