//! Settling an attempt whose shepherd has exited without a report that the daemon could read.
//!
//! If the journal has the attempt's outcome, that is the result. Otherwise the shepherd died, and
//! the job's processes have lost their subreaper. They are found by their cgroup, by the pid in the
//! journal, by their session and by `XCE_MARKER`, and so are all their descendants. Without
//! cgroups, an orphan that has both left the session and cleared its environment escapes.

use std::io;
use std::time::Duration;

use xce_model::job::{Ending, Outcome, variables};
use xce_model::{AttemptId, Timestamp};

use crate::channel::SiteSettings;
use crate::journal::{Entries, Segment};
use crate::processes::{Process, UniquePid};
use crate::shepherd_id::ShepherdId;
use crate::{cgroup, journal, processes, scratch};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Orphan {
    pub attempt: AttemptId,
    pub shepherd: ShepherdId,
    pub segment: Segment,
    /// The shepherd has only just died, so the job's session id cannot have gone to another
    /// process.
    pub is_fresh: bool,
}

pub enum SweepResult {
    /// The shepherd died before it did anything.
    NeverStarted,
    Ended {
        outcome: Outcome,
        fault: Option<String>,
    },
}

/// Kills what is left of the attempt, and blocks until it is gone.
pub fn sweep(site: &SiteSettings, orphan: Orphan) -> SweepResult {
    let mut entries = Entries::new();
    let mut replay = || journal::replay(&site.state.journal(), orphan.segment, &mut entries);
    let mut replayed = replay();
    while replayed.as_ref().is_err_and(crate::shortage::is_shortage) {
        std::thread::sleep(LONGEST_PAUSE);
        replayed = replay();
    }
    let entry = entries.remove(&orphan.attempt).filter(|entry| entry.shepherd == orphan.shepherd);
    // A successor that has not ended was still making its call, so its process must be killed.
    let is_over = |outcome: &Outcome| {
        let has_ended = |successor| entries.get(&successor).is_some_and(|it| it.outcome.is_some());
        outcome.successor_of(orphan.attempt).is_none_or(has_ended)
    };
    let result = match entry {
        None if replayed.is_ok() => SweepResult::NeverStarted,
        Some(journal::Entry { outcome: Some(outcome), fault, .. }) if is_over(&outcome) => {
            SweepResult::Ended { outcome, fault }
        }
        unfinished => {
            kill_all(site, orphan, unfinished.and_then(|entry| entry.process));
            let spooled = [0, 1].map(|stream| {
                site.state.spool(orphan.attempt, stream).metadata().map_or(0, |found| found.len())
            });
            let bare = Outcome::bare(Ending::ShepherdDied, Timestamp::now());
            SweepResult::Ended { outcome: Outcome { spooled, ..bare }, fault: None }
        }
    };
    remove_leftovers(site, orphan.shepherd);
    result
}

/// Removes the folders of a shepherd that has no processes left.
pub fn remove_leftovers(site: &SiteSettings, shepherd: ShepherdId) {
    if let Some(subtree) = &site.cgroups {
        cgroup::remove(&cgroup::job_path(subtree, shepherd));
    }
    if let Err(error) = scratch::remove_leftovers(&site.runtime, shepherd) {
        tracing::warn!("cannot remove a job's files from {}: {error}", site.runtime.display());
    }
}

fn kill_all(site: &SiteSettings, orphan: Orphan, unique_pid: Option<UniquePid>) {
    let job_cgroup = site.cgroups.as_ref().map(|root| cgroup::job_path(root, orphan.shepherd));
    let mut search = Search {
        marker: format!("{}={}", variables::MARKER, orphan.shepherd.marker(orphan.attempt)),
        unique_pid,
        owns_session: orphan.is_fresh,
        known: Vec::new(),
    };
    let mut pause = Duration::from_millis(1);
    loop {
        let is_clear = search.signal_round().is_ok_and(|found| found == 0);
        if job_cgroup.as_deref().is_none_or(cgroup::kill_and_check_empty) && is_clear {
            return;
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

struct Search {
    marker: String,
    unique_pid: Option<UniquePid>,
    owns_session: bool,
    /// The processes that were found before. Once its parent is dead, a process may have nothing
    /// else to be recognised by.
    known: Vec<UniquePid>,
}

impl Search {
    /// Stops each new process, so that it cannot fork away, and kills all once none is new. Returns
    /// how many processes it found.
    fn signal_round(&mut self) -> io::Result<usize> {
        let table = processes::all()?;
        if let Some(unique_pid) = self.unique_pid
            && let Some(holder) = table.iter().find(|process| process.pid == unique_pid.pid)
        {
            self.owns_session = unique_pid.is_of(holder);
        }
        let mut found = processes::trees(&table, |process| self.recognises(process));
        found.retain(|process| !process.is_dead);
        let new: Vec<_> = found.iter().filter(|process| !self.knows(process)).collect();
        match new.is_empty() {
            true => found.iter().for_each(|process| processes::signal(process.pid, libc::SIGKILL)),
            false => new.iter().for_each(|process| processes::signal(process.pid, libc::SIGSTOP)),
        }
        self.known.extend(new.into_iter().map(UniquePid::of));
        Ok(found.len())
    }

    fn knows(&self, process: &Process) -> bool {
        self.known.iter().any(|unique_pid| unique_pid.is_of(process))
    }

    fn recognises(&self, process: &Process) -> bool {
        let in_session =
            self.unique_pid.is_some_and(|unique_pid| unique_pid.pid == process.session);
        self.knows(process)
            || (self.owns_session && in_session)
            || process.has_variable(&self.marker)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_marked_process_dies_with_its_unmarked_child() {
        let marker = ShepherdId::random().to_string();
        let mut shell = Command::new("sh");
        shell.args(["-c", "env -i setsid sh -c 'echo; exec sleep 60' & wait"]);
        let mut shell = shell.env("M", &marker).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = shell.stdout.take().unwrap();
        output.read_exact(&mut [0]).unwrap();

        let marker = format!("M={marker}");
        let mut search =
            Search { marker, unique_pid: None, owns_session: false, known: Vec::new() };
        while search.signal_round().unwrap() > 0 {}
        assert_eq!(search.known.len(), 2);
        assert_eq!(output.read(&mut [0]).unwrap(), 0);
        assert!(!shell.wait().unwrap().success());
    }
}
