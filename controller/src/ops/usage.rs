//! Who has used what over a period.
//!
//! Whole days come from the ledger. The days at the period's edges come from their attempts, unless history has
//! dropped some of those. The pages of the ledger come first, and then those of the attempts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use xce_model::fault::Fault;
use xce_model::job::AttemptInfo;
use xce_model::limits::PAGE_ROWS;
use xce_model::metrics::{UsageKey, UsageQuery, UsageTotals};
use xce_model::{BString, JobId, JobRef, Timestamp};
use xce_protocol::message::Reply;

use super::Context;
use crate::billing::{self, DayUse, Period, Run};
use crate::commit::Clock;
use crate::shared::internal;
use crate::state::{Actor, Job, Snapshot};
use crate::store::HistoryReader;

/// A page ends after about this many attempts, or entries of the ledger.
const PAGE_RECORDS: usize = 20_000;

/// One page of an answer, as it is being summed up.
struct Page<'a> {
    query: &'a UsageQuery,
    period: Period,
    reader: &'a Actor,
    /// The accounts of the settings, which are no secret.
    accounts: BTreeSet<&'a [u8]>,
    trimmed_until: BTreeMap<String, Timestamp>,
    sums: BTreeMap<UsageKey, UsageTotals>,
}

/// The state in memory at one moment.
struct Present {
    state: Snapshot,
    now: Timestamp,
}

impl Present {
    /// Visits each day's part of the running attempts of these elements, unless history has since seen them end.
    fn running(
        &self,
        history: HistoryReader,
        (job, indexes): (&Job, RangeInclusive<u32>),
        period: &Period,
        mut each: impl FnMut(&AttemptInfo, DayUse),
    ) -> anyhow::Result<()> {
        let now = self.now;
        for (id, attempt) in job
            .attempts()
            .filter(|(id, attempt)| indexes.contains(&id.index) && !attempt.is_prefetched())
        {
            if history.has_attempt(id)? {
                continue;
            }
            let paused = now.since(attempt.since).saturating_sub(attempt.elapsed(now));
            let attempt = &attempt.billed_info(job.reference(id.index).index, &self.state.hosts);
            Run { attempt, paused, now }.by_day(period).for_each(|part| each(attempt, part));
        }
        Ok(())
    }
}

impl Context<'_> {
    pub(super) fn usage(&self, query: &UsageQuery) -> Result<Reply, Fault> {
        let present = {
            let live = self.shared.live.read();
            Present { state: live.state.snapshot(), now: live.now(Clock::read()) }
        };
        self.shared.history.bill_old_attempts(&present.state.jobs).map_err(internal)?;
        let (period, reader) = (query.since..query.until, self.actor()?);
        let accounts = present
            .state
            .cluster
            .conf()
            .accounts
            .iter()
            .map(|account| account.name.as_bytes())
            .collect();
        let mut page = Page {
            query,
            period,
            reader,
            accounts,
            trimmed_until: BTreeMap::new(),
            sums: BTreeMap::new(),
        };
        let (next_day, next) = self.shared.read_history(|history| {
            let _transaction = history.begin()?;
            page.trimmed_until = history.trimmed_until()?;
            match query.from {
                None => page.add_days(history, &present),
                Some(from) => Ok((None, page.add_attempts(history, &present, from)?)),
            }
        })?;
        let rows = page.sums.into_iter().filter(|(_, totals)| *totals != UsageTotals::default());
        Ok(Reply::Usage { rows: rows.collect(), next, next_day })
    }
}

