//! One run of one element, and its members.
//!
//! An attempt holds nothing itself: each *member* holds a grant on one host, and is what a worker
//! runs. An ordinary job has one member, whose id is 0. A parallel job also has a [`Gang`].

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::gpu::GpuUse;
use xce_model::job::{Outcome, StepInfo, StopCause};
use xce_model::resources::{Grant, Resources};
use xce_model::shape::Shape;
use xce_model::units::Size;
use xce_model::{AttemptId, IndexSet, Timestamp};

use super::{Gang, Member, MemberPhase};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    /// The shape's requirements are stored with the job's whole map of attempts.
    #[serde(serialize_with = "super::stored_attempts::serialize_shape")]
    pub shape: Arc<Shape>,
    /// The host that history names: the first member's, or the one on which the attempt failed.
    pub host: String,
    /// The grant that history shows: that of an ordinary job, or the most that a parallel job has
    /// held.
    pub granted: Grant,
    /// When the attempt was placed, and later when its first member started.
    pub since: Timestamp,
    pub has_started: bool,
    pub intent: Option<Intent>,
    pub pause: Option<Pause>,
    /// The total length of the attempt's earlier pauses.
    pub paused_for: Duration,
    /// The members that have not ended, by id, which is oldest first. They are boxed so that removing one of
    /// thousands moves little.
    #[allow(clippy::vec_box)]
    pub members: Vec<Box<Member>>,
    /// How the attempt will have ended once its members are gone.
    pub conclusion: Option<Box<Conclusion>>,
    /// The total CPU time of the members that have ended.
    pub cpu_time: Duration,
    /// The highest peak of memory among the members that have ended.
    pub peak_mem: Size,
    pub gang: Option<Box<Gang>>,
    /// The total length of the earlier pauses that counted against the owner's allowance.
    pub suspended_by_owner: Duration,
    /// The members have been given more memory than they started with.
    pub has_raised_mem: bool,
    pub offload: Option<Offload>,
    /// The GPU use of the members that have ended.
    pub gpu_use: Option<Box<GpuUse>>,
    /// The account for whose guarantee or budget the attempt has last had to give something up.
    pub claimed_by: Option<String>,
    /// The part of `cpu_time` that was spent in the kernel.
    pub system_time: Duration,
    /// The records of the latest steps, by number.
    pub steps: imbl::OrdMap<u32, StepInfo>,
    pub stall: Option<Box<Stall>>,
    /// When a fault ended the attempt's useful work, if that was before the attempt's end.
    pub interrupted_at: Option<Timestamp>,
}

/// What is known of an attempt that has stalled.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// The job's `--stall-after`.
    pub after: Duration,
    /// The members whose inspection is not over. The attempt is stopped once there are none.
    pub uninspected: BTreeSet<u32>,
    pub idle_ranks: IndexSet,
}

/// How far the lending of an attempt's GPUs has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offload {
    /// The worker is moving their contents into at most this much host memory.
    Ordered(Size),
    Done(Size),
    /// The attempt keeps its GPUs, and is not asked again.
    Failed,
}

/// What has been asked of an attempt and has not yet happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    Stop(StopCause),
    /// The user held the element while it was prefetched. The hold takes effect if the worker gives
    /// the element back.
    Hold,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Timestamp,
    /// A preempted attempt has lent its CPUs. Any other was suspended by its user.
    pub preempted: bool,
    /// The pause ends by itself after this long.
    pub longest: Option<Duration>,
}

impl Pause {
    pub fn preemption(since: Timestamp) -> Self {
        Self { since, preempted: true, longest: None }
    }

