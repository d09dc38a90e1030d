//! Slurm's options that act through features of XCE's own.

use crate::harness::{assert_has, gate};
use crate::parallel::sorted;
use crate::slurm::Site;

#[test]
fn a_warned_script_has_no_child_that_it_did_not_start() {
    let site = Site::new();
    site.cluster
        .done(site.submit("-t 10 --signal=B:USR1@60", "exec perl -e \"exit(wait() != -1)\""));
}

#[test]
fn a_preempted_job_gets_its_signal_before_it_is_ended() {
    let site = Site::with_workers(&["--cpus 1".into()]);
    site.cluster.configure(
        "local_worker.enabled = false
         queue = [{ name = 'normal' }, { name = 'urgent', priority = 9, preempt = 'requeue' }]",
    );
    site.cluster.ok("reload");
    let script = format!(
        "trap \"echo warned >> log; exit\" USR1; echo run $SLURM_RESTART_COUNT >> log; {}",
        gate("go")
    );
    site.submit("--signal=B:USR1@60 --requeue", &script);
    site.cluster.wait_for_lines("log", 1);
    site.cluster.done(site.submit("-p urgent", "true"));
    assert_eq!(site.cluster.wait_for_lines("log", 3), ["run", "warned", "run 1"]);
}

#[test]
fn a_job_waits_for_another_to_start_and_reads_its_input() {
    let site = Site::new();
    site.cluster.write("in", "text\n");
    let first = site.submit("-H", &gate("go"));
    let second = site.submit(
        &format!("-d after:{first} -i in -o out -C 'slow|fast'"),
        "cat; echo $SLURMD_NODENAME",
    );
    crate::scenario::waits(&site.cluster, second, "dependency");
    site.cluster.ok(&format!("release {first}"));
    site.cluster.done(second);
    assert_eq!(site.cluster.lines("out"), ["text", "n1"]);
}

#[test]
fn a_reservation_gives_its_hosts() {
    let site = Site::new();
    site.cluster
        .ok(&format!("host reserve n2 --time 1h --name course --user {}", xce_system::user_name()));
    assert_eq!(site.output_of("--reservation=course", "echo $SLURMD_NODENAME"), "n2");
    assert_has(&site.run("scontrol show res course").ok(), "Nodes=n2");
}

#[test]
fn salloc_holds_nodes_for_the_steps_of_its_command() {
    let site = Site::new();
    let printed = site.run("salloc -N2 sh -c 'echo $SLURM_JOB_NODELIST; srun printenv SLURMD_NODENAME | sort; exit 4' < /dev/null");
    assert_eq!((printed.stdout.as_str(), printed.code), ("n[1-2]\nn1\nn2\n", Some(4)));
    assert_eq!(site.run("sacct -nP -o jobname,state").ok(), "sh|FAILED\nprintenv|COMPLETED\n");
}

#[test]
fn srun_enters_a_running_job_with_a_terminal() {
    let site = Site::new();
    let id = site.submit("-w n2", &format!("srun sh -c \"echo > up; {}\"", gate("go")));
    site.cluster.wait_for_lines("up", 1);
    let entered = site.run(&format!("script -qec 'srun --jobid={id} --overlap --pty sh -c \"tty; printenv SLURMD_NODENAME\"' /dev/null"));
    assert_has(&entered.ok(), "\r\nn2");
}

#[test]
fn a_login_shell_finds_srun_and_srun_heeds_its_variables() {
    let site = Site::new();
    site.cluster.write(".profile", "PATH=/usr/bin:/bin\n");
    let script = "#!/bin/bash -l\n#SBATCH -N1 -n4 -o out\nSLURM_NTASKS=2 srun echo $SLURM_MPI_TYPE $LINENO\n\
        SLURM_KILL_BAD_EXIT=1 srun sh -c 'test $SLURM_PROCID = 0 || exec sleep 1000; exit 1' 2> /dev/null\n\
        srun --wait=1 sh -c 'test $SLURM_PROCID = 0 || exec sleep 1000' 2> /dev/null; echo $?\n";
    site.cluster.write("job.sh", script);
    site.run("SLURM_MPI_TYPE=pmix sbatch -W job.sh").ok();
    assert_eq!(site.cluster.lines("out"), ["pmix 3", "pmix 3", "137"]);
}

