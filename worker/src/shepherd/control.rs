//! What the daemon has asked of an attempt, which holds from one of its processes to the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use xce_model::job::{Roster, StopCause};
use xce_model::units::Size;
use xce_protocol::message::{Action, Assignment, InputData, StepRequest};

use super::control_socket::ControlSocket;
use super::dead_mans_switch::DeadMansSwitch;
use super::gpu_loan::GpuLoan;
use super::gpu_watch::GpuWatch;
use super::lease_check::LeaseCheck;
use super::member_files::MemberFiles;
use super::process::pump::Pump;
use super::stall_watch::StallWatch;
use super::steps::{Readiness, Steps, rendezvous};
use crate::channel::{self, Command, Notice};
use crate::lease::LeaseFile;

/// Counts the time for which an attempt was neither suspended nor frozen for want of a lease.
#[derive(Default)]
pub struct RunClock {
    banked: Duration,
    running_since: Option<Instant>,
}

impl RunClock {
    pub fn elapsed(&self, now: Instant) -> Duration {
        self.banked + self.running_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// When the clock will show `time`, or `None` while the clock is stopped.
    pub fn when(&self, time: Duration) -> Option<Instant> {
        self.running_since?.checked_add(time.saturating_sub(self.banked))
    }

    /// Adds time for which the processes ran although the clock was stopped.
    pub fn charge(&mut self, time: Duration) {
        self.banked += time;
    }

    fn set_running(&mut self, running: bool, now: Instant) {
        *self = Self { banked: self.elapsed(now), running_since: running.then_some(now) };
    }
}

pub struct Control<'a> {
    socket: &'a mut ControlSocket,
    pub switch: &'a mut DeadMansSwitch,
    pub pump: Option<Pump>,
    pub steps: Steps<'a>,
    /// The latest roster that has come since the launch.
    pub roster: Option<Arc<Roster>>,
    pub member_files: Option<MemberFiles>,
    pub clock: RunClock,
    pub time_limit: Option<Duration>,
    pub mem_limit: Option<Size>,
    pub kill_grace: Duration,
    pub stop: Option<StopCause>,
    /// When the grace time of an attempt that makes way for others is over.
    pub deadline: Option<Instant>,
    pub is_suspended: bool,
    pub lease: LeaseCheck<'a>,
    /// The job runs again elsewhere if this host is given up, so it must not run without a lease.
    pub may_rerun: bool,
    /// Input that waits for the job's own process. It is `None` while that process runs. Input that
    /// is never taken goes to the next attempt.
    held_input: Option<Vec<(u64, InputData)>>,
    /// A signal to end the job, which came when there was no process of its owner's to get it.
    pub held_signal: Option<Action>,
    /// The job's own process has come and gone, so no signal can wait for it.
    pub has_job_ended: bool,
    /// The tickets of the requests for what the attempt has used so far.
    pub usage_requests: Vec<u64>,
    /// The daemon wants the memory that the attempt uses without having claimed it.
    pub must_give_way: bool,
    /// The CPUs that the attempt has been moved to since its launch.
    pub moved_to: Option<Vec<usize>>,
    pub gpus: GpuWatch,
    pub gpu_loan: GpuLoan,
    /// Where the job's other members reach this host.
    pub address: String,
    pub stall: Option<StallWatch>,
    /// The member's rank when it joined, or 0 in an ordinary job.
    pub rank: u32,
}

impl<'a> Control<'a> {
    pub fn new(
        socket: &'a mut ControlSocket,
        switch: &'a mut DeadMansSwitch,
        lease: &'a LeaseFile,
        assignment: &Assignment,
        kill_grace: Duration,
    ) -> Self {
        Self {
            socket,
            switch,
            pump: None,
            steps: Steps::default(),
            roster: None,
            member_files: None,
            clock: RunClock::default(),
            time_limit: assignment.time_limit,
            mem_limit: assignment.mem,
            kill_grace,
            stop: None,
            deadline: None,
            is_suspended: false,
            lease: LeaseCheck::new(lease, assignment.lease),
            may_rerun: true,
            held_input: Some(Vec::new()),
            held_signal: None,
            has_job_ended: false,
            usage_requests: Vec::new(),
            must_give_way: false,
            moved_to: None,
            gpus: GpuWatch::default(),
            gpu_loan: GpuLoan::default(),
            address: String::new(),
            stall: None,
            rank: assignment.membership.as_ref().map_or(0, |membership| membership.rank),
        }
    }

