//! Call batches: prefetched elements of a function job that go to a shepherd together with a first
//! call, so that they run one after another without the daemon.
//!
//! Until the batch is settled, only the shepherd knows which of its elements have started. That
//! takes a few milliseconds, so orders for those elements just wait, as if the network had been
//! slower.

use std::collections::BTreeMap;

use xce_model::job::{Ending, Outcome};
use xce_model::{AttemptId, IndexSet, Timestamp};
use xce_protocol::message::{Action, JobLaunch, Report};

use super::prefetch::first_attempt;
use super::{AttemptTable, LiveAttempt, Work};

const LARGEST_BATCH: u64 = 1024;

#[derive(Debug, Default)]
pub(super) struct CallBatch {
    indexes: IndexSet,
    /// What the elements need to run. A batch that was adopted from an earlier daemon has none.
    work: Option<Work>,
    deferred: Vec<(AttemptId, Deferred)>,
    pub is_revoked: bool,
}

#[derive(Debug)]
pub(super) enum Deferred {
    Start(Work),
    Act(Action),
}

impl AttemptTable {
    /// Gives a batch to each waiting attempt whose job `allows` one. Launch the attempts with their
    /// batches, and then call [`Self::reclaim_unlaunched`].
    pub fn assign_batches(
        &mut self,
        allows: impl Fn(&JobLaunch) -> bool,
    ) -> BTreeMap<AttemptId, IndexSet> {
        let mut batched = BTreeMap::new();
        for &attempt in &self.waiting {
            if self.prefetched.is_empty() {
                break;
            }
            let share = self.prefetched.len().div_ceil(self.live.len() as u64).min(LARGEST_BATCH);
            let work = self.live.get_mut(&attempt).and_then(|live| live.work.as_mut());
            let Some(work) = work.filter(|work| allows(&work.job_launch)) else { continue };
            let (indexes, mut inputs) = self.prefetched.take_like(work, share);
            if !indexes.is_empty() {
                inputs.extend(work.inputs_of([attempt.index]));
                work.inputs = inputs.into();
                batched.insert(attempt, indexes.clone());
                self.batches.insert(
                    attempt,
                    CallBatch { indexes, work: Some(work.clone()), ..CallBatch::default() },
                );
            }
        }
        batched
    }

    /// The next confirmation to send. None is due while an order waits for a batch to be settled.
    pub fn poll_confirmation(&mut self) -> Option<u64> {
        let has_obeyed = |batch: &CallBatch| batch.deferred.is_empty() && !batch.is_revoked;
        self.confirmations.pop_if(|_| self.batches.values().all(has_obeyed))
    }

    pub fn reclaim_unlaunched(&mut self, now: Timestamp) {
        let is_launched =
            |attempt: &&AttemptId| self.live.get(attempt).is_some_and(|live| live.is_launched);
        for attempt in
            self.batches.keys().filter(|it| !is_launched(it)).copied().collect::<Vec<_>>()
        {
            self.handle_batch_returned(attempt, now);
        }
    }

    /// Records an adopted attempt's batch. Call it right after [`Self::handle_adopted`].
    pub fn handle_adopted_batch(&mut self, attempt: AttemptId, indexes: IndexSet) {
        if !indexes.is_empty() {
            self.batches.insert(attempt, CallBatch { indexes, ..CallBatch::default() });
        }
    }

    /// No element of the attempt's batch has started, or will.
    pub fn handle_batch_returned(&mut self, attempt: AttemptId, now: Timestamp) {
        if let Some(batch) = self.batches.remove(&attempt) {
            self.take_back(attempt, batch, now);
        }
    }

