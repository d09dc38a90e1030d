//! Writing the rows of ended jobs, and counting them against their users' share of history.

use std::collections::BTreeMap;

use rusqlite::{Connection, OptionalExtension, params};

use crate::state::Job;
use crate::store::seal;

/// A statement keeps its place in each index from one row to the next, which saves most of the searching.
const ROWS_PER_STATEMENT: usize = 32;
const ROW: &str = "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";

/// `jobs` are in the order of their ids, and each is there once.
pub fn write<'a>(database: &Connection, jobs: &[&'a Job]) -> rusqlite::Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let mut growth = BTreeMap::<&str, (i64, i64)>::new();
    let mut grow = |job: &'a Job, elements: i64, bytes: i64| {
        let total = growth.entry(&job.user).or_default();
        *total = (total.0 + elements, total.1 + bytes);
    };

    // Only a job that has been requeued, or that comes again after a crash, has a row already.
    let newest: Option<u64> =
        database.prepare_cached("SELECT max(id) FROM jobs")?.query_row([], |row| row.get(0))?;
    let mut find = database.prepare_cached("SELECT elements, bytes FROM jobs WHERE id = ?")?;
    for job in jobs.iter().take_while(|job| Some(job.id.0) <= newest) {
        let old = find.query_row([job.id.0], |row| <(i64, i64)>::try_from(row)).optional()?;
        let (elements, bytes) = old.unwrap_or_default();
        grow(job, -elements, -bytes);
    }

    let whole = jobs.chunks_exact(ROWS_PER_STATEMENT);
    let rest = whole.remainder().chunks(1);
    for some in whole.chain(rest) {
        let rows = vec![ROW; some.len()].join(", ");
        let mut insert = database.prepare_cached(&format!("REPLACE INTO jobs VALUES {rows}"))?;
        let mut parameter = 0;
        for job in some {
            let (record, counts) = (seal(job), job.results.counts());
            // The job's own count includes its environment, if it was the first to have that.
            let bytes = i64::from(job.bytes).max(record.len() as i64);
            let name: &[u8] = job.spec.name();
            let (ended_at, has_variables) =
                (job.ended_at.unwrap_or_default().0, job.spec.options.variables().next().is_some());
            let (state, elements) = (counts.overall() as u8, counts.total());
            for value in params![
                job.id.0,
                *job.user,
                job.queue(),
                name,
                state,
                ended_at,
                elements,
                has_variables,
                record,
                bytes
            ] {
                parameter += 1;
                insert.raw_bind_parameter(parameter, value)?;
            }
            grow(job, elements as i64, bytes);
        }
        insert.raw_execute()?;
    }

    let mut count = database.prepare_cached(
        "INSERT INTO kept_by_user VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET elements = elements + ?2, bytes = bytes + ?3",
    )?;
    for (user, (elements, bytes)) in growth {
        count.execute(params![user, elements, bytes])?;
    }
    Ok(())
}
