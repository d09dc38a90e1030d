//! Whose jobs a worker runs, as whom, and what a job's own credential can do.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;

use crate::harness::{Cluster, Daemon, Ran, assert_has, needs_root, programs};

const NOBODY: u32 = 65534;

#[test]
fn a_root_worker_runs_a_job_as_its_owner() {
    needs_root();
    let cluster = Cluster::with_cpus(1, "");
    let nobody = cluster.as_user("nobody");
    let id = cluster.submit(&nobody, "id -ru; id -u; id -G; cat state/admin.access");
    assert_eq!(cluster.ended(id)["user"], "nobody");
    assert_eq!(cluster.lines("xce-1.out")[..3], ["65534"; 3]);
    assert_has(&cluster.read("xce-1.out"), "Permission denied");
    assert_eq!(cluster.path("xce-1.out").metadata().unwrap().uid(), NOBODY);

    let unwritable =
        cluster.ended(cluster.submit(&format!("{nobody} --stdout /etc/xce-test.out"), "true"));
    assert_has(
        unwritable["reason"]["text"].as_str().unwrap(),
        "/etc/xce-test.out: Permission denied",
    );
    let unknown = cluster.ended(cluster.submit(&cluster.as_user("no-such-user"), "true"));
    assert_eq!(unknown["reason"]["code"], "launch_failed");
    assert_has(unknown["reason"]["text"].as_str().unwrap(), "no-such-user");
}

#[test]
fn any_other_worker_runs_only_its_own_users_jobs() {
    let cluster = Cluster::without_workers("");
    cluster.ok("access issue --role worker -o own.access");
    let mut command = cluster.command("xce-worker");
    let mut user = xce_system::user_name();
    if rustix::process::geteuid().is_root() {
        // The build folder may be closed to other users.
        std::fs::copy(programs().join("xce-worker"), cluster.path("xce-worker")).unwrap();
        std::os::unix::fs::chown(cluster.path("own.access"), Some(NOBODY), None).unwrap();
        command = cluster.command("sh");
        command
            .args(["-c", "until ./xce-worker --version; do :; done; exec ./xce-worker \"$@\"", "-"])
            .uid(NOBODY)
            .gid(NOBODY);
        user = "nobody".into();
    }
    let mut worker = Daemon::spawn(
        command.args(["--access", "own.access", "--state-dir", "own"]),
        &cluster.path(""),
    );
    worker.wait_for_log("joined");

    let foreign = cluster.submit(&cluster.as_user("someone-else"), "true");
    cluster.done(cluster.submit(&cluster.as_user(&user), "true"));
    let reason = &cluster.job(foreign)["reason"];
    assert_eq!(reason["text"], "needs a worker that runs as root or as someone-else");
}

#[test]
fn a_job_uses_xcectl_as_its_owner_without_admin_rights_until_it_ends() {
    let cluster = Cluster::with_cpus(2, "");
    let script = "xcectl run -- sh -c 'echo child $XCE_JOB_ID [$XCE_ARRAY_INDEX]'; xcectl shutdown
                  cp $XCE_ACCESS job.access; echo $XCE_JOB_TOKEN > token";
    cluster.done(cluster.submit("--array 5 --stdout out", script));
    assert_eq!(cluster.lines("out"), ["child 2 []", "xcectl: the job role may not send shutdown"]);
    assert_eq!(cluster.job(2)["user"], cluster.job(1)["user"]);

    let token = cluster.read("token");
    let with_token = |token: &str| {
        Ran::of(cluster.xcectl("--access job.access jobs").env("XCE_JOB_TOKEN", token)).failed()
    };
    assert_has(&with_token(token.trim()), "job 1 has ended, and its credential with it");
    let live = cluster.submit("--hold", "true");
    assert_has(
        &with_token(&token.trim().replacen('1', &live.to_string(), 1)),
        "works only in a job",
    );
    assert_has(&cluster.fails("--access job.access jobs"), "works only in a job");
}

#[test]
fn an_administrator_is_not_made_to_print_or_rerun_what_is_roots() {
    needs_root();
    let cluster = Cluster::without_workers("");
    let mut worker = cluster.worker("n1", "--cpus 1");
    let user = cluster.as_user("nobody");
    let job = cluster.ok(&format!("{user} submit --wait --stdout own -- echo mine"));
    let roots = cluster.submit("", "true");
    cluster.done(roots);
    cluster.ok("host drain n1");
    worker.wait();
    assert_eq!(cluster.ok(&format!("logs {job}")), "mine\n");
    std::fs::remove_file(cluster.path("own")).unwrap();
    std::os::unix::fs::symlink(cluster.admin_access(), cluster.path("own")).unwrap();
    assert_has(&cluster.fails(&format!("logs {job}")), "no such plain file that belongs to nobody");

    cluster.ok("access issue --role client --name daemon --admin -o other.access");
    assert_has(&cluster.fails(&format!("--access other.access requeue {roots}")), "only root may");
}
