//! Waiting for shepherds that speak another version of the channel.
//!
//! Such a shepherd could misread any command, so nothing is ever written to its socket, and what it
//! writes is discarded. The socket closes when the shepherd exits, and the journal then has the
//! attempt's outcome. Until then the daemon lists the attempt as running, keeps the host closed to
//! new work, and carries out the controller's actions by signalling the job's processes itself.
//! The controller refuses the verbs for which signals are not enough.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use xce_model::AttemptId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Ending, Outcome, StopCause};
use xce_model::signal::Signal;
use xce_protocol::message::{Action, Supervision};

use crate::cgroup;
use crate::channel::SiteSettings;
use crate::journal::Entry;
use crate::processes::{self, Pid, Process, UniquePid};
use crate::sweep::Orphan;

/// How often the processes of an attempt that is being stopped are looked at.
const STOP_INTERVAL: Duration = Duration::from_millis(250);
/// A shepherd that is childless for this long after a stop has no process whose end it could report.
const CHILDLESS_LIMIT: Duration = Duration::from_secs(2);
/// The one ending that allows the job no grace period.
const SUPERSEDED: Ending = Ending::Stopped(StopCause::Superseded);
/// How many jobs the host's reason names.
const MOST_NAMED_JOBS: usize = 8;

pub struct IncompatibleShepherds {
    registry: Registry,
    /// All of the sockets share this token.
    token: Token,
    by_attempt: BTreeMap<AttemptId, Shepherd>,
    next_stop_check: Option<Instant>,
}

struct Shepherd {
    /// What to look up in the journal once the shepherd has exited.
    orphan: Orphan,
    /// The socket is `None` once the shepherd has exited.
    socket: Option<UnixStream>,
    /// The shepherd's pid, from its greeting until its exit.
    pid: Option<Pid>,
    /// What the controller has said of the attempt, once it has.
    supervision: Option<Supervision>,
    timers: Timers,
    stop: Option<Stop>,
}

/// The timers that the daemon keeps for an attempt whose shepherd's clock may be stopped.
#[derive(Default)]
struct Timers {
    time_limit: Option<Instant>,
    /// When to ask for the checkpoint that comes before the time limit.
    final_checkpoint: Option<Instant>,
    periodic_checkpoint: Option<Instant>,
}

/// The progress of stopping an attempt.
struct Stop {
    ending: Ending,
    /// Until when the job may write its checkpoint, before it gets TERM.
    checkpointing_until: Option<Instant>,
    /// When TERM was sent, and the processes that got it. Later processes are spared KILL, since
    /// they may be the post-exec command or the epilog.
    terminated: Option<(Instant, Vec<UniquePid>)>,
    childless_since: Option<Instant>,
    /// Whether any process was signalled. Otherwise the attempt has ended by itself.
    has_taken_effect: bool,
}

impl IncompatibleShepherds {
    pub fn new(registry: Registry, token: Token) -> Self {
        Self { registry, token, by_attempt: BTreeMap::new(), next_stop_check: None }
    }

    /// Starts to wait for the shepherd at the other end of `socket`.
    pub fn watch(
        &mut self,
        socket: UnixStream,
        attempt: AttemptId,
        entry: &Entry,
    ) -> io::Result<()> {
        let mut source = SourceFd(&socket.as_raw_fd());
        self.registry.register(&mut source, self.token, Interest::READABLE)?;
        tracing::warn!(
            "job {attempt} was started by another release of XCE and cannot be adopted: waiting \
             for it to end, and taking no new jobs until then"
        );
        let orphan =
            Orphan { attempt, shepherd: entry.shepherd, segment: entry.segment, is_fresh: true };
        let (socket, timers) = (Some(socket), Timers::default());
        let shepherd =
            Shepherd { orphan, socket, pid: None, supervision: None, timers, stop: None };
        self.by_attempt.insert(attempt, shepherd);
        Ok(())
    }

    pub fn has(&self, attempt: AttemptId) -> bool {
        self.by_attempt.contains_key(&attempt)
    }

