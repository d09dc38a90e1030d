//! The only writer. Proposals go through Raft, one sync a batch; what is committed is applied; and
//! a leader reacts to what changed.
//!
//! [`Core`] does this without sockets, disks, threads or clocks. It is fed [`Input`]s, and reaches
//! the rest of the controller through [`Outside`]. `thread.rs` runs it for real, and so does the
//! simulator.

mod absences;
pub mod archivist;
mod clock;
mod duties;
mod lead;
mod scheduling;
pub mod thread;
pub mod wiring;
mod world;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use xce_model::cluster::{Candidate, ClusterConf};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Submitted;
use xce_model::limits::ENTRY_BYTES;
use xce_model::schedule::Decision;
use xce_model::{JobId, Timestamp};
use xce_protocol::message::{Answer, ControllerControl, NewStep, Order, Reply, StepId};

pub use clock::Clock;
pub use world::{Standing, World};

use crate::replica::{Envelope, Notice, Replica};
use crate::state::{Command, Connection, Effects, Receipt, Record, Snapshot, Submit};
use crate::store::{Position, Write, check_level, read_record, seal_record};
use lead::Tenure;

/// A leader takes no proposals while it has this many, or this many bytes, uncommitted.
const MOST_IN_FLIGHT: usize = 4096;
const MOST_BYTES_IN_FLIGHT: usize = 32 << 20;
const LULL: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(1);

pub enum Input<Caller> {
    /// It is dropped unless this controller still leads in `term`.
    Propose {
        proposal: Box<Proposal>,
        caller: Option<Caller>,
        term: u64,
    },
    Envelope(Box<Envelope>),
    /// The last [`Outside::write`] is durable.
    Written,
    /// The position and size of the last [`Outside::snapshot`], if it is durable.
    Snapshotted(Option<(Position, u64)>),
    /// What the last [`Outside::fetch`] brought and made durable.
    Fetched(Option<Box<World>>),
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
    pub submit: Submit,
    pub dry_run: bool,
}

/// These may be called with the world locked, so none may take that lock.
pub trait Outside {
    /// Whoever waits for the answer to a proposal.
    type Caller;

    fn answer(&mut self, caller: Self::Caller, answer: Answer);

    /// Makes the caller's link the one for its host's orders, unless it has closed meanwhile.
    fn welcome(&mut self, caller: Self::Caller, connection: &Connection, world: &World) -> bool;

    /// An order for a host with no link is dropped: the next join makes up for it.
    fn order(&mut self, host: &str, order: Order);

    /// An entry has been applied. The effects' orders and hosts have been taken out.
    fn applied(&mut self, world: &World, effects: Effects);

    /// The world's standing is new. If it no longer leads, everyone must be sent elsewhere.
    fn stands(&mut self, world: &World);

    /// It has been elected with a log that ends here, so nothing later has happened.
    fn elected(&mut self, last_index: u64);

    fn send(&mut self, address: &str, envelope: Envelope);

    fn write(&mut self, write: Write);

    fn snapshot(&mut self, position: Position, stored: Snapshot);

    /// Gets the state and the history from the controller at this address.
    fn fetch(&mut self, address: String);

    /// Whether an external scheduler is in charge.
    fn is_delegated(&self) -> bool;

    /// Whether some client waits for the job's end.
    fn is_awaited(&self, job: JobId) -> bool;

    /// Whether the set's client is connected.
    fn is_attended(&self, set: StepId) -> bool;

    fn has_room(&self) -> bool;

    /// Whether history has fallen so far behind that commits must wait for it.
    fn is_history_behind(&self) -> bool;

    /// Runs a pass of the scheduler, which it may time.
    fn time_pass<T>(&self, pass: impl FnOnce() -> T) -> T {
        pass()
    }
}

pub struct Settings {
    /// What this controller's file says.
    pub conf: ClusterConf,
    /// Its name and address, which only a lone controller may change.
    pub candidate: Candidate,
    /// A snapshot is due once the log has grown by this much, and unless the cluster is quiet,
    /// by the last snapshot's size.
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

pub struct Core<O: Outside> {
    pub outside: O,
    replica: Replica,
    world: Arc<RwLock<World>>,
    settings: Settings,
    /// The cluster's.
    clock: Clock,
    /// The last that a leader has said.
    leader_clock: Option<Clock>,
    tenure: Option<Tenure<O::Caller>>,
    in_flight: VecDeque<InFlight<O::Caller>>,
    bytes_in_flight: usize,
    /// It has not yet led, so a lone controller's file is still to be applied.
    is_fresh: bool,
    /// Bytes of entries applied since the last snapshot began.
    growth: u64,
    last_growth: Duration,
    /// The growth at which the next is due. `None` while one is being written.
    snapshot_at: Option<u64>,
    is_fetching: bool,
    is_superseded: bool,
    /// The uptime by which it ends at the latest, and why.
    ending: Option<(Duration, Ending)>,
}

impl<O: Outside> Core<O> {
    pub fn new(
        replica: Replica,
        world: Arc<RwLock<World>>,
        outside: O,
        settings: Settings,
        machine: Clock,
    ) -> Self {
        Self {
            outside,
            replica,
            world,
            snapshot_at: Some(settings.snapshot_after),
            settings,
            clock: machine,
            leader_clock: None,
            tenure: None,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            is_fresh: true,
            growth: 0,
            last_growth: machine.uptime,
            is_fetching: false,
            is_superseded: false,
            ending: None,
        }
    }

