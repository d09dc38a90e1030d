//! Two real Unix users who do not trust each other, on one host with a root worker.

use std::os::unix::fs::MetadataExt;

use crate::harness::{Cluster, Daemon, Ran, assert_has, gate, needs_root, skip};

#[track_caller]
fn assert_not_launched(cluster: &Cluster, id: u64) {
    let reason = &cluster.ended(id)["reason"];
    assert_eq!(reason["code"], "launch_failed");
    assert_has(reason["text"].as_str().unwrap(), "Permission denied");
}

#[test]
fn a_job_has_its_owners_ids_and_nothing_of_the_workers() {
    needs_root();
    assert_jobs_have_the_ids_of(&["nobody", "daemon"]);
}

#[test]
fn a_job_has_its_owners_supplementary_groups() {
    needs_root();
    let groups = std::fs::read_to_string("/etc/group").unwrap();
    let mut members = groups.lines().filter_map(|line| line.rsplit(':').next()?.split(',').next());
    let Some(member) = members.find(|name| !["", "root", "nobody", "daemon"].contains(name)) else {
        skip("needs an account in a second group")
    };
    assert_jobs_have_the_ids_of(&[member, "nobody"]);
}

fn assert_jobs_have_the_ids_of(users: &[&str]) {
    let cluster = Cluster::without_workers("");
    cluster.ok("access issue --role worker -o worker.access");
    let start = "exec 7< worker.access; exec setpriv --groups 0,6 xce-worker --access worker.access \
                 --state-dir worker --cpus 1";
    let mut command = cluster.command("sh");
    let mut worker =
        Daemon::spawn(command.args(["-c", start]).env("OF_THE_WORKER", "1"), &cluster.path(""));
    worker.wait_for_log("joined");

    // One slot serves them in turn.
    for person in users.iter().map(|name| cluster.enrol(name)) {
        let in_job = |script: &str| person.ok(&format!("xcectl run -- sh -c '{script}'"));
        let sorted = "| tr \" \" \"\\n\" | sort -u";
        assert_eq!(
            in_job(&format!("id -G {sorted}")),
            person.ok(&format!("id -G {} {sorted}", person.name))
        );
        let own = "grep -E \"^(Uid|Gid|CapPrm|CapEff|CapAmb)\" /proc/self/status";
        assert_eq!(in_job(own), person.ok(own));
        assert_eq!(in_job("ls /proc/$$/fd; true"), "0\n1\n2\n");
        assert!(!in_job("env").contains("OF_THE_WORKER"));
        let reach = "for file in ../worker.access ../worker/identity.json /proc/$PPID/environ; do \
                     cat $file 2>&1; done; kill -0 $PPID 2>&1; true";
        let refusals = in_job(reach);
        assert_eq!(refusals.matches("Permission denied").count(), 3, "{refusals}");
        assert_has(&refusals, "not permitted");
    }
}

#[test]
fn a_symlink_gains_nothing() {
    needs_root();
    let cluster = Cluster::with_cpus(1, "");
    let (ann, bob) = (cluster.enrol("daemon"), cluster.enrol("nobody"));
    ann.ok("echo 'echo private words' > secret");
    bob.ok("ln -s ../daemon/secret file; ln -s ../daemon folder; ln -s ../state/admin.access key");
    for options in
        ["--stdout file", "--stderr key", "--stdout folder/new/out", "--cwd folder --stdout none"]
    {
        assert_not_launched(&cluster, bob.submit(&format!("{options} -- echo overwritten")));
    }
    assert_not_launched(&cluster, bob.submit("-- ./file"));
    assert_has(&bob.fails("xcectl submit file"), "Permission denied");
    assert_eq!(ann.ok("ls; cat secret"), "secret\necho private words\n");

    // The output is swapped for a link once the job has written it.
    let id = bob.submit("--wait --stdout out -- echo own words");
    assert_eq!(bob.home.join("out").metadata().unwrap().uid(), bob.uid);
    for target in ["file", "key"] {
        assert_has(
            &bob.fails(&format!("ln -sf {target} out; xcectl logs {id}")),
            "Permission denied",
        );
    }
    // Nor does clearing a job's TMPDIR follow one.
    bob.ok("xcectl run -- sh -c 'ln -s $PWD/folder $TMPDIR/link'; xcectl run -- true");
    ann.ok("test -f secret");
}

