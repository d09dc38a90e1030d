//! The jobs that a command is about, in Slurm's terms.

mod row;
pub mod states;
mod steps;

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use xce_model::job::{JobInfo, JobSpec, JobState, RowDetail};
use xce_model::limits::{JOBS_PER_LIST, PAGE_ROWS};
use xce_model::{IndexSet, JobRef, Timestamp};
use xce_protocol::message::Filter;
use xceclient::Client;

pub use row::{JobRow, NULL, Tres, exit_code, or_null};
pub use steps::{BATCH, Step};

use crate::flags::Flags;
use crate::ids;
use crate::values::{self, Units};
use row::Listing;
use states::State;

/// How long an ended job is still known to `squeue` and `scontrol`.
pub const MIN_JOB_AGE: Duration = Duration::from_secs(300);

/// Which attempts a listing needs, with their steps.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Attempts {
    #[default]
    None,
    Latest,
    /// Each has a row of its own.
    All,
}

/// Which jobs a command is about. `None` is a filter that was not given, and matches every job.
///
/// An empty list matches no job, so that `scancel --name "$unset"` cancels nothing.
#[derive(Default)]
pub struct Selection {
    pub jobs: Option<Vec<JobRef>>,
    pub users: Option<Vec<String>>,
    pub names: Option<Vec<String>>,
    pub queues: Option<Vec<String>>,
    pub accounts: Option<Vec<String>>,
    pub qualities: Option<Vec<String>>,
    pub hosts: Option<HashSet<String>>,
    pub states: Option<Vec<State>>,
    /// Leaves out the jobs that ended before this time.
    pub since: Option<Timestamp>,
    pub includes_history: bool,
    pub attempts: Attempts,
    /// An array's elements that have never started share one row for each state.
    pub joins_elements: bool,
    pub units: Units,
}

/// The earliest end of a job that is still known to `squeue` and `scontrol`.
pub fn recently() -> Timestamp {
    Timestamp::now() - MIN_JOB_AGE
}

/// A user may be given by number.
fn user_name(user: String) -> String {
    let known = user
        .parse()
        .ok()
        .and_then(|uid| nix::unistd::User::from_uid(nix::unistd::Uid::from_raw(uid)).ok()?);
    known.map_or(user, |known| known.name)
}

impl Selection {
    /// Reads the filters, which all of the commands name alike.
    pub fn of(flags: &Flags, client: &Client) -> Result<Self> {
        let states = flags
            .filter("states")
            .filter(|states| !states.iter().any(|it| it.eq_ignore_ascii_case("all")));
        let mut users =
            flags.filter("user").map(|users| Vec::from_iter(users.into_iter().map(user_name)));
        if flags.has("me") && !users.as_ref().is_some_and(Vec::is_empty) {
            users.get_or_insert_default().push(client.greeting().wait()?.name);
        }
        let jobs = flags.filter("jobs").map(|items| {
            anyhow::Ok(
                ids::resolve(
                    client,
                    &Vec::from_iter(items.iter().map(|item| ids::split_step(item).0)),
                )?
                .known,
            )
        });
        Ok(Self {
            jobs: jobs.transpose()?,
            users,
            names: flags.filter("name"),
            queues: flags.filter("partition"),
            accounts: flags.filter("account"),
            qualities: flags.filter("qos"),
            hosts: flags.read("nodelist", values::hosts)?.map(HashSet::from_iter),
            states: states
                .map(|states| states.iter().map(|it| states::named(it)).collect())
                .transpose()?,
            joins_elements: !flags.has("array"),
            units: Units::of(flags)?,
            ..Self::default()
        })
    }

    fn matches(&self, row: &JobRow) -> bool {
        let holds = |list: &Option<Vec<String>>, value: &[u8]| {
            list.as_ref().is_none_or(|list| list.iter().any(|it| it.as_bytes() == value))
        };
        let job = &row.job;
        holds(&self.users, job.user.as_bytes())
            && holds(&self.names, &job.name)
            && holds(&self.queues, job.queue.as_bytes())
            && holds(&self.qualities, row.qos().as_bytes())
            && self.since.zip(job.ended_at).is_none_or(|(since, ended_at)| ended_at >= since)
            && self.states.as_ref().is_none_or(|states| states.contains(&row.state))
            && self
                .hosts
                .as_ref()
                .is_none_or(|hosts| row.hosts().iter().any(|it| hosts.contains(*it)))
            && self
                .accounts
                .as_ref()
                .is_none_or(|accounts| row.account().is_some_and(|it| accounts.contains(&it)))
    }

