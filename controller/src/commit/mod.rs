//! The only writer. Proposals go through Raft, one sync a batch; what is committed is applied; and
//! the scheduler reacts to what changed.
//!
//! [`Core`] does this without sockets, threads or clocks, and reaches the rest of the controller
//! through [`Outside`]. `thread.rs` runs it for real.

mod attendance;
mod duties;
pub mod thread;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use xce_protocol::cluster::ClusterConf;
use xce_protocol::job::Explanation;
use xce_protocol::message::{Answer, Fault, FaultKind, Order, Reply, SetId, Submitted};
use xce_protocol::text::suggestion;
use xce_protocol::{JobId, Timestamp};
use xce_scheduler::Scheduler;

use crate::state::{Command, Connection, Effects, Job, Preview, Receipt, Record, State, Submit};
use crate::store::{Log, Position, Replica};
use duties::Duties;

/// Of a bulk submission, this many jobs are looked at for warnings.
const JOBS_WARNED_ABOUT: usize = 8;

/// What readers share with the writer. They hold its lock for one page of results at most.
pub struct World {
    pub state: State,
    pub scheduler: Scheduler,
    /// The last log entry that the state includes.
    pub applied: Position,
}

#[derive(Debug, Clone, Copy)]
pub struct Clock {
    pub wall: Timestamp,
    /// Monotonic, from when this controller started. All timeouts use it.
    pub uptime: Duration,
}

pub enum Proposal {
    Command(Command),
    Probe(Probe),
}

/// A `--now` job, which is placed before it is logged, or a dry run, which is never logged.
pub struct Probe {
    pub submit: Submit,
    pub dry_run: bool,
}

/// These are called with the world locked, so none may take that lock.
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

    /// Whether an external scheduler is in charge.
    fn is_delegated(&self) -> bool;

    /// The replay of the log has ended at this index.
    fn replayed(&mut self, index: u64);

    /// Whether some client waits for the job's end.
    fn is_awaited(&self, job: JobId) -> bool;
    /// Whether the set's client is connected.
    fn is_attended(&self, set: SetId) -> bool;
}

/// A proposal that is in the log, and not yet applied.
struct InFlight<Caller> {
    position: Position,
    caller: Option<Caller>,
    /// It places jobs. There is only ever one such, so the scheduler always sees what it decided.
    decides: bool,
}

pub struct Core<L, O: Outside> {
    pub replica: Replica<L>,
    pub outside: O,
    world: Arc<RwLock<World>>,
    in_flight: VecDeque<InFlight<O::Caller>>,
    deciding: bool,
    delegated: bool,
    /// `--now` jobs and dry runs, which wait until the scheduler has had its turn.
    probes: VecDeque<(Probe, O::Caller)>,
    duties: Duties,
}

impl World {
    pub fn new(state: State, applied: Position) -> Self {
        let mut scheduler = Scheduler::default();
        state.stored().all_changes().for_each(|change| scheduler.handle(&change));
        Self { state, scheduler, applied }
    }

    /// The hosts on which a new job would start at once, or why it would not. `None` for a repeat.
    fn probe(&mut self, submit: &Submit, now: Timestamp) -> Result<Option<Placed>, Fault> {
        Ok(match self.state.preview(submit, now)? {
            Preview::Repeat => None,
            Preview::Demands(demand) => {
                Some(self.scheduler.probe(&demand, now).map_err(Into::into))
            }
            Preview::Waits(job) => {
                job.foremost_waiting().and_then(|i| job.hindrance(i, now)).map(Err)
            }
        })
    }

    /// On a quiet cluster, one job is placed in the entry that submits it, which saves it a sync.
    fn place_early(&mut self, submit: &Submit, now: Timestamp) -> Option<Vec<(String, u32)>> {
        let is_single = matches!(&submit.jobs[..], [job] if job.options.array().is_none());
        match is_single.then(|| self.state.preview(submit, now))? {
            Ok(Preview::Demands(demand)) => self.scheduler.shortcut(&demand, now),
            _ => None,
        }
    }

