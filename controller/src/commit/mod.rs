//! The commit core, which alone changes the state. Proposals go through Raft with one sync for each
//! batch, committed entries are applied, and a leader reacts to what has changed.
//!
//! [`Core`] does this without sockets, disks, threads or clocks. It is fed [`Input`]s, and reaches
//! the rest of the controller through [`Io`]. The `threads` module runs it for real, and the
//! simulator runs it too.

mod client_timeouts;
mod clock;
mod entries;
mod interface;
mod leadership;
mod live_state;
mod own_leases;
mod provisioner_reasons;
mod scheduling;
mod shared_scheduler;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use xce_model::Timestamp;
use xce_model::cluster::{Candidate, ClusterConf};
use xce_model::fault::{Fault, FaultKind};

pub use clock::Clock;
pub use interface::{Input, Io, Probe, Proposal};
pub use live_state::{LiveState, RaftRole};
pub use shared_scheduler::{PassOutcome, SharedScheduler};

use crate::replica::{PeerNotice, Replica};
use crate::state::{Command, Effects};
use entries::InFlight;
use leadership::LeaderState;

/// A leader takes no proposals while it has this many, or this many bytes, uncommitted.
const MOST_IN_FLIGHT: usize = 4096;
const MOST_BYTES_IN_FLIGHT: usize = 32 << 20;
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub struct Settings {
    /// The cluster's settings as this controller's own file has them.
    pub conf: ClusterConf,
    /// This controller's name and address, which only a lone controller may change.
    pub candidate: Candidate,
    /// A snapshot is due once the log has grown by this many bytes. A busy cluster also waits until
    /// the log has grown by the size of the last snapshot.
    pub snapshot_after: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Stopped,
    Removed,
}

pub struct Core<O: Io> {
    pub io: O,
    replica: Replica,
    live: Arc<RwLock<LiveState>>,
    settings: Settings,
    /// The cluster's clock, which follows the machine's clock without its steps.
    clock: Clock,
    /// The latest clock reading that a leader has sent.
    leader_clock: Option<Clock>,
    leader: Option<LeaderState<O::Caller>>,
    in_flight: VecDeque<InFlight<O::Caller>>,
    bytes_in_flight: usize,
    /// This controller has not led since it started, so a lone controller has yet to apply its
    /// file.
    is_fresh: bool,
    /// Bytes of entries applied since the last snapshot began.
    growth: u64,
    last_growth: Duration,
    /// The growth at which the next snapshot is due, or `None` while one is being written.
    snapshot_at: Option<u64>,
    /// The term in which the pass began that another thread is making.
    passing_in: Option<u64>,
    is_fetching: bool,
    is_superseded: bool,
    must_stop_peers: bool,
    /// Once the controller is to end: the latest uptime for that, and the reason.
    ending: Option<(Duration, Ending)>,
}

impl<O: Io> Core<O> {
    pub fn new(
        replica: Replica,
        live: Arc<RwLock<LiveState>>,
        io: O,
        settings: Settings,
        machine: Clock,
    ) -> Self {
        Self {
            io,
            replica,
            live,
            snapshot_at: Some(settings.snapshot_after),
            settings,
            clock: machine,
            leader_clock: None,
            leader: None,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            is_fresh: true,
            growth: 0,
            last_growth: machine.uptime,
            passing_in: None,
            is_fetching: false,
            is_superseded: false,
            must_stop_peers: false,
            ending: None,
        }
    }

    /// Whether this controller is the only one.
    pub fn is_lone(&self) -> bool {
        self.replica.members().is_lone()
    }

    /// While this is false, proposals should be left in their queue.
    pub fn wants_proposals(&self) -> bool {
        let has_room = self.in_flight.len() < MOST_IN_FLIGHT
            && self.bytes_in_flight < MOST_BYTES_IN_FLIGHT
            && !self.replica.is_busy;
        has_room || self.leader.is_none()
    }

    /// Fails if the controller cannot go on. [`Core::advance`] must follow, after any number of
    /// inputs.
    pub fn handle(&mut self, input: Input<O::Caller>, machine: Clock) -> anyhow::Result<()> {
        self.keep_time(machine, self.clock.wall);
        match input {
            Input::Propose { proposal, encoded, caller, term } if self.is_open_in(term) => {
                self.propose(*proposal, encoded, caller);
            }
            // The caller's connection is being closed, and the caller will then ask the next
            // leader.
            Input::Propose { .. } => {}
            Input::Envelope(envelope) => {
                if let Some(notice) = self.replica.handle_envelope(*envelope, machine.uptime)? {
                    self.handle_notice(notice);
                }
            }
            Input::HungUp => self.replica.handle_hang_up(),
            Input::Written => self.replica.handle_written(),
            Input::Passed(outcome) => self.handle_passed(outcome),
            Input::Snapshotted(written) => {
                if let Some((position, _)) = written {
                    self.replica.handle_snapshotted(position.index);
                }
                let size = written.map_or(0, |(_, size)| size);
                self.snapshot_at = Some(size.max(self.settings.snapshot_after));
            }
            Input::Fetched(fetched) => {
                self.is_fetching = false;
                if let Some(fetched) = fetched {
                    self.install(*fetched);
                }
            }
            Input::Stop { everywhere } => self.stop(everywhere),
        }
        self.follow_role();
        Ok(())
    }

