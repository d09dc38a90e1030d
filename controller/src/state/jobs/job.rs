//! A job's record. An array is one record: its elements are objects only while a worker has them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;
use xce_model::job::{
    Checkpoints, Condition, JobOption, JobSpec, Layout, Options, QueueChoice, slurm,
};
use xce_model::scheduler_interface::DemandId;
use xce_model::shape::Shape;
use xce_model::units::Size;
use xce_model::{AttemptId, IndexSet, JobId, JobRef, Timestamp};

use super::attempt::Attempt;
use super::delays::Delays;
use super::elements::{ElementResults, Status};
use super::goodput::LastEnd;
use super::steps::StepAllocation;
use super::variants::{CommonDemand, JobVariant, Variants};
use crate::state::digest::Digest;

/// The most hosts that the row of an array lists.
pub(super) const ARRAY_HOSTS_LISTED: usize = 16;
/// The most hosts that the row of a parallel job lists.
pub(super) const GANG_HOSTS_LISTED: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: Arc<String>,
    /// The spec as accepted, with its queue and the queue's defaults filled in.
    pub spec: Arc<JobSpec>,
    pub environment: Digest,
    /// What the job counts against its user: its spec, its waits, and its environment if that was
    /// new.
    pub bytes: u32,
    pub submitted_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub results: ElementResults,
    /// The dependencies that are not yet met.
    pub waits: ThinVec<UnmetDependency>,
    /// The progress is allocated only once something happens, which keeps a long queue small.
    progress: Option<Box<JobProgress>>,
    /// The level that a worker needs in order to read the job. See [`Shape::level`].
    pub level: u16,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnmetDependency {
    pub condition: Condition,
    pub on: JobRef,
    /// The elements that this dependency holds back.
    pub elements: IndexSet,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    /// The elements that a worker has, by index. A snapshot or a listing shares them with the state, or the
    /// next change to one would copy them all.
    #[serde(with = "super::stored_attempts")]
    pub attempts: OrdMap<u32, Arc<Attempt>>,
    /// The elements that have had at least one attempt.
    pub tried: IndexSet,
    /// An element has notes only if there is more to remember than that it was tried.
    pub notes: BTreeMap<u32, ElementNotes>,
    pub delayed: Delays,
    pub variants: Variants,
    pub first_started_at: Option<Timestamp>,
    /// The first few hosts that an array ran on, or the hosts of a single job's last attempt.
    pub hosts: Vec<String>,
    pub highest_attempt: u32,
    /// A moving average of the run times of the job's elements.
    pub run_time_estimate: Option<Duration>,
    /// The bytes of output that all attempts have spooled for an attached client.
    pub spooled: u64,
    /// The array was suspended as a whole, so no further element starts.
    pub frozen: bool,
    /// The steps that hold resources, by element and number.
    pub steps: BTreeMap<(u32, u32), StepAllocation>,
    /// The latest end of an element so far, by its worker's report if it had a worker.
    pub last_end: Option<Timestamp>,
    /// What `--mem auto` stands for at present, for each task.
    pub auto_mem: Size,
    /// Until when no element starts, because hosts keep handing the job back.
    pub paused_until: Option<Timestamp>,
    /// The elements that are being requeued, and are then to be held.
    pub held_when_back: IndexSet,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ElementNotes {
    /// The number of the element's latest attempt, if that is more than 1.
    pub attempts: u32,
    /// The failures that count against `--retries`.
    pub failures: u32,
    /// Failed pre-execs and lost hosts, which have a bound of their own.
    pub infrastructure_failures: u32,
    pub checkpoints: Option<Checkpoints>,
    /// How many generations and steps the element has had, over all of its attempts.
    pub generations: u32,
    pub steps: u32,
    /// How many of the element's first attempts ended before they had opened its output.
    pub unstarted_attempts: u32,
    /// How long the element has run in attempts that stalled, since it last waited for its turn.
    pub run_before_stalls: Duration,
    /// The end of the element's last attempt, while the element is to run again.
    pub last_end: Option<LastEnd>,
}

/// An edge of the dependency graph: `dependant` waits for `on`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DependencyEdge {
    pub on: JobId,
    pub awaited: Awaited,
    pub dependant: JobId,
}

/// The changes to a job of which a dependant must hear.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    Element(u32),
    AnyElement,
    End,
}

impl DependencyEdge {
    pub fn new(dependant: JobId, wait: &UnmetDependency) -> Self {
        let awaited = match (wait.condition, wait.on.index) {
            (Condition::Each, _) | (Condition::Start, None) => Awaited::AnyElement,
            (_, Some(index)) => Awaited::Element(index),
            (_, None) => Awaited::End,
        };
        Self { on: wait.on.job, awaited, dependant }
    }

