//! Dependencies between jobs. A job can only depend on older ones, so there are no cycles.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Condition, Environment, Exit, Reason};
use xce_model::limits::DEPENDENCY_BYTES;
use xce_model::scheduler_interface::{Demand, DemandId};
use xce_model::units::Size;
use xce_model::{IndexSet, JobId, JobRef};

use super::elements::{ElementResults, Status};
use super::job::{Awaited, DependencyEdge, Job, UnmetDependency};
use super::table::Jobs;
use crate::state::digest::Digest;

/// What the leader looked up in history for a command, since applying one never reads history.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FromHistory {
    /// The evicted jobs that the command names. The value is `None` if history lacks the job too.
    pub jobs: BTreeMap<JobId, Option<EvictedJob>>,
    /// The whole records of the evicted jobs that the command requeues.
    pub revived: BTreeMap<JobId, Arc<Job>>,
    pub environments: BTreeMap<Digest, Arc<Environment>>,
}

/// As much of an evicted job as a dependency or a refusal needs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EvictedJob {
    pub user: String,
    pub results: ElementResults,
}

/// Elements with a dependency that can no longer be met. The caller must end those that still wait.
pub struct Unsatisfiable {
    pub job: JobId,
    pub elements: IndexSet,
    pub reason: Reason,
}

/// The elements that one dependency holds back, split into those that may now go on and those that
/// never will.
#[derive(Default)]
struct DependencyCheck {
    met: IndexSet,
    impossible: IndexSet,
}

fn check_dependency(wait: &UnmetDependency, target: &ElementResults) -> DependencyCheck {
    if wait.condition == Condition::Each {
        let unsuccessful = target.with_any([Status::Failed, Status::Cancelled]);
        return DependencyCheck {
            met: &wait.elements & &*target.with(Status::Done),
            impossible: &wait.elements & unsuccessful,
        };
    }
    if wait.condition == Condition::Start {
        let waiting = target.with_any(Status::WAITING.into_iter().chain([Status::Prefetched]));
        let has_started =
            wait.on.index.map_or(waiting.is_empty(), |index| !waiting.contains(index));
        let met = if has_started { wait.elements.clone() } else { IndexSet::new() };
        return DependencyCheck { met, ..DependencyCheck::default() };
    }
    let state = match wait.on.index {
        Some(index) => target.status(index).map(Status::shown),
        None => Some(target.counts().overall()),
    };
    let Some(state) = state.filter(|state| state.has_ended()) else {
        return DependencyCheck::default();
    };
    let done = state == Status::Done.shown();
    let post_exec_failed = || {
        target.completions().any(|(completion, elements)| {
            completion.post_exec.is_some_and(|exit| exit != Exit::Code(0))
                && wait.on.index.is_none_or(|index| elements.contains(index))
        })
    };
    let met = match wait.condition {
        Condition::Any | Condition::Start => true,
        Condition::Fail => !done,
        Condition::Post => done && !post_exec_failed(),
        Condition::Ok | Condition::Each => done,
    };
    match met {
        true => DependencyCheck { met: wait.elements.clone(), ..DependencyCheck::default() },
        false => {
            DependencyCheck { impossible: wait.elements.clone(), ..DependencyCheck::default() }
        }
    }
}

/// The most memory that a job's waits can take for these of its elements. Each dependency keeps its
/// own copy of the indexes, and the copy of an `--after-each` can fragment to a bit for each.
pub fn bytes_of_waits(job: &Job, elements: &IndexSet) -> u64 {
    let copy = elements.serialized_size() as u64;
    let bytes = |(condition, _)| match condition {
        Condition::Each => copy.max(elements.len() / 8),
        _ => copy,
    };
    job.spec.options.dependencies().map(bytes).sum()
}

pub fn check_bytes_of_waits(bytes: u64) -> Result<(), Fault> {
    if bytes <= DEPENDENCY_BYTES {
        return Ok(());
    }
    Err(FaultKind::Invalid.because(format!(
        "the dependencies would take {}, and the limit is {}; use fewer dependencies or plainer \
         indexes, or depend on one job that waits for all the others",
        Size(bytes),
        Size(DEPENDENCY_BYTES)
    )))
}

/// The waits that the elements have for those of the job's dependencies that `counts` picks.
fn waits_on(
    job: &Job,
    elements: &IndexSet,
    counts: impl Fn(JobId) -> bool,
) -> Vec<UnmetDependency> {
    if elements.is_empty() {
        return Vec::new();
    }
    let picked = job.spec.options.dependencies().filter(|(_, on)| counts(on.job));
    picked
        .map(|(condition, on)| UnmetDependency { condition, on, elements: elements.clone() })
        .collect()
}

