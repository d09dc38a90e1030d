//! The same work on XCE, on the bare kernel, and on the schedulers that people use today. Rounds are
//! interleaved, and each checks that all of its work was done.

#[path = "../common/mod.rs"]
mod common;
mod hyperqueue;
mod nomad;
mod slurm;
mod xce;

use std::path::{Path, PathBuf};
use std::time::Duration;

use common::harness::{Cluster, Ran};
use common::load::spawn_loop;
use common::{is_wanted, percentile, seconds, spread};
use hyperqueue::HyperQueue;
use nomad::Nomad;
use slurm::Slurm;
use xce::Xce;

const ROUNDS: usize = 5;
const TASKS: u32 = 10_000;
const HOPS: u32 = 200;
const CALLS: usize = 40;
/// Long enough for every thread to have gone to sleep.
const IDLE: Duration = Duration::from_millis(100);

/// Each returns once its work is done, and gives the seconds that count.
trait Scheduler {
    fn name(&self) -> &'static str;

    /// A slow one is given no larger an array than this.
    fn most_tasks(&self) -> u32 {
        u32::MAX
    }

    /// Nor is it timed more often than this in a round.
    fn most_calls(&self) -> usize {
        CALLS
    }

    fn array(&self, tasks: u32) -> f64;

    /// Submits one job, and waits for it.
    fn run(&self) -> f64;

    /// Submits one job that will not start.
    fn submit(&self) -> f64;

    fn has_dependencies(&self) -> bool {
        true
    }

    /// Submits jobs that each wait for the one before, and waits for the last.
    fn chain(&self, hops: u32) -> f64;
}

fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|it| it.join(name))
        .find(|it| it.is_file())
}

/// Waits until tasks have added this many empty lines to a file.
fn await_size(file: &Path, lines: u32) {
    while file.metadata().map_or(0, |it| it.len()) < lines.into() {
        std::thread::sleep(Duration::from_millis(5));
    }
}

type Side<'a> = (&'a str, Box<dyn Fn() -> f64 + 'a>);

/// Ratios are to the first side, round by round.
fn compare(title: &str, decimals: usize, sides: Vec<Side>) {
    compare_in(ROUNDS, title, decimals, sides);
}

fn compare_in(rounds: usize, title: &str, decimals: usize, sides: Vec<Side>) {
    let mut samples = vec![Vec::new(); sides.len()];
    for _ in 0..rounds {
        sides.iter().zip(&mut samples).for_each(|((_, measure), own)| own.push(measure()));
    }
    println!("{title}; and the ratio to {}", sides[0].0);
    for ((name, _), own) in sides.iter().zip(&samples) {
        let ratios: Vec<_> = own.iter().zip(&samples[0]).map(|(own, first)| own / first).collect();
        println!("  {name:<34}{:<28}{}", spread(own, decimals), spread(&ratios, 3));
    }
}

fn schedulers(slots: u32) -> Vec<Box<dyn Scheduler>> {
    let mut all: Vec<Box<dyn Scheduler>> = vec![Box::new(Xce::lone(slots))];
    all.extend(HyperQueue::start(slots).map(|it| Box::new(it) as _));
    all.extend(Slurm::find(slots).map(|it| Box::new(it) as _));
    all.extend(Nomad::start(slots).map(|it| Box::new(it) as _));
    all
}

fn each<'a>(
    all: &'a [Box<dyn Scheduler>],
    measure: &'a dyn Fn(&dyn Scheduler) -> f64,
) -> Vec<Side<'a>> {
    all.iter().map(|it| (it.name(), Box::new(move || measure(&**it)) as _)).collect()
}

fn rate<'a>(name: &'a str, tasks: u32, seconds: impl Fn() -> f64 + 'a) -> Side<'a> {
    (name, Box::new(move || f64::from(tasks) / seconds()))
}

