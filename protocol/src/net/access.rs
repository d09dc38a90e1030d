//! Access files: the controllers' addresses, the CA, a certificate and its key, in one file.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::Credential;
use crate::message::Recertified;
use xce_model::cluster::Candidate;
use xce_model::job::variables;
use xce_model::{Invalid, invalid};
use xce_system::SettingsFile;

/// An access file, which is stored as TOML. Certificates and keys are PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccessFile {
    pub version: u32,
    /// The controllers' addresses, each as `host:port`.
    pub controllers: Vec<String>,
    /// The CA's certificate. While the CA is being replaced, a controller's file has the old CA's
    /// after it.
    pub ca: String,
    /// The holder's certificate, and after it any that link it to the old CA.
    pub certificate: String,
    pub key: String,
    /// The CA's key, which only a controller's file has.
    pub ca_key: Option<String>,
    /// The controller's identity, which only a controller's file has.
    pub candidacy: Option<Candidacy>,
}

/// Which of a cluster's controllers an access file belongs to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidacy {
    /// Each restore raises the epoch, so that controllers from before and after it ignore each
    /// other.
    pub epoch: u64,
    pub id: u64,
    /// The controller's name and address. A controller that began alone has none here, and goes by
    /// its settings and its host's name.
    pub candidate: Option<Candidate>,
    /// The controllers that start a new cluster together. They are listed here, and not taken from
    /// each one's settings, so that all are sure to agree.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub founders: Vec<Candidate>,
    /// The level at which the founders start, on which they must agree too.
    pub level: Option<u16>,
    /// How often the CA had been replaced or retired when the file was written.
    #[serde(default)]
    pub ca_changes: u32,
}

pub enum Amendment {
    /// A certificate for the same key, with a later end.
    Certificate(String),
    /// A certificate for the same key from the CA that has replaced the file's.
    NewCa(Recertified),
    /// The cluster's controllers. Addresses are only added, as the file's own may be the ones that
    /// work from here.
    Controllers(Vec<String>),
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
                     Start one with `xced`, run `xcectl login` on a cluster's host, or ask its \
                     administrator for an access file",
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

    /// Writes the file atomically, readable by its owner alone.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        xce_system::write_atomically(path, 0o600, self.to_text().as_bytes())
    }

    pub fn credential(&self) -> Result<Credential, Invalid> {
        let certificate = CertificateDer::from_pem_slice(self.certificate.as_bytes()).ok();
        let credential = certificate.and_then(|der| Credential::read(&der));
        credential.ok_or_else(|| invalid!("the access file's certificate is damaged"))
    }

    /// The common name of the cluster's CA, which is random and outlasts a replacement of the CA.
    pub fn cluster_name(&self) -> Option<String> {
        let der = CertificateDer::from_pem_slice(self.ca.as_bytes()).ok()?;
        let (_, ca) = X509Certificate::from_der(&der).ok()?;
        Some(ca.subject().iter_common_name().next()?.as_str().ok()?.into())
    }

    /// The message for a certificate that a controller has refused with
    /// [`super::LinkError::Expired`].
    pub fn expiry_notice(&self) -> String {
        self.credential().map_or_else(|damage| damage.0, |credential| credential.expiry_notice())
    }

    /// Writes an amendment into the file that `self` was read from, unless that file holds another
    /// credential by now. Only the file's owner may amend it, since replacing the file would change
    /// its owner.
    pub fn amend(&self, path: &Path, amendment: Amendment) -> io::Result<()> {
        static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        let path = path.canonicalize()?;
        let found = path.metadata()?;
        if !found.is_file() || found.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("it is not a plain file of this user's"));
        }
        let old = Self::read(&path).map_err(io::Error::other)?;
        let new = match amendment {
            Amendment::Certificate(certificate) => Self { certificate, ..old.clone() },
            Amendment::NewCa(Recertified { ca, certificate }) => {
                Self { ca, certificate, ..old.clone() }
            }
            Amendment::Controllers(all) => {
                Self { controllers: old.controllers_with(&all), ..old.clone() }
            }
        };
        if old.key != self.key || new == old {
            return Ok(());
        }
        xce_system::replace_file(&path, found.mode() & 0o777, |file| {
            std::os::unix::fs::fchown(&file, None, Some(found.gid()))?;
            io::Write::write_all(file, new.to_text().as_bytes())
        })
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
