//! The controller's CPU time for each job, when many jobs that are not alike wait for a few workers.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use xce_model::gpu::Gpu;
use xce_model::host::Offer;
use xce_model::job::{JobSpec, Options, parse_option};
use xce_model::units::Size;
use xce_model::{JobId, JobRef};
use xce_protocol::message::JobVerb;
use xce_scheduler::replay::Trace;

use crate::common::harness::{Cluster, until};
use crate::common::load::cpu_ms;
use crate::common::{alibaba, client, is_wanted};
use crate::crowd::Crowd;
use crate::worker::Shared;

/// The most tasks whose starts and ends are timed.
const TIMED_TASKS: u64 = 2000;
/// Tasks last this long at most, so that they end one by one and leave gaps to fill.
const LONGEST_TASK_MICROS: u64 = 8000;

/// Makes this many jobs wait, and returns the hosts for them.
type Fill = fn(&Cluster, u64) -> Vec<Offer>;

/// The options of a line such as `mem=1G cpus=2`.
fn options(line: &str) -> Options {
    let parse = |word: &str| {
        let (name, value) =
            word.split_once('=').map_or((word, None), |(name, it)| (name, Some(it.as_bytes())));
        parse_option(name, value).unwrap()
    };
    line.split_whitespace().map(parse).collect()
}

pub fn submit(cluster: &Cluster, lines: impl Iterator<Item = String>) {
    let job =
        |line: String| JobSpec { options: options(&line), ..JobSpec::command(["none"]).unwrap() };
    let client = client(cluster);
    for jobs in Vec::from_iter(lines.map(job)).chunks(1000) {
        client.submit(jobs.to_vec()).wait().unwrap();
    }
}

fn host(cpus: u32, mem_gib: u64, gpus: u32) -> Offer {
    let gpus = (0..gpus).map(|id| Gpu::named(id.to_string())).collect();
    Offer { cpus, mem: Size(mem_gib << 30), gpus, ..Offer::default() }
}

fn small_host() -> Vec<Offer> {
    vec![host(8, 16, 2)]
}

/// Each job gets another number below a million, in no order.
fn scattered(jobs: u64) -> impl Iterator<Item = u64> {
    (1..=jobs).map(|job| job * 618_033 % 1_000_003)
}

fn each_with(cluster: &Cluster, jobs: u64, line: impl Fn(u64) -> String) -> Vec<Offer> {
    submit(cluster, scattered(jobs).map(line));
    small_host()
}

fn element(index: u64) -> JobRef {
    JobRef { job: JobId(1), index: Some(index as u32) }
}

fn updated(cluster: &Cluster, jobs: u64) -> Vec<Offer> {
    submit(cluster, [format!("array=1-{jobs}")].into_iter());
    let client = client(cluster);
    let update = |(index, own): (u64, u64)| {
        let verb = JobVerb::Update(options(&format!("mem={}K", 1024 + own * 8)));
        client.control(verb, vec![element(index)], Vec::new())
    };
    for answer in Vec::from_iter((1..).zip(scattered(jobs)).map(update)) {
        assert_eq!(answer.wait().unwrap().affected, 1);
    }
    small_host()
}

fn dependants(cluster: &Cluster, jobs: u64) -> Vec<Offer> {
    submit(cluster, [format!("array=1-{jobs}")].into_iter());
    submit(cluster, (1..=jobs).map(|index| format!("after-ok={}", element(index))));
    small_host()
}

/// The elements that are timed are held until all the others have failed once.
fn delayed(cluster: &Cluster, jobs: u64) -> Vec<Offer> {
    let all = jobs + 2 * TIMED_TASKS;
    submit(cluster, [format!("array=1-{all} retries=1 retry-delay=1h")].into_iter());
    let held = Vec::from_iter((jobs + 1..=all).map(element));
    let control = |verb| client(cluster).control(verb, held.clone(), Vec::new()).wait().unwrap();
    control(JobVerb::Hold);
    let failing = Shared { exit_code: 1.into(), claimed_seconds: 60.into(), ..Shared::default() };
    let crowd = Crowd::offering(cluster, vec![host(500, 16, 0)], failing);
    until("all have failed", || crowd.tasks_run() == jobs);
    until("none runs", || cluster.json("cluster")["counts"]["running"] == 0);
    drop(crowd);
    cluster.wait_for_host("n0", "unavail");
    control(JobVerb::Release);
    small_host()
}

