//! The cgroup of one job, and its limits.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use xce_model::units::Size;

use super::{Subtree, cpu_list, keyed_number, kill_and_check_empty, number, remove};
use crate::account::privileged;
use crate::shepherd_id::ShepherdId;

/// A cgroup that has processes of its own cannot hand its controllers to cgroups inside it.
const LEAF: &str = "processes";

/// The cgroup of a shepherd's job, which is removed on drop.
pub struct JobCgroup {
    path: PathBuf,
    /// The path within the hierarchy.
    pub name: PathBuf,
    /// The cgroup in which the job's processes start.
    pub folder: File,
    /// The processes start in [`LEAF`], so that a container runtime can make cgroups beside it.
    has_leaf: bool,
    limit: Cell<Option<Size>>,
    /// The most processes and threads, if the subtree can limit them.
    processes: Option<u64>,
    /// The CPUs of the cpuset, if the subtree has cpusets. With none, the job has all of them.
    cpus: Option<RefCell<Vec<usize>>>,
    /// The cgroup's processes have been killed together, by the shepherd or for their memory.
    is_spent: Cell<bool>,
}

impl JobCgroup {
    pub fn create(
        subtree: &Subtree,
        shepherd: ShepherdId,
        limit: Option<Size>,
        processes: u64,
        has_leaf: bool,
    ) -> io::Result<Self> {
        let path = subtree.job_path(shepherd);
        privileged(|| {
            let cgroup = Self {
                name: Path::new("/").join(path.strip_prefix(&subtree.mount).unwrap_or(&path)),
                folder: make(&path, has_leaf)?,
                has_leaf,
                path,
                limit: Cell::new(limit),
                processes: subtree.has_pids.then_some(processes),
                cpus: subtree.has_cpuset.then(RefCell::default),
                is_spent: Cell::new(false),
            };
            cgroup.write_limits()?;
            Ok(cgroup)
        })
    }

    /// Makes the cgroup anew if its processes have been killed, so that it can take the job's next
    /// part. Some kernels kill whatever is later cloned into a cgroup that has been killed, and files
    /// in memory may still hold all of its limit.
    pub fn renew_if_spent(&mut self) -> io::Result<()> {
        if self.is_spent.take() {
            privileged(|| {
                remove(&self.path);
                self.folder = make(&self.path, self.has_leaf)?;
                self.write_limits()
            })?;
            self.set_cpus(&self.cpus.as_ref().map(RefCell::take).unwrap_or_default());
        }
        Ok(())
    }

    fn write_limits(&self) -> io::Result<()> {
        self.set("memory.oom.group", "1")?;
        if let Some(processes) = self.processes {
            self.set("pids.max", &processes.to_string())?;
        }
        self.limit().map_or(Ok(()), |limit| self.set_limit(limit))
    }

    pub fn limit(&self) -> Option<Size> {
        self.limit.get()
    }

    /// Whether the cgroup has the limits that another job needs.
    pub fn has_limits(&self, limit: Option<Size>, processes: u64) -> bool {
        self.limit() == limit && self.processes.is_none_or(|own| own == processes)
    }

    fn set_limit(&self, limit: Size) -> io::Result<()> {
        self.set("memory.max", &limit.0.to_string())?;
        // A kernel without swap accounting has no such file.
        let _ = self.set("memory.swap.max", "0");
        self.limit.set(Some(limit));
        Ok(())
    }

    /// Follows a change to the limit of a job that has started. The job goes on if that fails.
    pub fn raise_limit(&self, limit: Size) {
        if self.limit() != Some(limit)
            && let Err(error) = privileged(|| self.set_limit(limit))
        {
            tracing::error!("cannot set the memory of {} to {limit}: {error}", self.path.display());
        }
    }

    /// Keeps the job on these CPUs, whatever affinity it asks for. A CPU may have gone offline, and
    /// the job is pinned in any case, so a failure is ignored.
    pub fn set_cpus(&self, cpus: &[usize]) {
        if let Some(present) = self.cpus.as_ref().filter(|present| *present.borrow() != cpus) {
            let _ = privileged(|| self.set("cpuset.cpus", &(cpu_list(cpus) + "\n")));
            present.replace(cpus.into());
        }
    }

    pub fn freeze(&self, frozen: bool) -> io::Result<()> {
        privileged(|| self.set("cgroup.freeze", if frozen { "1" } else { "0" }))
    }

    pub fn kill(&self) {
        self.is_spent.set(true);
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
        let ran_out = self.count("memory.events", "oom_kill") > 0;
        self.is_spent.set(self.is_spent.get() || ran_out);
        ran_out
    }

    /// The limit on processes, if it has kept the job from starting one.
    pub fn reached_process_limit(&self) -> Option<u64> {
        let limit = self.processes.filter(|_| self.count("pids.events", "max") > 0)?;
        self.is_spent.set(true);
        Some(limit)
    }

    fn count(&self, file: &str, key: &str) -> u64 {
        privileged(|| keyed_number(&self.path.join(file), key)).unwrap_or(0)
    }

    /// The caller must be [`privileged`].
    fn set(&self, file: &str, value: &str) -> io::Result<()> {
        fs::write(self.path.join(file), value)
    }
}

/// Makes a cgroup, and opens it or its leaf. Its parent is never made, since that would not be
/// delegated. The caller must be [`privileged`].
fn make(path: &Path, has_leaf: bool) -> io::Result<File> {
    match fs::create_dir(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ if has_leaf => make(&path.join(LEAF), false),
        _ => File::open(path),
    }
}

impl Drop for JobCgroup {
    fn drop(&mut self) {
        privileged(|| remove(&self.path));
    }
}