    /// While this is false, proposals should be left in their queue.
    pub fn wants_proposals(&self) -> bool {
        let has_room = self.in_flight.len() < MOST_IN_FLIGHT
            && self.bytes_in_flight < MOST_BYTES_IN_FLIGHT
            && !self.replica.is_busy;
        has_room || self.tenure.is_none()
    }

    /// Fails if the controller cannot go on. [`Core::advance`] must follow, after any number.
    pub fn handle(&mut self, input: Input<O::Caller>, machine: Clock) -> anyhow::Result<()> {
        self.keep_time(machine, self.clock.wall);
        match input {
            Input::Propose { proposal, caller, term } if self.is_open_in(term) => {
                self.propose(*proposal, caller);
            }
            // Its connection is being closed, on which its sender will try again.
            Input::Propose { .. } => {}
            Input::Envelope(envelope) => {
                let notice = self.replica.handle_envelope(*envelope, machine.uptime)?;
                notice.into_iter().for_each(|notice| self.heed(notice));
            }
            Input::Written => self.replica.handle_written(),
            Input::Snapshotted(written) => {
                written.inspect(|(position, _)| self.replica.handle_snapshotted(position.index));
                let size = written.map_or(0, |(_, size)| size);
                self.snapshot_at = Some(size.max(self.settings.snapshot_after));
            }
            Input::Fetched(fetched) => {
                self.is_fetching = false;
                fetched.into_iter().for_each(|fetched| self.install(*fetched));
            }
            Input::Stop { everywhere } => self.stop(everywhere),
        }
        self.follow_role();
        Ok(())
    }

    /// A follower goes by its leader's clock, so that the time does not step when it takes over.
    fn keep_time(&mut self, machine: Clock, floor: Timestamp) {
        let followed = self.leader_clock.filter(|_| self.tenure.is_none());
        self.clock.advance(followed.map_or(machine, |it| it.carried_to(machine.uptime)), floor);
    }

    fn heed(&mut self, notice: Notice) {
        match notice {
            // A message may be old, so only the first sets the clock back.
            Notice::LeaderTime(wall) => {
                let is_first = self.leader_clock.replace(Clock { wall, ..self.clock }).is_none();
                self.clock.wall = if is_first { wall } else { wall.max(self.clock.wall) };
            }
            Notice::Fetch(_) if self.is_fetching || !self.replica.can_write() => {}
            Notice::Fetch(address) => {
                self.is_fetching = true;
                self.outside.fetch(address);
            }
            // It goes on, in case an administrator has only given another a second name for this address.
            Notice::Superseded if std::mem::replace(&mut self.is_superseded, true) => {}
            Notice::Superseded => tracing::error!(
                "the cluster expects a newer controller at this address; start it with the access \
                 file of the latest `xcectl controller add`, and an empty folder"
            ),
            Notice::Removed => self.ending = Some((Duration::ZERO, Ending::Removed)),
            Notice::Stop => self.ending = Some((Duration::ZERO, Ending::Stopped)),
        }
    }

    fn install(&mut self, fetched: World) {
        if self.replica.handle_fetched(fetched.applied, fetched.state.cluster().members()) {
            self.replica.handle_snapshotted(fetched.applied.index);
            self.growth = 0;
            let mut world = self.world.write();
            *world = World { standing: world.standing.clone(), ..fetched };
            self.outside.applied(&world, Effects::default());
        }
    }

    fn propose(&mut self, proposal: Proposal, caller: Option<O::Caller>) {
        let submits = matches!(
            proposal,
            Proposal::Command(Command::Submit(_)) | Proposal::Probe(Probe { dry_run: false, .. })
        );
        match proposal {
            _ if submits && !(self.outside.has_room() && self.replica.quorum_can_write()) => {
                let text = "the controller's disk is full, so it takes no jobs until there is room";
                self.refuse(caller, FaultKind::NoSpace.because(text));
            }
            Proposal::Command(Command::Submit(submit)) => self.submit(submit, caller),
            Proposal::Command(Command::Reports { from, reports }) => {
                self.report(from, reports, caller)
            }
            Proposal::Command(command) => drop(self.log(command, caller)),
            Proposal::Probe(probe) => self.queue_probe(probe, caller),
            Proposal::Decisions(decisions) => self.log_decisions(decisions, caller),
            Proposal::Step(request) => self.queue_step(request, caller),
            Proposal::Controllers(control) => self.control_controllers(control, caller),
        }
    }

    fn refuse(&mut self, caller: Option<O::Caller>, fault: Fault) {
        match caller {
            Some(caller) => self.outside.answer(caller, Err(fault)),
            None => tracing::error!("{fault}"),
        }
    }

