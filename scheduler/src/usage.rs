//! What is learnt from each user's attempts: how much they have used, and how long their jobs take.

use std::collections::BTreeMap;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::scheduler_interface::UserUsage;

const RUNS_REMEMBERED: usize = 2;

/// Adds an attempt of this weight that ran for `ran`, and ended at `now`.
pub fn record(
    usage: &mut UserUsage,
    (account, weight): (Option<&str>, f64),
    ran: Duration,
    now: Timestamp,
    half_life: Duration,
) {
    let left = decay(usage.at, now, half_life);
    for seconds in usage.by_account.values_mut().chain([&mut usage.cpu_seconds]) {
        *seconds *= left;
    }
    let seconds = match account {
        Some(account) => usage.by_account.entry(account.into()).or_default(),
        None => &mut usage.cpu_seconds,
    };
    *seconds += weight * ran.as_secs_f64();
    usage.at = now;
    if usage.recent_runs.len() >= RUNS_REMEMBERED {
        usage.recent_runs.remove(0);
    }
    usage.recent_runs.push(ran);
}

/// The fraction of the use at one time that still counts at a later one.
pub(crate) fn decay(from: Timestamp, to: Timestamp, half_life: Duration) -> f64 {
    (-to.since(from).div_duration_f64(half_life)).exp2()
}

pub(crate) type UserId = usize;

#[derive(Default)]
pub(crate) struct Users {
    ids: BTreeMap<String, UserId>,
    all: Vec<User>,
}

#[derive(Default)]
struct User {
    usage: UserUsage,
    typical_run: Option<Duration>,
}

impl Users {
    pub fn find(&self, name: &str) -> Option<UserId> {
        self.ids.get(name).copied()
    }

    pub fn id(&mut self, name: &str) -> UserId {
        self.find(name).unwrap_or_else(|| {
            self.all.push(User::default());
            self.ids.insert(name.into(), self.all.len() - 1);
            self.all.len() - 1
        })
    }

    pub fn usages(&self) -> impl Iterator<Item = (&str, &UserUsage)> {
        self.ids.iter().map(|(name, &id)| (name.as_str(), &self.all[id].usage))
    }

    /// Returns the usage that this one replaces.
    pub fn set(&mut self, name: &str, usage: &UserUsage) -> UserUsage {
        let (id, runs) = (self.id(name), &usage.recent_runs);
        self.all[id].typical_run = runs.iter().sum::<Duration>().checked_div(runs.len() as u32);
        std::mem::replace(&mut self.all[id].usage, usage.clone())
    }

    /// The predicted run time of the user's next job: the mean of their last few, but within the
    /// job's limit.
    pub fn predict(&self, id: UserId, limit: Option<Duration>) -> Option<Duration> {
        self.all[id].typical_run.into_iter().chain(limit).min()
    }
}
