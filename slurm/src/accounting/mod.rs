//! The commands that read Slurm's accounting, and the records that they show.

mod associations;
mod fields;
mod json;
pub mod sacct;
pub mod sacctmgr;
pub mod seff;
pub mod sprio;
pub mod sshare;
pub mod sstat;

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use xce_model::job::ProcessUse;
use xce_model::{JobRef, Timestamp};
use xceclient::Client;

pub use fields::FIELDS;

use crate::ids;
use crate::listing::states::{self, State};
use crate::listing::{Attempts, JobRow, Selection, Step, Tres, exit_code};

/// A job's allocation, or one of its steps.
pub struct Record {
    pub row: Rc<JobRow>,
    pub step: Option<Step>,
}

/// The steps that a list of ids names, as in `12.0` or `12.batch`. An id without a dot names all.
struct NamedSteps(HashSet<(JobRef, Option<String>)>);

impl NamedSteps {
    fn of(client: &Client, items: &[String]) -> Result<Self> {
        let mut named = HashSet::new();
        if items.iter().any(|item| item.contains('.')) {
            for (job, step) in items.iter().map(|item| ids::split_step(item)) {
                named.extend(
                    ids::resolve(client, &[job])?
                        .known
                        .into_iter()
                        .map(|job| (job, step.map(String::from))),
                );
            }
        }
        Ok(Self(named))
    }

    fn includes(&self, record: &Record) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let (element, step) = (record.row.job.reference(), record.step.as_ref().map(Step::id));
        let is_named =
            |job: JobRef| self.0.contains(&(job, None)) || self.0.contains(&(job, step.clone()));
        is_named(element) || is_named(element.job.into())
    }
}

impl Record {
    /// The record of the allocation, and then those of the steps.
    fn all_of(row: JobRow) -> impl Iterator<Item = Self> {
        let (steps, row) = (row.steps(), Rc::new(row));
        [None]
            .into_iter()
            .chain(steps.into_iter().map(Some))
            .map(move |step| Self { row: row.clone(), step })
    }

    /// The running steps of the selected jobs. `items` are the ids as the user wrote them.
    pub fn running_steps(
        client: &Client,
        selection: Selection,
        items: &[String],
    ) -> Result<Vec<Self>> {
        let selection = Selection {
            attempts: Attempts::Latest,
            states: Some(vec![states::RUNNING, states::SUSPENDED]),
            ..selection
        };
        let named = NamedSteps::of(client, items)?;
        let is_running =
            |record: &Self| record.step.as_ref().is_some_and(|step| step.ended_at.is_none());
        Ok(selection
            .rows(client)?
            .into_iter()
            .flat_map(Self::all_of)
            .filter(|it| is_running(it) && named.includes(it))
            .collect())
    }

    fn with_step(&self, job: String) -> String {
        match &self.step {
            Some(step) => format!("{job}.{}", step.id()),
            None => job,
        }
    }

    pub fn id(&self) -> String {
        self.with_step(self.row.id())
    }

    pub fn name(&self) -> String {
        self.step.as_ref().map_or_else(|| self.row.job.name.to_string(), |step| step.name.clone())
    }

    pub fn state(&self) -> State {
        self.step.as_ref().map_or(self.row.state, |step| step.state)
    }

    /// The signal with which XCE has ended a job shows in its steps alone.
    fn exit_code(&self) -> (u8, u8) {
        let has_ended_by_itself = [states::COMPLETED, states::FAILED].contains(&self.row.state);
        let of_job = self.row.job.exit.filter(|_| has_ended_by_itself);
        exit_code(self.state(), self.step.as_ref().map_or(of_job, |step| step.exit))
    }

    pub fn host_list(&self) -> String {
        self.step.as_ref().map_or_else(|| self.row.host_list(), |step| step.hosts.clone())
    }

    pub fn allocated(&self) -> Tres {
        self.step.as_ref().map_or_else(|| self.row.allocated(), |step| step.allocated)
    }

    pub fn start(&self) -> Option<Timestamp> {
        self.step.as_ref().map_or(self.row.start(), |step| Some(step.started_at))
    }

    fn end(&self) -> Option<Timestamp> {
        self.step.as_ref().map_or(self.row.job.ended_at, |step| step.ended_at)
    }

    pub fn elapsed(&self) -> Duration {
        self.step.as_ref().map_or_else(|| self.row.elapsed(), Step::elapsed)
    }

    fn used(&self) -> ProcessUse {
        let outcome = self.row.attempt.as_ref().and_then(|attempt| attempt.outcome.as_ref());
        let of_job = outcome.map(|it| ProcessUse {
            cpu_time: it.cpu_time,
            system_time: it.system_time,
            peak_mem: it.peak_mem,
        });
        self.step.as_ref().map_or(of_job, |step| step.used).unwrap_or_default()
    }
}
