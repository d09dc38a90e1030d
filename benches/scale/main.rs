//! One controller at the sizes of a large site, and at a tenth of them. `--large` and `--small` pick one size.

#[path = "../common/mod.rs"]
mod common;
mod crowd;
mod gang;
mod huge;
mod shapes;
mod worker;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use common::harness::{Cluster, Group, memory_kib, until};
use common::load::{compile_submitter, cpu_ms, cpu_ms_by_thread, submit_from_c, under_load};
use common::{client, is_wanted, percentile, seconds, spread, time};
use crowd::Crowd;
use rustix::process::Signal;
use worker::Shared;
use xce_model::host::Offer;
use xce_model::job::{JobOption, JobSpec, JobState};
use xce_protocol::message::Filter;

/// The embedded controller must allocate as `xced` does.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROUNDS: usize = 3;
const POLLERS: usize = 200;
/// Of each poller, which asks for the first page of jobs.
const POLL_PAUSE: Duration = Duration::from_millis(100);
const PROBE_PAUSE: Duration = Duration::from_millis(5);

fn count(cluster: &Cluster, state: JobState) -> u64 {
    client(cluster).cluster().wait().unwrap().counts[state]
}

/// As many whole thousands as the limit on open files allows, up to what one address has ports for.
fn most_workers() -> u32 {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    (limit.unwrap_or(u64::MAX).clamp(2000, 26_000) / 1000 * 1000 - 1000) as u32
}

fn report(what: &str, samples: &[f64], decimals: usize) {
    println!("  {what:<52}{}", spread(samples, decimals));
}

/// Prints the µs that each busy thread has spent since `before`, for each of `units`.
fn report_threads(pid: u32, before: &BTreeMap<String, f64>, units: u64) {
    let spent = |(thread, ms): (String, f64)| {
        let micros = 1e3 * (ms - before.get(&thread).unwrap_or(&0.0)) / units as f64;
        (micros >= 0.05).then(|| format!("{thread} {micros:.1}"))
    };
    let threads = Vec::from_iter(cpu_ms_by_thread(pid).into_iter().filter_map(spent));
    println!("    µs each, by thread: {}", threads.join(", "));
}

fn submits(jobs: u64) {
    println!("{jobs} separate jobs submitted from C, durably, jobs/s");
    for (title, start) in [
        ("one controller", (|| Group::around(Cluster::without_workers(""))) as fn() -> Group),
        ("three controllers", || Group::start("")),
    ] {
        for (how, batch, threads) in [
            ("100 a call, 4 threads", 100, 4),
            ("1 a call, 1 thread, queued", 0, 1),
            ("1 a call, 256 threads", 1, 256),
        ] {
            let rate = |_| {
                let group = start();
                compile_submitter(&group);
                let time = seconds(|| submit_from_c(&group, &format!("{jobs} {batch} {threads}")));
                assert_eq!(count(&group, JobState::Pending), jobs);
                jobs as f64 / time
            };
            report(&format!("{title}, {how}"), &Vec::from_iter((0..ROUNDS).map(rate)), 0);
        }
    }
}

fn with_pending(jobs: u64) -> (Cluster, u64) {
    let cluster = Cluster::without_workers("");
    compile_submitter(&cluster);
    let empty = memory_kib(cluster.controller().pid(), "VmRSS");
    submit_from_c(&cluster, &format!("{jobs} 1000 2"));
    (cluster, empty)
}

fn pending(jobs: u64) {
    let (mut cluster, empty) = with_pending(jobs);
    let bytes_each = |cluster: &Cluster| {
        (memory_kib(cluster.controller().pid(), "VmRSS") - empty) as f64 * 1024.0 / jobs as f64
    };
    std::thread::sleep(Duration::from_secs(3));
    println!("{jobs} separate jobs that are pending");
    report("resident bytes each, as submitted", &[bytes_each(&cluster)], 0);
    let [mut restarts, mut sizes, mut pages] = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        cluster.stop_controller(Signal::KILL);
        restarts.push(seconds(|| cluster.start_controller()));
        assert_eq!(count(&cluster, JobState::Pending), jobs);
        sizes.push(bytes_each(&cluster));
        pages.push(
            1e3 * seconds(|| assert_eq!(cluster.ok("jobs --limit 1000").lines().count(), 1001)),
        );
    }
    report("resident bytes each, after a restart", &sizes, 0);
    report("restart after kill -9, s", &restarts, 2);
    report("xcectl jobs --limit 1000, ms", &pages, 1);
}

