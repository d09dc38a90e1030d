//! Finding a cgroup in which the worker may make others.
//!
//! A cgroup that hands a controller to its children can hold no process. So the shepherds live in
//! one leaf of the subtree, and each job gets another.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::scope::{Anchor, Scope, is_delegated_by_user};
use super::{number, own, process_limit};
use crate::shepherd_id::ShepherdId;

pub const DAEMON_LEAF: &str = "xce-daemons";

/// What a worker wants of its subtree.
pub struct SubtreeRequest {
    /// The id of the worker's state folder. The next worker in that folder gets the same subtree.
    pub folder: u128,
    /// The most memory that all jobs may use together.
    pub most_memory: u64,
    pub processes_per_cpu: u64,
    /// The worker takes its own cgroup if it gets no other, whether or not that is delegated.
    pub insists: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subtree {
    pub(super) path: PathBuf,
    /// Where the hierarchy is mounted.
    pub(super) mount: PathBuf,
    /// The unit that the subtree is, unless the worker was started in the subtree.
    scope: Option<Scope>,
    pub(super) has_cpuset: bool,
    pub(super) has_pids: bool,
    processes_per_cpu: u64,
    /// Half of the processes that the host has room for, which no job may exceed.
    most_processes: u64,
}

impl Subtree {
    /// Takes the worker's own cgroup if that is delegated to it, and otherwise asks systemd for a
    /// scope.
    pub fn claim(request: &SubtreeRequest) -> anyhow::Result<(Self, Option<Anchor>)> {
        let (mut own, mount) = own(None).context("cgroup v2 is not mounted")?;
        let is_in_leaf = own.ends_with(DAEMON_LEAF);
        if is_in_leaf {
            own.pop();
        }
        ensure!(
            lists(&mount.join("cgroup.controllers"), "memory"),
            "cgroup v2 has no memory controller"
        );
        let (path, scope, anchor) = if is_delegated(&own, is_in_leaf) {
            (own, None, None)
        } else {
            let opened = Scope::beside(&own, &mount, request)
                .and_then(|scope| Ok((scope.open(&mount)?, scope)));
            match opened {
                Ok(((path, anchor), scope)) => (path, Some(scope), Some(anchor)),
                Err(_) if request.insists => (own, None, None),
                Err(error) => return Err(error),
            }
        };
        enable_controllers(&path)?;

        let [has_cpuset, has_pids] =
            ["cpuset", "pids"].map(|name| lists(&path.join("cgroup.subtree_control"), name));
        let of_the_kernel = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"];
        let rooms = of_the_kernel.into_iter().filter_map(|file| number(Path::new(file)));
        let most_processes = rooms.chain(process_limit()).min().unwrap_or(u64::MAX) / 2;
        let processes_per_cpu = request.processes_per_cpu;
        let subtree =
            Self { path, mount, scope, has_cpuset, has_pids, processes_per_cpu, most_processes };
        Ok((subtree, anchor))
    }

    /// Gets the scope again if its anchor has died, as it does when somebody stops the unit.
    pub fn repair(&self, anchor: &mut Anchor) -> anyhow::Result<()> {
        if let Some(scope) = self.scope.as_ref().filter(|_| !anchor.is_alive()) {
            let (_, new) = scope.open(&self.mount)?;
            enable_controllers(&self.path)?;
            *anchor = new;
        }
        Ok(())
    }

    /// Moves this process into the subtree, unless it was born there.
    pub fn enter(&self) -> anyhow::Result<()> {
        self.scope.as_ref().map_or(Ok(()), |scope| scope.admit(&self.path, std::process::id()))
    }

    pub fn job_path(&self, shepherd: ShepherdId) -> PathBuf {
        self.path.join(format!("xce-job-{shepherd}"))
    }

    /// How many processes and threads a job with this many CPUs may have.
    pub fn processes_for(&self, cpus: u32) -> u64 {
        self.processes_per_cpu.saturating_mul(cpus.max(1).into()).min(self.most_processes)
    }
}

fn lists(file: &Path, controller: &str) -> bool {
    fs::read_to_string(file).unwrap_or_default().split_whitespace().any(|name| name == controller)
}

fn is_delegated(cgroup: &Path, is_in_leaf: bool) -> bool {
    // Once a service's cgroup has children with controllers, systemd cannot start the next worker at
    // its top.
    if !is_in_leaf && cgroup.extension().is_some_and(|kind| kind == "service") {
        return false;
    }
    let is_marked = ["trusted.delegate", "user.delegate"]
        .into_iter()
        .any(|name| rustix::fs::getxattr(cgroup, name, &mut [0; 8]).is_ok());
    let user = rustix::process::geteuid();
    let is_owned = !user.is_root() && cgroup.metadata().is_ok_and(|it| it.uid() == user.as_raw());
    // A desktop gives its user the cgroup of every terminal, but the worker must not move the shell
    // that is in it.
    let is_alone = members(cgroup).lines().all(|pid| pid.parse() == Ok(std::process::id()));
    let is_ours = is_marked || (is_owned && (is_alone || is_delegated_by_user(cgroup)));
    is_ours && lists(&cgroup.join("cgroup.controllers"), "memory")
}

fn members(cgroup: &Path) -> String {
    fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default()
}

/// Moves the processes at the top of the subtree into its leaf, and hands the controllers down.
fn enable_controllers(subtree: &Path) -> anyhow::Result<()> {
    let shown = subtree.display();
    ensure!(
        lists(&subtree.join("cgroup.controllers"), "memory"),
        "{shown} has no memory controller"
    );
    let is_root_cgroup = !subtree.join("cgroup.type").exists();
    if !is_root_cgroup {
        let leaf = subtree.join(DAEMON_LEAF);
        fs::create_dir_all(&leaf).with_context(|| format!("cannot make a cgroup in {shown}"))?;
        for pid in members(subtree).lines() {
            // The process may have exited. If it stays in the subtree, enabling the controller
            // fails below.
            let _ = fs::write(leaf.join("cgroup.procs"), pid);
        }
    }
    let control = subtree.join("cgroup.subtree_control");
    if !lists(&control, "memory") {
        fs::write(&control, "+memory")
            .with_context(|| format!("cannot enable the memory controller below {shown}"))?;
    }
    for controller in ["+pids", "+cpuset"] {
        // Not every controller is delegated, least of all to users.
        let _ = fs::write(&control, controller);
    }
    Ok(())
}
