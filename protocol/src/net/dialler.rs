//! Finding the controller that leads. Clients and workers all dial through [`Dialler`].
//!
//! The dialler works in rounds. Each round reads the access file afresh, since a restarted
//! controller may have moved, and tries every address once. An address that a controller has named
//! as the leader's goes first. A pause follows each round in which no leader answered.
//!
//! Only [`Dialler::dial`] and [`Dialler::ask`] may block. After each dial, report what came of it
//! with a `handle_*` method, and dial again no earlier than [`Dialler::ready_at`].

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use xce_model::{Invalid, invalid};

use super::{AccessFile, Amendment, BlockingLink, Link, LinkError, Outgoing, tls};
use crate::message::{Answer, Hello, Redirect, Reply, Request};

/// For this many rounds, controllers that answer without a leader are taken to be electing one.
const ELECTION_ROUNDS: u32 = 40;

/// How eagerly a kind of program dials.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    first_pause: Duration,
    /// Each pause is this many percent of the one before.
    growth_percent: u32,
    longest_pause: Duration,
    /// The longest pause while controllers answer but none leads.
    longest_election_pause: Duration,
    /// How long one of several controllers gets to answer, so that a dead machine is soon left. The
    /// limit doubles with each timeout at that address, in case the controller is only slow.
    first_greeting_limit: Duration,
    most_doublings: u32,
}

impl Backoff {
    /// For a client, whose user is waiting.
    pub const CLIENT: Self = Self {
        first_pause: Duration::from_millis(5),
        growth_percent: 200,
        longest_pause: Duration::from_millis(250),
        longest_election_pause: Duration::from_millis(50),
        first_greeting_limit: Duration::from_millis(300),
        most_doublings: 4,
    };

    /// For a worker, thousands of which dial at once after a failover.
    pub const WORKER: Self = Self {
        first_pause: Duration::from_millis(50),
        growth_percent: 150,
        longest_pause: Duration::from_secs(1),
        longest_election_pause: Duration::from_secs(1),
        first_greeting_limit: Duration::from_millis(750),
        most_doublings: 8,
    };
}

/// A change to the access file, which the caller writes from a thread that may block.
#[must_use]
pub struct AccessUpdate {
    access: AccessFile,
    path: PathBuf,
    amendment: Amendment,
}

impl AccessUpdate {
    pub fn write(self) -> io::Result<()> {
        self.access.amend(&self.path, self.amendment)
    }
}

pub struct Dialler {
    backoff: Backoff,
    path: PathBuf,
    access: AccessFile,
    tls: Arc<ClientConfig>,
    /// The cluster's own list of its controllers, which is newer than the file's.
    learned: Vec<String>,
    has_dialled: bool,
    /// The addresses of this round, before and after they are dialled.
    untried: VecDeque<SocketAddr>,
    tried: Vec<SocketAddr>,
    dialled_at: Instant,
    /// How often each address has timed out since a leader last answered.
    timeouts: BTreeMap<SocketAddr, u32>,
    /// What a controller that does not lead has said in this round.
    redirect: Option<Redirect>,
    /// The redirect names a leader whose address has yet to be looked up in this round.
    must_follow_redirect: bool,
    /// A leader has answered, which has ended the round.
    has_found_leader: bool,
    /// The number of rounds in a row in which no leader answered.
    failed_rounds: u32,
    /// When this round began, or when the next may begin.
    round_start: Instant,
    pause: Duration,
}

impl Dialler {
    /// Reads the access file at `path`.
    pub fn new(path: &Path, backoff: Backoff) -> Result<Self, Invalid> {
        // The program may change its folder before the file is read again.
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let access = AccessFile::read(&path)?;
        let tls =
            tls::client_config(&access).map_err(|cause| invalid!("{}: {cause}", path.display()))?;
        Ok(Self::of(path, access, tls, backoff))
    }

    fn of(path: PathBuf, access: AccessFile, tls: Arc<ClientConfig>, backoff: Backoff) -> Self {
        let now = Instant::now();
        Self {
            backoff,
            path,
            access,
            tls,
            learned: Vec::new(),
            has_dialled: false,
            untried: VecDeque::new(),
            tried: Vec::new(),
            dialled_at: now,
            timeouts: BTreeMap::new(),
            redirect: None,
            must_follow_redirect: false,
            has_found_leader: false,
            failed_rounds: 0,
            round_start: now,
            pause: Duration::ZERO,
        }
    }

