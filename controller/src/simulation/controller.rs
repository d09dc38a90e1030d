//! A controller's machine: its clock, its disk, and the process that runs the core.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use xce_model::Timestamp;
use xce_model::cluster::{Candidate, ClusterConf, QueueConf, ResourceConf, Timing};
use xce_protocol::message::{Reply, Request};

use super::disk::Disk;
use super::io::{Output, Session, SimulatedIo};
use super::network::{End, LinkId, Packet};
use super::{Defect, Event, Fault, Node, START, Simulation};
use crate::commit::{
    Clock, Core, Ending, LiveState, Proposal, RaftRole, Settings, SharedScheduler,
};
use crate::replica::{Replica, ReplicaSetup};
use crate::state::{Command, Profile, Snapshot, State};
use crate::store::{Position, Write, read_record};
use crate::tokens::TokenMint;

type Input = crate::commit::Input<(LinkId, u32)>;

const FULL_DISK_RETRY: Duration = Duration::from_millis(100);

pub struct Controller {
    pub epoch: u64,
    pub id: u64,
    /// The level of the program that is installed.
    pub level: u16,
    pub disk: Disk,
    /// Counts the processes that this machine has run.
    pub life: u32,
    pub process: Option<Process>,
    /// What the machine's wall clock showed at the start of the run.
    pub start_time: Timestamp,
    pub stopped_until: Duration,
    pub full_until: Duration,
    /// The machine is off, so nobody is told that the process has gone.
    pub is_off: bool,
    pub is_retired: bool,
}

pub struct Process {
    core: Core<SimulatedIo>,
    pub live: Arc<RwLock<LiveState>>,
    round_at: Option<Duration>,
}

pub enum ControllerEvent {
    Round,
    Take(Box<Input>),
    Write(Write),
    /// A write that [`Defect::AcknowledgeBeforeSync`] has already called done.
    WriteLate(Write),
    Snapshot(Position, Box<Snapshot>),
    Fetch(usize),
    Pass(Arc<SharedScheduler>, Timestamp),
    Store(Position, Box<Snapshot>),
}

impl std::fmt::Debug for ControllerEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Round => write!(f, "round"),
            Self::Take(_) => write!(f, "input"),
            Self::Write(write) | Self::WriteLate(write) => {
                write!(f, "write {:?}", Vec::from_iter(write.entries.iter().map(Position::of)))
            }
            Self::Snapshot(position, _) => write!(f, "snapshot {position:?}"),
            Self::Pass(..) => write!(f, "pass"),
            Self::Fetch(from) => write!(f, "fetch from {from}"),
            Self::Store(position, _) => write!(f, "store {position:?}"),
        }
    }
}

pub fn candidate(number: usize) -> Candidate {
    Candidate { name: format!("c{number}"), host: "head".into(), port: number as u16 }
}

pub fn number_at(address: &str) -> usize {
    Candidate::at("", address).unwrap().port.into()
}

pub fn state_of(stored: Snapshot) -> State {
    State::new(stored, TokenMint::new(b"simulation"))
}

fn conf() -> ClusterConf {
    ClusterConf {
        timing: Timing { host_lost_after: Duration::from_secs(5), ..Timing::default() },
        queues: vec![QueueConf::named("normal")],
        resources: vec![ResourceConf { name: "licence".into(), count: 2, host_group: None }],
        ..ClusterConf::default()
    }
}

impl Controller {
    pub fn has_life(&self, life: u32) -> bool {
        self.life == life && self.process.is_some()
    }

    pub fn is_mute(&self, now: Duration) -> bool {
        self.is_off || now < self.stopped_until
    }

    fn clock(&self, now: Duration) -> Clock {
        Clock { wall: self.start_time + now, uptime: now }
    }

    pub fn leader_state(&self) -> Option<parking_lot::RwLockReadGuard<'_, LiveState>> {
        let live = self.process.as_ref()?.live.read();
        matches!(live.role, RaftRole::Leader { .. }).then_some(live)
    }
}

impl Simulation {
    pub fn found(&mut self, founders: usize) {
        let level = self.installed_level();
        let stored = Snapshot::founded_by((0..founders).map(candidate), level);
        for number in 0..founders {
            self.add_controller(number as u64 + 1, level);
            self.controllers[number].disk.write_snapshot(Position::FOUNDING, &stored);
        }
    }

