//! What a daemon sends only to shepherds that it has started itself.
//!
//! Both ends are then the same program, so these types are free to change between releases.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xce_model::job::paths::{OutputOwner, uses_any};
use xce_model::job::{Options, Runtime, Sink};
use xce_model::{AttemptId, Timestamp};
use xce_protocol::message::{Assignment, JobLaunch};

use crate::account::Owner;
use crate::cgroup::Subtree;
use crate::gpu::GpuView;
use crate::journal::Segment;
use crate::shepherd_id::ShepherdId;
use crate::state_folder::StateFolder;
use crate::worker_tag::WorkerTag;

/// What stays the same for a shepherd's whole life.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub id: ShepherdId,
    pub owner: Owner,
    pub site: SiteSettings,
}

/// What all of a daemon's shepherds have in common.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SiteSettings {
    pub host: String,
    pub tag: WorkerTag,
    pub state: StateFolder,
    pub runtime: PathBuf,
    /// The delegated cgroup subtree, if jobs go into cgroups.
    pub cgroups: Option<Subtree>,
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub on_stall: Option<String>,
    pub health_check: Option<String>,
    pub script_timeout: Duration,
    pub kill_grace: Duration,
    /// The worker has a lifetime, so it runs in an allocation that may be taken away.
    pub is_in_allocation: bool,
    /// The host's container runtimes, with the path of each.
    pub containers: Vec<(Runtime, PathBuf)>,
}

impl SiteSettings {
    /// The runtime that runs the job's image, with its path, if the job has an image and one will do.
    pub fn runtime_for(&self, options: &Options) -> Option<&(Runtime, PathBuf)> {
        options.image()?;
        self.containers.iter().find(|(runtime, _)| runtime.suits(options))
    }

    /// Whether the job is a function with no script to run and no stream to pump around each call.
    pub fn runs_calls_alone(&self, job_launch: &JobLaunch) -> bool {
        let options = &job_launch.spec.options;
        let scripts =
            [&self.prolog, &self.epilog, &job_launch.queue_pre_exec, &job_launch.queue_post_exec];
        options.function().is_some()
            && scripts.iter().all(|script| script.is_none())
            && options.pre_exec().or(options.post_exec()).is_none()
            && options.attach().is_none()
    }

    /// Whether the job's calls can follow each other with no work by the shepherd between them.
    pub fn allows_batching(&self, job_launch: &JobLaunch) -> bool {
        let is_for_one = |sink: &Sink| matches!(sink, Sink::File(path) if uses_any(path, b"aJ"));
        let options = &job_launch.spec.options;
        self.runs_calls_alone(job_launch)
            && !options.stdout().into_iter().chain(options.stderr()).any(is_for_one)
            && options.files().is_none()
            && options.checkpoint_signal().is_none()
            // The shepherd does not watch a batch's first moments, so a very short limit could be
            // missed.
            && options.time().is_none_or(|limit| limit > 10 * xce_function::RUN_TIME)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub attempt: AttemptId,
    pub assignment: Assignment,
    pub at: Timestamp,
    pub segment: Segment,
    /// The CPUs to pin the attempt to. With none, the affinity stays as it is.
    pub cpus: Vec<usize>,
    pub gpus: GpuView,
    /// Another element is likely to follow at once, so the shepherd keeps a sandbox that this one
    /// leaves untouched.
    pub expects_next: bool,
    /// For a function, the further elements to call after this one. See [`xce_model::job::Calls`].
    pub batch: xce_model::IndexSet,
    /// The inputs of the attempt's element and of its batch, if they have their own.
    pub inputs: xce_model::job::SomeInputs,
}

/// Whether no earlier attempt of the element has started.
pub fn is_first_start(attempt: AttemptId, assignment: &Assignment) -> bool {
    attempt.number.saturating_sub(assignment.unstarted_attempts) <= 1
}

impl Launch {
    /// Whether the attempt runs the job's command. Otherwise it is a member that only holds its
    /// slots for tasks.
    pub fn runs_command(&self) -> bool {
        self.assignment.membership.as_ref().is_none_or(|membership| membership.runs_command)
    }

    pub fn output_owner(&self) -> OutputOwner {
        let membership = self.assignment.membership.as_ref();
        membership.map_or_else(OutputOwner::default, |it| OutputOwner {
            rank: it.rank,
            generation: it.generation,
            ..OutputOwner::default()
        })
    }
}
