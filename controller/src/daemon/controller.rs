//! Recovering the state, and starting and stopping the controller's threads.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, anyhow};
use crossbeam_channel::Sender;
use parking_lot::RwLock;
use xce_protocol::message::Role;
use xce_protocol::net::{AccessFile, tls};
use xce_protocol::system::{FolderLock, host_name};

use super::{Event, Reloader, children, credentials};
use crate::authority::Identity;
use crate::commit::thread::{self as commit_thread, Input, Wiring};
use crate::commit::{Core, World};
use crate::config::Config;
use crate::net::EventLoop;
use crate::ops::{self, Shared};
use crate::state::State;
use crate::store::{History, Replica, SqliteLog, snapshot};

pub struct Controller {
    pub shared: Arc<Shared>,
    pub folder: PathBuf,
    /// How programs on this machine reach it.
    pub address: SocketAddr,
    /// The commit thread and the event loop, while they run.
    threads: Option<[JoinHandle<()>; 2]>,
    /// Released before the connections close, so a client that saw the close can start another.
    lock: Option<FolderLock>,
}

impl Controller {
    pub fn start(
        config: &Config,
        folder: &Path,
        reloader: Reloader,
        daemon: Sender<Event>,
    ) -> anyhow::Result<Self> {
        let started = Instant::now();
        let lock = FolderLock::acquire(folder)?;
        children::raise_descriptor_limit();
        let listener = listen(config.listen.as_deref().unwrap_or(Config::DEFAULT_LISTEN), folder)?;
        let (address, advertised) = addresses(listener.local_addr()?, config.advertise.as_deref());
        let (authority, own_access) = credentials::load_or_create(folder, address)?;
        let job_access = authority.issue(&Identity::of_role(Role::Job), Vec::new())?;

        let (position, stored) = snapshot::read(folder)?;
        let replica = Replica::open(SqliteLog::open(folder)?, position)?;
        let state = State::new(stored, authority.token_mint());
        let world = Arc::new(RwLock::new(World::new(state, position)));

        // A peer is in this channel at most once, so it is bounded by their number.
        let (peers, vcpu_queue) = crossbeam_channel::unbounded();
        let (commits, inputs) = crossbeam_channel::bounded(commit_thread::QUEUE_LENGTH);
        let mut event_loop = EventLoop::new(listener, tls::server_config(&own_access)?, peers)?;
        let shared = Arc::new(Shared {
            name: host_name(),
            address: advertised,
            world: world.clone(),
            history: History::open(folder)?,
            tokens: authority.token_mint(),
            authority,
            job_credentials: (job_access.certificate, job_access.key),
            reloader,
            parked: Default::default(),
            workers: Default::default(),
            external: Default::default(),
            commits,
            outbox: event_loop.outbox(),
            daemon: daemon.clone(),
        });
        let lead = (shared.name.clone(), config.cluster());
        let core = Core::start(
            replica,
            world,
            Wiring::new(shared.clone()),
            lead,
            commit_thread::clock(started),
        )?;

        for number in 0..config.vcpus.unwrap_or_else(default_vcpus) {
            let (shared, queue) = (shared.clone(), vcpu_queue.clone());
            crate::spawn(&format!("vcpu-{number}"), move || ops::vcpu(&shared, &queue))?;
        }
        let report = move |result: anyhow::Result<()>| {
            drop(result.map_err(|error| daemon.send(Event::Failed(error))))
        };
        let (report_commit, state_dir) = (report.clone(), folder.to_owned());
        let threads = [
            crate::spawn("commit", move || {
                report_commit(commit_thread::run(core, &inputs, state_dir, started))
            })?,
            crate::spawn("event-loop", move || {
                report(event_loop.run().context("the event loop failed"))
            })?,
        ];
        Ok(Self {
            shared,
            folder: folder.into(),
            address,
            threads: Some(threads),
            lock: Some(lock),
        })
    }

    pub fn admin_access(&self) -> PathBuf {
        self.folder.join(credentials::ADMIN_FILE)
    }

    /// Commits what has been proposed, writes a snapshot, and closes every connection.
    pub fn stop(&mut self) {
        let Some([commit, event_loop]) = self.threads.take() else { return };
        let _ = self.shared.commits.send(Input::Stop);
        let _ = commit.join();
        self.lock = None;
        self.shared.outbox.stop();
        let _ = event_loop.join();
    }
}

/// At least four, since a vcpu may sit in a slow read of history.
fn default_vcpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).clamp(4, 16)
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

/// The address for this machine's programs, and the one for other machines'.
fn addresses(bound: SocketAddr, advertise: Option<&str>) -> (SocketAddr, String) {
    let (port, everywhere) = (bound.port(), bound.ip().is_unspecified());
    let local = match bound {
        SocketAddr::V4(_) if everywhere => (std::net::Ipv4Addr::LOCALHOST, port).into(),
        SocketAddr::V6(_) if everywhere => (std::net::Ipv6Addr::LOCALHOST, port).into(),
        _ => bound,
    };
    let advertised = match advertise {
        Some(host)
            if host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) =>
        {
            host.into()
        }
        Some(host) => format!("{host}:{port}"),
        None if everywhere => format!("{}:{port}", host_name()),
        None => bound.to_string(),
    };
    (local, advertised)
}
