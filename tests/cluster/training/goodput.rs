//! Where a job's time went.

use crate::harness::assert_has;
use crate::parallel::cluster_of;

#[test]
fn the_parts_follow_the_jobs_life_and_add_up_to_it() {
    let (cluster, _workers) = cluster_of("ab", "");
    let script =
        "[ $XCE_ATTEMPT = 2 ] && exit; sleep 1; xcectl checkpoint --done; sleep 0.5; exit 1";
    let id = cluster.submit("--nodes 2 --begin +0.7s --retries 1 --retry-delay 1.5s", script);
    let job = cluster.done(id);

    let names = ["useful", "waiting", "restarting", "lost_work"];
    let parts = names.map(|name| job["goodput"][name].as_f64().unwrap());
    for (part, least) in parts.into_iter().zip([0.9, 0.7, 1.5, 0.45]) {
        assert!(part >= least, "{job:#}");
    }
    let time = |name: &str| job[name].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let life = time("ended_at").duration_since(time("submitted_at")).as_secs_f64();
    assert!((parts.iter().sum::<f64>() - life).abs() < 0.01, "{job:#}");
    assert_has(&cluster.ok(&format!("show {id}")), "of work lost");

    for by in ["job", "user"] {
        let row = &cluster.rows(&format!("usage --by {by}"))[0];
        for (name, part) in ["goodput", "waiting", "restarting", "lost_work"].into_iter().zip(parts)
        {
            assert!((row[name].as_f64().unwrap() - part / life).abs() < 0.01, "{row:#}");
        }
    }
}

#[test]
fn the_time_of_a_stall_counts_as_restarting() {
    let (cluster, _workers) = cluster_of("a", "");
    let id = cluster.submit("--stall-after 2s", "[ $XCE_ATTEMPT = 2 ] || sleep 600");
    let goodput = &cluster.done(id)["goodput"];
    assert!(goodput["restarting"].as_f64().unwrap() >= 2.0, "{goodput:#}");
}
