//! The `[apiserver]` table.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;
use xce_model::{Invalid, invalid};
use xce_system::SettingsFile;

use super::has_port;

/// Each key is the option of `xce-apiserver` with that name.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiserverSettings {
    pub listen: Option<String>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub url: Option<String>,
}

impl ApiserverSettings {
    pub fn resolve_paths(&mut self, file: &SettingsFile) {
        for path in [&mut self.tls_cert, &mut self.tls_key].into_iter().flatten() {
            *path = file.resolve(path);
        }
    }

    /// Returns the key at fault with the error. The API server itself checks whatever needs a name
    /// look-up or a file.
    pub fn check(&self) -> Result<(), (&'static str, Invalid)> {
        let address = self.listen.as_ref().and_then(|listen| listen.parse::<SocketAddr>().ok());
        match (&self.tls_cert, &self.tls_key) {
            _ if !self.listen.as_deref().is_none_or(has_port) => {
                Err(("listen", invalid!("write an address and a port, such as \"127.0.0.1:7480\"")))
            }
            (Some(_), None) => Err(("tls_cert", invalid!("it needs a tls_key too"))),
            (None, Some(_)) => Err(("tls_key", invalid!("it needs a tls_cert too"))),
            (None, None) if address.is_some_and(|address| !address.ip().is_loopback()) => Err((
                "listen",
                invalid!("this is not on loopback, so it needs tls_cert and tls_key"),
            )),
            _ => Ok(()),
        }
    }
}
