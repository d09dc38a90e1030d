//! Taking measurements, and summing them up.

#![allow(dead_code, reason = "no benchmark uses all of it")]

pub mod alibaba;
#[path = "../../tests/cluster/harness/mod.rs"]
#[allow(unused_imports, reason = "the tests use the rest")]
pub mod harness;
pub mod load;

use std::process::Command;

use harness::{Cluster, Ran};
use xceclient::{Client, Settings};

/// Call it first, before any thread is started.
pub fn begin(rounds: usize) {
    // SAFETY: no other thread exists yet. The usual folder may be in memory, where a sync is free.
    unsafe { std::env::set_var("TMPDIR", env!("CARGO_TARGET_TMPDIR")) };
    let cores = std::thread::available_parallelism().unwrap();
    println!("{cores} cores; medians of {rounds} rounds, with their ranges");
}

pub fn client(cluster: &Cluster) -> Client {
    Client::new(Settings { access: Some(cluster.admin_access()), ..Settings::default() }).unwrap()
}

/// The seconds that a command takes to succeed, and what it prints.
pub fn time(command: &mut Command) -> (f64, String) {
    let mut output = String::new();
    (seconds(|| output = Ran::of(command).ok()), output)
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let started = std::time::Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// The value that this share of `samples` does not exceed.
pub fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The median, and the range in brackets.
pub fn spread(samples: &[f64], decimals: usize) -> String {
    let [median, least, most] = [0.5, 0.0, 1.0].map(|share| percentile(samples, share));
    format!("{median:.decimals$} ({least:.decimals$} to {most:.decimals$})")
}

/// Whether a part was named on the command line, or none was.
pub fn is_wanted(part: &str) -> bool {
    let mut named =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).peekable();
    named.peek().is_none() || named.any(|name| name == part)
}
