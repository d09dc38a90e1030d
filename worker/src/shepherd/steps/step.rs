//! The tasks of one step that run in this attempt.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use xce_model::Timestamp;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Exit, ProcessUse, TaskFailure};
use xce_model::metrics::LiveUsage;
use xce_model::signal::Signal;
use xce_model::units::Size;
use xce_protocol::message::{
    Answer, Puts, Reply, Sharing, StepRequest, Stream, TaskLaunch, TaskReport,
};

use super::Readiness;
use super::binding::CpuBinder;
use super::pmi::{BARRIER_OUT, Pmi};
use super::pmix::Pmix;
use super::reports::ReportLog;
use super::start::LaunchContext;
use super::task::{Task, TaskFd};
use crate::account::privileged;
use crate::pmix::LocalRanks;
use crate::processes::{self, Pid, Process};
use crate::shepherd::memory;
use crate::shepherd::part::ExitSummary;
use crate::shepherd::process::terminal;
use crate::shepherd::stall_watch::{RankTicks, write_mark};
use crate::shepherd::watch::LEFTOVER_WAIT;

/// How many reads empty the largest pipe. The count is limited, since a process that a task has
/// left behind may never stop writing.
const LAST_READS: usize = 16;
/// How often to look whether an exited task's process group is empty, which nothing reports.
const LEFTOVER_CHECK_INTERVAL: Duration = Duration::from_millis(5);

pub fn given_up() -> Fault {
    FaultKind::Conflict.because("the task set has been given up")
}

pub struct RunningStep {
    /// The tasks that have yet to end.
    tasks: Vec<Task>,
    began: Instant,
    sharing: Sharing,
    pub is_session: bool,
    /// The first task that has failed before it was told to stop.
    pub first_failure: Option<TaskFailure>,
    number: u32,
    log: ReportLog,
    pmi: Pmi,
    /// The step's PMIx port, while it has tasks that are not a launcher's.
    pmix: Option<Pmix>,
    /// How many PMI barriers are over, and whether the client has been told of the next.
    rounds: u32,
    is_at_barrier: bool,
    signals_sent: BTreeSet<u64>,
    is_stopped: bool,
    kill_at: Option<Instant>,
    next_leftover_check: Option<Instant>,
    /// The offset in the client's input just after the last byte that was accepted.
    accepted: u64,
    input_has_ended: bool,
    /// The tickets of the writes to answer once the tasks have taken their input.
    writers: Vec<u64>,
}

impl RunningStep {
    pub fn launch(
        context: &LaunchContext,
        number: u32,
        launch: &TaskLaunch,
        cgroup: Option<BorrowedFd>,
        binder: Option<CpuBinder>,
    ) -> Self {
        let (mut tasks, mut log) = (Vec::new(), ReportLog::default());
        // PMIx has one server for each host, so further members on a host need other names.
        let host = match launch.first_local_rank {
            0 => context.setup.site.host.clone(),
            later => format!("{}+{later}", context.setup.site.host),
        };
        let ranks = LocalRanks {
            namespace: format!("xce-{:032x}", launch.program.secret),
            host,
            first: launch.first_rank,
            count: launch.tasks.len() as u32,
            size: launch.size,
        };
        let pmix = (launch.sharing != Sharing::Launcher).then(|| Pmix::listen(ranks)).transpose();
        let started = match &pmix {
            Ok(pmix) => context.start(number, launch, cgroup, pmix.as_ref(), binder),
            Err(error) => {
                let ranks = (launch.first_rank..=u32::MAX).take(launch.tasks.len());
                ranks.map(|rank| (rank, Err(format!("cannot listen for PMIx: {error}")))).collect()
            }
        };
        for (rank, started) in started {
            log.push(match &started {
                Ok(task) => TaskReport::Started { rank, pid: task.pid as u32 },
                Err(cause) => TaskReport::Failed { rank, cause: cause.clone() },
            });
            tasks.extend(started);
        }
        let name = format!("xce_{}_{number}", context.launch.attempt.whole());
        Self {
            tasks,
            began: Instant::now(),
            sharing: launch.sharing,
            is_session: launch.program.session.is_some(),
            first_failure: None,
            number,
            log,
            pmi: Pmi::new(name, launch.size, launch.mapping.as_ref()),
            pmix: pmix.ok().flatten(),
            rounds: 0,
            is_at_barrier: false,
            signals_sent: BTreeSet::new(),
            is_stopped: false,
            kill_at: None,
            next_leftover_check: None,
            accepted: 0,
            input_has_ended: false,
            writers: Vec::new(),
        }
    }

