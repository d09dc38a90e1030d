//! Following the calls of many function jobs at once, in the order in which they end.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake};

use crossbeam_channel::{Receiver, Sender};
use xce_model::job::EndedCall;
use xce_model::limits::WAITING_REQUESTS;
use xce_model::{IndexSet, JobId};

use crate::{Client, Pending, Result};

/// The most jobs that are asked about at a time, which leaves the user room for other watches and
/// requests. The oldest jobs come first, since no job waits for a later one.
const MOST_ASKED: usize = WAITING_REQUESTS / 16;

/// One thread can add jobs while another reads.
pub struct CallWatch {
    client: Client,
    jobs: Mutex<Jobs>,
    /// The jobs that have an answer. `None` closes the watch.
    answered: (Sender<Option<JobId>>, Receiver<Option<JobId>>),
}

/// The elements that have yet to end.
#[derive(Default)]
struct Jobs {
    asked: BTreeMap<JobId, (IndexSet, Pending<Vec<EndedCall>>)>,
    unasked: BTreeMap<JobId, IndexSet>,
}

struct Arrival(JobId, Sender<Option<JobId>>);

impl Wake for Arrival {
    fn wake(self: Arc<Self>) {
        // The send fails only if the watch is gone.
        let _ = self.1.send(Some(self.0));
    }
}

impl CallWatch {
    pub fn new(client: Client) -> Self {
        Self { client, jobs: Mutex::default(), answered: crossbeam_channel::unbounded() }
    }

    pub fn add(&self, job: JobId, mut indexes: IndexSet) {
        let mut jobs = self.jobs();
        if let Some((others, _)) = jobs.asked.remove(&job) {
            indexes |= others;
        }
        *jobs.unasked.entry(job).or_default() |= indexes;
        self.ask(&mut jobs);
    }

    /// Waits for calls to end, or gives `None` once the watch is closed. After an error the job is no
    /// longer watched.
    pub fn next(&self) -> Option<(JobId, Result<Vec<EndedCall>>)> {
        loop {
            let job = self.answered.1.recv().ok()??;
            let mut jobs = self.jobs();
            let Some((mut left, mut pending)) = jobs.asked.remove(&job) else { continue };
            let waker = Arc::new(Arrival(job, self.answered.0.clone())).into();
            let polled = Pin::new(&mut pending).poll(&mut Context::from_waker(&waker));
            let Poll::Ready(answer) = polled else {
                jobs.asked.insert(job, (left, pending));
                continue;
            };
            if let Ok(calls) = &answer {
                left -= calls.iter().map(|call| call.index).collect::<IndexSet>();
                if !left.is_empty() {
                    jobs.unasked.insert(job, left);
                }
            }
            self.ask(&mut jobs);
            return Some((job, answer));
        }
    }

    pub fn close(&self) {
        // The watch holds the receiver, so the send cannot fail.
        let _ = self.answered.0.send(None);
    }

    /// Sends requests. The reader's first look at each one makes its answer wake the reader.
    fn ask(&self, jobs: &mut Jobs) {
        while jobs.asked.len() < MOST_ASKED
            && let Some((job, indexes)) = jobs.unasked.pop_first()
        {
            let pending = self.client.ended_calls(job, indexes.clone());
            jobs.asked.insert(job, (indexes, pending));
            let _ = self.answered.0.send(Some(job));
        }
    }

    fn jobs(&self) -> MutexGuard<'_, Jobs> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
