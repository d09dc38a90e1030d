//! What the controller measures of itself. Few threads write each metric, so its lock is all but free.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;
use xce_model::event::{Event, EventKind};
use xce_model::metrics::{Histogram, Metrics, QueueMetrics};

use crate::state::{Archived, Job, State};

#[derive(Default)]
pub struct Recorder {
    pub commit: Stopwatch,
    pub scheduling: Stopwatch,
    pub event_loop: Stopwatch,
    queues: Mutex<BTreeMap<String, QueueMetrics>>,
}

#[derive(Default)]
pub struct Stopwatch(Mutex<Histogram>);

impl Stopwatch {
    pub fn stop(&self, started: Instant) {
        self.0.lock().record(started.elapsed());
    }
}

impl Recorder {
    /// Counts the starts and ends of jobs among the history records of one entry.
    pub fn count(&self, state: &State, records: &[Archived]) {
        let mut queues = self.queues.lock();
        for record in records {
            match record {
                Archived::Event(Event {
                    at,
                    kind: EventKind::Started { job, attempt: 1, .. },
                    ..
                }) => {
                    if let Some(job) = state.job(job.job) {
                        of_queue(&mut queues, job).waits.record(at.since(job.submitted_at));
                    }
                }
                Archived::Attempt { id, attempt, .. } => {
                    if let Some(used) = attempt.outcome.as_ref().and_then(|it| it.gpu_use.as_ref())
                        && let Some(job) = state.job(id.job)
                    {
                        of_queue(&mut queues, job).gpu_use += **used;
                    }
                }
                Archived::Job(job, _) => {
                    of_queue(&mut queues, job).ended += job.results.counts();
                }
                _ => {}
            }
        }
    }

    pub fn read(&self) -> Metrics {
        let [commit, scheduling, event_loop] =
            [&self.commit, &self.scheduling, &self.event_loop].map(|watch| watch.0.lock().clone());
        Metrics { commit, scheduling, event_loop, queues: self.queues.lock().clone() }
    }
}

fn of_queue<'a>(queues: &'a mut BTreeMap<String, QueueMetrics>, job: &Job) -> &'a mut QueueMetrics {
    queues.entry(job.queue().into()).or_default()
}
