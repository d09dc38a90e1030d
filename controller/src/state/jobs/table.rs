//! The table of jobs, and the indexes that follow it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::job::{Counts, Environment, FlowId, JobState};
use xce_model::shape::Shape;
use xce_model::{AttemptId, BString, JobId, Timestamp};
use xce_protocol::message::StepId;

use super::attempt::Attempt;
use super::elements::Status;
use super::interner::Interner;
use super::job::{DependencyEdge, Job};
use super::member::Member;
use crate::state::digest::Digest;

/// What a snapshot holds of the jobs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobTable {
    last_id: JobId,
    /// Each distinct environment, with the number of jobs that use it.
    environments: OrdMap<Digest, (Arc<Environment>, u64)>,
    /// A snapshot file holds the jobs in blocks, after everything else.
    #[serde(skip)]
    by_id: OrdMap<JobId, Arc<Job>>,
}

impl JobTable {
    pub fn last_id(&self) -> JobId {
        self.last_id
    }

    pub fn by_id(&self) -> &OrdMap<JobId, Arc<Job>> {
        &self.by_id
    }

    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.by_id.get(&id.job)?.attempt(id.index).filter(|it| it.number == id.number)
    }

    /// Fills in the jobs of a snapshot.
    pub fn load(&mut self, jobs: impl IntoIterator<Item = Arc<Job>>) {
        self.by_id.extend(jobs.into_iter().map(|job| (job.id, job)));
    }

    pub fn skip_ids(&mut self, count: u64) {
        self.last_id.0 += count;
    }
}

/// The job table with its indexes. A job that is edited leaves the indexes, and is *unsettled*
/// until [`Jobs::settle`] puts it back.
pub struct Jobs {
    table: JobTable,
    pub(super) dependants: BTreeSet<DependencyEdge>,
    /// Jobs for which time alone will change something.
    wakeups: BTreeSet<(Timestamp, JobId)>,
    /// Ended jobs that are still in memory.
    ended: BTreeSet<(Timestamp, JobId)>,
    /// Live jobs that need a client.
    attached: BTreeSet<JobId>,
    /// Live jobs that have steps.
    with_steps: BTreeSet<JobId>,
    /// The workflow steps that may have waiting elements: those that had some when they were last
    /// settled, and those that have been edited since.
    waiting_flow_steps: BTreeSet<JobId>,
    /// The jobs with `--mem auto` that wait for resources, by user and kind.
    auto_sized: BTreeSet<(Arc<String>, BString, JobId)>,
    /// The elements of live jobs, by queue.
    counts: BTreeMap<String, Counts>,
    interner: Interner,
    unsettled: BTreeSet<JobId>,
}

impl Jobs {
    pub fn new(table: JobTable, now: Timestamp) -> Self {
        let (dependants, wakeups, ended, attached, with_steps, counts, interner, unsettled) =
            Default::default();
        let mut jobs = Self {
            table: table.clone(),
            dependants,
            wakeups,
            ended,
            attached,
            with_steps,
            waiting_flow_steps: BTreeSet::new(),
            auto_sized: BTreeSet::new(),
            counts,
            interner,
            unsettled,
        };
        for (&id, job) in &table.by_id {
            jobs.set_indexed(job, true);
            jobs.dependants.extend(DependencyEdge::all_of(job));
            if job.results.count(Status::Blocked) > 0 {
                let delayed = job.progress().and_then(|progress| progress.delayed.next_end());
                for at in job.begin().into_iter().chain(delayed) {
                    // A start time that has passed may not have been acted on yet.
                    jobs.wake_at(at.max(now), id);
                }
            }
            for deadline in job.attempts().filter_map(|(_, it)| it.deadline().or(it.resumes_at())) {
                jobs.wake_at(deadline, id);
            }
        }
        jobs
    }

    pub fn table(&self) -> &JobTable {
        &self.table
    }

    pub fn get(&self, id: JobId) -> Option<&Arc<Job>> {
        self.table.by_id.get(&id)
    }

