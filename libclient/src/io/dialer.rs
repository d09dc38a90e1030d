//! Where to look for a controller, how often, and for how long.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use xce_protocol::net::{AccessFile, Link, LinkError, tls};
use xce_protocol::units::Span;
use xce_protocol::{Invalid, invalid};

use crate::{Error, Result, Settings};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// It dials in rounds. Each reads the access file afresh, as a restarted controller may have
/// moved, and tries every address once.
pub(super) struct Dialer {
    path: PathBuf,
    access: AccessFile,
    tls: Arc<ClientConfig>,
    connect_timeout: Option<Duration>,
    has_dialled: bool,
    has_connected: bool,
    untried: VecDeque<SocketAddr>,
    /// When this round began, or when the next may.
    round_start: Instant,
    pause: Duration,
}

impl Dialer {
    pub fn new(settings: Settings) -> Result<Self> {
        let unusable = |cause: Invalid| Error::Access(cause.0);
        let path = AccessFile::locate(settings.access.as_deref()).map_err(unusable)?;
        // The program may change its folder before the file is read again.
        let path = std::path::absolute(&path).unwrap_or(path);
        let access = AccessFile::read(&path).map_err(unusable)?;
        let tls = tls::client_config(&access)
            .map_err(|cause| unusable(invalid!("{}: {cause}", path.display())))?;
        Ok(Self {
            path,
            access,
            tls,
            connect_timeout: settings.connect_timeout,
            has_dialled: false,
            has_connected: false,
            untried: VecDeque::new(),
            round_start: Instant::now(),
            pause: Duration::ZERO,
        })
    }

    /// How long a request may go without a controller.
    pub fn patience(&self) -> Duration {
        let expects_one = self.has_connected || self.access.controllers.len() > 1;
        let default = if expects_one { DEFAULT_CONNECT_TIMEOUT } else { Duration::ZERO };
        self.connect_timeout.unwrap_or(default)
    }

    /// How long one address gets to answer the hello.
    pub fn greeting_limit(&self) -> Duration {
        let usual = Duration::from_secs(if self.access.controllers.len() > 1 { 3 } else { 10 });
        self.connect_timeout.map_or(usual, |given| given.clamp(Duration::from_secs(1), usual))
    }

    /// When [`Self::dial`] may be called.
    pub fn ready_at(&self) -> Instant {
        self.round_start
    }

    pub fn dial(&mut self, now: Instant) -> Result<Link, LinkError> {
        if self.untried.is_empty() {
            if std::mem::replace(&mut self.has_dialled, true) {
                self.reread();
            }
            self.round_start = now;
            self.untried = self.access.resolve()?.into();
        }
        let address = self.untried.pop_front().ok_or(LinkError::Closed)?;
        Link::dial(address, self.tls.clone())
    }

    /// A file that is unusable just now may be in the middle of being replaced.
    fn reread(&mut self) {
        if let Ok(access) = AccessFile::read(&self.path)
            && access != self.access
            && let Ok(tls) = tls::client_config(&access)
        {
            (self.access, self.tls) = (access, tls);
        }
    }

    pub fn handle_greeting(&mut self, now: Instant) {
        self.has_connected = true;
        self.untried.clear();
        self.pause = Duration::ZERO;
        // Should it hang up at once, every time, that must not become a busy loop.
        self.round_start = now + SHORTEST_PAUSE;
    }

    /// An address did not answer. If it was the last of its round, returns when the round began.
    pub fn handle_failure(&mut self, now: Instant) -> Option<Instant> {
        self.untried.is_empty().then(|| {
            self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            std::mem::replace(&mut self.round_start, now + self.pause)
        })
    }

    pub fn unreachable(&self, cause: &str) -> Error {
        let tried = match self.patience() {
            Duration::ZERO => String::new(),
            patience => format!(" within {}", Span(patience)),
        };
        Error::Unreachable(format!(
            "no controller answers at {}{tried}: {cause}. Start one with `xced`, or name another \
             cluster's access file with --access or XCE_ACCESS",
            self.describe()
        ))
    }

    pub fn rejected(&self, cause: &str) -> Error {
        Error::Access(format!(
            "cannot use the controller at {}: {cause}. Get a new access file from that cluster",
            self.describe()
        ))
    }

    fn describe(&self) -> String {
        format!("{} (from {})", self.access.controllers.join(", "), self.path.display())
    }
}
