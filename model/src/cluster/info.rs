//! The cluster, its queues and its shared resources as queries show them.

use serde::{Deserialize, Serialize};

use super::{QueueConf, ResourceConf, Timing};
use crate::JobId;
use crate::job::Counts;

/// A row of `xcectl queues`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueInfo {
    pub conf: QueueConf,
    /// The queue accepts new jobs.
    pub open: bool,
    /// The queue starts its waiting jobs.
    pub active: bool,
    /// The elements of the queue's live jobs.
    pub counts: Counts,
}

/// A row of `xcectl resources`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceInfo {
    pub conf: ResourceConf,
    pub used: u64,
    /// Some of the jobs that hold the resource.
    pub holders: Vec<JobId>,
}

/// What `xcectl cluster` shows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterInfo {
    pub id: String,
    /// The leader's release.
    pub version: String,
    pub leader: String,
    pub term: u64,
    pub candidates: Vec<CandidateInfo>,
    pub timing: Timing,
    /// The name of the external scheduler, while one is in charge.
    pub scheduler: Option<String>,
    pub hosts: u32,
    pub hosts_ok: u32,
    /// The CPUs of the hosts that are up.
    pub cpus: u64,
    pub cpus_used: u64,
    /// The elements of all live jobs.
    pub counts: Counts,
    /// The newest level of the formats that every controller can read.
    pub level: u16,
    /// When the CA was replaced, for as long as the old one is still trusted.
    pub replacing_ca_since: Option<crate::Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CandidateInfo {
    pub name: String,
    pub address: String,
    /// `leader`, `follower`, `joining` or `unreachable`.
    pub role: String,
    /// How many log entries the controller is behind the leader.
    pub lag: u64,
    /// The controller's release, once it has been heard from.
    pub version: Option<String>,
    /// The newest level of the formats that the controller can read, once it has been heard from.
    pub level: Option<u16>,
}
