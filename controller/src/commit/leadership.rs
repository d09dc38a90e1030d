//! Taking, keeping and giving up the lead.

use std::collections::VecDeque;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::fault::{Fault, FaultKind};
use xce_model::scheduler_interface::Decision;
use xce_protocol::message::{ControllerControl, NewStep, Redirect, Reply};

use super::clock::{Clock, StepDetector};
use super::timers::Timers;
use super::{Core, Ending, Io, Probe, RaftRole};
use crate::state::{Command, MemberChange};

/// How long a controller that is told to stop waits for its last writes, or for a successor.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// All that a controller has only while it leads.
pub(super) struct LeaderState<Caller> {
    pub term: u64,
    phase: Phase,
    pub timers: Timers,
    /// The log index of the last timed command.
    last_timed_command: u64,
    /// The log index of the last placement of jobs.
    pub last_decision: u64,
    /// The decisions of the last pass that are not yet in the log.
    pub decisions: VecDeque<Decision>,
    /// When time alone makes a pass due.
    pub next_pass: Option<Timestamp>,
    /// An external scheduler was in charge at the last pass.
    pub has_external_scheduler: bool,
    /// `--now` jobs and dry runs, which wait until the scheduler has had its turn.
    pub probes: VecDeque<(Probe, Caller)>,
    /// Steps wait until the last one, at this index, is applied, so that each sees what the others took.
    pub steps: VecDeque<(NewStep, Caller)>,
    pub last_step: u64,
    clock_steps: StepDetector,
    /// The log index of the last correction of the clock.
    pub last_clock_step: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Until the leader's first command is applied, its state may lack what its predecessor
    /// committed.
    CatchingUp,
    Configuring,
    Open,
}

impl<O: Io> Core<O> {
    pub(super) fn is_open_in(&self, term: u64) -> bool {
        let is_open = |leader: &LeaderState<_>| (leader.term, leader.phase) == (term, Phase::Open);
        self.leader.as_ref().is_some_and(is_open) && self.ending.is_none()
    }

    /// A cluster of several knows a controller by the name with which it joined, whatever its host
    /// is called today.
    fn name(&self) -> &str {
        let members = self.replica.members();
        let listed = members.by_id.get(&self.replica.id()).filter(|_| !members.is_lone());
        &listed.map_or(&self.settings.candidate, |member| &member.candidate).name
    }

    pub(super) fn has_applied(&self, index: u64) -> bool {
        self.in_flight.front().is_none_or(|oldest| oldest.position.index > index)
    }

    /// Must follow whatever can change Raft's role, before anything more is logged.
    pub(super) fn follow_role(&mut self) {
        let leading = self.replica.leading();
        if leading == self.leader.as_ref().map(|leader| leader.term) {
            return;
        }
        self.resign();
        let Some(term) = leading else { return };
        self.leader = Some(LeaderState {
            term,
            phase: Phase::CatchingUp,
            timers: Timers::new(self.clock),
            last_timed_command: 0,
            last_decision: 0,
            decisions: VecDeque::new(),
            next_pass: None,
            has_external_scheduler: false,
            probes: VecDeque::new(),
            steps: VecDeque::new(),
            last_step: 0,
            clock_steps: StepDetector::default(),
            last_clock_step: 0,
        });
        if let Some(index) = self.log(Command::Lead { name: self.name().into() }, None) {
            self.io.elected(index - 1);
        }
    }

    /// Proposals in flight may still be committed. Their callers find out by asking the next
    /// leader.
    pub(super) fn resign(&mut self) {
        if self.leader.take().is_some() {
            (self.in_flight, self.bytes_in_flight) = Default::default();
            self.publish_role();
        }
    }

    /// Does a leader's part of a round. Returns how long the next round may wait.
    pub(super) fn lead(&mut self, machine: Clock) -> Option<Duration> {
        while self.in_flight.is_empty() && self.leader.as_ref()?.phase != Phase::Open {
            self.prepare_to_serve();
        }
        if !self.is_open_in(self.leader.as_ref()?.term) {
            return None;
        }
        if !self.replica.can_write()
            && let Some(successor) = self.replica.best_successor()
        {
            self.hand_over(successor);
            return None;
        }
        self.follow_clock(machine);
        let sleep = self.log_timed_commands();
        self.schedule();
        self.place_steps();
        let wakeup = self.leader.as_ref()?.next_pass.filter(|&time| time > self.clock.wall);
        sleep.into_iter().chain(wakeup.map(|time| time.since(self.clock.wall))).min()
    }

