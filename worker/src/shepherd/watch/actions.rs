//! Signalling the watched processes, and ending them.

use std::time::{Duration, Instant};

use xce_model::job::{Ending, Options, StopCause};
use xce_model::signal::Broadcast;
use xce_model::units::Size;
use xce_protocol::message::Action;

use super::{EVICTION_WAIT, Phase, Watch};
use crate::account::privileged;
use crate::channel::{self, Notice};
use crate::container::helpers::without_helpers;
use crate::processes;
use crate::shepherd::part::Part;

/// How often KILL is sent again, to catch what was forked meanwhile.
const KILL_REPEAT: Duration = Duration::from_millis(100);
const RESTART_GRACE: Duration = Duration::from_millis(300);

impl Watch<'_, '_> {
    pub(super) fn act(&mut self, action: Action) {
        match (action, self.part) {
            (_, Part::SiteScript { .. }) => self.control.hold_signal(action),
            _ if channel::is_signal(action) => {
                let refusal = self.deliver(action).err();
                self.control.tell(&Notice::Signalled(refusal.map(Into::into)));
            }
            (Action::Stop(cause), _) => self.stop(cause),
            (Action::Suspend | Action::Resume, _) => self.pause_if_asked(),
            (Action::SetMemory(limit), _) => self.raise_mem_limit(limit),
            (Action::CheckpointDone, _) if matches!(self.phase, Phase::Checkpointing { .. }) => {
                self.terminate();
            }
            _ => {}
        }
    }

    fn raise_mem_limit(&mut self, limit: Size) {
        if let Some(sampler) = &mut self.sampler {
            sampler.limit = Some(limit);
            sampler.unclaimed = 0;
        }
    }

    /// Sends a signal, or says why there is nobody to get it.
    pub(super) fn deliver(&mut self, action: Action) -> Result<(), &'static str> {
        match (action, self.part) {
            (Action::Checkpoint, Part::PreExec { .. }) => {
                return Err("its pre-exec is still running");
            }
            (Action::Checkpoint, Part::PostExec { .. }) => return Err("its command has ended"),
            (Action::Checkpoint | Action::Signal { main_only: true, .. }, _)
                if self.exit.is_some() =>
            {
                return Err("its first process has ended");
            }
            (Action::Checkpoint, _) => self.ask_for_checkpoint(),
            (Action::Signal { signal, main_only: true }, _) => self.signal_main(signal.0.into()),
            (Action::Signal { signal, .. }, _) => privileged(|| {
                let tree = processes::descendants().unwrap_or_default();
                let of_sessions = self.control.steps.session_processes(&tree);
                let own = without_helpers(self.part.runtime(), &tree);
                for process in own.iter().filter(|process| !of_sessions.contains(&process.pid)) {
                    processes::broadcast(process.pid, signal.0.into(), Broadcast::ToJob);
                }
            }),
            (Action::SignalTasks(signal), _) => self.control.steps.signal(signal),
            (Action::SignalStep { step, signal }, _) => self.control.steps.signal_one(step, signal),
            _ => {}
        }
        Ok(())
    }

    fn stop(&mut self, cause: StopCause) {
        self.cut_short(Ending::Stopped(cause));
        // See `Runner::eviction`. The main process has ended, but its descendants have yet to.
        let run_time = self.control.clock.elapsed(Instant::now());
        let has_just_exited =
            self.exit.is_some_and(|(_, at)| run_time.saturating_sub(at) < EVICTION_WAIT);
        if cause == StopCause::WorkerStopped && has_just_exited && self.options().is_some() {
            self.summary.cut_short.get_or_insert(Ending::Stopped(cause));
        }
        match self.checkpoint_time(cause) {
            _ if cause == StopCause::Superseded || !self.control.lease.is_held() => self.kill(),
            _ if self.exit.is_some() => self.terminate(),
            Some(time) if self.phase == Phase::Running => {
                self.pause(false);
                self.ask_for_checkpoint();
                if cause.is_preemption() {
                    self.warn();
                }
                // A quarter of a grace time is left for TERM.
                let now = Instant::now();
                let most = self.grace_end().map(|end| end.saturating_duration_since(now) / 4 * 3);
                self.phase = Phase::Checkpointing { until: now + time.min(most.unwrap_or(time)) };
            }
            Some(_) => {}
            None => self.terminate(),
        }
    }

    /// How long the job gets to write a checkpoint before this stop, if it gets to.
    fn checkpoint_time(&self, cause: StopCause) -> Option<Duration> {
        let options = self.options().filter(|_| cause.allows_checkpoint())?;
        let unasked = cause.is_preemption().then_some(self.control.kill_grace);
        let asked = options.checkpoint_signal().and(options.checkpoint_before().or(unasked));
        // Only a queue's grace time lets a warned job hold others up for longer than TERM does.
        let longest = self.grace_end().map_or(self.control.kill_grace, |_| Duration::MAX);
        asked.max(unasked.and(options.warning()).map(|warning| warning.before.min(longest)))
    }

    pub(super) fn warn(&mut self) {
        self.last_warning = self.control.clock.elapsed(Instant::now());
        match self.options().and_then(Options::warning) {
            Some(warning) if warning.is_for_tasks => self.control.steps.signal(warning.signal),
            Some(warning) => self.signal_main(warning.signal.0.into()),
            None => {}
        }
    }

    pub(super) fn ask_for_checkpoint(&mut self) {
        self.last_checkpoint = self.control.clock.elapsed(Instant::now());
        if let Some(signal) = self.options().and_then(Options::checkpoint_signal) {
            self.signal_main(signal.0.into());
        }
    }

    /// Records why XCE ends the process. The first cause counts, and none does once the main
    /// process has ended by itself.
    pub(super) fn cut_short(&mut self, ending: Ending) {
        if self.exit.is_none() || self.awaits_leftovers() {
            self.summary.cut_short.get_or_insert(ending);
        }
    }

    /// A job that wants quick restarts cannot wait for what is left of a broken attempt.
    fn kill_grace(&self) -> Duration {
        let is_hurried =
            matches!(self.control.stop, Some(StopCause::JobFailed | StopCause::Stalled))
                && self.control.lease.own.is_some()
                && self.options().is_some();
        self.control.kill_grace.min(if is_hurried { RESTART_GRACE } else { Duration::MAX })
    }

    pub(super) fn terminate(&mut self) {
        if !self.is_ending() && !self.control.lease.is_held() {
            // A handler for TERM would run while another attempt may be running.
            self.kill();
        } else if !self.is_ending() {
            self.phase = Phase::Terminating { until: Instant::now() + self.kill_grace() };
            self.pause(false);
            privileged(|| {
                let tree = processes::descendants().unwrap_or_default();
                let warned = self.control.steps.handle_termination(&tree);
                let own = without_helpers(self.part.runtime(), &tree);
                for process in own.iter().filter(|process| !warned.contains(&process.pid)) {
                    processes::broadcast(process.pid, libc::SIGTERM, Broadcast::EndOfMember);
                }
                // A runtime that is running would pass a CONT on.
                let is_due =
                    |it: &&processes::Process| self.part.runtime().is_none() || it.is_stopped();
                for process in tree.iter().filter(is_due) {
                    processes::signal(process.pid, libc::SIGCONT);
                }
            });
        }
    }

    pub(super) fn kill(&mut self) {
        self.phase = Phase::Killing { again: Instant::now() + KILL_REPEAT };
        if let Some(cgroup) = self.part.cgroup() {
            cgroup.kill();
        }
        self.signal_main(libc::SIGKILL);
        privileged(processes::kill_descendants);
    }
}
