//! Watching over one process and its descendants, until the last of them is gone.

mod actions;
mod deadlines;
mod gpus;
mod stalls;

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Exit, Options};
use xce_model::metrics::LiveUsage;
use xce_protocol::message::Reply;

use super::control::Control;
use super::dead_mans_switch::SEARCH_PAUSES;
use super::foreign_ranks::ForeignRanks;
use super::freezer::Freezer;
use super::memory::{self, Sampler};
use super::part::{ExitSummary, NO_PROCESS, Part};
use super::periodic::{Periodic, cpu_time};
use super::steps::Readiness;
use crate::account::privileged;
use crate::channel::Notice;
use crate::container::helpers;
use crate::processes::{self, Pid};
use crate::site_script::exit_of;

/// How long a job's end waits for word that the worker is stopping, when there is a sign of that.
pub const EVICTION_WAIT: Duration = Duration::from_secs(1);

/// How long a job's other processes may go on after its first has exited. A `tee` or a `gzip` at the
/// end of a pipe has yet to write the last of the output then.
pub const LEFTOVER_WAIT: Duration = Duration::from_secs(1);
/// The attempt's processes are measured no more often than this, however many clients ask.
const USAGE_CACHE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    Checkpointing { until: Instant },
    Terminating { until: Instant },
    Killing { again: Instant },
}

pub struct Watch<'a, 'b> {
    control: &'a mut Control<'b>,
    part: Part<'a>,
    main: Pid,
    phase: Phase,
    is_paused: bool,
    /// What keeps the paused processes stopped, unless their cgroup does.
    freezer: Option<Freezer>,
    group_searches: Periodic,
    foreign_ranks: ForeignRanks,
    sampler: Option<Sampler>,
    /// The attempt's run time when the process started.
    began: Duration,
    /// The run time at which the checkpoint signal was last sent.
    last_checkpoint: Duration,
    /// The run time at which the signal of `--warn` was last sent.
    last_warning: Duration,
    summary: ExitSummary,
    /// How the main process ended, and the attempt's run time when that was found.
    exit: Option<(Exit, Duration)>,
    /// The latest measurement, and when it was taken.
    usage: Option<(Instant, LiveUsage)>,
}

impl<'a, 'b> Watch<'a, 'b> {
    pub fn new(control: &'a mut Control<'b>, part: Part<'a>, main: Pid) -> Self {
        let mem = control.mem_limit;
        let is_sampled = !matches!(part, Part::SiteScript { .. });
        let now = Instant::now();
        let began = control.clock.elapsed(now);
        Self {
            began,
            last_checkpoint: began,
            last_warning: began,
            control,
            part,
            main,
            phase: Phase::Running,
            is_paused: false,
            freezer: None,
            group_searches: Periodic::new(SEARCH_PAUSES, now),
            foreign_ranks: ForeignRanks::default(),
            sampler: is_sampled.then(|| Sampler::new(mem, now)),
            summary: ExitSummary::default(),
            exit: None,
            usage: None,
        }
    }

    /// Watches until every process is gone. Once a function call `has_returned`, it stops early and
    /// leaves the processes there.
    pub fn run_until(mut self, mut has_returned: impl FnMut() -> bool) -> ExitSummary {
        if let Part::Job { .. } = self.part {
            self.control.open_input();
            if let Some(signal) = self.control.held_signal.take() {
                // A signal that can be held is never refused by a job that has just started.
                let _ = self.deliver(signal);
            }
        }
        while self.phase != Phase::Running
            || self.is_paused
            || self.exit.is_some()
            || !has_returned()
        {
            let next = self.run_timers(Instant::now());
            if self.main == NO_PROCESS && self.is_ending() && !self.reap() {
                break;
            }
            self.control.advance_steps(self.readiness());
            self.answer_usage_requests();
            if self.control.wait(next) {
                if !self.reap() && self.main != NO_PROCESS {
                    break;
                }
                if self.exit.is_some() {
                    end_podmans_pause();
                }
                // The event may be that a child has been continued.
                if let Some(freezer) = &mut self.freezer {
                    freezer.checks.due = Instant::now();
                }
            }
            if self.exit.is_some() && self.phase != Phase::Running {
                self.terminate();
            }
            while let Some(action) = self.control.next_action() {
                self.act(action);
            }
        }
        if let Part::Job { .. } = self.part {
            self.control.advance_steps(Readiness::Over);
            self.control.has_job_ended = true;
        }
        self.control.close_input();
        self.pause(false);
        if self.sampler.as_ref().is_some_and(|sampler| sampler.unclaimed > 0) {
            self.control.tell(&Notice::UnclaimedMemory(0));
        }
        ExitSummary {
            exit: self.exit.map(|(exit, _)| exit),
            sampled_peak: self.sampler.as_ref().map_or(0, |sampler| sampler.peak),
            sampled_file_pages: self.sampler.as_ref().map_or(0, |sampler| sampler.file_pages),
            ended_cleanly: self.phase == Phase::Running,
            ..self.summary
        }
    }

