//! Starts an attempt's processes, one after another, and sees each to its end.

use std::ffi::CStr;
use std::io;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Exit, StopCause};
use xce_model::text::printable;

use super::control::Control;
use super::part::{ExitSummary, Part};
use super::process::host_fault;
use super::process::prepared_job::PreparedJob;
use super::process::spawn::{Failure, ProcessImage, SpawnStage, Spawner};
use super::watch::{EVICTION_WAIT, Watch};
use crate::channel::Launch;
use crate::gpu::SAMPLE_INTERVAL;
use crate::journal::{self, Record};
use crate::processes::UniquePid;

const SPAWN_RETRY: Duration = Duration::from_millis(100);
/// How long a job waits for folders that it cannot use. Their file system may be away for a moment.
const FOLDER_PATIENCE: Duration = Duration::from_secs(3);
/// Without a sign that the worker is stopping, a job's end waits for word of that for a hundredth of
/// the job's run time, within these bounds. Below the lower bound it does not wait at all.
const UNPROMPTED_WAIT: (Duration, Duration) =
    (Duration::from_millis(1), Duration::from_millis(100));

pub struct Runner<'a> {
    pub prepared: &'a PreparedJob,
    pub launch: &'a Launch,
    pub spawner: &'a mut Spawner,
    pub journal: &'a mut journal::Writer,
    pub control: Control<'a>,
    /// Something has run, so the attempt can no longer be handed back.
    pub has_begun: bool,
}

impl<'a> Runner<'a> {
    /// Waits while the attempt is suspended or the worker has no lease, and fails if the attempt has
    /// been stopped.
    pub fn await_runnable(&mut self) -> Result<(), Ending> {
        loop {
            if let Some(cause) = self.control.stop {
                return Err(Ending::Stopped(cause));
            }
            let next = self.control.poll_lease(Instant::now());
            if self.control.may_run() {
                return Ok(());
            }
            self.control.idle(Some(next));
        }
    }

    /// Starts a process. Once the attempt has begun, a shortage is waited out, unless a new stop
    /// comes.
    pub fn spawn(
        &mut self,
        image: &ProcessImage,
        spawn: impl Fn(&mut Spawner, &ProcessImage) -> Result<UniquePid, Failure>,
    ) -> Result<UniquePid, Failure> {
        let stop = self.control.stop;
        loop {
            match spawn(self.spawner, image) {
                Err(failure)
                    if failure.is_transient() && self.has_begun && self.control.stop == stop =>
                {
                    self.control.idle(Some(Instant::now() + SPAWN_RETRY));
                }
                Err(failure) => {
                    if failure.stage != SpawnStage::EnterFolder || !self.wait_for_folders() {
                        return Err(failure);
                    }
                }
                Ok(process) => {
                    if image.cwd == self.prepared.cwd.as_c_str() {
                        self.prepared.folders_failing_since.set(None);
                    }
                    return Ok(process);
                }
            }
        }
    }

    /// Pauses after a failure to use one of the job's folders, and says whether to try again. The
    /// elements of an array share one wait, and the user of an attached job hears of a typo at once.
    pub fn wait_for_folders(&mut self) -> bool {
        let (failing_since, now) = (&self.prepared.folders_failing_since, Instant::now());
        let since = failing_since.get().unwrap_or(now);
        failing_since.set(Some(since));
        let is_attached = self.prepared.job_launch.spec.options.attach().is_some();
        if is_attached || now - since >= FOLDER_PATIENCE {
            return false;
        }
        self.control.idle(Some(now + SPAWN_RETRY));
        self.control.stop.is_none()
    }

    pub fn watch(&mut self, process: UniquePid, part: Part) -> ExitSummary {
        self.note(process);
        self.watcher(process, part).run_until(|| false)
    }

