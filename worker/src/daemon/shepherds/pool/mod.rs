//! The daemon's shepherds: starting them, choosing among them, and letting them go.

mod cpus;
mod memory;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use slab::Slab;
use xce_model::job::{JobOption, Runtime};
use xce_model::{AttemptId, BString};
use xce_protocol::message::{Action, JobLaunch};

use super::pinning::Preferences;
use super::sockets::Sockets;
use super::throttle::Throttle;
use crate::account::Owner;
use crate::channel::{Channel, Command, Launch, Notice, Setup, SiteSettings, ToShepherd};
use crate::daemon::host::Cpu;
use crate::gpu::Inventory;
use crate::journal::{Entry, Segment};
use crate::predecessors;
use crate::shepherd_id::{self, ShepherdId};
use crate::sweep::Orphan;

const IDLE_LIFE: Duration = Duration::from_secs(30);

type ShepherdChannel = Channel<Notice, ToShepherd>;

struct Shepherd {
    id: ShepherdId,
    channel: ShepherdChannel,
    awaits_writable: bool,
    /// The shepherd's process. An adopted shepherd is not this daemon's child.
    child: Option<Child>,
    /// The owner for whom the shepherd can run further attempts, if it can run any.
    serves: Option<Owner>,
    job_launch: Option<Arc<JobLaunch>>,
    running: Option<(AttemptId, Segment)>,
    cpus: Vec<usize>,
    /// The GPUs of the last attempt, if it was a call. The function's process stays for a next call,
    /// with whatever it has in their memory.
    function_gpus: Vec<String>,
    preferences: Preferences,
    /// A suspended job's CPUs count as free.
    is_suspended: bool,
    /// The bytes of memory that the running attempt has claimed.
    claim: u64,
    /// The bytes that the running attempt uses, if it has claimed none.
    unclaimed: u64,
    /// The most that the pool's helper process may hold while the shepherd is idle.
    warm_bytes: u64,
}

impl Shepherd {
    /// The pool whose helper process the shepherd may have.
    fn pool(&self) -> Option<&BString> {
        self.job_launch.as_ref()?.spec.options.pool()
    }
}

pub enum PoolEvent {
    /// A notice from the shepherd of this attempt.
    Notice(AttemptId, Notice),
    Orphaned(Orphan),
    DiedIdle(ShepherdId),
}

pub struct Pool {
    registry: Registry,
    /// A shepherd's token is this number plus its key.
    first_token: usize,
    sockets: Sockets,
    shepherds: Slab<Shepherd>,
    busy: HashMap<AttemptId, usize>,
    /// The keys of the idle shepherds, with the time since which each is idle, oldest first.
    idle: VecDeque<(usize, Instant)>,
    unreaped: Vec<Child>,
    throttle: Throttle,
    pinnable: Vec<Cpu>,
    gpus: Inventory,
    /// The attempts that have moved to other CPUs, since their own were taken.
    moves: Vec<(AttemptId, Vec<usize>)>,
}

impl Pool {
    pub fn new(
        registry: Registry,
        first_token: usize,
        sockets: Sockets,
        throttle: Throttle,
    ) -> Self {
        Self {
            registry,
            first_token,
            sockets,
            shepherds: Slab::new(),
            busy: HashMap::new(),
            idle: VecDeque::new(),
            unreaped: Vec::new(),
            throttle,
            pinnable: Vec::new(),
            gpus: Inventory::default(),
            moves: Vec::new(),
        }
    }

    /// Takes over an earlier daemon's shepherd, and returns its token. The socket may be readable
    /// already.
    pub fn adopt(
        &mut self,
        socket: UnixStream,
        attempt: AttemptId,
        entry: &Entry,
    ) -> io::Result<Token> {
        let key = self.insert(entry.shepherd, Channel::new(socket)?)?;
        let shepherd = &mut self.shepherds[key];
        (shepherd.running, shepherd.cpus) = (Some((attempt, entry.segment)), entry.cpus.clone());
        shepherd.claim = entry.claim;
        self.busy.insert(attempt, key);
        Ok(Token(self.first_token + key))
    }

