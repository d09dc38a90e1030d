//! Dependencies between jobs. A job can only depend on older ones, so there are no cycles.

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Condition, Exit, Reason};
use xce_model::schedule::{Demand, DemandId};
use xce_model::{IndexSet, JobId, JobRef};

use super::job::Wait;
use super::{Job, Recalled, Results, State, Status};

/// One job waits for another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    on: JobId,
    /// Otherwise it must hear of every element's end. Those come first in the order.
    whole_job: bool,
    dependant: JobId,
}

impl Edge {
    fn new(dependant: JobId, wait: &Wait) -> Self {
        let whole_job = wait.on.index.is_none() && wait.condition != Condition::Each;
        Self { on: wait.on.job, whole_job, dependant }
    }

    pub fn all_of(job: &Job) -> impl Iterator<Item = Self> {
        job.waits.iter().map(|wait| Self::new(job.id, wait))
    }
}

/// Of the elements that a wait holds back, those that may now go on and those that never will.
#[derive(Default)]
struct Judgement {
    met: IndexSet,
    impossible: IndexSet,
}

fn judge(wait: &Wait, target: &Results) -> Judgement {
    if wait.condition == Condition::Each {
        let unsuccessful = target.with_any([Status::Failed, Status::Cancelled]);
        return Judgement {
            met: &wait.elements & &*target.with(Status::Done),
            impossible: &wait.elements & unsuccessful,
        };
    }
    let state = match wait.on.index {
        Some(index) => target.status(index).map(Status::shown),
        None => Some(target.counts().overall()),
    };
    let Some(state) = state.filter(|state| state.has_ended()) else { return Judgement::default() };
    let done = state == Status::Done.shown();
    let post_exec_failed = || {
        target.verdicts().any(|(verdict, elements)| {
            verdict.post_exec.is_some_and(|exit| exit != Exit::Code(0))
                && wait.on.index.is_none_or(|index| elements.contains(index))
        })
    };
    let met = match wait.condition {
        Condition::Any => true,
        Condition::Fail => !done,
        Condition::Post => done && !post_exec_failed(),
        Condition::Ok | Condition::Each => done,
    };
    match met {
        true => Judgement { met: wait.elements.clone(), ..Judgement::default() },
        false => Judgement { impossible: wait.elements.clone(), ..Judgement::default() },
    }
}

impl State {
    /// A job's results, from memory or from what the leader looked up.
    pub(super) fn results<'a>(
        &'a self,
        id: JobId,
        recalled: &'a Recalled,
    ) -> Result<&'a Results, Fault> {
        match (self.job(id), recalled.jobs.get(&id)) {
            (Some(job), _) => Ok(&job.results),
            (None, Some(Some(remains))) => Ok(&remains.results),
            (None, None) if (1..=self.stored.last_job.0).contains(&id.0) => {
                Err(FaultKind::Again.because(format!("job {id} has just moved to history")))
            }
            (None, _) => Err(super::view::no_such_job(id.into())),
        }
    }

    /// The waits that the job's options put on these of its elements.
    pub(super) fn waits_for(
        &self,
        job: &Job,
        elements: &IndexSet,
        recalled: &Recalled,
    ) -> Result<Vec<Wait>, Fault> {
        let check = |(condition, on): (Condition, JobRef)| {
            let target = self.results(on.job, recalled)?;
            super::view::check_element(target, on)?;
            if condition == Condition::Each {
                let whole_array = target.is_array() && on.index.is_none();
                let theirs = if whole_array { target.shown_as(&[]) } else { IndexSet::new() };
                if let Some(index) = (elements - theirs).min() {
                    let text =
                        format!("--after-each: job {on} has no element {index} to pair with");
                    return Err(FaultKind::Invalid.because(text));
                }
            }
            Ok(Wait { condition, on, elements: elements.clone() })
        };
        job.spec.options.dependencies().map(check).collect()
    }

    pub(super) fn is_met(&self, wait: &Wait, recalled: &Recalled) -> bool {
        let target = self.results(wait.on.job, recalled);
        target.is_ok_and(|target| judge(wait, target).met == wait.elements)
    }

    /// Judges all of a job's waits, when they are new.
    pub(super) fn review_waits(&mut self, id: JobId, recalled: &Recalled) {
        let judgements =
            self.stored.jobs[&id].waits.iter().enumerate().filter_map(|(position, wait)| {
                Some((position, judge(wait, self.results(wait.on.job, recalled).ok()?)))
            });
        self.act_on(id, judgements.collect());
    }

    /// What the one job that waits for this one, and for no other, will ask for once it succeeds.
    pub fn heir(&self, on: JobId) -> Option<Demand> {
        let edge = |whole_job, dependant| Edge { on, whole_job, dependant };
        let mut edges = self.dependants.range(edge(false, JobId(0))..=edge(true, JobId(u64::MAX)));
        let (Some(only), None) = (edges.next(), edges.next()) else { return None };
        let job = self.job(only.dependant)?;
        let is_plain = |job: &Job| !job.results.is_array() && !job.is_parallel();
        let is_next = matches!(&job.waits[..], [wait] if wait.condition != Condition::Fail);
        (is_next && is_plain(job) && is_plain(self.job(on)?)).then(|| Demand {
            id: DemandId { job: job.id, variant: 0 },
            shape: job.shape(0).into(),
            count: 1,
            submitted_at: job.submitted_at,
            pace: None,
        })
    }

    pub(super) fn inform_dependants(&mut self, target: &Job) {
        let edge = |whole_job, dependant| Edge { on: target.id, whole_job, dependant };
        let concerned = edge(false, JobId(0))..=edge(target.ended_at.is_some(), JobId(u64::MAX));
        for edge in self.dependants.range(concerned).copied().collect::<Vec<_>>() {
            let waits = self.stored.jobs[&edge.dependant].waits.iter().enumerate();
            let on_target = waits.filter(|(_, wait)| wait.on.job == target.id);
            let judgements =
                on_target.map(|(position, wait)| (position, judge(wait, &target.results)));
            self.act_on(edge.dependant, judgements.collect());
        }
    }

    /// `judgements` are by position in the job's waits, rising.
    fn act_on(&mut self, id: JobId, mut judgements: Vec<(usize, Judgement)>) {
        judgements
            .retain(|(_, judgement)| !judgement.met.is_empty() || !judgement.impossible.is_empty());
        let mut spent = Vec::new();
        for (position, Judgement { met, impossible }) in judgements.into_iter().rev() {
            let job = self.edit(id);
            let wait = &mut job.waits[position];
            wait.elements -= met | &impossible;
            let text =
                format!("--{} {} can no longer be met", wait.condition.option_name(), wait.on);
            if wait.elements.is_empty() {
                spent.push(Edge::new(id, &job.waits.remove(position)));
            }
            let doomed = impossible & job.results.with_any(Status::WAITING);
            self.end_waiting(id, &doomed, Reason::new("dependency_failed", text));
        }
        for edge in spent {
            if !Edge::all_of(&self.stored.jobs[&id]).any(|other| other == edge) {
                self.dependants.remove(&edge);
            }
        }
    }

    pub(super) fn add_waits(&mut self, id: JobId, waits: Vec<Wait>, recalled: &Recalled) {
        self.dependants.extend(waits.iter().map(|wait| Edge::new(id, wait)));
        self.edit(id).waits.extend(waits);
        self.review_waits(id, recalled);
    }
}
