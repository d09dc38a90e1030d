//! Running sums of what each queue, account and user holds. Only the sums that some setting needs are
//! kept, so a cluster without limits pays nothing for them.

use std::collections::BTreeMap;

use super::budgets::Commitments;
use super::{Allocations, HostId};
use crate::AttemptId;
use crate::account::{AccountId, AccountTree, Amounts, Holding, Measure};
use crate::cluster::ClusterConf;
use crate::host::HostState;
use crate::scheduler_interface::Allocation;
use crate::shape::Shape;

/// Whose limit a job counts against. Queues, groups and accounts are positions in the settings, and the
/// user is the job's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Queue(usize),
    UserInQueue(usize),
    GroupInQueue(usize, usize),
    Account(AccountId),
    UserInAccount(AccountId),
    User,
    Budget(AccountId),
    /// What no account is guaranteed, which is all that jobs can have that may not be ended.
    Unguaranteed,
    /// An account that the settings do not have, which may hold nothing.
    UnknownAccount,
}

impl Holder {
    pub fn is_per_user(self) -> bool {
        matches!(self, Self::UserInQueue(_) | Self::UserInAccount(_) | Self::User)
    }

    fn key(self, shape: &Shape) -> &str {
        if self.is_per_user() { &shape.user } else { "" }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Scope {
    pub limits: Amounts,
    /// By [`Holder::key`].
    held: BTreeMap<String, Holding>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct AccountUse {
    /// The part of what the account holds that is being given up.
    pub leaving: Holding,
    pub commitments: Commitments,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Holdings {
    pub scopes: BTreeMap<Holder, Scope>,
    pub accounts: Vec<AccountUse>,
    /// What the jobs that may not be ended hold, by their own account.
    pub pinned: BTreeMap<Option<AccountId>, Holding>,
    /// The number of members that each parallel job has.
    pub members: BTreeMap<AttemptId, u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Plus,
    Minus,
}

impl Sign {
    pub(super) fn apply<T: std::ops::AddAssign<U> + std::ops::SubAssign<U>, U>(
        self,
        sum: &mut T,
        change: U,
    ) {
        match self {
            Self::Plus => *sum += change,
            Self::Minus => *sum -= change,
        }
    }
}

static NOTHING: std::sync::LazyLock<Holding> = std::sync::LazyLock::new(Holding::default);

impl Holdings {
    fn new(conf: &ClusterConf) -> Self {
        let with_jobs = |limits: &Amounts, most: Option<u32>| {
            let jobs = most.map(|most| (Measure::Jobs, most.into()));
            Amounts(limits.0.iter().cloned().chain(jobs).collect())
        };
        let mut limits = vec![(Holder::User, conf.max_per_user.clone())];
        for (position, queue) in conf.queues.iter().enumerate() {
            limits.push((Holder::Queue(position), with_jobs(&queue.max, queue.max_running)));
            limits.push((
                Holder::UserInQueue(position),
                with_jobs(&queue.max_per_user, queue.max_running_per_user),
            ));
            for group in 0..conf.user_groups.len() {
                limits.push((
                    Holder::GroupInQueue(position, group),
                    with_jobs(&Amounts::default(), queue.max_running_per_group),
                ));
            }
        }
        for (id, account) in conf.accounts.iter().enumerate() {
            limits.push((Holder::Account(id), account.max.clone()));
            limits.push((Holder::UserInAccount(id), account.max_per_user.clone()));
        }
        limits
            .retain(|(holder, limits)| !limits.is_empty() || matches!(holder, Holder::Account(_)));
        let scopes = limits
            .into_iter()
            .map(|(holder, limits)| (holder, Scope { limits, held: BTreeMap::new() }));
        Self {
            scopes: scopes.collect(),
            accounts: vec![AccountUse::default(); conf.accounts.len()],
            ..Self::default()
        }
    }
}

fn holders<'a>(
    conf: &'a ClusterConf,
    tree: &'a AccountTree,
    shape: &'a Shape,
) -> impl Iterator<Item = Holder> {
    let in_queue = move |queue: usize| {
        let counted = if conf.queues[queue].max_running_per_group.is_some() {
            &conf.user_groups[..]
        } else {
            &[]
        };
        let groups = counted.iter().enumerate().filter(|(_, group)| group.contains(&shape.user));
        let groups = groups.map(move |(group, _)| Holder::GroupInQueue(queue, group));
        [Holder::UserInQueue(queue), Holder::Queue(queue)].into_iter().chain(groups)
    };
    let queue = conf.queues.iter().position(|queue| queue.name == shape.queue);
    let accounts = tree
        .path(shape.account_in(tree))
        .flat_map(|id| [Holder::UserInAccount(id), Holder::Account(id)]);
    [Holder::User].into_iter().chain(accounts).chain(queue.into_iter().flat_map(in_queue))
}

impl Allocations {
    /// Whose sums an element of this shape counts in, roughly from the narrowest to the widest.
    pub fn holders_of<'a>(&'a self, shape: &'a Shape) -> impl Iterator<Item = Holder> {
        holders(&self.conf, &self.accounts, shape)
    }

    /// The shape's account, and those above it.
    pub fn accounts_of<'a>(
        &'a self,
        shape: &Shape,
    ) -> impl Iterator<Item = AccountId> + Clone + use<'a> {
        self.accounts.path(shape.account_in(&self.accounts))
    }

