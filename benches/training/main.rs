//! Long training jobs: how soon one runs again, whether PyTorch comes through faults unchanged, and
//! the goodput over a year of real faults.
//!
//! `pytorch` needs `TORCH_PYTHON`, the path of a Python that has PyTorch. `trace` needs `FAULT_TRACE`,
//! the path of the InfiniteHBD trace.

#[path = "../common/mod.rs"]
mod common;
mod trace;

use std::time::Duration;

use common::harness::{Cluster, Daemon, Ran, signal, until};
use common::{is_wanted, seconds, spread};
use rustix::process::Signal;

const ROUNDS: usize = 5;
const HOSTS: usize = 8;
const WAIT: &str = "--host-lost-after 5s";

fn main() {
    common::begin(ROUNDS);
    if is_wanted("restart") {
        for (title, is_declared) in [("silent host, 5 s wait", false), ("host down", true)] {
            let times = Vec::from_iter((0..ROUNDS).map(|round| restart(round, is_declared)));
            println!("{title}: new processes on {HOSTS} hosts after {} s", spread(&times, 2));
        }
    }
    if let Some(python) = input("pytorch", "TORCH_PYTHON") {
        pytorch(&python);
    }
    if let Some(path) = input("trace", "FAULT_TRACE") {
        trace::report(&path);
    }
}

fn input(part: &str, variable: &str) -> Option<String> {
    let value = std::env::var(variable).ok();
    if is_wanted(part) && value.is_none() {
        println!("{part}: skipped, as {variable} is not set");
    }
    value.filter(|_| is_wanted(part))
}

struct Site {
    workers: Vec<Daemon>,
    cluster: Cluster,
}

impl Site {
    /// One host more than the job needs.
    fn for_job_on(hosts: usize) -> Self {
        let cluster = Cluster::without_workers("");
        let start =
            |number| cluster.worker(&format!("n{number}"), "--cpus 1 --label address=127.0.0.1");
        Self { workers: (0..=hosts).map(start).collect(), cluster }
    }

    /// Each task notes its host's number and its pid, and then becomes the program.
    fn submit(&self, options: &str, program: &str) -> u64 {
        let task =
            format!("echo ${{XCE_HOST#n}} $$ > $XCE_JOB_ID.$XCE_ATTEMPT.$RANK; exec {program}");
        self.cluster.submit(options, &format!("xcectl tasks -- sh -c '{task}'"))
    }

    /// Waits for a task to start, and returns its host's number and its pid.
    fn task(&self, id: u64, attempt: u32, rank: usize) -> (usize, u32) {
        let line = &self.cluster.wait_for_lines(&format!("{id}.{attempt}.{rank}"), 1)[0];
        let (host, pid) = line.split_once(' ').unwrap();
        (host.parse().unwrap(), pid.parse().unwrap())
    }

    /// As after a loss of power, the task is gone and the worker's connection stays open.
    fn kill_host(&self, (host, pid): (usize, u32)) {
        self.workers[host].signal(Signal::STOP);
        signal(pid, Signal::KILL);
    }
}

fn restart(round: usize, is_declared: bool) -> f64 {
    let site = Site::for_job_on(HOSTS);
    let id = site.submit(&format!("--nodes {HOSTS} {WAIT}"), "sleep 600");
    let tasks = Vec::from_iter((0..HOSTS).map(|rank| site.task(id, 1, rank)));
    // The rounds strike at different moments between two renewals of the lease, and at different ranks.
    std::thread::sleep(
        Duration::from_secs(1) + Duration::from_secs(1) * round as u32 / ROUNDS as u32,
    );
    let victim = tasks[round % HOSTS];
    seconds(|| {
        site.kill_host(victim);
        if is_declared {
            site.cluster.ok(&format!("host down n{}", victim.0));
        }
        for rank in 0..HOSTS {
            site.task(id, 2, rank);
        }
    })
}

fn pytorch(python: &str) {
    let site = Site::for_job_on(2);
    let cluster = &site.cluster;
    let program = format!("{python} {}/examples/pytorch/train.py 3000", env!("CARGO_MANIFEST_DIR"));
    let submit = |name: &str| {
        let options =
            format!("--nodes 2 {WAIT} --stall-after 30s --checkpoint-dir {name} -o {name}.log");
        site.submit(&options, &program)
    };
    cluster.done(submit("calm"));

    let id = submit("rough");
    let saves_in = |attempt: usize| {
        let log = cluster.read("rough.log");
        log.split("training on").nth(attempt).map_or(0, |part| part.matches("saved").count())
    };
    until("the first attempt has saved", || saves_in(1) >= 3);
    site.kill_host(site.task(id, 1, 1));
    until("the second attempt has saved", || saves_in(2) >= 3);
    signal(site.task(id, 2, 1).1, Signal::STOP);
    until("the third attempt has saved", || saves_in(3) >= 1);
    let job = cluster.done(id);
    for attempt in job["attempts"].as_array().unwrap() {
        println!("attempt {}: {}", attempt["attempt"], attempt["reason"]["text"]);
    }
    let compare = "import torch; a, b = (torch.load(f'{run}/model.pt') for run in ['calm', 'rough']); \
                   print(a['step'] == b['step'] and all(torch.equal(a['model'][k], b['model'][k]) for k in a['model']))";
    let is_same = Ran::of(cluster.command(python).args(["-c", compare])).ok().trim() == "True";
    assert!(is_same, "the weights differ from those of the undisturbed run");
    println!("the weights equal those of the undisturbed run, bit for bit");
}
