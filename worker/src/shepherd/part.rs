//! The parts of an attempt, and how each of them ended.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Exit, FinishedCall, Options, Runtime};

use crate::cgroup::JobCgroup;
use crate::processes::Pid;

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
    PreExec {
        cgroup: Option<&'a JobCgroup>,
    },
    Job {
        options: &'a Options,
        cgroup: Option<&'a JobCgroup>,
        /// The job's error stream, for warnings.
        errors: Option<BorrowedFd<'a>>,
        /// The runtime of the job's containers.
        runtime: Option<Runtime>,
    },
    /// A post-exec command, which has the rest of the time limit, but within these bounds.
    PostExec {
        cgroup: Option<&'a JobCgroup>,
        least: Duration,
        most: Option<Duration>,
    },
}

impl<'a> Part<'a> {
    pub fn cgroup(self) -> Option<&'a JobCgroup> {
        match self {
            Self::SiteScript { .. } => None,
            Self::PreExec { cgroup } | Self::Job { cgroup, .. } | Self::PostExec { cgroup, .. } => {
                cgroup
            }
        }
    }

    pub fn runtime(self) -> Option<Runtime> {
        if let Self::Job { runtime, .. } = self { runtime } else { None }
    }
}

/// How a process and its descendants ended.
#[derive(Default)]
pub struct ExitSummary {
    pub exit: Option<Exit>,
    /// Why XCE ended the process, if it did.
    pub cut_short: Option<Ending>,
    pub cpu_time: Duration,
    pub system_time: Duration,
    pub largest_process: u64,
    /// The most memory that any one process has touched, going by its page faults.
    pub most_touched: u64,
    pub sampled_peak: u64,
    /// The most that samples have seen one process hold of files' pages.
    pub sampled_file_pages: u64,
    /// The process ended by itself, and left nothing to kill.
    pub ended_cleanly: bool,
    /// The process ended by itself, but others outlived it and had to be ended.
    pub had_leftovers: bool,
    /// A function call's own run time, without the start of its process or the rest of its batch.
    pub run_time: Option<Duration>,
}

impl ExitSummary {
    /// Counts what the kernel says of a process that has been reaped.
    pub fn add(&mut self, usage: &libc::rusage) {
        let (cpu_time, resident) = xce_system::time_and_peak(usage);
        self.cpu_time += cpu_time;
        self.system_time +=
            Duration::new(usage.ru_stime.tv_sec as u64, usage.ru_stime.tv_usec as u32 * 1000);
        self.largest_process = self.largest_process.max(resident);
        let touched = (usage.ru_minflt as u64).saturating_mul(rustix::param::page_size() as u64);
        self.most_touched = self.most_touched.max(touched);
    }

    /// Takes a function call's figures in place of its process's, and returns its result.
    pub fn use_call(&mut self, call: FinishedCall) -> bstr::BString {
        self.exit = Some(Exit::Code(call.code));
        (self.run_time, self.cpu_time) = (Some(call.run_time), call.cpu_time);
        self.system_time = Duration::ZERO;
        call.result
    }
}
