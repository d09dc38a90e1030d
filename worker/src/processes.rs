//! Finding processes through `/proc`, and signalling them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use xce_model::signal::Broadcast;

pub type Pid = libc::pid_t;
/// A file's device and inode.
pub type FileId = (u64, u64);

/// The kernel's `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// A process's resident bytes.
pub struct Resident {
    /// Anonymous and shared memory, which the kernel cannot simply take back.
    pub own: u64,
    pub of_files: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    pub group: Pid,
    pub session: Pid,
    /// The letter for the process's state, as in proc(5).
    state: char,
    /// Only the process's exit status is left.
    pub is_dead: bool,
    /// When the process started, in clock ticks since boot.
    pub started: u64,
    /// The process has called `execve` since it was forked.
    has_executed: bool,
    resident_pages: u64,
    /// The CPU time of the process, and of the children that it has reaped.
    pub cpu_ticks: u64,
}

/// A pid with bounds on its process's start, which tell the process from a later one with the same
/// pid. Reading the clock before and after a spawn costs far less than asking `/proc` for the exact
/// start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UniquePid {
    pub pid: Pid,
    pub between: (u64, u64),
}

impl UniquePid {
    pub fn of(process: &Process) -> Self {
        Self { pid: process.pid, between: (process.started, process.started) }
    }

    pub fn is_of(&self, process: &Process) -> bool {
        process.pid == self.pid && (self.between.0..=self.between.1).contains(&process.started)
    }
}

/// The present, in the unit of [`Process::started`].
pub fn ticks() -> u64 {
    let (now, rate) = (clock_gettime(ClockId::Boottime), rustix::param::clock_ticks_per_second());
    now.tv_sec as u64 * rate + now.tv_nsec as u64 * rate / 1_000_000_000
}

impl Process {
    /// Reads a process's status, or returns `None` if the process is gone.
    pub fn read(pid: Pid) -> io::Result<Option<Self>> {
        match fs::read(format!("/proc/{pid}/stat")) {
            Ok(stat) => Ok(Self::parse(pid, &stat)),
            Err(error) if crate::shortage::is_shortage(&error) => Err(error),
            Err(_) => Ok(None),
        }
    }

    fn parse(pid: Pid, stat: &[u8]) -> Option<Self> {
        // The process chooses its own name, which may hold any byte.
        let (_, after_name) = stat.rsplit_once_str(") ")?;
        let fields: Vec<_> = after_name.to_str().ok()?.split(' ').take(22).collect();
        // The fields are numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: field(4)? as Pid,
            group: field(5)? as Pid,
            session: field(6)? as Pid,
            state: fields[0].chars().next()?,
            // A zombie whose other threads run on is alive.
            is_dead: matches!(fields[0], "Z" | "X") && field(20)? <= 1,
            started: field(22)?,
            has_executed: field(9)? & FORKED_WITHOUT_EXEC == 0,
            resident_pages: field(24)?,
            cpu_ticks: (14..=17).filter_map(field).sum(),
        })
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    /// Whether the process runs, or sleeps in a way that a signal would interrupt.
    pub fn can_take_signals(&self) -> bool {
        matches!(self.state, 'R' | 'S')
    }

    /// The links in `/proc` to the process's open files.
    pub fn descriptors(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten();
        entries.flatten().map(|entry| entry.path())
    }

    /// The process's proportional part of the pages of those files that are `wanted`.
    pub fn mapped_bytes(&self, wanted: impl Fn(FileId) -> bool) -> u64 {
        let (mut is_wanted, mut all, mut copied) = (false, 0, 0);
        for line in self.file("smaps").lines() {
            if let Some(file) = mapped_file(line) {
                is_wanted = wanted(file);
            } else if is_wanted {
                all += kilobytes_in(line, "Pss:").unwrap_or(0);
                copied += kilobytes_in(line, "Anonymous:").unwrap_or(0);
            }
        }
        all.saturating_sub(copied)
    }

    /// The process's [own](Resident::own) memory, with each shared page divided among the processes
    /// that share it. Linux has the figure since 5.3.
    pub fn proportional_bytes(&self) -> Option<u64> {
        let text = self.file("smaps_rollup");
        let own = || Some(kilobytes_in(&text, "Pss_Anon:")? + kilobytes_in(&text, "Pss_Shmem:")?);
        own().or_else(|| Some(kilobytes_in(&text, "Pss:")?.min(self.resident().own)))
    }

    pub fn resident(&self) -> Resident {
        let status = self.file("status");
        let [all, of_files] =
            ["VmRSS:", "RssFile:"].map(|name| kilobytes_in(&status, name).unwrap_or(0));
        Resident { own: all.saturating_sub(of_files), of_files }
    }

    pub fn shares_address_space_with(&self, parent: &Self) -> bool {
        const KCMP_VM: libc::c_int = 1;
        if self.has_executed {
            return false;
        }
        // SAFETY: this kind of comparison takes no pointers.
        match unsafe { libc::syscall(libc::SYS_kcmp, self.pid, parent.pid, KCMP_VM, 0, 0) } {
            // Not every kernel or sandbox allows the call. `fork` leaves files' pages out, so a
            // child of exactly its parent's size is very likely not a copy.
            -1 => self.resident_pages == parent.resident_pages,
            order => order == 0,
        }
    }

    pub fn threads(&self) -> Vec<Pid> {
        let entries = fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
    }

    /// The value that the variable had when the process was executed.
    pub fn variable(&self, name: &str) -> Option<String> {
        let environment = self.file("environ");
        let mut entries = environment.split(|&byte| byte == 0);
        let value =
            entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        Some(value?.to_str_lossy().into())
    }

    pub fn arguments(&self) -> Vec<Vec<u8>> {
        self.file("cmdline").split(|&byte| byte == 0).map(Into::into).collect()
    }

    /// The name that `ps` shows.
    pub fn name(&self) -> Vec<u8> {
        self.file("comm").trim_ascii_end().into()
    }

    /// The list of the process's mappings, with the paths of their files.
    pub fn mappings(&self) -> Vec<u8> {
        self.file("maps")
    }

    pub fn mount_namespace(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/ns/mnt", self.pid)).ok()
    }

    pub fn real_user(&self) -> Option<u32> {
        let status = self.file("status");
        let ids = status.lines().find_map(|line| line.strip_prefix(b"Uid:"))?;
        ids.to_str().ok()?.split_whitespace().next()?.parse().ok()
    }

    /// One of the process's files in `/proc`, which is empty if it cannot be read.
    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(format!("/proc/{}/{name}", self.pid)).unwrap_or_default()
    }
}

