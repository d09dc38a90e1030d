//! The controllers of the cluster. Raft's own configuration follows this list.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xce_model::cluster::{Candidate, ClusterConf};
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::limits::CONTROLLERS;
use xce_model::text::suggestion;
use xce_model::{JobId, Timestamp};

use super::{State, Stored};

/// Events that are skipped for each job id that is, when a cluster is founded anew.
const EVENTS_PER_ID: u64 = 10;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    /// By Raft's id, which is never used twice.
    pub by_id: BTreeMap<u64, Member>,
    last_id: u64,
    /// So that a removal can be asked for twice.
    former: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub candidate: Candidate,
    /// A new one does not, until it has caught up.
    pub votes: bool,
    pub profile: Option<Profile>,
}

/// What a controller says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// Random for each log. A controller that comes back with another has forgotten its promises.
    pub folder: u128,
    /// The newest [`super::FORMAT`] that it reads. No leader may log what some member cannot read.
    pub format: u8,
    pub release: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum MemberChange {
    Add(Candidate),
    Promote(u64),
    Remove {
        name: String,
    },
    Describe(u64, Profile),
    /// A lone controller has started under another name or address.
    Move(u64, Candidate),
}

impl MemberChange {
    /// Raft must take these one at a time.
    pub fn concerns_raft(&self) -> bool {
        matches!(self, Self::Add(_) | Self::Promote(_) | Self::Remove { .. })
    }
}

impl Members {
    pub fn named(&self, name: &str) -> Result<(u64, &Member), Fault> {
        let found = self.by_id.iter().find(|(_, member)| member.candidate.name == name);
        found.map(|(&id, member)| (id, member)).ok_or_else(|| {
            let near = suggestion(name, self.candidates().map(|known| known.name.as_str()));
            FaultKind::NotFound.because(format!("there is no controller {name:?}{near}"))
        })
    }

    pub fn candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.by_id.values().map(|member| &member.candidate)
    }

    pub fn addresses(&self) -> Vec<String> {
        self.candidates().map(Candidate::address).collect()
    }

    pub fn voters(&self) -> impl Iterator<Item = u64> {
        self.by_id.iter().filter(|(_, member)| member.votes).map(|(&id, _)| id)
    }

    /// Whether those for which `counts` holds are most of the voters.
    pub fn is_quorum(&self, counts: impl Fn(u64) -> bool) -> bool {
        self.voters().filter(|&id| counts(id)).count() * 2 > self.voters().count()
    }

    pub fn is_lone(&self) -> bool {
        self.by_id.len() == 1
    }

    pub fn has_removed(&self, id: u64) -> bool {
        id <= self.last_id && !self.by_id.contains_key(&id)
    }

    fn insert(&mut self, candidate: Candidate, votes: bool) {
        self.last_id += 1;
        self.by_id.insert(self.last_id, Member { candidate, votes, profile: None });
    }

    fn add(&mut self, new: Candidate) -> Result<(), Fault> {
        let clashes = |old: &&Candidate| old.name == new.name || old.address() == new.address();
        let refusal = match self.candidates().find(clashes) {
            Some(old) if *old == new => return Ok(()),
            Some(old) => Some(format!("controller {} is at {}", old.name, old.address())),
            None => (self.by_id.len() >= CONTROLLERS)
                .then(|| format!("a cluster has at most {CONTROLLERS} controllers")),
        };
        refusal.map_or(Ok(()), |text| Err(FaultKind::Conflict.because(text)))?;
        self.insert(new, false);
        Ok(())
    }

    fn remove(&mut self, name: String) -> Result<(), Fault> {
        let id = match self.named(&name) {
            Err(_) if self.former.contains(&name) => return Ok(()),
            found => found?.0,
        };
        if self.voters().eq([id]) {
            return Err(FaultKind::Conflict.because(format!("{name} is the only controller")));
        }
        self.by_id.remove(&id);
        self.former.insert(name);
        Ok(())
    }
}

impl Stored {
    /// The state that every founder of a cluster starts from. Their ids count from 1.
    pub fn founded_by(founders: impl IntoIterator<Item = Candidate>) -> Self {
        let mut stored = Self::default();
        founders.into_iter().for_each(|founder| stored.members.insert(founder, true));
        stored
    }

    /// The settings, with the controllers as their candidates.
    pub fn full_conf(&self) -> ClusterConf {
        let candidates = self.members.candidates().cloned().collect();
        let (provisioners, hooks) = Default::default();
        ClusterConf { candidates, provisioners, hooks, ..ClusterConf::clone(&self.conf) }
    }

    /// Makes one member the whole cluster. The cluster that it replaces may have gone further than
    /// this state knows, so the epoch rises above any that it can have had, and numbers skip ahead.
    pub fn refound(&mut self, survivor: u64, skipped_ids: u64, now: Timestamp) {
        self.epoch = now.0.max(self.epoch + 1);
        self.last_job = JobId(self.last_job.0 + skipped_ids);
        self.last_event += skipped_ids * EVENTS_PER_ID;
        self.members.by_id.retain(|&id, _| id == survivor);
        for member in self.members.by_id.values_mut() {
            (member.votes, member.profile) = (true, None);
        }
    }
}

impl State {
    pub(super) fn change_members(&mut self, change: MemberChange) -> Result<(), Fault> {
        let members = &mut self.stored.members;
        let count = members.by_id.len();
        let mut edit = |id, edit: &dyn Fn(&mut Member)| members.by_id.get_mut(&id).map_or((), edit);
        match change {
            MemberChange::Promote(id) => edit(id, &|member| member.votes = true),
            MemberChange::Describe(id, new) => edit(id, &|old| old.profile = Some(new.clone())),
            MemberChange::Move(id, new) => edit(id, &|old| old.candidate = new.clone()),
            MemberChange::Add(candidate) => members.add(candidate)?,
            MemberChange::Remove { name } => members.remove(name)?,
        }
        if members.by_id.len() != count {
            self.event(EventKind::Configured);
        }
        Ok(())
    }
}
