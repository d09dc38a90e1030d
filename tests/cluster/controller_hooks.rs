//! The `[hooks]` of `controller.conf`.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Daemon, Ran, assert_has, gate, is_alive, until};

fn inputs(cluster: &Cluster, file: &str, count: usize) -> Vec<Value> {
    let lines = cluster.wait_for_lines(file, count);
    lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn hooks_surround_the_start_and_the_shutdown() {
    let note = "cat >> seen; xcectl --connect-timeout 0s queues > /dev/null; echo $? >> codes";
    let names = ["before_start", "after_start", "before_shutdown", "after_shutdown"];
    let hooks = names.map(|name| format!("{name} = '{note}'\n")).concat();
    let mut cluster = Cluster::start(&format!("[hooks]\n{hooks}"));
    cluster.ok("shutdown");
    assert!(cluster.controller.as_mut().unwrap().wait().success());
    let seen = inputs(&cluster, "seen", 4);
    assert_eq!(Vec::from_iter(seen.iter().map(|input| &input["hook"])), names);
    assert_eq!(seen[0]["state_dir"], cluster.path("state").to_str().unwrap());
    let was_serving = cluster.lines("codes").into_iter().map(|code| code == "0");
    assert_eq!(Vec::from_iter(was_serving), [false, true, true, false]);

    cluster.configure("[hooks]\nbefore_start = 'echo not mounted >&2; exit 4'");
    let refused = Ran::of(cluster.command("xced").args(["-c", "controller.conf"])).failed();
    assert_has(&refused, "the hook before_start failed (exit status: 4): not mounted");
}

#[test]
fn the_submit_hook_accepts_amends_and_refuses() {
    let cluster =
        Cluster::with_cpus(2, "[hooks]\non_submit = 'cat >> seen; . ./policy'\ntimeout = '3s'");
    cluster.touch("policy");
    cluster.done(cluster.submit("--name '$(touch pwned)' --mem 1M --array 1-3", "true"));
    let job = &inputs(&cluster, "seen", 1)[0]["job"];
    assert_eq!((&job["name"], &job["queue"]), (&"$(touch pwned)".into(), &"normal".into()));
    assert_eq!((&job["mem"], &job["time_limit"]), (&1_048_576.into(), &Value::Null));

    cluster
        .write("policy", r#"echo "{\"time\": 90, \"comment\": \"$$\", \"env\": {\"SITE\": 7}}""#);
    let amended = cluster.submit("--key once --time 1h", "test $SITE = 7");
    assert_eq!(cluster.done(amended)["time_limit"], 90);
    assert_eq!(cluster.submit("--key once --time 1h", "test $SITE = 7"), amended);
    assert_has(&cluster.fails("submit --key once -- false"), "was another request");

    for (policy, message) in [
        ("echo 'no jobs on Fridays' >&2; exit 1", "the site refuses the job: no jobs on Fridays"),
        ("kill -9 $$", "submit hook failed (signal: 9"),
        ("echo sure", "it is not a JSON object"),
        (r#"echo '{"cpu": 2}'"#, "did you mean `cpus`"),
        (r#"echo '{"cpus": 0}'"#, "unusable answer: --cpus"),
        ("sleep 1000 & echo $! > child; wait", "did not end within 3s"),
    ] {
        cluster.write("policy", policy);
        assert_has(&cluster.fails("submit -- true"), message);
    }
    until("the hook's child is gone", || !is_alive(cluster.read("child").trim().parse().unwrap()));
    assert_eq!(cluster.rows("jobs --all").len(), 2);
    assert!(!cluster.path("pwned").exists());
}

#[test]
fn slow_submit_hooks_delay_no_other_user() {
    let hook = format!("grep -q slow || exit 0; echo >> waiting; {}", gate("go"));
    let cluster =
        Cluster::with_cpus(1, &format!("vcpus = 1\n[hooks]\non_submit = '{hook}'\ntimeout = '5m'"));
    let slow = ["ann", "bob"].map(|user| {
        cluster.daemon(
            "xcectl",
            &format!("{} submit --hold --name slow -- true", cluster.as_user(user)),
        )
    });
    cluster.wait_for_lines("waiting", 2);
    cluster.done(cluster.submit("", "true"));
    assert_eq!(cluster.rows("jobs --all").len(), 1);
    cluster.touch("go");
    assert!(slow.map(|mut client| client.wait().success()) == [true; 2]);
}

#[test]
fn ends_and_host_changes_are_told_in_order_and_outlive_a_crash() {
    let mut cluster = Cluster::with_cpus(2, "");
    cluster.done(cluster.submit("", "true"));
    let hook = format!("cat >> seen; {}; exit 1", gate("go"));
    cluster.configure(&format!(
        "[hooks]\non_job_end = '{hook}'\non_host_change = 'cat >> hosts'\ntimeout = '5m'\n\
         [local_worker]\nname = 'local'\ncpus = 2"
    ));
    cluster.ok("reload");
    let failed = cluster.submit("--name first", "exit 7");
    cluster.wait_for_lines("seen", 1);
    let array = cluster.submit("--array 1-5", "true");
    cluster.done(array);
    cluster.ok("host close local --reason fan");
    cluster.crash_and_restart();
    cluster.touch("go");

    let seen = inputs(&cluster, "seen", 3);
    assert_eq!(Vec::from_iter(seen.iter().map(|input| &input["id"])), [failed, failed, array]);
    assert_eq!(seen[0], seen[1]);
    assert_eq!((&seen[0]["exit_code"], &seen[0]["job"]["name"]), (&7.into(), &"first".into()));
    assert_eq!(seen[2]["job"]["counts"]["done"], 5);
    let change = &inputs(&cluster, "hosts", 1)[0];
    assert_eq!([&change["host"], &change["state"], &change["reason"]], ["local", "closed", "fan"]);

    cluster.ok("host open local");
    // The next hook starts only after the last one's end has been proposed.
    cluster.done(cluster.submit("", "true"));
    cluster.wait_for_lines("seen", 4);
    cluster.stop_controller(Signal::TERM);
    cluster.start_controller();
    let last = cluster.submit("", "true");
    until("the last job is told", || inputs(&cluster, "seen", 5).last().unwrap()["id"] == last);
    assert_eq!(inputs(&cluster, "seen", 5).iter().filter(|input| input["id"] == array).count(), 1);
}

#[test]
fn an_update_passes_the_submit_hook_as_a_submission_does() {
    let cluster = Cluster::without_workers("[hooks]\non_submit = '. ./policy'");
    let policy = r#"job=$(cat); echo "$job" > seen
        case $job in
            *'"queue":"normal","cpus":8'*) echo 'too many CPUs' >&2; exit 1 ;;
            *'"time_limit":36000'*) echo '{"time": "1h"}' ;;
            *'"account":"poor"'*'"cpus":4'*) echo 'too dear' >&2; exit 1 ;;
        esac"#;
    cluster.write("policy", policy);
    let id = cluster.submit("--array 1-2", "true");
    for target in [format!("{id}"), format!("{id}_1")] {
        assert_has(&cluster.fails(&format!("update {target} --cpus 8")), "too many CPUs");
    }
    assert_eq!(inputs(&cluster, "seen", 1)[0]["update"]["index"], 1);
    cluster.ok(&format!("update {id} --time 10h"));
    assert_eq!(cluster.job(id)["time_limit"], 3600);
    cluster.ok(&format!("update {id}_2 --cpus 4"));
    assert_has(&cluster.fails(&format!("update {id} --account poor")), "too dear");
}

#[test]
fn an_update_cannot_shed_an_option_that_the_hook_sets_for_a_queue() {
    let queues = "[[queue]]\nname = 'open'\n[[queue]]\nname = 'audited'";
    let cluster = Cluster::with_cpus(1, &format!("[hooks]\non_submit = '. ./policy'\n{queues}"));
    let policy = r#"grep -q '"queue":"audited"' && check=',"pre-exec":"true"'
        echo "{\"env\":{\"STAMP\":$$}$check}""#;
    cluster.write("policy", policy);
    let id = cluster.submit("--hold", "true");
    cluster.ok(&format!("update {id} --comment harmless"));
    assert_has(
        &cluster.fails(&format!("update {id} --queue audited")),
        "would then set --pre-exec",
    );
}

#[test]
fn a_hook_runs_and_times_out_on_a_kernel_without_pidfds() {
    let cluster = Cluster::unstarted("[hooks]\non_submit = '. ./policy'\ntimeout = '2s'");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/c/without_pidfd.c");
    Ran::of(cluster.command("cc").args(["-Wall", "-Wextra", "-Werror", "-o", "old", source])).ok();
    let mut xced = cluster.command(cluster.path("old"));
    let mut controller =
        Daemon::spawn(xced.args(["xced", "-c", "controller.conf"]), &cluster.path(""));
    controller.wait_for_log("ready on");
    cluster.touch("policy");
    cluster.done(cluster.submit("", "true"));
    cluster.write("policy", "sleep 1000");
    assert_has(&cluster.fails("submit -- true"), "did not end within 2s");
}
