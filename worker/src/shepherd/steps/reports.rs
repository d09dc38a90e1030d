//! The reports about a step's tasks that its client has yet to confirm.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use xce_model::fault::FaultKind;
use xce_model::job::Exit;
use xce_protocol::message::{Answer, Reply, TaskReport};

/// With this much output unconfirmed, tasks that write more block.
const UNREAD_BYTES: usize = 1 << 20;
/// An answer ends with the report that takes it past this size.
const ANSWER_BYTES: usize = xce_model::limits::CHUNK_BYTES;
/// How long reports of starts and successes wait for others to share an answer with.
const BATCHING_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct ReportLog {
    /// The number of the first entry.
    first: u64,
    entries: VecDeque<TaskReport>,
    bytes: usize,
    /// The tickets of the reads that wait. Only the last read can come from a connection that is
    /// still open.
    readers: Vec<u64>,
    due: Option<Instant>,
    /// The weight of all the reports that there have been.
    pub total: u64,
}

fn weight(report: &TaskReport) -> usize {
    size_of::<TaskReport>()
        + if let TaskReport::Output { bytes, .. } = report { bytes.len() } else { 0 }
}

impl ReportLog {
    pub fn push(&mut self, report: TaskReport) {
        let can_wait = matches!(
            report,
            TaskReport::Started { .. } | TaskReport::Ended { exit: Exit::Code(0), .. }
        );
        let due = Instant::now() + if can_wait { BATCHING_DELAY } else { Duration::ZERO };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        self.bytes += weight(&report);
        self.total += weight(&report) as u64;
        self.entries.push_back(report);
    }

    /// Makes the gathered reports due at once, since nothing more will come that is worth waiting
    /// for.
    pub fn flush_now(&mut self) {
        self.due = self.due.map(|_| Instant::now());
    }

    pub fn has_room(&self) -> bool {
        self.bytes < UNREAD_BYTES
    }

    /// Confirms the reports before `from`. Returns the answer, unless that is to come from
    /// [`Self::answer_reads`].
    pub fn handle_read(&mut self, ticket: u64, from: u64) -> Option<Answer> {
        let Some(heard) =
            from.checked_sub(self.first).filter(|&it| it <= self.entries.len() as u64)
        else {
            return Some(Err(
                FaultKind::Invalid.because(format!("there is no report number {from}"))
            ));
        };
        self.bytes -=
            self.entries.drain(..heard as usize).map(|report| weight(&report)).sum::<usize>();
        self.first = from;
        if self.entries.is_empty() {
            self.due = None;
        }
        self.readers.push(ticket);
        None
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.due.filter(|_| !self.readers.is_empty())
    }

    pub fn answer_reads(&mut self, answers: &mut Vec<(u64, Answer)>) {
        if self.deadline().is_some_and(|due| due <= Instant::now()) {
            let mut bytes = 0;
            let fits = |report: &&TaskReport| {
                let before = bytes;
                bytes += weight(report);
                before < ANSWER_BYTES
            };
            let page: Vec<_> = self.entries.iter().take_while(fits).cloned().collect();
            answers.extend(
                self.readers.drain(..).map(|ticket| (ticket, Ok(Reply::Tasks(page.clone())))),
            );
        }
    }

    pub fn into_readers(self) -> Vec<u64> {
        self.readers
    }
}

#[cfg(test)]
mod tests {
    use xce_protocol::message::Stream;

    use super::*;

    fn read(log: &mut ReportLog, from: u64) -> Option<Answer> {
        let mut answers = Vec::new();
        log.handle_read(7, from).or_else(|| {
            log.answer_reads(&mut answers);
            answers.pop().map(|(_, answer)| answer)
        })
    }

    #[test]
    fn reports_are_repeated_until_they_are_confirmed_and_hold_output_back_meanwhile() {
        let mut log = ReportLog::default();
        let output = |rank| TaskReport::Output {
            rank,
            stream: Stream::Stdout,
            bytes: vec![0; UNREAD_BYTES / 2].into(),
        };
        [0, 1].into_iter().for_each(|rank| log.push(output(rank)));
        for _ in 0..2 {
            assert_eq!(read(&mut log, 0), Some(Ok(Reply::Tasks(vec![output(0)]))));
            assert!(!log.has_room());
        }
        assert_eq!(read(&mut log, 1), Some(Ok(Reply::Tasks(vec![output(1)]))));
        assert!(log.has_room());
        assert!(read(&mut log, 0).unwrap().is_err() && read(&mut log, 3).unwrap().is_err());
        assert_eq!(read(&mut log, 2), None);
    }
}
