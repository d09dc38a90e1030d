//! The limits on what users, accounts and queues hold at once.

use std::time::Duration;

use super::{Allocations, Holder, Host};
use crate::account::{Holding, Measure};
use crate::job::{Explanation, Fact, Reason};
use crate::resources::Used;
use crate::shape::Shape;
use crate::text::printable;
use crate::units::Hours;
use crate::{AttemptId, Timestamp};

/// A limit that a job would exceed. The amounts of a budget are in milliseconds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Breach {
    pub holder: Holder,
    pub measure: Measure,
    pub limit: u64,
    pub held: u64,
    pub needs: u64,
}

impl Breach {
    /// Whether the job would exceed the limit all by itself.
    pub fn is_lasting(&self) -> bool {
        self.holder != Holder::Unguaranteed && self.needs > self.limit
    }

    pub fn excess(&self) -> u64 {
        self.held.saturating_add(self.needs).saturating_sub(self.limit)
    }
}

impl Allocations {
    /// Each limit that counts something of `more`, whether that would exceed it or not.
    fn limits_on<'a>(
        &'a self,
        shape: &'a Shape,
        more: &'a Holding,
    ) -> impl Iterator<Item = (Holder, &'a Measure, [u64; 3])> {
        let scopes = self
            .holders_of(shape)
            .filter_map(|holder| Some((holder, self.holdings.scopes.get(&holder)?)));
        scopes.flat_map(move |(holder, scope)| {
            scope.limits.concerning(more).map(move |(measure, limit, needs)| {
                (holder, measure, [limit, self.held_by(holder, shape).amount(measure), needs])
            })
        })
    }

    /// The limits on amounts that would be exceeded if jobs of this shape held `more`.
    pub fn breaches<'a>(
        &'a self,
        shape: &'a Shape,
        more: &'a Holding,
    ) -> impl Iterator<Item = Breach> {
        let exceeded = self
            .limits_on(shape, more)
            .filter(|(.., [limit, held, needs])| held.saturating_add(*needs) > *limit);
        exceeded.map(|(holder, measure, [limit, held, needs])| Breach {
            holder,
            measure: measure.clone(),
            limit,
            held,
            needs,
        })
    }

    /// The first rule against giving a job of this shape `more`, for all of its time limit.
    pub fn breach(&self, shape: &Shape, more: &Holding, now: Timestamp) -> Option<Breach> {
        if !self.has_limits() {
            return None;
        }
        self.all_breaches(shape, more, now).next()
    }

    pub fn all_breaches<'a>(
        &'a self,
        shape: &'a Shape,
        more: &'a Holding,
        now: Timestamp,
    ) -> impl Iterator<Item = Breach> {
        let borrowing = std::iter::once_with(|| self.borrowing_breach(shape, more)).flatten();
        let unknown = self.has_unknown_account(shape).then_some(Breach {
            holder: Holder::UnknownAccount,
            measure: Measure::Jobs,
            limit: 0,
            held: 0,
            needs: 1,
        });
        let of_amounts = unknown.into_iter().chain(self.breaches(shape, more));
        of_amounts.chain(self.budget_breaches(shape, more, now)).chain(borrowing)
    }

    /// Removing or renaming an account must not free its waiting jobs of all limits.
    fn has_unknown_account(&self, shape: &Shape) -> bool {
        !self.accounts.is_empty()
            && shape.account.is_some()
            && shape.account_in(&self.accounts).is_none()
    }

    /// A limit that the shape could not keep even if nothing else ran.
    pub fn lasting_breach(&self, shape: &Shape, now: Timestamp) -> Option<Breach> {
        let least = Holding::least_of(shape);
        self.breaches(shape, &least)
            .chain(self.budget_breaches(shape, &least, now))
            .find(Breach::is_lasting)
    }

    /// How many more elements of this shape the limits and budgets allow.
    pub fn room_within_limits(&self, shape: &Shape, now: Timestamp) -> u64 {
        if self.has_unknown_account(shape) {
            return 0;
        }
        let least = Holding::least_of(shape);
        let rooms = self
            .limits_on(shape, &least)
            .map(|(.., [limit, held, needs])| limit.saturating_sub(held) / needs);
        rooms.chain(self.rooms_within_budgets(shape, &least, now)).min().unwrap_or(u64::MAX)
    }

    /// Whether an element may take over the slot of another of its shape without any check. That changes no
    /// sum, but would keep up one that is above a limit which has been lowered.
    pub(super) fn limits_allow_takeover(&self, shape: &Shape, now: Timestamp) -> bool {
        let least = Holding::least_of(shape);
        self.limits_on(shape, &least).all(|(.., [limit, held, needs])| held.max(needs) <= limit)
            && self.budget_breaches(shape, &least, now).next().is_none()
            && !self.has_unknown_account(shape)
    }

    /// What a new element would count for with these numbers of tasks on these hosts, once there is room.
    pub fn holding_on<'h>(
        &self,
        shape: &Shape,
        shares: impl IntoIterator<Item = (&'h Host, u32)>,
    ) -> Holding {
        let mut sum = Holding::of_job(shape);
        for (host, tasks) in shares {
            let Ok(request) = self.request_on(shape, host) else { continue };
            let has_room = self.room(&request, host, &host.used) >= tasks;
            let used = if has_room { &host.used } else { &Used::default() };
            sum += &Holding::of_member(
                shape,
                &used.next_grant(&*host.offer, &request, tasks),
                &host.offer,
            );
        }
        sum
    }

    /// How many members a parallel job has, as long as any limit is set.
    pub fn members_of(&self, whole: AttemptId) -> u32 {
        self.holdings.members.get(&whole).copied().unwrap_or(0)
    }

    /// The breach in words that follow "it", and as facts.
    pub fn explain_breach(&self, shape: &Shape, breach: &Breach) -> Explanation {
        let Breach { holder, ref measure, limit, held, needs } = *breach;
        let (conf, user, queue) = (&self.conf, &shape.user, &shape.queue);
        let account =
            shape.account.as_ref().map(|name| printable(name).to_string()).unwrap_or_default();
        let (scope, name, place) = match holder {
            Holder::UnknownAccount => ("account", &account, String::new()),
            Holder::Queue(_) => ("queue", queue, String::new()),
            Holder::UserInQueue(_) => ("user", user, format!(" in queue {queue}")),
            Holder::GroupInQueue(_, group) => {
                ("group", &conf.user_groups[group].name, format!(" in queue {queue}"))
            }
            Holder::Account(id) | Holder::Budget(id) => {
                ("account", &conf.accounts[id].name, String::new())
            }
            Holder::UserInAccount(id) => {
                ("user", user, format!(" in account {}", conf.accounts[id].name))
            }
            Holder::User | Holder::Unguaranteed => ("user", user, String::new()),
        };
        let (wanted, most, taken) =
            (measure.describe(needs), measure.number(limit), measure.number(held));
        let mut expected_start = None;
        let (code, text) = match holder {
            Holder::Queue(_) if *measure == Measure::Jobs => (
                "running_limit",
                format!("is in queue {queue}, which runs at most {limit} at a time"),
            ),
            Holder::UserInQueue(_) | Holder::GroupInQueue(..) if *measure == Measure::Jobs => (
                "running_limit",
                format!(
                    "is in queue {queue}, which runs at most {limit} at a time for {scope} {name}"
                ),
            ),
            Holder::Budget(_) => {
                let hours = |millis| Hours(Duration::from_millis(millis));
                let unit = if measure.counts_gpus() { "GPU hours" } else { "CPU hours" };
                let wanted = shape
                    .time_limit
                    .map_or(unit.into(), |_| format!("{} {unit} for its time limit", hours(needs)));
                let (left, all) = (hours(limit.saturating_sub(held)), hours(limit));
                let until = self.spent.get(name).map_or(Timestamp::NEVER, |spent| spent.until);
                expected_start = Some(until).filter(|_| !breach.is_lasting());
                let budget = match expected_start {
                    Some(until) => format!("has {left} of its {all} left until {until:.0}"),
                    None => format!("has a budget of {all}"),
                };
                ("budget", format!("needs {wanted}, and account {name} {budget}"))
            }
            Holder::UnknownAccount => (
                "unknown_account",
                format!(
                    "is in account {name}, which does not exist; `xcectl update --account` moves it"
                ),
            ),
            Holder::Unguaranteed => (
                "cannot_borrow",
                format!(
                    "needs {wanted} and cannot be requeued, but {taken} of the cluster's {most} are guaranteed or held by such jobs; --preemptible lets it borrow"
                ),
            ),
            _ if breach.is_lasting() => (
                "limit",
                format!("needs {wanted}, and {scope} {name} may hold at most {most}{place}"),
            ),
            _ => (
                "limit",
                format!(
                    "needs {wanted}, and {scope} {name} holds {taken} of at most {most}{place}"
                ),
            ),
        };
        let texts = [
            ("queue", queue.clone()),
            ("scope", scope.into()),
            ("name", name.clone()),
            ("resource", measure.to_string()),
        ];
        let numbers = [("limit", limit), ("held", held), ("needs", needs)];
        let facts = texts.map(|(key, text)| (key.into(), Fact::Text(text))).into_iter();
        let facts = facts.chain(numbers.map(|(key, number)| (key.into(), Fact::Number(number))));
        Explanation { reason: Reason::new(code, text), facts: facts.collect(), expected_start }
    }
}