    /// What to ask the controller for. It can filter by single values, so longer lists are matched here.
    fn filters(&self) -> Vec<Filter> {
        let only =
            |list: &Option<Vec<String>>| list.as_ref().filter(|it| it.len() == 1)?.first().cloned();
        let is_wanted = |ours: &JobState| {
            let theirs = match ours {
                JobState::Pending | JobState::Held => &[states::PENDING][..],
                JobState::Running => &[states::RUNNING],
                JobState::Suspended => &[states::SUSPENDED],
                JobState::Done => &[states::COMPLETED],
                JobState::Cancelled => &[states::CANCELLED],
                JobState::Failed => &states::FAILURES,
            };
            self.attempts != Attempts::All
                && self.states.iter().flatten().any(|state| theirs.contains(state))
        };
        let filter = Filter {
            user: only(&self.users),
            queue: only(&self.queues),
            name: only(&self.names).map(Into::into),
            states: JobState::ALL.into_iter().filter(is_wanted).collect(),
            all: self.includes_history,
            elements: true,
            since: self.since,
            details: Some([0, 1, u32::MAX][self.attempts as usize]),
            ..Filter::default()
        };
        let Some(mut named) = self.jobs.clone() else { return vec![filter] };
        // A whole job comes before its elements, and takes them in.
        named.sort();
        named.dedup_by(|later, first| {
            later == first || (later.job == first.job && first.index.is_none())
        });
        named
            .chunks(JOBS_PER_LIST)
            .map(|jobs| Filter { jobs: jobs.into(), ..filter.clone() })
            .collect()
    }

    /// Hands over the matching rows by rising id, a page at a time.
    pub fn for_each_page(
        &self,
        client: &Client,
        mut take: impl FnMut(Vec<JobRow>) -> Result<()>,
    ) -> Result<()> {
        let listing = Listing::new(client, self.units);
        let joins =
            self.joins_elements && self.jobs.iter().flatten().all(|job| job.index.is_none());
        let (mut request, mut joined) = (Rc::default(), Vec::<JobRow>::new());
        for filter in self.filters() {
            let mut asked = Some(client.job_page(filter.clone(), None, PAGE_ROWS));
            while let Some(page) = asked.take() {
                let page = page.wait()?;
                asked =
                    page.next.map(|after| client.job_page(filter.clone(), Some(after), PAGE_ROWS));
                let mut rows = Vec::with_capacity(page.rows.len());
                for (job, mut detail) in page.rows.into_iter().zip(page.details) {
                    if joined.first().is_some_and(|row| row.job.id != job.id) {
                        rows.append(&mut joined);
                    }
                    request = detail.request.take().map_or(request, Rc::new);
                    for row in self
                        .rows_of(job, detail, &request, &listing)
                        .filter(|row| self.matches(row))
                    {
                        match row.job.index.filter(|_| joins && row.job.attempt == 0) {
                            Some(index) => join(&mut joined, row, index),
                            None => rows.push(row),
                        }
                    }
                }
                take(rows)?;
            }
        }
        take(joined)
    }

    pub fn rows(&self, client: &Client) -> Result<Vec<JobRow>> {
        let mut all = Vec::new();
        self.for_each_page(client, |mut rows| {
            all.append(&mut rows);
            Ok(())
        })?;
        Ok(all)
    }

    fn rows_of(
        &self,
        job: JobInfo,
        detail: RowDetail,
        request: &Rc<JobSpec>,
        listing: &Rc<Listing>,
    ) -> impl Iterator<Item = JobRow> {
        let (state, mut attempts) = (states::of_job(&job), detail.attempts);
        let attempt = attempts.pop_if(|_| state != states::PENDING);
        let row = JobRow {
            job,
            state,
            elements: None,
            request: request.clone(),
            attempt,
            listing: listing.clone(),
        };
        attempts.retain(|attempt| {
            self.attempts == Attempts::All
                && attempt.outcome.as_ref().is_some_and(|it| !it.is_unstarted())
        });
        let earlier =
            Vec::from_iter(attempts.into_iter().map(|attempt| row.of_earlier_attempt(attempt)));
        earlier.into_iter().chain([row])
    }
}

fn join(joined: &mut Vec<JobRow>, row: JobRow, index: u32) {
    match joined.iter_mut().find(|other| other.job.state == row.job.state) {
        Some(alike) => alike.elements.get_or_insert_default().extend([index]),
        None => joined.push(JobRow { elements: Some(IndexSet::from([index])), ..row }),
    }
}
