//! Which credentials no longer count, and the record of who has done what to the cluster.

use std::collections::BTreeSet;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::event::EventKind;
use xce_model::fault::Fault;
use xce_model::identity::Role;
use xce_model::users::Revocation;
use xce_protocol::net::Credential;

use super::view::clip;
use super::{Command, Receipt, State};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// Each with its time, which for a user or a host spares what is issued later.
    revoked: OrdMap<Revocation, Timestamp>,
    /// The users who have been given an administrator's credential.
    administrators: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrustChange {
    Revoke(Revocation, Timestamp),
    Appoint(String),
}

/// Something that is recorded with who did it, if its command succeeds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Deed {
    pub by: String,
    /// Goes on from the name, as in "closed the queue gpu".
    pub action: String,
    pub command: Option<Box<Command>>,
}

impl Trust {
    /// When all that `holder` had been given by `issued_at` was revoked.
    pub fn revoked_since(&self, holder: &Revocation, issued_at: Timestamp) -> Option<Timestamp> {
        let at = *self.revoked.get(holder)?;
        (matches!(holder, Revocation::One(_)) || issued_at <= at).then_some(at)
    }

    pub fn revoked_at(&self, Credential { id, identity, .. }: &Credential) -> Option<Timestamp> {
        let named = identity.name.clone().and_then(|name| match identity.role {
            Role::Client => Some(Revocation::User(name)),
            Role::Worker => Some(Revocation::Host(name)),
            _ => None,
        });
        let bound = identity.user.clone().map(Revocation::User);
        let holders = [Some(Revocation::One(*id)), named, bound];
        holders.iter().flatten().find_map(|holder| self.revoked_since(holder, id.issued_at))
    }

    /// A time of issue that no revocation covers, even one by a leader whose clock was ahead.
    pub fn after_revocations(&self, now: Timestamp) -> Timestamp {
        let by_holder = self.revoked.range(Revocation::User(String::new())..);
        by_holder.map(|(_, at)| Timestamp(at.0 + 1)).fold(now, Timestamp::max)
    }

    pub fn is_administrator(&self, user: &str) -> bool {
        self.administrators.contains(user)
    }
}

impl State {
    pub(super) fn change_trust(&mut self, change: TrustChange) {
        let trust = &mut self.stored.trust;
        match change {
            TrustChange::Appoint(user) => drop(trust.administrators.insert(user)),
            TrustChange::Revoke(holder, at) => {
                if let Revocation::User(user) = &holder {
                    trust.administrators.remove(user);
                }
                let latest = trust.revoked.entry(holder).or_default();
                *latest = at.max(*latest);
                self.effects.has_revoked = true;
            }
        }
    }

    pub(super) fn carry_out(&mut self, deed: Deed) -> Result<Receipt, Fault> {
        let receipt = deed.command.map_or(Ok(Receipt::Done), |command| self.execute(*command))?;
        self.record(deed.by, &deed.action);
        Ok(receipt)
    }

    pub(super) fn record(&mut self, user: String, action: &str) {
        self.event(EventKind::Administered { user, action: clip(action) });
    }
}
