//! Elements of the queue that are lent to an attempt of a function, as its followers.
//!
//! Until the loan is back, only the shepherd knows which of them have started. That takes a few
//! milliseconds, so orders that concern them just wait, as if the network had been slower.

use std::collections::BTreeMap;

use xce_model::job::{Ending, Outcome};
use xce_model::{AttemptId, IndexSet, Timestamp};
use xce_protocol::message::{Action, JobLaunch, Report};

use super::ahead::first_attempt;
use super::{Ledger, Live, Work};

const MOST_FOLLOWERS: u64 = 1024;

#[derive(Debug, Default)]
pub(super) struct Loan {
    indexes: IndexSet,
    /// An adopted one has none.
    work: Option<Work>,
    deferred: Vec<(AttemptId, Deferred)>,
    pub is_recalled: bool,
}

#[derive(Debug)]
pub(super) enum Deferred {
    Start(Work),
    Act(Action),
}

impl Ledger {
    /// Gives followers to the waiting attempts whose plans allow it. Launch them with these, and
    /// then call [`Self::reclaim_unlaunched`].
    pub fn lend(&mut self, allows: impl Fn(&JobLaunch) -> bool) -> BTreeMap<AttemptId, IndexSet> {
        let mut lent = BTreeMap::new();
        for &attempt in &self.waiting {
            if self.ahead.is_empty() {
                break;
            }
            let Some(work) = self.live[&attempt].work.as_ref().filter(|work| allows(&work.plan))
            else {
                continue;
            };
            let share = self.ahead.len().div_ceil(self.live.len() as u64).min(MOST_FOLLOWERS);
            let indexes = self.ahead.take_like(work, share as usize);
            if !indexes.is_empty() {
                lent.insert(attempt, indexes.clone());
                self.loans
                    .insert(attempt, Loan { indexes, work: Some(work.clone()), ..Loan::default() });
            }
        }
        lent
    }

    pub fn reclaim_unlaunched(&mut self, now: Timestamp) {
        let is_launched =
            |attempt: &&AttemptId| self.live.get(attempt).is_some_and(|live| live.is_launched);
        for attempt in self.loans.keys().filter(|it| !is_launched(it)).copied().collect::<Vec<_>>()
        {
            self.handle_unfollowed(attempt, now);
        }
    }

    /// Comes right after [`Self::handle_adopted`].
    pub fn handle_adopted_followers(&mut self, attempt: AttemptId, indexes: IndexSet) {
        if !indexes.is_empty() {
            self.loans.insert(attempt, Loan { indexes, ..Loan::default() });
        }
    }

    /// None of the attempt's followers has started, or will.
    pub fn handle_unfollowed(&mut self, attempt: AttemptId, now: Timestamp) {
        if let Some(loan) = self.loans.remove(&attempt) {
            self.take_back(attempt, loan, now);
        }
    }

    /// Accounts for the followers of an attempt that has ended. Returns the one that has its slot.
    pub(super) fn settle_loan(
        &mut self,
        attempt: AttemptId,
        outcome: &Outcome,
        now: Timestamp,
    ) -> Option<AttemptId> {
        let mut loan = self.loans.remove(&attempt)?;
        let follower = |index| first_attempt(attempt.job, index);
        if outcome.ending == Ending::ShepherdDied {
            for lost in std::mem::take(&mut loan.indexes).into_iter().map(follower) {
                if !self.live.contains_key(&lost) && !self.ended.contains(&lost) {
                    self.end(lost, Outcome::bare(Ending::HostLost, now));
                }
            }
        }
        let calls = outcome.calls.as_deref();
        let followers = calls.into_iter().flat_map(|calls| &calls.followers);
        for call in followers.filter(|call| loan.indexes.remove(call.index)) {
            self.ended.insert(follower(call.index));
            self.just_ended.push_back(follower(call.index));
        }
        let successor = calls.and_then(|calls| calls.successor);
        let successor = successor.filter(|&index| loan.indexes.remove(index)).map(follower);
        if let Some(successor) = successor {
            let work = loan.work.clone();
            self.live.insert(
                successor,
                Live { work, is_launched: true, is_announced: true, ..Live::default() },
            );
        }
        self.take_back(attempt, loan, now);
        successor
    }

    fn take_back(&mut self, borrower: AttemptId, loan: Loan, now: Timestamp) {
        let Loan { indexes, work, deferred, is_recalled } = loan;
        match work.filter(|_| !is_recalled) {
            _ if indexes.is_empty() => {}
            Some(work) => self.ahead.push_front(work, indexes),
            None => {
                // One that has been ordered to start has resources, and is no longer ours to return.
                let started =
                    deferred.iter().filter(|(_, order)| matches!(order, Deferred::Start(_)));
                let indexes = indexes - started.map(|(it, _)| it.index).collect::<IndexSet>();
                self.outbox.push(Report::Returned { job: borrower.job, indexes });
            }
        }
        for (attempt, order) in deferred {
            match order {
                Deferred::Start(work) => self.handle_start(attempt, work, now),
                Deferred::Act(action) => self.handle_act(attempt, action, now),
            }
        }
    }