    /// Accounts for the batch of an attempt that has ended. Returns the element that is still
    /// running in the attempt's slot, if there is one.
    pub(super) fn settle_batch(
        &mut self,
        attempt: AttemptId,
        outcome: &Outcome,
        now: Timestamp,
    ) -> Option<AttemptId> {
        let mut batch = self.batches.remove(&attempt)?;
        let element = |index| first_attempt(attempt.job, index);
        if outcome.ending == Ending::ShepherdDied {
            for lost in std::mem::take(&mut batch.indexes).into_iter().map(element) {
                if !self.live.contains_key(&lost) && !self.ended.contains(&lost) {
                    self.end(lost, Outcome::bare(Ending::HostLost, now));
                }
            }
        }
        let calls = outcome.calls.as_deref();
        let finished = calls.into_iter().flat_map(|calls| &calls.followers);
        for call in finished {
            if batch.indexes.remove(call.index) {
                self.ended.insert(element(call.index));
                self.just_ended.push_back(element(call.index));
            }
        }
        let successor = calls.and_then(|calls| calls.successor);
        let successor = successor.filter(|&index| batch.indexes.contains(index)).map(element);
        if let Some(successor) = successor {
            batch.indexes.remove(successor.index);
            let work = batch.work.clone();
            self.live.insert(
                successor,
                LiveAttempt {
                    work,
                    is_launched: true,
                    is_announced: true,
                    ..LiveAttempt::default()
                },
            );
        }
        self.take_back(attempt, batch, now);
        successor
    }

    fn take_back(&mut self, first_call: AttemptId, batch: CallBatch, now: Timestamp) {
        let CallBatch { indexes, work, deferred, is_revoked } = batch;
        match work.filter(|_| !is_revoked) {
            _ if indexes.is_empty() => {}
            Some(work) => self.prefetched.push_front(work, indexes),
            None => {
                // An element that has been ordered to start has resources, so it cannot be
                // returned.
                let started =
                    deferred.iter().filter(|(_, order)| matches!(order, Deferred::Start(_)));
                let indexes = indexes - started.map(|(it, _)| it.index).collect::<IndexSet>();
                self.outbox.push(Report::Returned { job: first_call.job, indexes });
            }
        }
        for (attempt, order) in deferred {
            match order {
                Deferred::Start(work) => self.handle_start(attempt, work, now),
                Deferred::Act(action) => self.handle_act(attempt, action, now),
            }
        }
    }

    /// Where to keep the orders for an attempt, if the attempt is in a batch.
    pub(super) fn deferred_for(
        &mut self,
        attempt: AttemptId,
    ) -> Option<&mut Vec<(AttemptId, Deferred)>> {
        let mut batches = self.batches.iter_mut();
        batches
            .find(|(first_call, batch)| batch.holds(**first_call, attempt))
            .map(|(_, batch)| &mut batch.deferred)
    }

    pub(super) fn is_batched(&self, attempt: AttemptId) -> bool {
        self.batches.iter().any(|(&first_call, batch)| batch.holds(first_call, attempt))
    }

    pub(super) fn batched(&self) -> impl Iterator<Item = AttemptId> {
        let batches = self.batches.iter();
        batches.flat_map(|(first_call, batch)| {
            batch.indexes.iter().map(|it| first_attempt(first_call.job, it))
        })
    }
}

