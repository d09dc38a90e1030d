//! Signals on their way to shepherds. A confirmation waits for the shepherds' answers, and lists the
//! jobs that did not get their signal.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use xce_model::fault::FaultKind;
use xce_model::job::Controlled;
use xce_model::{AttemptId, JobRef};
use xce_protocol::message::Reply;

/// How long a shepherd has to answer. It may be stuck on a dead mount.
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// How long a refusal is kept. Several verbs may share it, and each has a confirmation of its own.
const REFUSAL_LIFE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct SignalRelays {
    /// How many answers each attempt's shepherd owes, and by when.
    awaited: BTreeMap<AttemptId, (u32, Instant)>,
    /// Why an element did not get its latest signal, and when that became known.
    refusals: BTreeMap<JobRef, (String, Instant)>,
}

impl SignalRelays {
    /// A signal has come for these attempts, so what became of earlier signals no longer matters.
    pub fn handle_order(&mut self, attempts: &[AttemptId]) {
        for &attempt in attempts.iter().filter(|it| !self.awaited.contains_key(it)) {
            self.refusals.remove(&element(attempt));
        }
    }

    pub fn handle_sent(&mut self, attempt: AttemptId, now: Instant) {
        self.awaited.entry(attempt).or_insert((0, now + ANSWER_WAIT)).0 += 1;
    }

    pub fn handle_answer(&mut self, attempt: AttemptId, refusal: Option<String>, now: Instant) {
        let Some((count, _)) = self.awaited.get_mut(&attempt) else { return };
        *count -= 1;
        if *count == 0 {
            self.awaited.remove(&attempt);
        }
        if let Some(why) = refusal {
            self.refuse(attempt, &why, now);
        }
    }

    pub fn handle_ended(&mut self, attempt: AttemptId, now: Instant) {
        if self.awaited.remove(&attempt).is_some() {
            self.refuse(attempt, "it has ended", now);
        }
    }

    pub fn refuse(&mut self, attempt: AttemptId, why: &str, now: Instant) {
        self.refusals.insert(element(attempt), (format!("the signal was not sent, as {why}"), now));
    }

    /// Gives up on the answers that are late, and says whether none is awaited any more.
    pub fn poll_settled(&mut self, now: Instant) -> bool {
        for (attempt, _) in self.awaited.extract_if(.., |_, (_, due)| *due <= now) {
            let why = "its shepherd does not answer, and may send the signal later";
            self.refusals.insert(element(attempt), (why.into(), now));
        }
        self.awaited.is_empty()
    }

    /// The answer to a request for confirmation.
    pub fn confirmation(&mut self, now: Instant) -> Reply {
        self.refusals.retain(|_, (_, at)| now < *at + REFUSAL_LIFE);
        let refused = self.refusals.iter();
        let refused =
            refused.map(|(&job, (why, _))| (job, FaultKind::Conflict.because(why.clone())));
        Reply::Controlled(Controlled { affected: 0, refused: refused.collect() })
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.awaited.values().map(|&(_, due)| due).min()
    }
}

fn element(attempt: AttemptId) -> JobRef {
    JobRef { job: attempt.job, index: Some(attempt.index) }
}
