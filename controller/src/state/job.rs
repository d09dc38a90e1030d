//! A job's record. An array is one record: its elements are objects only while a worker has them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;
use xce_model::job::{Checkpoints, Condition, JobOption, JobSpec, Layout, Options, StopCause};
use xce_model::schedule::{Activity, Allocation, Grant, Resources, Shape};
use xce_model::{AttemptId, IndexSet, JobId, JobRef, Timestamp};
use xce_protocol::message::Assignment;

use super::gang::Gang;
use super::sets::TaskSet;
use super::{Digest, Results, Status};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: Arc<String>,
    /// With its queue and the queue's defaults filled in, and its start time resolved.
    pub spec: Arc<JobSpec>,
    pub environment: Digest,
    /// What it counts against its user: its spec, and its environment if that was new.
    pub bytes: u32,
    pub submitted_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub results: Results,
    /// The dependencies that are not yet met.
    pub waits: ThinVec<Wait>,
    /// Absent until something happens, which keeps a long queue small.
    progress: Option<Box<Progress>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub condition: Condition,
    pub on: JobRef,
    /// The elements that it holds back.
    pub elements: IndexSet,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The elements that a worker has, by index.
    pub attempts: BTreeMap<u32, Attempt>,
    /// The elements that have had at least one attempt.
    pub tried: IndexSet,
    /// Only for the elements with more to remember than that.
    pub notes: BTreeMap<u32, Notes>,
    /// The elements that sit out a delay before a retry, by when it ends.
    pub delayed: BTreeSet<(Timestamp, u32)>,
    /// Variant `n` of the job's demands is entry `n - 1`. Variant 0 is all other elements.
    pub variants: Vec<Variant>,
    pub first_started_at: Option<Timestamp>,
    /// The first few hosts that it ran on. For a single job, the last.
    pub hosts: Vec<String>,
    pub highest_attempt: u32,
    /// A moving average of its elements' run times.
    pub pace: Option<Duration>,
    pub spooled: u64,
    /// The array was suspended as a whole, so no further element starts.
    pub frozen: bool,
    /// The sets that hold slots, by element and number.
    pub sets: BTreeMap<(u32, u32), TaskSet>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// The number of its latest attempt, if that is more than 1.
    pub attempts: u32,
    /// Counted against `--retries`.
    pub failures: u32,
    /// Failed pre-execs and lost hosts, which have a bound of their own.
    pub setbacks: u32,
    pub checkpoints: Option<Checkpoints>,
    /// How many of each it has had, over all of its attempts.
    pub generations: u32,
    pub sets: u32,
}

/// Elements whose request differs from their job's.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Variant {
    pub overrides: Options,
    pub avoid: Option<String>,
    pub elements: IndexSet,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub host: String,
    pub shape: Arc<Shape>,
    pub grant: Grant,
    pub phase: Phase,
    /// When it was placed, and later when it started.
    pub since: Timestamp,
    /// What the worker has been told, to be told again after a reconnect.
    pub intent: Option<Intent>,
    pub pause: Option<Pause>,
    /// The sum of its earlier pauses.
    pub paused_for: Duration,
    /// Only in the whole attempt of a parallel job.
    pub gang: Option<Box<Gang>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// In its host's backlog under this ticket, holding nothing.
    Prefetch(u64),
    /// It holds its resources, and the worker has been told to start it.
    Assigned,
    Started,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    Stop(StopCause),
    /// Held while in a backlog. It takes effect if the worker gives the element back.
    Hold,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Timestamp,
    /// Otherwise its user suspended it.
    pub preempted: bool,
}

impl Attempt {
    pub fn is_ahead(&self) -> bool {
        matches!(self.phase, Phase::Prefetch(_))
    }

    pub fn stop_cause(&self) -> Option<StopCause> {
        match self.intent {
            Some(Intent::Stop(cause)) => Some(cause),
            _ => None,
        }
    }

    pub fn grant(&self) -> Assignment {
        let need = &self.grant.need;
        Assignment {
            cpus: need.cpus,
            mem: Some(need.mem).filter(|mem| mem.0 > 0),
            gpus: self.grant.devices.clone(),
            time_limit: self.shape.time_limit,
            membership: None,
        }
    }

    pub fn allocation(&self, id: AttemptId) -> Allocation {
        let activity = match (self.pause, self.stop_cause()) {
            // Even while it stops, it must not take back CPUs that another job now has.
            (Some(Pause { preempted: true, .. }), _) => Activity::Preempted,
            (_, Some(_)) => Activity::Stopping,
            (Some(_), None) => Activity::Suspended,
            (None, None) => Activity::Running,
        };
        Allocation {
            attempt: id,
            host: self.host.clone(),
            shape: self.shape.clone(),
            grant: self.grant.clone(),
            since: self.since + self.paused_for,
            activity,
        }
    }
}

impl Job {
    /// Beyond this many, a retry no longer gets a variant just to avoid a host.
    const MOST_VARIANTS_FOR_AVOIDING: usize = 32;

