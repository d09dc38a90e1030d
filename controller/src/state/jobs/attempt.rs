//! One run of one element, and its members.
//!
//! An attempt holds nothing itself: each *member* holds a grant on one host, and is what a worker
//! runs. An ordinary job has one member, whose id is 0. A parallel job also has a [`Gang`].

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::cluster::Timing;
use xce_model::gpu::GpuUse;
use xce_model::job::{
    Ending, Layout, MemberInfo, Outcome, Roster, StepInfo, StopCause, TaskFailure,
};
use xce_model::limits::LISTED_MEMBERS;
use xce_model::resources::{Capacity, Grant, Resources};
use xce_model::scheduler_interface::{Activity, Allocation, ElasticBounds, RestartClaim};
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, IndexSet, Timestamp};
use xce_protocol::message::{Assignment, Membership};

/// The id of a parallel job's first member.
pub const FIRST_MEMBER: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// The member's number within its attempt. See [`AttemptId::member`].
    pub id: u32,
    pub host: String,
    pub tasks: u32,
    pub grant: Grant,
    pub phase: MemberPhase,
    /// When the member was placed, and later when it started.
    pub since: Timestamp,
    /// Why the worker has been told to stop this member. The order is sent again after a reconnect.
    pub stop_cause: Option<StopCause>,
    /// The sum of the attempt's pauses since this member joined.
    pub paused_for: Duration,
    /// How long the attempt had run when this member joined, which shortens its time limit.
    pub late: Duration,
    /// The member is no longer in the roster, and its job goes on without it.
    pub is_leaving: bool,
    /// The member's rank when it joined.
    pub rank: u32,
    /// The number of members when this one joined.
    pub size: u32,
    /// The generation in which this member joined.
    pub generation: u32,
    /// The member's worker cannot command its shepherd, which another release started.
    pub is_unadopted: bool,
    /// When the grace time of a member that makes way for others is over.
    pub deadline: Option<Timestamp>,
    /// The member has shown no progress for the job's `--stall-after`.
    pub is_quiet: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberPhase {
    /// The member waits in its host's prefetch queue under this ticket, and holds nothing yet.
    Prefetched(u64),
    /// The member holds its grant, and the worker has been told to start it.
    Assigned,
    Started,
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

/// The state that only a parallel job's attempt has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    pub layout: Layout,
    pub last_member: u32,
    /// The members that are not leaving.
    pub roster: Arc<Roster>,
    /// The latest members to have ended.
    pub departed: VecDeque<MemberInfo>,
    /// The number of members that an elastic job should have, as room allows.
    pub target: u32,
    /// The number of failed members that have been counted against `--replace`.
    pub replaced: u32,
    /// A member has exited with 0, so the others are about to. The job neither grows nor shrinks.
    pub is_finishing: bool,
    pub shortfall: Option<Shortfall>,
    /// The hosts on which a task has failed by itself, each with the first such task.
    pub failed_tasks: Vec<(String, TaskFailure)>,
}

/// What took an elastic job below its least size.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub host: String,
    pub ending: Ending,
    /// The end of the job's wait for new members. The wait begins once the leaving members have
    /// gone.
    pub until: Option<Timestamp>,
}

