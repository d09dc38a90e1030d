//! What a parallel job's attempt has besides its members: the roster, and the rules for changing it.

use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::Arc;
use xce_model::Timestamp;
use xce_model::job::{Ending, Layout, MemberInfo, Roster, TaskFailure};
use xce_model::scheduler_interface::{ElasticBounds, RestartClaim};

use super::Attempt;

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

impl Gang {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout,
            last_member: 0,
            roster: Arc::default(),
            departed: VecDeque::new(),
            target: layout.range().map_or(0, |(_, max)| max),
            replaced: 0,
            is_finishing: false,
            shortfall: None,
            failed_tasks: Vec::new(),
        }
    }
}

impl Attempt {
    pub fn generation(&self) -> u32 {
        self.gang.as_ref().map_or(0, |gang| gang.roster.generation)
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
