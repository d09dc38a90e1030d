//! The daemon: one thread that waits for the controller, the shepherds, signals and its helpers.

mod controller;
mod detect;
mod errands;
mod helpers;
mod incompatible;
mod jobs;
mod leaving;
mod output;
mod pool;
mod recovery;
mod relays;
mod runtime;
mod sockets;
#[cfg(test)]
mod tests;
mod throttle;
mod upkeep;
mod uplink;

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use crossbeam_channel::Receiver;
use mio::{Events, Interest, Poll, Token, Waker};
use signal_hook_mio::v1_0::Signals;
use xce_model::cluster::Timing;
use xce_model::fault::Fault;
use xce_model::host::{Containment, Offer};
use xce_model::job::Runtime;
use xce_protocol::message::Output;
use xce_protocol::net::{AccessFile, tls};
use xce_system::{FolderLock, LockError};

use crate::account::Accounts;
use crate::attempts::AttemptTable;
use crate::channel::SiteSettings;
use crate::config::Config;
use crate::journal::Journal;
use crate::state_folder::{Identity, StateFolder};
use crate::sweep::{Orphan, SweepResult};
use crate::{cgroup, scratch};
use detect::Hardware;
use errands::StepRelays;
use helpers::{Mailbox, ThreadPool};
use incompatible::IncompatibleShepherds;
use pool::Pool;
use relays::StreamRelays;
use sockets::Sockets;
use throttle::Throttle;
use upkeep::Upkeep;
use uplink::{Breach, Route, Uplink};

const LINK: Token = Token(0);
const SIGNAL: Token = Token(1);
const MAIL: Token = Token(2);
const INCOMPATIBLE: Token = Token(3);
const FIRST_SHEPHERD: usize = 4;

/// How long a worker that has just been told to exit, or killed, may take to let go of its folder.
const LOCK_WAIT: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(10);

/// What a helper thread has done.
enum Done {
    Route(anyhow::Result<Box<Route>>),
    Detected(Box<Hardware>),
    Health(io::Result<Result<(), String>>),
    LookedUp(String),
    Read(u64, Result<Output, Fault>),
    Swept(Orphan, SweepResult),
    Nothing,
}

struct Daemon {
    config: Arc<Config>,
    site: SiteSettings,
    identity: Identity,
    session: u128,
    attempts: AttemptTable,
    journal: Journal,

    poll: Poll,
    signals: Signals,
    /// When the loop last woke.
    now: Instant,
    mail: Receiver<Done>,
    /// Three pools, so that a dead mount or an unkillable process keeps nothing else waiting.
    chores: ThreadPool<Done>,
    readers: ThreadPool<Done>,
    sweepers: ThreadPool<Done>,
    upkeep: Upkeep,

    uplink: Uplink,
    access: AccessFile,
    relays: StreamRelays,
    errands: StepRelays,
    offer: Offer,
    is_offer_new: bool,
    reports_due: Option<Instant>,
    has_joined: bool,
    /// It is killing the jobs of another cluster than the one that answers.
    is_disowning: bool,
    /// The last trouble with the link that was logged.
    complaint: Option<String>,

    pool: Pool,
    incompatible: IncompatibleShepherds,
    accounts: Accounts,
    looking_up: HashSet<String>,
    job_access: Option<AccessFile>,
    runtime_fault: Option<anyhow::Error>,
    relaunch_at: Option<Instant>,
    stillborn: u32,

    idle_since: Option<Instant>,
    give_up_at: Option<Instant>,
    is_handing_over: bool,
    failure: Option<anyhow::Error>,
}

pub fn run(config: Config) -> anyhow::Result<()> {
    // First of all, as until now a signal that asks for something gentle would kill.
    let signals = Signals::new(leaving::signals())?;
    let access = AccessFile::read(&config.access)?;
    tls::client_config(&access)?;
    let _lock = lock(&config.state_dir)?;
    if let Some(socket) = &config.settings.login_socket {
        crate::login::serve(socket, &config.access)?;
    }
    let mut daemon = Daemon::start(config, access, signals)?;
    // It has adopted its jobs. Joining is not waited for, or a host could not boot before the controller.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    let result = daemon.serve();
    daemon.pool.close();
    scratch::remove_runtime(&daemon.site.runtime);
    result
}