    /// An administrator installs a program of at least the cluster's level.
    pub fn add_controller(&mut self, id: u64, cluster_level: u16) {
        let level = self.installed_level().max(cluster_level);
        let delay = self.span(0, 500);
        self.after(delay, Event::Start(Node::Controller(self.controllers.len())));
        let start_time = START + self.span(0, 100);
        self.controllers.push(Controller {
            epoch: self.epoch,
            id,
            level,
            disk: Disk::default(),
            life: 0,
            process: None,
            start_time,
            stopped_until: Duration::ZERO,
            full_until: Duration::ZERO,
            is_off: false,
            is_retired: false,
        });
    }

    pub fn start_controller(&mut self, number: usize) {
        // The limits are small, so that short runs have snapshots, and followers that need them.
        let (trailing_bytes, snapshot_after) =
            (self.pick(&[0, 5000, 1 << 20]), self.rng.u64(1000..50_000));
        let (seed, controller) = (self.rng.u128(..), &mut self.controllers[number]);
        if controller.process.is_some() || controller.is_retired {
            return;
        }
        let profile =
            Profile { folder: number as u128, level: controller.level, release: String::new() };
        let (epoch, id) = (controller.epoch, controller.id);
        let election_timeout = Duration::from_millis(500);
        let setup = ReplicaSetup {
            epoch,
            id,
            address: candidate(number).address(),
            profile,
            election_timeout,
            trailing_bytes,
            seed,
        };
        let (position, stored, loaded) = controller.disk.load();
        let replica =
            Replica::open(setup, (position, stored.cluster.members()), loaded, self.now).unwrap();
        let live = Arc::new(RwLock::new(LiveState::new(state_of(stored), position)));
        let settings = Settings { conf: conf(), candidate: candidate(number), snapshot_after };
        let clock = controller.clock(self.now);
        let core = Core::new(replica, live.clone(), SimulatedIo::default(), settings, clock);
        controller.life += 1;
        (controller.is_off, controller.stopped_until) = (false, Duration::ZERO);
        controller.process = Some(Process { core, live, round_at: None });
        self.plan_round(number, Duration::ZERO);
    }

    pub fn plan(&mut self, number: usize, delay: Duration, event: ControllerEvent) {
        self.after(delay, Event::Controller { number, life: self.controllers[number].life, event });
    }

    fn plan_round(&mut self, number: usize, rest: Duration) {
        // The delay is long enough for several inputs to share a round.
        let delay = rest + Duration::from_micros(self.rng.u64(1..300));
        let Some(process) = &mut self.controllers[number].process else { return };
        if process.round_at.is_none_or(|at| self.now + delay < at) {
            process.round_at = Some(self.now + delay);
            self.plan(number, delay, ControllerEvent::Round);
        }
    }

    pub fn take_from_peer(&mut self, number: usize, input: Input) {
        let life = self.controllers[number].life;
        self.handle_controller_event(number, life, ControllerEvent::Take(Box::new(input)));
    }

    pub fn handle_controller_event(&mut self, number: usize, life: u32, event: ControllerEvent) {
        let (now, controller) = (self.now, &mut self.controllers[number]);
        if !controller.has_life(life) {
            return;
        }
        let (stopped_for, is_full) =
            (controller.stopped_until.saturating_sub(now), now < controller.full_until);
        match event {
            _ if !stopped_for.is_zero() => {
                // The threads of a stopped process wake in any order.
                let lag = self.span(0, 300);
                self.plan(number, stopped_for + lag, event);
            }
            ControllerEvent::Round => self.round(number),
            ControllerEvent::Take(input) => self.feed(number, *input),
            ControllerEvent::Write(_) if is_full => self.plan(number, FULL_DISK_RETRY, event),
            ControllerEvent::Write(write) => {
                let is_member = !self.checks.has_removed(controller.epoch, controller.id);
                for record in write
                    .entries
                    .iter()
                    .filter(|_| is_member)
                    .filter_map(|entry| read_record(entry).unwrap())
                {
                    self.checks.note_sent(Node::Controller(number), controller.level, &record);
                }
                controller.disk.write(write);
                self.report(number, Input::Written);
            }
            ControllerEvent::WriteLate(write) => controller.disk.write(write),
            ControllerEvent::Snapshot(..) if is_full => {
                self.report(number, Input::Snapshotted(None))
            }
            ControllerEvent::Snapshot(position, stored) => {
                controller.disk.write_snapshot(position, &stored);
                self.report(number, Input::Snapshotted(Some((position, 0))));
            }
            ControllerEvent::Fetch(from) => self.fetch(number, from),
            ControllerEvent::Pass(scheduler, time) => {
                self.report(number, Input::Passed(scheduler.pass(time)))
            }
            ControllerEvent::Store(..) if is_full => self.report(number, Input::Fetched(None)),
            ControllerEvent::Store(position, stored) => {
                controller.disk.write_snapshot(position, &stored);
                self.checks.count("snapshots fetched");
                let live = LiveState::new(state_of(*stored), position);
                self.report(number, Input::Fetched(Some(Box::new(live))));
            }
        }
    }

