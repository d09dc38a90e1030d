//! Queries on history.

use std::ops::RangeInclusive;
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, Params, named_params, params, params_from_iter};
use serde::de::DeserializeOwned;
use xce_model::event::Event;
use xce_model::job::{AttemptInfo, Environment, JobState};
use xce_model::{AttemptId, JobId, Timestamp};
use xce_protocol::message::Filter;

use crate::state::{Digest, Job};
use crate::store::unseal;

#[derive(Clone, Copy)]
pub struct HistoryReader<'a>(pub(super) &'a Connection);

/// SQLite's integers are signed, and no real id comes near the limit.
fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

impl<'a> HistoryReader<'a> {
    /// Starts a transaction for several queries, which lasts until it is dropped.
    pub fn begin(self) -> rusqlite::Result<rusqlite::Transaction<'a>> {
        self.0.unchecked_transaction()
    }

    fn one<T: DeserializeOwned>(self, sql: &str, values: impl Params) -> anyhow::Result<Option<T>> {
        let record = self.0.prepare_cached(sql)?.query_row(values, |row| row.get::<_, Vec<u8>>(0));
        record.optional()?.map(|record| unseal(&record)).transpose()
    }

    fn many<T: DeserializeOwned>(self, sql: &str, values: impl Params) -> anyhow::Result<Vec<T>> {
        let mut statement = self.0.prepare_cached(sql)?;
        let rows = statement.query_and_then(values, |row| unseal(row.get_ref(0)?.as_blob()?))?;
        rows.collect()
    }

    pub fn job(self, id: JobId) -> anyhow::Result<Option<Arc<Job>>> {
        self.one("SELECT record FROM jobs WHERE id = ?", [signed(id.0)])
    }

    pub fn environment(self, digest: Digest) -> anyhow::Result<Option<Arc<Environment>>> {
        self.one("SELECT record FROM environments WHERE digest = ?", [digest.0])
    }

    /// The first `limit` jobs with these ids that pass the filter, in its order. With
    /// `filter.elements` the states are left for the caller to check.
    pub fn jobs(
        self,
        filter: &Filter,
        ids: RangeInclusive<JobId>,
        limit: usize,
    ) -> anyhow::Result<Vec<Arc<Job>>> {
        let (mut first, since) = (signed(ids.start().0), filter.since.map(|time| signed(time.0)));
        if first == 0 && since.is_some() {
            // A listing from the start would otherwise walk through all the older jobs.
            let sql = "SELECT min(id) FROM jobs INDEXED BY jobs_by_end WHERE ended_at >= ?";
            let oldest: Option<i64> =
                self.0.prepare_cached(sql)?.query_row([since], |row| row.get(0))?;
            first = oldest.unwrap_or(i64::MAX);
        }
        let wanted = |state: &JobState| !filter.elements && filter.states.contains(state);
        let states: Vec<_> = JobState::ALL.into_iter().filter(wanted).map(|s| s as u8).collect();
        let select = |index: &str, equal: &str| {
            format!(
                "SELECT record, id FROM jobs {index} WHERE {equal} AND id BETWEEN :first AND :last
                    AND (:user IS NULL OR user = :user) AND (:queue IS NULL OR queue = :queue)
                    AND (:name IS NULL OR name = :name) AND (:states = 0 OR :states >> state & 1)
                    AND (:since IS NULL OR ended_at >= :since)
                    AND (:search IS NULL OR instr(CAST(lower(name) AS BLOB), :search))"
            )
        };
        let by = |column: &str, value: &str| {
            select(&format!("INDEXED BY jobs_by_{column}"), &format!("{column} = {value}"))
        };
        // Each index is in the order of ids, so a page costs no sort. The index that is likeliest
        // to be narrow is chosen, which the state `done` is not.
        let source = if filter.name.is_some() {
            by("name", ":name")
        } else if !states.is_empty() && !states.contains(&(JobState::Done as u8)) {
            let each: Vec<_> = states.iter().map(|state| by("state", &state.to_string())).collect();
            each.join(" UNION ALL ")
        } else if filter.user.is_some() {
            by("user", ":user")
        } else if filter.queue.is_some() {
            by("queue", ":queue")
        } else {
            select("", "1")
        };
        let order = if filter.newest_first { "DESC" } else { "ASC" };
        let sql = format!("{source} ORDER BY id {order} LIMIT :limit");
        self.many(
            &sql,
            named_params! {
                ":first": first,
                ":since": since,
                ":last": signed(ids.end().0),
                ":user": filter.user,
                ":queue": filter.queue,
                ":name": filter.name.as_ref().map(|name| name.as_slice()),
                ":states": states.iter().fold(0, |bits, state| bits | 1 << state),
                ":search": filter.search.as_ref().map(|part| part.to_ascii_lowercase()),
                ":limit": limit,
            },
        )
    }

    /// The first `limit` jobs that ended at or after `since`, from the id `first` on.
    pub fn jobs_ended_since(
        self,
        since: Timestamp,
        first: Option<JobId>,
        limit: usize,
    ) -> anyhow::Result<Vec<Arc<Job>>> {
        let sql = "SELECT record FROM jobs NOT INDEXED WHERE ended_at >= ?1
            AND id >= coalesce(?2, (SELECT min(id) FROM jobs INDEXED BY jobs_by_end WHERE ended_at >= ?1))
            ORDER BY id LIMIT ?3";
        self.many(sql, params![signed(since.0), first.map(|id| signed(id.0)), limit])
    }

    /// Skips the attempts of elements up to `first`, and then `rows` more, and returns the next
    /// attempt's element.
    pub fn element_after(self, job: JobId, first: u32, rows: usize) -> anyhow::Result<Option<u32>> {
        let sql = "SELECT element FROM attempts WHERE job = ? AND element > ? ORDER BY element LIMIT 1 OFFSET ?";
        let mut statement = self.0.prepare_cached(sql)?;
        Ok(statement.query_row(params![signed(job.0), first, rows], |row| row.get(0)).optional()?)
    }

    /// An element's newest `limit` attempts that have ended, oldest first.
    pub fn attempts(self, job: JobId, index: u32, limit: u32) -> anyhow::Result<Vec<AttemptInfo>> {
        let sql = "SELECT record FROM attempts WHERE job = ? AND element = ? ORDER BY number DESC LIMIT ?";
        let mut attempts = self.many(sql, params![signed(job.0), index, limit])?;
        attempts.reverse();
        Ok(attempts)
    }

    /// These attempts with their jobs, in one query. It leaves out the rest once it has read `bytes`.
    pub fn attempts_with_ids(
        self,
        ids: &[AttemptId],
        mut bytes: usize,
    ) -> anyhow::Result<Vec<(JobId, AttemptInfo)>> {
        let mut found = Vec::with_capacity(ids.len());
        if ids.is_empty() {
            return Ok(found);
        }
        let keys = vec!["(?, ?, ?)"; ids.len()].join(", ");
        let mut statement = self.0.prepare_cached(&format!(
            "WITH wanted (job, element, number) AS (VALUES {keys})
            SELECT job, record FROM wanted CROSS JOIN attempts USING (job, element, number)"
        ))?;
        let values =
            ids.iter().flat_map(|id| [signed(id.job.0), id.index.into(), id.number.into()]);
        let mut rows = statement.query(params_from_iter(values))?;
        while bytes > 0
            && let Some(row) = rows.next()?
        {
            let record = row.get_ref(1)?.as_blob()?;
            bytes = bytes.saturating_sub(record.len());
            found.push((JobId(row.get(0)?), unseal(record)?));
        }
        Ok(found)
    }

    /// Every row of these elements' attempts.
    pub fn attempts_in(
        self,
        job: JobId,
        elements: RangeInclusive<u32>,
    ) -> anyhow::Result<Vec<AttemptInfo>> {
        let sql = "SELECT record FROM attempts WHERE job = ? AND element BETWEEN ? AND ?";
        self.many(sql, params![signed(job.0), elements.start(), elements.end()])
    }

    pub fn attempt(
        self,
        job: JobId,
        index: u32,
        number: u32,
    ) -> anyhow::Result<Option<AttemptInfo>> {
        let sql = "SELECT record FROM attempts WHERE job = ? AND element = ? AND number = ?";
        self.one(sql, params![signed(job.0), index, number])
    }

    /// About `limit` events that follow the one numbered `after`.
    pub(super) fn events(self, after: u64, limit: usize) -> anyhow::Result<Vec<Event>> {
        // An audit event that has outlived its neighbours comes alone, since readers look for a gap
        // only before a page's first event.
        let sql = "SELECT record FROM audit WHERE sequence > ? ORDER BY sequence LIMIT 1";
        if let Some(event) = self.one(sql, params![signed(after)])? {
            return Ok(vec![event]);
        }
        let mut statement =
            self.0.prepare_cached("SELECT record FROM events WHERE last > ? ORDER BY last")?;
        let mut rows = statement.query([signed(after)])?;
        let mut events: Vec<Event> = Vec::new();
        while events.len() < limit
            && let Some(row) = rows.next()?
        {
            let seen = events.last().map_or(after, |event| event.sequence);
            let chunk: Vec<Event> = unseal(row.get_ref(0)?.as_blob()?)?;
            events.extend(chunk.into_iter().filter(|event| event.sequence > seen));
        }
        Ok(events)
    }
}
