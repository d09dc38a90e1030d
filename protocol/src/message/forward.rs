//! The request with which an API server acts for a user.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Request;
use xce_model::identity::Bearer;

/// A request that the controller carries out with the rights of a token. The answer is the inner
/// request's.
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