    fn warnings(&self, ids: &[JobId]) -> Vec<String> {
        let jobs = ids.iter().take(JOBS_WARNED_ABOUT).filter_map(|&id| self.state.job(id));
        jobs.filter(|job| job.progress().is_none()).filter_map(|job| self.warning(job)).collect()
    }

    fn warning(&self, job: &Job) -> Option<String> {
        let (id, shape) = (job.id, job.shape(0));
        if job.ended_at.is_some() {
            return Some(format!("job {id} is cancelled: {}", job.info().reason?.text));
        }
        let (why, books) = (self.scheduler.misfit(&shape)?, self.state.books());
        let mut undeclared = shape.need.resources.iter().filter(|(name, _)| !books.is_shared(name));
        let declared = || books.conf.resources.iter().map(|shared| shared.name.as_str());
        let near =
            undeclared.next().map(|(name, _)| suggestion(name, declared())).unwrap_or_default();
        Some(format!("job {id} will wait: it {why}{near}"))
    }
}

type Placed = Result<Vec<(String, u32)>, Explanation>;

impl<L: Log, O: Outside> Core<L, O> {
    /// Replays the log, takes the lead, and applies the settings.
    pub fn start(
        replica: Replica<L>,
        world: Arc<RwLock<World>>,
        outside: O,
        (name, conf): (String, ClusterConf),
        clock: Clock,
    ) -> anyhow::Result<Self> {
        let (in_flight, probes, duties) = Default::default();
        let mut core = Self {
            replica,
            outside,
            world,
            in_flight,
            deciding: false,
            delegated: false,
            probes,
            duties,
        };
        core.commit_all(clock)?;
        anyhow::ensure!(core.replica.is_leader(), "the only voter did not win its election");
        core.duties = Duties::default();
        core.outside.replayed(core.replica.applied().index);
        core.log(Command::Configure(conf), None, clock)?;
        core.log(Command::Lead { name }, None, clock)?;
        core.commit_all(clock)?;
        Ok(core)
    }

    pub fn propose(
        &mut self,
        proposal: Proposal,
        caller: Option<O::Caller>,
        clock: Clock,
    ) -> anyhow::Result<()> {
        match proposal {
            Proposal::Command(Command::Submit(mut submit))
                if self.in_flight.is_empty() && !self.outside.is_delegated() =>
            {
                submit.placements =
                    self.world.write().place_early(&submit, clock.wall).unwrap_or_default();
                self.log(Command::Submit(submit), caller, clock)?;
            }
            Proposal::Command(command) => self.log(command, caller, clock)?,
            Proposal::Probe(probe) => self.probes.extend(caller.map(|caller| (probe, caller))),
        }
        Ok(())
    }

    /// One round: one sync, then apply, then react. Returns how long the next round can wait if
    /// nothing is proposed.
    pub fn advance(&mut self, clock: Clock) -> anyhow::Result<Duration> {
        self.commit(clock)?;
        let due = self
            .duties
            .take_due(&self.world.read().state, clock, |job| self.outside.is_awaited(job));
        let is_attended = |set| self.outside.is_attended(set);
        let orphans = self.duties.attendance.take_due(&self.world.read().state, clock, is_attended);
        due.into_iter().chain(orphans).try_for_each(|command| self.log(command, None, clock))?;
        self.schedule(clock)?;
        if self.replica.has_work() {
            return Ok(Duration::ZERO);
        }
        let tick = self.world.read().state.next_tick().map(|at| at.since(clock.wall));
        Ok(tick.into_iter().fold(self.duties.rest(clock), Duration::min))
    }

    /// Applies everything that has been proposed, without reacting to it.
    pub fn commit_all(&mut self, clock: Clock) -> anyhow::Result<()> {
        while self.replica.has_work() {
            self.commit(clock)?;
        }
        Ok(())
    }

