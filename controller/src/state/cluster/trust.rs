//! Which credentials are revoked, who the administrators are, and which CA has replaced the first.

use std::collections::BTreeSet;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::fault::{Fault, FaultKind};
use xce_model::user_policy::{Lineage, Revocation};
use xce_protocol::net::Credential;

use crate::tokens::TokenMint;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// The time of each revocation. Revoking a user or a host does not affect credentials issued
    /// later.
    revoked: OrdMap<Revocation, Timestamp>,
    /// The users who have been given an administrator's credential.
    administrators: BTreeSet<String>,
    /// The revocations that also end whatever their credentials have issued.
    revoked_with_issued: OrdMap<Revocation, Timestamp>,
    /// Each replacement of the CA, with the oldest first. The first CA is only in access files.
    replacements: Vec<CaReplacement>,
    /// The CA before the latest replacement is still trusted.
    is_replacing_ca: bool,
}

/// A new CA, with what is needed of the one that it replaces. Certificates and keys are PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CaReplacement {
    pub at: Timestamp,
    pub certificate: String,
    pub key: String,
    /// The new CA's certificate as signed by the old CA, for peers that know only the old one.
    pub cross_certificate: String,
    pub old_certificate: String,
    /// The secrets of the tokens from now on, and of those so far.
    pub token_secret: bstr::BString,
    pub old_token_secret: bstr::BString,
}

/// The keys must not reach a log.
impl std::fmt::Debug for CaReplacement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "CaReplacement(at {})", self.at)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrustChange {
    Revoke(Revocation, Timestamp),
    Appoint(String),
    /// Like `Revoke`, and also for all that those credentials have issued, directly or not.
    RevokeWithIssued(Revocation, Timestamp),
    ReplaceCa(Box<CaReplacement>),
    RetireOldCa,
}

impl Trust {
    pub(in crate::state) fn apply(&mut self, change: TrustChange) -> Result<(), Fault> {
        match change {
            TrustChange::ReplaceCa(_) if self.is_replacing_ca => {
                let text = "the CA is being replaced already; `xcectl access retire-ca` ends that";
                return Err(FaultKind::Conflict.because(text));
            }
            TrustChange::ReplaceCa(replacement) => {
                self.replacements.push(*replacement);
                self.is_replacing_ca = true;
            }
            TrustChange::RetireOldCa => self.is_replacing_ca = false,
            TrustChange::Appoint(user) => {
                self.administrators.insert(user);
            }
            TrustChange::RevokeWithIssued(holder, at) => {
                let latest = self.revoked_with_issued.entry(holder.clone()).or_default();
                *latest = at.max(*latest);
                self.apply(TrustChange::Revoke(holder, at))?;
            }
            TrustChange::Revoke(holder, at) => {
                if let Revocation::User(user) = &holder {
                    self.administrators.remove(user);
                }
                let latest = self.revoked.entry(holder).or_default();
                *latest = at.max(*latest);
            }
        }
        Ok(())
    }

    pub fn ca_replacements(&self) -> &[CaReplacement] {
        &self.replacements
    }

    /// The replacement whose old CA has yet to be retired.
    pub fn open_ca_replacement(&self) -> Option<&CaReplacement> {
        self.replacements.last().filter(|_| self.is_replacing_ca)
    }

    /// How often the CA has been replaced or retired.
    pub fn ca_changes(&self) -> u32 {
        2 * self.replacements.len() as u32 - u32::from(self.is_replacing_ca)
    }

    /// The mint of new tokens, if the CA has been replaced.
    pub fn token_mint(&self) -> Option<TokenMint> {
        Some(TokenMint::new(&self.replacements.last()?.token_secret))
    }

    /// The time of the revocation of `holder` that covers a credential issued at `issued_at`, if
    /// any.
    pub fn revoked_since(&self, holder: &Revocation, issued_at: Timestamp) -> Option<Timestamp> {
        covering(&self.revoked, holder, issued_at)
    }

    pub fn revoked_at(&self, credential: &Credential) -> Option<Timestamp> {
        let issued_at = credential.id.issued_at;
        let own =
            credential.revocations().find_map(|holder| self.revoked_since(&holder, issued_at));
        own.or_else(|| self.issuer_revoked_at(&credential.issuers))
    }

    /// When one of these issuers was revoked together with all that it had issued.
    pub fn issuer_revoked_at(&self, issuers: &Lineage) -> Option<Timestamp> {
        issuers
            .iter()
            .find_map(|(holder, issued_at)| covering(&self.revoked_with_issued, holder, *issued_at))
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

fn covering(
    revoked: &OrdMap<Revocation, Timestamp>,
    holder: &Revocation,
    issued_at: Timestamp,
) -> Option<Timestamp> {
    let at = *revoked.get(holder)?;
    (matches!(holder, Revocation::One(_)) || issued_at <= at).then_some(at)
}
