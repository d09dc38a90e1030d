//! The event loop, which holds the daemon's parts and passes events between them.

mod background;
mod from_controller;
mod from_shepherds;
mod start;

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::time::Instant;

use anyhow::Context;
use mio::{Events, Poll, Token};
use signal_hook::consts::SIGCHLD;
use signal_hook_mio::v1_0::Signals;
use xce_protocol::message::{Request, UpdateRequest};

use super::controller::{ControllerLink, Disconnect};
use super::folders::Folders;
use super::host::HostMonitor;
use super::host::failed_epilogs::FailedEpilogs;
use super::host::failed_prologs::FailedPrologs;
use super::host::launch_fault::{self, LaunchFault};
use super::relays::{SignalRelays, StepRelays, StreamRelays, output};
use super::shepherds::{IncompatibleShepherds, Launcher, Pool};
use super::shutdown::Shutdown;
use super::steady_clock::SteadyClock;
use crate::account::Accounts;
use crate::attempts::AttemptTable;
use crate::channel::Command;
use crate::gpu::monitor::{GpuMonitor, Round};
use crate::journal::Journal;
use crate::lease::{self, Lease, LeaseFile};
use crate::runtime_folder;
use background::{Background, Done};

const CONTROLLER: Token = Token(0);
const SIGNALS: Token = Token(1);
const BACKGROUND: Token = Token(2);
const INCOMPATIBLE_SHEPHERDS: Token = Token(3);
/// This token and all above it are the pool's.
const FIRST_SHEPHERD: usize = 4;

pub struct Daemon {
    poll: Poll,
    signals: Signals,
    background: Background,
    /// When the loop last woke.
    now: Instant,
    clock: SteadyClock,
    /// A random id of this process, by which the controller tells a reconnect from a restart.
    session: u128,
    joins: u64,
    /// Another cluster's controller has answered, and the last cluster's jobs are being killed.
    is_changing_cluster: bool,
    /// Jobs that a worker with another state folder started may still be running.
    awaits_predecessors: bool,
    /// While this socket is open, other workers leave this one's jobs alone.
    _announcement: Option<UnixDatagram>,

    attempts: AttemptTable,
    journal: Journal,
    accounts: Accounts,
    folders: Folders,
    host: HostMonitor,
    gpu_monitor: GpuMonitor,
    launch_fault: LaunchFault,
    failed_epilogs: FailedEpilogs,
    failed_prologs: FailedPrologs,
    controller: ControllerLink,
    lease: Lease,
    lease_file: LeaseFile,
    streams: StreamRelays,
    steps: StepRelays,
    job_signals: SignalRelays,
    launcher: Launcher,
    pool: Pool,
    incompatible: IncompatibleShepherds,
    shutdown: Shutdown,
}

impl Daemon {
    /// Serves until it is time to exit. Busy shepherds carry on afterwards.
    pub fn run(mut self) -> anyhow::Result<()> {
        let result = self.serve();
        self.pool.close();
        runtime_folder::remove_runtime(&self.folders.site().runtime);
        result
    }

