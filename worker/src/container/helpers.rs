//! Telling a job's own processes from those of its container runtime.
//!
//! The runtime's helpers pass signals on, or die of them and take the container's file system
//! along. So signals go only to the job's own processes, and the helpers get nothing but KILL.

use std::path::Path;

use xce_model::job::Runtime;

use crate::processes::{self, Pid, Process};

/// The processes in `tree` that a signal for the job is meant for, parents first. While a container
/// is still starting, that is the runtime itself.
pub fn without_helpers(runtime: Option<Runtime>, tree: &[Process]) -> Vec<Process> {
    let mut own = tree.to_vec();
    match runtime {
        None => {}
        Some(Runtime::Apptainer) => own.retain(|process| !is_apptainers(process)),
        Some(Runtime::Podman) => {
            let monitors = tree.iter().filter(|process| is_monitor(process));
            let contained = Vec::from_iter(monitors.flat_map(|monitor| contained(monitor, tree)));
            if !contained.is_empty() {
                return contained;
            }
            own.retain(|process| is_shepherds_child(process) && process.name() == b"podman");
        }
    }
    own
}

/// Whether `tree` has nothing but the runtime's helpers, which can take seconds to clear up.
pub fn has_only_helpers(runtime: Runtime, tree: &[Process]) -> bool {
    match runtime {
        Runtime::Apptainer => tree.iter().all(is_apptainers),
        Runtime::Podman => tree.iter().filter(|it| is_shepherds_child(it)).all(|child| {
            is_podmans_pause(child)
                || matches!(&child.name()[..], b"podman" | b"fuse-overlayfs")
                || (is_monitor(child) && contained(child, tree).is_empty())
        }),
    }
}

fn is_apptainers(process: &Process) -> bool {
    // Recent releases put the image's name after these words.
    let is_starter =
        process.arguments().first().is_some_and(|it| it.starts_with(b"Apptainer runtime parent"));
    let is_fuse =
        |link: std::path::PathBuf| link.read_link().is_ok_and(|to| to == Path::new("/dev/fuse"));
    is_starter || process.descriptors().any(is_fuse)
}

/// Podman starts each container through a monitor, which leaves Podman's session.
fn is_monitor(process: &Process) -> bool {
    is_shepherds_child(process) && process.name() == b"conmon"
}

/// Whether the process is the monitor of the container that has this name.
pub fn monitors(process: &Process, container: &str) -> bool {
    is_monitor(process) && process.arguments().iter().any(|word| word == container.as_bytes())
}

fn contained(monitor: &Process, tree: &[Process]) -> Vec<Process> {
    let outside = monitor.mount_namespace();
    let mut below = processes::trees(tree, |process| process.parent == monitor.pid);
    below.retain(|process| process.mount_namespace() != outside);
    below
}

/// Whether the process only holds rootless Podman's namespaces for its next use. It never exits, and
/// ignores TERM.
pub fn is_podmans_pause(process: &Process) -> bool {
    is_shepherds_child(process) && is_name_of_pause(&process.name())
}

/// Whether the process is a monitor or a pause process, of any job or of none.
pub fn holds_podmans_namespaces(process: &Process) -> bool {
    let name = process.name();
    !process.is_dead && (name == b"conmon" || is_name_of_pause(&name))
}

fn is_name_of_pause(name: &[u8]) -> bool {
    matches!(name, b"catatonit" | b"podman pause")
}

fn is_shepherds_child(process: &Process) -> bool {
    process.parent == std::process::id() as Pid
}