    fn follow_clock(&mut self, machine: Clock) {
        if !self.leader.as_mut().is_some_and(|it| it.clock_steps.is_due(self.clock, machine)) {
            return;
        }
        // The record carries the old time, so that the state can tell how wrong that was.
        let (old, new) = (self.clock.wall, machine.wall);
        if let (Some(index), Some(leader)) =
            (self.log(Command::SetClock(new), None), &mut self.leader)
        {
            tracing::warn!(
                "this machine's clock has been set, so the cluster's time goes from {old} to {new}"
            );
            (self.clock, leader.last_clock_step) = (machine, index);
        }
    }

    fn prepare_to_serve(&mut self) {
        let Some(leader) = &mut self.leader else { return };
        if leader.phase == Phase::Configuring {
            leader.phase = Phase::Open;
            return self.live.read().scheduler.reconsider();
        }
        // The settings may need the level to which this raises the cluster.
        if let Some(change @ MemberChange::Describe(..)) = self.replica.due_change() {
            self.log(Command::Member(change), None);
            return;
        }
        leader.phase = Phase::Configuring;
        let is_lone_start = std::mem::take(&mut self.is_fresh) && self.replica.members().is_lone();
        let is_seeded = self.live.read().state.cluster().settings.file_digest().is_some();
        if is_lone_start || !is_seeded {
            self.log(Command::Configure(Box::new(self.settings.conf.clone())), None);
        }
        let own = self.settings.candidate.clone();
        if is_lone_start && self.replica.members().candidates().ne([&own]) {
            self.log(Command::Member(MemberChange::Move(self.replica.id(), own)), None);
        }
        if let Some(change) = self.replica.due_change() {
            self.log(Command::Member(change), None);
        }
    }

    /// Logs the timed commands that are due. It waits until the last ones are applied, or it would
    /// find them due again.
    fn log_timed_commands(&mut self) -> Option<Duration> {
        let is_ready = self.has_applied(self.leader.as_ref()?.last_timed_command);
        let (leader, clock) = (self.leader.as_mut().filter(|_| is_ready)?, self.clock);
        let live = self.live.read();
        let mut due = leader.timers.take_due(&live, clock, &self.io);
        due.extend(self.replica.due_change().map(Command::Member));
        let tick = live.state.next_tick().unwrap_or(Timestamp::NEVER).since(clock.wall);
        let sleep = tick.min(leader.timers.sleep(clock));
        drop(live);
        let mut last = None;
        for command in due {
            if let Command::Unrenewed { from, .. } | Command::Fenced(from) = &command {
                self.io.hang_up(&from.host);
            }
            last = self.log(command, None).or(last);
        }
        let Some(last) = last else { return Some(sleep) };
        self.leader.as_mut()?.last_timed_command = last;
        None
    }

    fn hand_over(&mut self, successor: u64) {
        self.replica.hand_over(successor);
        self.resign();
    }

    /// A request that takes a handover gets no answer: its caller is sent to the new leader, and
    /// asks again there.
    pub(super) fn control_controllers(
        &mut self,
        control: ControllerControl,
        caller: Option<O::Caller>,
    ) {
        match (self.member_action(control), caller) {
            (Err(fault), caller) => self.refuse(caller, fault),
            (Ok(MemberAction::Log(change)), caller) => {
                self.log(Command::Member(change), caller);
            }
            (Ok(MemberAction::HandOver(successor)), _) => self.hand_over(successor),
            (Ok(MemberAction::Nothing), Some(caller)) => self.io.answer(caller, Ok(Reply::Done)),
            (Ok(MemberAction::Nothing), None) => {}
        }
    }

    fn member_action(&self, control: ControllerControl) -> Result<MemberAction, Fault> {
        let (replica, members) = (&self.replica, self.replica.members());
        let conflict = |text: String| Err(FaultKind::Conflict.because(text));
        self.live.read().check_current(self.clock.uptime)?;
        if replica.is_changing_members() {
            return Err(FaultKind::Again.because("the list of controllers is being changed"));
        }
        match control {
            ControllerControl::Add(candidate) => {
                Ok(MemberAction::Log(MemberChange::Add(candidate)))
            }
            ControllerControl::Lead { name } => match members.named(&name)?.0 {
                id if id == replica.id() => Ok(MemberAction::Nothing),
                id if replica.could_lead(id) => Ok(MemberAction::HandOver(id)),
                _ => conflict(format!("{name} cannot lead: it is away, behind, or out of room")),
            },
            ControllerControl::Remove { name } => {
                let voter = members.named(&name).ok().filter(|(_, member)| member.votes);
                let Some((leaver, _)) = voter.filter(|_| members.voters().count() > 1) else {
                    return Ok(MemberAction::Log(MemberChange::Remove { name }));
                };
                let others = || members.voters().filter(|&id| id != leaver);
                let is_safe =
                    others().filter(|&id| replica.is_present(id)).count() * 2 > others().count();
                match replica.best_successor() {
                    _ if is_safe && leaver != replica.id() => {
                        Ok(MemberAction::Log(MemberChange::Remove { name }))
                    }
                    Some(successor) if is_safe => Ok(MemberAction::HandOver(successor)),
                    _ => conflict(format!("without {name}, too few controllers would be running")),
                }
            }
        }
    }

