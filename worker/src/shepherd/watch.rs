//! Watching over one process and its descendants, until the last of them is gone.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Exit, FinishedCall, Options, StopCause};
use xce_model::metrics::LiveUsage;
use xce_model::signal::Broadcast;
use xce_model::units::Size;
use xce_protocol::message::{Action, Reply};

use super::control::Control;
use super::memory::{self, Sampler};
use super::runner::EVICTION_WAIT;
use super::steps::Readiness;
use crate::account::privileged;
use crate::cgroup::JobCgroup;
use crate::channel::Notice;
use crate::processes::{self, Pid};
use crate::site_script::exit_of;

/// How often KILL is sent again, to catch what was forked meanwhile.
const KILL_REPEAT: Duration = Duration::from_millis(100);
/// How long a job's other processes may go on after its first has exited. A `tee` or a `gzip` at the
/// end of a pipe has yet to write the last of the output then.
const LEFTOVER_WAIT: Duration = Duration::from_secs(1);
/// The attempt's processes are measured no more often than this, however many clients ask.
const USAGE_CACHE_TIME: Duration = Duration::from_secs(1);

/// The main pid of a member that only holds its slots. Such a member is watched until it is
/// stopped.
pub const NO_PROCESS: Pid = 0;

/// Which part of an attempt a process is.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    /// A prolog or an epilog, which nothing but its deadline interrupts.
    SiteScript {
        deadline: Instant,
    },
    PreExec,
    Job {
        options: &'a Options,
        cgroup: Option<&'a JobCgroup>,
    },
    PostExec {
        deadline: Option<Instant>,
    },
}

/// How a process and its descendants ended.
#[derive(Default)]
pub struct ExitSummary {
    pub exit: Option<Exit>,
    /// Why XCE ended the process, if it did.
    pub cut_short: Option<Ending>,
    pub cpu_time: Duration,
    pub largest_process: u64,
    /// The most memory that any one process has touched, going by its page faults.
    pub most_touched: u64,
    pub sampled_peak: u64,
    /// The most that samples have seen one process hold of files' pages.
    pub sampled_file_pages: u64,
    /// The process ended by itself, and left nothing to kill.
    pub ended_cleanly: bool,
    /// A function call's own run time, without the start of its process or the rest of its batch.
    pub run_time: Option<Duration>,
}

impl ExitSummary {
    /// Takes a function call's figures in place of its process's, and returns its result.
    pub fn use_call(&mut self, call: FinishedCall) -> bstr::BString {
        self.exit = Some(Exit::Code(call.code));
        (self.run_time, self.cpu_time) = (Some(call.run_time), call.cpu_time);
        call.result
    }
}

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
    sampler: Option<Sampler>,
    /// The attempt's run time when the process started.
    began: Duration,
    /// The run time at which the checkpoint signal was last sent.
    last_checkpoint: Duration,
    summary: ExitSummary,
    /// When the main process was found to have ended.
    exited_at: Option<Instant>,
    /// The latest measurement, and when it was taken.
    usage: Option<(Instant, LiveUsage)>,
}

impl<'a, 'b> Watch<'a, 'b> {
    pub fn new(control: &'a mut Control<'b>, part: Part<'a>, main: Pid) -> Self {
        let mem = control.mem_limit;
        if let (Part::Job { cgroup: Some(cgroup), .. }, Some(limit)) = (part, mem) {
            cgroup.raise_limit(limit);
        }
        let is_sampled = match part {
            Part::SiteScript { .. } => false,
            Part::Job { cgroup: Some(_), .. } => mem.is_none(),
            _ => true,
        };
        let now = Instant::now();
        let began = control.clock.elapsed(now);
        Self {
            began,
            last_checkpoint: began,
            control,
            part,
            main,
            phase: Phase::Running,
            is_paused: false,
            sampler: is_sampled.then(|| Sampler::new(mem, now)),
            summary: ExitSummary::default(),
            exited_at: None,
            usage: None,
        }
    }

