//! Which credentials are revoked, and who the administrators are.

use std::collections::BTreeSet;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::identity::Role;
use xce_model::users::Revocation;
use xce_protocol::net::Credential;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// The time of each revocation. Revoking a user or a host does not affect credentials issued
    /// later.
    revoked: OrdMap<Revocation, Timestamp>,
    /// The users who have been given an administrator's credential.
    administrators: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrustChange {
    Revoke(Revocation, Timestamp),
    Appoint(String),
}

impl Trust {
    pub(in crate::state) fn apply(&mut self, change: TrustChange) {
        match change {
            TrustChange::Appoint(user) => {
                self.administrators.insert(user);
            }
            TrustChange::Revoke(holder, at) => {
                if let Revocation::User(user) = &holder {
                    self.administrators.remove(user);
                }
                let latest = self.revoked.entry(holder).or_default();
                *latest = at.max(*latest);
            }
        }
    }

    /// The time of the revocation of `holder` that covers a credential issued at `issued_at`, if
    /// any.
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