    pub fn set_gpus(&mut self, gpus: Inventory) {
        self.gpus = gpus;
    }

    pub fn has_room(&self, now: Instant) -> bool {
        self.busy.len() < self.throttle.allowed(now)
    }

    /// Chooses the launch's CPUs and its view of the GPUs, and hands the launch to a shepherd.
    pub fn launch(
        &mut self,
        site: &SiteSettings,
        owner: Owner,
        job_launch: &Arc<JobLaunch>,
        mut launch: Launch,
    ) -> io::Result<()> {
        let serves = |&(key, _): &(usize, _)| self.shepherds[key].serves.as_ref() == Some(&owner);
        let gpus = &launch.assignment.gpus;
        let pool = job_launch.spec.options.pool();
        let is_warm = |it: &(usize, _)| {
            let shepherd = &self.shepherds[it.0];
            serves(it) && shepherd.function_gpus == *gpus && shepherd.pool() == pool
        };
        // A new shepherd costs far less than what another pool's helper has loaded.
        let is_free = |it: &(usize, _)| {
            serves(it) && self.shepherds[it.0].pool().is_none_or(|other| Some(other) == pool)
        };
        let at =
            self.idle.iter().rposition(is_warm).or_else(|| self.idle.iter().rposition(is_free));
        let key = match at.and_then(|at| self.idle.remove(at)) {
            Some((key, _)) => key,
            None => self.spawn(site, owner)?,
        };
        self.retire_idle_if(|other| {
            let is_sibling = other.job_launch.as_ref().is_some_and(|it| it.job == job_launch.job)
                || (pool.is_some() && other.pool() == pool);
            !is_sibling && other.function_gpus.iter().any(|id| gpus.contains(id))
        });
        let options = &job_launch.spec.options;
        self.shepherds[key].function_gpus = options.function().map_or(Vec::new(), |_| gpus.clone());
        // Podman would carry one job's mounts over to the user's next job.
        let may_hide =
            site.runtime_for(options).is_none_or(|(runtime, _)| *runtime != Runtime::Podman);
        launch.gpus = self.gpus.view(&launch.assignment, may_hide);
        let nodes = launch.gpus.own.iter().filter_map(|gpu| gpu.numa_node).collect();
        let whole_cores = options.has(JobOption::WholeCores);
        self.shepherds[key].preferences = Preferences { nodes, whole_cores };
        launch.cpus = self.choose_cpus(key, launch.assignment.cpus as usize);

        let shepherd = &mut self.shepherds[key];
        shepherd.cpus.clone_from(&launch.cpus);
        (shepherd.claim, shepherd.unclaimed) = (launch.assignment.mem.map_or(0, |mem| mem.0), 0);
        (shepherd.running, shepherd.is_suspended) = (Some((launch.attempt, launch.segment)), false);
        self.busy.insert(launch.attempt, key);
        let last = shepherd.job_launch.replace(job_launch.clone());
        if last.is_none_or(|last| !Arc::ptr_eq(&last, job_launch) && last != *job_launch) {
            shepherd.channel.queue(&ToShepherd::Job(job_launch.clone()));
        }
        self.send_to(key, &ToShepherd::Launch(launch));
        if whole_cores {
            for other in self.keys().into_iter().filter(|&other| other != key) {
                self.move_if_crowded(other);
            }
        }
        Ok(())
    }

    /// The attempt that each busy shepherd runs.
    pub fn attempts_by_shepherd(&self) -> HashMap<ShepherdId, AttemptId> {
        self.busy.iter().map(|(&attempt, &key)| (self.shepherds[key].id, attempt)).collect()
    }

    pub fn has(&self, attempt: AttemptId) -> bool {
        self.busy.contains_key(&attempt)
    }

