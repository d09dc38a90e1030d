//! Recovering the state, and starting and stopping the controller's threads.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, anyhow, ensure};
use crossbeam_channel::Sender;
use parking_lot::RwLock;
use xce_model::cluster::Candidate;
use xce_protocol::codec::level::{FIRST_LEVEL, LEVEL};
use xce_protocol::message::RELEASE;
use xce_protocol::net::{AccessFile, Candidacy};
use xce_system::{FolderLock, host_name, random_id};

use super::{children, credentials};
use crate::commit::{Clock, Core, LiveState, RaftRole, Settings};
use crate::config::{Config, Reloader, has_port};
use crate::hooks::{self, submit::SubmitHook};
use crate::net::{EventLoop, VcpuQueues};
use crate::ops::VcpuPool;
use crate::replica::{Replica, ReplicaSetup};
use crate::shared::{Event, Input, Shared};
use crate::state::{Profile, Snapshot};
use crate::store::{Backup, History, Log, Position, snapshot};
use crate::threads::commit::{self as commit_thread, QUEUE_LENGTH, Queues};
use crate::threads::history_writer;
use crate::threads::io::ControllerIo;

const VCPUS_PER_EVENT_LOOP: usize = 4;
const SNAPSHOT_AFTER_BYTES: u64 = 4 << 20;
const TRAILING_BYTES: u64 = 16 << 20;

pub struct Controller {
    pub shared: Arc<Shared>,
    pub folder: PathBuf,
    /// The address at which programs on this machine reach the controller.
    pub address: SocketAddr,
    pub vcpus: VcpuQueues,
    candidacy: Candidacy,
    /// These threads are here until the controller stops.
    commit_thread: Option<JoinHandle<()>>,
    event_loops: Vec<JoinHandle<()>>,
    /// The lock is released before the connections close, so a client that saw the close can start
    /// another controller.
    lock: Option<FolderLock>,
}

/// Reads the snapshot and the log. A founder of a new cluster first writes its snapshot.
fn load(
    folder: &Path,
    candidacy: &Candidacy,
    own: &Candidate,
    config: &Config,
) -> anyhow::Result<(Position, Snapshot, Log, Replica)> {
    crate::migration::migrate_folder(folder)?;
    let (mut position, mut stored) = snapshot::read(folder)?;
    let mut log = Log::open(folder)?;
    let mut loaded = log.load(position)?;
    let founders =
        if candidacy.candidate.is_some() { &candidacy.founders } else { std::slice::from_ref(own) };
    if position.index == 0 && !founders.is_empty() {
        (position, stored) = (
            Position::FOUNDING,
            Snapshot::founded_by(founders.iter().cloned(), candidacy.level.unwrap_or(FIRST_LEVEL)),
        );
        snapshot::write(folder, position, &stored)?;
        loaded = log.load(position)?;
    }
    ensure!(
        position.index == 0 || stored.cluster.epoch() == candidacy.epoch,
        "the state in {} is of another epoch than its access file, as after an interrupted `xced \
         recover`; run that again",
        folder.display()
    );
    let setup = ReplicaSetup {
        epoch: candidacy.epoch,
        id: candidacy.id,
        address: own.address(),
        profile: Profile { folder: log.identity()?, level: LEVEL, release: RELEASE.into() },
        election_timeout: config.election_timeout(),
        trailing_bytes: TRAILING_BYTES,
        seed: random_id(),
    };
    let replica =
        Replica::open(setup, (position, stored.cluster.members()), loaded, Clock::read().uptime)?;
    Ok((position, stored, log, replica))
}

