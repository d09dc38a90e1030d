//! Control groups: the limits that the worker itself is under, and a v2 subtree for its jobs.
//!
//! A cgroup that hands a controller to its children can hold no process. So the worker and its
//! shepherds move into one leaf of the subtree, and each job gets another.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use xce_model::units::Size;

use crate::account::privileged;
use crate::shepherd_id::ShepherdId;

const DAEMON_LEAF: &str = "xce-daemons";

/// The folder of this process's cgroup, and the mount that it is in. `controller` picks a v1
/// hierarchy, and `None` the v2 one.
fn own(controller: Option<&str>) -> Option<(PathBuf, PathBuf)> {
    let lists = |list: &str, name| list.split(',').any(|listed| listed == name);
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers, controller.unwrap_or("")).then_some(Path::new(path))
    })?;
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    String::from_utf8_lossy(&mounts).lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let matches = match (&source.split(' ').collect::<Vec<_>>()[..], controller) {
            (["cgroup2", ..], None) => true,
            (["cgroup", _, options], Some(name)) => lists(options, name),
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3).filter(|_| matches);
        let (root, point) = (fields.next()?, Path::new(fields.next()?));
        Some((point.join(path.strip_prefix(root).ok()?), point.into()))
    })
}

pub fn memory_limit() -> Option<u64> {
    tightest(Some("memory"), "memory.limit_in_bytes").or_else(|| tightest(None, "memory.max"))
}

pub fn process_limit() -> Option<u64> {
    tightest(Some("pids"), "pids.max").or_else(|| tightest(None, "pids.max"))
}

/// The lowest limit in this process's cgroup and those above it.
fn tightest(controller: Option<&str>, file: &str) -> Option<u64> {
    let (own, mount) = own(controller)?;
    let above = own.ancestors().take_while(|folder| folder.starts_with(&mount));
    above.filter_map(|folder| number(&folder.join(file))).min()
}

/// Prepares the cgroup subtree for jobs. Unless `insist`, the subtree must have been delegated to
/// this process.
pub fn claim_subtree(insist: bool) -> anyhow::Result<PathBuf> {
    let (mut subtree, _) = own(None).context("cgroup v2 is not mounted")?;
    if subtree.ends_with(DAEMON_LEAF) {
        subtree.pop();
    } else if subtree.extension().is_some_and(|kind| kind == "service") {
        // Once the service's cgroup had children with controllers, systemd could not start the next
        // worker in it.
        ensure!(insist, "the unit lacks DelegateSubgroup={DAEMON_LEAF}, which needs systemd 254");
    }
    let shown = subtree.display();
    let lists_memory = |file| {
        let list = fs::read_to_string(subtree.join(file)).unwrap_or_default();
        list.split_whitespace().any(|name| name == "memory")
    };
    ensure!(lists_memory("cgroup.controllers"), "{shown} has no memory controller");

    let members = fs::read_to_string(subtree.join("cgroup.procs"))?;
    let is_marked = ["trusted.delegate", "user.delegate"]
        .into_iter()
        .any(|name| rustix::fs::getxattr(&subtree, name, &mut [0; 8]).is_ok());
    // A desktop gives its user the cgroup of every terminal, but the worker must not move the shell
    // that is in it.
    let user = rustix::process::geteuid();
    let is_ours_alone = !user.is_root()
        && subtree.metadata()?.uid() == user.as_raw()
        && members.lines().all(|pid| pid.parse() == Ok(std::process::id()));
    ensure!(insist || is_marked || is_ours_alone, "{shown} is not delegated to this worker");

    let is_root_cgroup = !subtree.join("cgroup.type").exists();
    if !is_root_cgroup {
        let leaf = subtree.join(DAEMON_LEAF);
        fs::create_dir_all(&leaf).with_context(|| format!("cannot make a cgroup in {shown}"))?;
        for pid in members.lines() {
            // The process may have exited. If it stays in the subtree, enabling the controller
            // fails below.
            let _ = fs::write(leaf.join("cgroup.procs"), pid);
        }
    }
    if !lists_memory("cgroup.subtree_control") {
        fs::write(subtree.join("cgroup.subtree_control"), "+memory")
            .with_context(|| format!("cannot enable the memory controller below {shown}"))?;
    }
    Ok(subtree)
}