    /// One round: applies what is committed, reacts to it, and starts a write and sends messages.
    /// Returns how long the next round can wait if no input comes.
    pub fn advance(&mut self, machine: Clock) -> anyhow::Result<Duration> {
        let floor = self.world.read().state.now();
        self.keep_time(machine, floor);
        self.replica.has_room = self.outside.has_room();
        self.replica.is_busy = self.outside.is_history_behind();
        self.replica.handle_time(machine.uptime);
        self.follow_role();
        self.replica.turn();
        self.apply_committed()?;
        let rest = self.lead();
        self.replica.turn();

        // Readers learn that the lease has ended before any vote for another leader leaves.
        self.publish_standing();
        for (address, envelope) in self.replica.poll_envelopes(self.clock.wall) {
            self.outside.send(&address, envelope);
        }
        self.replica.poll_write().into_iter().for_each(|write| self.outside.write(write));
        // A restart replays the log far more slowly than it reads a snapshot, so a lull is used.
        let is_lull = machine.uptime >= self.last_growth + LULL;
        let early = if is_lull { self.settings.snapshot_after } else { u64::MAX };
        if self.snapshot_at.take_if(|due| self.growth >= early.min(*due)).is_some() {
            self.growth = 0;
            self.snapshot();
        }
        let tick = self.replica.deadline().map(|at| at.saturating_sub(machine.uptime));
        let at_once = self.replica.has_work().then_some(Duration::ZERO);
        Ok([rest, tick, at_once].into_iter().flatten().fold(LONGEST_REST, Duration::min))
    }

    pub fn snapshot(&mut self) {
        let world = self.world.read();
        self.outside.snapshot(world.applied, world.state.snapshot());
    }

    /// Returns the index at which it will be applied. Only for a leader.
    fn log(&mut self, command: Command, caller: Option<O::Caller>) -> Option<u64> {
        let changes_members = matches!(&command, Command::Member(change) if change.concerns_raft());
        let level = self.world.read().state.cluster().level();
        let record = match seal_record(&Record { at: self.clock.wall, command }, level) {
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
        let shared = self.world.clone();
        let mut world = shared.write();
        let mut dropped = Vec::new();
        for entry in committed {
            world.applied = Position::of(&entry);
            dropped.extend(read_record(&entry)?.and_then(|record| self.apply(record, &mut world)));
            check_level(world.state.cluster().level(), self.replica.level())?;
            self.replica.handle_applied(world.applied, world.state.cluster().members())?;
        }
        drop(world);
        if self.replica.leading().is_none() {
            self.resign();
        }
        for link in dropped.into_iter().filter(|_| self.tenure.is_some()).collect::<Vec<_>>() {
            self.log(Command::Disconnected(link), None);
        }
        Ok(())
    }

    fn apply(&mut self, record: Record, world: &mut World) -> Option<Connection> {
        let (receipt, mut effects) = world.state.apply(record);
        effects.changes.iter().for_each(|change| world.scheduler.handle(change));
        let (hosts, orders) =
            (std::mem::take(&mut effects.hosts), std::mem::take(&mut effects.orders));
        self.outside.applied(world, effects);
        let tenure = self.tenure.as_mut().filter(|tenure| tenure.term == world.applied.term)?;
        hosts.iter().for_each(|name| tenure.duties.watch_host(&world.state, name, self.clock));

        // The answer goes first, so that a welcome precedes its worker's orders.
        let flight = self.in_flight.pop_front_if(|flight| flight.position == world.applied);
        let dropped = flight.and_then(|flight| {
            self.bytes_in_flight -= flight.bytes;
            self.answer(flight.caller, receipt, world)
        });
        orders.into_iter().for_each(|(host, order)| self.outside.order(&host, order));
        dropped
    }

    /// Returns the connection of a worker that hung up while it was joining.
    fn answer(
        &mut self,
        caller: Option<O::Caller>,
        receipt: Result<Receipt, Fault>,
        world: &mut World,
    ) -> Option<Connection> {
        let answer = match receipt {
            Ok(Receipt::Joined(connection)) => {
                let alive =
                    caller.is_some_and(|caller| self.outside.welcome(caller, &connection, world));
                return (!alive).then_some(connection);
            }
            Ok(Receipt::Decided(refused)) => {
                if !refused.is_empty() {
                    world.scheduler.reconsider();
                }
                Ok(Reply::Decided(refused))
            }
            Ok(Receipt::Submitted(ids)) => {
                Ok(Reply::Submitted(Submitted { warnings: world.warnings(&ids), ids }))
            }
            Ok(Receipt::Controlled(controlled)) => Ok(Reply::Controlled(controlled)),
            Ok(Receipt::Configured) => {
                Ok(Reply::Conf(Box::new(world.state.cluster().public_conf())))
            }
            Ok(Receipt::Step(plan)) => Ok(Reply::TaskSet(plan)),
            Ok(Receipt::Done) => Ok(Reply::Done),
            Err(fault) => Err(fault),
        };
        self.outside.answer(caller?, answer);
        None
    }
}
