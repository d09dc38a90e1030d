//! The verbs that act on jobs, named by id or by filter.

use std::ffi::OsString;

use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::job::{Controlled, JobState};
use xce_model::signal::Signal;
use xce_model::{JobRef, invalid};
use xce_protocol::message::{Filter, JobVerb};
use xceclient::Client;

use crate::job_options::{JobOptions, hide_if_immutable};
use crate::jobs::{Filters, misspelling};

#[derive(Args)]
pub struct Targets {
    /// Jobs, or array elements as ID_INDEX. Without ids, filters pick among your own jobs, or
    /// those of --user
    #[arg(value_name = "ID")]
    ids: Vec<JobRef>,
    /// All of your live jobs
    #[arg(short, long, conflicts_with = "ids")]
    all: bool,
    #[command(flatten)]
    filters: Filters,
}

impl Targets {
    fn is_filtered(&self) -> bool {
        self.filters != Filters::default()
    }

    fn is_empty(&self) -> bool {
        self.ids.is_empty() && !self.all && !self.is_filtered()
    }

    pub fn apply(self, verb: JobVerb, global: &GlobalOptions) -> CommandResult {
        if self.is_empty() {
            Err(invalid!("name the jobs: by id, with a filter such as --name, or with --all"))?;
        }
        let client = global.client()?;
        let only_states = self.filters.states.clone();
        let mut refusals = 0;
        let mut report = |answer: Controlled| {
            for (job, fault) in &answer.refused {
                print::note(about(*job, &fault.text));
            }
            refusals += answer.refused.len();
        };
        if self.all || self.is_filtered() {
            // Having nothing left to cancel is no mistake, whereas a misspelt name is.
            let mut is_satisfied = !self.is_filtered();
            let names_user = self.filters.user.is_some();
            let mut filter = self.into_filter(&verb, &client)?;
            client.control_matching(&verb, &filter, &only_states, |answer| {
                report(answer);
                is_satisfied = true;
            })?;
            if !is_satisfied {
                filter.user = filter.user.filter(|_| names_user);
                let hint = misspelling(&client, &filter)?.map(|hint| format!(": {hint}"));
                anyhow::bail!("no job matches{}", hint.unwrap_or_default());
            }
        } else {
            report(client.control_all(&verb, &self.ids, &only_states)?);
        }
        Ok(status::of(refusals == 0))
    }

    fn into_filter(self, verb: &JobVerb, client: &Client) -> xceclient::Result<Filter> {
        let takes_ended_jobs = *verb == JobVerb::Requeue && self.is_filtered();
        let mut filter = self.filters.among(self.ids);
        filter.all = filter.states.iter().any(|state| state.has_ended());
        if filter.states.is_empty() && !takes_ended_jobs {
            filter.states = JobState::ALL.into_iter().filter(|state| !state.has_ended()).collect();
        }
        if filter.jobs.is_empty() && filter.user.is_none() {
            filter.user = Some(client.greeting().wait()?.name);
        }
        Ok(filter)
    }
}

/// The text of a refusal, with the job's id in front unless the text names the job already.
fn about(job: JobRef, refusal: &str) -> String {
    let id = job.to_string();
    let mut words =
        refusal.split(|character: char| !character.is_alphanumeric() && character != '_');
    if words.any(|word| word == id) { refusal.into() } else { format!("job {id}: {refusal}") }
}

#[derive(Args)]
#[command(after_help = examples!("checkpoint 12", "checkpoint --done"))]
pub struct Checkpoint {
    /// Says instead that the checkpoint is complete [default: for the job that runs this]
    #[arg(long)]
    done: bool,
    #[command(flatten)]
    targets: Targets,
}

impl Checkpoint {
    pub fn execute(mut self, global: &GlobalOptions) -> CommandResult {
        if self.done && self.targets.is_empty() {
            self.targets.ids.push(xceclient::calling_job()?);
        }
        let verb = if self.done { JobVerb::CheckpointDone } else { JobVerb::Checkpoint };
        self.targets.apply(verb, global)
    }
}

#[derive(Args)]
#[command(after_help = examples!("signal USR1 12", "signal --main HUP --name server"))]
pub struct SendSignal {
    /// A name, such as USR1, or a number
    #[arg(value_name = "SIG")]
    signal: Signal,
    /// Only to each job's first process, instead of all of them
    #[arg(long)]
    main: bool,
    /// Only to the tasks that each job has started with `xcectl tasks`
    #[arg(long, conflicts_with = "main")]
    tasks: bool,
    #[command(flatten)]
    targets: Targets,
}

impl SendSignal {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self { signal, main: main_only, tasks, targets } = self;
        let verb = if tasks {
            JobVerb::SignalTasks(signal)
        } else {
            JobVerb::Signal { signal, main_only }
        };
        targets.apply(verb, global)
    }
}

#[derive(Args)]
#[command(mut_args = hide_if_immutable, after_help = examples!(
    "update 12 --time 4h",
    "update --where-name sweep --state pending --mem 8G --priority -1",
))]
pub struct Update {
    /// Jobs. Without ids, filters pick among your own jobs, or those of --user
    #[arg(value_name = "ID")]
    ids: Vec<JobRef>,
    /// All of your live jobs
    #[arg(short, long, conflicts_with = "ids")]
    all: bool,
    /// Only jobs in these states, such as pending,held
    #[arg(short, long = "state", value_name = "STATE", value_delimiter = ',')]
    states: Vec<JobState>,
    /// Only this user's jobs
    #[arg(short, long)]
    user: Option<String>,
    /// Only jobs in this queue, as --queue moves them
    #[arg(long, value_name = "QUEUE")]
    where_queue: Option<String>,
    /// Only jobs of this name, as --name renames them
    #[arg(long, value_name = "NAME")]
    where_name: Option<OsString>,
    #[command(flatten)]
    options: JobOptions,
}

impl Update {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let Self { ids, all, states, user, where_queue: queue, where_name: name, options } = self;
        let options = options.parse()?;
        if options.is_empty() {
            Err(invalid!("say what to change, such as --time 4h"))?;
        }
        let filters = Filters { states, queue, user, name };
        Targets { ids, all, filters }.apply(JobVerb::Update(options), global)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_its_job_once() {
        let job = "12".parse().unwrap();
        assert_eq!(about(job, "job 12 is done"), "job 12 is done");
        assert_eq!(about(job, "it waits for 120"), "job 12: it waits for 120");
    }
}
