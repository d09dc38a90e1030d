//! The commit core, which alone changes the state. Proposals go through Raft with one sync for each
//! batch, committed entries are applied, and a leader reacts to what has changed.
//!
//! [`Core`] does this without sockets, disks, threads or clocks. It is fed [`Input`]s, and reaches
//! the rest of the controller through [`Io`]. The `threads` module runs it for real, and the
//! simulator runs it too.

mod client_timeouts;
mod clock;
mod leadership;
mod live_state;
mod own_leases;
mod provisioner_reasons;
mod scheduling;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use xce_model::cluster::{Candidate, ClusterConf};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Controlled, Submitted};
use xce_model::limits::ENTRY_BYTES;
use xce_model::scheduler_interface::Decision;
use xce_model::{Invalid, JobId, Timestamp};
use xce_protocol::message::{Answer, ControllerControl, NewStep, Order, Reply, StepId};

pub use clock::Clock;
pub use live_state::{LiveState, RaftRole};

use crate::replica::{Envelope, PeerNotice, Replica};
use crate::state::{
    Command, Delivery, Effects, HostConnection, LogRecord, Receipt, Snapshot, SubmitCommand,
};
use crate::store::{Position, Write, check_level, read_record, seal_record};
use leadership::LeaderState;

/// A leader takes no proposals while it has this many, or this many bytes, uncommitted.
const MOST_IN_FLIGHT: usize = 4096;
const MOST_BYTES_IN_FLIGHT: usize = 32 << 20;
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub enum Input<Caller> {
    /// The proposal is dropped unless this controller still leads in `term`.
    Propose {
        proposal: Box<Proposal>,
        caller: Option<Caller>,
        term: u64,
    },
    Envelope(Box<Envelope>),
    /// Another controller has closed its connection to this one.
    HungUp,
    /// The last [`Io::write`] is durable.
    Written,
    /// The position and size of the last [`Io::snapshot`], if it is durable.
    Snapshotted(Option<(Position, u64)>),
    /// The state that the last [`Io::fetch`] downloaded and made durable, if it succeeded.
    Fetched(Option<Box<LiveState>>),
    /// Hands over the lead and ends, or with `everywhere` makes the other controllers end too.
    Stop {
        everywhere: bool,
    },
}

pub enum Proposal {
    Command(Command),
    Probe(Probe),
    Controllers(ControllerControl),
    /// An external scheduler's decisions, and a step, are resolved before they are logged.
    Decisions(Vec<Decision>),
    Step(NewStep),
}

/// A `--now` job, which is placed before it is logged, or a dry run, which is never logged.
pub struct Probe {
    pub submit: SubmitCommand,
    pub dry_run: bool,
}

/// All that the core does to the world around it. The methods may be called with the live state
/// locked, so none of them may take that lock.
pub trait Io {
    /// Whoever waits for the answer to a proposal.
    type Caller;

    fn answer(&mut self, caller: Self::Caller, answer: Answer);

    /// Makes the caller's link the one for its host's orders, unless it has closed meanwhile.
    fn welcome(
        &mut self,
        caller: Self::Caller,
        connection: &HostConnection,
        live: &LiveState,
    ) -> bool;

    /// An order for a host with no link is dropped: the next join makes up for it. Fails if the order
    /// can never be sent.
    fn order(&mut self, host: &str, order: &Order) -> Result<(), Invalid>;

    /// Closes the link of the host's worker, if it has one.
    fn hang_up(&mut self, host: &str);

    /// Answers a verb once the workers have confirmed the orders that they have had so far. Each
    /// delivery that is not confirmed adds a refusal to the answer.
    fn answer_once_confirmed(
        &mut self,
        caller: Self::Caller,
        controlled: Controlled,
        deliveries: Vec<Delivery>,
    );

    /// Called after each entry is applied. The orders and the hosts have been taken out of the
    /// effects.
    fn applied(&mut self, live: &LiveState, effects: Effects);

    /// Called when this controller's role has changed. If it no longer leads, all peers must be
    /// redirected.
    fn role_changed(&mut self, live: &LiveState);

    /// Called when this controller is elected. Its log ends at `last_index`, so whatever history
    /// holds of later entries never happened.
    fn elected(&mut self, last_index: u64);

    fn send(&mut self, address: &str, envelope: Envelope);

    fn write(&mut self, write: Write);

    fn snapshot(&mut self, position: Position, stored: Snapshot);

    /// Gets the state and the history from the controller at this address.
    fn fetch(&mut self, address: String);

    /// Whether an external scheduler is in charge.
    fn has_external_scheduler(&self) -> bool;

    /// Whether some client waits for the job's end.
    fn is_awaited(&self, job: JobId) -> bool;

    /// Whether the step's client is connected.
    fn is_attended(&self, step: StepId) -> bool;

    fn has_room(&self) -> bool;

    /// Whether history has fallen so far behind that commits must wait for it.
    fn is_history_behind(&self) -> bool;

    /// Runs a pass of the scheduler. An implementation may time the pass.
    fn time_pass<T>(&self, pass: impl FnOnce() -> T) -> T {
        pass()
    }
}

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