    pub fn has_limits(&self) -> bool {
        !self.holdings.scopes.is_empty()
    }

    pub(super) fn held_by(&self, holder: Holder, shape: &Shape) -> &Holding {
        self.held_under(holder, holder.key(shape))
    }

    pub fn held_by_account(&self, id: AccountId) -> &Holding {
        self.held_under(Holder::Account(id), "")
    }

    fn held_under(&self, holder: Holder, key: &str) -> &Holding {
        self.holdings.scopes.get(&holder).and_then(|scope| scope.held.get(key)).unwrap_or(&NOTHING)
    }

    /// What one allocation counts for. That includes what it has lent, which it may get back at any time.
    pub fn holding_of(&self, host: HostId, allocation: &Allocation) -> Holding {
        let mut holding =
            Holding::of_member(&allocation.shape, &allocation.grant, &self.hosts[host].offer);
        if !allocation.attempt.is_member() {
            holding += &Holding::of_job(&allocation.shape);
        }
        holding
    }

    /// Counts a holding against the shape's limits, or out again.
    pub fn count_against_limits(&mut self, shape: &Shape, holding: &Holding, sign: Sign) {
        for holder in holders(&self.conf, &self.accounts, shape) {
            let Some(Scope { held, .. }) = self.holdings.scopes.get_mut(&holder) else { continue };
            let key = holder.key(shape);
            let Some(sum) = held.get_mut(key) else {
                held.insert(key.into(), holding.clone());
                continue;
            };
            sign.apply(sum, holding);
            if *sum == *NOTHING {
                held.remove(key);
            }
        }
    }

    pub(super) fn count(&mut self, host: HostId, allocation: &Allocation, sign: Sign) {
        if !self.has_limits() {
            return;
        }
        let (shape, mut holding) = (&*allocation.shape, self.holding_of(host, allocation));
        let account = shape.account_in(&self.accounts);
        for id in self.accounts.path(account) {
            let own = &mut self.holdings.accounts[id];
            if allocation.is_leaving() {
                sign.apply(&mut own.leaving, &holding);
            }
            if let Some(spent) = self.spent.get(&self.conf.accounts[id].name) {
                own.commitments.count(allocation, &holding.resources, spent.since, sign);
            }
        }
        if allocation.attempt.is_member() {
            let whole = allocation.attempt.whole();
            let members = self.holdings.members.entry(whole).or_default();
            sign.apply(members, 1);
            // A parallel job counts from its first member's allocation to its last member's release.
            if *members == u32::from(sign == Sign::Plus) {
                holding += &Holding::of_job(shape);
            }
            if *members == 0 {
                self.holdings.members.remove(&whole);
            }
        }
        if !shape.may_be_ended() {
            let pinned = self.holdings.pinned.entry(account).or_default();
            sign.apply(pinned, &holding);
            if *pinned == *NOTHING {
                self.holdings.pinned.remove(&account);
            }
        }
        self.count_against_limits(shape, &holding, sign);
    }

    pub(super) fn count_allocations_on(&mut self, id: HostId, sign: Sign) {
        let allocations = std::mem::take(&mut self.hosts[id].allocations);
        for allocation in allocations.values() {
            self.count(id, allocation, sign);
        }
        self.hosts[id].allocations = allocations;
    }

    /// Counts a host in or out. What its allocations count for depends on its offer.
    pub(super) fn count_host(&mut self, id: HostId, sign: Sign) {
        let (all, state) = (Holding::of_host(&self.hosts[id].offer), self.hosts[id].state);
        if state != HostState::Gone {
            sign.apply(&mut self.installed, &all);
        }
        if state == HostState::Ok {
            sign.apply(&mut self.open, &all);
        }
        self.count_allocations_on(id, sign);
    }

    pub(super) fn recount_holdings(&mut self) {
        self.holdings = Holdings::new(&self.conf);
        for id in 0..self.hosts.len() {
            self.count_allocations_on(id, Sign::Plus);
        }
    }

    /// How much of a measure these hosts have. A shared resource is in its pools instead.
    pub(super) fn capacity(&self, hosts: &Holding, measure: &Measure) -> u64 {
        match measure {
            Measure::Jobs => u64::MAX,
            Measure::Named(name) if self.is_shared(name) => {
                let pools = self.conf.resources.iter().filter(|pool| pool.name == *name);
                pools.fold(0, |sum, pool| sum.saturating_add(pool.count))
            }
            _ => hosts.amount(measure),
        }
    }

    /// What a holding counts for in fair share. Without weights, that is as many CPUs as would be the same
    /// fraction of the cluster as its largest fraction of any resource.
    pub fn weight_of(&self, holding: &Holding) -> f64 {
        let weights = &self.conf.fair_share.weights;
        if !weights.0.is_empty() {
            return weights.sum(holding);
        }
        let fraction = |measure: Measure| match self.capacity(&self.installed, &measure) {
            0 => 0.0,
            all => holding.amount(&measure) as f64 / all as f64,
        };
        let named = holding.resources.named.iter().map(|(name, _)| Measure::Named(name.clone()));
        let largest = [Measure::Mem, Measure::Gpus]
            .into_iter()
            .chain(named)
            .map(fraction)
            .fold(0.0, f64::max);
        (largest * f64::from(self.installed.resources.cpus)).max(holding.resources.cpus.into())
    }
}