    fn answer_usage_requests(&mut self) {
        for ticket in std::mem::take(&mut self.control.usage_requests) {
            let now = Instant::now();
            if self.usage.is_some_and(|(at, _)| now - at > USAGE_CACHE_TIME) {
                self.usage = None;
            }
            let (_, usage) = *self.usage.get_or_insert_with(|| {
                let (cpu_time, mem) = memory::present_use(|tree| tree.into());
                let run_time = self.control.clock.elapsed(now);
                (
                    now,
                    LiveUsage {
                        run_time,
                        cpu_time: cpu_time + self.summary.cpu_time,
                        mem,
                        gpu_use: self.control.gpus.used,
                        largest_task: Default::default(),
                    },
                )
            });
            self.control.tell(&Notice::Answered(ticket, Box::new(Ok(Reply::LiveUsage(usage)))));
        }
    }

    fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::Terminating { .. } | Phase::Killing { .. })
    }

    fn readiness(&self) -> Readiness<'a> {
        match self.part {
            Part::PreExec { .. } => Readiness::PreExec,
            Part::Job { .. } if self.is_ending() || self.exit.is_some() => Readiness::Over,
            Part::Job { cgroup, .. } if !self.is_paused => {
                Readiness::Ready(cgroup.map(|it| it.folder.as_fd()))
            }
            Part::Job { .. } | Part::SiteScript { .. } => Readiness::Later,
            Part::PostExec { .. } => Readiness::Over,
        }
    }

    /// Collects the children that have ended, and says whether any is left. As orphans become our
    /// children, having none means that there is no descendant.
    fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: all of its fields are integers.
            let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
            let flags = libc::WNOHANG | libc::__WALL;
            // SAFETY: both pointers are to live values of the right types.
            match unsafe { libc::wait4(-1, &mut status, flags, &mut usage) } {
                0 => return true,
                -1 => return false,
                // A child that has made us its tracer reports its stops too.
                _ if libc::WIFSTOPPED(status) => continue,
                pid if self.control.gpu_loan.is_helper(pid) => {
                    self.control.gpu_loan.handle_exit(exit_of(ExitStatus::from_raw(status)));
                    continue;
                }
                pid if pid == self.main && self.exit.is_none() => {
                    let run_time = self.control.clock.elapsed(Instant::now());
                    self.exit = Some((exit_of(ExitStatus::from_raw(status)), run_time));
                }
                pid => self.control.steps.handle_exit(
                    pid,
                    exit_of(ExitStatus::from_raw(status)),
                    &usage,
                ),
            }
            self.summary.add(&usage);
        }
    }

    /// Takes a sample if one is due, and says whether the processes must end for their memory.
    fn is_out_of_memory(&mut self, now: Instant) -> bool {
        let must_give_way = std::mem::take(&mut self.control.must_give_way);
        let Some(sampler) = &mut self.sampler else { return false };
        if must_give_way && sampler.unclaimed > 0 {
            return true;
        }
        if sampler.samples.due > now {
            return false;
        }
        let before = sampler.unclaimed;
        let is_over_limit = sampler.sample(now);
        // The figure is repeated, since a new daemon may have adopted the attempt.
        if before > 0 || sampler.unclaimed > 0 {
            self.control.tell(&Notice::UnclaimedMemory(sampler.unclaimed));
        }
        // In a cgroup the kernel enforces the limit, and the samples only give the peak.
        is_over_limit && self.part.cgroup().is_none()
    }

    /// Reads the lease if the processes depend on it, and returns when to read it again.
    fn follow_lease(&mut self, now: Instant) -> Option<Instant> {
        let needs_lease = self.control.may_rerun && !matches!(self.part, Part::SiteScript { .. });
        needs_lease.then(|| self.control.poll_lease(now))
    }

    /// The processes stand still while the attempt is suspended, and while there is no lease. A
    /// suspension waits for a move of their GPUs' contents, which would fail on stopped processes.
    fn pause_if_asked(&mut self) {
        if !matches!(self.part, Part::SiteScript { .. }) {
            let must_finish = self.control.gpu_loan.is_moving() && self.control.lease.is_held();
            self.pause(!self.control.may_run() && !must_finish);
        }
    }

    /// Stops again the processes that have been sent CONT. A suspended attempt is charged for the
    /// time. Without a lease, one that does not stay frozen could overlap its rerun, and is killed.
    fn keep_stopped(&mut self, now: Instant) {
        let freezer = self.freezer.as_mut().filter(|freezer| freezer.checks.due <= now);
        let Some(activity) = freezer.and_then(|freezer| freezer.check(now)) else { return };
        if self.control.lease.is_held() {
            self.control.clock.charge(activity.time);
            if self.time_limit().is_some_and(|limit| limit <= self.control.clock.elapsed(now)) {
                self.cut_short(Ending::TimeLimit);
                self.kill();
            }
        } else if activity.was_continued {
            self.cut_short(Ending::HostLost);
            self.kill();
        }
    }

    /// Does what is due, and returns when something next will be.
    fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let lease = self.follow_lease(now);
        self.pause_if_asked();
        self.follow_gpus();
        if let Some((cgroup, cpus)) = self.part.cgroup().zip(self.control.moved_to.as_ref()) {
            cgroup.set_cpus(cpus);
        }
        self.keep_stopped(now);
        let progress = self.follow_progress(now);
        if self.group_searches.due <= now {
            let began = cpu_time();
            let tree = privileged(processes::descendants).unwrap_or_default();
            self.control.switch.cover_descendants(&tree);
            self.foreign_ranks.end_in(&tree);
            self.group_searches.restart(now, began);
        }
        // The contents of lent GPUs are in the job's memory, and do not count against its limit.
        let is_lending = self.control.gpu_loan.room().is_some();
        if !is_lending && self.is_out_of_memory(now) {
            self.cut_short(Ending::OutOfMemory);
            self.kill();
        }
        let grace_end = self.grace_end();
        match self.phase {
            Phase::Running | Phase::Checkpointing { .. } | Phase::Terminating { .. }
                if is_due(grace_end) =>
            {
                self.kill()
            }
            Phase::Running | Phase::Checkpointing { .. } if is_due(self.deadline()) => {
                self.cut_short(Ending::TimeLimit);
                self.terminate();
            }
            Phase::Running if is_due(self.leftovers_end(now)) => {
                self.summary.had_leftovers = self.part.runtime().is_none_or(|runtime| {
                    let tree = || processes::descendants().unwrap_or_default();
                    !privileged(|| helpers::has_only_helpers(runtime, &tree()))
                });
                self.terminate();
            }
            Phase::Running if is_due(self.next_checkpoint()) => self.ask_for_checkpoint(),
            Phase::Running if is_due(self.next_warning()) => self.warn(),
            Phase::Checkpointing { until } if until <= now => self.terminate(),
            Phase::Terminating { until } | Phase::Killing { again: until } if until <= now => {
                self.kill();
            }
            _ => {}
        }
        let phase = match self.phase {
            Phase::Running => [
                self.deadline(),
                self.leftovers_end(now),
                self.next_checkpoint(),
                self.next_warning(),
            ]
            .into_iter()
            .flatten()
            .min(),
            Phase::Checkpointing { until } => self.deadline().into_iter().chain([until]).min(),
            Phase::Terminating { until } => Some(until),
            Phase::Killing { again } => Some(again),
        };
        let sample =
            self.sampler.as_ref().filter(|_| !is_lending).map(|sampler| sampler.samples.due);
        let check = self.freezer.as_ref().map(|freezer| freezer.checks.due);
        let grace_end = grace_end.filter(|&end| end > now);
        [phase, grace_end, lease, progress, sample, check, Some(self.group_searches.due)]
            .into_iter()
            .flatten()
            .min()
    }

    fn pause(&mut self, paused: bool) {
        if std::mem::replace(&mut self.is_paused, paused) == paused {
            return;
        }
        if let Some(freezer) = self.freezer.take() {
            freezer.thaw();
        } else if self.part.cgroup().is_none_or(|cgroup| cgroup.freeze(paused).is_err()) && paused {
            self.freezer = Some(Freezer::freeze());
        }
    }

    /// Signals the first process. A container's runtime passes the signal on to the first in there.
    fn signal_main(&self, signal: libc::c_int) {
        if self.exit.is_none() && self.main != NO_PROCESS {
            privileged(|| processes::signal(self.main, signal));
        }
    }

    fn options(&self) -> Option<&'a Options> {
        if let Part::Job { options, .. } = self.part { Some(options) } else { None }
    }
}

/// Kills the process that rootless Podman leaves behind, once nothing else is left that could use it.
fn end_podmans_pause() {
    privileged(|| {
        let tree = processes::descendants().unwrap_or_default();
        if tree.iter().all(helpers::is_podmans_pause) {
            tree.iter().for_each(|process| processes::signal(process.pid, libc::SIGKILL));
        }
    });
}