impl Controller {
    pub fn start(
        config: &Config,
        folder: &Path,
        access: Option<&Path>,
        reloader: Reloader,
        hooks: hooks::Runner,
        daemon: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let lock = FolderLock::acquire(folder)?;
        children::raise_descriptor_limit();
        Backup::clear_scratch(folder);
        xce_system::remove_unfinished_files(folder);
        let (keyring, candidacy) =
            credentials::load_own(folder, access, !config.candidate.is_empty())?;
        let listener = listen(&config.listen_address(candidacy.candidate.as_ref()), folder)?;
        let (address, advertised) = addresses(listener.local_addr()?, config.advertise.as_deref());
        let candidate = candidacy
            .candidate
            .clone()
            .map_or_else(|| Candidate::at(&host_name(), &advertised), Ok)?;
        let (position, stored, log, replica) = load(folder, &candidacy, &candidate, config)?;
        let live = Arc::new(RwLock::new(LiveState::load(stored, keyring.tokens.clone(), position)));

        // A peer is in one of these channels at most once, so they are bounded by the number of peers.
        let (workers, worker_queue) = crossbeam_channel::unbounded();
        let (others, other_queue) = crossbeam_channel::unbounded();
        let vcpus = VcpuQueues { workers, others };
        let (worker_proposals, worker_proposal_queue) = crossbeam_channel::bounded(QUEUE_LENGTH);
        let (proposals, proposal_queue) = crossbeam_channel::bounded(QUEUE_LENGTH);
        let (raft_messages, raft_queue) = crossbeam_channel::bounded(QUEUE_LENGTH);
        let (reports, report_queue) = crossbeam_channel::unbounded();
        let (tasks, task_queue) = crossbeam_channel::unbounded();
        let queues = Queues {
            proposals: proposal_queue,
            worker_proposals: worker_proposal_queue,
            raft_messages: raft_queue,
            reports: report_queue,
        };
        let vcpu_count = config.vcpus.unwrap_or_else(default_vcpus);
        let loop_count = (vcpu_count / VCPUS_PER_EVENT_LOOP).max(1);
        let (own_loops, event_loops) =
            EventLoop::sharing(listener, loop_count, &keyring.server_tls, &vcpus, &raft_messages)?;

        let shared = Arc::new(Shared {
            unix_groups: Default::default(),
            folder: folder.into(),
            live: live.clone(),
            history: History::open(folder)?,
            is_log_full: false.into(),
            keyring: Arc::new(RwLock::new(Arc::new(keyring))),
            reloader,
            parked: Default::default(),
            workers: Default::default(),
            external: Default::default(),
            apiservers: Default::default(),
            quotas: Default::default(),
            metrics: Default::default(),
            proposals,
            worker_proposals,
            reports,
            event_loops,
            daemon: daemon.clone(),
        });
        shared.follow_ca(&live.read().state.cluster().trust);
        let mut controller = Self {
            shared: shared.clone(),
            folder: folder.into(),
            address,
            vcpus,
            candidacy,
            commit_thread: None,
            event_loops: Vec::new(),
            lock: Some(lock),
        };
        controller.write_admin_access()?;

        let submit_hook = SubmitHook::new(shared.clone(), hooks.clone());
        let pool = Arc::new(VcpuPool::new(shared.clone(), submit_hook));
        for (name, count, queue) in
            [("vcpu", vcpu_count, other_queue), ("worker-vcpu", loop_count, worker_queue)]
        {
            for number in 0..count {
                let (pool, queue) = (pool.clone(), queue.clone());
                crate::spawn(&format!("{name}-{number}"), move || pool.run(&queue))?;
            }
        }
        start_followers(&shared, hooks)?;
        for (number, event_loop) in own_loops.into_iter().enumerate() {
            controller.event_loops.push(start_event_loop(number, event_loop, shared.clone())?);
        }
        let settings =
            Settings { conf: config.cluster(), candidate, snapshot_after: SNAPSHOT_AFTER_BYTES };
        let io = ControllerIo::new(shared.clone(), tasks)?;
        let core = Core::new(replica, live, io, settings, Clock::read());
        let history_writer = crate::spawn("history-writer", move || {
            history_writer::run(&shared, &task_queue, position.index)
        })?;
        controller.commit_thread = Some(crate::spawn("commit", move || {
            let ended = commit_thread::run(core, log, &queues, history_writer);
            let _ = daemon.send(ended.map_or_else(Event::Failed, Event::Ended));
        })?);
        Ok(controller)
    }

    pub fn is_lone(&self) -> bool {
        self.shared.live.read().state.cluster().members().is_lone()
    }

    pub fn leads(&self) -> bool {
        matches!(self.shared.live.read().role, RaftRole::Leader { .. })
    }

    /// Whether the controller was given its name and address, as a candidate.
    pub fn has_fixed_address(&self) -> bool {
        self.candidacy.candidate.is_some()
    }

    /// How programs on this machine reach the controllers, this one first.
    pub fn addresses(&self) -> Vec<String> {
        let members = self.shared.live.read().state.cluster().members().clone();
        let others = members.by_id.iter().filter(|(id, _)| **id != self.candidacy.id);
        let others = others.map(|(_, member)| member.candidate.address());
        std::iter::once(self.address.to_string()).chain(others).collect()
    }