    pub(super) fn stop(&mut self, everywhere: bool) {
        let is_open = self.leader.as_ref().is_some_and(|leader| self.is_open_in(leader.term));
        self.ending.get_or_insert((self.clock.uptime + STOP_TIMEOUT, Ending::Stopped));
        let is_lone = self.replica.members().is_lone();
        if is_open && (everywhere || is_lone) {
            // Planned work on the controllers must freeze no job, however long it takes.
            self.log(Command::ExtendLeases, None);
        }
        match self.replica.best_successor().filter(|_| self.leader.is_some()) {
            _ if is_lone => {}
            _ if everywhere => self.must_stop_peers = true,
            Some(successor) => self.hand_over(successor),
            None => self.ending = Some((Duration::ZERO, Ending::Stopped)),
        }
    }

    /// The other controllers stop only after the last entries, which need them, are committed.
    pub(super) fn stop_peers_if_due(&mut self) {
        let is_overdue = self.ending.is_some_and(|(deadline, _)| self.clock.uptime >= deadline);
        if self.must_stop_peers && (self.in_flight.is_empty() || is_overdue) {
            self.replica.tell_peers_to_stop();
            (self.must_stop_peers, self.ending) = (false, Some((Duration::ZERO, Ending::Stopped)));
        }
    }

    /// Why the controller may end now, if it may. A leader that hands over stays to vote for its
    /// successor.
    pub fn ending(&self) -> Option<Ending> {
        let (deadline, ending) = self.ending.filter(|_| !self.must_stop_peers)?;
        let is_settled = match self.replica.members().is_lone() {
            true => self.in_flight.is_empty() && self.replica.is_written(),
            false => self.replica.leader().is_some(),
        };
        (is_settled || self.clock.uptime >= deadline).then_some(ending)
    }

    pub(super) fn publish_role(&mut self) {
        let role = match &self.leader {
            Some(LeaderState { term, phase: Phase::Open, .. }) => {
                RaftRole::Leader { term: *term, lease: self.replica.lease() }
            }
            _ => RaftRole::Follower(self.redirect()),
        };
        let mut live = self.live.write();
        live.clock = self.clock;
        let leads = matches!(role, RaftRole::Leader { .. });
        let is_caught_up = self.replica.is_caught_up() && live.applied.term == self.replica.term();
        live.is_caught_up = is_caught_up;
        let is_new = live.role != role;
        // The lease changes with each heartbeat, which refreshes the rows often enough.
        if leads && (is_new || live.candidates.len() != self.replica.members().by_id.len()) {
            live.candidates = self.replica.candidate_rows();
        }
        let only_renewed = leads && matches!(live.role, RaftRole::Leader { .. });
        live.role = role;
        if is_new && !only_renewed {
            self.io.role_changed(&live);
        }
    }

    fn redirect(&self) -> Redirect {
        let (members, own) = (self.replica.members(), self.name());
        if let Some((name, address)) = self.replica.leader() {
            return Redirect { leader: Some(address), why: format!("{name} leads") };
        }
        let is_present = |id| self.replica.is_present(id);
        let away = members.voters().filter(|&id| !is_present(id));
        let away: Vec<_> = away.map(|id| members.by_id[&id].candidate.name.as_str()).collect();
        let why = if members.by_id.is_empty() {
            format!("{own} has not yet heard from the other controllers")
        } else if !members.is_quorum(is_present) {
            format!("there is no quorum, as {own} cannot reach {}", away.join(" or "))
        } else if !self.replica.has_room {
            format!("the disk of {own} is full")
        } else {
            "a leader is being chosen".into()
        };
        Redirect { leader: None, why }
    }
}

enum MemberAction {
    Log(MemberChange),
    HandOver(u64),
    Nothing,
}
