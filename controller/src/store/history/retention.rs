//! Dropping the history that is too old or over the limits. Each controller trims its own history.
//! No command reads history when it is applied, so controllers need not trim at the same moment.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rusqlite::{Connection, OptionalExtension, params, params_from_iter};
use xce_model::Timestamp;
use xce_model::cluster::HistoryConf;
use xce_model::event::{Event, EventKind};
use xce_model::job::JobOption;

use super::History;
use crate::state::{Digest, Job};
use crate::store::{seal, unseal};

/// How long after its end a job can be requeued. After that its environment, which holds secrets,
/// is deleted.
const ENVIRONMENT_LIFE: Duration = Duration::from_secs(7 * 86_400);
/// A job makes three events, and a few more if it is controlled or retried.
const EVENTS_PER_JOB: u64 = 4;
const FEWEST_EVENTS: u64 = 10_000;
/// The most rows that one slice drops. A slice must be short, because readers of history wait for
/// it.
const ROWS_PER_SLICE: usize = 2000;
const EVENT_ROWS_PER_SLICE: usize = 100;
const REWRITES_PER_SLICE: usize = 200;

/// The time by which records age. It follows the cluster's time, but never much faster than the
/// controller has been running, so a clock that jumps ahead for a while deletes next to nothing.
#[derive(Default)]
pub struct RetentionClock {
    /// The last reading, and the uptime at which it was taken.
    last: Option<(Timestamp, Duration)>,
    stored: Timestamp,
}

impl RetentionClock {
    /// How much faster than real time it catches up, as after the controller has been off.
    const CATCH_UP: u32 = 24;
    /// The clock is stored when it has moved this far, so that an idle controller seldom writes.
    const STORED_EVERY: Duration = Duration::from_secs(600);

    pub fn read(
        &mut self,
        history: &History,
        now: Timestamp,
        uptime: Duration,
    ) -> anyhow::Result<Timestamp> {
        let database = history.writer.lock();
        let (last, since) = match self.last {
            Some(last) => last,
            None => {
                let stored =
                    database.query_row("SELECT clock FROM retention", [], |row| row.get(0));
                // The stored time is behind by up to the interval between two writes.
                (stored.optional()?.map_or(now, |it| Timestamp(it) + Self::STORED_EVERY), uptime)
            }
        };
        let reading = now.min(last + uptime.saturating_sub(since) * Self::CATCH_UP);
        self.last = Some((reading, uptime));
        if reading < self.stored || reading.since(self.stored) >= Self::STORED_EVERY {
            database.execute("REPLACE INTO retention (rowid, clock) VALUES (1, ?)", [reading.0])?;
            self.stored = reading;
        }
        Ok(reading)
    }
}

impl History {
    /// Drops one slice, and returns whether there may be more to drop.
    pub fn trim(&self, limits: HistoryConf, now: Timestamp) -> anyhow::Result<bool> {
        let mut writer = self.writer.lock();
        let mut trim = || {
            let transaction = writer.transaction()?;
            // Freed pages are not overwritten otherwise, and large values have pages of their own.
            transaction.pragma_update(None, "secure_delete", "ON")?;
            let secrets = drop_secrets(&transaction, now - limits.max_age.0.min(ENVIRONMENT_LIFE));
            transaction.pragma_update(None, "secure_delete", "FAST")?;
            super::load::trim(&transaction, now)?;
            let more = secrets?
                | trim_jobs(&transaction, limits, now)?
                | trim_events(&transaction, limits, now)?;
            transaction.commit()?;
            anyhow::Ok(more)
        };
        let more = trim().with_context(|| format!("cannot trim {}", self.path.display()));
        parking_lot::MutexGuard::unlock_fair(writer);
        more
    }
}

