//! What an attempt has used, day by day. The ledger and the reports from history both count with this, so they agree.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::job::AttemptInfo;
use xce_model::metrics::UsageTotals;
use xce_model::units::Gpus;

use crate::state::Job;

pub type Period = Range<Timestamp>;

pub const ALWAYS: Period = Timestamp(0)..Timestamp::NEVER;

/// The part of an attempt that lies in one day.
pub struct DayUse {
    pub day: u32,
    /// From when and until when the attempt ran on that day.
    pub span: Period,
    /// The attempt itself is counted only on its first day within the period.
    pub totals: UsageTotals,
}

/// An attempt, with what its record cannot tell while it runs.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub attempt: &'a AttemptInfo,
    /// How long the attempt has been suspended. A run time that a worker has measured leaves that out itself.
    pub paused: Duration,
    pub now: Timestamp,
}

/// Fills in what the rows of format 1 left to their job.
pub fn complete(attempt: &mut AttemptInfo, job: &Job) {
    if attempt.queue.is_empty() {
        let shape = job.shape(job.variant_of(attempt.index.unwrap_or(0)));
        attempt.gpu_share = attempt.gpu_share.or(shape.request.fraction_of_gpu());
        (attempt.queue, attempt.account) = (shape.queue, shape.account);
    }
}

/// Like [`Run::by_day`] for a row of history, which may hold further calls of a function.
pub fn row_by_day(row: &AttemptInfo, period: &Period, mut each: impl FnMut(DayUse)) {
    let mut add = |attempt: &AttemptInfo| {
        Run { attempt, paused: Duration::ZERO, now: Timestamp(0) }
            .by_day(period)
            .for_each(&mut each)
    };
    add(row);
    let calls = row.outcome.as_ref().and_then(|outcome| outcome.calls.as_ref());
    let Some(calls) = calls.filter(|calls| !calls.followers.is_empty()) else { return };
    let mut like = row.clone();
    for call in &calls.followers {
        like.started_at = call.ended_at - call.run_time;
        if let Some(outcome) = &mut like.outcome {
            (outcome.ended_at, outcome.run_time, outcome.cpu_time) =
                (call.ended_at, call.run_time, call.cpu_time);
        }
        add(&like);
    }
}

/// The part of what ran for `ran`, between `start` and `end`, that falls into the period.
fn seconds_within(period: &Period, start: Timestamp, end: Timestamp, ran: Duration) -> f64 {
    let overlap = end.min(period.end).since(start.max(period.start));
    match end.since(start) {
        Duration::ZERO => ran.as_secs_f64(),
        whole => ran.as_secs_f64() * overlap.div_duration_f64(whole),
    }
}

impl Run<'_> {
    fn end(self) -> Timestamp {
        self.attempt
            .outcome
            .as_ref()
            .map_or(self.now, |outcome| outcome.ended_at)
            .max(self.attempt.started_at)
    }

    pub fn by_day(self, period: &Period) -> impl Iterator<Item = DayUse> {
        let (start, end) = (self.attempt.started_at, self.end());
        let overlaps = end >= period.start && start < period.end;
        let first = start.max(period.start).day();
        let last = end.min(period.end - Duration::from_micros(1)).day();
        (first..=last).filter(move |_| overlaps).map(move |day| {
            let whole = Timestamp::start_of_day(day)..Timestamp::start_of_day(day + 1);
            // A member's measured time may reach a little past its attempt's.
            let from = if day == first { period.start } else { whole.start };
            let until = if day == last { period.end } else { whole.end };
            let totals =
                UsageTotals { attempts: u64::from(day == first), ..self.within(&(from..until)) };
            DayUse { day, span: start.max(whole.start)..end.min(whole.end), totals }
        })
    }

    /// The GPUs that count on one host. `blocked` are all of the host's, if the attempt had it to itself.
    fn gpus(
        self,
        blocked: Option<u32>,
        (ids, share): (&[String], Option<Gpus>),
        tasks: u32,
    ) -> f64 {
        match (blocked, share.or(self.attempt.gpu_share)) {
            (Some(all), _) => f64::from(all),
            (None, Some(share @ Gpus(1..Gpus::DEVICE))) => share.as_f64() * f64::from(tasks),
            (None, _) => ids.len() as f64,
        }
    }

    /// Time for which an attempt was suspended never counts.
    fn within(self, period: &Period) -> UsageTotals {
        let Self { attempt, paused, .. } = self;
        let (start, end) = (attempt.started_at, self.end());
        // Nothing is measured of an attempt that was lost, which held its resources all the same.
        let measured = attempt.outcome.as_ref().filter(|outcome| !outcome.run_time.is_zero());
        let ran =
            measured.map_or(end.since(start).saturating_sub(paused), |outcome| outcome.run_time);
        let seconds = seconds_within(period, start, end, ran);

        let blocked =
            BTreeMap::from_iter(attempt.blocked_gpus.iter().map(|(host, all)| (host, *all)));
        let blocked_on = |host: &String| blocked.get(host).copied();
        let mut spent = UsageTotals::default();
        if attempt.members.is_empty() {
            spent.cpus = f64::from(attempt.cpus) * seconds;
            spent.gpus = self.gpus(blocked_on(&attempt.host), (&attempt.gpus, None), 1) * seconds;
        }
        for member in &attempt.members {
            let start = member.started_at;
            let ran = member.run_time.unwrap_or(end.since(start).saturating_sub(paused));
            let seconds = seconds_within(period, start, start + ran, ran);
            spent.cpus += f64::from(member.cpus) * seconds;
            spent.gpus +=
                self.gpus(blocked_on(&member.host), (&member.gpus, member.gpu_share), member.slots)
                    * seconds;
        }
        if let Some(goodput) = &attempt.goodput {
            let fraction = seconds_within(period, start, end, Duration::from_secs(1));
            let weight = f64::from(attempt.cpus) * fraction;
            spent.goodput = goodput.parts().map(|part| part.as_secs_f64() * weight);
        }
        if let Some(outcome) = measured {
            let fraction = seconds / ran.as_secs_f64();
            spent.cpus_measured = spent.cpus;
            spent.cpus_used = outcome.cpu_time.as_secs_f64() * fraction;
            if let Some(used) = &outcome.gpu_use {
                spent.gpus_measured = used.measured.as_secs_f64() * fraction;
                spent.gpus_busy = used.busy.as_secs_f64() * fraction;
                spent.gpu_joules = used.joules() * fraction;
            }
            if let Some(mem) = attempt.mem.filter(|_| attempt.members.is_empty()) {
                spent.mem_measured = mem.0 as f64 * seconds;
                spent.mem_used = outcome.peak_mem.0 as f64 * seconds;
            }
        }
        spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_counts_for_its_share_of_the_period() {
        let at = |seconds: u64| Timestamp(seconds * 1_000_000);
        let within = |start, end, ran| {
            seconds_within(&(at(100)..at(200)), at(start), at(end), Duration::from_secs(ran))
        };
        assert_eq!(within(120, 130, 10), 10.0);
        assert_eq!(within(50, 150, 100), 50.0);
        assert_eq!(within(0, 400, 200), 50.0, "it was suspended for half of the time");
        assert_eq!(within(0, 50, 50), 0.0);
    }
}
