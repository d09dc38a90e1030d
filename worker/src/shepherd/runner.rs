//! Starts an attempt's processes, one after another, and sees each to its end.

use std::ffi::CStr;
use std::io;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Exit, StopCause};
use xce_model::text::printable;

use super::control::Control;
use super::process::host_fault;
use super::process::spawn::{Failure, ProcessImage, SpawnStage, Spawner};
use super::watch::{ExitSummary, Part, Watch};
use crate::channel::Launch;
use crate::journal::{self, Record};
use crate::processes::UniquePid;

const SPAWN_RETRY: Duration = Duration::from_millis(100);
const EVICTION_WAIT: Duration = Duration::from_secs(1);

pub struct Runner<'a> {
    pub launch: &'a Launch,
    pub spawner: &'a mut Spawner,
    pub journal: &'a mut journal::Writer,
    pub control: Control<'a>,
    /// Something has run, so the attempt can no longer be handed back.
    pub has_begun: bool,
}

impl<'a> Runner<'a> {
    /// Waits while the attempt is suspended, and fails if it has been stopped.
    pub fn await_runnable(&mut self) -> Result<(), Ending> {
        while self.control.is_suspended && self.control.stop.is_none() {
            self.control.idle(None);
        }
        self.control.stop.map_or(Ok(()), |cause| Err(Ending::Stopped(cause)))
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
                spawned => return spawned,
            }
        }
    }

    pub fn watch(&mut self, process: UniquePid, part: Part) -> ExitSummary {
        self.note(process);
        self.watcher(process, part).run_until(|| false)
    }

    /// The ending for a job that died of its allocation's end. Whoever takes an allocation back
    /// sends TERM to all of its processes, and a job may die of that before its worker has heard.
    /// The job is not at fault.
    pub fn eviction(&mut self, exit: Option<Exit>) -> Option<Ending> {
        exit.filter(|exit| i32::from(exit.shell_status()) == 128 + libc::SIGTERM)?;
        let until = Instant::now() + EVICTION_WAIT;
        while self.control.stop.is_none() && Instant::now() < until {
            self.control.idle(Some(until));
        }
        self.control.stop.filter(|&cause| cause == StopCause::WorkerStopped).map(Ending::Stopped)
    }

    /// Records that a process works for this attempt.
    pub fn note(&mut self, process: UniquePid) {
        self.has_begun = true;
        let Launch { attempt, segment, .. } = *self.launch;
        // The record only helps a sweep, which can also find the process by its marker.
        let _ = self.journal.append(segment, &Record::Spawned { attempt, process });
    }

    pub fn watcher<'w>(&'w mut self, process: UniquePid, part: Part<'w>) -> Watch<'w, 'a> {
        Watch::new(&mut self.control, part, process.pid, self.launch.assignment.mem)
    }

    pub fn ending_for(&self, failure: Failure, image: &ProcessImage) -> Ending {
        let error = io::Error::from(failure.errno);
        let cannot = |verb, path: &CStr| {
            Ending::LaunchFailed(format!("cannot {verb} {}: {error}", printable(path.to_bytes())))
        };
        match failure.stage {
            _ if failure.is_transient() => {
                self.control.stop.map_or(Ending::NotStarted, Ending::Stopped)
            }
            SpawnStage::Prepare => host_fault("cannot start a process", &error),
            SpawnStage::EnterFolder => cannot("enter the folder", image.cwd),
            SpawnStage::Execute => cannot("run", image.program),
        }
    }
}
