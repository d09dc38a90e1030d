//! How much memory `--mem auto:MAX` wastes on the traces that `XCE_MEMORY_TRACES` names, beside the
//! users' own requests. `docs/performance.md` has the method.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::path::Path;

use xce_model::job::{AutoMem, Peaks};
use xce_model::units::Size;

const TASKS_AT_A_TIME: usize = 16;

/// A row of a trace: `submit_ms,kind,requested_bytes,peak_bytes,run_ms`.
type Task = (u64, String, u64, u64, u64);

#[derive(Default)]
struct Totals {
    /// Memory that was held and not used, in byte-milliseconds.
    waste: f64,
    waste_as_requested: f64,
    reruns: usize,
}

fn read(path: &Path) -> Vec<Task> {
    let mut reader = csv::Reader::from_path(path).unwrap();
    let mut tasks: Vec<Task> = reader.deserialize().map(Result::unwrap).collect();
    tasks.sort_by_key(|(submitted, ..)| *submitted);
    tasks
}

fn replay(tasks: &[Task]) -> Totals {
    let (mut totals, mut now) = (Totals::default(), 0);
    let mut peaks = BTreeMap::<&str, Peaks>::new();
    let mut running = BinaryHeap::<Reverse<(u64, usize)>>::new();
    for (number, (_, kind, requested, peak, run_ms)) in tasks.iter().enumerate() {
        while let Some(&Reverse((end, ended))) = running.peek()
            && (running.len() == TASKS_AT_A_TIME || end <= now)
        {
            running.pop();
            now = end;
            let (_, kind, _, peak, _) = &tasks[ended];
            peaks.entry(kind).or_default().note(Size(*peak));
        }
        let over_the_run = |bytes: u64| bytes as f64 * *run_ms as f64;
        let auto = AutoMem { most: Some(Size(*requested)), ..AutoMem::default() };
        let estimate = peaks.get(kind.as_str()).and_then(Peaks::estimate);
        let (mut held, mut end) = (auto.request(estimate, Size(*requested)), now + run_ms);
        if held.0 < *peak.min(requested) {
            totals.waste += over_the_run(held.0);
            totals.reruns += 1;
            (held, end) = (auto.after_running_out(held, None), end + run_ms);
        }
        totals.waste += over_the_run(held.0.saturating_sub(*peak));
        totals.waste_as_requested += over_the_run(requested.saturating_sub(*peak));
        running.push(Reverse((end, number)));
    }
    totals
}

fn main() {
    let Some(paths) = std::env::var_os("XCE_MEMORY_TRACES") else {
        return println!(
            "Set XCE_MEMORY_TRACES to traces of tasks' memory, with colons between them."
        );
    };
    let show = |name: &str, waste: f64, reruns: f64| {
        println!(
            "{name:24} {waste:.3} of the requests' waste, {:.2}% of tasks run again",
            100.0 * reruns
        );
    };
    let (mut wastes, mut reruns, mut count) = (0.0, 0.0, 0.0);
    for path in std::env::split_paths(&paths) {
        let tasks = read(&path);
        let totals = replay(&tasks);
        let waste = totals.waste / totals.waste_as_requested;
        let share_rerun = totals.reruns as f64 / tasks.len() as f64;
        show(&path.file_stem().unwrap_or_default().to_string_lossy(), waste, share_rerun);
        (wastes, reruns, count) = (wastes + waste, reruns + share_rerun, count + 1.0);
    }
    show("mean", wastes / count, reruns / count);
}