/// Every small request must succeed.
fn small_requests_during(cluster: &Cluster, what: &str, work: impl FnOnce()) {
    let (client, mut spec) = (client(cluster), JobSpec::command(["probe"]).unwrap());
    spec.options.set(JobOption::Hold);
    let probe = || {
        std::thread::sleep(PROBE_PAUSE);
        [
            1e3 * seconds(|| drop(client.queues().wait().unwrap())),
            1e3 * seconds(|| drop(client.submit(vec![spec.clone()]).wait().unwrap())),
        ]
    };
    probe();
    let (waits, time) = under_load(probe, || seconds(work));
    let tail = |kind: usize| {
        let waits = Vec::from_iter(waits.iter().map(|pair| pair[kind]));
        format!("{:.1} (worst {:.1})", percentile(&waits, 0.99), percentile(&waits, 1.0))
    };
    println!("  {what} ({time:.1} s): a query {}, a submit {}", tail(0), tail(1));
}

fn responsiveness(jobs: u64) {
    let (cluster, _) = with_pending(jobs);
    println!("Small requests beside {jobs} jobs, p99 in ms");
    let pollers = Vec::from_iter((0..POLLERS).map(|_| client(&cluster)));
    pollers.iter().for_each(|poller| drop(poller.greeting().wait().unwrap()));
    small_requests_during(&cluster, &format!("while {POLLERS} clients poll"), || {
        std::thread::scope(|scope| {
            for poller in &pollers {
                scope.spawn(move || {
                    for _ in 0..50 {
                        std::thread::sleep(POLL_PAUSE.mul_f64(2.0 * fastrand::f64()));
                        assert_eq!(
                            poller.job_page(Filter::default(), None, 50).wait().unwrap().rows.len(),
                            50
                        );
                    }
                });
            }
        });
    });
    small_requests_during(&cluster, "while they are listed", || {
        let pages =
            client(&cluster).jobs(Filter { name: Some("true".into()), ..Filter::default() });
        assert_eq!(pages.map(|page| page.unwrap().len() as u64).sum::<u64>(), jobs);
    });
    small_requests_during(&cluster, "while they are cancelled", || {
        drop(cluster.ok("cancel --name true"))
    });
    assert_eq!(count(&cluster, JobState::Pending), 0);
}

fn cancelling(jobs: u64) {
    let (cluster, _) = with_pending(jobs);
    let pid = cluster.controller().pid();
    // A quiet controller takes its snapshot meanwhile.
    std::thread::sleep(Duration::from_secs(3));
    let before = cpu_ms_by_thread(pid);
    println!("Cancelling {jobs} separate jobs");
    report("xcectl cancel --all, s", &[time(&mut cluster.xcectl("cancel --all")).0], 1);
    assert_eq!(count(&cluster, JobState::Pending), 0);
    report_threads(pid, &before, jobs);
}