    /// Handles a client's request. Returns the answer, unless that is to come from
    /// [`Self::advance`].
    pub fn handle_request(
        &mut self,
        ticket: u64,
        request: StepRequest,
        end_of_grace: Instant,
    ) -> Option<Answer> {
        match request {
            StepRequest::Launch(_) => return self.log.handle_read(ticket, 0),
            StepRequest::Read { from } => return self.log.handle_read(ticket, from),
            StepRequest::Signal { serial, signal } => {
                if self.signals_sent.insert(serial) {
                    self.signal(signal);
                }
            }
            StepRequest::Stop if !self.is_stopped => {
                (self.is_stopped, self.kill_at) = (true, Some(end_of_grace));
                self.signal_trees(&[libc::SIGTERM, libc::SIGCONT]);
            }
            StepRequest::Input { offset, bytes } => {
                let repeated =
                    self.accepted.saturating_sub(offset).min(bytes.len() as u64) as usize;
                self.accepted = self.accepted.max(offset.saturating_add(bytes.len() as u64));
                let readers = self.tasks.iter_mut().filter(|task| task.input.is_some());
                readers.for_each(|task| task.unwritten.extend(&bytes[repeated..]));
                self.writers.push(ticket);
                return None;
            }
            StepRequest::MeasureStep => return Some(Ok(Reply::LiveUsage(self.measure()))),
            StepRequest::EndInput => self.input_has_ended = true,
            StepRequest::Resize(size) => {
                for master in self.tasks.iter().filter_map(|task| task.terminal.as_ref()) {
                    let _ = terminal::resize(master, size);
                }
            }
            StepRequest::Release { round, puts } if round == self.rounds && self.is_at_barrier => {
                (self.rounds, self.is_at_barrier) = (round + 1, false);
                self.release(&puts);
            }
            StepRequest::Stop
            | StepRequest::Release { .. }
            | StepRequest::Measure
            | StepRequest::Rendezvous => {}
        }
        Some(Ok(Reply::Done))
    }

    /// What the tasks bring to the next barrier, if they have all entered it.
    fn barrier_puts(&mut self) -> Option<Puts> {
        let all_wait = !self.tasks.is_empty() && self.tasks.iter().all(|task| task.is_in_barrier);
        if all_wait { Some(self.pmi.take_fresh()) } else { self.pmix.as_ref()?.puts() }
    }

    fn release(&mut self, puts: &Puts) {
        if self.pmix.as_mut().is_some_and(|pmix| pmix.release(puts)) {
            return;
        }
        self.pmi.learn(puts);
        for task in &mut self.tasks {
            task.is_in_barrier = false;
            task.reply(BARRIER_OUT);
        }
    }

    pub fn serve_pmix(&mut self, context: &LaunchContext, readiness: Readiness) {
        let Some(pmix) = &mut self.pmix else { return };
        pmix.advance(&mut self.log);
        if let Readiness::Ready(cgroup) = readiness {
            pmix.start_if_wanted(context, cgroup, &mut self.log);
        }
    }

