//! The worker's two folders, and the settings that tell shepherds where they are.
//!
//! The state folder remembers the worker's identity. The runtime folder holds the jobs' scratch
//! space and their access file, and is made again if a cleaner of temporary files removes it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use xce_model::cluster::Timing;
use xce_model::job::Runtime;
use xce_protocol::message::{Fence, Incarnation, Welcome};
use xce_protocol::net::AccessFile;

use super::host::most_memory_for_jobs;
use crate::cgroup::{Anchor, Subtree, SubtreeRequest};
use crate::channel::SiteSettings;
use crate::config::Config;
use crate::state_folder::{Controllers, Identity, StateFolder};
use crate::worker_tag::WorkerTag;
use crate::{container, runtime_folder};

const PROCESSES_PER_CPU: u64 = 4096;

pub struct Folders {
    site: SiteSettings,
    identity: Identity,
    scratch_dir: PathBuf,
    anchor: Option<Anchor>,
    /// The job role's access file, which is useless without a job's token.
    job_access: Option<AccessFile>,
    /// Why the last repair of the runtime folder failed. Launches fail until one succeeds.
    runtime_fault: Option<anyhow::Error>,
    has_runtime_moved: bool,
}

impl Folders {
    /// Claims the cgroup subtree, makes the runtime folder, and saves the identity.
    pub fn prepare(
        config: &Config,
        state: StateFolder,
        mut identity: Identity,
        cluster: &str,
    ) -> anyhow::Result<Self> {
        let (cgroups, anchor) = claim_cgroups(config, &identity)?.unzip();
        let runtime = ensure_runtime(&config.scratch_dir, identity.runtime.as_deref())?;
        identity.runtime = Some(runtime.clone());
        if let Err(error) = state.save(&identity) {
            runtime_folder::remove_runtime(&runtime);
            return Err(error);
        }
        let allowed_runtimes = config.settings.containers.as_deref().unwrap_or(&Runtime::ALL);
        let site = SiteSettings {
            host: config.name.clone(),
            tag: WorkerTag::new(cluster, &config.name, identity.folder),
            state,
            runtime,
            cgroups,
            containers: container::detect(allowed_runtimes),
            is_in_allocation: config.leaves_at.is_some(),
            prolog: config.settings.prolog.clone(),
            epilog: config.settings.epilog.clone(),
            on_stall: config.settings.on_stall.clone(),
            health_check: config.settings.health_check.clone(),
            script_timeout: config.script_timeout,
            kill_grace: Timing::default().kill_grace,
        };
        Ok(Self {
            site,
            identity,
            scratch_dir: config.scratch_dir.clone(),
            anchor: anchor.flatten(),
            job_access: None,
            runtime_fault: None,
            has_runtime_moved: false,
        })
    }

    pub fn site(&self) -> &SiteSettings {
        &self.site
    }

    pub fn incarnation(&self) -> Incarnation {
        Incarnation { folder: self.identity.folder, boot: self.site.state.boot }
    }

    /// The fence of the newest controller that a worker in this folder has obeyed.
    pub fn fence(&self) -> Option<Fence> {
        self.identity.fence
    }

    pub fn runtime_fault(&self) -> Option<&anyhow::Error> {
        self.runtime_fault.as_ref()
    }

    /// Whether the runtime folder has got another path since the last call.
    pub fn take_runtime_moved(&mut self) -> bool {
        std::mem::take(&mut self.has_runtime_moved)
    }

    pub fn handle_timing(&mut self, timing: &Timing) {
        self.site.kill_grace = timing.kill_grace;
    }

    /// Remembers the cluster's list of its controllers, since `own` may be a file that cannot be
    /// changed.
    pub fn handle_controllers(&mut self, learned: Vec<String>, own: &AccessFile) {
        let known = Controllers { learned, in_file: own.controllers.clone() };
        if known != self.identity.controllers {
            self.identity.controllers = known;
            self.save_identity();
            self.repair_runtime();
        }
    }

    /// Remembers the controller's fence, and writes the jobs' access file.
    pub fn handle_welcome(&mut self, welcome: Welcome, own: &AccessFile) {
        if self.identity.fence != Some(welcome.fence) {
            self.identity.fence = Some(welcome.fence);
            self.save_identity();
        }
        let (certificate, key) = (welcome.job_certificate, welcome.job_key);
        self.job_access =
            Some(AccessFile { certificate, key, ca_key: None, candidacy: None, ..own.clone() });
        self.repair_runtime();
    }

    /// Puts back whatever is missing from the runtime folder, and the jobs' scope if that is gone.
    pub fn repair_runtime(&mut self) {
        self.runtime_fault = self.try_to_repair_runtime().err();
    }

    fn try_to_repair_runtime(&mut self) -> anyhow::Result<()> {
        if let Some((subtree, anchor)) = self.site.cgroups.as_ref().zip(self.anchor.as_mut()) {
            subtree.repair(anchor).context("cannot get the jobs' cgroups back")?;
        }
        let runtime = ensure_runtime(&self.scratch_dir, Some(&self.site.runtime))?;
        if runtime != self.site.runtime {
            (self.site.runtime, self.has_runtime_moved) = (runtime.clone(), true);
            self.identity.runtime = Some(runtime);
            self.site.state.save(&self.identity)?;
        }
        let Some(access) = &self.job_access else { return Ok(()) };
        let controllers = access.controllers_with(self.identity.controllers.beside(access));
        let text = AccessFile { controllers, ..access.clone() }.to_text();
        let path = runtime_folder::access_file(&self.site.runtime);
        if std::fs::read(&path).is_ok_and(|found| found == text.as_bytes()) {
            return Ok(());
        }
        xce_system::write_atomically(&path, 0o644, text.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn save_identity(&self) {
        if let Err(error) = self.site.state.save(&self.identity) {
            tracing::warn!("{error:#}");
        }
    }
}

fn claim_cgroups(
    config: &Config,
    identity: &Identity,
) -> anyhow::Result<Option<(Subtree, Option<Anchor>)>> {
    let settings = &config.settings;
    if settings.cgroup == Some(false) {
        return Ok(None);
    }
    let request = SubtreeRequest {
        folder: identity.folder,
        most_memory: most_memory_for_jobs(settings.mem).0,
        processes_per_cpu: settings.processes_per_cpu.map_or(PROCESSES_PER_CPU, |it| it.get()),
        insists: settings.cgroup == Some(true),
    };
    match Subtree::claim(&request) {
        Ok(claimed) => Ok(Some(claimed)),
        Err(error) if request.insists => Err(error.context("`cgroup = true` cannot be met")),
        Err(error) => {
            tracing::info!("jobs get no cgroups, so their memory is sampled: {error:#}");
            Ok(None)
        }
    }
}

fn ensure_runtime(parent: &Path, last: Option<&Path>) -> anyhow::Result<PathBuf> {
    runtime_folder::ensure_runtime(parent, last)
        .with_context(|| format!("cannot make a folder for jobs in {}", parent.display()))
}
