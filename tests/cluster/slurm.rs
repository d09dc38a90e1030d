//! The look-alikes of Slurm's commands: against what a real Slurm printed, and under real clients.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Cluster, Daemon, Network, Ran, assert_has, gate, programs, until};
use crate::parallel::sorted;

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Like that of `tests/slurm/with-real-slurm.sh`.
pub struct Site {
    _workers: Vec<Daemon>,
    pub cluster: Cluster,
}

impl Site {
    pub fn new() -> Self {
        let workers = ["--label fast=true --resource local=2", ""];
        Self::with_workers(&workers.map(|more| format!("--cpus 4 --mem 4G --gpus 0,1 {more}")))
    }

    pub fn with_workers(arguments: &[String]) -> Self {
        let cluster =
            Cluster::without_workers("kill_grace = '2s'\n[[resource]]\nname = 'tool'\ncount = 2");
        let workers = (1..)
            .zip(arguments)
            .map(|(number, it)| cluster.worker(&format!("n{number}"), it))
            .collect();
        cluster.ok("compat slurm");
        Self { _workers: workers, cluster }
    }

    /// The look-alikes come first on its `PATH`, and so hide any real Slurm.
    pub fn command(&self, program: &str) -> Command {
        let folders =
            [self.cluster.path("slurm"), source("target/slurm-clients/bin"), programs().into()];
        let path =
            std::env::join_paths(folders.into_iter().chain(["/usr/bin".into(), "/bin".into()]));
        let mut command = self.cluster.command(program);
        command.env("PATH", path.unwrap()).env("USER", xce_system::user_name());
        command
    }

    pub fn run(&self, script: &str) -> Ran {
        Ran::of(self.command("timeout").args(["90", "sh", "-c", script]))
    }

    pub fn submit(&self, options: &str, script: &str) -> u64 {
        self.run(&format!("sbatch --parsable {options} --wrap '{script}'"))
            .ok()
            .trim()
            .parse()
            .unwrap()
    }

    /// Runs a batch job, in which `./gpus` prints its task's rank and GPUs, and returns the job's
    /// sorted output.
    pub fn output_of(&self, options: &str, script: &str) -> String {
        self.cluster.write("gpus", "#!/bin/sh\necho $SLURM_PROCID=$CUDA_VISIBLE_DEVICES\n");
        self.run("chmod +x gpus").ok();
        self.cluster.ended(self.submit(&format!("-o out {options}"), script));
        sorted(self.cluster.lines("out")).join(" ")
    }
}

/// `tests/slurm/compare.sh` runs the same on a real Slurm.
fn agrees_with_slurm(case: &str) {
    let (site, path) = (Site::new(), source("tests/slurm/cases").join(case));
    let ran = Ran::of(site.command("timeout").args(["90", "sh"]).arg(path.with_extension("sh")));
    let expected = std::fs::read_to_string(path.with_extension("out")).unwrap();
    assert!(
        ran.stdout == expected,
        "expected:\n{expected}\nprinted:\n{}\nsaid:\n{}",
        ran.stdout,
        ran.stderr
    );
}

/// Some listen on every address, so they get a network of their own where that is allowed.
fn serves(client: &str) {
    assert!(source("target/slurm-clients/bin/python").exists(), "`make test` installs the clients");
    Network::with(&[], |_| {
        let (site, script) =
            (Site::new(), source(&format!("tests/slurm/clients/with_{client}.py")));
        Ran::of(site.command("timeout").args(["400", "python"]).arg(script)).ok();
        assert!(!site.cluster.rows("jobs --all").is_empty(), "its jobs went to another scheduler");
    });
}

