//! One page of a listing of jobs, from memory and history together.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;

use xce_model::fault::Fault;
use xce_model::job::{AttemptInfo, JobInfo, JobState, Reason};
use xce_model::limits::{JOBS_PER_LIST, PAGE_ROWS};
use xce_model::{IndexSet, JobId, JobRef, invalid};
use xce_protocol::message::{Filter, Reply};

use super::Context;
use crate::state::{Job, Status};

/// The most jobs in memory that one page looks at, so that a rare filter cannot hold a vcpu for
/// long.
const SCANNED_PER_PAGE: usize = 20_000;
/// The most ids in history that one page of a search looks at.
const SEARCHED_PER_PAGE: u64 = 100_000;

/// About the most hosts that the pending reasons of one page look at.
const HOSTS_SEEN_PER_PAGE: usize = 200_000;
const FEWEST_SHAPES_EXPLAINED: usize = 4;

/// Jobs in the listing's order, each with the elements that were named, if any were.
#[derive(Default)]
struct Candidates {
    jobs: Vec<(Arc<Job>, Option<IndexSet>)>,
    /// The last id that was looked at, if there may be more beyond it.
    horizon: Option<JobId>,
}

impl Candidates {
    fn rows(
        &self,
        filter: &Filter,
        after: Option<JobRef>,
    ) -> impl Iterator<Item = (&Arc<Job>, Option<u32>)> {
        self.jobs.iter().flat_map(move |(job, named)| {
            let resume = after.filter(|after| after.job == job.id).and_then(|after| after.index);
            rows_of(filter, job, named.as_ref(), resume).map(move |index| (job, index))
        })
    }
}

fn passes(filter: &Filter, job: &Job) -> bool {
    filter.user.as_ref().is_none_or(|user| *user == *job.user)
        && filter.queue.as_ref().is_none_or(|queue| queue == job.queue())
        && filter.name.as_ref().is_none_or(|name| name == job.spec.name())
        && filter.since.zip(job.ended_at).is_none_or(|(since, ended_at)| ended_at >= since)
        && filter.search.as_ref().is_none_or(|part| has_part(job.spec.name(), part))
}

fn has_part(name: &[u8], part: &[u8]) -> bool {
    part.is_empty() || name.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part))
}

/// The part of `ids` that one page of a search looks at, as no index helps it, and its far end if
/// there is more beyond.
fn searched(
    filter: &Filter,
    ids: RangeInclusive<JobId>,
    last_job: JobId,
) -> (RangeInclusive<JobId>, Option<JobId>) {
    let (first, last) = (ids.start().0, ids.end().0.min(last_job.0));
    if filter.search.is_none() || last.saturating_sub(first) <= SEARCHED_PER_PAGE {
        return (ids, None);
    }
    let (low, high) = (JobId(last - SEARCHED_PER_PAGE), JobId(first + SEARCHED_PER_PAGE));
    match filter.newest_first {
        true => (low..=JobId(last), Some(low)),
        false => (JobId(first)..=high, Some(high)),
    }
}

fn passes_states(filter: &Filter, job: &Job) -> bool {
    let counts = job.results.counts();
    let by_element = filter.elements || job.ended_at.is_none();
    let has =
        |&state: &JobState| if by_element { counts[state] > 0 } else { counts.overall() == state };
    filter.states.is_empty() || filter.states.iter().any(has)
}

/// The ids that a page may hold. A cursor inside an array keeps that array in.
fn id_range(filter: &Filter, after: Option<JobRef>) -> RangeInclusive<JobId> {
    let Some(JobRef { job, index }) = after else { return JobId(0)..=JobId(u64::MAX) };
    let step = u64::from(index.is_none());
    match filter.newest_first {
        true => JobId(0)..=JobId(job.0.saturating_sub(step)),
        false => JobId(job.0.saturating_add(step))..=JobId(u64::MAX),
    }
}

