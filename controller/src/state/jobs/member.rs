//! The part of an attempt that runs on one host, and how schedulers and workers see it.

use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use xce_model::cluster::Timing;
use xce_model::job::{MemberInfo, Roster, StopCause};
use xce_model::limits::LISTED_MEMBERS;
use xce_model::resources::{Capacity, Grant};
use xce_model::scheduler_interface::{Activity, Allocation};
use xce_model::shape::Shape;
use xce_model::units::{Gpus, Size};
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Assignment, Membership};

use super::{Attempt, Offload, Pause};

/// The id of a parallel job's first member.
pub const FIRST_MEMBER: u32 = 1;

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

impl Attempt {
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
}