    /// Watches until every process is gone. Once a function call `has_returned`, it stops early and
    /// leaves the processes there.
    pub fn run_until(mut self, mut has_returned: impl FnMut() -> bool) -> ExitSummary {
        if let Part::Job { .. } = self.part {
            self.control.open_input();
            if let Some(signal) = self.control.held_signal.take() {
                self.act(signal);
            }
        }
        while self.phase != Phase::Running
            || self.is_paused
            || self.exited_at.is_some()
            || !has_returned()
        {
            let next = self.run_timers(Instant::now());
            if self.main == NO_PROCESS && self.is_ending() && !self.reap() {
                break;
            }
            self.control.advance_steps(self.readiness());
            self.answer_usage_requests();
            if self.control.wait(next) && !self.reap() && self.main != NO_PROCESS {
                break;
            }
            if self.summary.exit.is_some() && self.phase != Phase::Running {
                self.terminate();
            }
            while let Some(action) = self.control.next_action() {
                self.act(action);
            }
        }
        if let Part::Job { .. } = self.part {
            self.control.advance_steps(Readiness::Over);
        }
        self.control.close_input();
        self.pause(false);
        if self.sampler.as_ref().is_some_and(|sampler| sampler.unclaimed > 0) {
            self.control.tell(&Notice::UnclaimedMemory(0));
        }
        ExitSummary {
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
                let (cpu_time, mem) = memory::present_use();
                let run_time = self.control.clock.elapsed(now);
                (now, LiveUsage { run_time, cpu_time: cpu_time + self.summary.cpu_time, mem })
            });
            self.control.tell(&Notice::Answered(ticket, Box::new(Ok(Reply::LiveUsage(usage)))));
        }
    }

    fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::Terminating { .. } | Phase::Killing { .. })
    }

    fn readiness(&self) -> Readiness<'a> {
        match self.part {
            Part::PreExec => Readiness::PreExec,
            Part::Job { .. } if self.is_ending() || self.exited_at.is_some() => Readiness::Over,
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
                pid if pid == self.main && self.summary.exit.is_none() => {
                    self.summary.exit = Some(exit_of(ExitStatus::from_raw(status)));
                    self.exited_at = Some(Instant::now());
                }
                pid => self.control.steps.handle_exit(pid, exit_of(ExitStatus::from_raw(status))),
            }
            let (cpu_time, resident) = processes::time_and_peak(&usage);
            self.summary.cpu_time += cpu_time;
            self.summary.largest_process = self.summary.largest_process.max(resident);
            let touched =
                (usage.ru_minflt as u64).saturating_mul(rustix::param::page_size() as u64);
            self.summary.most_touched = self.summary.most_touched.max(touched);
        }
    }

    /// Takes a sample if one is due, and says whether the processes must end for their memory.
    fn is_out_of_memory(&mut self, now: Instant) -> bool {
        let must_give_way = std::mem::take(&mut self.control.must_give_way);
        let Some(sampler) = &mut self.sampler else { return false };
        if must_give_way && sampler.unclaimed > 0 {
            return true;
        }
        if sampler.due > now {
            return false;
        }
        let before = sampler.unclaimed;
        let is_over_limit = sampler.sample(now);
        // The figure is repeated, since a new daemon may have adopted the attempt.
        if before > 0 || sampler.unclaimed > 0 {
            self.control.tell(&Notice::UnclaimedMemory(sampler.unclaimed));
        }
        is_over_limit
    }

    /// Freezes the processes when the lease ends, and thaws them when there is a new one. Returns
    /// when to look again.
    fn follow_lease(&mut self, now: Instant) -> Option<Instant> {
        if !self.control.may_rerun || matches!(self.part, Part::SiteScript { .. }) {
            return None;
        }
        let (was_held, next) = (self.control.lease.is_held(), self.control.poll_lease(now));
        if !self.control.lease.is_held() {
            self.pause(true);
        } else if !was_held {
            let can_be_suspended = !matches!(self.part, Part::PostExec { .. });
            self.pause(
                self.control.is_suspended && can_be_suspended && self.phase == Phase::Running,
            );
        }
        Some(next)
    }

    /// Does what is due, and returns when something next will be.
    fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        let lease = self.follow_lease(now);
        if self.is_out_of_memory(now) {
            self.cut_short(Ending::OutOfMemory);
            self.kill();
        }
        match self.phase {
            Phase::Running | Phase::Checkpointing { .. } if is_due(self.deadline()) => {
                self.cut_short(Ending::TimeLimit);
                self.terminate();
            }
            Phase::Running if is_due(self.leftovers_end()) => self.terminate(),
            Phase::Running if is_due(self.next_checkpoint()) => self.ask_for_checkpoint(),
            Phase::Checkpointing { until } if until <= now => self.terminate(),
            Phase::Terminating { until } | Phase::Killing { again: until } if until <= now => {
                self.kill();
            }
            _ => {}
        }
        let phase = match self.phase {
            Phase::Running => [self.deadline(), self.leftovers_end(), self.next_checkpoint()]
                .into_iter()
                .flatten()
                .min(),
            Phase::Checkpointing { until } => self.deadline().into_iter().chain([until]).min(),
            Phase::Terminating { until } => Some(until),
            Phase::Killing { again } => Some(again),
        };
        [phase, lease, self.sampler.as_ref().map(|sampler| sampler.due)].into_iter().flatten().min()
    }

    fn deadline(&self) -> Option<Instant> {
        match self.part {
            Part::SiteScript { deadline } => Some(deadline),
            Part::PostExec { deadline } => deadline,
            Part::PreExec | Part::Job { .. } => self.control.clock.when(self.control.time_limit?),
        }
    }

    fn leftovers_end(&self) -> Option<Instant> {
        let wait = if matches!(self.part, Part::SiteScript { .. }) {
            Duration::ZERO
        } else {
            LEFTOVER_WAIT
        };
        Some(self.exited_at? + wait)
    }

    fn next_checkpoint(&self) -> Option<Instant> {
        let options = self.options()?;
        let periodic = options.checkpoint_every().map(|period| self.last_checkpoint + period);
        // A job needs time to install its handler, however early it asked to be warned.
        let warning = (self.control.time_limit.zip(options.checkpoint_before()))
            .map(|(limit, lead)| {
                let halfway = self.began + limit.saturating_sub(self.began) / 2;
                limit.checked_sub(lead).filter(|&at| at > self.began).unwrap_or(halfway)
            })
            .filter(|&warning| warning > self.last_checkpoint);
        self.control.clock.when(periodic.into_iter().chain(warning).min()?)
    }

    fn act(&mut self, action: Action) {
        match (action, self.part) {
            (_, Part::SiteScript { .. }) => self.control.hold_signal(action),
            (Action::Stop(cause), _) => self.stop(cause),
            (Action::Signal { signal, main_only: true }, _) => self.signal_main(signal.0.into()),
            (Action::Signal { signal, .. }, _) => privileged(|| {
                for process in processes::descendants().unwrap_or_default() {
                    processes::broadcast(process.pid, signal.0.into(), Broadcast::ToJob);
                }
            }),
            (Action::SignalTasks(signal), _) => self.control.steps.signal(signal),
            (Action::SetMemory(limit), _) => self.raise_mem_limit(limit),
            (_, Part::PostExec { .. }) => {}
            (Action::Suspend, _) if self.phase == Phase::Running => self.pause(true),
            (Action::Resume, _) if self.control.lease.is_held() => self.pause(false),
            (Action::Checkpoint, _) => self.ask_for_checkpoint(),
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
        if let Part::Job { cgroup: Some(cgroup), .. } = self.part {
            cgroup.raise_limit(limit);
        }
    }

    fn stop(&mut self, cause: StopCause) {
        self.cut_short(Ending::Stopped(cause));
        // See `Runner::eviction`. The main process has ended, but its descendants have yet to.
        let has_just_exited = self.exited_at.is_some_and(|at| at.elapsed() < EVICTION_WAIT);
        if cause == StopCause::WorkerStopped && has_just_exited && self.options().is_some() {
            self.summary.cut_short.get_or_insert(Ending::Stopped(cause));
        }
        match self.checkpoint_time(cause) {
            _ if cause == StopCause::Superseded || !self.control.lease.is_held() => self.kill(),
            _ if self.exited_at.is_some() => self.terminate(),
            Some(time) if self.phase == Phase::Running => {
                self.pause(false);
                self.ask_for_checkpoint();
                self.phase = Phase::Checkpointing { until: Instant::now() + time };
            }
            Some(_) => {}
            None => self.terminate(),
        }
    }

    /// How long the job gets to write a checkpoint before this stop, if it gets to.
    fn checkpoint_time(&self, cause: StopCause) -> Option<Duration> {
        let options = self.options().filter(|_| cause.allows_checkpoint())?;
        options.checkpoint_signal()?;
        let unasked = matches!(cause, StopCause::Preempted | StopCause::Resized)
            .then_some(self.control.kill_grace);
        options.checkpoint_before().or(unasked)
    }

    fn ask_for_checkpoint(&mut self) {
        self.last_checkpoint = self.control.clock.elapsed(Instant::now());
        if let Some(signal) = self.options().and_then(Options::checkpoint_signal) {
            self.signal_main(signal.0.into());
        }
    }

    /// Records why XCE ends the process. The first cause counts, and none does once the main
    /// process has ended by itself.
    fn cut_short(&mut self, ending: Ending) {
        if self.summary.exit.is_none() {
            self.summary.cut_short.get_or_insert(ending);
        }
    }

    fn terminate(&mut self) {
        if !self.is_ending() && !self.control.lease.is_held() {
            // A handler for TERM would run while another attempt may be running.
            self.kill();
        } else if !self.is_ending() {
            self.phase = Phase::Terminating { until: Instant::now() + self.control.kill_grace };
            self.pause(false);
            privileged(|| {
                let tree = processes::descendants().unwrap_or_default();
                let warned = self.control.steps.handle_termination(&tree);
                for process in tree.iter().filter(|process| !warned.contains(&process.pid)) {
                    processes::broadcast(process.pid, libc::SIGTERM, Broadcast::EndOfMember);
                }
                for process in &tree {
                    processes::signal(process.pid, libc::SIGCONT);
                }
            });
        }
    }

    fn kill(&mut self) {
        self.phase = Phase::Killing { again: Instant::now() + KILL_REPEAT };
        if let Some(cgroup) = self.cgroup() {
            cgroup.kill();
        }
        self.signal_main(libc::SIGKILL);
        privileged(processes::kill_descendants);
    }

    fn pause(&mut self, paused: bool) {
        const MOST_ROUNDS: usize = 16;
        if std::mem::replace(&mut self.is_paused, paused) == paused
            || self.cgroup().is_some_and(|cgroup| cgroup.freeze(paused).is_ok())
        {
            return;
        }
        if !paused {
            // Children go first, or a shell would see its jobs stopped and put them in the
            // background.
            return privileged(|| {
                let tree = processes::descendants().unwrap_or_default();
                tree.iter().rev().for_each(|process| processes::signal(process.pid, libc::SIGCONT));
            });
        }
        // Each round catches what was forked during the last.
        let mut stopped = HashSet::new();
        for _ in 0..MOST_ROUNDS {
            let before = stopped.len();
            stopped.extend(stop_all());
            if stopped.len() == before {
                break;
            }
        }
    }

    fn signal_main(&self, signal: libc::c_int) {
        if self.summary.exit.is_none() {
            privileged(|| processes::signal(self.main, signal));
        }
    }

    fn options(&self) -> Option<&'a Options> {
        if let Part::Job { options, .. } = self.part { Some(options) } else { None }
    }

    fn cgroup(&self) -> Option<&'a JobCgroup> {
        if let Part::Job { cgroup, .. } = self.part { cgroup } else { None }
    }
}

/// Stops every descendant, and returns their pids.
fn stop_all() -> Vec<Pid> {
    privileged(|| {
        let tree = processes::descendants().unwrap_or_default();
        for process in &tree {
            processes::signal(process.pid, libc::SIGSTOP);
        }
        tree.iter().map(|process| process.pid).collect()
    })
}
