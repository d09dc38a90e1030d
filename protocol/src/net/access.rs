//! Access files: the controllers' addresses, the CA, a certificate and its key, in one file.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cluster::Candidate;
use crate::job::variables;
use crate::settings::SettingsFile;
use crate::{Invalid, invalid};

/// Stored as TOML. Certificates and keys are PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessFile {
    pub version: u32,
    /// Each is `host:port`.
    pub controllers: Vec<String>,
    pub ca: String,
    pub certificate: String,
    pub key: String,
    /// Only in a controller's file.
    pub ca_key: Option<String>,
    /// Only in a controller's file.
    pub candidacy: Option<Candidacy>,
}

/// Which of a cluster's controllers one is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidacy {
    /// Controllers from before and after a restore ignore each other.
    pub epoch: u64,
    pub id: u64,
    /// `None` for one that began alone, which goes by its settings and its host's name.
    pub candidate: Option<Candidate>,
    /// Those that start a new cluster together. They are here, and not taken from each one's
    /// settings, so that all are sure to agree.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub founders: Vec<Candidate>,
}

impl AccessFile {
    pub const VERSION: u32 = 1;
    pub const SYSTEM_PATH: &str = "/etc/xce/access";

    /// `~/.config/xce/access`.
    pub fn user_path() -> Option<PathBuf> {
        dirs::config_dir().map(|dir| dir.join("xce/access"))
    }

    /// The path that was given, else `XCE_ACCESS`, else the user's file, else the system's.
    pub fn locate(given: Option<&Path>) -> Result<PathBuf, Invalid> {
        let from_variable = std::env::var_os(variables::ACCESS).filter(|path| !path.is_empty());
        let defaults = Self::user_path().into_iter().chain([Self::SYSTEM_PATH.into()]);
        (given.map(PathBuf::from).or(from_variable.map(PathBuf::from)))
            .or_else(|| defaults.clone().find(|path| path.exists()))
            .ok_or_else(|| {
                let places: Vec<_> = defaults.map(|path| path.display().to_string()).collect();
                invalid!(
                    "no controller is known: there is no --access, no XCE_ACCESS, and no file at {}. \
                     Start one with `xced`, or ask the cluster's administrator for an access file",
                    places.join(" or ")
                )
            })
    }

    pub fn read(path: &Path) -> Result<Self, Invalid> {
        // The parser's own message would quote a line, which might be part of the key.
        let file: Self = SettingsFile::read(path)?.parse().map_err(|_| {
            invalid!("{} is not an access file; `xcectl access issue` makes one", path.display())
        })?;
        let (path, known) = (path.display(), Self::VERSION);
        match file.version {
            newer if newer > known => {
                Err(invalid!("{path} has format version {newer}; this release reads up to {known}"))
            }
            _ if file.controllers.is_empty() => Err(invalid!("{path} lists no controller")),
            _ => Ok(file),
        }
    }

    pub fn to_text(&self) -> String {
        let fields = toml::to_string(self).expect("strings and lists are valid TOML");
        format!("# An XCE access file. Whoever can read it can act as its holder.\n{fields}")
    }

    /// Writes it atomically, for its owner alone.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        crate::system::write_atomically(path, 0o600, self.to_text().as_bytes())
    }

    /// Looks up every controller, which may block. Fails only if none can be found.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        self.resolve_with(&[])
    }

    /// The file's addresses, and then those of `learned` that it lacks.
    pub fn controllers_with(&self, learned: &[String]) -> Vec<String> {
        let further = learned.iter().filter(|address| !self.controllers.contains(address));
        self.controllers.iter().chain(further).cloned().collect()
    }

    pub fn resolve_with(&self, learned: &[String]) -> io::Result<Vec<SocketAddr>> {
        let mut failure = io::Error::from(io::ErrorKind::NotFound);
        let names = self.controllers_with(learned);
        let lookups = names.iter().map(|name| name.to_socket_addrs());
        let found = lookups.filter_map(|lookup| lookup.map_err(|error| failure = error).ok());
        let addresses: Vec<_> = found.flatten().collect();
        if addresses.is_empty() { Err(failure) } else { Ok(addresses) }
    }
}
