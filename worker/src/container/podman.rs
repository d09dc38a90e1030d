//! Podman's command lines, and the folder in which it keeps its run-time state.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use rustix::process::Resource;
use xce_model::job::{ImageKind, variables};

use super::{Container, Invocation, Variable, client, describes_the_host, helpers, joined};
use crate::account::privileged;
use crate::processes::{self, Process};

const RUNTIME_DIR: &str = "XDG_RUNTIME_DIR";
const SESSION_BUS: &str = "DBUS_SESSION_BUS_ADDRESS";
/// Left to systemd, the container would be moved out of the job's cgroup.
const NO_SYSTEMD: &str = "--cgroup-manager=cgroupfs";
/// Whenever runc deletes a container that has no cgroup of its own, it warns on the job's stderr.
/// Podman gives it another log for the errors that keep a container from starting.
const QUIET_RUNTIME: &str = "--runtime-flag=log=/dev/null";
/// Podman 4 warns on the job's stderr that it cannot leave the job's cgroup through the user's bus.
const QUIET_PODMAN: &str = "--log-level=error";

pub fn invocation(container: &Container) -> Invocation {
    let fixed = [
        NO_SYSTEMD,
        QUIET_RUNTIME,
        QUIET_PODMAN,
        "run",
        "--rm",
        "--interactive",
        "--quiet",
        // runc refuses `--cgroups=disabled`.
        "--cgroups=no-conmon",
        "--network=host",
        "--ipc=host",
        // As process 1, the command would ignore every signal for which it has no handler.
        "--pid=host",
        "--log-driver=none",
        "--security-opt=label=disable",
        "--entrypoint=",
    ];
    let mut arguments = Vec::from(fixed.map(BString::from));
    arguments.push(format!("--name={}", container.name).into());
    arguments.push(format!("--label=xce.attempt={}", container.attempt).into());
    arguments.push(joined(&[b"--workdir=", container.cwd.as_os_str().as_bytes()]));
    if let Some(cgroup) = container.writable_cgroup {
        arguments.push(joined(&[b"--cgroup-parent=", cgroup.as_os_str().as_bytes()]));
    }
    if container.has_terminal {
        arguments.push("--tty".into());
    }
    if container.has_extra_descriptor {
        arguments.push("--preserve-fds=1".into());
    }
    if container.is_root {
        // Podman limits the processes only of root's containers.
        arguments.push("--pids-limit=0".into());
    } else {
        arguments.extend(["--userns=keep-id", "--group-add=keep-groups"].map(BString::from));
    }
    for (resource, soft) in container.limits {
        let name = if resource == Resource::Nofile { "nofile" } else { "nproc" };
        let soft = soft.map_or("-1".into(), |soft| soft.to_string());
        arguments.push(format!("--ulimit={name}={soft}:{soft}").into());
    }
    let devices = container.gpus.iter().map(|id| format!("--device=nvidia.com/gpu={id}").into());
    arguments.extend(devices);

    let mut variables = Vec::new();
    for &Variable { name, value, .. } in &container.variables {
        if name == variables::GPUS.as_bytes() {
            let numbers = renumbered(value, container.gpus);
            arguments.push(joined(&[b"--env=", name, b"=", numbers.as_bytes()]));
        } else if describes_the_host(name)
            || [RUNTIME_DIR, SESSION_BUS].map(str::as_bytes).contains(&name)
        {
            // Podman needs the host's values of these for itself.
            arguments.push(joined(&[b"--env=", name, b"=", value]));
        } else if !name.is_empty() && !name.ends_with(b"*") {
            // Only the name is passed, as a value may be a secret and anybody can read a command line.
            arguments.push(joined(&[b"--env=", name]));
            variables.push(joined(&[name, b"=", value]));
        }
    }
    arguments.push(format!("--env-merge=PATH=${{PATH}}:{}", client::programs()).into());

    arguments.extend(container.mount_arguments());
    if matches!(ImageKind::of(container.image), ImageKind::Folder) {
        // With `:O` the container's writes go to a layer of its own.
        let root = container.job_folder.join(OsStr::from_bytes(container.image));
        arguments.extend(["--rootfs".into(), joined(&[root.as_os_str().as_bytes(), b":O"])]);
    } else {
        arguments.push(container.image.into());
    }
    Invocation { arguments, variables }
}