pub fn job_path(subtree: &Path, shepherd: ShepherdId) -> PathBuf {
    subtree.join(format!("xce-job-{shepherd}"))
}

/// Kills a cgroup's processes, and says whether there were none.
pub fn kill_and_check_empty(path: &Path) -> bool {
    if keyed_number(&path.join("cgroup.events"), "populated").is_none_or(|flag| flag == 0) {
        return true;
    }
    // `cgroup.kill` is new in Linux 5.14.
    if fs::write(path.join("cgroup.kill"), "1").is_err() {
        let members = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
        let pids = members.lines().filter_map(|pid| pid.parse().ok());
        pids.for_each(|pid| crate::processes::signal(pid, libc::SIGKILL));
    }
    false
}

/// Lets the processes of a frozen cgroup run again.
pub fn thaw(path: &Path) -> io::Result<()> {
    fs::write(path.join("cgroup.freeze"), "0")
}

/// Removes a cgroup that has no processes, with any that its job made inside it.
pub fn remove(path: &Path) {
    if fs::remove_dir(path).is_err() {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let inner = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        inner.for_each(|entry| remove(&entry.path()));
        let _ = fs::remove_dir(path);
    }
}

/// The cgroup of a shepherd's job, which is removed on drop.
pub struct JobCgroup {
    path: PathBuf,
    pub folder: File,
    limit: Cell<Option<Size>>,
}

impl JobCgroup {
    pub fn create(path: PathBuf, limit: Option<Size>) -> io::Result<Self> {
        let folder = privileged(|| fs::create_dir_all(&path).and_then(|()| File::open(&path)))?;
        let cgroup = Self { path, folder, limit: Cell::new(None) };
        if let Some(limit) = limit {
            cgroup.set_limit(limit)?;
        }
        Ok(cgroup)
    }

    pub fn limit(&self) -> Option<Size> {
        self.limit.get()
    }

    fn set_limit(&self, limit: Size) -> io::Result<()> {
        self.set("memory.max", &limit.0.to_string())?;
        self.set("memory.oom.group", "1")?;
        // A kernel without swap accounting has no such file.
        let _ = self.set("memory.swap.max", "0");
        self.limit.set(Some(limit));
        Ok(())
    }

    /// Follows a change to the limit of a job that has started. The job goes on if that fails.
    pub fn raise_limit(&self, limit: Size) {
        if self.limit() != Some(limit)
            && let Err(error) = self.set_limit(limit)
        {
            tracing::error!("cannot set the memory of {} to {limit}: {error}", self.path.display());
        }
    }

    pub fn freeze(&self, frozen: bool) -> io::Result<()> {
        self.set("cgroup.freeze", if frozen { "1" } else { "0" })
    }

    pub fn kill(&self) {
        privileged(|| kill_and_check_empty(&self.path));
    }

    /// The peak of the cgroup's memory, which Linux has only since 5.19, less the page cache that the
    /// cgroup holds now. The figure is too low if the cache has grown since the peak of the rest.
    pub fn peak(&self) -> Option<u64> {
        const NOT_WORTH_A_READ: u64 = 16 << 20;
        privileged(|| {
            let peak = number(&self.path.join("memory.peak"))?;
            if peak < NOT_WORTH_A_READ {
                return Some(peak);
            }
            let stat = self.path.join("memory.stat");
            let cache = ["active_file", "inactive_file"].map(|key| keyed_number(&stat, key));
            Some(peak.saturating_sub(cache.into_iter().flatten().sum()))
        })
    }

    pub fn ran_out_of_memory(&self) -> bool {
        privileged(|| keyed_number(&self.path.join("memory.events"), "oom_kill")) > Some(0)
    }

    fn set(&self, file: &str, value: &str) -> io::Result<()> {
        privileged(|| fs::write(self.path.join(file), value))
    }
}

impl Drop for JobCgroup {
    fn drop(&mut self) {
        privileged(|| remove(&self.path));
    }
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn keyed_number(path: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
