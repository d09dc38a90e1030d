//! Who holds what now, and who has used what over a period.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use xce_model::fault::Fault;
use xce_model::job::AttemptInfo;
use xce_model::limits::{PAGE_ROWS, SLOT_ROWS};
use xce_model::metrics::{HostShare, UsageKey, UsageQuery, UsageTotals};
use xce_model::resources::Resources;

use xce_model::units::Gpus;
use xce_model::{JobId, JobRef, Timestamp};
use xce_protocol::message::Reply;

use super::Context;
use super::function_calls::unpack;
use crate::commit::{Clock, LiveState};
use crate::state::Job;

/// A page ends after about this many attempts.
const PAGE_ATTEMPTS: usize = 20_000;

pub(super) fn slots(live: &LiveState) -> Vec<HostShare> {
    let mut rows = Vec::<HostShare>::new();
    let allocations =
        live.state.allocations().hosts.iter().flat_map(|host| host.allocations.values());
    for held in allocations.filter(|held| !held.activity.is_preempted()) {
        let (job, is_full) = (held.attempt.job, rows.len() == SLOT_ROWS);
        let Resources { cpus, gpus, .. } = held.grant.resources;
        match rows.last_mut().filter(|last| last.job == job && last.host == held.host) {
            Some(row) => {
                row.cpus = row.cpus.saturating_add(cpus);
                row.gpus = Gpus(row.gpus.0.saturating_add(gpus.0));
            }
            None if is_full => break,
            None => {
                // The name is cut short, since a label needs no more and all the rows must fit one
                // frame.
                let name = live.state.job(job).map(|job| job.spec.name().iter().take(64).copied());
                let name = Vec::from_iter(name.into_iter().flatten()).into();
                let (host, user) = (held.host.clone(), held.shape.user.clone());
                rows.push(HostShare { host, job, name, user, cpus, gpus });
            }
        }
    }
    rows
}

impl Context<'_> {
    pub(super) fn usage(&self, query: &UsageQuery) -> Result<Reply, Fault> {
        let from = query.from.unwrap_or(JobId(0).into());
        let (in_memory, now) = {
            let live = self.shared.live.read();
            (live.state.jobs().table().by_id().clone(), live.now(Clock::read()))
        };
        self.shared.read_history(|history| {
            // Each source gives one job more than a page, which is where the next page starts.
            let limit = PAGE_ROWS as usize + 1;
            let archived =
                history.jobs_ended_since(query.since, query.from.map(|it| it.job), limit)?;
            let live = in_memory.range(from.job..).map(|(_, job)| job.clone()).take(limit);
            let jobs: BTreeMap<JobId, Arc<Job>> =
                archived.into_iter().chain(live).map(|job| (job.id, job)).collect();

            let (mut sums, mut seen) = (BTreeMap::<UsageKey, UsageTotals>::new(), 0);
            let mut next = jobs.keys().nth(limit - 1).map(|&id| JobRef::from(id));
            for job in jobs.values().take(limit - 1).filter(|job| job.progress().is_some()) {
                let first = from.index.filter(|_| job.id == from.job).unwrap_or(0);
                let room = PAGE_ATTEMPTS.saturating_sub(seen);
                let end = history.element_after(job.id, first, room)?;
                let elements = first..=end.map_or(u32::MAX, |end| end - 1);
                let running = job.attempts().filter(|(id, attempt)| {
                    elements.contains(&id.index) && !attempt.is_prefetched()
                });
                let ended =
                    history.attempts_in(job.id, elements.clone())?.into_iter().flat_map(unpack);
                // History may have moved on since the job was read, so its attempts replace the
                // running ones.
                let attempts: BTreeMap<_, _> = running
                    .map(|(id, attempt)| {
                        let paused = now.since(attempt.since).saturating_sub(attempt.elapsed(now));
                        (attempt.info(job.reference(id.index).index), paused)
                    })
                    .chain(ended.map(|attempt| (attempt, Duration::ZERO)))
                    .map(|(attempt, paused)| ((attempt.index, attempt.number), (attempt, paused)))
                    .collect();
                seen += attempts.len();
                let sum = sums.entry(self.usage_key(job)).or_default();
                for (attempt, paused) in attempts.values() {
                    *sum += spent(job, attempt, *paused, query, now);
                }
                if let Some(end) = end {
                    next = Some(JobRef::element(job.id, end));
                    break;
                }
                if seen >= PAGE_ATTEMPTS {
                    next = Some(JobId(job.id.0 + 1).into());
                    break;
                }
            }
            Ok(Reply::Usage {
                rows: sums.into_iter().filter(|(_, it)| it.attempts > 0).collect(),
                next,
            })
        })
    }

    fn usage_key(&self, job: &Job) -> UsageKey {
        let is_own = self.actor().is_ok_and(|actor| actor.may_manage(job));
        let account = job.spec.options.account().filter(|_| is_own).cloned();
        UsageKey { user: job.user.to_string(), queue: job.queue().into(), account }
    }
}

