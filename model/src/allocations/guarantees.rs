//! What accounts are guaranteed, and who is borrowing it.

use std::collections::BTreeMap;

use super::{Allocations, Breach, Holder};
use crate::account::{AccountId, Holding, Measure};
use crate::shape::Shape;

/// What the victims that have been chosen so far would take from each account.
pub type Losses = BTreeMap<AccountId, Holding>;

impl Allocations {
    /// The entries of the account's guarantee by which a job with this holding is judged, each with the job's own
    /// amount last. There are none if the guarantee is not for such a job.
    ///
    /// GPUs, and resources that any account is guaranteed, are covered only by entries that name them. A guarantee of
    /// CPUs would otherwise hold any number of another account's GPUs. Such a job brings along its CPUs and memory, so
    /// the account's other jobs cannot make the guarantee void by using those up.
    fn terms_for<'a>(
        &'a self,
        id: AccountId,
        holding: &'a Holding,
    ) -> impl Iterator<Item = (&'a Measure, u64, u64)> {
        let own = move || self.conf.accounts[id].guaranteed.concerning(holding);
        let has_gpus = holding.amount(&Measure::Gpus) > 0;
        let mut named = self
            .guaranteed_measures
            .iter()
            .filter(|it| matches!(it, Measure::Named(_)) && holding.amount(it) > 0);
        let brings_along = has_gpus || named.clone().next().is_some();
        let is_covered = (!has_gpus || own().any(|(measure, ..)| measure.counts_gpus()))
            && named.all(|needed| own().any(|(measure, ..)| measure == needed));
        own().filter(move |(measure, ..)| {
            is_covered && !(brings_along && matches!(measure, Measure::Cpus | Measure::Mem))
        })
    }

    /// Whether the account's guarantee is for a job that holds `more`, and the account would stay within it.
    pub fn guarantees(&self, id: AccountId, more: &Holding) -> bool {
        let mut terms = self.terms_for(id, more).peekable();
        terms.peek().is_some()
            && terms.all(|(measure, most, needs)| {
                self.held_by_account(id).amount(measure).saturating_add(needs) <= most
            })
    }

    /// Like [`Self::guarantees`] for the least that a job holds, before the model of its GPUs is known.
    pub fn may_guarantee(&self, id: AccountId, least: &Holding) -> bool {
        let with_model = |(measure, _): &(Measure, u64)| match measure {
            Measure::GpuModel(model) if least.gpus_by_model.is_empty() => {
                self.guarantees(id, &least.clone().with_gpus_of(model))
            }
            _ => false,
        };
        self.guarantees(id, least) || self.conf.accounts[id].guaranteed.0.iter().any(with_model)
    }

    /// Whether a running job is within a guarantee that holds against the job that wants its place. An account's
    /// guarantee does not hold against its own jobs.
    pub fn is_protected(
        &self,
        (shape, holding): (&Shape, &Holding),
        against: &Shape,
        losses: &Losses,
    ) -> bool {
        // A member of a parallel job is also judged by what its job holds only once.
        let mut holding = holding.clone();
        holding += &Holding::of_job(shape);
        let is_within = |id: AccountId| {
            let (held, leaving) = (self.held_by_account(id), &self.holdings.accounts[id].leaving);
            let staying = |measure| {
                let lost = losses.get(&id).map_or(0, |lost| lost.amount(measure));
                held.amount(measure).saturating_sub(leaving.amount(measure) + lost)
            };
            let mut terms = self.terms_for(id, &holding).peekable();
            terms.peek().is_some() && terms.all(|(measure, most, _)| staying(measure) <= most)
        };
        let mut foreign =
            self.accounts_of(shape).filter(|&id| self.accounts_of(against).all(|own| own != id));
        foreign.any(is_within)
    }

    /// A job that may not be ended must leave every guarantee possible to meet.
    pub(super) fn borrowing_breach(&self, shape: &Shape, more: &Holding) -> Option<Breach> {
        if shape.may_be_ended() {
            return None;
        }
        let account = shape.account_in(&self.accounts);
        self.guaranteed_measures.iter().find_map(|measure| {
            let (needs, limit) = (more.amount(measure), self.capacity(&self.open, measure));
            let after = (needs > 0).then(|| self.spoken_for(measure, (account, needs)))?;
            let held = (after > limit).then(|| self.spoken_for(measure, (account, 0)))?;
            (after > held).then(|| Breach {
                holder: Holder::Unguaranteed,
                measure: measure.clone(),
                limit,
                held,
                needs,
            })
        })
    }

    /// How much is guaranteed or held by jobs that may not be ended, with so much more of those in one account.
    fn spoken_for(&self, measure: &Measure, more: (Option<AccountId>, u64)) -> u64 {
        let (accounts, root) = (&self.conf.accounts, self.conf.accounts.len());
        let mut sums = vec![0_u64; root + 1];
        let pinned =
            self.holdings.pinned.iter().map(|(account, held)| (*account, held.amount(measure)));
        for (account, amount) in pinned.chain([more]) {
            let sum = &mut sums[account.unwrap_or(root)];
            *sum = sum.saturating_add(amount);
        }
        for &id in &self.deepest_accounts_first {
            let own = sums[id].max(accounts[id].guaranteed.get(measure).unwrap_or(0));
            let sum = &mut sums[self.accounts.parent(id).unwrap_or(root)];
            *sum = sum.saturating_add(own);
        }
        sums[root]
    }

    pub(super) fn index_guarantees(&mut self) {
        let guaranteed = self.conf.accounts.iter().flat_map(|account| &account.guaranteed.0);
        self.guaranteed_measures = guaranteed.map(|(measure, _)| measure.clone()).collect();
        self.deepest_accounts_first = (0..self.conf.accounts.len()).collect();
        self.deepest_accounts_first
            .sort_by_cached_key(|&id| std::cmp::Reverse(self.accounts.path(Some(id)).count()));
    }
}
