//! The cluster's load over the past year. It is kept at three resolutions, and the finer ones only
//! for the recent past, so the table stops growing at about 28,000 rows.

use std::collections::BTreeMap;
use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::load::{Load, LoadHistory};

use super::HistoryReader;
use crate::state::LoadSamples;
use crate::store::{seal, unseal};

/// A row has the mean of `width` samples, from the one numbered `first`.
pub(super) const LOAD_TABLE: &str = "CREATE TABLE IF NOT EXISTS load
    (width INTEGER, first INTEGER, record BLOB, PRIMARY KEY (width, first)) WITHOUT ROWID;";

const HOUR: u64 = 3600 / LoadSamples::INTERVAL.as_secs();
const DAY: u64 = 24 * HOUR;
/// The samples in one row, and how many samples back such rows are kept.
const RESOLUTIONS: [(u64, u64); 3] = [(1, DAY), (HOUR / 12, 35 * DAY), (HOUR, 400 * DAY)];
const MOST_STEPS: u64 = 1000;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MeanLoad {
    samples: u64,
    load: Load,
}

impl MeanLoad {
    fn add(&mut self, more: Self) {
        self.samples += more.samples;
        self.load = self.load.blend(more.load, more.samples as f64 / self.samples as f64);
    }
}

/// Splits the samples that lie `within` a range into rows, each with its first number.
fn rows(
    samples: &LoadSamples,
    within: Range<u64>,
    width: u64,
) -> impl Iterator<Item = (u64, MeanLoad)> {
    let (start, end) =
        (samples.numbers.start.max(within.start), samples.numbers.end.min(within.end));
    let firsts = (start - start % width..end).step_by(width as usize).filter(move |_| start < end);
    firsts.map(move |first| {
        let count = end.min(first + width) - start.max(first);
        (first, MeanLoad { samples: count, load: samples.load })
    })
}

pub(super) fn write(database: &Connection, samples: &LoadSamples) -> rusqlite::Result<()> {
    let mut drop_later =
        database.prepare_cached("DELETE FROM load WHERE width = ? AND first >= ?")?;
    let mut find =
        database.prepare_cached("SELECT record FROM load WHERE width = ? AND first = ?")?;
    let mut replace = database.prepare_cached("REPLACE INTO load VALUES (?, ?, ?)")?;
    for (width, kept) in RESOLUTIONS {
        // Rows of a later time exist only if the clock was ahead, and has been set back.
        drop_later.execute([width, samples.numbers.start])?;
        for (first, more) in
            rows(samples, samples.numbers.end.saturating_sub(kept)..u64::MAX, width)
        {
            let record: Option<Vec<u8>> =
                find.query_row([width, first], |row| row.get(0)).optional()?;
            // A damaged row starts afresh, since it must not keep the rest of history from being written.
            let mut mean: MeanLoad = record.and_then(|it| unseal(&it).ok()).unwrap_or_default();
            mean.add(more);
            replace.execute(params![width, first, seal(&mean)])?;
        }
    }
    Ok(())
}

pub(super) fn trim(database: &Connection, now: Timestamp) -> rusqlite::Result<()> {
    let mut drop_old = database.prepare_cached("DELETE FROM load WHERE width = ? AND first < ?")?;
    for (width, kept) in RESOLUTIONS {
        drop_old.execute([width, LoadSamples::number_at(now).saturating_sub(kept + width)])?;
    }
    Ok(())
}

