use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;

use super::{Defect, Simulation, Summary};

const QUICK_SEEDS: Range<u64> = 0..40;
/// A seed in which a job is frozen by a lease of its own, which few are.
const OWN_LEASE_SEED: u64 = 64;

fn run(seed: u64, defect: Option<Defect>) -> Result<Summary, String> {
    catch_unwind(|| Simulation::new(seed, defect).run()).unwrap_or(Err("it panicked".into()))
}

/// `N` or `FIRST..END`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("XCE_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("XCE_SEEDS is N or FIRST..END");
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn every_seed_keeps_the_promises() {
    let (mut totals, mut failures) = (BTreeMap::new(), Vec::new());
    let rare = chosen_seeds().is_none().then_some(OWN_LEASE_SEED);
    for seed in chosen_seeds().unwrap_or(QUICK_SEEDS).chain(rare) {
        match run(seed, None) {
            Ok(Summary { counts, .. }) => {
                for (what, count) in counts {
                    *totals.entry(what).or_insert(0) += count;
                }
            }
            Err(violation) => failures.push(format!("seed {seed}: {violation}")),
        }
    }
    println!("{totals:?}");
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
    for what in [
        "attempts",
        "attempts with GPUs",
        "attempts of parallel jobs",
        "start delays checked",
        "snapshots fetched",
        "controllers added",
        "controllers removed",
        "recoveries",
        "jobs frozen",
        "jobs frozen by their own leases",
        "hosts fenced",
        "cluster levels raised",
        "values of a later level",
    ] {
        assert!(totals.contains_key(what) || chosen_seeds().is_some(), "no seed got to {what}");
    }
}

#[test]
fn a_seed_replays_its_run_exactly() {
    let runs = || [0, 1].map(|seed| run(seed, None));
    let (first, second) = (runs(), runs());
    assert_eq!(first, second);
    assert_ne!(first[0], first[1]);
}

#[test]
fn planted_defects_are_caught() {
    for (defect, symptom) in [
        (Defect::AcknowledgeBeforeSync, "replicas disagree"),
        (Defect::IgnoreFence, "obeyed a deposed leader"),
        (Defect::IgnoreLease, "a stale read"),
        (Defect::NeverFreeze, "run at once"),
        (Defect::IgnoreOwnLease, "run at once"),
        (Defect::ForgetKeys, "one submission made the jobs"),
    ] {
        let is_caught = |seed| run(seed, Some(defect)).is_err_and(|found| found.contains(symptom));
        let seed = (0..500).find(|&seed| is_caught(seed));
        println!("{defect:?}: seed {seed:?}");
        assert!(seed.is_some(), "{defect:?} went unnoticed");
    }
}
