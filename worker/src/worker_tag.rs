//! The tag by which the workers on one machine tell their own jobs from each other's.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use serde::{Deserialize, Serialize};

/// A digest of a cluster and a host name, then a dot, and then the id of a state folder.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerTag(pub String);

impl WorkerTag {
    /// The cluster goes by the name in its CA's certificate, which a worker has before it has joined.
    pub fn new(cluster: &str, host: &str, folder: u128) -> Self {
        let digest = xce_cache::digest_of(&(cluster, host));
        let host: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        Self(format!("{host}.{:016x}", folder as u64))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Shows other workers on this machine that this one is running, for as long as the socket is
    /// open. An abstract socket needs no folder that all of them can find, and goes with its process.
    pub fn announce(&self) -> io::Result<UnixDatagram> {
        UnixDatagram::bind_addr(&self.address()?)
    }

    pub fn is_running(&self) -> bool {
        let connected = self.address().and_then(|to| UnixDatagram::unbound()?.connect_addr(&to));
        !connected.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }

    fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("xce-worker.{}", self.0))
    }

    /// Whether the other tag has this one's cluster and host, but another state folder.
    pub fn is_replacing(&self, other: &Self) -> bool {
        self != other && self.0.split('.').next() == other.0.split('.').next()
    }
}
