//! Replacing the cluster's CA while it runs.
//!
//! Whoever has the old key can forge any credential until the old CA is retired. So credentials that
//! could fetch the new key end at once, and each other one is recorded as it moves to the new CA.

use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::Role;
use xce_model::user_policy::is_root;
use xce_protocol::message::{Recertified, Reply, Token};

use super::{Context, Handled};
use crate::commit::{Clock, LiveState, Proposal};
use crate::shared::internal;
use crate::state::{Audited, Command, Digest, TrustChange};
use crate::tokens::TokenMint;

/// How many hosts a refusal names.
const NAMED_HOSTS: usize = 20;

impl Context<'_> {
    pub(super) fn replace_ca(&mut self) -> Handled {
        self.as_admin()?;
        self.check_controllers_follow()?;
        let (keyring, now) = (self.shared.keyring(), self.shared.live.read().now(Clock::read()));
        let replacement = keyring.authority.replacement(now).map_err(internal)?;
        self.session.has_replaced_ca = !keyring.trusts_old_ca();
        let change = TrustChange::ReplaceCa(replacement.into());
        self.recorded("began to replace the CA".into(), Command::Trust(change))
    }

    pub(super) fn retire_ca(&self, force: bool) -> Handled {
        self.as_admin()?;
        let keyring = self.shared.keyring();
        if !keyring.trusts_old_ca() {
            let text = "there is no old CA; `xcectl access replace-ca` makes a new one";
            return Err(FaultKind::Conflict.because(text));
        }
        if !force {
            self.check_controllers_follow()?;
            let live = self.shared.live.read();
            let mut hosts = Vec::from_iter(live.state.hosts().by_name().keys().cloned());
            drop(live);
            hosts.retain(|host| {
                let worker = self.shared.workers.peer_of(host);
                worker.is_none_or(|worker| keyring.is_of_old_ca(&worker.certificate))
            });
            if !hosts.is_empty() {
                let named = hosts[..hosts.len().min(NAMED_HOSTS)].join(", ");
                return Err(FaultKind::Conflict.because(format!(
                    "{} host(s) are not connected under the new CA, among them {named}; with \
                     --force they may need new access files",
                    hosts.len()
                )));
            }
        }
        self.recorded("retired the old CA".into(), Command::Trust(TrustChange::RetireOldCa))
    }

    /// A controller that misses a change of the CA may be locked out.
    fn check_controllers_follow(&self) -> Result<(), Fault> {
        let live = self.shared.live.read();
        let mut controllers = live.candidates.iter();
        match controllers.find(|it| !matches!(&*it.role, "leader" | "follower")) {
            None => Ok(()),
            Some(absent) => Err(FaultKind::Conflict.because(format!(
                "the controller {} is {}; bring it back or remove it first",
                absent.name, absent.role
            ))),
        }
    }

    /// Fails for a credential of the old CA that would give access to the new CA's key.
    pub(super) fn check_ca(&self) -> Result<(), Fault> {
        let identity = &self.peer.identity;
        let is_privileged = identity.admin
            || identity.role == Role::Controller
            || (identity.role == Role::Client && identity.name.as_deref().is_some_and(is_root));
        if is_privileged && self.shared.keyring().is_of_old_ca(&self.peer.certificate) {
            return Err(FaultKind::Denied.because(format!(
                "{} ended when the CA was replaced; each controller has a new admin.access in its \
                 state folder",
                self.peer.credential()
            )));
        }
        Ok(())
    }

    /// Sends a peer of the old CA a certificate from the new one. Returns whether it is such a peer.
    pub(super) fn recertify(&self) -> bool {
        let (keyring, credential) = (self.shared.keyring(), self.peer.credential());
        if !keyring.is_of_old_ca(&self.peer.certificate) {
            return false;
        }
        // Workers write the jobs' access file, and a revoked administrator is only being answered.
        if credential.identity.role == Role::Job || self.check_ca().is_err() {
            return true;
        }
        if keyring.recertified.lock().insert(Digest::of(&self.peer.certificate)) {
            let action =
                format!("moved {credential} to the new CA, for {}", self.peer.address.ip());
            let record = Audited { by: xce_system::user_name(), action, command: None };
            self.shared.propose(
                Proposal::Command(Command::Audited(record)),
                None,
                self.session.term,
            );
        }
        match keyring.authority.renew(&credential, &self.peer.certificate) {
            Ok(certificate) => {
                let ca = keyring.authority.certificate().into();
                self.peer.tell(&Ok(Reply::Recertified(Recertified { ca, certificate })));
            }
            Err(error) => tracing::error!("cannot move {credential} to the new CA: {error:#}"),
        }
        true
    }

    /// A running job cannot be given another token, so it keeps one from before a replacement.
    pub(super) fn is_genuine(&self, token: Token, live: &LiveState) -> bool {
        if self.shared.keyring().tokens.is_genuine(token) {
            return true;
        }
        let Some(job) = live.state.job(token.job) else { return false };
        let replacements = live.state.cluster().trust.ca_replacements().iter();
        let mut later = replacements.filter(|replacement| job.submitted_at <= replacement.at);
        job.attempts().next().is_some()
            && later.any(|it| TokenMint::new(&it.old_token_secret).is_genuine(token))
    }
}