    pub fn admin_access(&self) -> PathBuf {
        self.folder.join(credentials::ADMIN_FILE)
    }

    fn write_admin_access(&self) -> anyhow::Result<()> {
        let (path, admin) = (self.admin_access(), credentials::administrator());
        credentials::provide(&self.shared, &path, &admin, self.addresses())
    }

    pub fn renew_admin_access(&self) {
        if let Err(error) = self.write_admin_access() {
            tracing::warn!("{error:#}");
        }
    }

    /// Commits what has been proposed or hands over the lead, writes a snapshot, and closes every
    /// connection. With `everywhere`, the other controllers stop too.
    pub fn stop(&mut self, everywhere: bool) {
        let Some(commit) = self.commit_thread.take() else { return };
        let _ = self.shared.reports.send(Ok(Input::Stop { everywhere }));
        let _ = commit.join();
        self.lock = None;
        self.shared.event_loops.stop();
        for event_loop in self.event_loops.drain(..) {
            let _ = event_loop.join();
        }
    }
}

/// Starts the threads that follow the state, and act on it outside the controller.
fn start_followers(shared: &Arc<Shared>, hooks: hooks::Runner) -> std::io::Result<()> {
    let notifier = crate::notify::Notifier::new(shared.clone(), hooks.clone());
    crate::spawn("notifier", move || notifier.run())?;
    let (fenced, runner) = (shared.clone(), hooks.clone());
    crate::spawn("fence", move || hooks::fence::follow(&fenced, &runner))?;
    let (followed, scaled) = (shared.clone(), shared.clone());
    crate::spawn("event-hooks", move || hooks::events::follow(&followed, &hooks))?;
    crate::spawn("autoscaler", move || crate::provision::run(&scaled))?;
    Ok(())
}

fn start_event_loop(
    number: usize,
    mut event_loop: EventLoop,
    shared: Arc<Shared>,
) -> std::io::Result<JoinHandle<()>> {
    crate::spawn(&format!("event-loop-{number}"), move || {
        if let Err(error) =
            event_loop.run(&shared.metrics.event_loop).context("an event loop failed")
        {
            let _ = shared.daemon.send(Event::Failed(error));
        }
    })
}

/// There are at least four vcpus, since one may sit in a slow read of history.
fn default_vcpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).clamp(4, 32)
}

/// For port 0, the last start's port is tried first, so that issued access files stay right.
fn listen(address: &str, folder: &Path) -> anyhow::Result<TcpListener> {
    let last_port = || {
        let access = AccessFile::read(&folder.join(credentials::ADMIN_FILE)).ok()?;
        let (host, port) =
            (address.strip_suffix(":0")?, access.controllers.first()?.rsplit_once(':')?.1);
        TcpListener::bind(format!("{host}:{port}")).ok()
    };
    last_port().map_or_else(|| TcpListener::bind(address), Ok).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("cannot listen on {address}: the port is in use. Stop what has it, or set another `listen` address")
        }
        _ => anyhow!("cannot listen on {address}: {error}"),
    })
}

/// The address for programs on this machine, and the address for those on other machines.
fn addresses(bound: SocketAddr, advertise: Option<&str>) -> (SocketAddr, String) {
    let (port, everywhere) = (bound.port(), bound.ip().is_unspecified());
    let local = match bound {
        SocketAddr::V4(_) if everywhere => (Ipv4Addr::LOCALHOST, port).into(),
        SocketAddr::V6(_) if everywhere => (Ipv6Addr::LOCALHOST, port).into(),
        _ => bound,
    };
    let advertised = match advertise {
        // The last group of a bare IPv6 address would pass for a port.
        Some(host) if host.parse::<Ipv6Addr>().is_ok() => format!("[{host}]:{port}"),
        Some(host) if has_port(host) => host.into(),
        Some(host) => format!("{host}:{port}"),
        None if everywhere => format!("{}:{port}", host_name()),
        None => bound.to_string(),
    };
    (local, advertised)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_host_gets_the_port_unless_it_has_one() {
        for (given, expected) in [
            ("head", "head:7460"),
            ("head:99", "head:99"),
            ("2001:db8::1", "[2001:db8::1]:7460"),
            ("[2001:db8::1]", "[2001:db8::1]:7460"),
            ("[2001:db8::1]:99", "[2001:db8::1]:99"),
        ] {
            assert_eq!(addresses("[::]:7460".parse().unwrap(), Some(given)).1, expected);
        }
    }
}
