//! What keeps the users of one cluster apart.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::identity::CredentialId;
use crate::units::{Size, Span};

/// Where `xcectl login` looks for a worker that will vouch for its user.
pub const LOGIN_SOCKET: &str = "/run/xce/login.sock";

/// The `[users]` table. Each limit is for one user.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsersConf {
    pub root_jobs: bool,
    /// The highest `--priority` for anyone but an administrator.
    pub max_priority: i32,
    pub max_connections: u32,
    /// The most requests in a second. Further requests wait.
    pub max_request_rate: u32,
    /// The most jobs that have not ended. An array counts as one job.
    pub max_pending_jobs: u64,
    /// The most bytes in the scripts, commands, options and environments of jobs that have not
    /// ended.
    pub max_pending_size: Size,
    pub idle_timeout: Span,
    /// How long a credential lasts from its issue or its latest renewal.
    pub credential_lifetime: Span,
}

impl Default for UsersConf {
    fn default() -> Self {
        Self {
            root_jobs: true,
            max_priority: 0,
            max_connections: 4096,
            max_request_rate: 100_000,
            max_pending_jobs: 2_000_000,
            max_pending_size: Size(2 << 30),
            idle_timeout: Span(Duration::from_secs(600)),
            credential_lifetime: Span(Duration::from_secs(365 * 86_400)),
        }
    }
}

/// Whether jobs of this user would run as root. A worker refuses every other name for uid 0.
pub fn is_root(user: &str) -> bool {
    matches!(user, "root" | "0")
}

/// Which credentials to revoke.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Revocation {
    One(CredentialId),
    /// Every credential issued so far that acts as this user or is bound to this user.
    User(String),
    /// Every credential issued so far that names this host.
    Host(String),
}

/// The ways in which some credentials can be revoked, each with its credential's time of issue.
pub type Lineage = Vec<(Revocation, Timestamp)>;

impl std::fmt::Display for Revocation {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::One(id) => write!(f, "the credential {id}"),
            Self::User(name) => write!(f, "every credential of the user {name}"),
            Self::Host(name) => write!(f, "every credential of the host {name}"),
        }
    }
}
