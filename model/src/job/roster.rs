//! Who a running job's members are.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::paths::OutputOwner;
use super::{Exit, Reason};

/// One generation of a job. An ordinary job has a single member, and is always in generation 0.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// The generation rises with each change of members, and carries on from one attempt to the
    /// next.
    pub generation: u32,
    /// The members by rank, which is oldest first.
    pub members: Vec<RosterEntry>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RosterEntry {
    /// The member's id, which unlike its rank never changes. See [`crate::AttemptId::member`].
    pub id: u32,
    pub host: String,
    /// Where other members reach the host: its label [`RosterEntry::ADDRESS_LABEL`], or else its
    /// name.
    pub address: String,
    /// How many tasks the member has resources for.
    pub slots: u32,
    /// The CPUs of all its slots, or 0 if one of the job's workers is of the first level.
    pub cpus: u32,
}

impl RosterEntry {
    pub const ADDRESS_LABEL: &str = "address";
}

/// A present or past member, as `xcectl show` lists it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberInfo {
    pub id: u32,
    pub host: String,
    /// The rank and the generation are those at which the member joined, and they name its output
    /// file.
    pub rank: u32,
    pub generation: u32,
    pub slots: u32,
    pub gpus: Vec<String>,
    pub exit: Option<Exit>,
    /// Why the member left, once it has.
    pub reason: Option<Reason>,
    /// The CPUs of all the member's slots together.
    pub cpus: u32,
    pub started_at: crate::Timestamp,
    /// How long the member ran, once it has left.
    pub run_time: Option<std::time::Duration>,
    /// What each task had of a GPU, if `--gpu-mem` decided that.
    pub gpu_share: Option<crate::units::Gpus>,
}

impl MemberInfo {
    pub fn output_owner(&self) -> OutputOwner {
        OutputOwner { rank: self.rank, generation: self.generation, ..OutputOwner::default() }
    }
}

impl Roster {
    pub fn rank_of(&self, member: u32) -> Option<u32> {
        (0..).zip(&self.members).find_map(|(rank, other)| (other.id == member).then_some(rank))
    }

    /// Each host with the slots of all its members, in the order of their first ranks.
    pub fn hosts(&self) -> Vec<(&str, u32)> {
        let mut hosts: Vec<(&str, u32)> = Vec::new();
        let mut positions = std::collections::HashMap::new();
        for member in &self.members {
            let position = *positions.entry(&member.host).or_insert(hosts.len());
            match hosts.get_mut(position) {
                Some((_, slots)) => *slots += member.slots,
                None => hosts.push((&member.host, member.slots)),
            }
        }
        hosts
    }

    /// A line for each host: its name, the separator, and its slots.
    pub fn host_lines(&self, separator: &str) -> String {
        self.hosts().into_iter().fold(String::new(), |mut lines, (host, slots)| {
            let _ = writeln!(lines, "{host}{separator}{slots}");
            lines
        })
    }
}
