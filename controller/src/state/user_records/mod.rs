//! What is kept for each user: idempotency keys, past usage, the messages that they are owed, and the size
//! of their live jobs. And what each account has spent.

mod keys;
mod notices;
mod peaks;
mod quota;
mod spending;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::account::{AccountConf, Spent};
use xce_model::resources::Resources;
use xce_model::scheduler_interface::{Change, Demand, DemandId, UserUsage};
use xce_model::units::Size;
use xce_model::{BStr, BString, Timestamp};

pub use keys::{Delivery, Keys, Receipt};
pub use notices::{MOST_NOTICES, Notice, Notices};
pub use quota::Quotas;

use peaks::PeaksByKind;
use spending::Spending;

use super::jobs::{Job, Status};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Accounts {
    pub keys: Keys,
    users: BTreeMap<String, UserRecord>,
    spending: Spending,
    pub notices: Notices,
    /// The quotas are derived from the live jobs, so they are not stored.
    #[serde(skip)]
    pub quotas: Quotas,
    /// The users whose new usage has not yet been published.
    #[serde(skip)]
    unsettled: BTreeSet<String>,
    /// The accounts with a budget whose new spending has not yet been published.
    #[serde(skip)]
    unsettled_budgets: BTreeSet<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct UserRecord {
    usage: UserUsage,
    /// The name of the user's latest single jobs, and a moving average of their run times.
    run_time_estimate: Option<(BString, Duration)>,
    peaks: PeaksByKind,
}

/// Updates a moving average of run times. The average rises quickly and falls slowly, because
/// prefetching a long element costs more than failing to prefetch a short one.
pub fn next_estimate(estimate: Option<Duration>, ran: Duration) -> Duration {
    match estimate {
        None => ran,
        Some(estimate) if ran > estimate => (estimate + ran) / 2,
        Some(estimate) => (estimate * 3 + ran) / 4,
    }
}

impl Accounts {
    /// Counts time in which something of this weight was held against the user's fair share in an account.
    pub fn charge(
        &mut self,
        user: &str,
        weight: (Option<&str>, f64),
        ran: Duration,
        now: Timestamp,
        half_life: Duration,
    ) {
        self.unsettled.insert(user.into());
        let record = self.users.entry(user.into()).or_default();
        xce_scheduler::usage::record(&mut record.usage, weight, ran, now, half_life);
    }

    pub fn spend(
        &mut self,
        account: &AccountConf,
        held: &Resources,
        ran: Duration,
        now: Timestamp,
    ) {
        self.spending.add(&account.name, held, ran, now);
        if account.budget.is_some() {
            self.unsettled_budgets.insert(account.name.clone());
        }
    }

    /// What those of the accounts that have a budget have spent of it.
    pub fn spent<'a>(
        &self,
        accounts: impl IntoIterator<Item = &'a AccountConf>,
        now: Timestamp,
    ) -> Vec<Spent> {
        accounts.into_iter().filter_map(|account| self.spending.of(account, now)).collect()
    }

    /// The change for the budgets that have been charged since the last call.
    pub fn take_spent_change(
        &mut self,
        accounts: &[AccountConf],
        now: Timestamp,
    ) -> Option<Change> {
        let names =
            Some(std::mem::take(&mut self.unsettled_budgets)).filter(|names| !names.is_empty())?;
        Some(Change::Spent(
            self.spent(accounts.iter().filter(|account| names.contains(&account.name)), now),
        ))
    }

    /// Records the run time of a single job. The user must already have been charged for that job.
    pub fn note_run_time(&mut self, user: &str, name: &BStr, ran: Duration) {
        let Some(record) = self.users.get_mut(user) else { return };
        let earlier = record.run_time_estimate.take().filter(|(same, _)| same == name);
        let estimate = next_estimate(earlier.map(|(_, estimate)| estimate), ran);
        record.run_time_estimate = Some((name.into(), estimate));
    }

    /// Records the peak of one of the job's tasks. The user must already have been charged for it.
    pub fn note_peak(&mut self, job: &Job, peak: Size) {
        if let Some(record) = self.users.get_mut(&*job.user) {
            record.peaks.note(&job.spec.kind(), peak);
        }
    }

    /// The memory that one of the job's tasks should ask for, by its user's jobs of the same kind.
    pub fn mem_estimate(&self, job: &Job) -> Option<Size> {
        self.users.get(&*job.user)?.peaks.estimate(&job.spec.kind())
    }

    /// What a variant of a job asks of a scheduler now, if anything.
    pub fn demand(&self, job: &Job, variant: u32) -> Option<Demand> {
        // Most jobs in a long queue have no progress yet, and are counted without building a set.
        let (count, is_untried) = match job.progress() {
            None if DemandId::split(variant).1 == 0 => (job.results.count(Status::Ready), true),
            _ => {
                let ready = job.ready(variant);
                (ready.len(), ready.min().is_some_and(|first| job.attempts_made(first) == 0))
            }
        };
        let count = count.min(job.allowance()) as u32;
        let may_prefetch =
            is_untried && job.allowance() == u64::MAX && job.spec.options.other_queues().is_none();
        (count > 0).then(|| Demand {
            id: DemandId { job: job.id, variant },
            shape: Arc::new(job.shape(variant)),
            count,
            submitted_at: job.submitted_at,
            run_time_estimate: self.run_time_estimate(job).filter(|_| may_prefetch),
        })
    }

    /// An array's estimate comes from its own elements. A single job's comes from its user's latest
    /// jobs, if they had the same name.
    fn run_time_estimate(&self, job: &Job) -> Option<Duration> {
        if job.results.is_array() {
            return job.progress()?.run_time_estimate;
        }
        let (name, estimate) = self.users.get(&*job.user)?.run_time_estimate.as_ref()?;
        (name == job.spec.name()).then_some(*estimate)
    }

    pub fn usage_changes(&self) -> impl Iterator<Item = Change> {
        self.users.keys().map(|user| self.usage_change(user.clone()))
    }

    /// The changes for the users who have been charged since the last call.
    pub fn take_usage_changes(&mut self) -> impl Iterator<Item = Change> {
        std::mem::take(&mut self.unsettled).into_iter().map(|user| self.usage_change(user))
    }

    fn usage_change(&self, user: String) -> Change {
        Change::Usage { usage: self.users[&user].usage.clone(), user }
    }
}