    pub fn suspension(since: Timestamp, longest: Option<Duration>) -> Self {
        Self { since, preempted: false, longest }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Conclusion {
    /// The host of the member that decided the outcome, or empty if no member did.
    pub host: String,
    pub outcome: Outcome,
}

impl Attempt {
    /// An attempt with no members yet.
    pub fn new(number: u32, shape: Arc<Shape>, host: String, now: Timestamp) -> Self {
        let gang = shape.layout.map(Gang::new);
        Self {
            number,
            shape,
            host,
            granted: Grant::default(),
            since: now,
            has_started: false,
            intent: None,
            pause: None,
            paused_for: Duration::ZERO,
            members: Vec::with_capacity(1),
            conclusion: None,
            cpu_time: Duration::ZERO,
            peak_mem: Size(0),
            gang: gang.map(Box::new),
            suspended_by_owner: Duration::ZERO,
            has_raised_mem: false,
            offload: None,
            gpu_use: None,
            claimed_by: None,
            system_time: Duration::ZERO,
            steps: imbl::OrdMap::new(),
            stall: None,
            interrupted_at: None,
        }
    }

    /// Adds a member, and returns its id.
    pub fn add_member(
        &mut self,
        (host, tasks): (String, u32),
        grant: Grant,
        phase: MemberPhase,
        now: Timestamp,
    ) -> u32 {
        let id = match &mut self.gang {
            Some(gang) => {
                gang.last_member += 1;
                gang.last_member
            }
            None => {
                self.granted = grant.clone();
                0
            }
        };
        self.members.push(Box::new(Member {
            id,
            host,
            tasks,
            grant,
            phase,
            since: now,
            stop_cause: None,
            paused_for: Duration::ZERO,
            late: self.elapsed(now),
            is_leaving: false,
            rank: 0,
            size: 0,
            generation: 0,
            is_unadopted: false,
            is_quiet: false,
            deadline: None,
        }));
        id
    }

    fn position(&self, member: u32) -> Option<usize> {
        self.members.binary_search_by_key(&member, |it| it.id).ok()
    }

    pub fn member(&self, id: u32) -> Option<&Member> {
        self.position(id).map(|position| &*self.members[position])
    }

    pub fn member_mut(&mut self, id: u32) -> Option<&mut Member> {
        self.position(id).map(|position| &mut *self.members[position])
    }

    pub fn remove_member(&mut self, id: u32) -> Option<Member> {
        self.position(id).map(|position| *self.members.remove(position))
    }

    pub fn member_ids(&self, whole: AttemptId) -> Vec<AttemptId> {
        self.members.iter().map(|member| AttemptId { member: member.id, ..whole }).collect()
    }

    /// The members that are not leaving.
    pub fn staying(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().map(Box::as_ref).filter(|member| !member.is_leaving)
    }

    pub fn is_prefetched(&self) -> bool {
        matches!(&self.members[..], [only] if matches!(only.phase, MemberPhase::Prefetched(_)))
    }

    pub fn has_unadopted_member(&self) -> bool {
        self.members.iter().any(|member| member.is_unadopted)
    }

    pub fn stop_cause(&self) -> Option<StopCause> {
        match self.intent {
            Some(Intent::Stop(cause)) => Some(cause),
            _ => None,
        }
    }

    /// Whether the attempt is being stopped, or its outcome is already decided.
    pub fn is_ending(&self) -> bool {
        self.stop_cause().is_some() || self.conclusion.is_some()
    }

    /// Whether the attempt is ending because something broke.
    pub fn has_failed(&self) -> bool {
        match self.intent {
            Some(intent) => intent == Intent::Stop(StopCause::Stalled),
            None => self.conclusion.as_ref().is_some_and(|it| it.outcome.is_fault()),
        }
    }

    /// Says how the attempt ends, unless that has been decided already.
    pub fn decide(&mut self, host: String, outcome: Outcome) {
        self.conclusion.get_or_insert_with(|| Box::new(Conclusion { host, outcome }));
    }

    /// How long the attempt has run, without its pauses.
    pub fn elapsed(&self, now: Timestamp) -> Duration {
        self.pause.map_or(now, |pause| pause.since).since(self.since + self.paused_for)
    }

    /// Whether the attempt is neither paused, nor about to be for the sake of its GPUs.
    pub fn may_pause(&self) -> bool {
        self.pause.is_none() && !matches!(self.offload, Some(Offload::Ordered(_)))
    }

    /// When the attempt's pause ends by itself, if it does.
    pub fn resumes_at(&self) -> Option<Timestamp> {
        let pause = self.pause?;
        Some(pause.since + pause.longest?)
    }

    /// The resources that all of the attempt's members hold now.
    pub fn held(&self) -> Resources {
        let mut sum = Resources::default();
        for member in &self.members {
            sum += &member.grant.resources;
        }
        sum
    }
}