/// A proposal that is in the log, and not yet applied.
struct InFlight<Caller> {
    position: Position,
    caller: Option<Caller>,
    bytes: usize,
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
            Input::Propose { proposal, caller, term } if self.is_open_in(term) => {
                self.propose(*proposal, caller);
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
            self.io.applied(&live, Effects::default());
        }
    }

    fn propose(&mut self, proposal: Proposal, caller: Option<O::Caller>) {
        let submits = matches!(
            proposal,
            Proposal::Command(Command::Submit(_)) | Proposal::Probe(Probe { dry_run: false, .. })
        );
        match proposal {
            _ if submits && !(self.io.has_room() && self.replica.quorum_can_write()) => {
                let text = "the controller's disk is full, so it takes no jobs until there is room";
                self.refuse(caller, FaultKind::NoSpace.because(text));
            }
            Proposal::Command(Command::Submit(submit)) => self.submit(submit, caller),
            Proposal::Command(Command::Reports { from, reports }) => {
                self.report(from, reports, caller)
            }
            Proposal::Command(command) => {
                self.log(command, caller);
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

    /// Proposes a command, which only a leader may do. Returns the index at which it will be
    /// applied.
    fn log(&mut self, command: Command, caller: Option<O::Caller>) -> Option<u64> {
        let changes_members = matches!(&command, Command::Member(change) if change.concerns_raft());
        let level = self.live.read().state.cluster().level();
        let record = match seal_record(&LogRecord { at: self.clock.wall, command }, level) {
            Ok(record) => record,
            Err(addition) => {
                let text = format!(
                    "{addition} needs level {}, and the cluster stays at level {level} until every \
                     controller has been upgraded; `xcectl cluster` lists them",
                    addition.level
                );
                self.refuse(caller, FaultKind::Unsupported.because(text));
                return None;
            }
        };
        let bytes = record.len();
        if bytes > ENTRY_BYTES {
            let text = format!("the change is {bytes} bytes, and the limit is {ENTRY_BYTES}");
            self.refuse(caller, FaultKind::Invalid.because(text));
            return None;
        }
        let position = self.replica.propose(record, changes_members);
        self.bytes_in_flight += bytes;
        self.in_flight.push_back(InFlight { position, caller, bytes });
        Some(position.index)
    }

    fn apply_committed(&mut self) -> anyhow::Result<()> {
        let (committed, bytes) = self.replica.poll_committed();
        if committed.is_empty() {
            return Ok(());
        }
        self.growth += bytes;
        self.last_growth = self.clock.uptime;
        let shared = self.live.clone();
        let mut live = shared.write();
        let mut follow_ups = Vec::new();
        for entry in committed {
            live.applied = Position::of(&entry);
            if let Some(record) = read_record(&entry)? {
                self.apply(record, &mut live, &mut follow_ups);
            }
            check_level(live.state.cluster().level(), self.replica.level())?;
            self.replica.handle_applied(live.applied, live.state.cluster().members())?;
        }
        drop(live);
        if self.replica.leading().is_none() {
            self.resign();
        }
        if self.leader.is_some() {
            for command in follow_ups {
                self.log(command, None);
            }
        }
        Ok(())
    }

    /// Adds to `follow_ups` what a leader must log because of the record.
    fn apply(&mut self, record: LogRecord, live: &mut LiveState, follow_ups: &mut Vec<Command>) {
        let (receipt, mut effects) = live.state.apply(record);
        for change in &effects.changes {
            live.scheduler.handle(change);
        }
        let (hosts, orders) =
            (std::mem::take(&mut effects.hosts), std::mem::take(&mut effects.orders));
        let has_set_clock = effects.has_set_clock;
        self.io.applied(live, effects);
        let Some(leader) = self.leader.as_mut().filter(|it| it.term == live.applied.term) else {
            if has_set_clock {
                (self.clock.wall, self.leader_clock) = (live.state.now(), None);
            }
            return;
        };
        for name in &hosts {
            leader.timers.watch_host(&live.state, name, self.clock);
        }
        let mut caller = None;
        if let Some(flight) = self.in_flight.pop_front_if(|it| it.position == live.applied) {
            self.bytes_in_flight -= flight.bytes;
            caller = flight.caller;
        }

        // A welcome must precede its worker's orders, and a request to confirm must follow them.
        if let Ok(Receipt::Joined(connection)) = &receipt
            && !caller.take().is_some_and(|caller| self.io.welcome(caller, connection, live))
        {
            follow_ups.push(Command::Disconnected(connection.clone()));
        }
        for (host, order) in orders {
            if let Err(cause) = self.io.order(&host, &order) {
                follow_ups.extend(live.state.failure_of(&host, order, &cause));
            }
        }
        if matches!(&receipt, Ok(Receipt::Decided(refused)) if !refused.is_empty()) {
            live.scheduler.reconsider();
        }
        if let Some(caller) = caller {
            self.answer(caller, receipt, live);
        }
    }

    fn answer(&mut self, caller: O::Caller, receipt: Result<Receipt, Fault>, live: &LiveState) {
        let answer = match receipt {
            Ok(Receipt::Delivering(controlled, deliveries)) => {
                return self.io.answer_once_confirmed(caller, controlled, deliveries);
            }
            Ok(Receipt::Decided(refused)) => Ok(Reply::Decided(refused)),
            Ok(Receipt::Submitted(ids)) => {
                Ok(Reply::Submitted(Submitted { warnings: live.warnings(&ids), ids }))
            }
            Ok(Receipt::Controlled(controlled)) => Ok(Reply::Controlled(controlled)),
            Ok(Receipt::Configured) => {
                Ok(Reply::Conf(Box::new(live.state.cluster().public_conf())))
            }
            Ok(Receipt::Step(placement)) => Ok(Reply::Step(placement)),
            Ok(Receipt::Done | Receipt::Joined(_)) => Ok(Reply::Done),
            Err(fault) => Err(fault),
        };
        self.io.answer(caller, answer);
    }
}
