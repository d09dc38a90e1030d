//! Requests about jobs: submitting, asking and controlling.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use xce_model::job::{
    Environment, Explanation, JobDetail, JobInfo, JobOption, JobSpec, JobState, Options, Revision,
    Submitted, variables,
};
use xce_model::limits::PAGE_ROWS;
use xce_model::{Invalid, JobId, JobRef, invalid};
use xce_protocol::message::{Filter, InputData, JobInput, JobSub, Query, Reply, Request, Resubmit};

use crate::io::UNASSIGNED_KEY;
use crate::pending_answer::expecting;
use crate::{Client, Pending, Result};

/// One page of a listing. A page may be short or empty and still not be the last.
#[derive(Debug, Clone, PartialEq)]
pub struct JobPage {
    pub rows: Vec<JobInfo>,
    /// Where the next page starts, if there is one.
    pub next: Option<JobRef>,
    /// One for each row, if the filter asks for them.
    pub details: Vec<xce_model::job::RowDetail>,
}

/// An ended job or element to submit again, and what to change.
#[derive(Debug, Clone)]
pub struct Resubmission {
    pub job: JobRef,
    /// Takes only an array's elements in these states. Empty means no such limit.
    pub only_states: Vec<JobState>,
    pub revision: Revision,
    /// Takes the place of what the earlier job inherited from its submitter.
    pub environment: Option<Environment>,
}

impl Resubmission {
    /// Takes a new `--cwd` relative to this process's folder, as a submission does.
    pub fn resolve_folder(&mut self) -> Result<(), Invalid> {
        match self.revision.options.cwd() {
            Some(_) => make_folder_absolute(&mut self.revision.options, &std::env::current_dir()),
            None => Ok(()),
        }
    }

    fn into_request(self, dry_run: bool) -> Result<Request, Invalid> {
        let Self { job, only_states, revision, environment } = self;
        revision.options.check()?;
        environment.iter().try_for_each(Environment::check)?;
        let key = UNASSIGNED_KEY;
        Ok(Request::Resubmit(Resubmit { key, job, only_states, revision, environment, dry_run }))
    }
}

impl Client {
    /// Submits all of the jobs or none, with this process's variables, umask and limits. A job
    /// runs in the current folder, or in its `cwd` taken relative to that.
    pub fn submit(&self, jobs: Vec<JobSpec>) -> Pending<Submitted> {
        match submission(jobs, false) {
            Ok(request) => self.request(request, expecting!(Reply::Submitted(done) => done)),
            Err(invalid) => Pending::failed(invalid),
        }
    }

    /// Submits jobs as they are, with `environment` in place of this process's.
    pub fn submit_in(&self, environment: Environment, jobs: Vec<JobSpec>) -> Pending<Submitted> {
        let submission = JobSub { key: UNASSIGNED_KEY, environment, jobs, dry_run: false };
        self.request(Request::JobSub(submission), expecting!(Reply::Submitted(done) => done))
    }

    /// The hosts that the job would start on now, or why it would wait. Nothing is submitted.
    pub fn dry_run(&self, job: JobSpec) -> Pending<Result<Vec<String>, Explanation>> {
        match submission(vec![job], true) {
            Ok(request) => self.request(request, expecting!(Reply::DryRun(verdict) => verdict)),
            Err(invalid) => Pending::failed(invalid),
        }
    }

    /// Submits a new job like an ended one of the same user.
    pub fn resubmit(&self, copy: Resubmission) -> Pending<Submitted> {
        match copy.into_request(false) {
            Ok(request) => self.request(request, expecting!(Reply::Submitted(done) => done)),
            Err(invalid) => Pending::failed(invalid),
        }
    }

    /// [`Self::dry_run`], for a resubmission.
    pub fn dry_resubmit(&self, copy: Resubmission) -> Pending<Result<Vec<String>, Explanation>> {
        match copy.into_request(true) {
            Ok(request) => self.request(request, expecting!(Reply::DryRun(verdict) => verdict)),
            Err(invalid) => Pending::failed(invalid),
        }
    }

    /// The matching jobs, a page at a time.
    pub fn jobs(&self, filter: Filter) -> JobPages {
        JobPages {
            client: self.clone(),
            filter,
            has_begun: false,
            next: None,
            rows_wanted: usize::MAX,
        }
    }

    pub fn job_page(&self, filter: Filter, after: Option<JobRef>, limit: u32) -> Pending<JobPage> {
        let query = Query::Jobs { filter, after, limit };
        self.query(
            query,
            expecting!(Reply::Jobs { rows, next, details } => JobPage { rows, next, details }),
        )
    }

    pub fn job(&self, job: JobRef) -> Pending<JobDetail> {
        self.query(Query::Job(job), expecting!(Reply::Job(detail) => *detail))
    }

    pub fn why(&self, job: JobRef) -> Pending<(JobState, Explanation)> {
        self.query(
            Query::Why(job),
            expecting!(Reply::Why { state, explanation } => (state, explanation)),
        )
    }