    pub fn all_of(job: &Job) -> impl Iterator<Item = Self> {
        job.waits.iter().map(|wait| Self::new(job.id, wait))
    }
}

impl Job {
    pub fn new(
        id: JobId,
        user: &str,
        spec: Arc<JobSpec>,
        environment: Digest,
        now: Timestamp,
    ) -> Self {
        let status = if spec.options.has(JobOption::Hold) { Status::Held } else { Status::Blocked };
        let results = ElementResults::new(spec.options.array().map(|array| &array.indexes), status);
        Self {
            id,
            user: Arc::new(user.into()),
            spec,
            environment,
            bytes: 0,
            submitted_at: now,
            ended_at: None,
            results,
            waits: ThinVec::new(),
            progress: None,
            level: 0,
        }
    }

    /// The last id that the job or one of its elements has.
    pub fn last_id(&self) -> JobId {
        JobId(self.id.0 + slurm::element_ids(&self.spec.options))
    }

    pub fn queue(&self) -> &str {
        self.spec.options.queue().unwrap_or_default()
    }

    /// The name by which users refer to one of the job's elements.
    pub fn reference(&self, index: u32) -> JobRef {
        JobRef { job: self.id, index: self.results.is_array().then_some(index) }
    }

    pub fn progress(&self) -> Option<&JobProgress> {
        self.progress.as_deref()
    }

    pub fn progress_mut(&mut self) -> &mut JobProgress {
        self.progress.get_or_insert_default()
    }

    pub fn attempt(&self, index: u32) -> Option<&Attempt> {
        self.progress()?.attempts.get(&index).map(Arc::as_ref)
    }

    pub fn attempt_mut(&mut self, index: u32) -> Option<&mut Attempt> {
        self.progress.as_mut()?.attempts.get_mut(&index).map(Arc::make_mut)
    }

    pub fn take_attempt(&mut self, index: u32) -> Option<Arc<Attempt>> {
        self.progress.as_mut()?.attempts.remove(&index)
    }

    pub fn edit_attempts(&mut self, mut edit: impl FnMut(&mut Attempt)) {
        for index in Vec::from_iter(self.attempts().map(|(id, _)| id.index)) {
            if let Some(attempt) = self.attempt_mut(index) {
                edit(attempt);
            }
        }
    }

