//! What a job may use, what it is given, and the record of what it used.

use std::collections::BTreeSet;

use crate::harness::{Cluster, Ran, assert_has, gate};
use crate::probes::{FOR_EVER, Unprivileged, failed_with, hog, own_cpus, wrapped_worker};

#[test]
fn a_time_limit_ends_a_job_that_ignores_term() {
    let cluster = Cluster::with_cpus(1, "kill_grace = '200ms'");
    let id = cluster.submit("--time 1s", &format!("trap '' TERM; {FOR_EVER}"));
    let job = failed_with(&cluster, id, "time_limit");
    assert!(job["attempts"][0]["run_time"].as_f64().unwrap() >= 1.0, "{job:#}");
    assert_has(&cluster.ok(&format!("why {id}")), "time limit of 1s");
}

#[test]
fn a_memory_limit_counts_the_whole_tree() {
    let cluster = Cluster::with_cpus(1, "");
    let part = hog("24M");
    let id = cluster.submit("--mem 60M", &format!("(setsid sh -c '{part}' &); {part} & {part}"));
    let job = failed_with(&cluster, id, "out_of_memory");
    assert!(job["attempts"][0]["peak_mem"].as_u64().unwrap() >= 59 << 20, "{job:#}");
}

#[test]
fn pages_that_processes_share_count_once() {
    let cluster = Cluster::with_cpus(1, "");
    // Ten copies of a shell that holds 8 MiB.
    let script = "data=$(head -c 8M /dev/zero | tr '\\0' x)
        for copy in 1 2 3 4 5 6 7 8 9 10; do (sleep 1; :) & done; wait";
    cluster.done(cluster.submit("--mem 64M", script));
}

#[test]
fn an_attempt_records_its_use_and_show_compares_it_with_the_request() {
    let cluster = Cluster::with_cpus(2, "");
    // The subshell spins until the kernel has counted 50 ticks of 10 ms against it.
    let script = "(while read stat < /proc/self/stat; set -- $stat; [ $((${14} + ${15})) -lt 50 ]
        do :; done); dd if=/dev/zero of=/dev/null bs=40M count=1";
    let id = cluster.submit("--cpus 2 --mem 100M --time 10m", script);
    let job = cluster.done(id);
    let attempt = &job["attempts"][0];
    let number = |field: &str| attempt[field].as_f64().unwrap();
    assert!((0.5..=number("run_time") + 0.1).contains(&number("cpu_time")), "{attempt:#}");
    assert!((40.0..50.0).contains(&(number("peak_mem") / f64::from(1 << 20))), "{attempt:#}");
    assert!(attempt["started_at"].as_str().unwrap() < attempt["ended_at"].as_str().unwrap());
    let shown = cluster.ok(&format!("show {id}"));
    [" of 10m", "% of 2 CPUs", " of 100M"].iter().for_each(|part| assert_has(&shown, part));
}

const PRINT_CPUS: &str = "sed -n 's/^Cpus_allowed_list:\t//p' /proc/self/status >> cpus";

#[test]
fn jobs_are_pinned_to_cpus_of_their_own() {
    let count = own_cpus().len().min(4);
    let cluster = Cluster::with_cpus(count as u32, "");
    cluster.submit(&format!("--array 1-{count}"), &format!("{PRINT_CPUS}; {}", gate("go")));
    let lists = cluster.wait_for_lines("cpus", count);
    let cpus: BTreeSet<usize> = lists.iter().map(|list| list.parse().unwrap()).collect();
    assert_eq!(cpus.len(), count);

    cluster.touch("go");
    let wide = cluster.ok(&format!("run --cpus {count} -- nproc"));
    assert_eq!(wide.trim(), count.to_string());
}

#[test]
fn a_job_stays_within_the_workers_affinity() {
    let cluster = Cluster::without_workers("");
    let last = own_cpus().pop().unwrap().to_string();
    let _worker = wrapped_worker(&cluster, &format!("taskset -c {last}"), "a", "");
    cluster.done(cluster.submit("", PRINT_CPUS));
    assert_eq!(cluster.lines("cpus"), [last]);
}

#[test]
fn a_host_that_declares_more_cpus_than_it_has_pins_nothing() {
    let count = own_cpus().len();
    let cluster = Cluster::with_cpus(count as u32 + 1, "");
    assert_eq!(cluster.ok("run -- nproc").trim(), count.to_string());
}

#[test]
fn a_job_gets_its_submitters_umask_and_resource_limits() {
    let cluster = Cluster::with_cpus(1, "");
    let report = "sh -c 'umask; ulimit -n; ulimit -s; ulimit -t'";
    for setup in ["umask 027; ulimit -Sn 77; ulimit -Ss 4000; ulimit -St 500", "umask 002"] {
        let shell = |command: &str| {
            Ran::of(cluster.command("sh").args(["-c", &format!("{setup}; {command}")])).ok()
        };
        assert_eq!(shell(&format!("xcectl run -- {report}")), shell(report));
    }
}

#[test]
fn each_job_has_a_private_tmpdir_that_is_removed_however_it_ends() {
    let cluster = Cluster::with_cpus(2, "");
    let user = Unprivileged::new(&cluster, "nobody").access;
    cluster.touch("precious");
    let script = format!(
        "set -e; test -O $TMPDIR; test $(stat -c %a $TMPDIR) = 700; test -z \"$(ls -A $TMPDIR)\"
        mkdir -p $TMPDIR/a/b; ln -s $PWD $TMPDIR/a/link; chmod 0 $TMPDIR/a/b $TMPDIR/a
        echo $TMPDIR >> folders; {}",
        gate("go")
    );
    let (cancelled, done) = (cluster.submit(&user, &script), cluster.submit(&user, &script));
    let folders = cluster.wait_for_lines("folders", 2);
    assert_ne!(folders[0], folders[1]);
    cluster.ok(&format!("cancel {cancelled}"));
    assert_eq!(cluster.ended(cancelled)["state"], "cancelled");
    cluster.touch("go");
    cluster.done(done);
    assert!(!folders.iter().any(|folder| cluster.path(folder).exists()));
    assert!(cluster.path("precious").exists());
}

#[test]
fn short_elements_never_see_each_others_temporary_files() {
    let cluster = Cluster::with_cpus(1, "");
    let script = "test ! -e $TMPDIR/file && case $XCE_ARRAY_INDEX in *0) : > $TMPDIR/file; esac";
    cluster.done(cluster.submit("--array 1-200 --stdout none", script));
}