fn lock(folder: &Path) -> anyhow::Result<FolderLock> {
    let deadline = Instant::now() + LOCK_WAIT;
    loop {
        match FolderLock::acquire(folder) {
            Err(LockError::Held { .. }) if Instant::now() < deadline => {
                std::thread::sleep(LOCK_RETRY);
            }
            Err(held @ LockError::Held { .. }) => {
                bail!("{held}. For a second worker, pass another --name or --state-dir")
            }
            acquired => return Ok(acquired?),
        }
    }
}

impl Daemon {
    fn start(config: Config, access: AccessFile, mut signals: Signals) -> anyhow::Result<Self> {
        let throttle = Throttle::from_limits();
        let unusable = || format!("cannot use the state folder {}", config.state_dir.display());
        let state = StateFolder::prepare(&config.state_dir).with_context(unusable)?;
        let sockets = Sockets::open(&state.sockets()).with_context(unusable)?;
        let mut survivors = recovery::connect_all(&sockets).with_context(unusable)?;
        let (journal, entries) = Journal::open(state.journal()).with_context(unusable)?;
        recovery::dismiss_idle(&sockets, &mut survivors, &entries);
        let mut identity = state.identity()?;
        // The controller would have the attempts of another host killed.
        if let Some(owner) = identity.name.replace(config.name.clone())
            && owner != config.name
            && !entries.is_empty()
        {
            bail!(
                "the state folder {} has jobs of the worker {owner} that are running or not yet \
                 reported. Pass --name {owner}, or another --state-dir",
                config.state_dir.display()
            );
        }
        let site = prepare_site(&config, state, &mut identity)?;

        let accounts = Accounts::new();
        let containment =
            site.cgroups.as_ref().map_or(Containment::Sampling, |_| Containment::Cgroup);
        let mut offer = Offer {
            only_user: accounts.only_user(),
            containment,
            leaves_at: config.leaves_at,
            ..config.settings.declared_offer()
        };
        let runtimes: Vec<_> = site.containers.iter().map(|(runtime, _)| *runtime).collect();
        if !runtimes.is_empty() {
            offer.labels.insert(Runtime::LABEL.into(), Runtime::label(&runtimes));
        }
        let hardware = detect::detect(&config, offer);
        hardware.offer.check()?;
        if throttle.ceiling() < hardware.offer.cpus as usize {
            let most = throttle.ceiling();
            tracing::warn!("the limits on open files and processes allow only {most} jobs at once");
        }

        let (poll, now) = (Poll::new()?, Instant::now());
        poll.registry().register(&mut signals, SIGNAL, Interest::READABLE)?;
        let (sender, mail) = crossbeam_channel::unbounded();
        let mailbox = Arc::new(Mailbox { sender, waker: Waker::new(poll.registry(), MAIL)? });
        let mut daemon = Self {
            pool: Pool::new(poll.registry().try_clone()?, sockets, throttle),
            incompatible: IncompatibleShepherds::new(poll.registry().try_clone()?, INCOMPATIBLE),
            upkeep: Upkeep::new(config.settings.health_check.is_some(), now),
            config: Arc::new(config),
            site,
            identity,
            session: xce_system::random_id(),
            attempts: AttemptTable::default(),
            journal,
            poll,
            signals,
            now,
            mail,
            chores: ThreadPool::new(mailbox.clone(), 3),
            readers: ThreadPool::new(mailbox.clone(), 8),
            sweepers: ThreadPool::new(mailbox, 4),
            uplink: Uplink::new(now),
            access,
            relays: StreamRelays::default(),
            errands: StepRelays::new(xce_system::random_id()),
            offer: Offer::default(),
            is_offer_new: false,
            reports_due: None,
            has_joined: false,
            is_disowning: false,
            complaint: None,
            accounts,
            looking_up: HashSet::new(),
            job_access: None,
            runtime_fault: None,
            relaunch_at: None,
            stillborn: 0,
            idle_since: None,
            give_up_at: None,
            is_handing_over: false,
            failure: None,
        };
        daemon.handle_detected(hardware);
        daemon.recover(survivors, entries).context("cannot adopt the last worker's jobs")?;
        Ok(daemon)
    }

