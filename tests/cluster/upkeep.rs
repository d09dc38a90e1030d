//! A controller that is left to itself: its disk fills, its clock steps, and its history grows.

use std::path::PathBuf;

use xce_model::job::{JobOption, JobSpec};
use xce_protocol::message::JobVerb;

use crate::harness::{Cluster, Daemon, Ran, assert_has, gate, skip, until};
use crate::scenario::client;

#[test]
fn on_a_full_disk_submits_are_refused_and_reads_go_on_until_there_is_room() {
    let probe = "--map-root-user --mount mount -t tmpfs probe /tmp".split(' ');
    if Ran::of(std::process::Command::new("unshare").args(probe)).code != Some(0) {
        skip("needs a mount namespace");
    }
    let cluster = Cluster::unstarted("[local_worker]\nenabled = false");
    std::fs::create_dir(cluster.path("state")).unwrap();
    let confined = |script: &str| {
        let mut command = cluster.command("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-ec"]);
        command.arg(format!("mount -t tmpfs -o size=48m disk state; {script}"));
        command
    };
    let mut controller =
        Daemon::spawn(&mut confined("exec xced -c controller.conf"), &cluster.path(""));
    controller.wait_for_log("ready on");
    let disk = PathBuf::from(format!(
        "/proc/{}/root{}",
        controller.pid(),
        cluster.path("state").display()
    ));
    std::fs::copy(disk.join("admin.access"), cluster.admin_access()).unwrap();
    let _worker = cluster.worker("n1", "--cpus 2");
    // In its namespace the controller is root, which the worker may not be.
    let user = if rustix::process::geteuid().is_root() {
        String::new()
    } else {
        cluster.as_user(&xce_system::user_name())
    };
    let old = cluster.submit(&user, "exit 3");
    cluster.ended(old);
    let running =
        cluster.submit(&user, &format!("echo started >> runs; {}; echo ended >> runs", gate("go")));
    cluster.wait_for_state(running, "running");

    assert!(std::fs::write(disk.join("filler"), vec![0; 48 << 20]).is_err());
    assert_has(&cluster.fails("submit -- true"), "the controller's disk is full");
    // Its end cannot be written yet.
    cluster.touch("go");
    cluster.wait_for_lines("runs", 2);
    assert_eq!(cluster.job(old)["attempts"][0]["exit_code"], 3);
    assert_eq!(cluster.rows("jobs --all").len(), 2);
    assert_has(&cluster.ok("events"), &format!("job {running} started"));
    assert_has(&cluster.fails("submit -- true"), "the controller's disk is full");

    std::fs::remove_file(disk.join("filler")).unwrap();
    assert_eq!(cluster.done(running)["attempt"], 1);
    assert_eq!(cluster.done(cluster.submit(&user, "true"))["id"], running + 1);
    assert_has(&controller.log(), "has room again");
}

/// Its wall clock is off by the size of the file `step`, less a day, in seconds.
pub fn start_with_stepped_clock(cluster: &Cluster) -> Daemon {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/c/stepped_clock.c");
    let flags = "-Wall -Wextra -Werror -shared -fPIC -o step.so".split(' ');
    Ran::of(cluster.command("cc").args(flags).arg(source)).ok();
    let mut xced = cluster.command("xced");
    xced.args(["-c", "controller.conf"]).env("LD_PRELOAD", cluster.path("step.so"));
    let mut controller =
        Daemon::spawn(xced.env("STEP_FILE", cluster.path("step")), &cluster.path(""));
    controller.wait_for_log("ready on");
    controller
}

