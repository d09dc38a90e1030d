//! The controllers of the cluster. Raft's own configuration follows this list.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xce_model::cluster::Candidate;
use xce_model::fault::{Fault, FaultKind};
use xce_model::limits::CONTROLLERS;
use xce_model::text::suggestion;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RaftMembers {
    /// The members by Raft id. No id is used twice.
    pub by_id: BTreeMap<u64, RaftMember>,
    last_id: u64,
    /// The names of removed members are kept so that a removal can be asked for twice.
    former: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RaftMember {
    pub candidate: Candidate,
    /// A new member does not vote until it has caught up.
    pub votes: bool,
    pub profile: Option<Profile>,
}

/// What a controller says of itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// The random identity of the controller's log. A controller that comes back with another
    /// identity has lost its votes and entries.
    pub folder: u128,
    /// The newest level that the controller can read.
    pub level: u16,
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
    /// Whether the change alters the Raft group. Such changes must happen one at a time.
    pub fn concerns_raft(&self) -> bool {
        matches!(self, Self::Add(_) | Self::Promote(_) | Self::Remove { .. })
    }
}

impl RaftMembers {
    pub(super) fn of_founders(founders: impl IntoIterator<Item = Candidate>) -> Self {
        let mut members = Self::default();
        for founder in founders {
            members.insert(founder, true);
        }
        members
    }

    /// Removes all other members. The survivor has a new log, so its profile is forgotten.
    pub(super) fn keep_only(&mut self, survivor: u64) {
        self.by_id.retain(|&id, _| id == survivor);
        for member in self.by_id.values_mut() {
            (member.votes, member.profile) = (true, None);
        }
    }

    /// The newest level that every member can read, or 0 while one has not said.
    pub(super) fn common_level(&self) -> u16 {
        let level = |member: &RaftMember| member.profile.as_ref().map_or(0, |it| it.level);
        self.by_id.values().map(level).min().unwrap_or(0)
    }

    pub(super) fn apply(&mut self, change: MemberChange) -> Result<(), Fault> {
        match change {
            MemberChange::Add(candidate) => self.add(candidate)?,
            MemberChange::Remove { name } => self.remove(name)?,
            MemberChange::Promote(id) => self.edit(id, |member| member.votes = true),
            MemberChange::Describe(id, new) => self.edit(id, |member| member.profile = Some(new)),
            MemberChange::Move(id, new) => self.edit(id, |member| member.candidate = new),
        }
        Ok(())
    }

    fn edit(&mut self, id: u64, edit: impl FnOnce(&mut RaftMember)) {
        if let Some(member) = self.by_id.get_mut(&id) {
            edit(member);
        }
    }

    pub fn named(&self, name: &str) -> Result<(u64, &RaftMember), Fault> {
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

    /// Whether `counts` holds for a majority of the voters.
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
        self.by_id.insert(self.last_id, RaftMember { candidate, votes, profile: None });
    }

    fn add(&mut self, new: Candidate) -> Result<(), Fault> {
        let clashes = |old: &&Candidate| old.name == new.name || old.address() == new.address();
        let refusal = match self.candidates().find(clashes) {
            Some(old) if *old == new => return Ok(()),
            Some(old) => Some(format!("controller {} is at {}", old.name, old.address())),
            None => (self.by_id.len() >= CONTROLLERS)
                .then(|| format!("a cluster has at most {CONTROLLERS} controllers")),
        };
        if let Some(text) = refusal {
            return Err(FaultKind::Conflict.because(text));
        }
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