/// What Slurm's listings cost the controller, beside `xcectl jobs --all`.
fn listings(jobs: u64) {
    let cluster = Cluster::without_workers("");
    let specs = ["true", "false"].map(|name| JobSpec::command([name]).unwrap());
    for _ in 0..jobs / 1000 {
        client(&cluster).submit(specs.iter().cycle().take(1000).cloned().collect()).wait().unwrap();
    }
    cluster.ok("compat slurm");
    let pid = cluster.controller().pid();
    let cost = |program: &str, arguments: &[&str], rows: u64| {
        let before = cpu_ms(pid);
        let (seconds, printed) = time(cluster.command(program).args(arguments));
        assert_eq!(printed.lines().count() as u64, rows + 1);
        (cpu_ms(pid) - before, seconds)
    };
    let compare = |state: &str, programs: &[(&str, u64)]| {
        println!("Listing {jobs} {state} jobs");
        for (program, rows_each) in programs {
            let round = |_| {
                (
                    cost("xcectl", &["jobs", "--all"], jobs),
                    cost(
                        &format!("slurm/{program}"),
                        &[],
                        rows_each * jobs + u64::from(*program == "sacct"),
                    ),
                )
            };
            let rounds = Vec::from_iter((0..ROUNDS).map(round));
            let ratios = Vec::from_iter(rounds.iter().map(|(own, theirs)| theirs.0 / own.0));
            report(&format!("{program}, the controller's time against jobs --all"), &ratios, 2);
            report(
                &format!("{program}, s"),
                &Vec::from_iter(rounds.iter().map(|(_, theirs)| theirs.1)),
                2,
            );
        }
    };
    compare("pending", &[("squeue", 1), ("sacct", 1)]);
    let _crowd = Crowd::start(&cluster, 100);
    until("all have run", || {
        count(&cluster, JobState::Pending) + count(&cluster, JobState::Running) == 0
    });
    compare("ended", &[("sacct", 2)]);
    // Every other job has this name, so no page holds a whole range of ids.
    let filtered = |_| {
        let own = cost("xcectl", &["jobs", "--all", "--name", "true"], jobs / 2).0;
        cost("slurm/sacct", &["--name", "true"], jobs + 1).0 / own
    };
    report(
        "sacct --name, against jobs --all --name",
        &Vec::from_iter((0..ROUNDS).map(filtered)),
        2,
    );
}