    /// Tells the core after a delay, since a crash may come between a write and the core's hearing
    /// of it.
    fn report(&mut self, number: usize, input: Input) {
        let delay = self.latency(0, 100, Fault::SlowDisk);
        self.plan(number, delay, ControllerEvent::Take(Box::new(input)));
    }

    fn fetch(&mut self, number: usize, from: usize) {
        let is_reachable = self.network.connects(Node::Controller(number), Node::Controller(from));
        let source = self.controllers[from].process.as_ref().filter(|_| is_reachable);
        let live = source.map(|process| process.live.read());
        let copy = live.map(|live| (live.applied, Box::new(live.state.snapshot())));
        let delay = self.latency(50, 3000, Fault::Delay);
        let failure = || ControllerEvent::Take(Box::new(Input::Fetched(None)));
        self.plan(
            number,
            delay,
            copy.map_or_else(failure, |(at, stored)| ControllerEvent::Store(at, stored)),
        );
    }

    pub fn feed(&mut self, number: usize, input: Input) {
        let controller = &mut self.controllers[number];
        let (clock, is_full) = (controller.clock(self.now), self.now < controller.full_until);
        let Some(Process { core, .. }) = &mut controller.process else { return };
        core.io.is_full = is_full;
        if let Err(error) = core.handle(input, clock) {
            self.checks.fail(format!("c{number} failed: {error}"));
        }
        self.carry_out(number);
        self.plan_round(number, Duration::ZERO);
    }

    fn round(&mut self, number: usize) {
        let controller = &mut self.controllers[number];
        let (clock, is_full) = (controller.clock(self.now), self.now < controller.full_until);
        let process = controller.process.as_mut().unwrap();
        if process.round_at.take_if(|at| *at <= self.now).is_none() {
            return;
        }
        process.core.io.is_full = is_full;
        let (rest, ending) = (process.core.advance(clock), process.core.ending());
        let rest = match rest {
            Ok(rest) => rest,
            // The cluster does not wait for the upgrade of a controller that it has removed.
            // The controller may be the first to have applied its own removal.
            Err(_)
                if self.checks.has_removed(controller.epoch, controller.id)
                    || process.live.read().state.cluster().members().has_removed(controller.id) =>
            {
                return self.retire(number);
            }
            Err(error) => return self.checks.fail(format!("c{number} failed: {error}")),
        };
        self.carry_out(number);
        match ending {
            None => self.plan_round(number, rest),
            Some(Ending::Stopped) => self.kill_controller(number, false),
            Some(Ending::Removed) => {
                self.checks.count("controllers removed");
                self.retire(number);
            }
        }
    }

    fn carry_out(&mut self, number: usize) {
        let controller = &mut self.controllers[number];
        let outputs = std::mem::take(&mut controller.process.as_mut().unwrap().core.io.outputs);
        for output in outputs {
            match output {
                Output::Packet(link, packet) => self.send(link, End::Dialler, packet),
                Output::Close(link) => self.hang_up(link, End::Controller),
                Output::Envelope(to, sent) if number_at(&to) < self.controllers.len() => {
                    self.post_envelope(number, number_at(&to), &sent);
                }
                Output::Envelope(..) => {}
                Output::Write(write) if self.defect == Some(Defect::AcknowledgeBeforeSync) => {
                    self.plan(number, Duration::from_millis(20), ControllerEvent::WriteLate(write));
                    self.report(number, Input::Written);
                }
                Output::Write(write) => {
                    let delay = self.latency(5, 6000, Fault::SlowDisk);
                    self.plan(number, delay, ControllerEvent::Write(write));
                }
                Output::Snapshot(position, stored) => {
                    let delay = self.latency(50, 3000, Fault::SlowDisk);
                    self.plan(number, delay, ControllerEvent::Snapshot(position, stored));
                }
                Output::Fetch(from) => {
                    let delay = self.span(1, 20);
                    self.plan(number, delay, ControllerEvent::Fetch(number_at(&from)));
                }
                Output::Pass(scheduler, time) => {
                    let delay = self.span(0, 20);
                    self.plan(number, delay, ControllerEvent::Pass(scheduler, time));
                }
                Output::Applied(applied) => self.checks.note_applied(applied),
            }
        }
    }