    /// Records a process's exit, and says whether the process was one of this step's tasks.
    pub fn handle_exit(&mut self, pid: Pid, exit: Exit, usage: &libc::rusage) -> bool {
        let is_running = |task: &&mut Task| task.pid == pid && task.exited.is_none();
        let Some(task) = self.tasks.iter_mut().find(is_running) else { return false };
        let now = Instant::now();
        task.exited = Some((exit, now));
        let mut summary = ExitSummary::default();
        summary.add(usage);
        let ExitSummary { cpu_time, system_time, .. } = summary;
        task.used = ProcessUse { cpu_time, system_time, peak_mem: Size(memory::peak(&summary)) };
        if exit != Exit::Code(0) && !self.is_stopped && self.sharing != Sharing::Launcher {
            let failure =
                TaskFailure { step: self.number, rank: task.rank, exit, at: Timestamp::now() };
            self.first_failure.get_or_insert(failure);
        }
        self.end_exited_tasks(now);
        true
    }

    /// Ends the tasks whose first process has exited, once the rest of their process groups has
    /// exited too or has had its time. A `tee` or the like may still be writing.
    fn end_exited_tasks(&mut self, now: Instant) {
        self.next_leftover_check = None;
        for position in (0..self.tasks.len()).rev() {
            let Task { pid, exited: Some((exit, exited_at)), .. } = self.tasks[position] else {
                continue;
            };
            let has_leftovers =
                self.sharing != Sharing::Launcher && privileged(|| processes::has_group(pid));
            if has_leftovers && !self.is_stopped && now < exited_at + LEFTOVER_WAIT {
                self.next_leftover_check = Some(now + LEFTOVER_CHECK_INTERVAL);
                continue;
            }
            if has_leftovers {
                // The task's slot is about to go to another task.
                privileged(|| processes::signal(-pid, libc::SIGKILL));
            }
            let task = self.tasks.remove(position);
            self.report_end(task, exit, has_leftovers && !self.is_stopped);
        }
    }

    fn report_end(&mut self, mut task: Task, exit: Exit, had_leftovers: bool) {
        // The task may have asked for an abort as its last act.
        task.serve_pmi(&mut self.pmi, &mut self.log);
        if let Some(pmix) = self.pmix.as_mut().filter(|_| !self.is_stopped) {
            pmix.advance(&mut self.log);
        }
        for stream in [Stream::Stdout, Stream::Stderr] {
            for _ in 0..LAST_READS {
                if !task.read_output(stream, &mut self.log) {
                    break;
                }
            }
        }
        let rank = task.rank;
        if had_leftovers {
            let line = format!(
                "xce: task {rank} had processes ended: it exited without waiting for them\n"
            );
            self.log.push(TaskReport::Output { rank, stream: Stream::Stderr, bytes: line.into() });
        }
        self.log.push(TaskReport::Ended { rank, exit, used: task.used });
        if self.tasks.is_empty() {
            self.pmix = None;
            self.log.flush_now();
        }
    }

    /// Signals each task's process group, as a terminal would. In a container, that group would
    /// hold the runtime's helpers, or nothing else.
    pub fn signal(&self, signal: Signal) {
        if self.tasks.iter().any(|task| task.container.is_some())
            && i32::from(signal.0) != libc::SIGKILL
        {
            return self.signal_trees(&[signal.0.into()]);
        }
        privileged(|| {
            self.tasks.iter().for_each(|task| processes::signal(-task.pid, signal.0.into()))
        });
    }

    /// Tells the client of a session why it is about to be hung up.
    pub fn announce_end_of_job(&mut self) {
        for task in &self.tasks {
            let line: &[u8] = match task.terminal {
                Some(_) => b"\r\nxce: the job is ending\r\n",
                None => b"xce: the job is ending\n",
            };
            self.log.push(TaskReport::Output {
                rank: task.rank,
                stream: Stream::Stderr,
                bytes: line.into(),
            });
        }
    }

    /// Records that the tasks get TERM, and says whether they had it before.
    pub fn mark_stopped(&mut self) -> bool {
        std::mem::replace(&mut self.is_stopped, true)
    }

    pub fn processes_in(&self, table: &[Process]) -> Vec<Process> {
        self.tasks.iter().flat_map(|task| task.processes_in(table)).collect()
    }

    /// A number that changes whenever a task starts, writes or ends.
    pub fn output_bytes(&self) -> u64 {
        let files = self.tasks.iter().flat_map(|task| &task.files.watched);
        files.map(write_mark).fold(self.log.total, u64::wrapping_add)
    }