#[test]
fn only_the_owner_and_administrators_control_or_read_a_job() {
    needs_root();
    let cluster = Cluster::with_cpus(2, "");
    let (ann, bob) = (cluster.enrol("daemon"), cluster.enrol("nobody"));
    let script = format!("echo $$ $0 $TMPDIR > ../places; echo private output\n{}", gate("../go"));
    Ran::of(ann.shell("printf %s \"$0\" > job.sh").arg(script)).ok();
    let id = ann
        .submit("--env SECRET=hunter2 --checkpoint-signal CONT --comment private job.sh private");
    let places = cluster.wait_for_lines("places", 1).remove(0);
    let [pid, script, tmpdir] = places.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{places}")
    };

    for verb in [
        "cancel",
        "hold",
        "release",
        "suspend",
        "resume",
        "requeue",
        "checkpoint",
        "signal KILL",
        "logs",
        "results",
        "update --name mine",
    ] {
        assert_has(&bob.fails(&format!("xcectl {verb} {id}")), "belongs to daemon");
    }
    assert_has(&bob.fails(&format!("xcectl resize {id} 2")), "belongs to daemon");
    let posing = format!("XCE_JOB_ID={id} xcectl tasks -- id");
    assert_has(&bob.fails(&posing), "belongs to daemon");
    // A job of his has no more rights than he has.
    assert_has(&bob.fails(&format!("xcectl run -- xcectl cancel {id}")), "belongs to daemon");
    let public =
        bob.ok(&format!("xcectl show {id} --json; xcectl jobs --json; xcectl events --json"));
    assert!(
        public.contains("job.sh") && !public.contains("private") && !public.contains("hunter2"),
        "{public}"
    );
    for read in
        [format!("cat /proc/{pid}/environ"), format!("cat {script}"), format!("ls {tmpdir}")]
    {
        ann.ok(&read);
        assert_has(&bob.fails(&read), "Permission denied");
    }

    assert_eq!(cluster.job(id)["state"], "running");
    assert_eq!(ann.ok(&format!("xcectl logs -f {id} & touch ../go; wait")), "private output\n");
    assert_eq!(cluster.ok(&format!("logs {id}")), "private output\n");
}

#[test]
fn only_the_clusters_own_administrator_runs_jobs_as_root_unless_a_setting_forbids_it() {
    needs_root();
    let cluster = Cluster::with_cpus(2, "");
    assert_eq!(cluster.ok("run -- xcectl run -- id -u"), "0\n");
    for name in ["root", "root --admin", "0"] {
        let refusal = cluster.fails(&format!("access issue --role client --name {name} -o -"));
        assert_has(&refusal, "only the admin.access");
    }
    cluster.ok("access issue --role client --name nobody --admin -o second.access");
    assert_eq!(cluster.ok("--access second.access run -- id -un"), "nobody\n");
    assert_has(&cluster.fails("--access second.access access token --name root"), "only root");

    cluster.configure("[users]\nroot_jobs = false");
    cluster.ok("reload");
    let ended = cluster.submit("--access second.access", "true");
    assert_has(&cluster.fails("submit -- true"), "root_jobs is false");
    cluster.done(ended);
    cluster.ok(&format!("requeue {ended}"));
}

#[test]
fn a_user_logs_in_with_no_administrator_involved() {
    needs_root();
    let cluster = Cluster::start("[local_worker]\ncpus = 1\nlogin_socket = 'login.sock'");
    let (ann, bob) = (cluster.person("daemon"), cluster.person("nobody"));
    for person in [&ann, &bob] {
        person.ok("USER=root LOGNAME=root xcectl login");
        assert_eq!(person.ok("stat -c %a .config/xce/access"), "600\n");
        assert_eq!(person.ok("xcectl run -- id -un").trim(), person.name);
        assert_has(&person.fails("xcectl reload"), "only an administrator");
    }
    assert_has(&cluster.fails("login --socket login.sock -o root.access"), "vouch for root");
    assert_has(&cluster.ok("events --admin"), "nobody logged in with");

    // He can shut out whoever has copied his file, and come back.
    bob.ok(
        "cp .config/xce/access copy; xcectl access revoke --user nobody; xcectl login; xcectl jobs",
    );
    assert_has(&bob.fails("xcectl --access copy jobs"), "was revoked");
    assert_has(&bob.fails("echo notes > notes; xcectl login -o notes"), "--force");

    // From another PID namespace, the kernel gives the worker's process id as 0.
    let mut apart = cluster.command("unshare");
    apart.args(["--pid", "--fork", "setpriv", "--reuid=nobody", "bin/xcectl", "login"]);
    Ran::of(apart.args(["--socket", "login.sock", "-o", "nobody/apart"])).ok();
    bob.ok("xcectl --access apart jobs");

    cluster.ok("access issue --role client --name daemon --admin -o second.access");
    assert_has(&ann.fails("xcectl login"), "no host may vouch for daemon");
    assert_has(&ann.fails("xcectl login --socket missing.sock"), "no worker takes logins");
}