    /// Also dials these controllers, which an earlier process has learned of.
    pub fn with_controllers(self, learned: Vec<String>) -> Self {
        Self { learned, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The access file as it was when last read.
    pub fn access(&self) -> &AccessFile {
        &self.access
    }

    /// The address that was last dialled.
    pub fn address(&self) -> Option<SocketAddr> {
        self.tried.last().copied()
    }

    /// What a controller that does not lead has said in this round.
    pub fn redirect(&self) -> Option<&Redirect> {
        self.redirect.as_ref()
    }

    /// When [`Self::dial`] may next be called.
    pub fn ready_at(&self) -> Instant {
        self.round_start
    }

    /// How long the address that was last dialled gets to answer, if there are others to try.
    pub fn greeting_limit(&self) -> Option<Duration> {
        let timeouts = self.address().and_then(|address| self.timeouts.get(&address).copied());
        let doublings = timeouts.unwrap_or(0).min(self.backoff.most_doublings);
        self.has_several_controllers().then(|| self.backoff.first_greeting_limit * (1 << doublings))
    }

    /// Starts to connect to the next address, and queues the hello as the request `hello_id`. It may
    /// block while it reads the access file and looks names up.
    pub fn dial(&mut self, hello_id: u32, hello: Hello, now: Instant) -> Result<Link, LinkError> {
        let mut link = Link::dial(self.next_address(now)?, self.tls.clone())?;
        let hello = Outgoing::request(hello_id, &Request::Hello(hello));
        link.send(&hello.map_err(LinkError::Oversized)?);
        Ok(link)
    }

    /// Blocks for one round, and returns the leader's answer to the request, or else why the last
    /// address gave none. Each address may be silent for `timeout`.
    pub fn ask(mut self, request: &Request, timeout: Duration) -> Result<Answer, String> {
        loop {
            let asked = self.dial(1, Hello::new(None), Instant::now()).and_then(|link| {
                let mut link = BlockingLink::new(link, timeout)?;
                link.queue(2, request)?;
                link.answer_to(2)
            });
            let failure = match asked {
                Ok(Ok(Reply::Redirect(redirect))) => {
                    self.handle_redirect(redirect.clone());
                    redirect.why
                }
                Ok(answer) => return Ok(answer),
                Err(error) => error.to_string(),
            };
            if self.handle_failure(Instant::now()).is_some() {
                return Err(failure);
            }
        }
    }

    /// The leader has answered, so the next dial starts afresh.
    pub fn handle_success(&mut self, now: Instant) {
        self.end_round();
        self.timeouts.clear();
        (self.pause, self.failed_rounds, self.redirect) = (Duration::ZERO, 0, None);
        // A leader that hangs up at once, every time, must not cause a busy loop.
        self.round_start = now + self.backoff.first_pause;
    }

    /// The controller does not lead. Unless it had answered as the leader before, also call
    /// [`Self::handle_failure`].
    pub fn handle_redirect(&mut self, redirect: Redirect) {
        self.must_follow_redirect = redirect.leader.is_some() && !self.has_found_leader;
        self.redirect = Some(redirect);
    }

    /// The leader has said to come back later, which ends the round. Returns when the round began.
    pub fn handle_busy(&mut self, now: Instant) -> Instant {
        self.end_round();
        self.handle_failure(now).unwrap_or(now)
    }

    /// No leader answered at the last address. If that ends the round, returns when the round began.
    pub fn handle_failure(&mut self, now: Instant) -> Option<Instant> {
        let Backoff { first_pause, growth_percent, first_greeting_limit, .. } = self.backoff;
        if let Some(address) = self.address()
            && now >= self.dialled_at + first_greeting_limit
        {
            *self.timeouts.entry(address).or_default() += 1;
        }
        if !self.is_round_over() {
            return None;
        }
        self.failed_rounds = self.failed_rounds.saturating_add(1);
        let longest = match self.redirect.is_some() && self.failed_rounds < ELECTION_ROUNDS {
            true => self.backoff.longest_election_pause,
            false => self.backoff.longest_pause,
        };
        self.pause = (self.pause * growth_percent / 100).clamp(first_pause, longest);
        Some(std::mem::replace(&mut self.round_start, now + self.pause))
    }

    /// A controller has listed the cluster's controllers. Returns an update if the access file lacks
    /// any of them.
    pub fn handle_controllers(&mut self, addresses: Vec<String>) -> Option<AccessUpdate> {
        self.learned = addresses;
        let lacks_some = self.access.controllers_with(&self.learned) != self.access.controllers;
        lacks_some.then(|| self.update(Amendment::Controllers(self.learned.clone())))
    }

    /// The update for an amendment that a controller has sent.
    pub fn update(&self, amendment: Amendment) -> AccessUpdate {
        AccessUpdate { access: self.access.clone(), path: self.path.clone(), amendment }
    }

    fn has_several_controllers(&self) -> bool {
        self.access.controllers.len() > 1 || self.learned.len() > 1
    }

    fn is_round_over(&self) -> bool {
        self.untried.is_empty() && !self.must_follow_redirect
    }

    fn end_round(&mut self) {
        self.untried.clear();
        (self.has_found_leader, self.must_follow_redirect) = (true, false);
    }

    fn next_address(&mut self, now: Instant) -> Result<SocketAddr, LinkError> {
        self.dialled_at = now;
        if self.is_round_over() {
            self.begin_round(now)?;
        } else if std::mem::take(&mut self.must_follow_redirect) {
            self.put_leader_first();
        }
        // Only a redirect to an address that this round has tried leaves nothing to dial.
        let why =
            || self.redirect.as_ref().map(|redirect| redirect.why.clone()).unwrap_or_default();
        let address = self.untried.pop_front().ok_or_else(|| io::Error::other(why()))?;
        self.tried.push(address);
        Ok(address)
    }

    fn begin_round(&mut self, now: Instant) -> Result<(), LinkError> {
        if std::mem::replace(&mut self.has_dialled, true) {
            self.reread();
        }
        (self.round_start, self.has_found_leader) = (now, false);
        self.untried =
            self.access.resolve_with(&self.learned).map_err(LinkError::Unresolved)?.into();
        // Among several controllers, the one that has just been lost is the least likely to lead. A
        // lone controller is likeliest to come back at the same address.
        let lost = self.address().filter(|_| self.failed_rounds == 0);
        if let Some(position) = self.untried.iter().position(|&address| Some(address) == lost) {
            self.untried.rotate_left(position + usize::from(self.has_several_controllers()));
        }
        self.tried.clear();
        self.put_leader_first();
        self.redirect = None;
        self.untried.make_contiguous().sort_by_key(|address| self.timeouts.contains_key(address));
        Ok(())
    }

    fn put_leader_first(&mut self) {
        let leader = self.redirect.as_ref().and_then(|redirect| redirect.leader.as_ref());
        let found = leader.into_iter().flat_map(|leader| leader.to_socket_addrs()).flatten();
        for address in found.filter(|address| !self.tried.contains(address)) {
            self.untried.retain(|other| *other != address);
            self.untried.push_front(address);
        }
    }

    /// A file that is unusable just now may be in the middle of being replaced, so the last one stays.
    fn reread(&mut self) {
        if let Ok(access) = AccessFile::read(&self.path)
            && access != self.access
            && let Ok(tls) = tls::client_config(&access)
        {
            if (&access.controllers, &access.ca) != (&self.access.controllers, &self.access.ca) {
                self.learned.clear();
            }
            (self.access, self.tls) = (access, tls);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A dialler for controllers on these loopback ports. The tests only ask it for addresses.
    fn dialler(ports: &[u16], backoff: Backoff) -> Dialler {
        let access = AccessFile {
            version: AccessFile::VERSION,
            controllers: ports.iter().map(|port| format!("127.0.0.1:{port}")).collect(),
            ca: String::new(),
            certificate: String::new(),
            key: String::new(),
            ca_key: None,
            candidacy: None,
        };
        let provider = tls::provider();
        let tls =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let tls = tls.unwrap().with_root_certificates(rustls::RootCertStore::empty());
        Dialler::of(PathBuf::new(), access, tls.with_no_client_auth().into(), backoff)
    }

    fn next_port(dialler: &mut Dialler, now: Instant) -> Option<u16> {
        dialler.next_address(now).ok().map(|address| address.port())
    }

    fn redirect_to(port: u16) -> Redirect {
        Redirect { leader: Some(format!("127.0.0.1:{port}")), why: "it does not lead".into() }
    }

    #[test]
    fn a_redirect_is_followed_at_once_and_a_circle_of_them_ends_the_round() {
        let (mut dialler, now) = (dialler(&[1], Backoff::WORKER), Instant::now());
        for (port, leader) in [(1, 9), (9, 1)] {
            assert_eq!(next_port(&mut dialler, now), Some(port));
            dialler.handle_redirect(redirect_to(leader));
            assert_eq!((dialler.handle_failure(now), dialler.ready_at()), (None, now));
        }
        assert_eq!(next_port(&mut dialler, now), None);
        assert_eq!(dialler.handle_failure(now), Some(now));
        assert_eq!(dialler.ready_at(), now + Backoff::WORKER.first_pause);
    }

    #[test]
    fn a_lost_leader_and_a_silent_controller_are_tried_last() {
        let (mut dialler, now) = (dialler(&[1, 2, 3], Backoff::CLIENT), Instant::now());
        assert_eq!(next_port(&mut dialler, now), Some(1));
        dialler.handle_success(now);
        let limit = dialler.greeting_limit().unwrap();
        for (port, silence) in [(2, limit), (3, Duration::ZERO), (1, Duration::ZERO)] {
            assert_eq!(next_port(&mut dialler, now), Some(port));
            dialler.handle_failure(now + silence);
        }
        assert_eq!([(); 3].map(|()| next_port(&mut dialler, now).unwrap()), [1, 3, 2]);
        assert_eq!(dialler.greeting_limit(), Some(2 * limit));
    }

    #[test]
    fn pauses_grow_to_their_limit_until_a_leader_answers() {
        let (mut dialler, now) = (dialler(&[1], Backoff::CLIENT), Instant::now());
        let fail = |dialler: &mut Dialler| {
            next_port(dialler, now);
            dialler.handle_failure(now);
            (dialler.ready_at() - now).as_millis()
        };
        assert_eq!([(); 8].map(|()| fail(&mut dialler)), [5, 10, 20, 40, 80, 160, 250, 250]);
        dialler.handle_success(now);
        assert_eq!(fail(&mut dialler), 5);
    }
}
