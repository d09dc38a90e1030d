//! What each account's ended attempts have used, by day, from which its budget is judged.
//!
//! It is kept for every account, so a budget that is set in the middle of a period counts all of that period. And
//! it is kept by day, so a clock that is wrong for a while erases nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::account::{AccountConf, ResourceTime, Spent};
use xce_model::resources::Resources;

/// More than the longest period has.
const DAYS_KEPT: usize = 400;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Spending(BTreeMap<String, Arc<BTreeMap<u32, ResourceTime>>>);

impl Spending {
    /// Adds resources that were held for `ran`, up to `end`.
    pub fn add(&mut self, account: &str, held: &Resources, ran: Duration, end: Timestamp) {
        let (days, start) = (Arc::make_mut(self.0.entry(account.into()).or_default()), end - ran);
        for day in (start.day()..=end.day()).rev().take(DAYS_KEPT) {
            let within = end
                .min(Timestamp::start_of_day(day + 1))
                .since(start.max(Timestamp::start_of_day(day)));
            *days.entry(day).or_default() += ResourceTime::of(held, within);
        }
        while days.len() > DAYS_KEPT {
            days.pop_first();
        }
    }

    /// What the account has spent in its present period, if it has a budget.
    pub fn of(&self, account: &AccountConf, now: Timestamp) -> Option<Spent> {
        let period = account.budget?.period.around(now);
        let mut time = ResourceTime::default();
        let days =
            self.0.get(&account.name).map(|days| days.range(period.start.day()..period.end.day()));
        for (_, spent) in days.into_iter().flatten() {
            time += *spent;
        }
        Some(Spent { account: account.name.clone(), since: period.start, until: period.end, time })
    }
}