/// The part of what ran for `run_time`, between `start` and `end`, that falls into the period.
fn seconds_within(period: &UsageQuery, start: Timestamp, end: Timestamp, ran: Duration) -> f64 {
    let overlap = end.min(period.until).since(start.max(period.since));
    match end.since(start) {
        Duration::ZERO => ran.as_secs_f64(),
        whole => ran.as_secs_f64() * overlap.div_duration_f64(whole),
    }
}

/// Time for which an attempt was suspended never counts. A run time that a worker has measured leaves
/// it out, and for a live attempt it is `paused`.
fn spent(
    job: &Job,
    attempt: &AttemptInfo,
    paused: Duration,
    period: &UsageQuery,
    now: Timestamp,
) -> UsageTotals {
    let (start, outcome) = (attempt.started_at, attempt.outcome.as_ref());
    let end = outcome.map_or(now, |outcome| outcome.ended_at);
    if end < period.since || start >= period.until {
        return UsageTotals::default();
    }
    // Nothing is measured of an attempt that was lost, which held its resources all the same.
    let measured = outcome.filter(|outcome| !outcome.run_time.is_zero());
    let ran = measured.map_or(end.since(start).saturating_sub(paused), |outcome| outcome.run_time);
    let seconds = seconds_within(period, start, end, ran);
    let asked = || job.shape(job.variant_of(attempt.index.unwrap_or(0))).request.per_task.gpus;

    let gpus = |ids: &[String], sized: Option<Gpus>, tasks: u32| match sized.unwrap_or_else(asked) {
        share @ Gpus(1..Gpus::DEVICE) => share.as_f64() * f64::from(tasks),
        _ => ids.len() as f64,
    };

    let mut spent = UsageTotals { attempts: 1, ..UsageTotals::default() };
    if attempt.members.is_empty() {
        spent.cpus = f64::from(attempt.cpus) * seconds;
        spent.gpus = gpus(&attempt.gpus, attempt.gpu_share, 1) * seconds;
    }
    for member in &attempt.members {
        let start = member.started_at;
        let ran = member.run_time.unwrap_or(end.since(start).saturating_sub(paused));
        let seconds = seconds_within(period, start, start + ran, ran);
        spent.cpus += f64::from(member.cpus) * seconds;
        spent.gpus += gpus(&member.gpus, member.gpu_share, member.slots) * seconds;
    }
    if let Some(outcome) = measured {
        spent.cpus_measured = spent.cpus;
        spent.cpus_used = outcome.cpu_time.as_secs_f64() * seconds / ran.as_secs_f64();
        if let Some(used) = &outcome.gpu_use {
            let within = seconds / ran.as_secs_f64();
            spent.gpus_measured = used.measured.as_secs_f64() * within;
            spent.gpus_busy = used.busy.as_secs_f64() * within;
            spent.gpu_joules = used.joules() * within;
        }
        if let Some(mem) = attempt.mem.filter(|_| attempt.members.is_empty()) {
            spent.mem_measured = mem.0 as f64 * seconds;
            spent.mem_used = outcome.peak_mem.0 as f64 * seconds;
        }
    }
    spent
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_counts_for_its_share_of_the_period() {
        let at = |seconds: u64| Timestamp(seconds * 1_000_000);
        let period = UsageQuery { since: at(100), until: at(200), from: None };
        let within =
            |start, end, ran| seconds_within(&period, at(start), at(end), Duration::from_secs(ran));
        assert_eq!(within(120, 130, 10), 10.0);
        assert_eq!(within(50, 150, 100), 50.0);
        assert_eq!(within(0, 400, 200), 50.0, "it was suspended for half of the time");
        assert_eq!(within(0, 50, 50), 0.0);
    }
}
