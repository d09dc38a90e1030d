//! Moving the contents of a job's GPUs to the host and back, through the CUDA driver's calls for
//! checkpoints. A helper process does this, since the driver is large and its calls take seconds.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use libloading::Library;
use xce_model::job::{Exit, variables};

use crate::account::privileged;
use crate::processes::Pid;

/// The `argv[0]` that selects this mode.
const NAME: &str = "xce-gpu-offload";
const DRIVER: &str = "libcuda.so.1";
const LOCK: &str = "cuCheckpointProcessLock";
const CHECKPOINT: &str = "cuCheckpointProcessCheckpoint";
const RESTORE: &str = "cuCheckpointProcessRestore";
const UNLOCK: &str = "cuCheckpointProcessUnlock";
/// How long a process may take to finish the work that it has given its GPUs.
const LOCK_TIMEOUT_MILLIS: c_uint = 30_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Out,
    Back,
}

/// How a helper has left the job. The number is the helper's exit code.
#[derive(Clone, Copy, PartialEq)]
pub enum Moved {
    All = 0,
    /// The driver refused, and the job is as it was.
    Nothing = 1,
    /// The job's GPU state cannot be brought back.
    Broken = 2,
}

impl From<Exit> for Moved {
    fn from(exit: Exit) -> Self {
        let known = [Self::All, Self::Nothing].into_iter().find(|&it| exit == Exit::Code(it as u8));
        known.unwrap_or(Self::Broken)
    }
}

/// Starts a helper for these processes, which must not be stopped. The caller must reap it.
pub fn spawn(direction: Direction, pids: &[Pid]) -> io::Result<Pid> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).arg(if direction == Direction::Out { "out" } else { "back" });
    // The worker's own list numbers the devices as they are outside of the job.
    command.args(pids.iter().map(Pid::to_string)).env_remove(variables::GPUS).stdin(Stdio::null());
    command.process_group(0).gid(rustix::process::getgid().as_raw());
    Ok(privileged(|| command.spawn())?.id() as Pid)
}

pub fn is_requested() -> bool {
    std::env::args_os().next().is_some_and(|name| name == NAME)
}

pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let pids = Vec::from_iter(arguments.iter().filter_map(|word| word.parse().ok()));
    let moved = match (
        Driver::load().filter(Driver::init),
        arguments.first().is_some_and(|it| it == "out"),
    ) {
        (Some(driver), true) => driver.move_out(&pids),
        (None, true) => Moved::Nothing,
        (Some(driver), false) if driver.on_all(RESTORE, &pids) && driver.on_all(UNLOCK, &pids) => {
            Moved::All
        }
        (_, false) => Moved::Broken,
    };
    ExitCode::from(moved as u8)
}

/// Whether the driver has the calls, which came with its release 570.
pub fn is_supported() -> bool {
    Driver::load().is_some_and(|driver| {
        [LOCK, CHECKPOINT, RESTORE, UNLOCK].iter().all(|name| driver.find(name).is_some())
    })
}

/// Each of the four calls takes 64 bytes of arguments. They are all zero but for the lock's timeout,
/// which comes first.
#[repr(C, align(8))]
struct Arguments([c_uint; 16]);

type ProcessCall = unsafe extern "C" fn(c_int, *mut c_void) -> c_int;

struct Driver(Library);

impl Driver {
    fn load() -> Option<Self> {
        // SAFETY: the driver's initialisers are fit to run in any process.
        unsafe { Library::new(DRIVER) }.ok().map(Self)
    }

    fn init(&self) -> bool {
        // SAFETY: this is the function's type in `cuda.h`.
        let init = unsafe { self.0.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit") };
        // SAFETY: the flags must be zero.
        init.is_ok_and(|init| unsafe { init(0) } == 0)
    }

    fn find(&self, name: &str) -> Option<ProcessCall> {
        // SAFETY: all four calls have this type in `cuda.h`.
        unsafe { self.0.get::<ProcessCall>(name.as_bytes()) }.ok().map(|call| *call)
    }

    /// Makes the call on one process after another until it fails, and returns those that it
    /// succeeded on.
    fn on<'p>(&self, name: &str, pids: &'p [Pid]) -> &'p [Pid] {
        let Some(call) = self.find(name) else { return &[] };
        let succeeds = |&&pid: &&Pid| {
            let mut arguments = Arguments([0; 16]);
            if name == LOCK {
                arguments.0[0] = LOCK_TIMEOUT_MILLIS;
            }
            // SAFETY: the library is still loaded, and the arguments have the size that it expects.
            unsafe { call(pid, (&raw mut arguments).cast()) == 0 }
        };
        &pids[..pids.iter().take_while(succeeds).count()]
    }

    fn on_all(&self, name: &str, pids: &[Pid]) -> bool {
        self.on(name, pids).len() == pids.len()
    }

    /// All of the processes are locked first, since they may be working with each other.
    fn move_out(&self, pids: &[Pid]) -> Moved {
        let locked = self.on(LOCK, pids);
        let moved = if locked.len() == pids.len() { self.on(CHECKPOINT, pids) } else { &[] };
        if moved.len() == pids.len() {
            return Moved::All;
        }
        match self.on_all(RESTORE, moved) && self.on_all(UNLOCK, locked) {
            true => Moved::Nothing,
            false => Moved::Broken,
        }
    }
}
