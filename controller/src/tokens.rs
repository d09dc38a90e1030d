//! Jobs' own credentials and users' bearer tokens: keyed hashes, which cost no key pair and no
//! storage.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::hmac;
use xce_model::JobId;
use xce_model::identity::{Bearer, Claims};
use xce_model::user_policy::{Lineage, Revocation};
use xce_protocol::codec;
use xce_protocol::message::Token;

/// The prefix lets scanners for leaked secrets recognise a token, and gives the format a version.
const BEARER_PREFIX: &str = "xce1_";
const TAG_BYTES: usize = 32;

/// What a genuine bearer token holds.
#[derive(Debug, PartialEq)]
pub struct OpenedToken {
    pub claims: Claims,
    pub issuers: Lineage,
}

impl OpenedToken {
    /// The ways in which the token itself can be revoked.
    pub fn revocations(&self) -> [Revocation; 3] {
        let Claims { id, issuer, user, .. } = &self.claims;
        [Revocation::One(*id), Revocation::One(*issuer), Revocation::User(user.clone())]
    }

    /// The issuers of whatever is made with this token.
    pub fn lineage(&self) -> Lineage {
        let own = self.revocations().map(|revocation| (revocation, self.claims.id.issued_at));
        self.issuers.iter().cloned().chain(own).collect()
    }
}

#[derive(Clone)]
pub struct TokenMint {
    jobs: hmac::Key,
    bearers: hmac::Key,
}

impl TokenMint {
    /// Every controller of a cluster must use the same secret.
    pub fn new(secret: &[u8]) -> Self {
        let key = |purpose: &[u8]| {
            let purpose = hmac::Key::new(hmac::HMAC_SHA256, purpose);
            hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&purpose, secret).as_ref())
        };
        Self { jobs: key(b"xce job tokens"), bearers: key(b"xce bearer tokens") }
    }

    pub fn seal(&self, claims: &Claims, issuers: &Lineage) -> Bearer {
        let mut bytes = codec::positional::encode(claims);
        if !issuers.is_empty() {
            codec::encode_into(issuers, &mut bytes);
        }
        bytes.extend(hmac::sign(&self.bearers, &bytes).as_ref());
        Bearer(format!("{BEARER_PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes)))
    }

    /// The token's claims, or `None` unless this cluster sealed the token.
    pub fn open(&self, token: &Bearer) -> Option<OpenedToken> {
        let bytes = URL_SAFE_NO_PAD.decode(token.0.strip_prefix(BEARER_PREFIX)?).ok()?;
        let (claims, tag) = bytes.split_last_chunk::<TAG_BYTES>()?;
        hmac::verify(&self.bearers, claims, tag).ok()?;
        match codec::positional::decode_trusted_start(claims).ok()? {
            (claims, []) => Some(OpenedToken { claims, issuers: Lineage::new() }),
            (claims, issuers) => {
                Some(OpenedToken { claims, issuers: codec::decode(issuers).ok()? })
            }
        }
    }

    pub fn token(&self, job: JobId) -> Token {
        let tag = hmac::sign(&self.jobs, &job.0.to_le_bytes());
        let secret =
            u128::from_le_bytes(*tag.as_ref().first_chunk().expect("the tag has 32 bytes"));
        Token { job, secret }
    }

    pub fn is_genuine(&self, token: Token) -> bool {
        // Whole words are compared at once, so the time taken says nothing about where they differ.
        (self.token(token.job).secret ^ token.secret) == 0
    }
}

#[cfg(test)]
mod tests {
    use xce_model::Timestamp;

    use super::*;

    #[test]
    fn a_bearer_token_opens_only_unchanged_and_in_its_own_cluster() {
        let (issued_at, expires_at) = (Timestamp(1), Timestamp(2));
        let id = xce_model::identity::CredentialId { issued_at, random: 7 };
        let claims =
            Claims { id, issuer: id, user: "ann".into(), admin: false, issued_at, expires_at };
        let mint = TokenMint::new(b"ours");
        let token = mint.seal(&claims, &Lineage::new());
        assert_eq!(mint.open(&token), Some(OpenedToken { claims, issuers: Lineage::new() }));
        assert_eq!(TokenMint::new(b"theirs").open(&token), None);
        for position in 0..token.0.len() {
            let mut changed = token.0.clone();
            let other = if changed.as_bytes()[position] == b'A' { "B" } else { "A" };
            changed.replace_range(position..=position, other);
            assert_eq!(mint.open(&Bearer(changed)), None);
            assert_eq!(mint.open(&Bearer(token.0[..position].into())), None);
        }
    }
}
