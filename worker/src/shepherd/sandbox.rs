//! A job's scratch folder and cgroup, and when they are handed on to the next job.

use xce_model::JobId;
use xce_model::job::Ending;

use super::attempt::Attempt;
use super::function_process::FunctionProcess;
use super::process::host_fault;
use crate::cgroup::JobCgroup;
use crate::channel::Setup;
use crate::runtime_folder::{self, Scratch};

/// Short elements of an array and the calls of a pool hand the whole sandbox on, and other short jobs
/// only the folder.
pub struct Sandbox {
    /// The process that runs a function. The field comes first, so that the process is dead before
    /// the folder and the cgroup are removed.
    pub function_process: Option<FunctionProcess>,
    pub scratch: Scratch,
    pub cgroup: Option<JobCgroup>,
    pub job: JobId,
    pub is_new: bool,
}

impl Sandbox {
    /// Whether the function process has gone on to a later call of its batch. Only the attempt of
    /// that call may take the sandbox over.
    pub fn has_call_under_way(&self) -> bool {
        self.function_process.as_ref().is_some_and(|process| process.unfinished.is_some())
    }

    /// The cgroup, ready for the next part of the attempt.
    pub fn usable_cgroup(&mut self) -> Result<Option<&JobCgroup>, Ending> {
        if let Some(cgroup) = &mut self.cgroup {
            cgroup.renew_if_spent().map_err(cannot_make_cgroup)?;
        }
        Ok(self.cgroup.as_ref())
    }
}

fn cannot_make_cgroup(error: std::io::Error) -> Ending {
    host_fault("cannot make a cgroup", &error)
}

impl Attempt<'_> {
    /// The sandbox that the last attempt has left if it fits, and otherwise a new one.
    pub(super) fn sandbox(&mut self) -> Result<Sandbox, Ending> {
        let (Setup { id, site, .. }, launch) = (self.setup, self.launch);
        let (job, mem) = (launch.attempt.job, self.runner.control.mem_limit);
        let processes =
            site.cgroups.as_ref().map_or(0, |it| it.processes_for(launch.assignment.cpus));
        let fits = |kept: &mut Sandbox| {
            // A function process that this attempt cannot use is gone already.
            let is_for_this_job = kept.job == job || kept.function_process.is_some();
            is_for_this_job && kept.cgroup.as_ref().is_none_or(|it| it.has_limits(mem, processes))
        };
        let sandbox = match self.kept.take_if(fits) {
            Some(kept) => Sandbox { job, ..kept },
            None => {
                let scratch = self.scratch()?;
                let has_leaf = self.makes_cgroups();
                let create = |subtree| JobCgroup::create(subtree, *id, mem, processes, has_leaf);
                let cgroup =
                    site.cgroups.as_ref().map(create).transpose().map_err(cannot_make_cgroup)?;
                Sandbox { function_process: None, scratch, cgroup, job, is_new: true }
            }
        };
        if let Some(cgroup) = &sandbox.cgroup {
            cgroup.set_cpus(self.runner.control.moved_to.as_ref().unwrap_or(&launch.cpus));
        }
        Ok(sandbox)
    }

    fn scratch(&mut self) -> Result<Scratch, Ending> {
        let Setup { id, owner, site } = self.setup;
        let script = self.prepared.job_launch.spec.script.as_ref().map(|text| text.as_slice());
        let is_bare =
            |kept: &Sandbox| kept.function_process.is_none() && kept.scratch.script.is_none();
        if let Some(left) = self.kept.take().filter(|kept| is_bare(kept) && script.is_none()) {
            return Ok(left.scratch);
        }
        if !runtime_folder::is_intact(&site.runtime) {
            // The daemon makes the runtime folder again before it retries the launch.
            return Err(Ending::NotStarted);
        }
        Scratch::create(self.spare, &id.marker(self.launch.attempt), owner, script).map_err(
            |error| host_fault(&format!("cannot write in {}", site.runtime.display()), &error),
        )
    }
}