    /// The attempt that the id names or is a member of, if its element still counts on it.
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.table.attempt(id)
    }

    pub fn member(&self, id: AttemptId) -> Option<(&Attempt, &Member)> {
        let attempt = self.attempt(id)?;
        Some((attempt, attempt.member(id.member)?))
    }

    pub fn environment(&self, digest: Digest) -> Option<&Arc<Environment>> {
        self.table.environments.get(&digest).map(|(environment, _)| environment)
    }

    /// The elements of the queue's live jobs.
    pub fn counts(&self, queue: &str) -> Counts {
        self.counts.get(queue).copied().unwrap_or_default()
    }

    /// When each ended job in memory ended, in the order of eviction.
    pub fn end_times(&self) -> impl ExactSizeIterator<Item = Timestamp> {
        self.ended.iter().map(|(at, _)| *at)
    }

    pub fn attached(&self) -> &BTreeSet<JobId> {
        &self.attached
    }

    /// The jobs with `--mem auto` that wait for resources.
    pub fn auto_sized(&self) -> impl Iterator<Item = JobId> {
        self.auto_sized.iter().map(|(.., id)| *id)
    }

    /// Those of [`Self::auto_sized`] that have this job's user and kind, oldest first.
    pub fn auto_sized_like(&self, job: &Job) -> impl Iterator<Item = JobId> + use<'_> {
        let key = |id| (job.user.clone(), job.spec.kind().into_owned(), JobId(id));
        self.auto_sized.range(key(0)..=key(u64::MAX)).map(|(.., id)| *id)
    }

    /// The steps whose clients should be connected. A client inside a suspended job cannot be.
    pub fn attended_steps(&self) -> impl Iterator<Item = StepId> {
        self.with_steps.iter().flat_map(|&id| {
            let job = &self[id];
            let steps = job.progress().into_iter().flat_map(|progress| progress.steps.keys());
            let is_awake = |index| job.attempt(index).is_some_and(|it| it.pause.is_none());
            let awake = steps.filter(move |(index, _)| is_awake(*index));
            awake.map(move |&(index, number)| StepId { job: id, index, number })
        })
    }

    /// The live steps of these stages that may have waiting elements. The caller must end those
    /// elements, since a step is not returned again until it has been edited.
    pub fn take_waiting_steps(&mut self, stages: &[FlowId]) -> Vec<JobId> {
        let mut steps = Vec::new();
        for stage in stages {
            let ids = stage.first..stage.job(stage.steps);
            steps.extend(self.waiting_flow_steps.extract_if(ids, |_| true));
        }
        steps.retain(|&id| self[id].ended_at.is_none());
        steps
    }

    /// Borrows a job for a change, and marks it unsettled. The job must be in memory.
    pub fn edit(&mut self, id: JobId) -> &mut Job {
        if self.unsettled.insert(id) {
            self.set_indexed(&self[id].clone(), false);
        }
        let job = self.table.by_id.get_mut(&id).expect("the caller has looked the job up");
        if job.spec.options.step().is_some() {
            self.waiting_flow_steps.insert(id);
        }
        Arc::make_mut(job)
    }

    /// Borrows an attempt for a change. The attempt must be its element's current one.
    pub fn edit_attempt(&mut self, id: AttemptId) -> &mut Attempt {
        let attempt = self.edit(id.job).attempt_mut(id.index);
        attempt.expect("the caller has looked the attempt up")
    }

    /// Takes in a new job.
    pub fn add(&mut self, mut job: Job, environment: &Arc<Environment>) {
        self.interner.intern(&mut job);
        self.table.last_id = job.last_id();
        self.insert(Arc::new(job), environment);
    }

    /// The shape, shared with the latest attempts that have an equal one.
    pub fn share_shape(&mut self, shape: Shape) -> Arc<Shape> {
        let mut shape = Arc::new(shape);
        self.interner.intern_shape(&mut shape);
        shape
    }

    /// Takes in a job that has its id already, such as one that comes back from history.
    pub fn insert(&mut self, job: Arc<Job>, environment: &Arc<Environment>) {
        let entry = self.table.environments.entry(job.environment);
        entry.or_insert_with(|| (environment.clone(), 0)).1 += 1;
        self.dependants.extend(DependencyEdge::all_of(&job));
        self.unsettled.insert(job.id);
        if job.spec.options.step().is_some() {
            self.waiting_flow_steps.insert(job.id);
        }
        self.table.by_id.insert(job.id, job);
    }

    pub fn first_unsettled(&self) -> Option<JobId> {
        self.unsettled.first().copied()
    }

    /// Puts an edited job back into the indexes, and returns it.
    pub fn settle(&mut self, id: JobId) -> Arc<Job> {
        self.unsettled.remove(&id);
        let job = self[id].clone();
        self.set_indexed(&job, true);
        job
    }

    /// Records that a job has ended, or that it is live again.
    pub fn set_end(&mut self, id: JobId, ended_at: Option<Timestamp>) {
        let job = self.edit(id);
        job.ended_at = ended_at;
        if ended_at.is_some() {
            for wait in std::mem::take(&mut job.waits) {
                self.dependants.remove(&DependencyEdge::new(id, &wait));
            }
        }
    }

    pub fn wake_at(&mut self, at: Timestamp, id: JobId) {
        self.wakeups.insert((at, id));
    }

    pub fn next_wakeup(&self) -> Option<Timestamp> {
        self.wakeups.first().map(|(at, _)| *at)
    }

    /// Takes one job whose time has come. The job may have ended, or have left memory.
    pub fn pop_due(&mut self, now: Timestamp) -> Option<JobId> {
        self.next_wakeup().filter(|&at| at <= now)?;
        self.wakeups.pop_first().map(|(_, id)| id)
    }

    /// Drops the jobs that ended first, and the environments that only they used.
    pub fn evict(&mut self, count: u32) {
        for _ in 0..count {
            let Some((_, id)) = self.ended.pop_first() else { return };
            let Some(job) = self.table.by_id.remove(&id) else { return };
            let users = &mut self.table.environments[&job.environment].1;
            *users -= 1;
            if *users == 0 {
                self.table.environments.remove(&job.environment);
            }
        }
    }

    /// Enters a job in the indexes that follow its state, or takes it out while it is edited.
    fn set_indexed(&mut self, job: &Job, present: bool) {
        if present && job.spec.options.step().is_some() {
            let is_waiting = Status::WAITING.iter().any(|&status| job.results.count(status) > 0);
            set_member(&mut self.waiting_flow_steps, job.id, is_waiting);
        }
        if let Some(at) = job.ended_at {
            return set_member(&mut self.ended, (at, job.id), present);
        }
        if job.spec.options.attach().is_some() {
            set_member(&mut self.attached, job.id, present);
        }
        if job.progress().is_some_and(|progress| !progress.steps.is_empty()) {
            set_member(&mut self.with_steps, job.id, present);
        }
        if job.spec.options.mem_auto().is_some() && job.results.count(Status::Ready) > 0 {
            let key = (job.user.clone(), job.spec.kind().into_owned(), job.id);
            set_member(&mut self.auto_sized, key, present);
        }
        let (queue, counts) = (job.queue(), job.results.counts());
        let totals = match self.counts.get_mut(queue) {
            Some(totals) => totals,
            None => self.counts.entry(queue.into()).or_default(),
        };
        for state in JobState::ALL {
            if present { totals[state] += counts[state] } else { totals[state] -= counts[state] }
        }
    }

    /// Panics unless the indexes are what `other`, which has the same table, has.
    #[cfg(test)]
    pub fn assert_same_indexes(&self, other: &Self) {
        assert_eq!((&self.dependants, &self.ended), (&other.dependants, &other.ended));
        assert_eq!((&self.attached, &self.with_steps), (&other.attached, &other.with_steps));
        assert_eq!(self.auto_sized, other.auto_sized);
        assert_eq!(self.waiting_flow_steps, other.waiting_flow_steps);
    }
}

impl std::ops::Index<JobId> for Jobs {
    type Output = Arc<Job>;

    fn index(&self, id: JobId) -> &Arc<Job> {
        &self.table.by_id[&id]
    }
}

fn set_member<T: Ord>(set: &mut BTreeSet<T>, value: T, is_member: bool) {
    if is_member {
        set.insert(value);
    } else {
        set.remove(&value);
    }
}
