//! A fault that keeps the host from launching jobs, such as a full disk, a name service that is
//! down or a prolog that fails. The host closes itself, and opens again once the fault may have
//! passed.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use xce_model::AttemptId;
use xce_model::units::Size;

use crate::channel::SiteSettings;
use crate::runtime_folder;
use crate::shepherd_id::ShepherdId;

/// How long the host stays closed at least. The time doubles with each fault until a job has run,
/// because only a launch can show that some faults have passed.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Probing takes at most one part in this many of the time, as it may walk large folders.
const DUTY: u32 = 20;
/// How much each of the worker's folders must have room for.
const PROBE_BYTES: usize = 64 * 1024;

#[derive(Default)]
pub struct LaunchFault {
    closure: Option<Closure>,
    /// How many faults there have been since a job last ran.
    repeats: u32,
}

struct Closure {
    cause: String,
    largest_tmpdir: Option<String>,
    not_before: Instant,
    /// When to probe the folders. It is `None` while a probe is under way.
    next_probe: Option<Instant>,
}

/// What a look at the worker's folders has found.
pub struct Probe {
    has_room: bool,
    /// If the scratch folder has no room, words that name the job with the most in it.
    largest_tmpdir: Option<String>,
    took: Duration,
}

impl LaunchFault {
    pub fn handle_fault(&mut self, cause: String, now: Instant) {
        if self.closure.is_some() {
            return;
        }
        tracing::error!("taking no jobs for now: {cause}");
        let pause = pause_after(self.repeats);
        self.repeats += 1;
        self.closure = Some(Closure {
            cause,
            largest_tmpdir: None,
            not_before: now + pause,
            next_probe: Some(now),
        });
    }

    pub fn handle_job_ran(&mut self) {
        self.repeats = 0;
    }

    /// Whether to run a [`probe`] now. Its result goes to [`Self::handle_probe`].
    pub fn poll_probe(&mut self, now: Instant) -> bool {
        self.closure.as_mut().and_then(|it| it.next_probe.take_if(|due| *due <= now)).is_some()
    }

    pub fn handle_probe(&mut self, probe: Probe, now: Instant) {
        let Some(closure) = &mut self.closure else { return };
        if probe.has_room && now >= closure.not_before {
            tracing::info!("taking jobs again");
            self.closure = None;
            return;
        }
        closure.next_probe = Some(now + PROBE_INTERVAL.max(probe.took * DUTY));
        if let (None, Some(largest)) = (&closure.largest_tmpdir, &probe.largest_tmpdir) {
            tracing::error!("{largest}");
        }
        closure.largest_tmpdir = probe.largest_tmpdir;
    }

    /// Why the host is closed, if it is.
    pub fn reason(&self) -> Option<String> {
        let Closure { cause, largest_tmpdir, .. } = self.closure.as_ref()?;
        Some(largest_tmpdir.as_ref().map_or(cause.clone(), |largest| format!("{largest}; {cause}")))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.closure.as_ref()?.next_probe
    }
}

/// How long to wait after a fault that has come back this often.
pub fn pause_after(repeats: u32) -> Duration {
    LONGEST_PAUSE.min(FIRST_PAUSE.saturating_mul(2u32.saturating_pow(repeats)))
}

/// Tries to write in the worker's folders, which may block. Free space alone would not show a quota.
pub fn probe(site: &SiteSettings, running: &HashMap<ShepherdId, AttemptId>) -> Probe {
    let began = Instant::now();
    let scratch_has_room =
        runtime_folder::is_intact(&site.runtime) && try_to_write(&site.runtime).is_ok();
    let has_room = scratch_has_room && try_to_write(&site.state.spools()).is_ok();
    let largest_tmpdir = if scratch_has_room { None } else { name_largest(site, running) };
    Probe { has_room, largest_tmpdir, took: began.elapsed() }
}

fn try_to_write(folder: &Path) -> io::Result<()> {
    let path = folder.join("probe");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).open(&path)?;
    fs::remove_file(&path)?;
    file.write_all(&vec![1; PROBE_BYTES])
}

fn name_largest(site: &SiteSettings, running: &HashMap<ShepherdId, AttemptId>) -> Option<String> {
    // Empty files can fill a file system too, by using up its inodes.
    const BYTES_PER_FILE: u64 = 4096;
    let folders = runtime_folder::usage_by_shepherd(&site.runtime).into_iter();
    let (attempt, usage) = folders
        .filter(|(_, usage)| usage.files > 0)
        .filter_map(|(shepherd, usage)| Some((running.get(&shepherd)?, usage)))
        .max_by_key(|(_, usage)| usage.bytes + usage.files * BYTES_PER_FILE)?;
    let (job, size, files) = (attempt.job, Size(usage.bytes), usage.files);
    Some(format!(
        "the scratch folder is full, and job {job} has the most in it: {size} in {files} file(s)"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Closes the host at `now`, and returns after how many seconds it opens.
    fn closed_for(fault: &mut LaunchFault, now: Instant) -> u64 {
        fault.handle_fault("broken".into(), now);
        loop {
            let due = fault.deadline().unwrap();
            assert!(fault.poll_probe(due));
            let probe = Probe { has_room: true, largest_tmpdir: None, took: Duration::ZERO };
            fault.handle_probe(probe, due);
            if fault.reason().is_none() {
                return (due - now).as_secs();
            }
        }
    }

    #[test]
    fn a_fault_that_keeps_coming_back_closes_the_host_for_longer() {
        let (mut fault, now) = (LaunchFault::default(), Instant::now());
        assert_eq!([(); 8].map(|()| closed_for(&mut fault, now)), [1, 2, 4, 8, 16, 32, 60, 60]);
        fault.handle_job_ran();
        assert_eq!(closed_for(&mut fault, now), 1);
    }
}