/// The container has only the job's `gpus`, so they are numbered afresh.
fn renumbered(ids: &[u8], gpus: &[String]) -> String {
    let positions =
        ids.split_str(",").filter_map(|id| gpus.iter().position(|it| it.as_bytes() == id));
    Vec::from_iter(positions.map(|position| position.to_string())).join(",")
}

/// The arguments that remove the records of an attempt's containers, which stay if Podman is killed.
pub fn removal(attempt: &str) -> Vec<BString> {
    let filter = format!("--filter=label=xce.attempt={attempt}");
    [NO_SYSTEMD, "rm", "--force", "--time=0", &filter].map(BString::from).into()
}

/// The variables that keep Podman apart from the job's `TMPDIR` and from the user's login sessions.
///
/// Podman records its runtime folder at its first use, and from then on fails without that folder. So
/// it gets one that lasts, and that the user's own Podman can make again.
pub fn own_variables() -> io::Result<Vec<BString>> {
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    // Through the user's bus, Podman would have itself moved out of the job's cgroup.
    let mut variables = vec![format!("{SESSION_BUS}=unix:path=/dev/null").into()];
    if user.is_root() {
        return Ok(variables);
    }
    let (uid, gid) = (user.as_raw(), group.as_raw());
    let make = |path: &Path| DirBuilder::new().mode(0o700).create(path);
    // A user who has first run Podman in a login session has that session's folder on record, which
    // is gone after the logout. Only a worker that runs as root can put it back.
    let of_sessions = session_folder();
    let _ =
        privileged(|| make(&of_sessions).and_then(|()| chown(&of_sessions, Some(uid), Some(gid))));
    // Podman's own rules for systemd-tmpfiles keep a folder of this name, and empty it at boot.
    let lasting = lasting_folder();
    let _ = make(&lasting);
    let is_private = |path: &PathBuf| {
        fs::symlink_metadata(path)
            .is_ok_and(|found| found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0)
    };
    let taken = || io::Error::other(format!("/tmp/podman-run-{uid} is not a private folder"));
    let folder = [lasting, of_sessions].into_iter().find(is_private).ok_or_else(taken)?;
    variables.push(format!("{RUNTIME_DIR}={}", folder.display()).into());
    forget_dead_pause();
    Ok(variables)
}

fn lasting_folder() -> PathBuf {
    format!("/tmp/podman-run-{}", rustix::process::geteuid().as_raw()).into()
}

fn session_folder() -> PathBuf {
    format!("/run/user/{}", rustix::process::geteuid().as_raw()).into()
}

/// Has the user's next Podman take its containers for stopped, as after a reboot, if none is running.
/// Once a container's monitor and the pause process have both been killed, Podman 4 fails every
/// command with "invalid internal status".
pub fn forget_killed_containers() {
    let user = rustix::process::geteuid();
    let is_in_use = |process: &Process| {
        helpers::holds_podmans_namespaces(process) && process.real_user() == Some(user.as_raw())
    };
    if !user.is_root() && processes::all().is_ok_and(|all| !all.iter().any(is_in_use)) {
        for folder in [lasting_folder(), session_folder()] {
            // Only the folder that Podman has on record has the file.
            let _ = fs::remove_file(folder.join("libpod/tmp/alive"));
        }
    }
}

/// Removes the record of a pause process that has ended with its job. Podman can fail on such a
/// record for good, with "cannot re-exec process to join the existing user namespace".
pub fn forget_dead_pause() {
    if rustix::process::geteuid().is_root() {
        return;
    }
    for folder in [lasting_folder(), session_folder()] {
        let record = folder.join("libpod/tmp/pause.pid");
        let is_file = record.symlink_metadata().is_ok_and(|found| found.is_file());
        if is_file
            && let Ok(pid) = fs::read_to_string(&record)
            && !Path::new("/proc").join(pid.trim()).exists()
        {
            let _ = fs::remove_file(record);
        }
    }
}