/// The file in the line with which `smaps` begins a mapping.
fn mapped_file(line: &[u8]) -> Option<FileId> {
    let mut fields =
        line.fields_with(char::is_whitespace).skip(3).map_while(|field| field.to_str().ok());
    let (major, minor) = fields.next()?.split_once(':')?;
    let [major, minor] = [major, minor].map(|number| u32::from_str_radix(number, 16).ok());
    Some((rustix::fs::makedev(major?, minor?), fields.next()?.parse().ok()?))
}

/// The bytes in a line such as `MemTotal: 1024 kB`.
pub fn kilobytes_field(path: impl AsRef<Path>, name: &str) -> Option<u64> {
    kilobytes_in(&fs::read(path).ok()?, name)
}

fn kilobytes_in(text: &[u8], name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name.as_bytes()))?;
    Some(value.to_str().ok()?.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

pub fn all() -> io::Result<Vec<Process>> {
    let names = fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    pids.filter_map(|pid| Process::read(pid).transpose()).collect()
}

/// The processes in `table` that `is_root` picks, with all their descendants.
pub fn trees(table: &[Process], is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let (mut found, others): (Vec<Process>, Vec<_>) = table.iter().partition(|p| is_root(p));
    let mut children = HashMap::<Pid, Vec<Process>>::new();
    others.into_iter().for_each(|other| children.entry(other.parent).or_default().push(other));
    let mut visited = 0;
    while let Some(parent) = found.get(visited) {
        found.extend(children.remove(&parent.pid).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Every descendant of this process, parents first.
pub fn descendants() -> io::Result<Vec<Process>> {
    let own = std::process::id() as Pid;
    // Not every kernel lists children, and without the lists all processes must be read.
    if !Path::new("/proc/thread-self/children").exists() {
        return Ok(trees(&all()?, |process| process.parent == own));
    }
    let (mut found, mut unvisited, mut seen) = (Vec::new(), vec![own], HashSet::new());
    while let Some(parent) = unvisited.pop() {
        for thread in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
            let list = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            let children = list.split(' ').filter_map(|pid| pid.parse().ok());
            for child in children.filter(|&child| seen.insert(child)) {
                found.extend(Process::read(child)?);
                unvisited.push(child);
            }
        }
    }
    Ok(found)
}

/// Sends KILL to every descendant and to its process group. No descendant may share this process's
/// group.
pub fn kill_descendants() {
    for process in descendants().unwrap_or_default() {
        signal(process.pid, libc::SIGKILL);
        // A group dies all at once, so nothing escapes by forking faster than we look.
        signal(-process.group, libc::SIGKILL);
    }
}

/// Signals a process, or with a negative pid its group. A target that is already gone is no error.
pub fn signal(pid: Pid, signal: libc::c_int) {
    // 0 and -1 stand for our own group and for everything.
    if pid.abs() > 1 {
        // SAFETY: `kill` touches no memory.
        unsafe { libc::kill(pid, signal) };
    }
}

/// Whether the process group has a process that this one may signal.
pub fn has_group(group: Pid) -> bool {
    rustix::process::Pid::from_raw(group)
        .is_some_and(|group| rustix::process::test_kill_process_group(group).is_ok())
}

/// Signals one of the processes that all get this signal. The signals that `xcectl tasks` passes on
/// carry `kind` as their value.
pub fn broadcast(pid: Pid, number: libc::c_int, kind: Broadcast) {
    use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    let value = libc::sigval { sival_ptr: std::ptr::without_provenance_mut(kind as usize) };
    let is_passed_on = matches!(number, SIGHUP | SIGINT | SIGQUIT | SIGTERM | SIGUSR1 | SIGUSR2);
    // SAFETY: `sigqueue` only copies the value.
    if !is_passed_on || unsafe { libc::sigqueue(pid, number, value) } != 0 {
        signal(pid, number);
    }
}

/// The pid that the kernel has given out last.
pub fn last_pid() -> Option<Pid> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().nth(4)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_fields() {
        let stat = b"9 (a) Z 1 \xff) S 4 5 6 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 777 0 0 0";
        let process = Process::parse(9, stat).unwrap();
        assert_eq!((process.parent, process.session, process.started), (4, 6, 777));
        assert!(!process.is_dead);
    }

    #[test]
    fn a_child_is_a_descendant_and_matches_its_birth() {
        let before = ticks();
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let unique_pid = UniquePid { pid: child.id() as Pid, between: (before, ticks()) };
        let found = descendants();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(found.unwrap().iter().any(|process| unique_pid.is_of(process)));
    }
}
