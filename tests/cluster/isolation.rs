//! Nothing of one job, or of the submitter's machine, reaches another job or takes its memory.

use crate::harness::{Cluster, Ran, assert_has, gate, skip};
use crate::probes::{compile, failed_with, hog};

#[test]
fn a_tmpdir_with_a_default_acl_is_not_reused() {
    let cluster = Cluster::with_cpus(1, "");
    compile(&cluster, "habits", &[]);
    if Ran::of(cluster.command("sh").args(["-c", "mkdir f; ./habits open-up f"])).code != Some(0) {
        skip("the file system has no ACLs");
    }
    let script = "[ $((${XCE_ARRAY_INDEX:-$XCE_JOB_ID} % 2)) = 1 ] && exec ./habits open-up $TMPDIR
        umask 077; : > $TMPDIR/file; stat -c %a $TMPDIR/file >> modes";
    for options in ["", "", "--array 1-40"] {
        cluster.done(cluster.submit(&format!("--stdout none {options}"), script));
    }
    assert_eq!(cluster.lines("modes"), ["600"; 21]);
}

#[test]
fn what_describes_the_submitter_reaches_a_job_only_by_name() {
    const NAMES: [&str; 7] = [
        "ROCR_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "XDG_RUNTIME_DIR",
        "HOSTNAME",
        "SLURM_PROCID",
        "OMPI_COMM_WORLD_RANK",
    ];
    let mut cluster = Cluster::without_workers("");
    let _worker = cluster.worker("a", "--cpus 2 --gpus 0");
    cluster.variables.extend(NAMES.map(|name| (name, "theirs".into())));
    cluster.variables.push(("SLURM_TIME_FORMAT", "theirs".into()));
    let inherited = |command: &str| {
        let all = cluster.ok(&format!("{command} -- env"));
        Vec::from_iter(
            all.lines().filter_map(|line| Some(line.strip_suffix("=theirs")?.to_owned())),
        )
    };
    assert_eq!(inherited("run"), ["SLURM_TIME_FORMAT"]);
    assert_has(&cluster.ok("run --gpus 1 -- env"), "CUDA_DEVICE_ORDER=PCI_BUS_ID\n");
    assert_eq!(inherited("run --env HOSTNAME=theirs"), ["SLURM_TIME_FORMAT", "HOSTNAME"]);

    let id = cluster.submit("", &gate("never"));
    cluster.wait_for_state(id, "running");
    assert_eq!(inherited(&format!("tasks --job {id}")), ["SLURM_TIME_FORMAT"]);

    cluster.ok("compat slurm");
    let mut sbatch = cluster.command(cluster.path("slurm/sbatch"));
    sbatch.args(["--wait", "--output=out", "--export=ALL,HOSTNAME,TMPDIR=/mine", "--wrap"]);
    Ran::of(sbatch.arg("echo $HOSTNAME $TMPDIR $HIP_VISIBLE_DEVICES")).ok();
    assert_eq!(cluster.read("out"), "theirs /mine\n");
}

#[test]
fn jobs_without_a_memory_request_share_what_is_unclaimed_and_the_largest_gives_way() {
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("a", "--cpus 4 --mem 200M");
    let hold = |size| {
        format!(
            "dd if=/dev/zero bs={size} count=1 2>/dev/null | (head -c 1; echo >> full; sleep 1000)"
        )
    };
    let [small, large] = ["40M", "100M"].map(|size| cluster.submit("", &hold(size)));
    cluster.wait_for_lines("full", 2);
    assert_eq!(cluster.job(large)["state"], "running");

    let owner = cluster.submit("--mem 120M", &gate("go"));
    let gave_way = cluster.wait_for_state(large, "pending");
    assert_has(gave_way["attempts"][0]["reason"]["text"].as_str().unwrap(), "unclaimed");
    assert_has(&cluster.read(&format!("xce-{large}.out")), "the host ran out of unclaimed memory");
    cluster.ok(&format!("cancel {large}"));

    // The claim holds under the next worker too.
    drop(worker);
    worker = cluster.worker("a", "--cpus 4 --mem 200M");
    failed_with(&cluster, cluster.submit("--no-requeue", &hog("60M")), "out_of_memory");
    cluster.touch("go");
    cluster.done(owner);
    assert_eq!(cluster.job(small)["state"], "running");
    assert_eq!(cluster.job(small)["attempt"], 1);
    drop(worker);
}

#[test]
fn a_variable_that_may_be_the_users_own_is_dropped_only_if_it_is_the_submitters() {
    let cluster = Cluster::with_cpus(1, "");
    let inherited = |set: &str| {
        let script = format!("{set} xcectl run -- sh -c 'echo $HOST,$RANK,$MASTER_ADDR'");
        crate::harness::Ran::of(cluster.command("sh").args(["-c", &script])).ok()
    };
    assert_eq!(inherited("HOST=db RANK=8 MASTER_ADDR=n1"), "db,8,n1\n");
    assert_eq!(inherited("HOST=$(uname -n) RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1"), ",,\n");
}
