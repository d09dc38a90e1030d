//! Which core and which NUMA node a CPU belongs to, by what Linux shows in sysfs.

use std::fs;

fn folder_of(cpu: usize) -> String {
    format!("/sys/devices/system/cpu/cpu{cpu}")
}

/// The lowest id among the CPUs of the same core. A CPU of which nothing is known is a core of its own.
pub fn core_of(cpu: usize) -> usize {
    let siblings = fs::read_to_string(folder_of(cpu) + "/topology/thread_siblings_list");
    siblings.ok().and_then(|list| list.trim().split([',', '-']).next()?.parse().ok()).unwrap_or(cpu)
}

pub fn node_of(cpu: usize) -> u16 {
    let mut entries = fs::read_dir(folder_of(cpu)).into_iter().flatten().flatten();
    let node =
        entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok());
    node.unwrap_or(0)
}