impl CallBatch {
    fn holds(&self, first_call: AttemptId, attempt: AttemptId) -> bool {
        attempt == first_attempt(first_call.job, attempt.index)
            && self.indexes.contains(attempt.index)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use xce_model::JobId;
    use xce_model::job::{Calls, FinishedCall, StopCause};
    use xce_protocol::message::Assignment;
    use xce_protocol::message::Order;

    use super::super::LaunchResult;
    use super::*;

    const NOW: Timestamp = Timestamp(1);

    fn id(index: u32) -> AttemptId {
        first_attempt(JobId(1), index)
    }

    fn work() -> Work {
        let assignment = Assignment {
            cpus: 1,
            mem: None,
            gpus: Vec::new(),
            time_limit: None,
            membership: None,
            unstarted_attempts: 0,
            gpu_shares: Vec::new(),
            lease: None,
        };
        Work {
            job_launch: Arc::new(super::super::tests::job_launch(1)),
            assignment,
            inputs: Arc::default(),
        }
    }

    /// A table in which element 0 runs, with 1 to 5 as its batch.
    fn with_batch() -> AttemptTable {
        let mut attempts = AttemptTable::default();
        attempts.handle_start(id(0), work(), NOW);
        attempts.handle_prefetch(work(), (1..=5).collect());
        assert_eq!(attempts.assign_batches(|_| true), BTreeMap::from([(id(0), (1..=5).collect())]));
        attempts.launch_waiting(NOW, |_, _| LaunchResult::Launched);
        attempts.reclaim_unlaunched(NOW);
        attempts.poll_reports(1);
        attempts
    }

    fn finished(indexes: &[u32], successor: Option<u32>) -> Outcome {
        let (run_time, cpu_time) = (Duration::ZERO, Duration::ZERO);
        let call = |&index| FinishedCall {
            index,
            code: 0,
            ended_at: NOW,
            run_time,
            cpu_time,
            result: "".into(),
        };
        let calls =
            Calls { followers: indexes.iter().map(call).collect(), successor, ..Calls::default() };
        Outcome { calls: Some(calls.into()), ..Outcome::bare(Ending::Finished, NOW) }
    }

    #[test]
    fn orders_for_a_batch_take_effect_once_it_is_known_which_have_run() {
        let mut attempts = with_batch();
        let cancel = Action::Stop(StopCause::Cancelled);
        [1, 2, 3].into_iter().for_each(|index| attempts.handle_act(id(index), cancel, NOW));
        [1, 4].into_iter().for_each(|index| attempts.handle_start(id(index), work(), NOW));
        attempts.handle_revoke();
        assert_eq!((attempts.poll_reports(2), attempts.poll_action()), (None, None));
        assert_eq!(attempts.handle_join().len(), 6);
        attempts.poll_reports(2);

        let outcome = finished(&[1], Some(2));
        attempts.handle_ended(id(0), outcome.clone(), None, NOW);
        let expected = [
            Report::Returned { job: JobId(1), indexes: [3, 5].into() },
            Report::Ended { attempt: id(0), outcome },
            Report::Started { attempt: id(2), at: NOW },
        ];
        assert_eq!(attempts.poll_reports(3).unwrap(), expected);
        assert_eq!(attempts.poll_action(), Some((id(2), cancel)));
        assert_eq!(attempts.waiting, [id(4)]);
        attempts.handle_acknowledged(3);
        assert_eq!(attempts.handle_join(), [id(2), id(4)]);
    }

    #[test]
    fn a_hold_is_confirmed_only_once_no_call_of_the_batch_can_start() {
        let mut attempts = with_batch();
        attempts.handle_order(Order::RevokePrefetch, NOW);
        attempts.handle_order(Order::Confirm { relay: 7 }, NOW);
        assert_eq!(attempts.poll_confirmation(), None);
        attempts.handle_ended(id(0), finished(&[1], None), None, NOW);
        assert_eq!(attempts.poll_confirmation(), Some(7));
        assert!(attempts.is_idle());
    }

    #[test]
    fn calls_that_did_not_run_keep_their_place() {
        let mut attempts = with_batch();
        attempts.handle_prefetch(work(), (5..=6).collect());
        attempts.handle_ended(id(0), finished(&[1, 2], None), None, NOW);
        assert_eq!(attempts.waiting, [id(3)]);
        assert_eq!(Vec::from_iter(attempts.prefetched.attempts()), [4, 5, 6].map(id));
    }

    #[test]
    fn the_batch_of_a_dead_shepherd_may_have_run() {
        let mut attempts = with_batch();
        attempts.handle_ended(id(0), Outcome::bare(Ending::ShepherdDied, NOW), None, NOW);
        let is_lost = |report: &Report| matches!(report, Report::Ended { outcome, .. } if outcome.ending == Ending::HostLost);
        assert_eq!(attempts.poll_reports(2).unwrap().into_iter().filter(is_lost).count(), 5);
        assert!(attempts.is_idle());
    }
}