    /// A launcher's daemon is no rank.
    pub fn rank_ticks(&self, table: &[Process]) -> RankTicks {
        let ticks = |task: &Task| task.processes_in(table).iter().map(|it| it.cpu_ticks).sum();
        let ranks = self.tasks.iter().filter(|_| self.sharing != Sharing::Launcher);
        ranks.map(|task| (task.rank, ticks(task))).collect()
    }

    fn signal_trees(&self, signals: &[libc::c_int]) {
        if self.tasks.is_empty() {
            return;
        }
        privileged(|| {
            let table = processes::descendants().unwrap_or_default();
            for &signal in signals {
                self.tasks.iter().for_each(|task| task.signal_tree(&table, signal));
            }
        });
    }

    pub fn bound_cpus(&self) -> impl Iterator<Item = usize> {
        self.tasks.iter().flat_map(|task| task.cpus.iter().copied())
    }

    fn measure(&self) -> LiveUsage {
        let mut largest_task = Default::default();
        let (cpu_time, mem) = memory::present_use(|tree| {
            let sizes = self
                .tasks
                .iter()
                .map(|task| (memory::proportional_use(&task.processes_in(tree)), task.rank));
            largest_task = sizes.max().unwrap_or_default();
            self.processes_in(tree)
        });
        LiveUsage { run_time: self.began.elapsed(), cpu_time, mem, gpu_use: None, largest_task }
    }

    pub fn kill(&self) {
        self.signal_trees(&[libc::SIGKILL]);
        self.signal(Signal(libc::SIGKILL as u8));
    }

    pub fn abandon(self, answers: &mut Vec<(u64, Answer)>) {
        self.kill();
        let tickets = self.log.into_readers().into_iter().chain(self.writers);
        answers.extend(tickets.map(|ticket| (ticket, Err(given_up()))));
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let ends = self.tasks.iter().flat_map(|task| task.interests(self.log.has_room()));
        ends.map(|(_, fd, flags)| (fd, flags)).chain(self.pmix.as_ref().and_then(Pmix::interest))
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.kill_at, self.next_leftover_check, self.log.deadline()].into_iter().flatten().min()
    }

    /// The descriptors that are ready now, each with the position of its task.
    fn ready(&self) -> Vec<(usize, TaskFd)> {
        let tasks = self.tasks.iter().enumerate();
        let ends = tasks
            .flat_map(|(at, task)| task.interests(self.log.has_room()).map(move |end| (at, end)));
        let (ends, mut polled): (Vec<_>, Vec<_>) = ends
            .map(|(at, (end, fd, flags))| ((at, end), PollFd::from_borrowed_fd(fd, flags)))
            .unzip();
        let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
        ends.into_iter()
            .zip(polled)
            .filter(|(_, fd)| !fd.revents().is_empty())
            .map(|(end, _)| end)
            .collect()
    }

    pub fn advance(&mut self, now: Instant, answers: &mut Vec<(u64, Answer)>) {
        for (position, end) in self.ready() {
            let task = &mut self.tasks[position];
            match end {
                TaskFd::Output(stream) => {
                    task.read_output(stream, &mut self.log);
                }
                TaskFd::Input => task.write_input(),
                TaskFd::Pmi => task.serve_pmi(&mut self.pmi, &mut self.log),
            }
        }
        if self.next_leftover_check.is_some() {
            self.end_exited_tasks(now);
        }
        if self.tasks.iter().all(|task| task.unwritten.is_empty()) {
            answers.extend(self.writers.drain(..).map(|ticket| (ticket, Ok(Reply::Done))));
            if self.input_has_ended {
                for task in &mut self.tasks {
                    task.input = None;
                }
            }
        }
        if !self.is_at_barrier
            && let Some(puts) = self.barrier_puts()
        {
            self.is_at_barrier = true;
            self.log.push(TaskReport::Barrier { puts });
        }
        if self.kill_at.take_if(|at| *at <= now).is_some() {
            self.kill();
        }
        self.log.answer_reads(answers);
    }
}
