//! Applying verbs to jobs.

use std::collections::{BTreeSet, VecDeque};

use xce_model::fault::FaultKind;
use xce_model::job::{Controlled, JobInfo, JobState};
use xce_model::limits::JOBS_PER_LIST;
use xce_model::{JobRef, invalid};
use xce_protocol::message::{Filter, JobControl, JobVerb, Query, Reply, Request, RequestKey};

use crate::io::UNASSIGNED_KEY;
use crate::pending_answer::expecting;
use crate::{Client, Error, Pending, Result};

/// The controller lists one page of jobs while it acts on another, and others' requests wait behind no more.
const PAGES_AHEAD: usize = 1;

impl Client {
    /// Applies a verb to each job separately, so some may be refused. Unless `only_states` is
    /// empty, elements in other states are left alone.
    pub fn control(
        &self,
        verb: JobVerb,
        jobs: Vec<JobRef>,
        only_states: Vec<JobState>,
    ) -> Pending<Controlled> {
        self.send_control(JobControl { key: UNASSIGNED_KEY, verb, jobs, only_states })
    }

    /// Like [`Self::control`], for any number of jobs. They are sent in order, and the call blocks.
    pub fn control_all(
        &self,
        verb: &JobVerb,
        jobs: &[JobRef],
        only_states: &[JobState],
    ) -> Result<Controlled> {
        let mut all = Controlled::default();
        for (number, some) in jobs.chunks(JOBS_PER_LIST).enumerate() {
            match self.control(verb.clone(), some.into(), only_states.into()).wait() {
                Ok(Controlled { affected, refused }) => {
                    all.affected += affected;
                    all.refused.extend(refused);
                }
                Err(error) if number == 0 => return Err(error),
                Err(error) => {
                    let jobs = number * JOBS_PER_LIST;
                    return Err(Error::Partial { jobs, answer: all, cause: error.into() });
                }
            }
        }
        Ok(all)
    }

    /// Applies a verb to every job that the filter lets through, and gives the answer for each page of them.
    pub fn control_matching(
        &self,
        verb: &JobVerb,
        filter: &Filter,
        only_states: &[JobState],
        mut take: impl FnMut(Controlled),
    ) -> Result<()> {
        // A page that has to be repeated is overtaken by the next, whose jobs may depend on its own.
        let most_sent = if verb.is_requeue() { 0 } else { PAGES_AHEAD };
        let (mut after, mut sent) = (None, VecDeque::new());
        loop {
            let query = Query::JobIds { filter: filter.clone(), after };
            let page = self.query(query, expecting!(Reply::JobIds { ids, next } => (ids, next)));
            let next = page.wait().map(|(ids, next)| {
                if !ids.is_empty() {
                    sent.push_back(self.control(verb.clone(), ids, only_states.into()));
                }
                next
            });
            // Even if the listing has failed, the caller must hear of the pages that were sent.
            let is_last = !matches!(next, Ok(Some(_)));
            while (sent.len() > most_sent || is_last)
                && let Some(oldest) = sent.pop_front()
            {
                let mut answer = oldest.wait()?;
                if *verb == JobVerb::Cancel {
                    self.forgive_ended(&mut answer)?;
                }
                take(answer);
            }
            after = next?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// A job may end between its listing and its cancelling, if only because its dependency was cancelled.
    fn forgive_ended(&self, answer: &mut Controlled) -> Result<()> {
        let conflicts =
            answer.refused.iter().filter(|(_, fault)| fault.kind == FaultKind::Conflict);
        let jobs = Vec::from_iter(conflicts.map(|(job, _)| *job));
        if jobs.is_empty() {
            return Ok(());
        }
        let mut ended = BTreeSet::new();
        for page in self.jobs(Filter { jobs, ..Filter::default() }) {
            ended.extend(page?.iter().filter(|row| row.state.has_ended()).map(JobInfo::reference));
        }
        answer.refused.retain(|(job, _)| !ended.contains(job));
        Ok(())
    }

    fn send_control(&self, control: JobControl) -> Pending<Controlled> {
        if control.jobs.len() > JOBS_PER_LIST {
            return Pending::failed(invalid!("one request may name at most {JOBS_PER_LIST} jobs"));
        }
        self.request(Request::JobControl(control), expecting!(Reply::Controlled(done) => done))
    }

    /// Like [`Self::control`] for one job, whose refusal is then the error. The call blocks.
    pub(crate) fn control_job(&self, job: JobRef, verb: JobVerb) -> Result<()> {
        match self.control(verb, vec![job], Vec::new()).wait()?.refused.pop() {
            Some((_, fault)) => Err(fault.into()),
            None => Ok(()),
        }
    }

    /// Like [`Self::control`], but for an hour any client that repeats `key` gets the first answer.
    pub fn control_once(
        &self,
        key: u128,
        verb: JobVerb,
        jobs: Vec<JobRef>,
        only_states: Vec<JobState>,
    ) -> Pending<Controlled> {
        let key = RequestKey { session: key, sequence: 1, oldest_open: 1 };
        self.send_control(JobControl { key, verb, jobs, only_states })
    }
}