    /// Sends a command to the attempt's shepherd, if the attempt has one.
    pub fn send(&mut self, attempt: AttemptId, command: Command) {
        if let Some(&key) = self.busy.get(&attempt) {
            if let Command::Act(Action::SetMemory(limit)) = command {
                (self.shepherds[key].claim, self.shepherds[key].unclaimed) = (limit.0, 0);
            }
            if let Command::Act(Action::Resume) = command {
                // The job may have lent its GPUs, and needs all of their memory back.
                self.retire_idle_if(|other| !other.function_gpus.is_empty());
            }
            self.send_to(key, &ToShepherd::Command(command));
        }
    }

    /// Sends samples to the busy shepherds. One that has stopped reading gets none, or they would pile up.
    pub fn send_samples(&mut self, command: Command) {
        let message = ToShepherd::Command(command);
        for key in Vec::from_iter(self.busy.values().copied()) {
            if !self.shepherds[key].channel.has_backlog() {
                self.send_to(key, &message);
            }
        }
    }

    pub fn broadcast(&mut self, command: Command) {
        let message = ToShepherd::Command(command);
        for key in self.keys() {
            self.send_to(key, &message);
        }
    }

    /// Reads from and writes to a shepherd's socket. `is_closing` says that the end of the stream
    /// has arrived.
    pub fn handle_ready(&mut self, token: Token, is_closing: bool, now: Instant) -> Vec<PoolEvent> {
        let key = token.0 - self.first_token;
        let Some(shepherd) = self.shepherds.get_mut(key) else { return Vec::new() };
        let is_alive = shepherd.channel.fill(is_closing);
        let (mut events, mut has_resumed) = (Vec::new(), false);
        while let Some(notice) = shepherd.channel.pop() {
            let Some((attempt, segment)) = shepherd.running else { continue };
            match &notice {
                Notice::Suspended(suspended) => {
                    has_resumed = !suspended && (has_resumed || shepherd.is_suspended);
                    shepherd.is_suspended = *suspended;
                }
                Notice::UnclaimedMemory(bytes) => shepherd.unclaimed = *bytes,
                Notice::Ended { outcome, .. } => {
                    shepherd.running = outcome.successor_of(attempt).map(|next| (next, segment));
                    shepherd.warm_bytes = shepherd.pool().map_or(0, |_| outcome.peak_mem.0);
                    self.busy.remove(&attempt);
                    if let Some((successor, _)) = shepherd.running {
                        self.busy.insert(successor, key);
                        shepherd.channel.queue(&ToShepherd::Command(Command::Proceed));
                    } else {
                        self.idle.push_back((key, now));
                    }
                }
                _ => {}
            }
            events.push(PoolEvent::Notice(attempt, notice));
        }
        let (id, running, is_spent) = (shepherd.id, shepherd.running, shepherd.serves.is_none());
        if has_resumed {
            self.move_if_crowded(key);
        }
        if !is_alive {
            events.push(running.map_or(PoolEvent::DiedIdle(id), |(attempt, segment)| {
                PoolEvent::Orphaned(Orphan { attempt, shepherd: id, segment, is_fresh: true })
            }));
        }
        match !is_alive || (running.is_none() && is_spent) {
            true => self.retire(key),
            false => self.flush(key),
        }
        events
    }

    /// Frees what the idle shepherds hold, and slows launches down.
    pub fn handle_shortage(&mut self, now: Instant) {
        self.retire_idle();
        self.throttle.handle_shortage(self.busy.len(), now);
    }

    /// Gives no further attempt to any present shepherd, as their setup is out of date.
    pub fn retire_all(&mut self) {
        self.retire_idle();
        self.shepherds.iter_mut().for_each(|(_, shepherd)| shepherd.serves = None);
    }

    pub fn retire_expired(&mut self, now: Instant) {
        while let Some(&(key, _)) = self.idle.front().filter(|(_, at)| *at + IDLE_LIFE <= now) {
            self.retire(key);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.idle.front().map(|(_, since)| *since + IDLE_LIFE)
    }

    pub fn reap(&mut self) {
        self.unreaped.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    }

    /// Lets the idle shepherds go, and gives them a moment to clear up. The busy shepherds carry
    /// on.
    pub fn close(&mut self) {
        self.retire_idle();
        let deadline = Instant::now() + Duration::from_millis(500);
        while !self.unreaped.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            self.keys().into_iter().for_each(|key| self.flush(key));
            self.reap();
        }
    }

