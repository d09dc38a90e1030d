//! The totals by day, user, queue and account. They are written with the attempts that they sum up, and are never
//! trimmed.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Context;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};
use xce_model::job::AttemptInfo;
use xce_model::metrics::UsageTotals;
use xce_model::{AttemptId, BString, JobId, Timestamp};

use super::{History, HistoryReader};
use crate::billing::{self, ALWAYS, DayUse, Period};
use crate::state::{Job, JobTable};
use crate::store::{seal, unseal};

/// `trimmed` has the latest end among each user's jobs that have been dropped. `unbilled` exists only until the
/// attempts of format 1 have been added.
pub const LEDGER_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS ledger (
        day INTEGER, user TEXT, queue TEXT, account BLOB, last_job INTEGER, record BLOB,
        PRIMARY KEY (day, user, queue, account)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS trimmed (user TEXT PRIMARY KEY, until INTEGER);";

/// Accounts can be free labels, of which one user could otherwise store any number for ever.
const ROWS_PER_USER_AND_DAY: u32 = 1000;
const FURTHER_ACCOUNTS: &str = "(others)";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LedgerKey {
    pub day: u32,
    pub user: String,
    pub queue: String,
    /// Empty if there is none.
    pub account: BString,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LedgerEntry {
    /// The count of attempts is of those that began on this day.
    totals: UsageTotals,
    /// The attempts that were already running when the day began.
    carried: u64,
    /// When the day's use began and ended.
    first: Timestamp,
    last: Timestamp,
}

impl LedgerEntry {
    fn add(&mut self, more: Self) {
        self.totals += more.totals;
        self.carried += more.carried;
        (self.first, self.last) = (self.first.min(more.first), self.last.max(more.last));
    }

    /// The part that lies in the period, as if the day's use had been even from its beginning to its end.
    pub fn within(&self, day: u32, period: &Period) -> UsageTotals {
        if self.last < period.start || self.first >= period.end {
            return UsageTotals::default();
        }
        let (whole, part) = (
            self.last.since(self.first),
            self.last.min(period.end).since(self.first.max(period.start)),
        );
        let mut totals = if part == whole {
            self.totals
        } else {
            self.totals.times(part.div_duration_f64(whole))
        };
        if day == period.start.day() {
            totals.attempts += self.carried;
        }
        totals
    }
}

/// What some attempts add to the ledger, with the highest job id behind each entry.
#[derive(Default)]
pub(super) struct Postings(BTreeMap<LedgerKey, (LedgerEntry, JobId)>);

impl Postings {
    pub fn add(&mut self, user: &str, job: JobId, attempt: &AttemptInfo) {
        let (queue, account) = (attempt.queue.clone(), attempt.account.clone().unwrap_or_default());
        let mut key = LedgerKey { day: 0, user: user.into(), queue, account };
        billing::row_by_day(attempt, &ALWAYS, |DayUse { day, span, totals }| {
            let more = LedgerEntry {
                totals,
                carried: 1 - totals.attempts,
                first: span.start,
                last: span.end,
            };
            key.day = day;
            match self.0.get_mut(&key) {
                Some((entry, last_job)) => {
                    entry.add(more);
                    *last_job = job.max(*last_job);
                }
                None => {
                    self.0.insert(key.clone(), (more, job));
                }
            }
        });
    }

    pub fn write(self, database: &Connection) -> rusqlite::Result<()> {
        let mut find = database.prepare_cached("SELECT record, last_job FROM ledger WHERE day = ? AND user = ? AND queue = ? AND account = ?")?;
        let mut count =
            database.prepare_cached("SELECT count(*) FROM ledger WHERE day = ? AND user = ?")?;
        let mut replace =
            database.prepare_cached("REPLACE INTO ledger VALUES (?, ?, ?, ?, ?, ?)")?;
        for (LedgerKey { day, user, queue, account }, (mut entry, job)) in self.0 {
            let mut read = |account: &[u8]| {
                find.query_row(params![day, user, queue, account], |row| {
                    <(Vec<u8>, u64)>::try_from(row)
                })
                .optional()
            };
            let (mut account, mut old) = (account.as_slice(), read(&account)?);
            if old.is_none()
                && count.query_row(params![day, user], |row| row.get::<_, u32>(0))?
                    >= ROWS_PER_USER_AND_DAY
            {
                account = FURTHER_ACCOUNTS.as_bytes();
                old = read(account)?;
            }
            let (record, last_job) = old.unzip();
            match record.map(|record| unseal(&record)) {
                Some(Ok(old)) => entry.add(old),
                // History must go on, or the controller would stop.
                Some(Err(error)) => {
                    tracing::error!("a day's totals of {user} are damaged, and begin anew: {error}")
                }
                None => {}
            }
            replace.execute(params![
                day,
                user,
                queue,
                account,
                job.0.max(last_job.unwrap_or(0)),
                seal(&entry)
            ])?;
        }
        Ok(())
    }
}

impl History {
    /// Adds the attempts of format 1 to the ledger, unless that is done. Those rows do not name their user, so
    /// this needs the jobs that are still in memory.
    pub fn bill_old_attempts(&self, in_memory: &JobTable) -> anyhow::Result<()> {
        if !self.writer.lock().table_exists(None, "unbilled")? {
            return Ok(());
        }
        self.flush()?;
        let mut writer = self.writer.lock();
        let mut bill = || {
            let transaction = writer.transaction()?;
            if transaction.table_exists(None, "unbilled")? {
                old_postings(&transaction, in_memory)?.write(&transaction)?;
                transaction.execute_batch("DROP TABLE unbilled")?;
            }
            anyhow::Ok(transaction.commit()?)
        };
        bill().with_context(|| format!("cannot sum up the attempts in {}", self.path.display()))
    }
}

/// A damaged row is left out, as it must not keep the others from being billed.
fn old_postings(database: &Connection, in_memory: &JobTable) -> anyhow::Result<Postings> {
    let (mut postings, mut owner) = (Postings::default(), None::<Arc<Job>>);
    let mut statement = database.prepare("SELECT job, record FROM attempts ORDER BY job")?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        let id = JobId(row.get(0)?);
        if owner.as_ref().is_none_or(|job| job.id != id) {
            owner = in_memory
                .by_id()
                .get(&id)
                .cloned()
                .or_else(|| HistoryReader(database).job(id).ok()?);
        }
        if let (Some(job), Ok(mut attempt)) =
            (&owner, unseal::<AttemptInfo>(row.get_ref(1)?.as_blob()?))
            && attempt.queue.is_empty()
        {
            billing::complete(&mut attempt, job);
            postings.add(&job.user, id, &attempt);
        }
    }
    Ok(postings)
}

impl HistoryReader<'_> {
    /// Visits the entries from one day to another, in the order of days.
    pub fn ledger(
        self,
        (first, last): (u32, u32),
        mut visit: impl FnMut(LedgerKey, LedgerEntry) -> ControlFlow<()>,
    ) -> anyhow::Result<()> {
        let sql = "SELECT day, user, queue, account, record FROM ledger WHERE day BETWEEN ? AND ? ORDER BY day";
        let mut statement = self.0.prepare_cached(sql)?;
        let mut rows = statement.query([first, last])?;
        while let Some(row) = rows.next()? {
            let key = LedgerKey {
                day: row.get(0)?,
                user: row.get(1)?,
                queue: row.get(2)?,
                account: row.get_ref(3)?.as_blob()?.into(),
            };
            if visit(key, unseal(row.get_ref(4)?.as_blob()?)?).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The highest id among the jobs that have an ended attempt which ran on this day.
    pub fn last_job_on(self, day: u32) -> anyhow::Result<Option<JobId>> {
        let mut statement =
            self.0.prepare_cached("SELECT max(last_job) FROM ledger WHERE day = ?")?;
        Ok(statement.query_row([day], |row| row.get::<_, Option<u64>>(0))?.map(JobId))
    }

    /// For each user, the time after which history still has all of their attempts.
    pub fn trimmed_until(self) -> anyhow::Result<BTreeMap<String, Timestamp>> {
        let mut statement = self.0.prepare_cached("SELECT user, until FROM trimmed")?;
        let rows = statement.query_map([], |row| Ok((row.get(0)?, Timestamp(row.get(1)?))))?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub fn has_attempt(self, id: AttemptId) -> anyhow::Result<bool> {
        let mut statement = self.0.prepare_cached(
            "SELECT 1 FROM attempts WHERE job = ? AND element = ? AND number = ?",
        )?;
        Ok(statement.exists(params![id.job.0, id.index, id.number])?)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use xce_model::job::{Ending, Outcome};

    use super::*;
    use crate::state::{Archived, Attempt};

    fn at(hour: u64) -> Timestamp {
        Timestamp::start_of_day(100) + Duration::from_secs(3600 * hour)
    }

    #[test]
    fn an_attempt_is_divided_among_its_days_and_counted_once_in_any_period() {
        let mut attempt = Attempt::new(1, Arc::default(), "n1".into(), at(18)).info(None);
        attempt.cpus = 2;
        attempt.outcome = Some(Outcome {
            run_time: at(60).since(at(18)),
            ..Outcome::bare(Ending::Finished, at(60))
        });
        let id = AttemptId { job: JobId(1), index: 0, number: 1, member: 0 };
        let record =
            Archived::Attempt { id, user: Arc::new("ann".into()), attempt: Box::new(attempt) };
        let folder = tempfile::tempdir().unwrap();
        let history = History::open(folder.path()).unwrap();
        history.add(1, vec![record.clone()]);
        // The same attempt comes again after a torn log.
        history.rewind_to(0);
        history.add(1, vec![record]);

        for (from, until, hours) in
            [(0, 72, 42), (0, 24, 6), (24, 48, 24), (48, 72, 12), (21, 54, 33), (61, 72, 0)]
        {
            let mut sum = UsageTotals::default();
            let add = |key: LedgerKey, entry: LedgerEntry| {
                sum += entry.within(key.day, &(at(from)..at(until)));
                ControlFlow::Continue(())
            };
            history.read(|history| history.ledger((at(from).day(), 200), add)).unwrap();
            assert_eq!(
                (sum.cpus.round(), sum.attempts),
                (f64::from(2 * 3600 * hours), u64::from(hours > 0)),
                "{from} to {until}"
            );
        }
    }
}
