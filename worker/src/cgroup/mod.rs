//! Control groups: the limits that the worker itself is under, and a v2 [`Subtree`] for its jobs.

mod job;
mod scope;
mod subtree;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub use job::JobCgroup;
pub use scope::Anchor;
pub use subtree::{Subtree, SubtreeRequest};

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
        for inner in cgroups_in(path) {
            kill_and_check_empty(&inner);
        }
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
        cgroups_in(path).for_each(|inner| remove(&inner));
        let _ = fs::remove_dir(path);
    }
}

fn cgroups_in(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

/// CPUs as the kernel and systemd list them.
fn cpu_list(cpus: &[usize]) -> String {
    Vec::from_iter(cpus.iter().map(usize::to_string)).join(",")
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn keyed_number(path: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}