    fn keys(&self) -> Vec<usize> {
        self.shepherds.iter().map(|(key, _)| key).collect()
    }

    fn spawn(&mut self, site: &SiteSettings, owner: Owner) -> io::Result<usize> {
        if let Some(&(key, _)) = self.idle.front()
            && self.shepherds.len() >= self.throttle.ceiling()
        {
            self.retire(key);
        }
        let (id, (ours, theirs)) = (ShepherdId::random(), UnixStream::pair()?);
        let key = self.insert(id, Channel::new(ours)?)?;
        let spawned = self.sockets.bind(id).and_then(|listener| {
            // `/proc/self/exe` is the running program even if its file has been replaced.
            let mut command = process::Command::new("/proc/self/exe");
            command.arg0(shepherd_id::NAME).args(predecessors::label(site, id));
            command.current_dir("/").stderr(Stdio::null());
            command.stdin(OwnedFd::from(theirs)).stdout(OwnedFd::from(listener)).spawn()
        });
        if spawned.is_err() {
            self.retire(key);
        }
        let child = spawned?;
        let shepherd = &mut self.shepherds[key];
        (shepherd.child, shepherd.serves) = (Some(child), Some(owner.clone()));
        shepherd.channel.queue(&ToShepherd::Setup(Box::new(Setup {
            id,
            owner,
            site: site.clone(),
        })));
        Ok(key)
    }

    fn insert(&mut self, id: ShepherdId, channel: ShepherdChannel) -> io::Result<usize> {
        let token = Token(self.first_token + self.shepherds.vacant_key());
        self.registry.register(
            &mut SourceFd(&channel.as_fd().as_raw_fd()),
            token,
            Interest::READABLE,
        )?;
        Ok(self.shepherds.insert(Shepherd {
            id,
            channel,
            awaits_writable: false,
            warm_bytes: 0,
            child: None,
            serves: None,
            job_launch: None,
            running: None,
            cpus: Vec::new(),
            function_gpus: Vec::new(),
            preferences: Preferences::default(),
            is_suspended: false,
            claim: 0,
            unclaimed: 0,
        }))
    }

    fn send_to(&mut self, key: usize, message: &ToShepherd) {
        self.shepherds[key].channel.queue(message);
        self.flush(key);
    }

    fn flush(&mut self, key: usize) {
        let Shepherd { channel, awaits_writable, .. } = &mut self.shepherds[key];
        channel.flush();
        // A standing interest in writing would wake the daemon each time that the shepherd reads.
        if *awaits_writable != channel.has_backlog() {
            *awaits_writable = channel.has_backlog();
            let interest = match awaits_writable {
                true => Interest::READABLE | Interest::WRITABLE,
                false => Interest::READABLE,
            };
            let mut source = SourceFd(&channel.as_fd().as_raw_fd());
            let _ = self.registry.reregister(&mut source, Token(self.first_token + key), interest);
        }
    }

    pub fn retire_idle(&mut self) {
        while let Some(&(key, _)) = self.idle.front() {
            self.retire(key);
        }
    }

    fn retire_idle_if(&mut self, is_in_the_way: impl Fn(&Shepherd) -> bool) {
        let keys = self.idle.iter().map(|&(key, _)| key);
        for key in Vec::from_iter(keys.filter(|&key| is_in_the_way(&self.shepherds[key]))) {
            self.retire(key);
        }
    }

    /// Forgets a shepherd and closes its channel, at which an idle shepherd exits.
    fn retire(&mut self, key: usize) {
        let shepherd = self.shepherds.remove(key);
        self.idle.retain(|&(idle, _)| idle != key);
        if let Some((attempt, _)) = shepherd.running {
            self.busy.remove(&attempt);
        }
        self.sockets.remove(shepherd.id);
        self.unreaped.extend(shepherd.child);
        self.reap();
    }
}
