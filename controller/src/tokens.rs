//! Jobs' own credentials: a keyed hash of the job's id, which costs no key pair and no storage.

use ring::hmac;
use xce_protocol::JobId;
use xce_protocol::message::Token;

#[derive(Clone)]
pub struct TokenMint(hmac::Key);

impl TokenMint {
    /// Every controller of a cluster must use the same secret.
    pub fn new(secret: &[u8]) -> Self {
        let purpose = hmac::Key::new(hmac::HMAC_SHA256, b"xce job tokens");
        Self(hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&purpose, secret).as_ref()))
    }

    pub fn token(&self, job: JobId) -> Token {
        let tag = hmac::sign(&self.0, &job.0.to_le_bytes());
        let secret =
            u128::from_le_bytes(*tag.as_ref().first_chunk().expect("the tag has 32 bytes"));
        Token { job, secret }
    }

    pub fn is_genuine(&self, token: Token) -> bool {
        // One comparison of whole words, whose time says nothing about where they differ.
        (self.token(token.job).secret ^ token.secret) == 0
    }
}