impl Jobs {
    /// A job's results, from memory or from what the leader looked up.
    pub fn results<'a>(
        &'a self,
        id: JobId,
        from_history: &'a FromHistory,
    ) -> Result<&'a ElementResults, Fault> {
        match (self.get(id), from_history.jobs.get(&id)) {
            (Some(job), _) => Ok(&job.results),
            (None, Some(Some(evicted))) => Ok(&evicted.results),
            (None, None) if (1..=self.table().last_id().0).contains(&id.0) => {
                Err(FaultKind::Again.because(format!("job {id} has just moved to history")))
            }
            (None, _) => Err(super::lookup::no_such_job(id.into())),
        }
    }

    /// The dependencies that the job's options put on the given elements.
    pub fn waits_for(
        &self,
        job: &Job,
        elements: &IndexSet,
        from_history: &FromHistory,
    ) -> Result<Vec<UnmetDependency>, Fault> {
        let check = |(condition, on): (Condition, JobRef)| {
            let target = self.results(on.job, from_history)?;
            super::lookup::check_element(target, on)?;
            if condition == Condition::Each {
                let whole_array = target.is_array() && on.index.is_none();
                let theirs = if whole_array { target.shown_as(&[]) } else { IndexSet::new() };
                if let Some(index) = (elements - theirs).min() {
                    let text =
                        format!("--after-each: job {on} has no element {index} to pair with");
                    return Err(FaultKind::Invalid.because(text));
                }
            }
            Ok(UnmetDependency { condition, on, elements: elements.clone() })
        };
        job.spec.options.dependencies().map(check).collect()
    }

    /// The waits for elements that have run before. Only the dependencies that are live again count,
    /// since the others were met once.
    pub fn waits_for_rerun(&self, job: &Job, elements: &IndexSet) -> Vec<UnmetDependency> {
        waits_on(job, elements, |on| self.get(on).is_some_and(|it| !it.results.has_ended()))
    }

    /// Makes the waiting dependants of requeued jobs wait for them again. A dependency that has been
    /// met leaves no edge, so this looks through all the later jobs.
    pub fn renew_waits_on(
        &mut self,
        requeued: &BTreeSet<JobId>,
        from_history: &FromHistory,
    ) -> Vec<Unsatisfiable> {
        let Some(&oldest) = requeued.first() else { return Vec::new() };
        let is_requeued = |(_, on): &(Condition, JobRef)| requeued.contains(&on.job);
        let later = self.table().by_id().range(oldest..).map(|(_, job)| job);
        let dependants = Vec::from_iter(
            later.filter(|job| job.spec.options.dependencies().any(|it| is_requeued(&it))).cloned(),
        );
        let mut unsatisfiable = Vec::new();
        for job in dependants {
            let elements = job.results.with_any(Status::WAITING);
            if elements.is_empty() {
                continue;
            }
            let waits = waits_on(&job, &elements, |on| requeued.contains(&on));
            let ready = job.results.with_any([Status::Ready]);
            self.edit(job.id).results.set(&ready, Status::Blocked);
            unsatisfiable.extend(self.add_waits(job.id, waits, from_history));
        }
        unsatisfiable
    }

    pub fn is_met(&self, wait: &UnmetDependency, from_history: &FromHistory) -> bool {
        let target = self.results(wait.on.job, from_history);
        target.is_ok_and(|target| check_dependency(wait, target).met == wait.elements)
    }

    /// Checks all of a job's dependencies, which is needed when they are new.
    pub fn review_waits(&mut self, id: JobId, from_history: &FromHistory) -> Vec<Unsatisfiable> {
        let checks = self[id].waits.iter().enumerate().filter_map(|(position, wait)| {
            Some((position, check_dependency(wait, self.results(wait.on.job, from_history).ok()?)))
        });
        self.act_on(id, checks.collect())
    }

    /// If exactly one job waits for `on`, and for nothing else, the demand that it will have once
    /// `on` succeeds, and the index of its only element.
    pub fn sole_dependant(&self, on: JobId) -> Option<(Demand, u32)> {
        let mut edges = self.edges(on, Awaited::Element(0)..=Awaited::End);
        let (Some(only), None) = (edges.next(), edges.next()) else { return None };
        let job = self.get(only.dependant)?;
        let is_plain = |job: &Job| job.results.counts().total() == 1 && !job.is_parallel();
        let index = job.results.with(Status::Blocked).min()?;
        let is_next = matches!(&job.waits[..], [wait] if wait.condition != Condition::Fail);
        (is_next
            && job.spec.options.other_queues().is_none()
            && job.variant_of(index) == 0
            && is_plain(job)
            && is_plain(self.get(on)?))
        .then(|| {
            (
                Demand {
                    id: DemandId { job: job.id, variant: 0 },
                    shape: job.shape(0).into(),
                    count: 1,
                    submitted_at: job.submitted_at,
                    run_time_estimate: None,
                },
                index,
            )
        })
    }

    fn edges(
        &self,
        on: JobId,
        awaited: RangeInclusive<Awaited>,
    ) -> impl Iterator<Item = &DependencyEdge> {
        let edge = |awaited, dependant| DependencyEdge { on, awaited, dependant: JobId(dependant) };
        self.dependants.range(edge(*awaited.start(), 0)..=edge(*awaited.end(), u64::MAX))
    }

    /// The dependants that must hear of a change to these elements of the target, and then those that must
    /// hear of its end. Each group is in the order of ids.
    fn dependants_to_inform(&self, target: &Job, changed: &IndexSet) -> Vec<JobId> {
        let awaiting = |first, last| self.edges(target.id, first..=last).map(|edge| edge.dependant);
        let of_elements = |first, last| awaiting(Awaited::Element(first), Awaited::Element(last));
        if awaiting(Awaited::Element(0), Awaited::End).next().is_none() {
            return Vec::new();
        }
        let mut dependants = Vec::from_iter(awaiting(Awaited::AnyElement, Awaited::AnyElement));
        if !target.results.is_array() {
            dependants.extend(of_elements(0, u32::MAX));
        } else if of_elements(0, u32::MAX).next().is_some() {
            dependants.extend(changed.iter().flat_map(|index| of_elements(index, index)));
        }
        dependants.sort_unstable();
        dependants.dedup();
        if target.ended_at.is_some() {
            dependants.extend(awaiting(Awaited::End, Awaited::End));
        }
        dependants
    }

    /// `changed` are the elements of an array that have been given a status since the last call.
    pub fn inform_dependants(&mut self, target: &Job, changed: &IndexSet) -> Vec<Unsatisfiable> {
        let mut unsatisfiable = Vec::new();
        for dependant in self.dependants_to_inform(target, changed) {
            let waits = self[dependant].waits.iter().enumerate();
            let on_target = waits.filter(|(_, wait)| wait.on.job == target.id);
            let checks = on_target
                .map(|(position, wait)| (position, check_dependency(wait, &target.results)));
            unsatisfiable.extend(self.act_on(dependant, checks.collect()));
        }
        unsatisfiable
    }

    /// Releases the elements whose dependencies are met, and returns those that can never start.
    /// `checks` are by rising position in the job's waits.
    fn act_on(
        &mut self,
        id: JobId,
        mut checks: Vec<(usize, DependencyCheck)>,
    ) -> Vec<Unsatisfiable> {
        checks.retain(|(_, check)| !check.met.is_empty() || !check.impossible.is_empty());
        let (mut spent, mut unsatisfiable) = (Vec::new(), Vec::new());
        for (position, DependencyCheck { met, impossible }) in checks.into_iter().rev() {
            let job = self.edit(id);
            let wait = &mut job.waits[position];
            wait.elements -= met | &impossible;
            let text =
                format!("--{} {} can no longer be met", wait.condition.option_name(), wait.on);
            if wait.elements.is_empty() {
                spent.push(DependencyEdge::new(id, &job.waits.remove(position)));
            }
            if !impossible.is_empty() {
                let reason = Reason::new("dependency_failed", text);
                unsatisfiable.push(Unsatisfiable { job: id, elements: impossible, reason });
            }
        }
        for edge in spent {
            if !DependencyEdge::all_of(&self[id]).any(|other| other == edge) {
                self.dependants.remove(&edge);
            }
        }
        unsatisfiable
    }

    pub fn add_waits(
        &mut self,
        id: JobId,
        waits: Vec<UnmetDependency>,
        from_history: &FromHistory,
    ) -> Vec<Unsatisfiable> {
        self.dependants.extend(waits.iter().map(|wait| DependencyEdge::new(id, wait)));
        let known = &mut self.edit(id).waits;
        let mut positions =
            BTreeMap::from_iter(known.iter().map(|it| (it.condition, it.on)).zip(0..));
        for wait in waits {
            match *positions.entry((wait.condition, wait.on)).or_insert(known.len()) {
                position if position < known.len() => known[position].elements |= wait.elements,
                _ => known.push(wait),
            }
        }
        self.review_waits(id, from_history)
    }
}