/// Drops the environments, and the values of `--env`, of the jobs that ended before `oldest`.
fn drop_secrets(database: &Connection, oldest: Timestamp) -> anyhow::Result<bool> {
    database.prepare_cached("DELETE FROM environments WHERE used_at < ?")?.execute([oldest.0])?;
    let sql = "SELECT id, record FROM jobs WHERE has_variables AND ended_at < ? LIMIT ?";
    let records: Vec<(u64, Vec<u8>)> = (database.prepare_cached(sql)?)
        .query_map(params![oldest.0, REWRITES_PER_SLICE], |row| row.try_into())?
        .collect::<Result<_, _>>()?;
    let mut rewrite =
        database.prepare_cached("UPDATE jobs SET has_variables = 0, record = ? WHERE id = ?")?;
    for (id, record) in &records {
        let Ok(mut job) = unseal::<Job>(record) else {
            // A damaged row must neither hold up the trimming for ever nor keep its secrets.
            tracing::warn!("the record of job {id} in history is damaged, and is erased");
            rewrite.execute(params![Vec::<u8>::new(), id])?;
            continue;
        };
        Arc::make_mut(&mut job.spec).options.retain(|option| !matches!(option, JobOption::Env(_)));
        // A later job may have kept the environment, but without its `--env` this one must not run.
        job.environment = Digest([0; 16]);
        rewrite.execute(params![seal(&job), id])?;
    }
    Ok(records.len() == REWRITES_PER_SLICE)
}

/// A job's id, its user, and its numbers of elements and bytes.
type Candidate = (u64, String, u64, u64);

/// The next job to drop: the oldest of all if it is too old, or else the oldest of a user who has
/// too much. A job stays whole for as long as any of it is within its user's limits.
fn next_to_drop(
    database: &Connection,
    limits: HistoryConf,
    now: Timestamp,
) -> rusqlite::Result<Option<Candidate>> {
    let too_old = "SELECT id, user, elements, bytes FROM jobs
        WHERE ended_at <= ? ORDER BY ended_at, id LIMIT 1";
    let too_much = "SELECT id, jobs.user, jobs.elements, jobs.bytes FROM kept_by_user AS kept
        JOIN jobs ON id = (SELECT min(id) FROM jobs AS own WHERE own.user = kept.user)
        WHERE (kept.elements > ?1 OR kept.bytes > ?2)
            AND (kept.elements - jobs.elements >= ?1 OR kept.bytes - jobs.bytes >= ?2) LIMIT 1";
    let first = |sql, limits: &[u64]| {
        let limits = limits.iter().map(|&limit| i64::try_from(limit).unwrap_or(i64::MAX));
        database
            .prepare_cached(sql)?
            .query_row(params_from_iter(limits), |row| row.try_into())
            .optional()
    };
    match first(too_old, &[(now - limits.max_age.0).0])? {
        None => first(too_much, &[limits.max_jobs, limits.size_limit().0]),
        found => Ok(found),
    }
}

fn trim_jobs(database: &Connection, limits: HistoryConf, now: Timestamp) -> rusqlite::Result<bool> {
    let mut drop_attempts = database.prepare_cached(
        "DELETE FROM attempts WHERE job = ?1
            AND element IN (SELECT element FROM attempts WHERE job = ?1 LIMIT ?2)",
    )?;
    let mut drop_job = database.prepare_cached("DELETE FROM jobs WHERE id = ?")?;
    let mut uncount = database.prepare_cached(
        "UPDATE kept_by_user SET elements = elements - ?, bytes = bytes - ? WHERE user = ?",
    )?;
    let mut note_gap = database.prepare_cached(
        "INSERT INTO trimmed SELECT user, ended_at FROM jobs WHERE id = ?
            ON CONFLICT DO UPDATE SET until = max(until, excluded.until)",
    )?;
    let mut dropped = 0;
    while dropped < ROWS_PER_SLICE
        && let Some((id, user, elements, bytes)) = next_to_drop(database, limits, now)?
    {
        note_gap.execute([id])?;
        let attempts = drop_attempts.execute(params![id, ROWS_PER_SLICE])?;
        dropped += attempts;
        if attempts < ROWS_PER_SLICE {
            dropped += drop_job.execute([id])?;
            uncount.execute(params![elements, bytes, user])?;
        }
    }
    Ok(dropped >= ROWS_PER_SLICE)
}