/// A forwarded connection at full speed, and what it does to others' requests.
fn tunnel(mebibytes: u64) {
    let cluster = Cluster::with_cpus(1, "");
    let job = cluster.submit("", "exec sleep 1000");
    cluster.wait_for_state(job, "running");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let mut forward = cluster
        .xcectl(&format!("forward {job} {port} --json"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let answer: serde_json::Value = serde_json::from_str(&line).unwrap();
    let send_to = |address: &str| {
        let (near, (far, _)) = (TcpStream::connect(address).unwrap(), server.accept().unwrap());
        std::thread::scope(|scope| {
            scope.spawn(move || {
                (0..mebibytes).for_each(|_| (&near).write_all(&[0; 1 << 20]).unwrap())
            });
            assert_eq!(std::io::copy(&mut &far, &mut std::io::sink()).unwrap(), mebibytes << 20);
        });
    };
    println!("{mebibytes} MiB through xcectl forward, with small requests' p99 in ms");
    let forwarded = answer["address"].as_str().unwrap();
    for (how, address) in
        [("over loopback alone", format!("127.0.0.1:{port}")), ("forwarded", forwarded.into())]
    {
        let rate = |_| mebibytes as f64 / seconds(|| send_to(&address));
        report(&format!("{how}, MiB/s"), &Vec::from_iter((0..ROUNDS).map(rate)), 0);
    }
    small_requests_during(&cluster, "when idle", || std::thread::sleep(Duration::from_secs(2)));
    small_requests_during(&cluster, "meanwhile", || send_to(forwarded));
    cluster.ok(&format!("cancel {job}"));
    forward.wait().unwrap();
}

fn throughput(cluster: &Cluster, crowd: &Crowd, title: &str, tasks: u32) {
    let pid = cluster.controller().pid();
    let (mut costs, threads_before) = (Vec::new(), cpu_ms_by_thread(pid));
    let rate = |_| {
        let (before, ran) = (cpu_ms(pid), crowd.tasks_run());
        let time = seconds(|| {
            drop(cluster.ok(&format!("submit --wait --array 1-{tasks} --stdout none -- none")))
        });
        assert_eq!(crowd.tasks_run() - ran, u64::from(tasks));
        costs.push(1e3 * (cpu_ms(pid) - before) / f64::from(tasks));
        f64::from(tasks) / time
    };
    report(&format!("{tasks} {title}, tasks/s"), &Vec::from_iter((0..ROUNDS).map(rate)), 0);
    report("the controller's CPU time for each task, µs", &costs, 1);
    report_threads(pid, &threads_before, ROUNDS as u64 * u64::from(tasks));
}

fn idle(hosts: u32) {
    let cluster = Cluster::without_workers("");
    let pid = cluster.controller().pid();
    let empty = memory_kib(pid, "VmRSS");
    println!("{hosts} idle workers");
    let crowd = Crowd::start(&cluster, hosts);
    until("all have joined", || crowd.joined() == hosts);
    // The wait lets the workers begin to rest. A minute then holds one renewal of each lease.
    std::thread::sleep(Duration::from_secs(10));
    let before = cpu_ms(pid);
    std::thread::sleep(Duration::from_secs(60));
    let micros = 1e3 * (cpu_ms(pid) - before) / 60.0 / f64::from(hosts);
    report("the controller's µs for each in a second", &[micros], 2);
    report("resident KiB each", &[(memory_kib(pid, "VmRSS") - empty) as f64 / f64::from(hosts)], 1);
    assert_eq!(crowd.joined(), hosts);
}

fn workers(hosts: u32, slots: u32) {
    let mut cluster = Cluster::without_workers("");
    println!("{hosts} workers of {slots} slots, whose tasks start no process");
    let offers = vec![Offer { cpus: slots, ..Offer::default() }; hosts as usize];
    let crowd = Crowd::offering(&cluster, offers, Shared::default());
    let all_join = || until("all have joined", || crowd.joined() == hosts);
    report("all join, s", &[seconds(all_join)], 1);

    for (title, seconds) in [("short tasks, sent ahead", 0), ("long tasks, placed one by one", 60)]
    {
        crowd.claimed_seconds.store(seconds, Relaxed);
        throughput(&cluster, &crowd, title, 10 * hosts * slots);
    }

    let log = cluster.stop_controller(Signal::KILL);
    until("all have noticed", || crowd.joined() == 0);
    let restart = seconds(|| {
        cluster.start_controller();
        all_join();
    });
    report("restart after kill -9, until all have joined, s", &[restart], 1);
    let events = cluster.ok("events --after 0 --json");
    let unavailable = events.lines().filter(|event| event.contains(r#""state":"unavail""#)).count();
    report("times that a host was taken for unavailable", &[unavailable as f64], 0);
    let dropped = [log, cluster.controller().log()].map(|log| log.matches("dropping the").count());
    println!("  connections dropped before the restart, and after: {dropped:?}");
}

fn main() {
    common::begin(ROUNDS);
    let has_flag = |flag: &str| std::env::args().any(|argument| argument == flag);
    let shares: &[u32] = match (has_flag("--small"), has_flag("--large")) {
        (true, false) => &[10],
        (false, true) => &[1],
        _ => &[10, 1],
    };
    for (name, part) in [
        ("submits", (|share| submits(200_000 / u64::from(share))) as fn(u32)),
        ("pending", |share| pending(1_000_000 / u64::from(share))),
        ("responsive", |share| responsiveness(1_000_000 / u64::from(share))),
        ("listings", |share| listings(200_000 / u64::from(share))),
        ("tunnel", |share| tunnel(1000 / u64::from(share))),
        ("cancel", |share| cancelling(1_000_000 / u64::from(share))),
        ("idle", |share| idle(most_workers() / share)),
        ("workers", |share| workers(most_workers() / share, 1)),
        ("slots", |share| workers(1000 / share, 32)),
        ("gang", |share| gang::run(16_384 / share)),
        ("huge", |share| huge::alone(100_000 / share)),
        ("failover", |share| huge::failover(100_000 / share)),
    ] {
        shares.iter().copied().filter(|_| is_wanted(name)).for_each(part);
    }
    if is_wanted("shapes") {
        shapes::run();
    }
}
