//! The opcodes of API servers, and the tokens with which they act for users.

use std::time::Duration;

use xce_model::fault::{Fault, FaultKind};
use xce_model::identity::{Bearer, Claims};
use xce_model::limits::{LABEL_BYTES, TOKEN_LIFE};
use xce_model::text::check_name;
use xce_model::units::Span;
use xce_model::user_policy::is_root;
use xce_model::{Timestamp, invalid};
use xce_protocol::message::Reply;
use xce_protocol::net::Validity;

use super::{Action, Context, Handled};
use crate::shared::Trigger;
use crate::state::{Command, TrustChange};
use crate::tokens::{OpenedToken, TokenMint};

impl Context<'_> {
    pub(super) fn join_as_apiserver(&self, url: String) -> Handled {
        if self.peer.identity.role != xce_model::identity::Role::Apiserver {
            return Err(FaultKind::Denied.because("only the apiserver role may serve the API"));
        }
        if url.len() > LABEL_BYTES {
            return Err(invalid!("the URL is longer than {LABEL_BYTES} bytes").into());
        }
        self.shared.apiservers.attach(self.peer, url);
        Ok(Action::Park { trigger: Trigger::Never, seen: u64::MAX })
    }

    /// With no `name` the token is the sender's own, with the sender's rights.
    pub(super) fn issue_token(&self, name: Option<String>, admin: bool, life: Duration) -> Handled {
        let actor = self.actor()?;
        if admin || name.as_ref().is_some_and(|name| *name != actor.user) {
            self.as_admin()?;
        }
        if life.is_zero() || life > TOKEN_LIFE {
            return Err(invalid!(
                "a token lasts for up to {}, and not for no time",
                Span(TOKEN_LIFE)
            )
            .into());
        }
        let admin = admin || (name.is_none() && actor.admin);
        let user = name.unwrap_or_else(|| actor.user.clone());
        check_name("user", &user)?;
        if is_root(&user) && user != actor.user {
            return Err(FaultKind::Denied.because("only root can make a token for root"));
        }
        let (id, issued_at) = (self.shared.new_id(), Timestamp::now());
        let last_day =
            if let Validity::Fixed(end) = self.peer.life { end } else { Timestamp::NEVER };
        let (issuer, expires_at) = (self.peer.credential().id, last_day.min(issued_at + life));
        let rights = if admin { "the administrator" } else { "the user" };
        let action = format!("issued the token {id} for {rights} {user}");
        let command = admin.then(|| Command::Trust(TrustChange::Appoint(user.clone())));
        let claims = Claims { id, issuer, user, admin, issued_at, expires_at };
        let reply =
            Reply::Token(self.shared.keyring().tokens.seal(&claims, &self.lineage()?), claims);
        Ok(Action::Record(self.audit_record(action, command)?, reply))
    }

    /// Every forwarded request passes here, and again each time that it has waited.
    pub(super) fn check_token(&self, token: &Bearer) -> Result<OpenedToken, Fault> {
        let denied = |why: String| {
            FaultKind::Denied.because(format!("the token {why}; `xcectl access token` makes one"))
        };
        let live = self.shared.live.read();
        let trust = &live.state.cluster().trust;
        // While the CA is being replaced, ordinary users keep their tokens.
        let of_old_ca = || {
            let mint = TokenMint::new(&trust.open_ca_replacement()?.old_token_secret);
            mint.open(token).filter(|old| !old.claims.admin && !is_root(&old.claims.user))
        };
        let token = self.shared.keyring().tokens.open(token).or_else(of_old_ca);
        let token = token.ok_or_else(|| {
            denied("is not one of this cluster's, or is older than its CA".into())
        })?;
        let Claims { id, expires_at, .. } = token.claims;
        if expires_at <= Timestamp::now() {
            return Err(denied(format!("expired at {:.0}", expires_at.to_jiff())));
        }
        let own = token.revocations().iter().find_map(|it| trust.revoked_since(it, id.issued_at));
        match own.or_else(|| trust.issuer_revoked_at(&token.issuers)) {
            Some(at) => Err(denied(format!("was revoked on {:.0}", at.to_jiff()))),
            None => Ok(token),
        }
    }
}