    fn serve(&mut self) -> anyhow::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            // Launching comes first: a free slot waits for nothing else.
            self.dispatch();
            self.start_reads();
            self.keep_up();
            let winding_down = self.wind_down();
            self.tell_controller(self.is_handing_over);
            self.redial_if_due();
            if self.is_finished() {
                return self.failure.take().map_or(Ok(()), Err);
            }
            let deadline = self.deadline().into_iter().chain(winding_down).min();
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                // After a STOP and a CONT, what arrived meanwhile must be read before any timeout.
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                polled => polled.context("cannot wait for events")?,
            }
            self.now = Instant::now();
            for event in &events {
                match event.token() {
                    LINK => self.hear_controller(),
                    SIGNAL => self.hear_signals(),
                    MAIL => self.hear_helpers(),
                    INCOMPATIBLE => {
                        for orphan in self.incompatible.poll_exited() {
                            self.sweep(orphan);
                        }
                    }
                    Token(token) => {
                        self.hear_shepherd(token - FIRST_SHEPHERD, event.is_read_closed())
                    }
                }
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.uplink.deadline().filter(|_| self.may_dial()),
            self.reports_due,
            self.relaunch_at,
            self.relays.deadline(),
            self.pool.deadline(),
            self.incompatible.deadline(),
            self.upkeep.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn hear_helpers(&mut self) {
        while let Ok(done) = self.mail.try_recv() {
            match done {
                Done::Route(Ok(route)) => self.dial(*route),
                Done::Route(Err(error)) => self.hang_up(Breach::Passing(format!("{error:#}"))),
                Done::Detected(hardware) => self.handle_detected(*hardware),
                Done::Health(checked) => self.handle_health(checked),
                Done::LookedUp(user) => drop(self.looking_up.remove(&user)),
                Done::Read(ticket, result) => self.relays.handle_result(ticket, result, self.now),
                Done::Swept(orphan, result) => self.handle_swept(orphan, result),
                Done::Nothing => {}
            }
        }
    }

    fn start_reads(&mut self) {
        for (ticket, read) in self.relays.poll_reads(self.now) {
            let has_ended = !self.attempts.is_unfinished(read.source.attempt);
            let (state, accounts) = (self.site.state.clone(), self.accounts.clone());
            self.readers
                .run(move || Done::Read(ticket, read.perform(has_ended, &state, &accounts)));
        }
    }
}

fn prepare_site(
    config: &Config,
    state: StateFolder,
    identity: &mut Identity,
) -> anyhow::Result<SiteSettings> {
    let cgroups: Option<PathBuf> = match config.settings.cgroup {
        Some(true) => Some(cgroup::claim_subtree(true).context("`cgroup = true` cannot be met")?),
        Some(false) => None,
        None => cgroup::claim_subtree(false).ok(),
    };
    let runtime = runtime::ensure_runtime(&config.scratch_dir, identity.runtime.as_deref())?;
    identity.runtime = Some(runtime.clone());
    state.save(identity).inspect_err(|_| scratch::remove_runtime(&runtime))?;
    Ok(SiteSettings {
        host: config.name.clone(),
        state,
        runtime,
        cgroups,
        containers: crate::container::detect(
            config.settings.containers.as_deref().unwrap_or(&Runtime::ALL),
        ),
        is_in_allocation: config.leaves_at.is_some(),
        prolog: config.settings.prolog.clone(),
        epilog: config.settings.epilog.clone(),
        script_timeout: config.script_timeout,
        kill_grace: Timing::default().kill_grace,
    })
}
