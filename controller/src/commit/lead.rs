//! Taking, keeping and giving up the lead.

use std::collections::VecDeque;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::fault::{Fault, FaultKind};
use xce_protocol::message::{ControllerControl, NewStep, Redirect, Reply};

use super::duties::Duties;
use super::{Core, Ending, Outside, Probe, Standing};
use crate::state::{Command, MemberChange};

/// How long a controller that is told to stop waits for its last writes, or for a successor.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

/// All that a controller has only while it leads.
pub(super) struct Tenure<Caller> {
    pub term: u64,
    phase: Phase,
    pub duties: Duties,
    /// The indexes of the last entries that it has logged for its duties, and to place jobs.
    last_chore: u64,
    pub last_decision: u64,
    pub is_delegated: bool,
    /// `--now` jobs and dry runs, which wait until the scheduler has had its turn.
    pub probes: VecDeque<(Probe, Caller)>,
    /// Steps wait until the last one, at this index, is applied, so that each sees what the others took.
    pub steps: VecDeque<(NewStep, Caller)>,
    pub last_step: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Until its first command is applied, its state may lack what its predecessor committed.
    CatchingUp,
    Configuring,
    Open,
}

impl<O: Outside> Core<O> {
    pub(super) fn is_open_in(&self, term: u64) -> bool {
        let is_open = |tenure: &Tenure<_>| (tenure.term, tenure.phase) == (term, Phase::Open);
        self.tenure.as_ref().is_some_and(is_open) && self.ending.is_none()
    }