    /// A packet for the process that had this `life` when its link was dialled.
    pub fn serve(&mut self, number: usize, life: u32, link: LinkId, packet: Packet) {
        let controller = &mut self.controllers[number];
        let is_current = controller.life == life;
        let Some(Process { core, live, .. }) = controller.process.as_mut().filter(|_| is_current)
        else {
            return self.hang_up(link, End::Controller);
        };
        let (io, shared) = (&mut core.io, live.clone());
        let live = shared.read();
        let (proposal, caller, term) = match (packet, &live.role, io.sessions.get(&link)) {
            (Packet::Closed, ..) => match io.sessions.remove(&link) {
                Some(Session { term, worker: Some(gone) }) => {
                    (Proposal::Command(Command::Disconnected(gone)), None, term)
                }
                _ => return,
            },
            (Packet::Request(id, _), RaftRole::Follower(redirect), None) => {
                self.send(
                    link,
                    End::Dialler,
                    Packet::Answer(id, Ok(Reply::Redirect(redirect.clone()))),
                );
                return self.hang_up(link, End::Controller);
            }
            (Packet::Request(id, request), &RaftRole::Leader { term, .. }, _) => {
                let term = io.sessions.entry(link).or_insert(Session { term, worker: None }).term;
                if let Request::RenewLease(left) = *request {
                    let from = io.sessions[&link].worker.clone().unwrap();
                    let renewed = live
                        .check_current(self.now)
                        .and_then(|()| live.renew_lease(from, left, self.now));
                    let answer = renewed.clone().map(|(lease, _)| lease);
                    self.send(link, End::Dialler, Packet::Answer(id, answer));
                    let Ok((_, Some(command))) = renewed else { return };
                    drop(live);
                    return self
                        .feed(number, Input::proposing(Proposal::Command(command), None, term));
                }
                if let Request::Get(_) = *request {
                    let is_careless = self.defect == Some(Defect::IgnoreLease);
                    let lease = if is_careless { Ok(()) } else { live.check_current(self.now) };
                    let newest = live.state.last_event();
                    let reply = Reply::Events { events: Vec::new(), cursor: newest, newest };
                    return self.send(
                        link,
                        End::Dialler,
                        Packet::Answer(id, lease.map(|()| reply)),
                    );
                }
                (io.proposal(link, *request, &live), Some((link, id)), term)
            }
            (packet, ..) => unreachable!("a controller that does not lead got {packet:?}"),
        };
        drop(live);
        self.feed(number, Input::proposing(proposal, caller, term));
    }

    pub fn stop_controller(&mut self, number: usize) {
        let life = self.controllers[number].life;
        self.handle_controller_event(
            number,
            life,
            ControllerEvent::Take(Box::new(Input::Stop { everywhere: false })),
        );
    }

    /// Kills the process, which starts again after a while.
    pub fn kill_controller(&mut self, number: usize, is_power_cut: bool) {
        let controller = &mut self.controllers[number];
        let Some(process) = controller.process.take() else { return };
        (controller.is_off, controller.stopped_until) = (is_power_cut, Duration::ZERO);
        for link in process.core.io.sessions.into_keys().filter(|_| !is_power_cut) {
            self.hang_up(link, End::Controller);
        }
        if !is_power_cut {
            self.hang_up_on_peers(number);
        }
        let most = self.pick(&[100, 2000, 10_000]);
        let delay = self.span(0, most);
        self.after(delay, Event::Start(Node::Controller(number)));
    }

    pub fn retire(&mut self, number: usize) {
        self.kill_controller(number, false);
        (self.controllers[number].is_retired, self.controllers[number].is_off) = (true, false);
    }
}