impl Attempt {
    /// An attempt with no members yet.
    pub fn new(number: u32, shape: Arc<Shape>, host: String, now: Timestamp) -> Self {
        let gang = shape.layout.map(|layout| Gang {
            layout,
            last_member: 0,
            roster: Arc::default(),
            departed: VecDeque::new(),
            target: layout.range().map_or(0, |(_, max)| max),
            replaced: 0,
            is_finishing: false,
            shortfall: None,
            failed_tasks: Vec::new(),
        });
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

    /// The gang, if the job is elastic.
    pub fn elastic(&self) -> Option<&Gang> {
        self.gang.as_deref().filter(|gang| gang.layout.is_elastic())
    }

    /// How many members an elastic job lacks to reach its least size.
    pub fn members_missing(&self) -> u32 {
        let least = self.shape.layout.and_then(Layout::range).map_or(0, |(min, _)| min);
        if least == 0 { 0 } else { least.saturating_sub(self.staying().count() as u32) }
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

    /// The hosts of a parallel job's latest generation.
    pub fn roster_hosts(&self) -> Vec<String> {
        let hosts = self.gang.iter().flat_map(|gang| gang.roster.hosts());
        hosts.map(|(host, _)| host.into()).collect()
    }

    /// What is kept for the job while its members end. That goes for any failure, since a program
    /// fails for the loss of a host long before the host is given up.
    pub fn restart_claim(&self) -> Option<RestartClaim> {
        let is_rigid = self.gang.is_some() && self.elastic().is_none();
        (is_rigid && self.shape.requeueable && self.has_failed())
            .then(|| RestartClaim { shape: self.shape.clone(), hosts: self.roster_hosts() })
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

    /// What is left of the attempt's time limit for a member, from that member's start.
    pub fn time_limit_of(&self, member: &Member) -> Option<Duration> {
        self.shape.time_limit.map(|limit| limit.saturating_sub(member.late))
    }

    /// The member as schedulers see it.
    pub fn allocation(&self, whole: AttemptId, member: &Member) -> Allocation {
        let offloaded = match self.offload {
            Some(Offload::Ordered(size) | Offload::Done(size)) => size,
            _ => Size(0),
        };
        let activity = match (self.pause, member.stop_cause) {
            _ if matches!(self.offload, Some(Offload::Done(_))) => Activity::Offloaded,
            // A preempted member stays so while it stops, because another job now has its CPUs.
            (Some(Pause { preempted: true, .. }), _) => Activity::Preempted,
            (_, Some(_)) => Activity::Stopping,
            (Some(_), None) => Activity::Suspended,
            (None, None) if !self.may_pause() => Activity::Offloading,
            (None, None) => Activity::Running,
        };
        let (mut shape, time_limit) = (self.shape.clone(), self.time_limit_of(member));
        if time_limit != shape.time_limit {
            Arc::make_mut(&mut shape).time_limit = time_limit;
        }
        Allocation {
            attempt: AttemptId { member: member.id, ..whole },
            host: member.host.clone(),
            shape,
            grant: member.grant.clone(),
            since: member.since + member.paused_for,
            activity,
            offloaded,
            keeps_gpus: self.offload == Some(Offload::Failed) || member.is_unadopted,
            has_deadline: member.deadline.is_some(),
        }
    }

    /// The member as its worker is told to run it.
    pub fn assignment(&self, member: &Member, unstarted_attempts: u32) -> Assignment {
        let membership = self.gang.as_ref().map(|gang| {
            let (is_elastic, all) = (gang.layout.is_elastic(), &gang.roster);
            let is_abridged = all.members.len() > LISTED_MEMBERS as usize && !member.is_first();
            let own = || Vec::from_iter(all.members.get(member.rank as usize).cloned());
            let roster = match is_abridged {
                true => Arc::new(Roster { generation: all.generation, members: own() }),
                false => all.clone(),
            };
            Box::new(Membership {
                slots: member.tasks,
                runs_command: is_elastic || member.is_first(),
                rank: member.rank,
                size: if is_elastic { member.size } else { gang.layout.least_tasks() },
                generation: member.generation,
                roster,
                is_abridged,
            })
        });
        let mut gpu_shares = Vec::from_iter(Capacity::gpus(&member.grant).map(|(_, share)| share));
        if gpu_shares.iter().all(|share| share.0 == Gpus::DEVICE) {
            gpu_shares.clear();
        }
        Assignment {
            cpus: member.grant.resources.cpus,
            mem: member.grant.resources.mem_limit(),
            gpus: member.grant.gpu_ids(),
            time_limit: self.time_limit_of(member),
            membership,
            unstarted_attempts,
            gpu_shares,
            lease: self.shape.host_lost_after.map(Timing::lease_within),
        }
    }

    /// A parallel job's present members and its latest past ones, in the order in which they joined.
    pub fn member_infos(&self) -> Vec<MemberInfo> {
        let Some(gang) = &self.gang else { return Vec::new() };
        let present = self.members.iter().map(|member| member.info(&self.shape));
        let mut all: Vec<_> = gang.departed.iter().cloned().chain(present).collect();
        all.sort_by_key(|member| member.id);
        all
    }

    /// How the job may change now, if it is elastic.
    pub fn elastic_bounds(&self) -> Option<ElasticBounds> {
        let gang = self.elastic()?;
        let (least, _) = gang.layout.range()?;
        // An unadopted member could not be told of a new generation.
        let is_fixed = self.is_ending() || gang.is_finishing || self.has_unadopted_member();
        let unless = |barred: bool, count: u32| if barred { 0 } else { count };
        // Leaving members still count, so that they are gone before others start in their place.
        let room = gang.target.saturating_sub(self.members.len() as u32);
        Some(ElasticBounds {
            shape: self.shape.clone(),
            missing: self.members_missing(),
            is_owed: gang.shortfall.is_some(),
            room: unless(is_fixed || self.pause.is_some(), room),
            surplus: unless(is_fixed, (self.staying().count() as u32).saturating_sub(least)),
        })
    }

    /// When time alone will end an elastic job: for want of members, or at its time limit while it
    /// has no member to enforce that limit.
    pub fn deadline(&self) -> Option<Timestamp> {
        let gang = self.elastic().filter(|_| !self.is_ending() && self.pause.is_none())?;
        let limit = self.shape.time_limit.filter(|_| self.members.is_empty());
        let limit = limit.map(|limit| self.since + self.paused_for + limit);
        limit.into_iter().chain(gang.shortfall.as_ref().and_then(|short| short.until)).min()
    }
}

impl Member {
    /// The first member runs the command of a job that is not elastic.
    pub fn is_first(&self) -> bool {
        self.id <= FIRST_MEMBER
    }

    pub fn info(&self, shape: &Shape) -> MemberInfo {
        MemberInfo {
            id: self.id,
            host: self.host.clone(),
            rank: self.rank,
            generation: self.generation,
            slots: self.tasks,
            gpus: self.grant.gpu_ids(),
            exit: None,
            reason: None,
            cpus: self.grant.resources.cpus,
            started_at: self.since,
            run_time: None,
            gpu_share: shape.request.sized_share_in(&self.grant),
        }
    }
}
