//! Bearer tokens, with which an API server acts for a user.

use std::fmt;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::Timestamp;
use crate::net::CredentialId;

/// A token as its user holds it. Only a controller can read it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bearer(pub String);

impl fmt::Debug for Bearer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Bearer")
    }
}

/// What a token says.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    pub id: CredentialId,
    /// The credential that asked for it, and whose revocation ends it too.
    pub issuer: CredentialId,
    pub user: String,
    pub admin: bool,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
}

/// A request that is to be done with the rights of a token, and is answered as that request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    pub token: Bearer,
    pub opcode: u16,
    pub body: BString,
}

impl Forward {
    pub fn new(token: Bearer, request: &Request) -> Self {
        let mut body = Vec::new();
        request.encode_body(&mut body);
        Self { token, opcode: request.opcode() as u16, body: body.into() }
    }
}
