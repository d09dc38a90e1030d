//! Who goes next: the three policies, fair share and preemption.

use crate::harness::{Cluster, assert_has, gate, needs_root, until};
use crate::scenario::*;

fn with_queue(cpus: u32, settings: &str) -> Cluster {
    Cluster::with_cpus(cpus, &format!("[[queue]]\nname = 'normal'\n{settings}"))
}

#[test]
fn fifo_lets_nothing_pass() {
    let cluster = with_queue(2, "policy = 'fifo'");
    let first = running(&cluster, "--time 1h");
    let [wide, short] = ["--cpus 2", "--time 5m"].map(|options| quick(&cluster, options));
    assert_has(&waits_because(&cluster, short, "behind"), &format!("is behind job {wide}"));
    finish(&cluster, first);
    assert_eq!(start_order(&cluster, &[wide, short]), [wide, short]);
}

#[test]
fn backfill_fills_gaps_but_never_delays_the_first_blocked_job() {
    let cluster = Cluster::with_cpus(2, "");
    let first = running(&cluster, "--time 1h");
    let [wide, long, endless] = ["--cpus 2", "--time 2h", ""].map(|o| quick(&cluster, o));
    cluster.done(quick(&cluster, "--time 5m"));
    for id in [long, endless] {
        assert_has(&waits_because(&cluster, id, "would_delay"), &format!("delay job {wide}"));
    }
    let expected = seconds(&waits(&cluster, wide, "resources")["expected_start"]);
    let after = expected - seconds(&cluster.job(first)["started_at"]);
    assert!((after - 3600.0).abs() < 60.0, "{after}");
    assert_has(&cluster.ok(&format!("why {wide}")), "expected to start");
    let rows = cluster.rows("jobs --state pending");
    assert!(rows.len() == 3 && rows.iter().all(|job| job["reason"]["text"].is_string()));

    finish(&cluster, first);
    assert_eq!(start_order(&cluster, &[wide, long, endless])[0], wide);
}

#[test]
fn endless_small_jobs_do_not_starve_one_that_needs_the_whole_cluster() {
    for policy in ["policy = 'backfill'", "policy = 'responsive'\nmax_wait = '1s'"] {
        for limit in ["", "--time 10m"] {
            let cluster = with_queue(3, policy);
            // The stream is under way, but only its first jobs are older than the large one.
            let small = format!("{limit} --stdout none");
            let opening = [(); 3].map(|()| running(&cluster, &small));
            let large = quick(&cluster, &format!("--cpus 3 {limit}"));
            let stream =
                script(&cluster, &format!("{small} --array 1-1000000"), "sleep 0.0$(($$ % 9))");
            opening.into_iter().for_each(|id| finish(&cluster, id));
            cluster.done(large);
            assert!(cluster.job(stream)["ended_at"].is_null());
            until("the stream goes on", || {
                cluster.job(stream)["counts"]["done"].as_u64() > Some(0)
            });
        }
    }
}

#[test]
fn responsive_favours_short_work_until_a_job_has_waited_too_long() {
    for (max_wait, short_goes_first) in [("1d", true), ("1s", false)] {
        let cluster = with_queue(1, &format!("policy = 'responsive'\nmax_wait = '{max_wait}'"));
        // Nothing has run, so the limits are all that is known.
        cluster.ok("queue inactivate normal");
        let [long, short] = ["--time 9h", "--time 5m"].map(|options| quick(&cluster, options));
        let submitted = seconds(&cluster.job(long)["submitted_at"]);
        until("a second has passed", || {
            xce_model::Timestamp::now().0 as f64 / 1e6 > submitted + 1.0
        });
        cluster.wait_for_host("local", "ok");
        cluster.ok("queue activate normal");
        assert_eq!(start_order(&cluster, &[long, short])[0] == short, short_goes_first);
    }
}