impl Context<'_> {
    pub(super) fn list(
        &self,
        filter: &Filter,
        after: Option<JobRef>,
        limit: u32,
    ) -> Result<Reply, Fault> {
        let limit = limit.clamp(1, PAGE_ROWS) as usize;
        let candidates = self.candidates(filter, after, limit)?;
        let mut wanted = candidates.rows(filter, after);
        let mut page: Vec<_> = wanted.by_ref().take(limit).collect();
        let mut has_more = wanted.next().is_some();
        let mut details = Vec::new();
        if let Some(attempts) = filter.details {
            details = self.row_details(&page, attempts)?;
            has_more |= details.len() < page.len();
            page.truncate(details.len());
        }
        let next = match has_more {
            true => page.last().map(|&(job, index)| JobRef { job: job.id, index }),
            false => candidates.horizon.map(JobRef::from),
        };
        let mut rows = match filter.details {
            Some(1..) => page
                .iter()
                .zip(&details)
                .map(|(&(job, index), it)| row(job, index, it.attempts.last()))
                .collect(),
            _ => self.rows(&page)?,
        };
        self.add_reasons(&page, &mut rows);
        Ok(Reply::Jobs { rows, next, details })
    }

    pub(super) fn list_ids(&self, filter: &Filter, after: Option<JobRef>) -> Result<Reply, Fault> {
        let candidates = self.candidates(filter, after, PAGE_ROWS as usize)?;
        let mut wanted =
            candidates.rows(filter, after).map(|(job, index)| JobRef { job: job.id, index });
        let ids = Vec::from_iter(wanted.by_ref().take(PAGE_ROWS as usize));
        let next = match wanted.next() {
            Some(_) => ids.last().copied(),
            None => candidates.horizon.map(JobRef::from),
        };
        Ok(Reply::JobIds { ids, next })
    }

    fn candidates(
        &self,
        filter: &Filter,
        after: Option<JobRef>,
        limit: usize,
    ) -> Result<Candidates, Fault> {
        let ids = id_range(filter, after);
        match filter.jobs.is_empty() {
            true => self.scan(filter, ids, limit),
            false => self.named(filter, &ids, limit),
        }
    }

    fn named(
        &self,
        filter: &Filter,
        ids: &RangeInclusive<JobId>,
        limit: usize,
    ) -> Result<Candidates, Fault> {
        if filter.jobs.len() > JOBS_PER_LIST {
            return Err(invalid!("one request may name at most {JOBS_PER_LIST} jobs").into());
        }
        let mut by_job = BTreeMap::<JobId, Vec<JobRef>>::new();
        for &target in filter.jobs.iter().filter(|target| ids.contains(&target.job)) {
            by_job.entry(target.job).or_default().push(target);
        }
        let mut groups: Vec<_> = by_job.into_iter().collect();
        if filter.newest_first {
            groups.reverse();
        }
        let horizon = groups.get(limit).map(|_| groups[limit - 1].0);
        let mut candidates = Candidates { jobs: Vec::new(), horizon };
        for (id, targets) in groups.into_iter().take(limit) {
            let job = self.find(id.into())?.job;
            targets.iter().try_for_each(|&target| {
                crate::state::lookup::check_element(&job.results, target)
            })?;
            // Naming the whole job takes in its elements.
            let elements: Option<IndexSet> = targets.iter().map(|target| target.index).collect();
            if passes(filter, &job) && (elements.is_some() || passes_states(filter, &job)) {
                candidates.jobs.push((job, elements));
            }
        }
        Ok(candidates)
    }

    fn scan(
        &self,
        filter: &Filter,
        ids: RangeInclusive<JobId>,
        limit: usize,
    ) -> Result<Candidates, Fault> {
        // A copy shares its nodes with the state, so the scan needs no lock.
        let in_memory = self.shared.live.read().state.jobs().table().by_id().clone();
        let mut range = in_memory.range(ids.clone());
        let ordered =
            std::iter::from_fn(
                || if filter.newest_first { range.next_back() } else { range.next() },
            );
        let matches = |job: &Job| passes(filter, job) && passes_states(filter, job);
        let mut found = BTreeMap::new();
        let mut horizons = Vec::new();
        for (scanned, (&id, job)) in (1..).zip(ordered) {
            if matches(job) {
                found.insert(id, job.clone());
            }
            if found.len() > limit || scanned == SCANNED_PER_PAGE {
                horizons.push(id);
                break;
            }
        }
        if filter.all {
            let last_job = self.shared.live.read().state.jobs().table().last_id();
            let (ids, horizon) = searched(filter, ids, last_job);
            horizons.extend(horizon);
            let archived =
                self.shared.read_history(|history| history.jobs(filter, ids, limit + 1))?;
            horizons.extend(archived.get(limit).map(|job| job.id));
            let evicted = archived.into_iter().filter(|job| !in_memory.contains_key(&job.id));
            found.extend(evicted.filter(|job| matches(job)).map(|job| (job.id, job)));
        }

        let nearest =
            if filter.newest_first { horizons.iter().max() } else { horizons.iter().min() };
        let horizon = nearest.copied();
        let within = |id: JobId| {
            horizon.is_none_or(|last| if filter.newest_first { id >= last } else { id <= last })
        };
        let mut jobs: Vec<_> =
            found.into_values().filter(|job| within(job.id)).map(|job| (job, None)).collect();
        if filter.newest_first {
            jobs.reverse();
        }
        Ok(Candidates { jobs, horizon })
    }

    fn rows(&self, page: &[(&Arc<Job>, Option<u32>)]) -> Result<Vec<JobInfo>, Fault> {
        let ended = |job: &Job, index: Option<u32>| {
            index.filter(|&index| job.results.completion(index).is_some())
        };
        let mut last_attempts = HashMap::new();
        if page.iter().any(|&(job, index)| ended(job, index).is_some()) {
            self.shared.read_history(|history| {
                let mut attempts = super::attempts::Attempts::new(history);
                let elements =
                    page.iter().filter_map(|&(job, index)| Some((&**job, ended(job, index)?)));
                attempts.read_ahead(elements.clone())?;
                for (job, index) in elements {
                    let last = attempts.latest(job, index)?;
                    last_attempts.extend(last.map(|last| ((job.id, index), last)));
                }
                Ok(())
            })?;
        }
        let last = |job: &Job, index: Option<u32>| last_attempts.get(&(job.id, index?));
        Ok(page.iter().map(|&(job, index)| row(job, index, last(job, index))).collect())
    }

    /// The scheduler's explanation looks at every host, so it is asked for just twice for each
    /// shape: the first job of a shape may be first in line, and the rest are alike. On a large cluster,
    /// only a page's first shapes are explained.
    fn add_reasons(&self, page: &[(&Arc<Job>, Option<u32>)], rows: &mut [JobInfo]) {
        let hosts = self.shared.live.read().state.hosts().by_name().len();
        let most_shapes = (HOSTS_SEEN_PER_PAGE / hosts.max(1)).max(FEWEST_SHAPES_EXPLAINED);
        let mut by_shape = HashMap::<_, Vec<_>>::new();
        let mut oldest_first: Vec<_> = page.iter().zip(rows).collect();
        oldest_first.sort_by_key(|((job, _), _)| job.id);
        for (&(job, index), row) in oldest_first {
            let waiting =
                !row.state.has_ended() && (row.state != JobState::Running || row.counts.is_none());
            let Some(index) = index.or_else(|| job.nearest_to_starting()).filter(|_| waiting)
            else {
                continue;
            };
            let explain = || self.explain(job, Some(index)).map(|why| why.reason);
            let for_resources =
                job.results.status(index) == Some(Status::Ready) && job.allowance() > 0;
            if !for_resources || self.shared.external.reason(job.id).is_some() {
                row.reason = explain();
                continue;
            }
            let shape = job.shape(job.variant_of(index));
            if by_shape.len() >= most_shapes && !by_shape.contains_key(&shape) {
                row.reason =
                    Some(Reason::new("unexamined", "waits, and `xcectl why` says for what"));
                continue;
            }
            let known = by_shape.entry(shape).or_default();
            if known.len() < 2 {
                known.push(explain());
            }
            row.reason = known.last().cloned().flatten();
        }
    }
}

fn row(job: &Job, index: Option<u32>, last_attempt: Option<&AttemptInfo>) -> JobInfo {
    index.map_or_else(|| job.info(), |index| job.element_info(index, last_attempt))
}

/// The rows that one job gives: itself, or its elements after the one numbered `resume`.
fn rows_of(
    filter: &Filter,
    job: &Job,
    named: Option<&IndexSet>,
    resume: Option<u32>,
) -> impl Iterator<Item = Option<u32>> + use<> {
    let by_element = named.is_some() || (filter.elements && job.results.is_array());
    let mut elements =
        if by_element { job.results.shown_as(&filter.states) } else { IndexSet::new() };
    if let Some(named) = named {
        elements &= named;
    }
    if let Some(last) = resume {
        elements.remove_range(..=last);
    }
    elements.into_iter().map(Some).chain((!by_element).then_some(None))
}