impl HistoryReader<'_> {
    /// The load in a period, at the finest resolution that reaches back to its start. `recent` are
    /// the samples since the last log record, which history does not have yet.
    pub fn load(
        self,
        period: Range<Timestamp>,
        now: Timestamp,
        recent: Option<&LoadSamples>,
    ) -> anyhow::Result<LoadHistory> {
        let [start, last, now] =
            [period.start, period.end.min(now), now].map(LoadSamples::number_at);
        let [.., coarsest] = RESOLUTIONS;
        let reaching = RESOLUTIONS.into_iter().find(|(_, kept)| start + kept >= now);
        let (width, kept) = reaching.unwrap_or(coarsest);
        let start = start.max(now.saturating_sub(kept));
        let step = last.saturating_sub(start).div_ceil(MOST_STEPS).max(1).next_multiple_of(width);
        let numbers = start - start % step..last + 1;

        let sql = "SELECT first, record FROM load WHERE width = ? AND first >= ? AND first < ?";
        let mut statement = self.0.prepare_cached(sql)?;
        let mut stored = statement.query([width, numbers.start, numbers.end])?;
        let mut means = BTreeMap::<u64, MeanLoad>::new();
        while let Some(row) = stored.next()? {
            let first: u64 = row.get(0)?;
            means.entry(first - first % step).or_default().add(unseal(row.get_ref(1)?.as_blob()?)?);
        }
        for (first, mean) in recent.into_iter().flat_map(|it| rows(it, numbers.clone(), step)) {
            means.entry(first).or_default().add(mean);
        }
        let time = |number: u64| Timestamp(number * LoadSamples::INTERVAL.as_micros() as u64);
        Ok(LoadHistory {
            step: LoadSamples::INTERVAL * step as u32,
            means: means.into_iter().map(|(first, mean)| (time(first), mean.load)).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use xce_model::cluster::HistoryConf;

    use super::*;
    use crate::state::Archived;
    use crate::store::History;

    const START: u64 = 20_000 * DAY;

    fn time(number: u64) -> Timestamp {
        Timestamp(number * 10_000_000)
    }

    fn samples(numbers: Range<u64>, pending: f64) -> LoadSamples {
        LoadSamples { numbers, load: Load { pending, ..Load::default() } }
    }

    fn history_of(spans: impl IntoIterator<Item = LoadSamples>) -> (tempfile::TempDir, History) {
        let folder = tempfile::tempdir().unwrap();
        let history = History::open(folder.path()).unwrap();
        history.add(1, spans.into_iter().map(Archived::Load).collect());
        history.flush().unwrap();
        (folder, history)
    }

    fn pending(history: &LoadHistory) -> Vec<f64> {
        history.means.iter().map(|(_, load)| (load.pending * 1e6).round() / 1e6).collect()
    }

    #[test]
    fn two_years_leave_a_small_table_with_the_last_year_s_means() {
        let now = START + 730 * DAY;
        // The queue is 60 long for the first ten minutes of each of the last hours, and else empty.
        let hours = (now - 400 * DAY..now).step_by(HOUR as usize).skip(24 * 398);
        let busy =
            hours.flat_map(|at| [samples(at..at + 60, 60.0), samples(at + 60..at + HOUR, 0.0)]);
        let (_folder, history) =
            history_of([samples(START..now - 2 * DAY, 3.0)].into_iter().chain(busy));
        history.trim(HistoryConf::default(), time(now)).unwrap();
        let count = "SELECT count(*) FROM load";
        let rows: u64 = history.writer.lock().query_row(count, [], |row| row.get(0)).unwrap();
        assert!((28_000..28_400).contains(&rows), "{rows}");

        let last = |length| {
            history
                .read(|it| it.load(time(now - length)..Timestamp::NEVER, time(now), None))
                .unwrap()
        };
        let (hour, month, year) = (last(HOUR), last(30 * DAY), last(365 * DAY));
        assert_eq!(
            (hour.step, pending(&hour)),
            (LoadSamples::INTERVAL, [vec![60.0; 60], vec![0.0; 300]].concat())
        );
        assert_eq!((month.step.as_secs(), month.means.len()), (45 * 60, 960));
        assert_eq!(year.step, Duration::from_secs(9 * 3600));
        assert!(year.means[0].0 <= time(now - 365 * DAY));
        assert_eq!((pending(&year)[0], pending(&year).pop()), (3.0, Some(10.0)));
    }

    #[test]
    fn what_a_fast_clock_wrote_is_replaced_and_recent_samples_are_added() {
        let (_folder, history) =
            history_of([samples(START..START + DAY, 1.0), samples(START + 2..START + 3, 2.0)]);
        let recent = samples(START + 3..START + 5, 3.0);
        let read = history
            .read(|it| it.load(time(START)..Timestamp::NEVER, time(START + 9), Some(&recent)));
        assert_eq!(pending(&read.unwrap()), [1.0, 1.0, 2.0, 3.0, 3.0]);
    }
}