/// Jobs are drawn in turn from a log of parallel jobs and from one of GPU jobs, and all get the time limits
/// of the first. A few KiB of memory and a few seconds make each unlike all others.
fn mix(cluster: &Cluster, jobs: u64) -> Vec<Offer> {
    let (log, pods) =
        (std::env::var("XCE_TRACE").unwrap(), std::env::var("XCE_GPU_TRACE").unwrap());
    let log = Trace::parse(&log, &std::fs::read(&log).unwrap()).unwrap().jobs;
    let pods = alibaba::pods(Path::new(&pods));
    let mut rng = fastrand::Rng::with_seed(1);
    let line = |(number, own): (u64, u64)| {
        let (job, pod) = (rng.choice(&log).unwrap(), rng.choice(&pods).unwrap());
        let time = job.limit.unwrap_or(job.run).as_secs() + 1 + own % 100;
        let (mut size, mut mib) = (format!("tasks={}", job.cpus), 1024);
        if number % 2 == 0 {
            (size, mib) = (format!("cpus={}", pod.cpu_milli.div_ceil(1000).max(1)), pod.memory_mib);
            if pod.num_gpu > 0 {
                size += &format!(" gpus={}", f64::from(pod.num_gpu * pod.gpu_milli) / 1000.0);
            }
        }
        format!("{size} time={time}s mem={}K", mib * 1024 + 1 + own / 100)
    };
    submit(cluster, (0..).zip(scattered(jobs)).map(line));
    [vec![host(128, 768, 8); 2], vec![host(64, 256, 2); 2], vec![host(32, 128, 0); 4]].concat()
}

/// Milliseconds for each job: to make it wait, and to start and end it while the others wait.
fn cost(fill: Fill, settings: &str, jobs: u64, timed: u64) -> f64 {
    let cluster = Cluster::without_workers(settings);
    let pid = cluster.controller().pid();
    let (before, offers) = (cpu_ms(pid), fill(&cluster, jobs));
    let behaviour = Shared {
        claimed_seconds: 60.into(),
        longest_micros: LONGEST_TASK_MICROS.into(),
        ..Shared::default()
    };
    let crowd = Crowd::offering(&cluster, offers, behaviour);
    // The hosts' arrival and the snapshot that follows the submissions cost time for every waiting job.
    until("the first have run", || crowd.tasks_run() >= timed / 4);
    let (filled, ran) = (cpu_ms(pid), crowd.first_members.load(Relaxed));
    until("enough have run", || crowd.first_members.load(Relaxed) >= ran + timed);
    let running = (cpu_ms(pid) - filled) / (crowd.first_members.load(Relaxed) - ran) as f64;
    (filled - before) / jobs as f64 + running
}

pub fn run() {
    let responsive = "[[queue]]\nname = 'q'\npolicy = 'responsive'\nfair_share = true";
    let preempting = "[[queue]]\nname = 'q'\npreempt = 'requeue'";
    let limited = "[[queue]]\nname = 'q'\nmax_running_per_user = 2";
    let own_mem: Fill = |it, jobs| each_with(it, jobs, |own| format!("mem={}K", 1024 + own * 8));
    let mut rows: Vec<(&str, u64, &str, Fill)> = vec![
        ("alike", 10_000, "", |it, jobs| each_with(it, jobs, |_| "cpus=2".into())),
        ("mem", 10_000, "", own_mem),
        ("time", 10_000, "", |it, jobs| {
            each_with(it, jobs, |own| format!("cpus=3 time={}s", 60 + own))
        }),
        ("priority", 10_000, "", |it, jobs| {
            each_with(it, jobs, |own| format!("cpus=3 priority=-{own}"))
        }),
        ("gpus", 10_000, "", |it, jobs| {
            each_with(it, jobs, |own| format!("gpus=1 mem={}K", 1024 + own * 8))
        }),
        ("parallel", 10_000, "", |it, jobs| {
            each_with(it, jobs, |own| format!("tasks=3 time={}s", 60 + own))
        }),
        ("updated", 1000, "", updated),
        ("dependants", 1000, "", dependants),
        ("delayed", 20_000, "", delayed),
        ("preempting", 10_000, preempting, own_mem),
        ("limited", 10_000, limited, own_mem),
    ];
    match ["XCE_TRACE", "XCE_GPU_TRACE"].iter().all(|name| std::env::var_os(name).is_some()) {
        true => rows.extend([
            ("mix", 10_000, "", mix as Fill),
            ("mix-responsive", 10_000, responsive, mix),
        ]),
        false => println!("No mix is drawn, as XCE_TRACE or XCE_GPU_TRACE is not set"),
    }
    println!(
        "The controller's CPU time for each job, ms\n  {:<16}{:>8}{:>8}{:>9}{:>7}",
        "jobs", "N", "at N", "at 10 N", "ratio"
    );
    let is_any_named = rows.iter().any(|(name, ..)| is_wanted(name));
    for (name, jobs, settings, fill) in
        rows.into_iter().filter(|(name, ..)| !is_any_named || is_wanted(name))
    {
        let timed = TIMED_TASKS.min(jobs / 2);
        let [small, large] = [jobs, 10 * jobs].map(|jobs| cost(fill, settings, jobs, timed));
        println!("  {name:<16}{jobs:>8}{small:>8.2}{large:>9.2}{:>7.2}", large / small);
    }
}