#[test]
fn responsive_learns_whose_jobs_are_short() {
    needs_root();
    let cluster = with_queue(1, "policy = 'responsive'");
    let [known, unknown] = ["daemon", "nobody"].map(|user| cluster.as_user(user));
    cluster.done(quick(&cluster, &known));
    let blocker = running(&cluster, "");
    let modest = quick(&cluster, &format!("{unknown} --time 1h"));
    let cautious = quick(&cluster, &format!("{known} --time 9h"));
    finish(&cluster, blocker);
    assert_eq!(start_order(&cluster, &[modest, cautious]), [cautious, modest]);
}

/// `daemon` runs a job. Then each user submits one, and this gives the user whose job starts first.
fn first_after_use(settings: &str, users: &[&'static str]) -> &'static str {
    let mut cluster = with_queue(1, &format!("fair_share = true\n{settings}"));
    cluster.done(script(&cluster, &cluster.as_user("daemon"), "sleep 0.1"));
    cluster.ok("queue inactivate normal");
    let ids: Vec<_> = users.iter().map(|user| quick(&cluster, &cluster.as_user(user))).collect();
    cluster.crash_and_restart();
    cluster.ok("queue activate normal");
    let first = start_order(&cluster, &ids)[0];
    users[ids.iter().position(|&id| id == first).unwrap()]
}

#[test]
fn fair_share_favours_users_and_groups_that_have_used_less() {
    needs_root();
    assert_eq!(first_after_use("", &["daemon", "bin", "nobody"]), "bin");
    let lab = "[[user_group]]\nname = 'lab'\nmembers = ['daemon', 'bin']\n\
               [fair_share]\nshares = { '@lab' = 1 }";
    assert_eq!(first_after_use(lab, &["daemon", "bin", "nobody"]), "nobody");
}

#[test]
fn usage_decays_and_is_weighed_by_shares() {
    needs_root();
    for (settings, is_forgiven) in
        [("", false), ("half_life = '20ms'", true), ("shares = { daemon = 1000000 }", true)]
    {
        let cluster = with_queue(1000, &format!("fair_share = true\n[fair_share]\n{settings}"));
        let [heavy, light] = ["daemon", "nobody"].map(|user| cluster.as_user(user));
        cluster.done(script(&cluster, &format!("{heavy} --cpus 1000"), "sleep 0.1"));
        cluster.done(script(&cluster, &light, "sleep 0.5"));
        cluster.ok("queue inactivate normal");
        let ids = [heavy, light].map(|user| quick(&cluster, &format!("{user} --cpus 1000")));
        cluster.ok("queue activate normal");
        assert_eq!(start_order(&cluster, &ids) == ids, is_forgiven, "{settings}");
    }
}

fn with_urgent_queue(how: &str) -> Cluster {
    with_queue(2, &format!("[[queue]]\nname = 'urgent'\npriority = 9\npreempt = '{how}'"))
}

#[test]
fn a_higher_queue_suspends_a_lower_job_and_gives_its_cpus_back() {
    let cluster = with_urgent_queue("suspend");
    let low = script(&cluster, "--cpus 2", &format!("echo $$ >>pids; {}", gate("go")));
    let pid = cluster.wait_for_lines("pids", 1).remove(0);
    let waiting = quick(&cluster, "--cpus 2 --priority 99");
    let urgent = running(&cluster, "--queue urgent");
    cluster.wait_for_state(low, "suspended");
    assert_has(&waits_because(&cluster, low, "preempted"), "has lent its place on local");

    finish(&cluster, urgent);
    cluster.wait_for_state(low, "running");
    waits(&cluster, waiting, "resources");
    cluster.touch("go");
    assert_eq!(cluster.done(low)["attempt"], 1);
    assert_eq!(cluster.lines("pids"), [pid]);
}

#[test]
fn a_higher_queue_has_a_lower_job_checkpoint_and_wait_again() {
    let cluster = with_urgent_queue("requeue");
    let pinned = running(&cluster, "--no-requeue");
    let resumable = format!(
        "saved=$XCE_CHECKPOINT_DIR/saved; test -e $saved && exit 0; \
         trap 'touch $saved; xcectl checkpoint --done' USR1; echo >ready; {}",
        gate("never")
    );
    let low = script(&cluster, "--checkpoint-signal USR1", &resumable);
    cluster.wait_for_lines("ready", 1);
    let urgent = running(&cluster, "--queue urgent");
    cluster.wait_for_state(low, "pending");
    finish(&cluster, urgent);
    let job = cluster.done(low);
    assert!(job["attempt"] == 2 && job["checkpoints"] == 1, "{job:#}");
    finish(&cluster, pinned);
    assert_eq!(cluster.job(pinned)["attempt"], 1);
}

#[test]
fn an_idle_worker_takes_the_elements_that_another_holds_unstarted() {
    const ELEMENTS: usize = 1000;
    let cluster = Cluster::without_workers("");
    let _busy = cluster.worker("busy", "--cpus 1");
    let _idle = cluster.worker("idle", "--cpus 2");
    cluster.ok("host close idle");
    let turns_long = format!(
        "echo $XCE_ARRAY_INDEX >>runs; if [ -e long-$XCE_HOST ]; then echo >stuck; {}; fi",
        gate("go")
    );
    let id = script(&cluster, &format!("--array 1-{ELEMENTS} --stdout none"), &turns_long);

    // On a machine so loaded that no element counts as short, none is ever sent ahead.
    until("elements are sent ahead", || {
        let rows = cluster.rows(&format!("jobs {id} --elements --state pending"));
        let ahead = rows.iter().any(|row| row["reason"]["code"] == "sent_ahead");
        ahead || cluster.lines("runs").len() > ELEMENTS / 10
    });
    cluster.touch("long-busy");
    cluster.wait_for_lines("stuck", 1);
    cluster.ok("host open idle");
    until("all but the long one are done", || cluster.job(id)["counts"]["done"] == ELEMENTS - 1);
    cluster.touch("go");
    cluster.done(id);
    let mut runs: Vec<usize> = cluster.lines("runs").iter().map(|i| i.parse().unwrap()).collect();
    runs.sort_unstable();
    assert!(runs.into_iter().eq(1..=ELEMENTS));
}

#[test]
fn an_expected_start_comes_after_what_another_queue_has_reserved() {
    let cluster =
        Cluster::with_cpus(4, "[[queue]]\nname = 'a'\n[[queue]]\nname = 'b'\nmax_cpus = 2");
    cluster.wait_for_state(cluster.submit("--cpus 3 --time 1h", "sleep 600"), "running");
    let ids = ["--cpus 4 --time 1h", "--queue b --time 2h"]
        .map(|options| cluster.submit(options, "true"));
    let [wide, narrow] = ids.map(|id| {
        let expected =
            || cluster.json(&format!("why {id}"))["expected_start"].as_str()?.parse().ok();
        crate::harness::until_some::<jiff::Timestamp>("it has an expected start", expected)
    });
    assert!(narrow.duration_since(wide).as_mins() >= 59, "{wide} and {narrow}");

    assert_has(
        &cluster.fails("submit --now --time 1m --array 1-3 -- true"),
        "only 1 of its 3 elements",
    );
    assert_has(&cluster.fails("submit --now -- true"), "a short --time may let it start");
    assert_has(&cluster.fails("submit --queue b --exclusive -- true"), "queue b allows 2");
}

#[test]
fn a_second_reservation_of_a_host_keeps_the_first() {
    let cluster = Cluster::with_cpus(1, "");
    for begin in ["+1h", "+5h"] {
        cluster.ok(&format!("host reserve local --begin {begin} --time 1h"));
    }
    let names: Vec<_> =
        cluster.rows("reservations").iter().map(|row| row["name"].clone()).collect();
    assert_eq!(names, ["local", "local-2"]);
}
