//! Having the kernel stop a job at the moment when its shepherd dies.
//!
//! The worker may have been killed together with the shepherd, and so may any other process that
//! could stand guard. A job that ran on would then overlap its rerun. So the shepherd holds both ends
//! of a socket pair for each of the job's process groups, and each end signals the group when the
//! other closes.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, test_kill_process_group};

use super::async_io;
use crate::processes::{Pid, Process};

/// The shortest and the longest pause between two searches for new process groups.
pub const SEARCH_PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// There is at most one pair for this many of the descriptors that the shepherd may open, since
/// tasks need descriptors too.
const DESCRIPTORS_PER_PAIR: u64 = 8;

pub struct DeadMansSwitch {
    /// The group of the first process is only stopped, so that a [sweep](crate::sweep) still finds
    /// all that descends from it.
    first: SocketPair,
    first_group: Pid,
    /// The other groups are killed, since a sweep may have nothing to recognise them by.
    others: HashMap<Pid, SocketPair>,
}

impl DeadMansSwitch {
    pub fn new() -> io::Result<Self> {
        Ok(Self { first: SocketPair::new(libc::SIGSTOP)?, first_group: 0, others: HashMap::new() })
    }

    /// Covers the group of a process that the shepherd has just started.
    pub fn cover_first(&mut self, leader: Pid) {
        self.first_group = leader;
        // The call fails only for a group that is already gone.
        let _ = self.first.aim_at(leader);
    }

    /// Covers the groups that the job's `tree` has gained since the last call.
    pub fn cover_descendants(&mut self, tree: &[Process]) {
        // Dropping a pair kills its group, so only the kernel's word that the group is gone will do.
        self.others.retain(|&group, _| {
            let group = rustix::process::Pid::from_raw(group);
            group.is_some_and(|group| test_kill_process_group(group) != Err(Errno::SRCH))
        });
        let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_PER_PAIR;
        for process in tree {
            let group = process.group;
            let is_covered = group == self.first_group || self.others.contains_key(&group);
            // After a shortage, the next search finds the group again.
            if !is_covered
                && (self.others.len() as u64) < most
                && let Ok(pair) = SocketPair::new(libc::SIGKILL)
                && pair.aim_at(group).is_ok()
            {
                self.others.insert(group, pair);
            }
        }
    }
}

/// Both ends raise the signal, since the kernel closes a dead process's files in no promised order.
struct SocketPair([UnixStream; 2]);

impl SocketPair {
    fn new(signal: libc::c_int) -> io::Result<Self> {
        let ends: [UnixStream; 2] = UnixStream::pair()?.into();
        for end in &ends {
            async_io::enable(end, signal)?;
        }
        Ok(Self(ends))
    }

    fn aim_at(&self, group: Pid) -> io::Result<()> {
        self.0.iter().try_for_each(|end| async_io::set_owner(end, -group))
    }
}
