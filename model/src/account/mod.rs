//! Accounts: who may charge which, and what each may hold and spend.

mod amounts;
mod budget;

use std::collections::BTreeMap;

use bstr::{BStr, ByteSlice};
use serde::{Deserialize, Serialize};

pub use amounts::{Amounts, Holding, Measure, Weights};
pub use budget::{Budget, Period, ResourceTime, Spent};

use crate::Timestamp;
use crate::cluster::ClusterConf;
use crate::units::Hours;

/// One `[[account]]`. Its amounts include those of the accounts below it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccountConf {
    pub name: String,
    pub parent: Option<String>,
    /// Users, patterns, `@` before a `[[user_group]]`, and `%` before a Unix group.
    pub members: Vec<String>,
    share: Option<u32>,
    /// What the account gets back from borrowers when it asks.
    pub guaranteed: Amounts,
    pub max: Amounts,
    pub max_per_user: Amounts,
    pub budget: Option<Budget>,
}

impl AccountConf {
    pub fn new(name: &str, share: u32) -> Self {
        Self { name: name.into(), share: Some(share), ..Self::default() }
    }

    /// The account's weight among its siblings.
    pub fn share(&self) -> u32 {
        self.share.unwrap_or(1)
    }
}

/// A position in the settings' list of accounts.
pub type AccountId = usize;

/// The settings' accounts, indexed.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AccountTree {
    ids: BTreeMap<String, AccountId>,
    parents: Vec<Option<AccountId>>,
    /// The accounts that list each user by name.
    by_user: BTreeMap<String, Vec<AccountId>>,
    /// The members that are patterns or groups.
    collectives: Vec<(AccountId, String)>,
}

impl AccountTree {
    pub fn new(accounts: &[AccountConf]) -> Self {
        let mut tree = Self::default();
        tree.ids
            .extend(accounts.iter().enumerate().map(|(id, account)| (account.name.clone(), id)));
        for (id, account) in accounts.iter().enumerate() {
            tree.parents.push(account.parent.as_ref().and_then(|name| tree.ids.get(name).copied()));
            for member in &account.members {
                match member.starts_with(['@', '%']) || member.ends_with('*') {
                    true => tree.collectives.push((id, member.clone())),
                    false => tree.by_user.entry(member.clone()).or_default().push(id),
                }
            }
        }
        tree
    }

    pub fn is_empty(&self) -> bool {
        self.parents.is_empty()
    }

    pub fn id(&self, name: &BStr) -> Option<AccountId> {
        self.ids.get(name.to_str().ok()?).copied()
    }

    pub fn parent(&self, id: AccountId) -> Option<AccountId> {
        self.parents[id]
    }

    /// The account and then those above it. Parents that form a circle make this as long as the list.
    pub fn path(&self, first: Option<AccountId>) -> impl Iterator<Item = AccountId> + Clone {
        std::iter::successors(first, |&id| self.parents[id]).take(self.parents.len())
    }

    /// The Unix groups that are members of accounts.
    pub fn unix_groups(&self) -> impl Iterator<Item = &str> {
        self.collectives.iter().filter_map(|(_, member)| member.strip_prefix('%'))
    }

    /// The accounts that a user may charge, with the default first. One may come more than once.
    pub fn of_user(
        &self,
        conf: &ClusterConf,
        user: &str,
        unix_groups: &[String],
    ) -> impl Iterator<Item = AccountId> {
        let includes = move |(_, member): &&(AccountId, String)| match member.strip_prefix('%') {
            Some(group) => unix_groups.iter().any(|own| own == group),
            None => conf.lists_user(std::slice::from_ref(member), user),
        };
        let by_name = self.by_user.get(user).into_iter().flatten().copied();
        by_name.chain(self.collectives.iter().filter(includes).map(|(id, _)| *id))
    }
}

/// A row of `xcectl accounts`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AccountInfo {
    pub conf: AccountConf,
    /// How many accounts lie above this one.
    pub depth: u32,
    pub held: Amounts,
    pub budget_left: Option<BudgetLeft>,
    pub standing: Standing,
}

/// What is neither spent of a budget, nor set aside for running jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BudgetLeft {
    pub cpu_hours: Option<Hours>,
    pub gpu_hours: Option<Hours>,
    pub until: Timestamp,
}

/// The fractions of the shares, and of the recent use, that one has among its siblings.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub share: f64,
    pub usage: f64,
}

impl Standing {
    /// Above 1, more than the share has been used. A lower figure goes first.
    pub fn ratio(self) -> f64 {
        self.usage / self.share
    }
}
