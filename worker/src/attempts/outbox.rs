//! Reports on their way to the controller.

use std::collections::VecDeque;

use xce_protocol::message::Report;

const BATCH_REPORTS: usize = 1024;
/// A batch ends once its functions' results weigh this much, which keeps it within a frame.
const BATCH_WEIGHT: usize = 2 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    unsent: VecDeque<Report>,
    /// Batches that await their acknowledgement, by request id, oldest first.
    sent: VecDeque<(u32, Vec<Report>)>,
    /// Some unsent report is neither the start nor the end of an attempt.
    has_urgent: bool,
}

impl Outbox {
    pub fn push(&mut self, report: Report) {
        self.has_urgent |= !report.is_routine();
        match (self.unsent.back_mut(), report) {
            // Returns of one job are merged, since the controller goes through the host's whole
            // prefetch queue for each.
            (
                Some(Report::Returned { job, indexes }),
                Report::Returned { job: same, indexes: more },
            ) if *job == same => *indexes |= more,
            (_, report) => self.unsent.push_back(report),
        }
    }

    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    pub fn has_urgent(&self) -> bool {
        self.has_urgent
    }

    pub fn has_only_starts(&self) -> bool {
        self.unsent.iter().all(|report| matches!(report, Report::Started { .. }))
    }

    /// Takes the next batch, and keeps a copy under `id` until it is acknowledged.
    pub fn send(&mut self, id: u32) -> Vec<Report> {
        let mut weight = 0;
        let has_room = |report: &&Report| {
            let had_room = weight < BATCH_WEIGHT;
            if let Report::Ended { outcome, .. } = report {
                weight += outcome.calls.as_ref().map_or(0, |calls| calls.weight());
            }
            had_room
        };
        let mut length = self.unsent.iter().take(BATCH_REPORTS).take_while(has_room).count();
        // A start that took over an attempt's resources must arrive with that attempt's end.
        if matches!(self.unsent.get(length), Some(Report::Started { .. })) {
            length += 1;
        }
        let batch: Vec<_> = self.unsent.drain(..length).collect();
        self.has_urgent &= !self.unsent.is_empty();
        self.sent.push_back((id, batch.clone()));
        batch
    }

    pub fn acknowledge(&mut self, id: u32) -> Vec<Report> {
        let position = self.sent.iter().position(|(sent, _)| *sent == id);
        position.and_then(|at| self.sent.remove(at)).map(|(_, batch)| batch).unwrap_or_default()
    }

    /// Makes every report unsent again, and drops those that a join replaces.
    pub fn rewind(&mut self) {
        let sent = std::mem::take(&mut self.sent).into_iter().flat_map(|(_, batch)| batch);
        let all = sent.chain(std::mem::take(&mut self.unsent));
        all.filter(|report| !matches!(report, Report::Returned { .. } | Report::Health { .. }))
            .for_each(|report| self.push(report));
    }
}