    pub fn attempts(&self) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        let attempts = self.progress().into_iter().flat_map(|progress| &progress.attempts);
        attempts.map(|(&index, attempt)| {
            (AttemptId { job: self.id, index, number: attempt.number, member: 0 }, &**attempt)
        })
    }

    pub fn notes(&self, index: u32) -> Option<&ElementNotes> {
        self.progress()?.notes.get(&index)
    }

    /// The number of the element's latest attempt that got resources, or 0.
    pub fn attempts_made(&self, index: u32) -> u32 {
        let tried = self.progress().is_some_and(|progress| progress.tried.contains(index));
        self.notes(index).map_or(0, |notes| notes.attempts).max(tried.into())
    }

    pub fn count_attempt(&mut self, index: u32, number: u32) {
        let progress = self.progress_mut();
        progress.tried.insert(index);
        progress.highest_attempt = progress.highest_attempt.max(number);
        if number > 1 {
            progress.notes.entry(index).or_default().attempts = number;
        }
    }

    /// The options of the elements that have some of their own, with the job's filled in.
    pub fn element_options(&self) -> impl Iterator<Item = Options> {
        let in_use = self.variant_numbers().filter(|&number| {
            self.variant(number)
                .is_some_and(|it| !it.elements.is_empty() && !it.overrides.is_empty())
        });
        in_use.map(|number| self.options_of(number))
    }

    pub fn options_of(&self, variant: u32) -> Options {
        let mut options = self.spec.options.clone();
        if let Some(choice) = self.other_queue(DemandId::split(variant).0) {
            choice.apply(&mut options);
        }
        if let Some(variant) = self.variant(variant).filter(|it| !it.overrides.is_empty()) {
            options.amend(&variant.overrides);
        }
        options
    }

    /// Changes whenever an update does.
    pub fn options_digest(&self) -> Digest {
        Digest::of(&(&self.spec.options, Vec::from_iter(self.element_options())))
    }

    pub fn variant_numbers(&self) -> std::ops::RangeInclusive<u32> {
        0..=self.progress().map_or(0, |progress| progress.variants.highest())
    }

    fn variant(&self, number: u32) -> Option<&JobVariant> {
        self.progress()?.variants.get(DemandId::split(number).1)
    }

    fn other_queue(&self, choice: usize) -> Option<&QueueChoice> {
        let position = choice.checked_sub(1)?;
        self.spec.options.other_queues()?.get(position)
    }

    /// Each variant in each of the job's queues.
    pub fn demand_ids(&self) -> impl Iterator<Item = DemandId> + use<> {
        self.demand_ids_of(self.variant_numbers())
    }

    fn demand_ids_of<V: Iterator<Item = u32>>(
        &self,
        variants: V,
    ) -> impl Iterator<Item = DemandId> + use<V> {
        let (job, others) = (self.id, self.spec.options.other_queues().map_or(0, <[_]>::len));
        variants.flat_map(move |variant| {
            (0..=others).map(move |choice| DemandId { job, variant }.in_queue(choice))
        })
    }

    /// The demands that may have changed since the last call, given the elements whose status has.
    pub fn take_changed_demands(
        &mut self,
        elements: &IndexSet,
    ) -> impl Iterator<Item = DemandId> + use<> {
        let (allowance, mut variants) = (self.allowance(), BTreeSet::new());
        if let Some(progress) = &mut self.progress {
            let facts = (self.submitted_at, self.level, progress.auto_mem, allowance);
            let common = CommonDemand { spec: self.spec.clone(), facts };
            variants = progress.variants.take_changed(elements, common);
            // A job that is no array does not note the changes to its only element.
            if !self.results.is_array() {
                variants.extend(1..=progress.variants.highest());
            }
        }
        self.demand_ids_of(std::iter::once(0).chain(variants))
    }

    /// The elements' variant in a demand's id, unless the job has left that demand's queue.
    fn own_variant(&self, variant: u32) -> Option<u32> {
        let (choice, own) = DemandId::split(variant);
        (choice == 0 || self.other_queue(choice).is_some()).then_some(own)
    }

    pub fn variant_of(&self, index: u32) -> u32 {
        self.progress().map_or(0, |progress| progress.variants.number_of(index))
    }

    /// The elements of a variant that wait for resources.
    pub fn ready(&self, variant: u32) -> IndexSet {
        let Some(variant) = self.own_variant(variant) else { return IndexSet::new() };
        let ready = self.results.with(Status::Ready);
        match self.variant(variant) {
            Some(variant) => &*ready & &variant.elements,
            None if variant > 0 => IndexSet::new(),
            None => match self.progress().and_then(|progress| progress.variants.elements()) {
                Some(varied) => &*ready - varied,
                None => ready.into_owned(),
            },
        }
    }

    /// Whether the element is of this variant, and waits for resources.
    pub fn is_ready(&self, variant: u32, index: u32) -> bool {
        self.results.status(index) == Some(Status::Ready)
            && Some(self.variant_of(index)) == self.own_variant(variant)
    }

    /// Keeps when and where the job started, for its row. A single job keeps only its latest start.
    pub fn note_start(&mut self, index: u32, host: &str, at: Timestamp) {
        let is_array = self.results.is_array();
        let progress = self.progress_mut();
        if !is_array {
            (progress.first_started_at, progress.hosts) = (None, Vec::new());
        }
        progress.first_started_at.get_or_insert(at);
        if progress.hosts.len() < ARRAY_HOSTS_LISTED && progress.hosts.iter().all(|it| it != host) {
            progress.hosts.push(host.into());
        }
        self.note_roster_hosts(index);
    }

    /// Keeps the hosts that the row of a single parallel job shows once that job has ended.
    pub fn note_roster_hosts(&mut self, index: u32) {
        let gang = self.attempt(index).and_then(|attempt| attempt.gang.as_ref());
        let Some(gang) = gang.filter(|it| !it.is_finishing && !self.results.is_array()) else {
            return;
        };
        let hosts = gang.roster.hosts().into_iter().take(GANG_HOSTS_LISTED);
        let hosts = Vec::from_iter(hosts.map(|(host, _)| host.to_owned()));
        if !hosts.is_empty() {
            self.progress_mut().hosts = hosts;
        }
    }

    pub fn is_parallel(&self) -> bool {
        matches!(Layout::of(&self.spec.options), Ok(Some(_)))
    }

    pub fn is_frozen(&self) -> bool {
        self.progress().is_some_and(|progress| progress.frozen)
    }

    /// How many more elements may start.
    pub fn allowance(&self) -> u64 {
        if self.is_frozen() {
            return 0;
        }
        let throttle = self.spec.options.array().and_then(|array| array.throttle);
        let placed = self.progress().map_or(0, |progress| progress.attempts.len());
        throttle.map_or(u64::MAX, |most| u64::from(most).saturating_sub(placed as u64))
    }

    /// Gives one element further options of its own, and a host to avoid in place of the last.
    pub fn vary(&mut self, index: u32, options: &Options, avoid: Option<String>) {
        let mut new = JobVariant { avoid, ..self.request_of(index) };
        new.overrides.amend(options);
        self.progress_mut().variants.assign(index, new);
    }

    pub fn set_former_hosts(&mut self, index: u32, former_hosts: Option<Vec<String>>) {
        let present = self.variant(self.variant_of(index));
        if former_hosts.is_some() || present.is_some_and(|it| it.former_hosts.is_some()) {
            let new = JobVariant { former_hosts, ..self.request_of(index) };
            self.progress_mut().variants.assign(index, new);
        }
    }

    /// The element's variant, without its elements.
    fn request_of(&self, index: u32) -> JobVariant {
        let present = self.variant(self.variant_of(index)).cloned().unwrap_or_default();
        JobVariant { elements: IndexSet::new(), ..present }
    }

    pub fn shape(&self, variant: u32) -> Shape {
        let avoid = self.variant(variant).and_then(|it| it.avoid.clone());
        let options = self.options_of(variant);
        let mut shape = Shape::of(&self.user, &options);
        if let Some(auto) = options.mem_auto() {
            let sized = self.progress().map_or(Size(0), |progress| progress.auto_mem);
            shape.request.per_task.mem = auto.least.max(sized);
        }
        let former_hosts = self.variant(variant).and_then(|it| it.former_hosts.clone());
        Shape { avoid, former_hosts, level: self.level, ..shape }
    }

    /// Follows a step of the cluster's time from `old` to `now`. Times that lie in the future
    /// after a step back were taken from the wrong clock, and go back with it. No step counts as
    /// time for which an attempt has run.
    pub fn follow_clock_step(&mut self, old: Timestamp, now: Timestamp) {
        let (back, forward) = (old.since(now), now.since(old));
        let correct = |time: &mut Timestamp| {
            if *time > now {
                *time = (*time - back).min(now);
            }
        };
        correct(&mut self.submitted_at);
        let Some(progress) = &mut self.progress else { return };
        let shifted = |time: Timestamp| time + forward - back;
        progress.delayed =
            progress.delayed.iter().map(|(at, index)| (shifted(at), index)).collect();
        progress.paused_until = progress.paused_until.map(shifted);
        for time in progress.first_started_at.iter_mut().chain(&mut progress.last_end) {
            correct(time);
        }
        self.edit_attempts(|attempt| {
            let is_paused = attempt.pause.is_some();
            let follow = |since: &mut Timestamp, paused_for: &mut Duration| {
                if *since <= now && !is_paused {
                    *paused_for = (*paused_for + forward).saturating_sub(back);
                }
                correct(since);
            };
            follow(&mut attempt.since, &mut attempt.paused_for);
            for member in &mut attempt.members {
                follow(&mut member.since, &mut member.paused_for);
            }
            if let Some(pause) = &mut attempt.pause {
                correct(&mut pause.since);
            }
            let shortfall = attempt.gang.as_mut().and_then(|gang| gang.shortfall.as_mut());
            if let Some(until) = shortfall.and_then(|it| it.until.as_mut()) {
                *until = shifted(*until);
            }
        });
    }

    /// The time before which no element starts.
    pub fn begin(&self) -> Option<Timestamp> {
        let asked = self.spec.options.begin().map(|when| when.resolve(self.submitted_at));
        asked.max(self.paused_until())
    }

    pub fn paused_until(&self) -> Option<Timestamp> {
        self.progress()?.paused_until
    }

    /// Makes ready the blocked elements that nothing holds back any more. Returns when time alone
    /// will free others.
    pub fn unblock(&mut self, now: Timestamp) -> Option<Timestamp> {
        if self.results.count(Status::Blocked) == 0 {
            return None;
        }
        if let Some(begin) = self.begin().filter(|&begin| begin > now) {
            return Some(begin);
        }
        let mut free = self.results.with(Status::Blocked).into_owned();
        let mut next = None;
        if let Some(progress) = &mut self.progress {
            progress.delayed.expire(now);
            next = progress.delayed.next_end();
            free -= progress.delayed.elements();
        }
        for wait in &self.waits {
            if free.is_empty() {
                break;
            }
            free -= &wait.elements;
        }
        self.results.set(&free, Status::Ready);
        next
    }
}