    /// A follower goes by its leader's clock, so that the time does not step when it takes over.
    fn keep_time(&mut self, machine: Clock, floor: Timestamp) {
        let followed = self.leader_clock.filter(|_| self.leader.is_none());
        self.clock.advance(followed.map_or(machine, |it| it.carried_to(machine.uptime)), floor);
    }

    fn handle_notice(&mut self, notice: PeerNotice) {
        match notice {
            // A message may have been delayed, so only the first one may set the clock back.
            PeerNotice::LeaderTime(wall) => {
                let is_first = self.leader_clock.replace(Clock { wall, ..self.clock }).is_none();
                self.clock.wall = if is_first { wall } else { wall.max(self.clock.wall) };
            }
            PeerNotice::Fetch(_) if self.is_fetching || !self.replica.can_write() => {}
            PeerNotice::Fetch(address) => {
                self.is_fetching = true;
                self.io.fetch(address);
            }
            // The controller keeps running, since an administrator may only have added a second
            // name for its address.
            PeerNotice::Superseded if self.is_superseded => {}
            PeerNotice::Superseded => {
                self.is_superseded = true;
                tracing::error!(
                    "the cluster expects a newer controller at this address; start it with the access \
                 file of the latest `xcectl controller add`, and an empty folder"
                );
            }
            PeerNotice::Removed => self.ending = Some((Duration::ZERO, Ending::Removed)),
            PeerNotice::Stop => self.ending = Some((Duration::ZERO, Ending::Stopped)),
        }
    }

    fn install(&mut self, fetched: LiveState) {
        if self.replica.handle_fetched(fetched.applied, fetched.state.cluster().members()) {
            self.replica.handle_snapshotted(fetched.applied.index);
            self.growth = 0;
            let mut live = self.live.write();
            *live = LiveState { role: live.role.clone(), ..fetched };
            self.io.applied(&live, &mut Effects::default());
        }
    }

    fn propose(&mut self, proposal: Proposal, encoded: Option<Vec<u8>>, caller: Option<O::Caller>) {
        let submits = matches!(
            proposal,
            Proposal::Command(Command::Submit(_)) | Proposal::Probe(Probe { dry_run: false, .. })
        );
        match proposal {
            _ if submits && !(self.io.has_room() && self.replica.quorum_can_write()) => {
                let text = "the controller's disk is full, so it takes no jobs until there is room";
                self.refuse(caller, FaultKind::NoSpace.because(text));
            }
            Proposal::Command(Command::Submit(submit)) => self.submit(submit, encoded, caller),
            Proposal::Command(command) => {
                let successor = self.place_successor(&command);
                self.log_encoded(command, encoded, caller);
                if let Some(dispatch) = successor {
                    self.log_decision(Command::Dispatch(vec![dispatch]), None);
                }
            }
            Proposal::Probe(probe) => self.queue_probe(probe, caller),
            Proposal::Decisions(decisions) => self.log_decisions(decisions, caller),
            Proposal::Step(request) => self.queue_step(request, caller),
            Proposal::Controllers(control) => self.control_controllers(control, caller),
        }
    }

    fn refuse(&mut self, caller: Option<O::Caller>, fault: Fault) {
        match caller {
            Some(caller) => self.io.answer(caller, Err(fault)),
            None => tracing::error!("{fault}"),
        }
    }

    /// One round: applies what is committed, reacts to it, and starts a write and sends messages.
    /// Returns how long the next round can wait if no input comes.
    pub fn advance(&mut self, machine: Clock) -> anyhow::Result<Duration> {
        // Until a correction of the clock is applied, the state still has the wrong time.
        let is_correcting =
            self.leader.as_ref().is_some_and(|it| !self.has_applied(it.last_clock_step));
        let floor = if is_correcting { Timestamp(0) } else { self.live.read().state.now() };
        self.keep_time(machine, floor);
        self.replica.has_room = self.io.has_room();
        self.replica.is_busy = self.io.is_history_behind();
        self.replica.handle_time(machine.uptime);
        self.follow_role();
        self.replica.turn();
        self.apply_committed()?;
        let sleep = self.lead(machine);
        self.feed_idle_scheduler();
        self.stop_peers_if_due();
        self.replica.turn();

        // Readers learn that the lease has ended before any vote for another leader leaves.
        self.publish_role();
        for (address, envelope) in self.replica.poll_envelopes(self.clock.wall) {
            self.io.send(&address, envelope);
        }
        if let Some(write) = self.replica.poll_write() {
            self.io.write(write);
        }
        // A restart replays the log far more slowly than it reads a snapshot, so a lull is used.
        let is_quiet = machine.uptime >= self.last_growth + QUIET_PERIOD;
        let early = if is_quiet { self.settings.snapshot_after } else { u64::MAX };
        if self.snapshot_at.is_some_and(|due| self.growth >= early.min(due)) {
            (self.snapshot_at, self.growth) = (None, 0);
            self.snapshot();
        }
        let tick = self.replica.deadline().map(|at| at.saturating_sub(machine.uptime));
        let at_once = self.replica.has_work().then_some(Duration::ZERO);
        Ok([sleep, tick, at_once].into_iter().flatten().fold(LONGEST_SLEEP, Duration::min))
    }

    pub fn snapshot(&mut self) {
        let live = self.live.read();
        self.io.snapshot(live.applied, live.state.snapshot());
    }
}
