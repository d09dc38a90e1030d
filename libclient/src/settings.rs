//! How a client finds and waits for its cluster.

use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// The access file. By default it is `XCE_ACCESS`, then the user's file, then the system's.
    pub access: Option<PathBuf>,
    /// How long a request may go without a controller. By default 30 seconds once there has been
    /// a connection or when several controllers are known, and otherwise no time at all.
    pub connect_timeout: Option<Duration>,
    /// A thread that waits for an answer asks this now and then. If it says yes, the request is
    /// withdrawn, and fails as `Withdrawn`.
    pub is_interrupted: Option<fn() -> bool>,
}