    fn serve(&mut self) -> anyhow::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            // Launching comes first, so that a free slot waits for nothing else.
            self.send_to_shepherds();
            self.publish_lease();
            self.start_reads();
            self.run_timers();
            let linger_until = self.streams.lingers_until(self.now);
            let has_joined = self.controller.has_ever_joined();
            let shutdown_at =
                self.shutdown.advance(&mut self.attempts, linger_until, has_joined, self.now);
            self.send_to_controller();
            self.dial_if_due();
            if let Some(result) = self.shutdown.poll_exit(&self.attempts, self.now) {
                return result;
            }
            let deadline = self.deadline().into_iter().chain(shutdown_at).min();
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                // After a STOP and a CONT, what arrived meanwhile must be read before any timeout.
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                polled => polled.context("cannot wait for events")?,
            }
            self.now = Instant::now();
            for event in &events {
                match event.token() {
                    CONTROLLER => self.handle_controller_ready(),
                    SIGNALS => self.handle_signals(),
                    BACKGROUND => self.handle_background_results(),
                    INCOMPATIBLE_SHEPHERDS => self.handle_incompatible_ready(),
                    token => self.handle_shepherd_ready(token, event.is_read_closed()),
                }
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let renewal = self.lease.deadline().filter(|_| !self.controller.is_resting(self.now));
        let deadlines = [
            self.controller.deadline(self.may_dial()),
            renewal.map(|due| Instant::now() + due.saturating_sub(lease::uptime())),
            self.launcher.deadline(),
            self.streams.deadline(),
            self.pool.deadline(),
            self.incompatible.deadline(),
            self.host.deadline(),
            self.launch_fault.deadline(),
            self.failed_epilogs.deadline(),
            self.job_signals.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn publish_lease(&mut self) {
        if let Some(term) = self.lease.poll_term()
            && let Err(error) = self.lease_file.write(term)
        {
            tracing::error!("cannot write the lease, so jobs will be frozen: {error}");
        }
    }

    fn handle_signals(&mut self) {
        for signal in self.signals.pending() {
            match signal {
                SIGCHLD => self.pool.reap(),
                other => self.shutdown.handle_signal(other, &mut self.attempts),
            }
        }
    }

    fn handle_background_results(&mut self) {
        while let Some(done) = self.background.poll_done() {
            match done {
                Done::Dialled(dialled) => self.join(*dialled),
                Done::Detected(hardware) => {
                    self.host.handle_detected(*hardware, self.now);
                    self.pool.set_pinnable(self.host.pinnable_cpus());
                }
                Done::HealthChecked(checked) => {
                    self.host.handle_health(checked, self.now);
                    self.update_health();
                }
                Done::EpilogRepeated(result) => {
                    self.failed_epilogs.handle_result(result, self.now);
                    self.update_health();
                }
                Done::GpusSampled(round) => self.handle_gpus(*round),
                Done::Probed(probe) => {
                    self.launch_fault.handle_probe(probe, self.now);
                    self.update_health();
                }
                Done::LookedUp(looked_up) => self.launcher.handle_looked_up(looked_up),
                Done::PredecessorsGone(Ok(())) => self.awaits_predecessors = false,
                Done::PredecessorsGone(Err(error)) => self.shutdown.fail(error),
                Done::Read(ticket, result) => self.streams.handle_result(ticket, result, self.now),
                Done::Swept(orphan, result) => self.handle_swept(orphan, result),
                Done::Recertified => {
                    self.disconnect(Disconnect::Transient("the cluster has a new CA".into()))
                }
                Done::Nothing => {}
            }
        }
    }

    fn handle_gpus(&mut self, Round { inventory, samples }: Round) {
        if let Some(inventory) = inventory {
            self.host.handle_gpus(&inventory);
            self.pool.set_gpus(inventory);
            // The controller must hear that a device has failed before it hears that the device is free.
            self.send_to_controller();
        }
        if self.controller.is_joined()
            && let Some(readings) = self.host.poll_gpu_readings(&samples, self.now)
        {
            self.controller.send(&Request::Update(UpdateRequest::GpuReadings(readings)), self.now);
        }
        self.pool.send_samples(Command::GpuSamples(samples));
    }

    /// The host is closed while its health check or an epilog fails, while it cannot launch jobs, and
    /// while it waits for shepherds that it cannot command.
    fn update_health(&mut self) {
        let failure = self.host.health_failure().cloned().or_else(|| self.failed_epilogs.reason());
        let failure = failure.or_else(|| self.launch_fault.reason());
        self.attempts.handle_health(failure.or_else(|| self.incompatible.host_reason()));
    }

    fn start_reads(&mut self) {
        for (ticket, read) in self.streams.poll_reads(self.now) {
            let has_ended = !self.attempts.is_unfinished(read.source.attempt);
            let has_old_output = self.attempts.has_old_output(read.source.attempt);
            let progress = output::Progress { has_ended, has_old_output };
            let (state, accounts) = (self.folders.site().state.clone(), self.accounts.clone());
            self.background
                .read(move || Done::Read(ticket, read.perform(progress, &state, &accounts)));
        }
    }

    fn run_timers(&mut self) {
        self.pool.retire_expired(self.now);
        self.incompatible.advance(self.now, self.folders.site().kill_grace);
        if let Some(detect) = self.host.poll_refresh(self.now) {
            self.folders.repair_runtime();
            let state = self.folders.site().state.clone();
            let spools = |attempt| [0, 1].map(|stream| state.spool(attempt, stream));
            let in_use: Vec<_> = self.attempts.live().flat_map(spools).collect();
            let time = self.clock.now();
            self.background.run(move || {
                output::expire_spools(&state, &in_use, time);
                Done::Detected(Box::new(detect()))
            });
        }
        if let Some(check) = self.host.poll_health_check(self.now) {
            self.background.run(move || Done::HealthChecked(check()));
        }
        if let Some(epilog) = self.failed_epilogs.poll_run(self.folders.site(), self.now) {
            self.background.sweep(move || Done::EpilogRepeated(epilog()));
        }
        if self.launch_fault.poll_probe(self.now) {
            self.folders.repair_runtime();
            let (site, running) = (self.folders.site().clone(), self.pool.attempts_by_shepherd());
            self.background.read(move || Done::Probed(launch_fault::probe(&site, &running)));
        }
        let expired = self.streams.spools.poll_expired(self.controller.is_joined(), self.now);
        if !expired.is_empty() {
            let state = self.folders.site().state.clone();
            self.background.read(move || {
                output::remove_spools_of(&state, &expired);
                Done::Nothing
            });
        }
    }
}
