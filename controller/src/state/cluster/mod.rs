//! The cluster as a whole: its level, its controllers, its settings, and whom it trusts.

mod provisions;
mod raft_members;
mod rules;
mod settings;
mod trust;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::cluster::{Candidate, ClusterConf};
use xce_model::event::EventKind;
use xce_model::fault::Fault;
use xce_model::scheduler_interface::Change;
use xce_protocol::codec::level::FIRST_LEVEL;

pub use provisions::{Provision, ProvisionChange, ProvisionStage, Provisions, WorkerGroup};
pub use raft_members::{MemberChange, Profile, RaftMembers};
pub use rules::Rule;
pub use settings::{ClusterSettings, QueueSwitches};
pub use trust::{CaReplacement, Trust, TrustChange};

use super::effects::Publisher;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    /// The newest level that the log may hold. It never falls.
    level: u16,
    /// A restore raises the epoch, so that workers can tell the new cluster from the one that it
    /// replaces.
    epoch: u64,
    members: RaftMembers,
    pub settings: ClusterSettings,
    pub trust: Trust,
    pub provisions: Provisions,
}

impl Cluster {
    pub(super) fn founded_by(founders: impl IntoIterator<Item = Candidate>, level: u16) -> Self {
        Self { level, members: RaftMembers::of_founders(founders), ..Self::default() }
    }

    /// Makes one member the whole cluster, in an epoch above any that the old cluster can have had.
    pub(super) fn refound(&mut self, survivor: u64, now: Timestamp) {
        self.epoch = now.0.max(self.epoch + 1);
        self.members.keep_only(survivor);
    }

    pub fn level(&self) -> u16 {
        self.level.max(FIRST_LEVEL)
    }

    pub fn follows(&self, rule: Rule) -> bool {
        self.level() >= rule.level()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn members(&self) -> &RaftMembers {
        &self.members
    }

    pub fn conf(&self) -> &Arc<ClusterConf> {
        self.settings.conf()
    }

    /// The settings as any peer may read them: with the controllers, and without the commands of
    /// provisioners and hooks, which may hold secrets.
    pub fn public_conf(&self) -> ClusterConf {
        let candidates = self.members.candidates().cloned().collect();
        ClusterConf { candidates, ..self.conf().without_commands() }
    }

    /// The changes that tell a new scheduler the settings, the inactive queues and the
    /// reservations.
    pub(super) fn changes(&self) -> [Change; 3] {
        let reservations = Change::Reservations(self.settings.reservations().into());
        [Change::Conf(self.conf().clone()), self.settings.inactive_queues(), reservations]
    }

    /// The level rises by itself once every controller has said that it can read a newer one.
    pub(super) fn change_members(
        &mut self,
        change: MemberChange,
        out: &mut Publisher,
    ) -> Result<(), Fault> {
        let count = self.members.by_id.len();
        self.members.apply(change)?;
        self.level = self.level().max(self.members.common_level());
        if self.members.by_id.len() != count {
            out.event(EventKind::Configured);
        }
        Ok(())
    }
}
