//! Background processes.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{until, until_some};

/// Its stdout and stderr go to one log. Dropping it kills it.
pub struct Daemon {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Daemon {
    pub fn spawn(command: &mut Command, folder: &Path) -> Self {
        let log = tempfile::Builder::new().prefix("log-").append(true).tempfile_in(folder).unwrap();
        let output = || log.as_file().try_clone().unwrap();
        Self { child: command.stdout(output()).stderr(output()).spawn().unwrap(), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        until(&format!("a log says {text:?}"), || {
            let exited = self.child.try_wait().unwrap();
            let found = self.log().contains(text);
            assert!(found || exited.is_none(), "it ended with {exited:?} before it said {text:?}");
            found
        });
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        until_some("a daemon exits", || self.child.try_wait().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|exited| exited.is_none()) {
            note_shepherds_of(self.pid());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- the log of process {}\n{}", self.pid(), self.log());
        }
    }
}

thread_local! {
    /// Shepherds of this test. Only root could read the variable that marks them.
    static SHEPHERDS: RefCell<Vec<OwnedFd>> = const { RefCell::new(Vec::new()) };
}

/// For a worker that is about to be killed. A shepherd that only holds slots has no job to show it.
pub(super) fn note_shepherds_of(pid: u32) {
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let children = read(format!("/proc/{pid}/task/{pid}/children"));
    let shepherds = children
        .split_whitespace()
        .filter(|it| read(format!("/proc/{it}/comm")) == "xce-shepherd\n");
    let open = |pid: &str| pidfd_open(Pid::from_raw(pid.parse().ok()?)?, PidfdFlags::empty()).ok();
    SHEPHERDS.with_borrow_mut(|known| known.extend(shepherds.filter_map(open)));
}

pub(super) fn kill_noted_shepherds() {
    for shepherd in SHEPHERDS.take() {
        let _ = pidfd_send_signal(shepherd, Signal::KILL);
    }
}

pub fn signal(pid: u32, signal: Signal) {
    let _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal);
}

/// A zombie counts as dead.
pub fn is_alive(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}

/// A field of `/proc/PID/status`, such as `VmRSS` or `VmHWM`.
pub fn memory_kib(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// `nohup` and a shell's `&` ignore signals that the tests send, and children would inherit that. A
/// handler that does nothing serves this process as well, and is not inherited.
pub fn stop_passing_on_ignored_signals() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: the handler touches nothing, and no other thread has been started.
        unsafe {
            if libc::signal(signal, do_nothing as *const () as libc::sighandler_t) != libc::SIG_IGN
            {
                libc::signal(signal, libc::SIG_DFL);
            }
        }
    }
}