    /// The ending for a job that has ended because its worker is being stopped. Whoever stops a
    /// service or takes an allocation back sends TERM to all of its processes, and a job may exit on
    /// that, even with 0, before its worker has heard. Such an exit is not the job's result.
    pub fn eviction(
        &mut self,
        exit: Option<Exit>,
        run_time: Duration,
        is_in_allocation: bool,
    ) -> Option<Ending> {
        // An earlier stop has been judged by the watch.
        if self.control.stop.is_some() {
            return None;
        }
        let (shortest, longest) = UNPROMPTED_WAIT;
        let died_of_term =
            exit.is_some_and(|it| i32::from(it.shell_status()) == 128 + libc::SIGTERM);
        let mut wait = match run_time / 100 {
            _ if died_of_term && is_in_allocation => EVICTION_WAIT,
            _ if died_of_term => longest,
            share if share < shortest => Duration::ZERO,
            share => share.min(longest),
        };
        let since = Instant::now();
        loop {
            while let Some(action) = self.control.next_action() {
                self.control.hold_signal(action);
            }
            if self.control.take_term() {
                wait = EVICTION_WAIT;
            }
            if self.control.stop.is_some() || since.elapsed() >= wait {
                break;
            }
            self.control.wait(Some(since + wait));
        }
        self.control.stop.filter(|&cause| cause == StopCause::WorkerStopped).map(Ending::Stopped)
    }

    /// The ending for a job that has failed because one of its GPUs has. A program can notice that
    /// before the samples do. The next round may have been taken earlier, so the one after it decides.
    pub fn gpu_failure(&mut self) -> Option<Ending> {
        let (round, until) = (self.control.gpus.rounds, Instant::now() + 5 * SAMPLE_INTERVAL);
        while self.control.gpus.is_measured()
            && self.control.gpus.rounds < round + 2
            && self.control.gpus.verdict.is_none()
            && self.control.stop.is_none()
            && Instant::now() < until
        {
            self.control.idle(Some(until));
        }
        self.control.gpus.verdict.take().filter(|it| *it == Ending::Stopped(StopCause::GpuFailed))
    }

    /// Waits until an attached job's last output is in its spools or has been read, and says whether
    /// it is. Only a stop ends the wait early, after the grace period.
    pub fn drain_pump(&mut self) -> bool {
        let mut until = None;
        while self.control.pump.as_mut().is_some_and(|pump| !pump.drain()) {
            if self.control.stop.is_some() {
                until.get_or_insert(Instant::now() + self.control.kill_grace);
            }
            let is_late = until.is_some_and(|until| until <= Instant::now());
            if is_late || self.control.stop == Some(StopCause::Superseded) {
                return false;
            }
            self.control.idle(until);
        }
        true
    }

    /// Records that a process works for this attempt.
    pub fn note(&mut self, process: UniquePid) {
        self.has_begun = true;
        self.control.switch.cover_first(process.pid);
        let Launch { attempt, segment, .. } = *self.launch;
        // The record only helps a sweep, which can also find the process by its marker.
        let _ = self.journal.append(segment, &Record::Spawned { attempt, process });
    }

    pub fn watcher<'w>(&'w mut self, process: UniquePid, part: Part<'w>) -> Watch<'w, 'a> {
        Watch::new(&mut self.control, part, process.pid)
    }

    pub fn ending_for(&self, failure: Failure, image: &ProcessImage) -> Ending {
        if let Some(cause) = self.control.stop {
            return Ending::Stopped(cause);
        }
        let error = io::Error::from(failure.errno);
        let cannot = |verb, path: &CStr| {
            Ending::LaunchFailed(format!("cannot {verb} {}: {error}", printable(path.to_bytes())))
        };
        match failure.stage {
            _ if failure.is_transient() => Ending::NotStarted,
            SpawnStage::Prepare => host_fault("cannot start a process", &error),
            SpawnStage::EnterFolder => cannot("enter the folder", image.cwd),
            SpawnStage::Execute => cannot("run", image.program),
        }
    }
}