#[test]
fn sbatch_wait_tells_of_a_job_that_ran_out_of_memory() {
    let site = Site::new();
    let ran = site.run("sbatch -W --mem=20M --wrap 'perl -e \"\\$x = q(x) x 2e8; sleep 1000\"'");
    assert_eq!(ran.code, Some(253), "{}", ran.stderr);
    assert_eq!(site.run("sacct -nPX -o state,exitcode").ok(), "OUT_OF_MEMORY|0:125\n");
}

#[test]
fn mail_is_sent_as_a_message() {
    let site = Site::new();
    site.cluster.configure("local_worker.enabled = false\n[notify]\ncommand = 'cat >> messages'");
    site.cluster.ok("reload");
    site.submit("-J told --mail-type=FAIL", "false");
    assert_has(&site.cluster.wait_for_lines("messages", 1)[0], "(told) failed");
}

#[test]
fn gres_takes_a_workers_own_resource_on_each_node() {
    let site = Site::with_workers(&vec!["--cpus 4 --gpus 0,1 --resource nvme=2048".into(); 2]);
    let holder = site.submit("-N2 -n4 --gres=nvme:1k,gpu:1", &format!("echo > up; {}", gate("go")));
    site.cluster.wait_for_lines("up", 1);
    for host in site.cluster.rows("hosts") {
        assert_eq!(host["resources_used"]["nvme"], 1024, "{host:#}");
    }
    let step = |gres| {
        site.run(&format!(
            "srun --jobid={holder} -N1 -n1 --gres={gres} printenv CUDA_VISIBLE_DEVICES"
        ))
    };
    assert_eq!(step("gpu:1,nvme:5").ok(), "0\n");
    assert_has(&step("other").failed(), "has no other");
    assert_has(&site.run("sbatch --gres=nvme:3k --wrap true").failed(), "nvme");
    assert_has(&site.run("sbatch --gres=nvne:3 --wrap true").failed(), "nvne");
}

#[test]
fn scontrol_writes_a_jobs_script() {
    let site = Site::new();
    let id = site.submit("-H", "echo kept");
    let script = "#!/bin/sh\necho kept\n";
    assert_eq!(site.run(&format!("scontrol write batch_script {id} -")).ok(), script);
    site.run(&format!("scontrol write batch_script {id}")).ok();
    assert_eq!(site.cluster.read(&format!("slurm-{id}.sh")), script);
}

#[test]
fn tasks_are_bound_to_the_cpus_that_a_map_or_a_mask_names() {
    let site = Site::with_workers(&[String::new()]);
    site.cluster.write("cpus", "echo $SLURM_PROCID=$(taskset -cp $$ | sed 's/.*: //')");
    let bound =
        |binding: &str| site.run(&format!("srun --exclusive -O -n3 --cpu-bind={binding} sh cpus"));
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = Vec::from_iter((0..128).filter(|&cpu| allowed.is_set(cpu)));
    let (first, last) = (cpus[0], cpus[cpus.len() - 1]);
    for binding in [
        format!("map_cpu:{last},{first}"),
        format!("verbose,mask_cpu:{:x},{:#x}", 1u128 << last, 1u128 << first),
    ] {
        assert_eq!(
            sorted(bound(&binding).ok().lines().map(String::from)),
            [format!("0={last}"), format!("1={first}"), format!("2={last}")]
        );
    }
    assert_has(&bound("map_cpu:5000").failed(), "CPU 5000, which is not one of the job's");
}