    fn log(
        &mut self,
        command: Command,
        caller: Option<O::Caller>,
        clock: Clock,
    ) -> anyhow::Result<()> {
        let decides = match &command {
            Command::Decide(_) => true,
            Command::Submit(submit) => !submit.placements.is_empty(),
            _ => false,
        };
        let position = self.replica.propose(&Record { at: clock.wall, command })?;
        self.deciding |= decides;
        self.in_flight.push_back(InFlight { position, caller, decides });
        Ok(())
    }

    fn commit(&mut self, clock: Clock) -> anyhow::Result<()> {
        let committed = self.replica.drive()?;
        let shared = self.world.clone();
        let mut world = shared.write();
        let mut dropped = Vec::new();
        for (position, record) in committed {
            world.applied = position;
            let (receipt, mut effects) = world.state.apply(record);
            effects.changes.iter().for_each(|change| world.scheduler.handle(change));
            for name in effects.hosts.drain(..) {
                self.duties.watch_host(&world.state, &name, clock);
            }
            let orders = std::mem::take(&mut effects.orders);
            self.outside.applied(&world, effects);

            // The answer goes first, so that a welcome precedes its worker's orders.
            if let Some(flight) = self.in_flight.pop_front_if(|flight| flight.position == position)
            {
                self.deciding &= !flight.decides;
                dropped.extend(self.answer(flight.caller, receipt, &mut world));
            }
            orders.into_iter().for_each(|(host, order)| self.outside.order(&host, order));
        }
        world.applied = self.replica.applied();
        drop(world);
        dropped.into_iter().try_for_each(|link| self.log(Command::Disconnected(link), None, clock))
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
                Ok(Reply::Conf(Box::new((*world.state.stored().conf).clone())))
            }
            Ok(Receipt::TaskSet(plan)) => Ok(Reply::TaskSet(plan)),
            Ok(Receipt::Done) => Ok(Reply::Done),
            Err(fault) => Err(fault),
        };
        self.outside.answer(caller?, answer);
        None
    }

    fn schedule(&mut self, clock: Clock) -> anyhow::Result<()> {
        if self.deciding {
            return Ok(());
        }
        let now = clock.wall.max(self.world.read().state.stored().now);
        let delegated = self.outside.is_delegated();
        if std::mem::replace(&mut self.delegated, delegated) != delegated {
            self.world.write().scheduler.reconsider();
        }
        let decisions = if delegated { Vec::new() } else { self.world.write().scheduler.pass(now) };
        if !decisions.is_empty() {
            return self.log(Command::Decide(decisions), None, clock);
        }
        while !self.deciding
            && let Some((probe, caller)) = self.probes.pop_front()
        {
            self.probe(probe, caller, now, clock)?;
        }
        Ok(())
    }

    fn probe(
        &mut self,
        Probe { mut submit, dry_run }: Probe,
        caller: O::Caller,
        now: Timestamp,
        clock: Clock,
    ) -> anyhow::Result<()> {
        let mut world = self.world.write();
        if self.delegated {
            // A pass that is not carried out shows what this policy would keep for blocked jobs.
            world.scheduler.reconsider();
            world.scheduler.pass(now);
        }
        let probe = world.probe(&submit, now);
        self.delegated.then(|| world.scheduler.reconsider());
        drop(world);
        let answer = match probe {
            Err(fault) => Err(fault),
            Ok(None) if dry_run => {
                Err(FaultKind::Conflict.because("that key has already made this job"))
            }
            Ok(Some(probe)) if dry_run => Ok(Reply::DryRun(
                probe.map(|hosts| hosts.into_iter().map(|(host, _)| host).collect()),
            )),
            Ok(Some(Err(why))) => Err(FaultKind::CannotStart
                .because(format!("the job cannot start now: it {}", why.reason.text))),
            Ok(placed) => {
                submit.placements = placed.and_then(Result::ok).unwrap_or_default();
                return self.log(Command::Submit(submit), Some(caller), clock);
            }
        };
        self.outside.answer(caller, answer);
        Ok(())
    }
}