#[test]
fn limits_and_delays_hold_when_the_wall_clock_steps_an_hour_either_way() {
    let cluster = Cluster::unstarted("[local_worker]\ncpus = 4");
    let controller = start_with_stepped_clock(&cluster);
    let step = std::fs::File::create(cluster.path("next")).unwrap();

    let delayed = cluster.submit("--begin +30m", "true");
    let limited = cluster.submit("--time 30m", &gate("go"));
    cluster.wait_for_state(limited, "running");
    for hours in [1, -1] {
        let [overdue, soon] = ["--time 2s", "--begin +2s"].map(|option| {
            cluster.submit(option, if option.contains("time") { "sleep 1000" } else { "true" })
        });
        step.set_len((24 + hours) as u64 * 3600).unwrap();
        let _ = std::fs::rename(cluster.path("next"), cluster.path("step"));
        assert_eq!(cluster.ended(overdue)["reason"]["code"], "time_limit");
        cluster.done(soon);
        assert_eq!(cluster.job(delayed)["state"], "pending");
        assert_eq!(cluster.job(limited)["state"], "running");

        // The controller's own log shows that its clock has moved.
        cluster.ok("access issue --role worker -o -");
        let logged: jiff::Timestamp =
            controller.log().lines().last().unwrap().split(' ').next().unwrap().parse().unwrap();
        assert_eq!(
            (logged.duration_since(jiff::Timestamp::now()).as_secs_f64() / 3600.0).round(),
            f64::from(hours)
        );
    }
    cluster.touch("go");
    assert_eq!(cluster.done(limited)["attempt"], 1);
}

pub fn history_rows(cluster: &Cluster, table: &str) -> u64 {
    let history = rusqlite::Connection::open(cluster.path("state/history.db")).unwrap();
    history.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
}

/// `benches/controllers.rs` does the same with ten times as many.
#[test]
fn after_rounds_of_jobs_the_memory_the_log_and_the_history_level_off() {
    const ROUND: u64 = 10_000;
    let cluster = Cluster::without_workers("[history]\nmax_jobs = 12000");
    let _worker = cluster.worker("n1", "--cpus 1");
    let client = client(&cluster, "state/admin.access");
    let mut spec = JobSpec::command(["true", &"padding ".repeat(40)]).unwrap();
    spec.options.set(JobOption::Hold);
    let mut sizes = Vec::new();
    for round in 1..=8 {
        for _ in 0..ROUND / 2000 {
            let ids = client.submit(vec![spec.clone(); 2000]).wait().unwrap().ids;
            client
                .control(JobVerb::Cancel, ids.into_iter().map(Into::into).collect(), Vec::new())
                .wait()
                .unwrap();
        }
        until("history is trimmed", || {
            history_rows(&cluster, "jobs") == (round * ROUND).min(12_000)
        });
        let size = |name| cluster.path(name).metadata().unwrap().len();
        sizes.push([size("state/log.db"), size("state/history.db"), size("state/snapshot")]);
    }
    let listed = |filter: &str| cluster.ok(&format!("jobs {filter}")).lines().count() as u64 - 1;
    until("ended jobs have left memory", || listed("") == ROUND);
    assert_eq!(listed("--all"), 12_000);
    let total = |round: usize| sizes[round].iter().sum::<u64>();
    assert!(total(7) < total(3) * 3 / 2, "{sizes:?}");
    assert_has(&cluster.fails("show 1"), "there is no job 1 in history");
    assert_has(&cluster.fails("submit --after-ok 1 -- true"), "job 1");
    assert_has(&cluster.run("events --after 1").stderr, "are no longer kept");
    assert!(!cluster.controller().log().contains("disconnected"));

    // Those that only history has, by each of its indexes.
    for (filter, count) in [
        ("--state failed,cancelled", 12_000),
        ("--state done", 0),
        ("--name true --queue normal", 12_000),
        ("--name other", 0),
        ("--queue other", 0),
        ("--user someone-else", 0),
        ("--state cancelled --limit 11000", 11_000),
    ] {
        assert_eq!(cluster.rows(&format!("jobs --all {filter}")).len(), count, "{filter}");
    }
}

#[test]
fn history_drops_what_is_too_old_with_its_attempts() {
    let cluster = Cluster::with_cpus(2, "");
    cluster.done(cluster.submit("--array 1-20 --stdout none", "true"));
    until("history has the array", || history_rows(&cluster, "attempts") == 20);
    cluster.configure("[history]\nmax_age = '1ms'");
    cluster.ok("reload");
    let tables = ["jobs", "attempts", "environments"];
    until("history is empty", || tables.iter().all(|table| history_rows(&cluster, table) == 0));
}