    pub fn tell(&mut self, notice: &Notice) {
        self.socket.send(notice);
    }

    /// Whether the shepherd itself has been sent TERM since the last call.
    pub fn take_term(&mut self) -> bool {
        self.socket.take_term()
    }

    pub fn open_input(&mut self) {
        for (ticket, data) in self.held_input.take().into_iter().flatten() {
            self.handle_input(ticket, data);
        }
    }

    pub fn close_input(&mut self) {
        self.held_input.get_or_insert_default();
    }

    fn handle_input(&mut self, ticket: u64, data: InputData) {
        if let Some(held) = &mut self.held_input {
            return held.push((ticket, data));
        }
        let taken = Some(Notice::Taken(ticket));
        let notice = self.pump.as_mut().map_or(taken, |pump| pump.handle_input(ticket, data));
        if let Some(notice) = notice {
            self.socket.send(&notice);
        }
    }

    /// Keeps a signal that is meant to end the job. Other signals are refused, since they would end
    /// a job that has only just started and has no handlers.
    pub fn hold_signal(&mut self, action: Action) {
        if !channel::is_signal(action) {
            return;
        }
        let number = if let Action::Signal { signal, .. } = action { signal.0.into() } else { 0 };
        let mut refusal = None;
        match number {
            _ if self.has_job_ended => refusal = Some("its command has ended"),
            libc::SIGKILL => self.held_signal = Some(action),
            libc::SIGTERM | libc::SIGINT | libc::SIGQUIT => {
                self.held_signal.get_or_insert(action);
            }
            _ => refusal = Some("its command has not started yet"),
        }
        self.tell(&Notice::Signalled(refusal.map(Into::into)));
    }

    /// Starts the clock from zero.
    pub fn start_clock(&mut self) {
        self.clock = RunClock::default();
        self.clock.set_running(self.may_run(), Instant::now());
    }

    pub fn may_run(&self) -> bool {
        !self.is_suspended && self.lease.is_held()
    }

    /// Reads the lease, and returns when to read it again.
    pub fn poll_lease(&mut self, now: Instant) -> Instant {
        let (was_held, next) = (self.lease.is_held(), self.lease.poll(now));
        if was_held != self.lease.is_held() {
            self.clock.set_running(self.may_run(), now);
        }
        next
    }

    /// Waits for something to happen, and says whether a child may have ended.
    pub fn wait(&mut self, until: Option<Instant>) -> bool {
        let until = until.into_iter().chain(self.steps.deadline()).min();
        self.socket.wait_also_for(self.steps.interests(), until, self.pump.as_mut());
        self.socket.take_child_event()
    }

    pub fn advance_steps(&mut self, readiness: Readiness) {
        if !self.steps.is_idle() {
            for (ticket, answer) in self.steps.advance(readiness, self.kill_grace) {
                self.socket.send(&Notice::Answered(ticket, answer.into()));
            }
        }
    }

    fn handle_roster(&mut self, roster: Arc<Roster>) {
        if let Some(files) = &self.member_files {
            // On a full disk the job keeps the old files, and `xcectl members` still knows.
            let _ = files.write(&roster);
        }
        self.roster = Some(roster);
    }

    /// Waits while no process runs.
    pub fn idle(&mut self, until: Option<Instant>) {
        self.wait(until);
        while let Some(action) = self.next_action() {
            self.hold_signal(action);
        }
    }

