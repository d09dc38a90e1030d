//! A controller's keys and certificates, which change together when the CA is replaced.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rustls::{ClientConfig, ServerConfig};
use xce_model::identity::Role;
use xce_protocol::net::{AccessFile, Candidacy, Identity, tls};

use crate::authority::Authority;
use crate::state::{Digest, Trust};
use crate::tokens::TokenMint;

/// The name of the controller's own access file in its state folder.
pub const CONTROLLER_FILE: &str = "controller.access";

pub struct Keyring {
    /// The controller's own access file, from which all else here is made.
    pub access: AccessFile,
    pub authority: Authority,
    pub tokens: TokenMint,
    /// The access file of the job role.
    pub job_access: AccessFile,
    pub server_tls: Arc<ServerConfig>,
    pub client_tls: Arc<ClientConfig>,
    /// The old CA's certificates whose move to the new CA is in the audit record.
    pub recertified: Mutex<BTreeSet<Digest>>,
}

impl Keyring {
    pub fn new(access: AccessFile, path: &Path) -> anyhow::Result<Self> {
        let authority = Authority::from_access(&access, path)?;
        Ok(Self {
            tokens: authority.token_mint(),
            job_access: authority.issue(&Identity::of_role(Role::Job), Vec::new())?,
            server_tls: tls::server_config(&access)?,
            client_tls: tls::client_config(&access)?,
            recertified: Mutex::default(),
            authority,
            access,
        })
    }

    /// How often the CA had been replaced or retired when these keys were made.
    pub fn ca_changes(&self) -> u32 {
        self.access.candidacy.as_ref().map_or(0, |candidacy| candidacy.ca_changes)
    }

    /// Whether TLS lets in the holders of an old CA's certificates too.
    pub fn trusts_old_ca(&self) -> bool {
        self.ca_changes() % 2 == 1
    }

    /// Whether a certificate that TLS has accepted is one of the old CA's.
    pub fn is_of_old_ca(&self, certificate: &[u8]) -> bool {
        self.trusts_old_ca() && !self.authority.has_signed(certificate)
    }

    /// The keys for the CA that `trust` has, with a new key for the controller itself.
    pub fn following(&self, trust: &Trust, path: &Path) -> anyhow::Result<Self> {
        let latest = trust.ca_replacements().last().context("the CA has not been replaced")?;
        let authority = Authority::load(&latest.certificate, &latest.key)?;
        let identity = self.access.credential()?.identity;
        let mut access = authority.issue(&identity, self.access.controllers.clone())?;
        if trust.open_ca_replacement().is_some() {
            access.ca += &latest.old_certificate;
            access.certificate += &latest.cross_certificate;
        }
        let (candidacy, ca_changes) = (self.access.candidacy.clone(), trust.ca_changes());
        access.candidacy = candidacy.map(|old| Candidacy { ca_changes, ..old });
        Self::new(access, path)
    }
}
