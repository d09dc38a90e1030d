//! Settling an attempt whose shepherd has exited without a report that the daemon could read.
//!
//! If the journal has the attempt's outcome, that is the result. Otherwise the shepherd died, and
//! the job's processes have lost their subreaper. They are found by their cgroup, by the pid in the
//! journal, by their session and by `XCE_MARKER`, and so are all their descendants. The kernel
//! has already killed the process groups that the shepherd had seen the job make.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Outcome, variables};
use xce_model::{AttemptId, Timestamp};

use crate::channel::SiteSettings;
use crate::journal::{Entries, Segment};
use crate::processes::{Pid, Process, UniquePid};
use crate::shepherd_id::ShepherdId;
use crate::{cgroup, journal, processes, runtime_folder};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// On a host that starts processes without a break, following the new pids must end some time.
const LONGEST_CHASE: Duration = Duration::from_millis(250);
/// How many rounds in a row must find nothing. A process shows no variables while it executes a new
/// program, so one round can miss it.
const CLEAR_ROUNDS: usize = 3;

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
        cgroup::remove(&subtree.job_path(shepherd));
    }
    if let Err(error) = runtime_folder::remove_leftovers(&site.runtime, shepherd) {
        tracing::warn!("cannot remove a job's files from {}: {error}", site.runtime.display());
    }
}

fn kill_all(site: &SiteSettings, orphan: Orphan, unique_pid: Option<UniquePid>) {
    let job_cgroup = site.cgroups.as_ref().map(|subtree| subtree.job_path(orphan.shepherd));
    let marker = orphan.shepherd.marker(orphan.attempt);
    let is_marked =
        |process: &Process| process.variable(variables::MARKER).as_ref() == Some(&marker);
    let mut search = Search::new(&is_marked);
    (search.unique_pid, search.owns_session) = (unique_pid, orphan.is_fresh);
    search.kill_until(|| job_cgroup.as_deref().is_none_or(cgroup::kill_and_check_empty));
}

/// A hunt for the processes that have a mark, and for all that descend from them.
pub struct Search<'a> {
    is_marked: &'a dyn Fn(&Process) -> bool,
    /// The job's first process, which leads the job's session.
    unique_pid: Option<UniquePid>,
    owns_session: bool,
    /// The processes that were found before. Once its parent is dead, a process may have nothing
    /// else to be recognised by.
    known: HashMap<Pid, UniquePid>,
    /// The groups that were stopped as a whole. A group is forgotten once it has no member, since
    /// its id may then go to another process.
    leaderless_groups: HashSet<Pid>,
}

impl<'a> Search<'a> {
    pub fn new(is_marked: &'a dyn Fn(&Process) -> bool) -> Self {
        Self {
            is_marked,
            unique_pid: None,
            owns_session: false,
            known: HashMap::new(),
            leaderless_groups: HashSet::new(),
        }
    }

    /// Kills the processes, and blocks until they are gone and `is_rest_gone`.
    pub fn kill_until(&mut self, is_rest_gone: impl Fn() -> bool) {
        let (mut pause, mut clear_rounds) = (Duration::from_millis(1), 0);
        while clear_rounds < CLEAR_ROUNDS {
            let is_clear = self.signal_round().is_ok_and(|found| found == 0);
            if is_rest_gone() && is_clear {
                clear_rounds += 1;
            } else {
                clear_rounds = 0;
                std::thread::sleep(pause);
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    /// Stops each new process, so that it cannot fork away, and kills all once none is new. Returns
    /// how many processes it found.
    fn signal_round(&mut self) -> io::Result<usize> {
        let last_pid = processes::last_pid();
        let table = processes::all()?;
        if let Some(unique_pid) = self.unique_pid
            && let Some(holder) = table.iter().find(|process| process.pid == unique_pid.pid)
        {
            self.owns_session = unique_pid.is_of(holder);
        }
        self.leaderless_groups.retain(|&group| {
            let has_leader = table.iter().any(|process| process.pid == group && !process.is_dead);
            !has_leader && table.iter().any(|process| process.group == group)
        });
        let mut found = processes::trees(&table, |process| self.recognises(process));
        found.retain(|process| !process.is_dead && process.pid != std::process::id() as Pid);
        let known_before = self.known.len();
        for process in &found {
            self.stop(process)?;
        }
        let newborn = last_pid.map_or(Ok(0), |last_pid| self.chase(last_pid))?;
        if self.known.len() == known_before {
            for process in &found {
                processes::signal(process.pid, libc::SIGKILL);
            }
        }
        Ok(found.len() + newborn)
    }

    /// Looks at each pid that has been given out since `last_pid`, until the kernel has given out no
    /// more. A process that forks and exits in a loop is gone before a listing of `/proc` gets to
    /// it, but it cannot keep ahead of this. Returns how many processes were found.
    fn chase(&mut self, mut last_pid: Pid) -> io::Result<usize> {
        let (deadline, mut found) = (Instant::now() + LONGEST_CHASE, 0);
        while let Some(newest) = processes::last_pid().filter(|&newest| newest != last_pid)
            && Instant::now() < deadline
        {
            // After the pids have wrapped around, only the newest is certain to be recent.
            for pid in (last_pid + 1).min(newest)..=newest {
                if let Some(process) = Process::read(pid)?
                    && !process.is_dead
                    && self.recognises(&process)
                {
                    self.stop(&process)?;
                    found += 1;
                }
            }
            last_pid = newest;
        }
        Ok(found)
    }

    /// Stops a process that is new to the search. Its group is stopped too if that has no leader, which
    /// catches at one stroke whatever the process has forked since it was seen.
    fn stop(&mut self, process: &Process) -> io::Result<()> {
        if self.knows(process) {
            return Ok(());
        }
        processes::signal(process.pid, libc::SIGSTOP);
        self.known.insert(process.pid, UniquePid::of(process));
        // The group's id is 0 under a bare init or in a PID namespace, which rustix cannot express.
        // SAFETY: the call has no arguments, and cannot fail.
        let is_own_group = process.group == unsafe { libc::getpgrp() };
        if !is_own_group && Process::read(process.group)?.is_none_or(|leader| leader.is_dead) {
            processes::signal(-process.group, libc::SIGSTOP);
            self.leaderless_groups.insert(process.group);
        }
        Ok(())
    }

    fn knows(&self, process: &Process) -> bool {
        self.known.get(&process.pid).is_some_and(|unique_pid| unique_pid.is_of(process))
    }

    fn recognises(&self, process: &Process) -> bool {
        let in_session =
            self.unique_pid.is_some_and(|unique_pid| unique_pid.pid == process.session);
        self.knows(process)
            || (self.owns_session && in_session)
            || self.leaderless_groups.contains(&process.group)
            || (self.is_marked)(process)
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

        let is_marked = |process: &Process| process.variable("M").as_ref() == Some(&marker);
        let mut search = Search::new(&is_marked);
        while search.signal_round().unwrap() > 0 {}
        assert_eq!(search.known.len(), 2);
        assert_eq!(output.read(&mut [0]).unwrap(), 0);
        assert!(!shell.wait().unwrap().success());
    }
}