fn bare(folder: &Cluster, slots: u32, tasks: u32) -> Side<'_> {
    rate("posix_spawn loop", tasks, move || {
        seconds(|| spawn_loop(&folder.command(""), slots, tasks))
    })
}

fn arrays(slots: u32, tasks: u32) {
    let (folder, all) = (Cluster::unstarted(""), schedulers(slots));
    let line = format!("seq {tasks} | xargs -n 1 -P {slots} /bin/true");
    let xargs = || seconds(|| drop(Ran::of(folder.command("sh").args(["-c", &line])).ok()));
    let mut sides = vec![bare(&folder, slots, tasks), rate("xargs -P", tasks, xargs)];
    for scheduler in &all {
        let tasks = tasks.min(scheduler.most_tasks());
        sides.push(rate(scheduler.name(), tasks, move || scheduler.array(tasks)));
    }
    compare(&format!("An array of {tasks} /bin/true on {slots} slots, tasks/s"), 0, sides);
}

fn harder_ways(tasks: u32) {
    let (folder, lone, slow, trio) =
        (Cluster::unstarted(""), Xce::lone(2), Xce::on_slow_disk(2), Xce::replicated(2));
    let sides = vec![
        bare(&folder, 2, tasks),
        rate("an array, 5 ms more for each sync", tasks, || slow.array(tasks)),
        rate("an array, three controllers", tasks, || trio.array(tasks)),
        rate("separate jobs, from C", tasks, || lone.separate_jobs(tasks)),
    ];
    compare(&format!("{tasks} /bin/true on 2 slots, tasks/s"), 0, sides);
}

fn median_ms(
    scheduler: &dyn Scheduler,
    count: usize,
    pause: Duration,
    work: impl Fn() -> f64,
) -> f64 {
    let timed = |_| {
        std::thread::sleep(pause);
        1e3 * work()
    };
    percentile(&Vec::from_iter((0..count.min(scheduler.most_calls())).map(timed)), 0.5)
}

fn latencies() {
    let all = schedulers(2);
    for (title, count, pause) in
        [("idle", CALLS / 4, IDLE), ("back to back", CALLS, Duration::ZERO)]
    {
        let run = |it: &dyn Scheduler| median_ms(it, count, pause, || it.run());
        compare(&format!("Running one job, {title}, p50 in ms"), 2, each(&all, &run));
    }
    let submit = |it: &dyn Scheduler| median_ms(it, CALLS, Duration::ZERO, || it.submit());
    compare("Submitting one job, p50 in ms", 2, each(&all, &submit));
}

fn chains(hops: u32) {
    let chain = |it: &dyn Scheduler| 1e3 * it.chain(hops) / f64::from(hops);
    let mut all = schedulers(2);
    all.retain(|it| it.has_dependencies());
    compare(&format!("A chain of {hops} dependent jobs, ms a hop"), 2, each(&all, &chain));
}

fn main() {
    if slurm::has_run_again_beside_slurm() {
        return;
    }
    common::begin(ROUNDS);
    for (peer, program) in [("HyperQueue", "hq"), ("Nomad", "nomad")] {
        if find_program(program).is_none() {
            println!("{peer} is left out, as there is no {program} on PATH");
        }
    }
    let parts: [(&str, &dyn Fn()); 6] = [
        ("array", &|| [2, 16].into_iter().for_each(|slots| arrays(slots, TASKS))),
        ("small-array", &|| [2, 16].into_iter().for_each(|slots| arrays(slots, TASKS / 10))),
        ("harder", &|| [TASKS, TASKS / 10].into_iter().for_each(harder_ways)),
        ("latency", &latencies),
        ("chain", &|| [HOPS, HOPS / 10].into_iter().for_each(chains)),
        ("growing", &|| Slurm::find(8).iter().for_each(Slurm::beside_provisioned_workers)),
    ];
    parts.into_iter().filter(|(name, _)| is_wanted(name)).for_each(|(_, part)| part());
}
