//! Where to look for a controller, how often, and for how long.

use std::collections::{BTreeMap, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use xce_model::units::Span;
use xce_model::{Invalid, invalid};
use xce_protocol::message::Redirect;
use xce_protocol::net::{AccessFile, Amendment, Link, LinkError, tls};

use crate::{Error, Result, Settings};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// While controllers answer but none leads, which seldom lasts a second.
const LONGEST_ELECTION_PAUSE: Duration = Duration::from_millis(50);
const ELECTION_ROUNDS: u32 = 40;
/// With others to try, a dead machine is not waited for. It doubles each time, for a slow one.
const FIRST_GREETING_LIMIT: Duration = Duration::from_millis(300);

/// It dials in rounds. Each reads the access file afresh, as a restarted controller may have
/// moved, and tries every address once. One that is said to lead goes first.
pub(super) struct Dialer {
    path: PathBuf,
    access: AccessFile,
    tls: Arc<ClientConfig>,
    connect_timeout: Option<Duration>,
    has_dialled: bool,
    has_connected: bool,
    /// From a controller, whose list is newer than the file's.
    learned: Vec<String>,
    untried: VecDeque<SocketAddr>,
    tried: Vec<SocketAddr>,
    dialled_at: Instant,
    /// How often each has been waited for in vain, since a leader last answered.
    silences: BTreeMap<SocketAddr, u32>,
    /// What a controller that does not lead has said in this round.
    elsewhere: Option<Redirect>,
    /// Rounds in a row in which no leader answered.
    failed_rounds: u32,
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
            learned: Vec::new(),
            untried: VecDeque::new(),
            tried: Vec::new(),
            dialled_at: Instant::now(),
            silences: BTreeMap::new(),
            elsewhere: None,
            failed_rounds: 0,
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
        if self.access.controllers.len() > 1 || self.learned.len() > 1 {
            let silences = self.tried.last().map_or(0, |address| self.silences_of(address));
            return FIRST_GREETING_LIMIT * (1 << silences.min(4));
        }
        let usual = Duration::from_secs(10);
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
            self.untried = self.access.resolve_with(&self.learned)?.into();
            // The one that has just been lost is the least likely to lead.
            let lost = self.tried.last().filter(|_| self.failed_rounds == 0);
            if let Some(position) = self.untried.iter().position(|address| Some(address) == lost) {
                self.untried.rotate_left(position + 1);
            }
            self.tried.clear();
            self.elsewhere.take().inspect(|said| self.prefer(said));
            self.untried
                .make_contiguous()
                .sort_by_key(|address| self.silences.contains_key(address));
        }
        let address = self.untried.pop_front().ok_or(LinkError::Closed)?;
        self.tried.push(address);
        self.dialled_at = now;
        Link::dial(address, self.tls.clone())
    }

    fn silences_of(&self, address: &SocketAddr) -> u32 {
        self.silences.get(address).copied().unwrap_or(0)
    }

    fn prefer(&mut self, said: &Redirect) {
        let found = said.leader.iter().flat_map(|leader| leader.to_socket_addrs()).flatten();
        for address in found.filter(|address| !self.tried.contains(address)) {
            self.untried.retain(|other| *other != address);
            self.untried.push_front(address);
        }
    }

    pub fn handle_controllers(&mut self, addresses: Vec<String>) {
        if self.access.controllers_with(&addresses) != self.access.controllers {
            // A file that is not ours to change works for as long as one of its controllers does.
            let _ = self.access.amend(&self.path, Amendment::Controllers(addresses.clone()));
        }
        self.learned = addresses;
    }

    /// If it cannot be kept, the next connection gets another, and `xcectl doctor` says so.
    pub fn handle_renewal(&self, certificate: String) {
        let _ = self.access.amend(&self.path, Amendment::Certificate(certificate));
    }

    /// The leader has said to come back later, which ends the round. Returns when that began.
    pub fn handle_busy(&mut self, now: Instant) -> Instant {
        self.has_connected = true;
        self.untried.clear();
        self.handle_failure(now).unwrap_or(now)
    }

    pub fn handle_elsewhere(&mut self, said: Redirect) {
        self.has_connected = true;
        self.prefer(&said);
        self.elsewhere = Some(said);
    }

    /// A file that is unusable just now may be in the middle of being replaced.
    fn reread(&mut self) {
        if let Ok(access) = AccessFile::read(&self.path)
            && access != self.access
            && let Ok(tls) = tls::client_config(&access)
        {
            (self.access, self.tls, self.learned) = (access, tls, Vec::new());
        }
    }

    pub fn handle_greeting(&mut self, now: Instant) {
        self.has_connected = true;
        self.untried.clear();
        self.silences.clear();
        (self.pause, self.failed_rounds, self.elsewhere) = (Duration::ZERO, 0, None);
        // Should it hang up at once, every time, that must not become a busy loop.
        self.round_start = now + SHORTEST_PAUSE;
    }

    /// An address did not answer. If it was the last of its round, returns when the round began.
    pub fn handle_failure(&mut self, now: Instant) -> Option<Instant> {
        if let Some(&address) =
            self.tried.last().filter(|_| now >= self.dialled_at + FIRST_GREETING_LIMIT)
        {
            *self.silences.entry(address).or_default() += 1;
        }
        self.untried.is_empty().then(|| {
            self.failed_rounds += 1;
            let may_be_electing = self.elsewhere.is_some() && self.failed_rounds < ELECTION_ROUNDS;
            let longest = if may_be_electing { LONGEST_ELECTION_PAUSE } else { LONGEST_PAUSE };
            self.pause = (self.pause * 2).clamp(SHORTEST_PAUSE, longest);
            std::mem::replace(&mut self.round_start, now + self.pause)
        })
    }

    pub fn unreachable(&self, cause: &str) -> Error {
        let tried = match self.patience() {
            Duration::ZERO => String::new(),
            patience => format!(" within {}", Span(patience)),
        };
        if let Some(Redirect { leader, why }) = &self.elsewhere {
            let silent = leader.as_ref().map(|at| format!(", but does not answer at {at}"));
            return Error::Unreachable(format!(
                "no controller has led{tried} at {}: {why}{}. Running jobs go on",
                self.describe(),
                silent.unwrap_or_default()
            ));
        }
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

    pub fn expired(&self) -> Error {
        Error::Access(format!(
            "cannot use {}: {}. Run `xcectl login`, or ask for a new access file",
            self.path.display(),
            self.access.expiry_notice()
        ))
    }

    fn describe(&self) -> String {
        format!("{} (from {})", self.access.controllers.join(", "), self.path.display())
    }
}
