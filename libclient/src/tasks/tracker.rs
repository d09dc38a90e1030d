//! Tracks the shepherds' reports, and derives the events, the barriers, whether to stop, and the
//! exit status. It does no I/O.

use std::collections::{BTreeSet, VecDeque};

use bstr::BString;
use xce_model::job::{Exit, ProcessUse, StepOutcome};
use xce_protocol::message::{Puts, Stream, TaskReport};

/// A shell's status for a command that cannot be run.
const CANNOT_RUN: u8 = 127;
/// The status for a failure that is not the program's, as in `xcectl run`.
const NO_RESULT: u8 = 125;
/// The statuses of a task that TERM or KILL ended.
const STOPPED: [u8; 2] = [143, 137];

/// What happened to one task. Each rank gets `Failed` or `Lost`, or else `Ended` after all of its
/// output.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TaskEvent {
    Started {
        rank: u32,
        pid: u32,
    },
    Output {
        rank: u32,
        stream: Stream,
        bytes: BString,
    },
    Ended {
        rank: u32,
        exit: Exit,
    },
    /// The task could not be started.
    Failed {
        rank: u32,
        cause: String,
    },
    /// The task's member has gone, and the task with it.
    Lost {
        rank: u32,
        cause: String,
    },
    /// Because of this rank, the others are being ended.
    Stopping {
        rank: u32,
        cause: String,
    },
}

#[derive(Default)]
pub struct TaskTracker {
    pub events: VecDeque<TaskEvent>,
    pub unstarted_status: Option<u8>,
    keep_going: bool,
    /// The ranks that have yet to end.
    running: BTreeSet<u32>,
    pub first_ended: Option<u32>,
    /// How many members have entered the next barrier. `puts` has the PMI values that they brought.
    at_barrier: usize,
    puts: Puts,
    pub is_stopping: bool,
    worst: u8,
    /// The code that a rank aborted with, which wins over any exit status.
    aborted_with: Option<u8>,
    /// The outcome so far, without the host of the largest task.
    pub outcome: StepOutcome,
}

impl TaskTracker {
    pub fn new(size: u32, keep_going: bool) -> Self {
        Self { keep_going, running: (0..size).collect(), ..Self::default() }
    }

    pub fn is_over(&self) -> bool {
        self.running.is_empty()
    }

    pub fn running(&self, ranks: std::ops::Range<u32>) -> impl Iterator<Item = u32> {
        self.running.range(ranks).copied()
    }

    pub fn status(&self) -> u8 {
        self.aborted_with.unwrap_or(self.worst)
    }

    pub fn handle_report(&mut self, report: TaskReport) {
        match report {
            TaskReport::Started { rank, pid } => {
                self.events.push_back(TaskEvent::Started { rank, pid })
            }
            TaskReport::Output { rank, stream, bytes } => {
                self.events.push_back(TaskEvent::Output { rank, stream, bytes })
            }
            TaskReport::Ended { rank, exit, used } => {
                self.count(rank, exit, used);
                self.end(
                    rank,
                    exit.shell_status(),
                    TaskEvent::Ended { rank, exit },
                    exit.to_string(),
                );
            }
            TaskReport::Failed { rank, cause } => {
                let status = self.unstarted_status.unwrap_or(CANNOT_RUN);
                self.count(rank, Exit::Code(status), ProcessUse::default());
                self.end(rank, status, TaskEvent::Failed { rank, cause }, "could not start".into());
            }
            TaskReport::Aborted { rank, code } => {
                self.aborted_with.get_or_insert(code);
                self.stop_for(rank, format!("aborted with code {code}"));
            }
            TaskReport::Barrier { puts } => {
                self.at_barrier += 1;
                self.puts.extend(puts);
            }
        }
        self.check_barrier();
    }

    pub fn handle_loss(&mut self, rank: u32, cause: &str) {
        self.end(rank, NO_RESULT, TaskEvent::Lost { rank, cause: cause.into() }, "was lost".into());
        self.check_barrier();
    }

    /// Opens the barrier once all of the `shares` are in it, and returns the values that were put
    /// before it.
    pub fn poll_release(&mut self, shares: usize) -> Option<Puts> {
        if self.at_barrier != shares || self.is_stopping {
            return None;
        }
        self.at_barrier = 0;
        Some(std::mem::take(&mut self.puts))
    }

    fn end(&mut self, rank: u32, status: u8, event: TaskEvent, how: String) {
        if !self.running.remove(&rank) {
            return;
        }
        self.events.push_back(event);
        self.first_ended.get_or_insert(rank);
        // The status of the task that caused a stop must not be hidden by those of the tasks that
        // were stopped.
        if !(self.is_stopping && self.worst > 0 && STOPPED.contains(&status)) {
            self.worst = self.worst.max(status);
        }
        if status != 0 && !self.keep_going {
            self.stop_for(rank, how);
        }
    }

    fn count(&mut self, rank: u32, exit: Exit, used: ProcessUse) {
        let outcome = &mut self.outcome;
        outcome.exit =
            outcome.exit.into_iter().chain([exit]).max_by_key(|exit| exit.shell_status());
        outcome.used += used;
        if used.peak_mem > outcome.largest_task.0 {
            outcome.largest_task = (used.peak_mem, rank, String::new());
        }
    }

    fn check_barrier(&mut self) {
        if let Some(rank) = self.first_ended.filter(|_| self.at_barrier > 0 && !self.is_stopping) {
            self.worst = self.worst.max(1);
            self.stop_for(rank, "has ended while others wait for it in a barrier".into());
        }
    }

    fn stop_for(&mut self, rank: u32, cause: String) {
        if !self.is_over() && !self.is_stopping {
            self.is_stopping = true;
            self.events.push_back(TaskEvent::Stopping { rank, cause });
        }
    }
}

#[cfg(test)]
mod tests {
    use xce_model::signal::Signal;

    use super::*;

    fn after(keep_going: bool, exits: &[Exit]) -> (bool, u8) {
        let mut tracker = TaskTracker::new(exits.len() as u32, keep_going);
        for (rank, &exit) in (0..).zip(exits) {
            tracker.handle_report(TaskReport::Ended { rank, exit, used: ProcessUse::default() });
        }
        (tracker.is_stopping, tracker.status())
    }

    #[test]
    fn the_status_is_the_worst_that_stopping_did_not_cause() {
        let (code, term) = (Exit::Code, Exit::Signal(Signal(15)));
        assert_eq!(after(false, &[code(0), code(0)]), (false, 0));
        assert_eq!(after(false, &[code(3), term, code(5)]), (true, 5));
        assert_eq!(after(true, &[code(3), term]), (false, 143));
        assert_eq!(after(false, &[term, term]), (true, 143));
    }

    #[test]
    fn a_barrier_opens_when_all_are_in_it_and_fails_when_one_never_will_be() {
        let mut tracker = TaskTracker::new(2, true);
        let enter = |key: &str| TaskReport::Barrier { puts: vec![(key.into(), "v".into())] };
        tracker.handle_report(enter("a"));
        assert_eq!(tracker.poll_release(2), None);
        tracker.handle_report(enter("b"));
        assert_eq!(tracker.poll_release(2).map(|puts| puts.len()), Some(2));
        tracker.handle_report(TaskReport::Ended {
            rank: 0,
            exit: Exit::Code(0),
            used: ProcessUse::default(),
        });
        assert!(!tracker.is_stopping);
        tracker.handle_report(enter("c"));
        assert_eq!((tracker.is_stopping, tracker.status()), (true, 1));
    }
}