    /// Waits for a job to end, and gives its final row.
    pub fn ended(&self, job: JobRef) -> Pending<JobInfo> {
        self.query(Query::Wait(job), expecting!(Reply::Ended(info) => *info))
    }

    /// Gives the job if it has ended, without waiting for that. A wait whose time is up calls this,
    /// so that even the shortest wait finds a job that ended long ago. An absent controller delays
    /// it by a second at most.
    pub fn ended_already(&self, job: JobRef) -> Result<Option<JobInfo>> {
        let detail = self.job(job).wait_timeout(Duration::from_secs(1)).transpose()?;
        Ok(detail.map(|detail| detail.info).filter(|info| info.state.has_ended()))
    }

    /// Sends input to an attached job. The answer comes once the job has taken the input, or has
    /// ended.
    pub fn input(&self, job: JobId, data: InputData) -> Pending<()> {
        self.command(Request::Input(JobInput { job, data }))
    }
}

fn submission(mut jobs: Vec<JobSpec>, dry_run: bool) -> Result<Request, Invalid> {
    xce_model::job::check_submission(&jobs)?;
    let (here, is_bulk) = (std::env::current_dir(), jobs.len() > 1);
    for (position, job) in jobs.iter_mut().enumerate() {
        make_folder_absolute(&mut job.options, &here).and_then(|()| job.check()).map_err(
            |cause| match is_bulk {
                true => invalid!("the job at position {position}: {cause}"),
                false => cause,
            },
        )?;
    }
    let environment = xce_system::capture_environment();
    environment.check()?;
    Ok(Request::JobSub(JobSub { key: UNASSIGNED_KEY, environment, jobs, dry_run }))
}

/// Makes the job's folder absolute.
pub(crate) fn make_folder_absolute(
    options: &mut Options,
    here: &std::io::Result<PathBuf>,
) -> Result<(), Invalid> {
    let given = Path::new(options.cwd().map_or(OsStr::new(""), |cwd| OsStr::from_bytes(cwd)));
    if given.is_relative() {
        let here = here.as_ref().map_err(|cause| {
            invalid!("cannot find the current folder ({cause}); give an absolute --cwd")
        })?;
        let folder: PathBuf = here.join(given).components().collect();
        options.set(JobOption::Cwd(folder.into_os_string().into_vec().into()));
    }
    Ok(())
}

/// The job or array element that this process is part of.
pub fn calling_job() -> Result<JobRef, Invalid> {
    let job = std::env::var(variables::JOB_ID)
        .map_err(|_| invalid!("this is not a job: {} is not set", variables::JOB_ID))?;
    match std::env::var(variables::ARRAY_INDEX) {
        Ok(index) if !index.is_empty() => format!("{job}_{index}").parse(),
        _ => job.parse(),
    }
}

/// Whether this is one of the job's own processes. The shell of `xcectl alloc` knows its job, and is
/// not part of it.
pub fn runs_in(job: JobRef) -> bool {
    std::env::var_os(variables::MARKER).is_some() && calling_job().is_ok_and(|own| own == job)
}

/// The pages of a listing. Each but the first is fetched while the one before it is read. The iterator
/// yields no empty page, and ends after an error.
pub struct JobPages {
    client: Client,
    filter: Filter,
    has_begun: bool,
    next: Option<Pending<JobPage>>,
    rows_wanted: usize,
}

impl JobPages {
    /// Ends after this many rows.
    pub fn limit(self, rows: usize) -> Self {
        Self { rows_wanted: rows, ..self }
    }

    fn ask(&mut self, after: Option<JobRef>) {
        let limit = self.rows_wanted.min(PAGE_ROWS as usize) as u32;
        if limit > 0 {
            self.next = Some(self.client.job_page(self.filter.clone(), after, limit));
        }
    }
}

impl Iterator for JobPages {
    type Item = Result<Vec<JobInfo>>;

    fn next(&mut self) -> Option<Self::Item> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.ask(None);
        }
        loop {
            let page = match self.next.take()?.wait() {
                Ok(page) => page,
                Err(error) => return Some(Err(error)),
            };
            self.rows_wanted = self.rows_wanted.saturating_sub(page.rows.len());
            if page.next.is_some() {
                self.ask(page.next);
            }
            if !page.rows.is_empty() {
                return Some(Ok(page.rows));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_taken_relative_to_the_current_one() {
        for (given, settled) in
            [(None, "/home/ann"), (Some("./run/"), "/home/ann/run"), (Some("/tmp"), "/tmp")]
        {
            let mut job = JobSpec::command(["true"]).unwrap();
            job.options.extend(given.map(|cwd| JobOption::Cwd(cwd.into())));
            make_folder_absolute(&mut job.options, &Ok("/home/ann".into())).unwrap();
            assert_eq!(job.options.cwd().unwrap(), settled);
        }
    }

    #[test]
    fn a_bad_job_in_a_bulk_submission_is_named() {
        let jobs = vec![JobSpec::command(["true"]).unwrap(), JobSpec::default()];
        let error = submission(jobs, false).unwrap_err();
        assert_eq!(error.0, "the job at position 1: the job has no command");
    }
}