macro_rules! each {
    ($check:ident: $($name:ident)*) => {
        mod $check {
            $(#[test] fn $name() { super::$check(stringify!($name)) })*
        }
    };
}

each!(agrees_with_slurm: arrays programs scripts shares signals spellings states steps variables);
each!(serves: dask hydra parsl psij snakemake submitit);

#[test]
fn requests_become_the_right_jobs_or_are_refused_by_name() {
    let site = Site::new();
    for (options, field, value) in [
        ("--gres=gpu:2 -n2", "gpus", "2"),
        ("--gres=gpu:2 -n3", "gpus", "2"),
        ("-n2 --gpus-per-task=1 --gres-flags=allow-task-sharing", "gpus", "2"),
        ("--gres=gpu:1 --gpus-per-node=2", "gpus", "1"),
        ("--gpus=2 -N1 -n3", "gpus", "2"),
        ("--gpus=3 -n2", "gpus", "4"),
        ("-n1 --gpus-per-task=1 --cpus-per-gpu=3", "cpus", "3"),
        ("-N2 -n4 --mem=1G", "mem", "2147483648"),
        ("-N2 -n3 --gres=gpu:2 --mem-per-gpu=1G", "mem", "4294967296"),
        ("-n2 --gpus-per-task=2 --mem-per-gpu=1G", "mem", "4294967296"),
        ("-n4 --ntasks-per-gpu=2", "gpus", "2"),
        ("-c2 --mem-per-cpu=100", "mem", "209715200"),
        ("--nice=5 --wckey=x --qos=normal -m block:block --hint=multithread", "priority", "-5"),
    ] {
        let job = site.cluster.job(site.submit(&format!("--hold {options}"), "true"));
        assert_eq!(job[field].to_string().trim_end_matches(".0"), value, "{options}: {job:#}");
    }
    let holder = site.submit(
        "-L tool:2 -C fast -G1",
        &format!("echo $SLURM_GPUS_ON_NODE > gpus; {}", gate("go")),
    );
    assert_eq!(site.cluster.wait_for_lines("gpus", 1), ["1"]);
    assert_eq!(site.cluster.job(holder)["hosts"][0], "n1");
    assert_eq!(site.cluster.rows("resources")[0]["used"], 2);
    let later = site.submit("--begin=2099-01-02T03:04", "true");
    let starts = site.run("squeue --start -h -o %i/%S").ok();
    assert_has(&starts, &format!("{later}/2099-01-02T03:04:00"));
    assert!(!starts.contains(&format!("{holder}/")), "{starts}");
    for (options, message) in [
        ("--reservation=mine", "there is no reservation"),
        ("--ntasks-per-socket 1", "--ntasks-per-socket is not supported"),
        ("--qos=high", "the queue normal-high"),
        ("-c5", "Requested node configuration is not available"),
        ("-N2 -n4 --distribution=cyclic", "--distribution=cyclic is not supported"),
        ("-N2 -w n2", "--nodelist: a job stays within its list"),
        ("--gres=tool:1", "ask for it with --licenses"),
        ("-C '[a|b]'", "--constraint: only features joined by &"),
        ("-d 'afterok:1?afterok:2'", "--dependency: ? (any one of them)"),
        ("--ntasks-per-gpu=2", "--ntasks-per-gpu needs --ntasks"),
        ("--ntasks-per-gpu=2 --gpus-per-task=1", "cannot go with --gpus-per-task"),
        ("-n2 -L local:3", "must be a multiple of the 2 tasks"),
        ("--mem=1G --mem-per-cpu=1G", "exclude each other"),
        ("-a 5-1", "--array"),
        ("-w 'n[1-999999999]'", "--nodelist"),
    ] {
        assert_has(&site.run(&format!("sbatch {options} --wrap true")).failed(), message);
    }
}

#[test]
fn a_script_from_another_system_runs_and_a_bad_directive_is_located() {
    let site = Site::new();
    site.cluster.write(
        "job.sh",
        "\u{feff}#!/usr/bin/env perl\r\n\r\n#SBATCH -o out\r\nprint __LINE__, \"\\n\";\r\n",
    );
    site.run("sbatch --wait job.sh").ok();
    assert_eq!(site.cluster.read("out"), "4\n");
    site.cluster.write("job.sh", "#!/bin/sh\n#SBATCH -c 2\n#SBATCH --switches=1\ntrue\n");
    assert_has(&site.run("sbatch job.sh").failed(), "job.sh:3: the option --switches");
    site.cluster.write("job.sh", "#!/bin/sh\n#SBATCH -V\ntrue\n");
    assert_has(&site.run("sbatch job.sh").failed(), "job.sh:2: the option -V");
    assert_has(&site.run("sbatch -V").ok(), "slurm 22.05");
}

#[test]
fn sacct_tells_how_jobs_ended() {
    let site = Site::new();
    let warned = site.submit("-J warned -t 1 --signal=B:USR1@59", "exec sleep 1000");
    let array = site
        .submit("-J \"a\x1b[31m|long-name\" -a 1-2 -A lab", "exit $((SLURM_ARRAY_TASK_ID - 1))");
    let late = site.cluster.submit("--name late --time 100ms", "sleep 1000");
    let held = site.submit("-J held -H -a 4-9%2", "true");
    [warned, array, late].iter().for_each(|id| drop(site.cluster.ended(id)));
    let rows = site.run("sacct -X --parsable2 --noheader -o jobid,State,ExitCode,Account").ok();
    let expected = [
        format!("{warned}|FAILED|0:10|"),
        format!("{array}_1|COMPLETED|0:0|lab"),
        format!("{array}_2|FAILED|1:0|lab"),
        format!("{late}|TIMEOUT|0:0|"),
        format!("{held}_[4-9%2]|PENDING|0:0|"),
    ];
    assert_eq!(Vec::from_iter(rows.lines()), expected);
    let table =
        site.run(&format!("sacct -Xj {array}_2 -j 999 --format=JobID%-5,JobName%4,State")).ok();
    assert_eq!(
        table,
        format!("JobID JobN      State \n----- ---- ---------- \n{array}_2   a\\u+     FAILED \n")
    );
    assert_eq!(site.run("sacct -nX -s TO,CD -o jobid -P").ok(), format!("{array}_1\n{late}\n"));
    assert_eq!(site.run("sacct -n -E now-1day").ok(), "");
}

#[test]
fn a_job_that_a_job_submits_does_not_inherit_its_place() {
    let site = Site::new();
    site.cluster
        .write("inner.sh", "#!/bin/sh\necho ${SLURM_ARRAY_JOB_ID-no} ${SLURM_NTASKS-no} > inner\n");
    site.run("sbatch -W -a 3 -n2 --wrap 'sbatch -W inner.sh'").ok();
    assert_eq!(site.cluster.read("inner"), "no no\n");
}

#[test]
fn srun_gives_a_terminal_and_a_killed_srun_ends_its_job() {
    let site = Site::new();
    assert_has(
        &site
            .run("script -qec 'srun --pty sh -c \"tty; echo step \\$SLURM_STEP_ID\"' /dev/null")
            .ok(),
        "step 0",
    );
    let mut srun = Daemon::spawn(
        site.command("srun").args(["-N2", "sh", "-c", "echo up >> tasks; exec sleep 1000"]),
        &site.cluster.path(""),
    );
    site.cluster.wait_for_lines("tasks", 2);
    srun.signal(rustix::process::Signal::TERM);
    srun.wait();
    until("the job has gone", || site.run("squeue -h").ok().is_empty());
}

#[test]
fn mpi_s_launchers_work_among_slurm_s_variables() {
    crate::mpi::isolated(|_| launch_in_every_way(&Site::new()));
}

fn launch_in_every_way(site: &Site) {
    let root = "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";
    for (library, launcher) in
        [("mpich", "srun"), ("mpich", "mpiexec.mpich"), ("openmpi", "mpirun.openmpi")]
    {
        site.run(&format!(
            "mpicc.{library} {} -o allreduce",
            source("examples/mpi/allreduce.c").display()
        ))
        .ok();
        let ran = site.run(&format!(
            "{root} sbatch -W -N2 --ntasks-per-node=2 -o out --wrap '{launcher} ./allreduce'"
        ));
        assert_eq!(ran.code, Some(0), "{launcher}: {}", site.cluster.read("out"));
        assert_has(&site.cluster.read("out"), "of 4");
    }
}

#[test]
fn compat_replaces_no_other_program() {
    let cluster = Cluster::unstarted("");
    (0..2).for_each(|_| assert_has(&cluster.run("compat 'my tools'").stderr, "export PATH='/"));
    assert_eq!(std::fs::read_dir(cluster.path("my tools")).unwrap().count(), 13);
    cluster.write("srun", "the real one");
    assert_has(&cluster.fails("compat ."), "srun is another program");
}

#[test]
fn a_step_keeps_to_its_own_time_limit() {
    let site = Site::new();
    let job = site
        .cluster
        .submit("-o out --tasks 2", "xcectl tasks --time 200ms -- sleep 1000 || echo cut short");
    site.cluster.done(job);
    assert_has(&site.cluster.read("out"), "ended at their time limit\ncut short");
}

#[test]
fn random_jobs_and_steps_get_what_a_real_slurm_gave_them() {
    let site = Site::with_workers(&vec!["--cpus 8 --mem 4G --gpus 0,1,2,3".into(); 3]);
    let program = source("tests/slurm/differences.py");
    let answers =
        std::env::var_os("SLURM_ANSWERS").map_or(source("tests/slurm/answers.jsonl"), Into::into);
    let ran =
        Ran::of(site.command("timeout").args(["1000", "python3", "-B"]).arg(program).arg(answers));
    assert_eq!(ran.code, Some(0), "{}{}", ran.stdout, ran.stderr);
}

#[test]
fn a_step_has_all_of_its_job_s_tasks_or_is_refused() {
    let site = Site::new();
    for (job, step, refusal) in [
        ("-N1 -n4", "-c2", "More processors requested than permitted"),
        ("--ntasks-per-node=4", "-c2", "More processors requested than permitted"),
        ("-N1 -n4 --gres=gpu:2", "--gpus-per-task=1", "has 2 GPU(s), not 4"),
        ("-c4 --gres=gpu:2", "-n4 --gpus-per-task=1", "has 2 GPU(s), not 4"),
        ("-N1 -n4 --gres=gpu:2", "--ntasks-per-gpu=1", "has 2 GPU(s), not 4"),
        ("-N2 -n2 --gres=gpu:2", "--gpus=1", "must divide evenly"),
        ("-N2 -n4 --gres=gpu:2", "--gpus=3", "must divide evenly"),
    ] {
        assert_has(&site.output_of(job, &format!("srun {step} ./gpus")), refusal);
    }
}

#[test]
fn a_step_s_tasks_see_the_gpus_that_were_asked_for() {
    let site = Site::new();
    for (job, step, seen) in [
        ("-N1 -n2 --gres=gpu:2", "", "0=0,1 1=0,1"),
        ("-N1 -n2 --gres=gpu:2", "--gres=none", "0= 1="),
        ("-N2 -n4 --gres=gpu:2", "--gpus=2", "0=0 1=0 2=0 3=0"),
        ("-N2 -n3 --gpus-per-task=1", "--gpus=3", "0=0,1 1=0,1 2=0"),
        ("-N1 -n2 --gpus=2 --ntasks-per-gpu=1", "", "0=0 1=1"),
        ("-N1 --gpus=2 --ntasks-per-gpu=2", "", "0=0 1=0 2=1 3=1"),
        ("-N1 -n4 --gres=gpu:2", "--ntasks-per-gpu=2", "0=0 1=0 2=1 3=1"),
        ("-c4 --gres=gpu:2", "--ntasks-per-gpu=1", "0=0 1=1"),
        ("-c4 --gres=gpu:2", "--gpus=1 --ntasks-per-gpu=2", "0=0 1=0"),
    ] {
        assert_eq!(site.output_of(job, &format!("srun {step} ./gpus")), seen, "{job}; {step}");
    }
    let own_job = site.run("srun --gpus=2 --ntasks-per-gpu=2 ./gpus < /dev/null").ok();
    assert_eq!(sorted(own_job.lines()), ["0=0", "1=0", "2=1", "3=1"]);

    site.cluster.write("meet", "./gpus; touch $1; until [ -e $2 ]; do sleep 0.02; done");
    let both = "srun --exact -n1 -G1 sh meet a b & srun --exact -n1 -G1 sh meet b a; wait";
    assert_eq!(site.output_of("-N1 -n2 --gres=gpu:2", both), "0=0 0=1");
}

#[test]
fn gpus_that_do_not_divide_among_the_nodes_are_rounded_up() {
    let site = Site::new();
    let ran = site.run("sbatch --parsable -W -n6 --gpus=3 --wrap true");
    assert_has(&ran.stderr, "3 GPU(s) do not divide among 2 nodes, so each node gets 2");
    assert_eq!(site.cluster.done(ran.ok().trim())["gpus"], 4);

    let _third = site.cluster.worker("n3", "--cpus 4 --gpus 0,1");
    let exact = site.cluster.done(site.submit("-n6 --gpus=3", "true"));
    assert_eq!((&exact["gpus"], exact["hosts"].as_array().unwrap().len()), (&3.into(), 3));
}

#[test]
fn a_parallel_job_may_take_a_host_s_own_resource_as_a_licence() {
    let site = Site::new();
    let both = "-N1 -n2 -L local:2,tool:1";
    let holder = site.submit(both, &gate("go"));
    assert_eq!(site.cluster.wait_for_state(holder, "running")["hosts"][0], "n1");
    assert_eq!(site.cluster.rows("resources")[0]["used"], 1);
    let second = site.submit("-L local:1", "true");
    crate::scenario::waits(&site.cluster, second, "resources");
    site.cluster.touch("go");
    site.cluster.done(second);
}

#[test]
fn the_variables_for_memory_follow_an_update() {
    let site = Site::new();
    for (asked, seen) in [("--mem=100M", "300/"), ("-c2 --mem-per-cpu=50M", "300/")] {
        let script = "echo $SLURM_MEM_PER_NODE/$SLURM_MEM_PER_CPU";
        let job = site.submit(&format!("-H -o out {asked}"), script);
        site.cluster.ok(&format!("update {job} --mem-per-node 300M"));
        site.cluster.ok(&format!("release {job}"));
        site.cluster.done(job);
        assert_eq!(site.cluster.lines("out"), [seen]);
    }
}

#[test]
fn scancel_says_when_it_has_reached_nobody() {
    let site = Site::new();
    let id = site.submit("", "sleep 1000");
    site.cluster.wait_for_state(id, "running");
    let signalled = site.run(&format!("scancel --signal USR1 {id}"));
    assert_has(&signalled.stderr, "has no tasks to signal");
    signalled.ok();

    let other = site.cluster.as_user("nobody");
    let access = other.split_whitespace().last().unwrap();
    let refused = site.run(&format!("XCE_ACCESS={access} scancel --user $USER"));
    assert_has(&refused.failed(), "belongs to");
}

#[test]
fn a_step_empties_the_file_that_its_tasks_share() {
    let site = Site::new();
    for (options, expected) in [("", "new\nnew\n"), ("--open-mode=append", "old\nnew\nnew\n")] {
        site.cluster.write("shared", "old\n");
        site.run(&format!("srun -n2 -o shared {options} echo new")).ok();
        assert_eq!(site.cluster.read("shared"), expected);
    }
}

#[test]
fn a_job_is_told_the_partition_and_the_account_that_it_has_got() {
    let site = Site::new();
    site.cluster.configure(
        "local_worker.enabled = false
         queue = [{ name = 'gpu', min_gpus = 1 }, { name = 'cpu' }]
         account = [{ name = 'lab', members = ['*'] }]",
    );
    site.cluster.ok("reload");
    site.cluster.write("tell", "echo $SLURM_JOB_PARTITION/$SLURM_JOB_ACCOUNT");
    site.run("XCE_QUEUE=outer XCE_ACCOUNT=outer sbatch --wait -o out -p gpu,cpu --wrap 'sh tell'")
        .ok();
    assert_eq!(site.cluster.lines("out"), ["cpu/lab"]);
}