    /// Where to keep the orders for an attempt, if it is lent.
    pub(super) fn deferred_for(
        &mut self,
        attempt: AttemptId,
    ) -> Option<&mut Vec<(AttemptId, Deferred)>> {
        let mut loans = self.loans.iter_mut();
        loans
            .find(|(borrower, loan)| loan.holds(**borrower, attempt))
            .map(|(_, loan)| &mut loan.deferred)
    }

    pub(super) fn is_lent(&self, attempt: AttemptId) -> bool {
        self.loans.iter().any(|(&borrower, loan)| loan.holds(borrower, attempt))
    }

    pub(super) fn lent(&self) -> impl Iterator<Item = AttemptId> {
        let loans = self.loans.iter();
        loans.flat_map(|(borrower, loan)| {
            loan.indexes.iter().map(|it| first_attempt(borrower.job, it))
        })
    }
}

impl Loan {
    fn holds(&self, borrower: AttemptId, attempt: AttemptId) -> bool {
        attempt == first_attempt(borrower.job, attempt.index)
            && self.indexes.contains(attempt.index)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use xce_model::JobId;
    use xce_model::job::{Call, Calls, StopCause};
    use xce_protocol::message::Assignment;

    use super::super::Verdict;
    use super::*;

    const NOW: Timestamp = Timestamp(1);

    fn id(index: u32) -> AttemptId {
        first_attempt(JobId(1), index)
    }

    fn work() -> Work {
        let grant =
            Assignment { cpus: 1, mem: None, gpus: Vec::new(), time_limit: None, membership: None };
        Work { plan: Arc::new(super::super::tests::plan(1)), grant }
    }

    /// Element 0 runs, with 1 to 5 as its followers.
    fn lending() -> Ledger {
        let mut ledger = Ledger::default();
        ledger.handle_start(id(0), work(), NOW);
        ledger.handle_ahead(work().plan, work().grant, (1..=5).collect());
        assert_eq!(ledger.lend(|_| true), BTreeMap::from([(id(0), (1..=5).collect())]));
        ledger.launch_waiting(NOW, |_, _| Verdict::Launched);
        ledger.reclaim_unlaunched(NOW);
        ledger.poll_reports(1);
        ledger
    }

    fn finished(followers: &[u32], successor: Option<u32>) -> Outcome {
        let (run_time, cpu_time) = (Duration::ZERO, Duration::ZERO);
        let call =
            |&index| Call { index, code: 0, ended_at: NOW, run_time, cpu_time, result: "".into() };
        let calls = Calls {
            followers: followers.iter().map(call).collect(),
            successor,
            ..Calls::default()
        };
        Outcome { calls: Some(calls.into()), ..Outcome::bare(Ending::Finished, NOW) }
    }

    #[test]
    fn orders_for_followers_take_effect_once_it_is_known_which_have_run() {
        let mut ledger = lending();
        let cancel = Action::Stop(StopCause::Cancelled);
        [1, 2, 3].into_iter().for_each(|index| ledger.handle_act(id(index), cancel, NOW));
        [1, 4].into_iter().for_each(|index| ledger.handle_start(id(index), work(), NOW));
        ledger.handle_recall();
        assert_eq!((ledger.poll_reports(2), ledger.poll_action()), (None, None));
        assert_eq!(ledger.handle_join().len(), 6);
        ledger.poll_reports(2);

        let outcome = finished(&[1], Some(2));
        ledger.handle_ended(id(0), outcome.clone(), None, NOW);
        let expected = [
            Report::Returned { job: JobId(1), indexes: [3, 5].into() },
            Report::Ended { attempt: id(0), outcome },
            Report::Started { attempt: id(2), at: NOW },
        ];
        assert_eq!(ledger.poll_reports(3).unwrap(), expected);
        assert_eq!(ledger.poll_action(), Some((id(2), cancel)));
        assert_eq!(ledger.waiting, [id(4)]);
        ledger.handle_acknowledged(3);
        assert_eq!(ledger.handle_join(), [id(2), id(4)]);
    }

    #[test]
    fn followers_that_did_not_run_keep_their_place() {
        let mut ledger = lending();
        ledger.handle_ahead(work().plan, work().grant, (5..=6).collect());
        ledger.handle_ended(id(0), finished(&[1, 2], None), None, NOW);
        assert_eq!(ledger.waiting, [id(3)]);
        assert_eq!(Vec::from_iter(ledger.ahead.attempts()), [4, 5, 6].map(id));
    }

    #[test]
    fn the_followers_of_a_dead_shepherd_may_have_run() {
        let mut ledger = lending();
        ledger.handle_ended(id(0), Outcome::bare(Ending::ShepherdDied, NOW), None, NOW);
        let is_lost = |report: &Report| matches!(report, Report::Ended { outcome, .. } if outcome.ending == Ending::HostLost);
        assert_eq!(ledger.poll_reports(2).unwrap().into_iter().filter(is_lost).count(), 5);
        assert!(ledger.is_idle());
    }
}