/// Drops the events that are too old or too many. Those of the audit record move to a table of their
/// own until they are too old, so that nobody can erase them by running many jobs.
fn trim_events(database: &Connection, limits: HistoryConf, now: Timestamp) -> anyhow::Result<bool> {
    let most = limits.max_jobs.saturating_mul(EVENTS_PER_JOB).clamp(FEWEST_EVENTS, i64::MAX as u64);
    let oldest = (now - limits.max_age.0).0;
    // The newest row stays, so that a reader who is behind always learns what it has missed.
    let sql = "DELETE FROM events WHERE last IN (SELECT last FROM events ORDER BY last LIMIT ?1)
        AND last < (SELECT max(last) FROM events)
        AND (at < ?2 OR last <= (SELECT max(last) FROM events) - ?3) RETURNING record";
    let dropped: Vec<Vec<u8>> = (database.prepare_cached(sql)?)
        .query_map(params![EVENT_ROWS_PER_SLICE, oldest, most], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    let mut keep = database.prepare_cached("REPLACE INTO audit VALUES (?, ?, ?)")?;
    for record in &dropped {
        // A damaged row must not hold up the trimming for ever.
        for event in unseal::<Vec<Event>>(record).unwrap_or_default() {
            if matches!(event.kind, EventKind::Administered { .. }) {
                keep.execute(params![event.sequence, event.at.0, seal(&event)])?;
            }
        }
    }
    let sql = "DELETE FROM audit WHERE at < ?
        AND sequence IN (SELECT sequence FROM audit ORDER BY sequence LIMIT ?)";
    let expired = database.prepare_cached(sql)?.execute(params![oldest, ROWS_PER_SLICE])?;
    Ok(dropped.len() == EVENT_ROWS_PER_SLICE || expired == ROWS_PER_SLICE)
}

#[cfg(test)]
mod tests {
    use xce_model::JobId;
    use xce_model::job::{Environment, JobSpec, Words};

    use super::*;
    use crate::state::Archived;

    #[test]
    fn a_jump_of_the_clock_ages_records_by_little_even_across_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let (history, start) = (History::open(folder.path()).unwrap(), Timestamp(1 << 50));
        let (minute, wrong) = (Duration::from_secs(60), start + Duration::from_secs(400 * 86_400));
        let mut clock = RetentionClock::default();
        assert_eq!(clock.read(&history, start, Duration::ZERO).unwrap(), start);
        assert_eq!(clock.read(&history, wrong, minute).unwrap(), start + 24 * minute);
        let mut restarted = RetentionClock::default();
        assert_eq!(restarted.read(&history, wrong, minute).unwrap(), start + 34 * minute);
        assert_eq!(
            restarted.read(&history, start + 2 * minute, 2 * minute).unwrap(),
            start + 2 * minute
        );
    }

    #[test]
    fn no_number_of_events_pushes_out_the_audit_record() {
        let folder = tempfile::tempdir().unwrap();
        let (history, at) = (History::open(folder.path()).unwrap(), Timestamp(1 << 50));
        let event = |sequence| {
            let kind = match sequence {
                7 => EventKind::Administered { user: "root".into(), action: "reloaded".into() },
                _ => EventKind::Leader { name: "c1".into() },
            };
            Archived::Event(Event { sequence, at, kind })
        };
        history.add(1, (1..=3 * FEWEST_EVENTS).map(event).collect());
        history.flush().unwrap();

        let limits = HistoryConf { max_jobs: 1, ..HistoryConf::default() };
        let first_after = |after, now| {
            while history.trim(limits, now).unwrap() {}
            history.events(after, 1).unwrap()[0].sequence
        };
        assert_eq!(first_after(0, at), 7);
        assert!(first_after(7, at) > FEWEST_EVENTS);
        assert!(first_after(0, at + limits.max_age.0 + Duration::from_secs(1)) > FEWEST_EVENTS);
    }

    #[test]
    fn a_week_after_its_end_no_variable_of_a_job_is_left_in_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let history = History::open(folder.path()).unwrap();
        let long = |name: &str| format!("{name}={}", "hunter2".repeat(3000));
        let mut spec = JobSpec::command(["kept-command"]).unwrap();
        spec.options
            .extend(["SHORT=hunter2".into(), long("LONG")].map(|it| JobOption::Env(it.into())));
        let variables = Words::new([long("EXPORTED")]).unwrap();
        let environment = Environment { variables, ..Environment::default() };
        let (id, digest, end) = (JobId(1), Digest::of(&environment), Timestamp(1 << 50));
        let mut job = Job::new(id, "ann", spec.into(), digest, end);
        job.ended_at = Some(end);
        history.add(1, vec![Archived::Job(job.into(), environment.into())]);
        history.flush().unwrap();

        let file_has = |text: &str, now| {
            history.trim(HistoryConf::default(), now).unwrap();
            history.writer.lock().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
            let bytes = std::fs::read(&history.path).unwrap();
            bytes.windows(text.len()).any(|window| window == text.as_bytes())
        };
        assert!(file_has("SHORT=hunter2", end + ENVIRONMENT_LIFE));
        let later = end + ENVIRONMENT_LIFE + Duration::from_secs(1);
        assert!(!file_has("hunter2", later) && file_has("kept-command", later));
        let job = history.read(|history| history.job(id)).unwrap().unwrap();
        assert_ne!(job.environment, digest);
    }

    #[test]
    fn a_damaged_job_does_not_stop_the_trimming() {
        let folder = tempfile::tempdir().unwrap();
        let (history, end) = (History::open(folder.path()).unwrap(), Timestamp(1 << 50));
        let mut spec = JobSpec::command(["true"]).unwrap();
        spec.options.set(JobOption::Env("A=1".into()));
        let mut job = Job::new(JobId(1), "ann", spec.into(), Digest([1; 16]), end);
        job.ended_at = Some(end);
        history.add(1, vec![Archived::Job(job.into(), Arc::default())]);
        history.flush().unwrap();
        history.writer.lock().execute_batch("UPDATE jobs SET record = x'ff'").unwrap();

        let limits = HistoryConf::default();
        history.trim(limits, end + limits.max_age.0 + Duration::from_secs(1)).unwrap();
        assert_eq!(history.read(|history| history.job(JobId(1))).unwrap(), None);
    }

    #[test]
    fn a_late_report_of_an_early_end_does_not_age_an_environment() {
        let folder = tempfile::tempdir().unwrap();
        let (history, early) = (History::open(folder.path()).unwrap(), Timestamp(1 << 50));
        let late = early + Duration::from_secs(86_400);
        let ended = |id, end| {
            let spec = JobSpec::command(["true"]).unwrap();
            let mut job = Job::new(JobId(id), "ann", spec.into(), Digest([1; 16]), early);
            job.ended_at = Some(end);
            Archived::Job(job.into(), Arc::default())
        };
        history.add(1, vec![ended(1, late), ended(2, early)]);
        history.flush().unwrap();
        history.add(2, vec![ended(3, early)]);
        history.flush().unwrap();

        let kept_at = |now| -> u64 {
            history.trim(HistoryConf::default(), now).unwrap();
            let sql = "SELECT count(*) FROM environments";
            history.writer.lock().query_row(sql, [], |row| row.get(0)).unwrap()
        };
        assert_eq!(kept_at(late + ENVIRONMENT_LIFE), 1);
        assert_eq!(kept_at(late + ENVIRONMENT_LIFE + Duration::from_secs(1)), 0);
    }
}