    /// Handles the daemon's commands up to the next action that the running processes should feel.
    pub fn next_action(&mut self) -> Option<Action> {
        loop {
            match self.socket.next_command()? {
                Command::Act(action) => {
                    if self.record(action) {
                        return Some(action);
                    }
                }
                Command::Input { ticket, data } => self.handle_input(ticket, data),
                Command::Consumed { stream, offset } => {
                    if let Some(pump) = &mut self.pump {
                        pump.handle_consumed(stream, offset);
                    }
                }
                Command::Roster(roster) => self.handle_roster(roster),
                Command::StepRequest { ticket, request: StepRequest::Measure, .. } => {
                    self.usage_requests.push(ticket)
                }
                Command::StepRequest { ticket, request: StepRequest::Rendezvous, .. } => {
                    let answer = rendezvous::offer(self.address.clone());
                    self.tell(&Notice::Answered(ticket, answer.into()));
                }
                Command::StepRequest { ticket, step, request } => {
                    self.steps.handle_request(ticket, step, request)
                }
                Command::LiveSteps { made, live } => self.steps.handle_live_steps(made, &live),
                Command::KillGrace(grace) => self.kill_grace = grace,
                Command::Proceed => {}
                Command::MoveToCpus { from, to } => {
                    super::affinity::move_descendants(&from, &to);
                    self.moved_to = Some(to);
                }
                Command::GiveWay => self.must_give_way = true,
                Command::GpuSamples(samples) => {
                    let is_running = self.clock.running_since.is_some();
                    self.gpus.handle_samples(&samples, std::process::id() as _, is_running);
                }
            }
        }
    }

    /// Records an action's lasting effect, and says whether the action is more than a repeat.
    pub fn record(&mut self, action: Action) -> bool {
        if let Some(stall) = &mut self.stall {
            match action {
                // `Resume` also follows each reconnect, and the tasks' output has waited meanwhile.
                Action::CheckpointDone | Action::Resume => stall.note_progress(),
                Action::Inspect => stall.handle_order_to_inspect(),
                _ => {}
            }
        }
        match action {
            // A stop is sent again after a reconnect, and must not then end the post-exec.
            Action::Stop(_) if self.stop == Some(StopCause::Superseded) => return false,
            Action::Stop(cause)
                if self.stop.is_some()
                    && (cause == StopCause::Drained || cause.is_preemption()) =>
            {
                return false;
            }
            Action::Stop(cause) => {
                // A job must run to act on TERM, and nobody would resume its post-exec.
                self.is_suspended = false;
                self.clock.set_running(self.may_run(), Instant::now());
                return self.stop.replace(cause) != Some(cause);
            }
            Action::Suspend if self.stop.is_some() => return false,
            Action::Suspend | Action::Resume => {
                self.is_suspended = action == Action::Suspend;
                self.clock.set_running(self.may_run(), Instant::now());
                self.socket.send(&Notice::Suspended(self.is_suspended));
            }
            Action::EndWithin(time) => {
                self.deadline = self.deadline.or(Instant::now().checked_add(time))
            }
            Action::SetTimeLimit(limit) => self.time_limit = Some(limit),
            Action::SetMemory(limit) => self.mem_limit = Some(limit),
            Action::Offload(room) => {
                if let Some(answer) = self.gpu_loan.handle_order(room) {
                    self.tell(&Notice::Offloaded(answer));
                }
            }
            Action::Signal { .. }
            | Action::SignalTasks(_)
            | Action::SignalStep { .. }
            | Action::Checkpoint
            | Action::Inspect
            | Action::CheckpointDone => {}
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suspended_time_does_not_count() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let mut clock = RunClock::default();
        clock.set_running(true, start);
        clock.set_running(false, start + seconds(3));
        assert_eq!(
            (clock.elapsed(start + seconds(50)), clock.when(seconds(10))),
            (seconds(3), None)
        );
        clock.set_running(true, start + seconds(100));
        assert_eq!(clock.when(seconds(10)), Some(start + seconds(107)));
    }
}
