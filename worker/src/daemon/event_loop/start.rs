//! Building the daemon's parts, and picking up where an earlier daemon left off.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail};
use mio::{Interest, Poll, Waker};
use signal_hook_mio::v1_0::Signals;
use xce_model::Timestamp;
use xce_model::job::Ending;
use xce_protocol::net::Dialler;

use super::background::{Background, Done};
use super::{BACKGROUND, CONTROLLER, Daemon, FIRST_SHEPHERD, INCOMPATIBLE_SHEPHERDS, SIGNALS};
use crate::account::Accounts;
use crate::attempts::AttemptTable;
use crate::config::Config;
use crate::daemon::controller::ControllerLink;
use crate::daemon::folders::Folders;
use crate::daemon::host::failed_epilogs::FailedEpilogs;
use crate::daemon::host::failed_prologs::FailedPrologs;
use crate::daemon::host::launch_fault::LaunchFault;
use crate::daemon::host::{HostMonitor, refresh_interval};
use crate::daemon::relays::{SignalRelays, StepRelays, StreamRelays};
use crate::daemon::shepherds::survivors::{self, Survivors};
use crate::daemon::shepherds::{IncompatibleShepherds, Launcher, Pool, Sockets, Throttle};
use crate::daemon::shutdown::Shutdown;
use crate::daemon::steady_clock::SteadyClock;
use crate::gpu::monitor::GpuMonitor;
use crate::journal::{Entries, Journal};
use crate::lease::{Lease, LeaseFile};
use crate::state_folder::StateFolder;
use crate::sweep::Orphan;
use crate::{channel, predecessors};

impl Daemon {
    pub fn start(config: Config, dialler: Dialler, mut signals: Signals) -> anyhow::Result<Self> {
        let (config, throttle) = (Arc::new(config), Throttle::from_limits());
        let unusable = || format!("cannot use the state folder {}", config.state_dir.display());
        let state = StateFolder::prepare(&config.state_dir).with_context(unusable)?;
        let sockets = Sockets::open(&state.sockets()).with_context(unusable)?;
        let mut survivors = survivors::connect_all(&sockets).with_context(unusable)?;
        let (journal, entries) = Journal::open(state.journal()).with_context(unusable)?;
        let lease_file = LeaseFile::create(&state.lease()).with_context(unusable)?;
        survivors::dismiss_idle(&sockets, &mut survivors, &entries);
        let mut identity = state.identity()?;
        // If the worker joined under another name, the controller would have its attempts killed.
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
        let learned = identity.controllers.beside(dialler.access()).to_vec();
        let folders = Folders::prepare(
            &config,
            state,
            identity,
            &dialler.access().cluster_name().unwrap_or_default(),
        )?;
        let accounts = Accounts::new();
        let poll = Poll::new()?;
        let background = Background::new(Waker::new(poll.registry(), BACKGROUND)?);
        let (mailbox, faults) = (background.mailbox(), folders.site().state.gpu_faults());
        let report = move |round| mailbox.post(Done::GpusSampled(Box::new(round)));
        let (gpu_monitor, gpus) =
            GpuMonitor::start(&config.settings, refresh_interval(&config), faults, report)
                .context("cannot look for GPUs")?;
        let host = HostMonitor::new(config.clone(), folders.site(), accounts.only_user(), &gpus)?;
        if throttle.ceiling() < host.offer().cpus as usize {
            let most = throttle.ceiling();
            tracing::warn!("the limits on open files and processes allow only {most} jobs at once");
        }

        let registry = || poll.registry().try_clone();
        poll.registry().register(&mut signals, SIGNALS, Interest::READABLE)?;
        let mut pool = Pool::new(registry()?, FIRST_SHEPHERD, sockets, throttle);
        pool.set_pinnable(host.pinnable_cpus());
        pool.set_gpus(gpus);
        let mut daemon = Self {
            background,
            gpu_monitor,
            controller: ControllerLink::new(
                dialler.with_controllers(learned),
                registry()?,
                CONTROLLER,
            ),
            incompatible: IncompatibleShepherds::new(registry()?, INCOMPATIBLE_SHEPHERDS),
            now: Instant::now(),
            clock: SteadyClock::new(),
            session: xce_system::random_id(),
            joins: 0,
            is_changing_cluster: false,
            awaits_predecessors: true,
            // If the name is taken, its holder protects this worker's jobs just as well.
            _announcement: folders.site().tag.announce().ok(),
            launch_fault: LaunchFault::default(),
            failed_epilogs: FailedEpilogs::default(),
            failed_prologs: FailedPrologs::default(),
            job_signals: SignalRelays::default(),
            attempts: AttemptTable::default(),
            lease: Lease::default(),
            lease_file,
            streams: StreamRelays::new(xce_system::random_id()),
            steps: StepRelays::new(xce_system::random_id()),
            launcher: Launcher::new(accounts.clone()),
            shutdown: Shutdown::new(&config)?,
            poll,
            signals,
            journal,
            accounts,
            folders,
            host,
            pool,
        };
        replay_reports(&entries, &mut daemon.attempts);
        daemon.adopt(survivors, &entries).context("cannot adopt the last worker's jobs")?;
        let site = daemon.folders.site().clone();
        daemon.background.run(move || Done::PredecessorsGone(predecessors::end_their_jobs(&site)));
        Ok(daemon)
    }

    /// Takes over each unfinished attempt, according to what has become of its shepherd.
    fn adopt(&mut self, mut survivors: Survivors, entries: &Entries) -> io::Result<()> {
        let mut adopted = 0;
        for (&attempt, entry) in entries.iter().filter(|(_, entry)| entry.outcome.is_none()) {
            let (shepherd, segment) = (entry.shepherd, entry.segment);
            match survivors.remove(&shepherd).flatten() {
                Some(socket) if entry.channel == channel::VERSION => {
                    let token = self.pool.adopt(socket, attempt, entry)?;
                    self.handle_shepherd_ready(token, true);
                    adopted += 1;
                }
                Some(socket) => self.incompatible.watch(socket, attempt, entry)?,
                None => self.sweep(Orphan { attempt, shepherd, segment, is_fresh: false }),
            }
        }
        self.update_health();
        for (id, _) in survivors.into_iter().filter(|(_, socket)| socket.is_none()) {
            self.remove_leftovers(id);
        }
        if adopted > 0 {
            tracing::info!("adopted {adopted} running job(s) from the last worker");
        }
        Ok(())
    }
}

/// Feeds the journal's starts and ends to the table in the order of time, since an attempt may have
/// taken over the resources of the one that ended before it.
fn replay_reports(entries: &Entries, attempts: &mut AttemptTable) {
    let mut events = Vec::new();
    for (&attempt, entry) in entries {
        events.push((entry.at, attempt, entry, None));
        if let Some(outcome) = &entry.outcome {
            events.push((outcome.ended_at.max(entry.at), attempt, entry, Some(outcome)));
        }
    }
    events.sort_by_key(|&(time, ..)| time);
    for (time, attempt, entry, outcome) in events {
        match outcome {
            None => {
                attempts.handle_adopted(attempt, time);
                attempts.handle_adopted_batch(attempt, entry.batch.clone());
            }
            Some(outcome) => {
                // If the fault that kept an attempt from starting is still there, the next launch
                // finds it.
                let fault = entry.fault.clone().filter(|_| outcome.ending != Ending::NotStarted);
                attempts.handle_ended(attempt, outcome.clone(), fault, Timestamp::now());
            }
        }
    }
}
