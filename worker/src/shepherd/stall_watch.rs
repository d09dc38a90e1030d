//! Noticing that an attempt shows no progress, and inspecting it once its whole job has stalled.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use bstr::BString;
use rustix::fs::{AtFlags, FileType, StatxFlags};
use xce_model::job::variables;

use super::health;
use super::process::streams::open_output;
use crate::account::privileged;
use crate::channel::Notice;
use crate::processes::Process;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A rank is idle if it uses no more than this many clock ticks in this time.
const IDLE: (u64, Duration) = (2, Duration::from_millis(500));
const COMMAND_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Each rank on this host, with the clock ticks that its processes have used.
pub type RankTicks = Vec<(u32, u64)>;

/// A number that changes with each write to an output file, even one that leaves its size alone. It is
/// what this host knows, as the shepherd must never wait for a file server.
pub fn write_mark(file: &File) -> u64 {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found =
        rustix::fs::statx(file, "", flags, StatxFlags::SIZE | StatxFlags::MTIME | StatxFlags::TYPE);
    // A device such as `/dev/null` is written by others too.
    let found = found.ok().filter(|found| FileType::from_raw_mode(found.stx_mode.into()).is_file());
    found.map_or(0, |found| {
        found.stx_size
            ^ (found.stx_mtime.tv_sec as u64).rotate_right(24)
            ^ u64::from(found.stx_mtime.tv_nsec)
    })
}

pub struct StallWatch {
    limit: Duration,
    heartbeat: PathBuf,
    /// The files that the job's command writes its output to.
    pub outputs: Vec<File>,
    /// The amount of output, and the time of the heartbeat, when they were last looked at.
    seen: (u64, Option<SystemTime>),
    /// The attempt's run time at the last sign of progress, or `None` if there has just been one.
    progressed_at: Option<Duration>,
    is_quiet: bool,
    pub next_look: Instant,
    command: Option<StallCommand>,
    inspection: Inspection,
}

/// The site's command for stalls, and where its output goes.
pub struct StallCommand {
    pub script: String,
    pub variables: Vec<BString>,
    pub timeout: Duration,
    pub folder: PathBuf,
    pub file_name: String,
}

enum Inspection {
    Unasked,
    Asked,
    Measuring { before: RankTicks, until: Instant },
    Collecting { idle_ranks: Vec<u32>, thread: JoinHandle<()>, until: Instant },
    Over { idle_ranks: Vec<u32>, is_reported: bool },
}

impl StallWatch {
    pub fn new(limit: Duration, heartbeat: PathBuf, command: Option<StallCommand>) -> Self {
        Self {
            limit,
            heartbeat,
            outputs: Vec::new(),
            seen: (0, None),
            progressed_at: None,
            is_quiet: false,
            next_look: Instant::now(),
            command,
            inspection: Inspection::Unasked,
        }
    }

    pub fn note_progress(&mut self) {
        (self.progressed_at, self.next_look) = (None, Instant::now());
    }

    /// Looks for progress, and returns a notice if the attempt has become quiet or has ceased to be.
    /// `other_output` changes with all output that does not go to [`Self::outputs`].
    pub fn look(&mut self, other_output: u64, run_time: Duration, now: Instant) -> Option<Notice> {
        self.next_look = now + LONGEST_PAUSE.min(self.limit / 10);
        let output = self.outputs.iter().map(write_mark).fold(other_output, u64::wrapping_add);
        let beat = self.heartbeat.symlink_metadata().and_then(|found| found.modified()).ok();
        if std::mem::replace(&mut self.seen, (output, beat)) != (output, beat) {
            self.progressed_at = None;
        }
        let is_quiet = run_time >= *self.progressed_at.get_or_insert(run_time) + self.limit;
        let has_changed = std::mem::replace(&mut self.is_quiet, is_quiet) != is_quiet;
        has_changed.then_some(Notice::Quiet(is_quiet))
    }

    /// The order is repeated after a reconnect, and then gets its answer again.
    pub fn handle_order_to_inspect(&mut self) {
        match &mut self.inspection {
            Inspection::Unasked => self.inspection = Inspection::Asked,
            Inspection::Over { is_reported, .. } => *is_reported = false,
            _ => {}
        }
    }

    /// When [`Self::inspect`] has something to do.
    pub fn next_inspection(&self, now: Instant) -> Option<Instant> {
        match &self.inspection {
            Inspection::Unasked | Inspection::Over { is_reported: true, .. } => None,
            Inspection::Measuring { until, .. } => Some(*until),
            Inspection::Collecting { thread, until, .. }
                if !thread.is_finished() && now < *until =>
            {
                Some(now + COMMAND_CHECK_INTERVAL)
            }
            _ => Some(now),
        }
    }

    /// Takes the inspection a stage further, and returns its answer at the end.
    pub fn inspect(&mut self, ticks: RankTicks, tree: &[Process], now: Instant) -> Option<Notice> {
        let over = |idle_ranks| Inspection::Over { idle_ranks, is_reported: false };
        self.inspection = match std::mem::replace(&mut self.inspection, Inspection::Unasked) {
            Inspection::Unasked => Inspection::Unasked,
            Inspection::Asked => Inspection::Measuring { before: ticks, until: now + IDLE.1 },
            Inspection::Measuring { before, .. } => {
                let is_idle = |&(rank, after): &(u32, u64)| {
                    before.iter().any(|it| it.0 == rank && after.abs_diff(it.1) <= IDLE.0)
                };
                let idle_ranks = ticks.into_iter().filter(is_idle).map(|(rank, _)| rank).collect();
                match self.command.take().filter(|_| !tree.is_empty()).and_then(|it| it.start(tree))
                {
                    Some((thread, until)) => Inspection::Collecting { idle_ranks, thread, until },
                    None => over(idle_ranks),
                }
            }
            Inspection::Collecting { idle_ranks, .. } => over(idle_ranks),
            Inspection::Over { idle_ranks, .. } => {
                let answer = Notice::Inspected(idle_ranks.clone());
                self.inspection = Inspection::Over { idle_ranks, is_reported: true };
                return Some(answer);
            }
        };
        None
    }
}

impl StallCommand {
    /// Runs the command on a thread, since a dead file server may be what has stalled the job. The
    /// thread acts as the job's owner, like its parent. Returns it, and until when to wait for it.
    fn start(mut self, tree: &[Process]) -> Option<(JoinHandle<()>, Instant)> {
        let pids = Vec::from_iter(tree.iter().map(|process| process.pid.to_string()));
        self.variables.push(format!("{}={}", variables::PIDS, pids.join(" ")).into());
        let until = Instant::now() + self.timeout + LONGEST_PAUSE;
        let run = move || {
            let opened = open_output(&self.folder.join(&self.file_name), &self.folder, false);
            let opened = opened.or_else(|_| File::options().write(true).open("/dev/null"));
            let Ok((mut file, output)) = opened.and_then(|it| Ok((it.try_clone()?, it))) else {
                return;
            };
            let group = rustix::process::getgid().as_raw();
            let verdict = privileged(|| {
                let Self { script, variables, timeout, .. } = &self;
                health::run_script_with("stall command", script, variables, *timeout, |command| {
                    command.stdout(output).gid(group)
                })
            });
            if let Err(cause) = verdict.unwrap_or_else(|error| Err(error.to_string())) {
                let _ = writeln!(file, "xce: {cause}");
            }
        };
        Some((std::thread::Builder::new().spawn(run).ok()?, until))
    }
}