    pub fn new(
        id: JobId,
        user: &str,
        spec: Arc<JobSpec>,
        environment: Digest,
        now: Timestamp,
    ) -> Self {
        let status = if spec.options.has(JobOption::Hold) { Status::Held } else { Status::Blocked };
        let results = Results::new(spec.options.array().map(|array| &array.indexes), status);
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
        }
    }

    pub fn queue(&self) -> &str {
        self.spec.options.queue().unwrap_or_default()
    }

    /// How users name one of its elements.
    pub fn reference(&self, index: u32) -> JobRef {
        JobRef { job: self.id, index: self.results.is_array().then_some(index) }
    }

    pub fn progress(&self) -> Option<&Progress> {
        self.progress.as_deref()
    }

    pub fn progress_mut(&mut self) -> &mut Progress {
        self.progress.get_or_insert_default()
    }

    pub fn attempt(&self, index: u32) -> Option<&Attempt> {
        self.progress()?.attempts.get(&index)
    }

    pub fn attempts(&self) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        let attempts = self.progress().into_iter().flat_map(|progress| &progress.attempts);
        attempts.map(|(&index, attempt)| {
            (AttemptId { job: self.id, index, number: attempt.number, member: 0 }, attempt)
        })
    }

    pub fn notes(&self, index: u32) -> Option<&Notes> {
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

    fn variants(&self) -> &[Variant] {
        self.progress().map_or(&[], |progress| &progress.variants)
    }

    pub fn variant_numbers(&self) -> std::ops::RangeInclusive<u32> {
        0..=self.variants().len() as u32
    }

    fn variant(&self, number: u32) -> Option<&Variant> {
        self.variants().get(number.checked_sub(1)? as usize)
    }

    pub fn variant_of(&self, index: u32) -> u32 {
        let position = self.variants().iter().position(|variant| variant.elements.contains(index));
        position.map_or(0, |position| position as u32 + 1)
    }

    /// The elements of a variant that wait for resources.
    pub fn ready(&self, variant: u32) -> IndexSet {
        let ready = self.results.with(Status::Ready);
        match self.variant(variant) {
            Some(variant) => &*ready & &variant.elements,
            None if variant > 0 => IndexSet::new(),
            None => self.variants().iter().fold(ready.into_owned(), |rest, v| rest - &v.elements),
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
    pub fn vary(
        &mut self,
        index: u32,
        options: impl IntoIterator<Item = JobOption>,
        avoid: Option<String>,
    ) {
        let current = self.variant(self.variant_of(index));
        let mut overrides = current.map(|variant| variant.overrides.clone()).unwrap_or_default();
        overrides.extend(options);
        let variants = &mut self.progress_mut().variants;
        variants.iter_mut().any(|variant| variant.elements.remove(index));
        let in_use = variants.iter().filter(|variant| !variant.elements.is_empty()).count();
        let avoid = avoid.filter(|_| in_use < Self::MOST_VARIANTS_FOR_AVOIDING);
        if overrides.is_empty() && avoid.is_none() {
            return;
        }
        if let Some(same) =
            variants.iter_mut().find(|v| v.overrides == overrides && v.avoid == avoid)
        {
            same.elements.insert(index);
            return;
        }
        // Positions are demand ids, so an unused one is filled rather than removed.
        let new = Variant { overrides, avoid, elements: IndexSet::from([index]) };
        match variants.iter_mut().find(|variant| variant.elements.is_empty()) {
            Some(unused) => *unused = new,
            None => variants.push(new),
        }
    }

    pub fn shape(&self, variant: u32) -> Shape {
        let variant = self.variant(variant);
        let merged: Options;
        let options = match variant.filter(|variant| !variant.overrides.is_empty()) {
            Some(variant) => {
                merged =
                    self.spec.options.iter().chain(variant.overrides.iter()).cloned().collect();
                &merged
            }
            None => &self.spec.options,
        };
        let resources: BTreeMap<_, _> = options.resources().cloned().collect();
        let requirements: BTreeSet<_> = options.requirements().cloned().collect();
        Shape {
            user: String::clone(&self.user),
            queue: self.queue().into(),
            priority: options.priority().unwrap_or(0),
            need: Resources {
                cpus: options.cpus().unwrap_or(1),
                mem: options.mem().unwrap_or_default(),
                disk: options.disk().unwrap_or_default(),
                gpus: options.gpus().unwrap_or_default(),
                resources: Vec::from_iter(resources),
            },
            task_type: options.task_type().map(Into::into),
            requirements: Vec::from_iter(requirements),
            exclusive: options.has(JobOption::Exclusive),
            time_limit: options.time(),
            avoid: variant.and_then(|variant| variant.avoid.clone()),
            // An attached job has consumed input that a second run would not get.
            requeueable: !options.has(JobOption::NoRequeue) && options.attach().is_none(),
            // It was checked when the job was accepted.
            layout: Layout::of(options).unwrap_or_default(),
        }
    }

    pub fn begin(&self) -> Option<Timestamp> {
        self.spec.options.begin().map(|when| when.resolve(self.submitted_at))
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
            progress.delayed = progress.delayed.split_off(&(now + Duration::from_micros(1), 0));
            next = progress.delayed.first().map(|(until, _)| *until);
            free -= progress.delayed.iter().map(|(_, index)| index).collect::<IndexSet>();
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
