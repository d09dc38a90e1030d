//! Who a peer is: roles, the ids of credentials, and bearer tokens.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Invalid, Timestamp, invalid};

/// What a certificate lets its holder be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Client,
    Worker,
    Scheduler,
    Apiserver,
    Controller,
    /// The role of the one certificate that all jobs share. The certificate grants nothing until a
    /// job's token comes with it.
    Job,
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::Client, Self::Worker, Self::Scheduler, Self::Apiserver, Self::Controller, Self::Job];

    pub fn name(self) -> &'static str {
        ["client", "worker", "scheduler", "apiserver", "controller", "job"][self as usize]
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::ALL.into_iter().find(|role| role.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            invalid!(
                "{text:?} is not a role; write client, worker, scheduler, apiserver or controller"
            )
        })
    }
}

/// Names a credential through all of its renewals. It is no secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CredentialId {
    pub issued_at: Timestamp,
    pub random: u32,
}

impl fmt::Display for CredentialId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:014x}-{:08x}", self.issued_at.0, self.random)
    }
}

impl FromStr for CredentialId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (time, random) = text.trim().split_once('-')?;
            Some(Self {
                issued_at: Timestamp(
                    u64::from_str_radix(time, 16).ok().filter(|_| time.len() == 14)?,
                ),
                random: u32::from_str_radix(random, 16).ok().filter(|_| random.len() == 8)?,
            })
        };
        parse().ok_or_else(|| invalid!("{text:?} is not a credential's id"))
    }
}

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
    /// The credential that asked for the token. Revoking that credential ends the token too.
    pub issuer: CredentialId,
    pub user: String,
    pub admin: bool,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
}
