//! A delegated scope from systemd, for the jobs and their shepherds.
//!
//! The worker itself stays outside, in the service or the login session that started it. So systemd
//! can start the service again while jobs run, and a user's session stays open for as long as the
//! worker does.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, bail, ensure};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use super::cpu_list;
use super::subtree::{DAEMON_LEAF, SubtreeRequest};

/// The program of an [`Anchor`].
const CAT: &str = "/bin/cat";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scope {
    name: String,
    /// The scope belongs to the user's own systemd, and not to the system's.
    is_users: bool,
    /// The properties that can be set only when the scope is made.
    placement: Vec<String>,
    limits: Vec<String>,
}

/// A process that keeps a scope from ending while it has no jobs. It reads a pipe, and so exits with
/// the worker.
pub struct Anchor(Child);

impl Anchor {
    /// Starts a command that ends in executing [`CAT`], and waits until it has.
    fn start(command: &mut Command) -> anyhow::Result<Self> {
        command.current_dir("/").process_group(0);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut anchor = Self(child.spawn().context("cannot run systemd-run")?);
        let Child { stdin: Some(input), stdout: Some(output), stderr: Some(errors), .. } =
            &mut anchor.0
        else {
            bail!("the anchor has no pipes");
        };
        if input.write_all(b"\n").and_then(|()| output.read_exact(&mut [0])).is_err() {
            bail!("systemd makes no scope: {}", std::io::read_to_string(errors)?.trim());
        }
        Ok(anchor)
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Anchor {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Scope {
    /// The scope for a worker that is in the cgroup `own`.
    ///
    /// A worker below the top of a unit is part of somebody's job or container, and a user's worker
    /// in a system service may be too. Neither gets a scope, through which its jobs would escape.
    pub fn beside(own: &Path, mount: &Path, request: &SubtreeRequest) -> anyhow::Result<Self> {
        let path = own.strip_prefix(mount)?.to_string_lossy();
        let (above, unit) = path.rsplit_once('/').unwrap_or(("", &path));
        let user = rustix::process::geteuid();
        let is_unit = unit.ends_with(".service") || unit.ends_with(".scope");
        let is_login = above.starts_with(&format!("user.slice/user-{}.slice", user.as_raw()));
        ensure!(
            Path::new("/run/systemd/system").is_dir() && is_unit && (user.is_root() || is_login),
            "{} is not delegated to this worker",
            own.display()
        );

        let mut placement = vec!["Delegate=cpuset memory pids".into()];
        if user.is_root() {
            let slices = above.split('/').take_while(|name| name.ends_with(".slice"));
            placement.extend(slices.last().map(|slice| format!("Slice={slice}")));
        }
        if user.is_root() != is_login && unit.ends_with(".service") {
            // At shutdown the worker stops first, so that its jobs can checkpoint and are requeued.
            placement.push(format!("Before={unit}"));
        }
        // A process that joins another cpuset may lose its affinity.
        let allowed = rustix::thread::sched_getaffinity(None)?;
        let cpus = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
        Ok(Self {
            name: format!("xce-jobs-{:016x}.scope", request.folder as u64),
            is_users: !user.is_root(),
            placement,
            limits: vec![
                format!("MemoryMax={}", request.most_memory),
                "TasksMax=75%".into(),
                format!("AllowedCPUs={}", cpu_list(&cpus)),
            ],
        })
    }

    /// Anchors the scope in which an earlier worker's jobs still run, or else makes the scope.
    /// Returns its cgroup.
    pub fn open(&self, mount: &Path) -> anyhow::Result<(PathBuf, Anchor)> {
        if let Some(cgroup) = self.cgroup(mount)? {
            let anchor = Anchor::start(&mut Command::new(CAT))?;
            if self.admit(&cgroup, anchor.0.id()).is_ok() {
                let mut update = self.command("systemctl");
                run(update.args(["set-property", "--runtime", &self.name]).args(&self.limits))?;
                return Ok((cgroup, anchor));
            }
            // The scope's last process has just exited, and systemd has yet to free the name.
            let _ = run(self.command("systemctl").args(["stop", &self.name]));
        }
        let mut make = self.command("systemd-run");
        make.args(["--scope", "--quiet", "--collect", "--description=XCE jobs", "--unit"]);
        make.arg(&self.name);
        for property in self.placement.iter().chain(&self.limits) {
            make.args(["--property", property]);
        }
        let anchor = Anchor::start(make.arg(CAT))?;
        Ok((self.cgroup(mount)?.context("systemd has given the scope no cgroup")?, anchor))
    }

    /// Moves a process into the leaf of the scope's `cgroup`.
    pub fn admit(&self, cgroup: &Path, pid: u32) -> anyhow::Result<()> {
        let (leaf, pid) = (format!("/{DAEMON_LEAF}"), pid.to_string());
        match fs::write(cgroup.join(DAEMON_LEAF).join("cgroup.procs"), &pid) {
            // Only root can move a process out of a login session, and systemd does so on request.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let mut call = self.command("busctl");
                call.args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]);
                call.args(["org.freedesktop.systemd1.Manager", "AttachProcessesToUnit", "ssau"]);
                run(call.args([&self.name, &leaf, "1", &pid])).map(drop)
            }
            written => written.with_context(|| format!("cannot enter {}", self.name)),
        }
    }

    fn cgroup(&self, mount: &Path) -> anyhow::Result<Option<PathBuf>> {
        let mut show = self.command("systemctl");
        let path = run(show.args(["show", "--value", "--property=ControlGroup", &self.name]))?;
        Ok(path.trim().strip_prefix('/').map(|path| mount.join(path)))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null());
        command.arg(if self.is_users { "--user" } else { "--system" });
        command
    }
}

/// Whether the user's own systemd has delegated this cgroup. Unlike the system's, it leaves no mark on
/// the cgroup.
pub fn is_delegated_by_user(cgroup: &Path) -> bool {
    let mut show = Command::new("systemctl");
    show.env_remove("NOTIFY_SOCKET").args([
        "--user",
        "show",
        "--value",
        "--property=Delegate",
        "--",
    ]);
    run(show.args(cgroup.file_name())).is_ok_and(|answer| answer.trim() == "yes")
}

/// The output of a command that must succeed.
fn run(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