impl Page<'_> {
    fn covers(&self, day: u32) -> bool {
        self.period.start <= Timestamp::start_of_day(day)
            && Timestamp::start_of_day(day + 1) <= self.period.end
    }

    fn is_from_ledger(&self, day: u32, user: &str) -> bool {
        let first_needed = Timestamp::start_of_day(day).max(self.period.start);
        let has_gaps = || self.trimmed_until.get(user).is_some_and(|&until| until >= first_needed);
        !self.query.by_job && (self.covers(day) || has_gaps())
    }

    /// The highest id of a job with an ended attempt that this answer needs.
    fn last_job_needed(&self, history: HistoryReader) -> anyhow::Result<Option<JobId>> {
        if self.query.by_job {
            return Ok(Some(JobId(u64::MAX)));
        }
        let edges =
            [self.period.start, self.period.end - Duration::from_micros(1)].map(Timestamp::day);
        let mut last = None;
        for day in edges.into_iter().filter(|&day| !self.covers(day)) {
            last = last.max(history.last_job_on(day)?);
        }
        Ok(last)
    }

    fn add(
        &mut self,
        (user, queue, account): (&str, &str, Option<&BString>),
        job: Option<JobId>,
        day: u32,
        totals: UsageTotals,
    ) {
        let is_visible = |name: &&BString| {
            self.reader.admin || self.reader.user == user || self.accounts.contains(name.as_slice())
        };
        let key = UsageKey {
            user: user.into(),
            queue: queue.into(),
            account: account.filter(|name| !name.is_empty()).filter(is_visible).cloned(),
            job: job.filter(|_| self.query.by_job),
            day: self.query.by_day.then_some(day),
        };
        *self.sums.entry(key).or_default() += totals;
    }

    fn add_use(&mut self, job: &Job, attempt: &AttemptInfo, DayUse { day, totals, .. }: DayUse) {
        self.add((&job.user, &attempt.queue, attempt.account.as_ref()), Some(job.id), day, totals);
    }

    /// Returns the day at which the next page starts, or else the element.
    fn add_days(
        &mut self,
        history: HistoryReader,
        present: &Present,
    ) -> anyhow::Result<(Option<u32>, Option<JobRef>)> {
        let period = self.period.clone();
        let first = self.query.from_day.max(period.start.day());
        let (mut seen, mut today, mut next_day) = (0, first, None);
        history.ledger((first, period.end.day()), |key, entry| {
            if std::mem::replace(&mut today, key.day) != key.day && seen >= PAGE_RECORDS {
                next_day = Some(key.day);
                return ControlFlow::Break(());
            }
            seen += 1;
            if self.is_from_ledger(key.day, &key.user) {
                self.add(
                    (&key.user, &key.queue, Some(&key.account)),
                    None,
                    key.day,
                    entry.within(key.day, &period),
                );
            }
            ControlFlow::Continue(())
        })?;
        let mut needs_attempts = self.last_job_needed(history)?.is_some();
        for job in present.state.jobs.by_id().values() {
            present.running(history, (job, 0..=u32::MAX), &period, |attempt, part| {
                if !self.is_from_ledger(part.day, &job.user) {
                    needs_attempts = true;
                } else if (first..next_day.unwrap_or(u32::MAX)).contains(&part.day) {
                    self.add_use(job, attempt, part);
                }
            })?;
        }
        Ok((next_day, (next_day.is_none() && needs_attempts).then_some(JobId(0).into())))
    }

    /// Returns the element at which the next page starts.
    fn add_attempts(
        &mut self,
        history: HistoryReader,
        present: &Present,
        from: JobRef,
    ) -> anyhow::Result<Option<JobRef>> {
        let (period, last_needed) = (self.period.clone(), self.last_job_needed(history)?);
        // Each source gives one job more than a page, which is where the next page starts.
        let limit = PAGE_ROWS as usize + 1;
        let archived =
            history.jobs_ended_since(period.start, Some(from.job).filter(|id| id.0 > 0), limit)?;
        let archived = archived.into_iter().filter(|job| Some(job.id) <= last_needed);
        let in_memory = present
            .state
            .jobs
            .by_id()
            .range(from.job..)
            .map(|(_, job)| job)
            .filter(|job| job.progress().is_some());
        let jobs: BTreeMap<JobId, Arc<Job>> =
            archived.chain(in_memory.take(limit).cloned()).map(|job| (job.id, job)).collect();

        let mut seen = 0;
        for job in jobs.values().take(limit - 1) {
            let first = from.index.filter(|_| job.id == from.job).unwrap_or(0);
            let end = history.element_after(job.id, first, PAGE_RECORDS.saturating_sub(seen))?;
            let last = end.map_or(u32::MAX, |end| end - 1);
            let mut add = |attempt: &AttemptInfo, part: DayUse| {
                if !self.is_from_ledger(part.day, &job.user) {
                    self.add_use(job, attempt, part);
                }
            };
            for mut row in history.attempts_in(job.id, first..=last)? {
                billing::complete(&mut row, job);
                billing::row_by_day(&row, &period, |part| add(&row, part));
                seen += 1;
            }
            present.running(history, (job, first..=last), &period, add)?;
            if let Some(end) = end {
                return Ok(Some(JobRef::element(job.id, end)));
            }
            if seen >= PAGE_RECORDS {
                return Ok(Some(JobId(job.id.0 + 1).into()));
            }
        }
        Ok(jobs.keys().nth(limit - 1).map(|&id| id.into()))
    }
}