    /// A group knows it by the name with which it joined, whatever its host is called today.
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
        if leading == self.tenure.as_ref().map(|tenure| tenure.term) {
            return;
        }
        self.resign();
        let Some(term) = leading else { return };
        self.tenure = Some(Tenure {
            term,
            phase: Phase::CatchingUp,
            duties: Duties::new(self.clock),
            last_chore: 0,
            last_decision: 0,
            is_delegated: false,
            probes: VecDeque::new(),
            steps: VecDeque::new(),
            last_step: 0,
        });
        let index = self.log(Command::Lead { name: self.name().into() }, None);
        index.inspect(|index| self.outside.elected(index - 1));
    }

    /// What is in flight may still be committed. Its callers learn that by asking the next leader.
    pub(super) fn resign(&mut self) {
        if self.tenure.take().is_some() {
            (self.in_flight, self.bytes_in_flight) = Default::default();
            self.publish_standing();
        }
    }

    /// A leader's part of a round. Returns how long the next may wait.
    pub(super) fn lead(&mut self) -> Option<Duration> {
        while self.in_flight.is_empty() && self.tenure.as_ref()?.phase != Phase::Open {
            self.take_office();
        }
        if !self.is_open_in(self.tenure.as_ref()?.term) {
            return None;
        }
        if !self.replica.can_write()
            && let Some(successor) = self.replica.best_successor()
        {
            self.hand_over(successor);
            return None;
        }
        let rest = self.do_chores();
        self.schedule();
        self.place_steps();
        rest
    }

    fn take_office(&mut self) {
        let Some(tenure) = &mut self.tenure else { return };
        if tenure.phase == Phase::Configuring {
            tenure.phase = Phase::Open;
            return self.world.write().scheduler.reconsider();
        }
        // The settings may need the level to which this raises the cluster.
        if let Some(change @ MemberChange::Describe(..)) = self.replica.due_change() {
            self.log(Command::Member(change), None);
            return;
        }
        tenure.phase = Phase::Configuring;
        let is_lone_start = std::mem::take(&mut self.is_fresh) && self.replica.members().is_lone();
        let is_seeded = self.world.read().state.cluster().settings.file_digest().is_some();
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

    /// Does nothing until the last chores are applied, or it would find them due again.
    fn do_chores(&mut self) -> Option<Duration> {
        let is_ready = self.has_applied(self.tenure.as_ref()?.last_chore);
        let (tenure, clock) = (self.tenure.as_mut().filter(|_| is_ready)?, self.clock);
        let world = self.world.read();
        let mut due = tenure.duties.take_due(&world.state, clock, &self.outside);
        due.extend(self.replica.due_change().map(Command::Member));
        let tick = world.state.next_tick().unwrap_or(Timestamp::NEVER).since(clock.wall);
        let rest = tick.min(tenure.duties.rest(clock));
        drop(world);
        let last = due.into_iter().filter_map(|command| self.log(command, None)).last();
        let Some(last) = last else { return Some(rest) };
        self.tenure.as_mut()?.last_chore = last;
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
        match (self.plan(control), caller) {
            (Err(fault), caller) => self.refuse(caller, fault),
            (Ok(Plan::Log(change)), caller) => drop(self.log(Command::Member(change), caller)),
            (Ok(Plan::HandOver(successor)), _) => self.hand_over(successor),
            (Ok(Plan::Nothing), Some(caller)) => self.outside.answer(caller, Ok(Reply::Done)),
            (Ok(Plan::Nothing), None) => {}
        }
    }

    fn plan(&self, control: ControllerControl) -> Result<Plan, Fault> {
        let (replica, members) = (&self.replica, self.replica.members());
        let conflict = |text: String| Err(FaultKind::Conflict.because(text));
        self.world.read().check_current(self.clock.uptime)?;
        if replica.is_changing_members() {
            return Err(FaultKind::Again.because("the list of controllers is being changed"));
        }
        match control {
            ControllerControl::Add(candidate) => Ok(Plan::Log(MemberChange::Add(candidate))),
            ControllerControl::Lead { name } => match members.named(&name)?.0 {
                id if id == replica.id() => Ok(Plan::Nothing),
                id if replica.could_lead(id) => Ok(Plan::HandOver(id)),
                _ => conflict(format!("{name} cannot lead: it is away, behind, or out of room")),
            },
            ControllerControl::Remove { name } => {
                let voter = members.named(&name).ok().filter(|(_, member)| member.votes);
                let Some((leaver, _)) = voter.filter(|_| members.voters().count() > 1) else {
                    return Ok(Plan::Log(MemberChange::Remove { name }));
                };
                let others = || members.voters().filter(|&id| id != leaver);
                let is_safe =
                    others().filter(|&id| replica.is_present(id)).count() * 2 > others().count();
                match replica.best_successor() {
                    _ if is_safe && leaver != replica.id() => {
                        Ok(Plan::Log(MemberChange::Remove { name }))
                    }
                    Some(successor) if is_safe => Ok(Plan::HandOver(successor)),
                    _ => conflict(format!("without {name}, too few controllers would be running")),
                }
            }
        }
    }

    pub(super) fn stop(&mut self, everywhere: bool) {
        self.ending.get_or_insert((self.clock.uptime + STOP_PATIENCE, Ending::Stopped));
        if everywhere {
            self.replica.tell_peers_to_stop();
        }
        let successor = self.replica.best_successor().filter(|_| self.tenure.is_some());
        match successor {
            _ if self.replica.members().is_lone() => {}
            Some(successor) if !everywhere => self.hand_over(successor),
            _ => self.ending = Some((Duration::ZERO, Ending::Stopped)),
        }
    }

    /// Why it is over, once it is. One that hands over stays to vote for its successor.
    pub fn ending(&self) -> Option<Ending> {
        let (deadline, ending) = self.ending?;
        let is_settled = match self.replica.members().is_lone() {
            true => self.in_flight.is_empty() && self.replica.is_written(),
            false => self.replica.leader().is_some(),
        };
        (is_settled || self.clock.uptime >= deadline).then_some(ending)
    }

    pub(super) fn publish_standing(&mut self) {
        let standing = match &self.tenure {
            Some(Tenure { term, phase: Phase::Open, .. }) => {
                Standing::Leads { term: *term, lease: self.replica.lease() }
            }
            _ => Standing::Follows(self.elsewhere()),
        };
        let mut world = self.world.write();
        world.clock = self.clock;
        let leads = matches!(standing, Standing::Leads { .. });
        let is_caught_up = self.replica.is_caught_up() && world.applied.term == self.replica.term();
        world.is_caught_up = is_caught_up;
        let is_new = world.standing != standing;
        // The lease moves with each heartbeat, which is often enough for these.
        if leads && (is_new || world.candidates.len() != self.replica.members().by_id.len()) {
            world.candidates = self.replica.candidate_rows();
        }
        let only_renewed = leads && matches!(world.standing, Standing::Leads { .. });
        world.standing = standing;
        if is_new && !only_renewed {
            self.outside.stands(&world);
        }
    }

    fn elsewhere(&self) -> Redirect {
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

enum Plan {
    Log(MemberChange),
    HandOver(u64),
    Nothing,
}