    pub fn attempts(&self) -> Vec<AttemptId> {
        self.by_attempt.keys().copied().collect()
    }

    /// Takes what the controller says of an attempt, and sets the attempt's timers anew.
    pub fn supervise(&mut self, attempt: AttemptId, supervision: Supervision, now: Instant) {
        let Some(shepherd) = self.by_attempt.get_mut(&attempt) else { return };
        let after =
            |time: Option<Duration>| now.checked_add(time?).filter(|_| supervision.needs_timers);
        let Supervision { time_left, checkpoint_before, checkpoint_every, .. } = supervision;
        let warning = time_left.zip(checkpoint_before).and_then(|(left, it)| left.checked_sub(it));
        shepherd.timers = Timers {
            time_limit: after(time_left),
            final_checkpoint: after(warning),
            periodic_checkpoint: after(checkpoint_every),
        };
        shepherd.supervision = Some(supervision);
    }

    /// The answer to a step request, if it is for an attempt that is waited for.
    pub fn refusal(&self, attempt: AttemptId) -> Option<Fault> {
        let why = "another release of XCE started this job, so its worker can neither start tasks \
                   in it nor measure it";
        self.has(attempt).then(|| FaultKind::Unsupported.because(why))
    }

    /// Why the host takes no new work, for as long as any attempt is waited for.
    pub fn host_reason(&self) -> Option<String> {
        let jobs = BTreeSet::from_iter(self.by_attempt.keys().map(|attempt| attempt.job));
        let mut names = Vec::from_iter(jobs.iter().take(MOST_NAMED_JOBS).map(ToString::to_string));
        if jobs.len() > MOST_NAMED_JOBS {
            names.push(format!("and {} more", jobs.len() - MOST_NAMED_JOBS));
        }
        (!names.is_empty()).then(|| {
            let names = names.join(", ");
            format!("waiting for the end of jobs that another release of XCE started: {names}")
        })
    }

    /// Reads every socket, and returns the attempts whose shepherds have just exited.
    pub fn poll_exited(&mut self) -> Vec<Orphan> {
        let mut exited = Vec::new();
        for shepherd in self.by_attempt.values_mut() {
            if shepherd.socket.is_some() && !shepherd.discard_input() {
                (shepherd.socket, shepherd.pid) = (None, None);
                exited.push(shepherd.orphan);
            }
        }
        exited
    }

    /// Stops waiting for an attempt, and says whether it was waited for. The shepherd knew nothing
    /// of a stop, so the stop's cause replaces the ending that the shepherd recorded.
    pub fn handle_ended(&mut self, attempt: AttemptId, outcome: &mut Outcome) -> bool {
        let Some(shepherd) = self.by_attempt.remove(&attempt) else { return false };
        if let Some(stop) = shepherd.stop.filter(|stop| stop.has_taken_effect) {
            outcome.ending = stop.ending;
        }
        if self.by_attempt.is_empty() {
            tracing::info!("the last job that another release of XCE started has ended");
        }
        true
    }

