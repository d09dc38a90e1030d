//! Dropping what is too old or too much. Each controller does it for itself, from the replicated
//! limits: no command reads history, so nothing depends on their doing it at the same moment.

use std::time::Duration;

use anyhow::Context;
use rusqlite::{Connection, OptionalExtension, params};
use xce_protocol::Timestamp;
use xce_protocol::cluster::HistoryConf;

use super::History;

/// How long after its end a job can be requeued. Then its environment, which holds secrets, goes.
const ENVIRONMENT_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// A job makes three events, and a few more if it is controlled or retried.
const EVENTS_PER_JOB: u64 = 4;
const FEWEST_EVENTS: u64 = 10_000;
/// Rows that one slice drops, since readers of history wait for it.
const ROWS_PER_SLICE: usize = 2000;
const EVENT_ROWS_PER_SLICE: usize = 100;

impl History {
    /// Drops one slice, and returns whether there may be more to drop.
    pub fn trim(&self, limits: HistoryConf, now: Timestamp) -> anyhow::Result<bool> {
        let mut writer = self.writer.lock();
        let mut trim = || {
            let transaction = writer.transaction()?;
            let environments = "DELETE FROM environments WHERE used_at < ?";
            let oldest = now - limits.max_age.0.min(ENVIRONMENT_LIFE);
            transaction.prepare_cached(environments)?.execute([oldest.0])?;
            let more =
                trim_jobs(&transaction, limits, now)? | trim_events(&transaction, limits, now)?;
            transaction.commit().map(|()| more)
        };
        let more = trim().with_context(|| format!("cannot trim {}", self.path.display()));
        parking_lot::MutexGuard::unlock_fair(writer);
        more
    }
}

fn trim_jobs(database: &Connection, limits: HistoryConf, now: Timestamp) -> rusqlite::Result<bool> {
    let mut oldest = database
        .prepare_cached("SELECT id, ended_at, elements FROM jobs ORDER BY ended_at, id LIMIT 1")?;
    let mut drop_attempts = database.prepare_cached(
        "DELETE FROM attempts WHERE job = ?1
            AND element IN (SELECT element FROM attempts WHERE job = ?1 LIMIT ?2)",
    )?;
    let mut drop_job = database.prepare_cached("DELETE FROM jobs WHERE id = ?")?;
    let before: u64 =
        database.prepare_cached("SELECT elements FROM kept")?.query_row([], |row| row.get(0))?;
    let (mut kept, mut dropped) = (before, 0);
    while dropped < ROWS_PER_SLICE
        && let Some((id, ended_at, elements)) = oldest.query_row([], |row| <(u64, u64, u64)>::try_from(row)).optional()?
        // An array stays whole for as long as any of it is within the count.
        && (kept - elements >= limits.max_jobs || Timestamp(ended_at) + limits.max_age.0 <= now)
    {
        let attempts = drop_attempts.execute(params![id, ROWS_PER_SLICE])?;
        dropped += attempts;
        if attempts < ROWS_PER_SLICE {
            dropped += drop_job.execute([id])?;
            kept -= elements;
        }
    }
    if kept != before {
        database.execute("UPDATE kept SET elements = ?", [kept])?;
    }
    Ok(dropped >= ROWS_PER_SLICE)
}

fn trim_events(
    database: &Connection,
    limits: HistoryConf,
    now: Timestamp,
) -> rusqlite::Result<bool> {
    let most = limits.max_jobs.saturating_mul(EVENTS_PER_JOB).clamp(FEWEST_EVENTS, i64::MAX as u64);
    // The newest row stays, so that a reader who is behind always learns what it has missed.
    let sql = "DELETE FROM events WHERE last IN (SELECT last FROM events ORDER BY last LIMIT ?1)
        AND last < (SELECT max(last) FROM events)
        AND (at < ?2 OR last <= (SELECT max(last) FROM events) - ?3)";
    let values = params![EVENT_ROWS_PER_SLICE, (now - limits.max_age.0).0, most];
    Ok(database.prepare_cached(sql)?.execute(values)? == EVENT_ROWS_PER_SLICE)
}
