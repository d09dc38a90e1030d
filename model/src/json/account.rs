//! The JSON view of an account, and of the tables of amounts that queues have too.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::view::{Amount, Time, ToJson};
use crate::account::{AccountInfo, Amounts, Period};
use crate::units::{Gpus, Hours};

/// By `cpus`, `mem` in bytes, `gpus`, `gpus:MODEL`, `jobs` or a resource's name
#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
pub struct AmountsView(BTreeMap<String, Amount>);

impl ToJson for Amounts {
    type View<'a> = AmountsView;

    fn view(&self) -> AmountsView {
        let entries = self.0.iter().map(|(measure, amount)| {
            let unit = if measure.counts_gpus() { Gpus::DEVICE } else { 1 };
            (measure.to_string(), Amount::new(*amount as f64 / f64::from(unit)))
        });
        AmountsView(entries.collect())
    }
}

impl ToJson for Hours {
    type View<'a> = Amount;

    fn view(&self) -> Amount {
        Amount::new(self.as_f64())
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Budget")]
struct BudgetView {
    cpu_hours: Option<Amount>,
    gpu_hours: Option<Amount>,
    #[schemars(with = "String")]
    period: Period,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "BudgetLeft")]
struct BudgetLeftView {
    cpu_hours: Option<Amount>,
    gpu_hours: Option<Amount>,
    until: Time,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Account")]
pub struct AccountView<'a> {
    name: &'a str,
    parent: Option<&'a str>,
    members: &'a [String],
    share: u32,
    held: AmountsView,
    guaranteed: AmountsView,
    max: AmountsView,
    max_per_user: AmountsView,
    budget: Option<BudgetView>,
    budget_left: Option<BudgetLeftView>,
    /// The account's fraction of the shares among its siblings
    share_fraction: f64,
    /// Its fraction of their recent use
    usage_fraction: f64,
    /// The second fraction divided by the first. The lowest goes first
    standing: f64,
}

impl ToJson for AccountInfo {
    type View<'a> = AccountView<'a>;

    fn view(&self) -> Self::View<'_> {
        let conf = &self.conf;
        AccountView {
            name: &conf.name,
            parent: conf.parent.as_deref(),
            members: &conf.members,
            share: conf.share(),
            held: self.held.view(),
            guaranteed: conf.guaranteed.view(),
            max: conf.max.view(),
            max_per_user: conf.max_per_user.view(),
            budget: conf.budget.map(|it| BudgetView {
                cpu_hours: it.cpu_hours.view(),
                gpu_hours: it.gpu_hours.view(),
                period: it.period,
            }),
            budget_left: self.budget_left.map(|it| BudgetLeftView {
                cpu_hours: it.cpu_hours.view(),
                gpu_hours: it.gpu_hours.view(),
                until: it.until.view(),
            }),
            share_fraction: self.standing.share,
            usage_fraction: self.standing.usage,
            standing: self.standing.ratio(),
        }
    }
}