    /// Carries out an action as far as signals can. If the action suspends or resumes the attempt,
    /// returns whether the attempt is now suspended.
    pub fn act(&mut self, attempt: AttemptId, action: Action, site: &SiteSettings) -> Option<bool> {
        let shepherd = self.by_attempt.get_mut(&attempt)?;
        if let (Action::Stop(_) | Action::Resume, Some(subtree)) = (action, &site.cgroups) {
            // Between the parts of an attempt there is no cgroup to thaw.
            let _ = cgroup::thaw(&subtree.job_path(shepherd.orphan.shepherd));
        }
        match action {
            Action::Stop(cause) => {
                shepherd.begin_stop(Ending::Stopped(cause), site.kill_grace);
                self.next_stop_check = Some(Instant::now());
            }
            Action::Suspend if shepherd.stop.is_some() => {}
            Action::Suspend => {
                // The second round catches what was forked during the first.
                for _ in 0..2 {
                    signal_all(&shepherd.processes(), libc::SIGSTOP);
                }
                shepherd.timers = Timers::default();
                return Some(true);
            }
            Action::Resume => {
                // Children go first, or a shell would see its jobs stopped and background them.
                signal_all(shepherd.processes().iter().rev(), libc::SIGCONT);
                return Some(false);
            }
            Action::Signal { signal, main_only: true } => shepherd.signal_main(signal),
            Action::Signal { signal, main_only: false } => {
                signal_all(&shepherd.processes(), signal.0.into());
            }
            Action::Checkpoint => shepherd.ask_for_checkpoint(),
            Action::CheckpointDone => {
                if let Some(stop) = &mut shepherd.stop {
                    stop.checkpointing_until = None;
                }
            }
            // The controller refuses these, and only repeats the old time limit after a join.
            Action::SetTimeLimit(_)
            | Action::SetMemory(_)
            | Action::Offload(_)
            | Action::EndWithin(_)
            | Action::SignalTasks(_)
            | Action::Inspect
            | Action::SignalStep { .. } => {}
        }
        None
    }

    /// Runs the timers that are due, and sends their signals to the attempts that are being stopped.
    pub fn advance(&mut self, now: Instant, kill_grace: Duration) {
        for shepherd in self.by_attempt.values_mut() {
            shepherd.run_timers(now, kill_grace);
        }
        if self.by_attempt.values().all(|shepherd| shepherd.stop.is_none()) {
            self.next_stop_check = None;
            return;
        }
        if self.next_stop_check.is_some_and(|due| due > now) {
            return;
        }
        // After a shortage of descriptors, the next check tries again.
        if let Ok(table) = processes::all() {
            for shepherd in self.by_attempt.values_mut() {
                shepherd.advance_stop(&table, now, kill_grace);
            }
        }
        self.next_stop_check = Some(now + STOP_INTERVAL);
    }

    pub fn deadline(&self) -> Option<Instant> {
        let timers = self.by_attempt.values().flat_map(|Shepherd { timers, .. }| {
            [timers.time_limit, timers.final_checkpoint, timers.periodic_checkpoint]
        });
        timers.chain([self.next_stop_check]).flatten().min()
    }
}

impl Shepherd {
    /// Reads all that has arrived, notes its sender's pid, and says whether the socket is open.
    fn discard_input(&mut self) -> bool {
        let Some(socket) = &self.socket else { return false };
        loop {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
            let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; 4096]);
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            match rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::DONTWAIT) {
                Ok(received) if received.bytes == 0 => return false,
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return errno != Errno::CONNRESET,
            }
            if let Some(RecvAncillaryMessage::ScmCredentials(sender)) = control.drain().next() {
                self.pid.get_or_insert(sender.pid.as_raw_nonzero().get());
            }
        }
    }

    /// The attempt's live processes, parents first. The shepherd is the subreaper of them all.
    fn descendants(&self, table: &[Process]) -> Vec<Process> {
        let mut found = processes::trees(table, |process| Some(process.parent) == self.pid);
        found.retain(|process| !process.is_dead);
        found
    }

    fn processes(&self) -> Vec<Process> {
        self.descendants(&processes::all().unwrap_or_default())
    }

    fn signal_main(&self, signal: Signal) {
        let oldest = self.processes().into_iter().min_by_key(|it| (it.started, it.pid));
        signal_all(&oldest, signal.0.into());
    }

    fn ask_for_checkpoint(&self) {
        if let Some(signal) = self.supervision.as_ref().and_then(|it| it.checkpoint_signal) {
            self.signal_main(signal);
        }
    }

    /// Whether the shepherd would cache the outputs of a command that exits with 0 on TERM. Until
    /// the controller has said otherwise, any attempt may be a workflow's step.
    fn may_cache(&self) -> bool {
        self.supervision.as_ref().is_none_or(|it| it.is_flow_step)
    }

    fn run_timers(&mut self, now: Instant, kill_grace: Duration) {
        let take_due = |timer: &mut Option<Instant>| timer.take_if(|at| *at <= now).is_some();
        let is_periodic = take_due(&mut self.timers.periodic_checkpoint);
        if is_periodic {
            let period = self.supervision.as_ref().and_then(|it| it.checkpoint_every);
            self.timers.periodic_checkpoint = period.and_then(|period| now.checked_add(period));
        }
        let is_final = take_due(&mut self.timers.final_checkpoint);
        if take_due(&mut self.timers.time_limit) {
            self.begin_stop(Ending::TimeLimit, kill_grace);
        } else if (is_periodic || is_final) && self.stop.is_none() {
            self.ask_for_checkpoint();
        }
    }

    /// How long the job gets to write a checkpoint before this ending, as a shepherd would decide.
    fn checkpoint_time(&self, ending: &Ending, kill_grace: Duration) -> Option<Duration> {
        let (Ending::Stopped(cause), Some(supervision)) = (ending, &self.supervision) else {
            return None;
        };
        supervision.checkpoint_signal.filter(|_| cause.allows_checkpoint() && !self.may_cache())?;
        let unasked = cause.is_preemption();
        supervision.checkpoint_before.or(unasked.then_some(kill_grace))
    }

    /// The first ending counts, unless a later one allows no grace period. A later one that allows
    /// no checkpoint ends the wait for a checkpoint.
    fn begin_stop(&mut self, ending: Ending, kill_grace: Duration) {
        let checkpoint_time = self.checkpoint_time(&ending, kill_grace);
        if let Some(stop) = &mut self.stop {
            stop.checkpointing_until = checkpoint_time.and(stop.checkpointing_until);
            if ending == SUPERSEDED {
                stop.ending = ending;
            }
            return;
        }
        let mut has_taken_effect = false;
        if checkpoint_time.is_some() {
            let job = self.processes();
            signal_all(job.iter().rev(), libc::SIGCONT);
            self.ask_for_checkpoint();
            has_taken_effect = !job.is_empty();
        }
        self.stop = Some(Stop {
            ending,
            checkpointing_until: checkpoint_time.and_then(|time| Instant::now().checked_add(time)),
            terminated: None,
            childless_since: None,
            has_taken_effect,
        });
    }

    fn advance_stop(&mut self, table: &[Process], now: Instant, kill_grace: Duration) {
        let (job, may_cache) = (self.descendants(table), self.may_cache());
        let (Some(pid), Some(stop)) = (self.pid, &mut self.stop) else { return };
        if job.is_empty() {
            // A member that only holds slots has no process, and would wait for a command for ever.
            if now >= *stop.childless_since.get_or_insert(now) + CHILDLESS_LIMIT {
                processes::signal(pid, libc::SIGKILL);
                stop.has_taken_effect = true;
            }
            return;
        }
        (stop.childless_since, stop.has_taken_effect) = (None, true);
        match &stop.terminated {
            _ if stop.ending == SUPERSEDED => signal_all(&job, libc::SIGKILL),
            // The shepherd must not see the command end. The sweep that follows kills the job.
            None if may_cache => processes::signal(pid, libc::SIGKILL),
            None if stop.checkpointing_until.is_some_and(|until| now < until) => {}
            None => {
                signal_all(&job, libc::SIGTERM);
                signal_all(&job, libc::SIGCONT);
                stop.terminated = Some((now, job.iter().map(UniquePid::of).collect()));
            }
            // Once the job's first process is dead, the shepherd ends whatever else is left.
            Some((at, unique_pids)) if now.duration_since(*at) >= kill_grace => {
                let got_term = |process: &&Process| unique_pids.iter().any(|it| it.is_of(process));
                signal_all(job.iter().filter(got_term), libc::SIGKILL);
            }
            Some(_) => {}
        }
    }
}

fn signal_all<'a>(targets: impl IntoIterator<Item = &'a Process>, signal: libc::c_int) {
    for process in targets {
        processes::signal(process.pid, signal);
    }
}
