//! Starting a process as cheaply as `vfork`, with what `posix_spawn` cannot set.
//!
//! The child borrows the shepherd's memory until it has called `execve`, while the shepherd is
//! suspended. So the child makes only raw system calls, allocates nothing, and reports a failure by
//! writing it into that memory.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;

use nix::sys::signal::SigSet;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Resource, Rlimit, Uid};

use xce_model::job::slurm::OWN_PID;

use super::oom_score::OomScore;
use super::prepared_job::{SHELL, as_path};
use crate::account::{Account, privileged};
use crate::processes::{self, Pid, UniquePid};

const STACK_BYTES: usize = 64 * 1024;
/// The number of [`ProcessImage::extra_descriptor`] in the process.
pub const EXTRA_DESCRIPTOR: c_int = 3;

/// Everything needed to start a process. The process always leads a new session.
pub struct ProcessImage<'a> {
    pub program: &'a CStr,
    pub arguments: Vec<&'a CStr>,
    pub variables: Vec<&'a CStr>,
    pub cwd: &'a CStr,
    pub stdio: [BorrowedFd<'a>; 3],
    /// One more descriptor to inherit. It gets the next number, the only one that Podman passes on.
    pub extra_descriptor: Option<BorrowedFd<'a>>,
    /// Whether standard input is to be the process's controlling terminal.
    pub has_terminal: bool,
    pub umask: u32,
    pub limits: &'a [(Resource, Rlimit)],
    /// The ids that the process takes for good. The supplementary groups are the caller's.
    pub account: Option<&'a Account>,
    pub cgroup: Option<BorrowedFd<'a>>,
    pub oom_score: OomScore,
}

impl ProcessImage<'_> {
    /// As in a shell, a script needs no `#!`. After such a script has failed to execute, this puts
    /// the shell in front of it, and says to spawn again.
    pub fn resort_to_shell(&mut self, spawned: Result<UniquePid, Failure>) -> bool {
        let is_script = spawned
            == Err(Failure { stage: SpawnStage::Execute, errno: Errno::NOEXEC })
            && is_text(&as_path(self.cwd.to_bytes()).join(as_path(self.program.to_bytes())));
        if is_script {
            self.arguments.splice(..1, [SHELL, self.program]);
            self.program = SHELL;
        }
        is_script
    }
}

/// Whether a file could be a script, and is not a program for another kind of machine.
fn is_text(path: &Path) -> bool {
    let mut start = [0; 80];
    let read = File::open(path).and_then(|mut file| io::Read::read(&mut file, &mut start));
    read.map_or(true, |read| !start[..read].contains(&0))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SpawnStage {
    /// Making the process and setting it up, which no job can cause to fail.
    Prepare,
    EnterFolder,
    Execute,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Failure {
    pub stage: SpawnStage,
    pub errno: Errno,
}

impl Failure {
    pub const DENIED: Self = Self { stage: SpawnStage::Prepare, errno: Errno::PERM };

    /// Whether waiting may help. Once the job's own limits apply, a lack of memory or descriptors
    /// may never pass.
    pub fn is_transient(self) -> bool {
        match self.stage {
            SpawnStage::Prepare => crate::shortage::is_shortage(&self.errno.into()),
            SpawnStage::EnterFolder | SpawnStage::Execute => {
                matches!(self.errno, Errno::AGAIN | Errno::NFILE)
            }
        }
    }
}

/// Sets the process's umask, and returns the previous one.
pub fn set_umask(mask: u32) -> u32 {
    rustix::process::umask(Mode::from_bits_truncate(mask & 0o777)).bits()
}

/// Makes a user's files under the user's umask. That umask must not apply to the worker's own
/// files, which it could make useless.
pub fn with_umask<T>(mask: u32, make: impl FnOnce() -> T) -> T {
    let own = set_umask(mask);
    let made = make();
    set_umask(own);
    made
}

pub struct Spawner {
    /// The child's stack. The element type gives it the alignment that a stack needs.
    stack: Box<[MaybeUninit<u128>]>,
}

struct Child<'a> {
    image: &'a ProcessImage<'a>,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    /// The entry that takes the place of [`OWN_PID`], which only the child can fill in.
    pid_entry: Option<&'a Cell<[u8; 32]>>,
    /// A cgroup in which the kernel could not start the child, so that the child must move itself.
    cgroup_to_join: Cell<Option<BorrowedFd<'a>>>,
    failure: Cell<Option<Failure>>,
}

impl Spawner {
    pub fn new() -> Self {
        Self { stack: Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()) }
    }

    /// Starts a process. The calling thread must have no signal handler that could run in the
    /// child.
    pub fn spawn(&mut self, image: &ProcessImage) -> Result<UniquePid, Failure> {
        let pointers = |words: &[&CStr]| {
            words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let (mut envp, pid_entry): (Vec<_>, _) = (pointers(&image.variables), Cell::new([0; 32]));
        let pid_position = image.variables.iter().position(|entry| *entry == OWN_PID);
        if let Some(position) = pid_position {
            envp[position] = pid_entry.as_ptr().cast_const().cast();
        }
        let child = Child {
            image,
            argv: pointers(&image.arguments),
            envp,
            pid_entry: pid_position.map(|_| &pid_entry),
            cgroup_to_join: Cell::new(None),
            failure: Cell::new(None),
        };
        let before = processes::ticks();
        let clone = || match image.cgroup {
            None => self.clone(&child),
            Some(cgroup) => self.clone_into(cgroup, &child).or_else(|_| {
                child.cgroup_to_join.set(Some(cgroup));
                self.clone(&child)
            }),
        };
        let cloned = privileged(|| image.oom_score.apply_to(clone));
        let pid = cloned.map_err(|errno| Failure { stage: SpawnStage::Prepare, errno })?;
        if let Some(failure) = child.failure.get() {
            // SAFETY: the status may be null. The child has exited, so this does not wait.
            unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) };
            return Err(failure);
        }
        Ok(UniquePid { pid, between: (before, processes::ticks()) })
    }

    fn clone(&mut self, child: &Child) -> Result<Pid, Errno> {
        let top = self.stack.as_mut_ptr_range().end.cast();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: `CLONE_VFORK` suspends us until the child is done with the stack and `child`.
        match unsafe { libc::clone(enter, top, flags, child as *const Child as *mut c_void) } {
            -1 => Err(last_errno()),
            pid => Ok(pid),
        }
    }

    /// Starts the child inside a cgroup. Moving a process between cgroups takes a system-wide lock,
    /// and starting it in one does not. The C library has no wrapper for that.
    #[cfg(target_arch = "x86_64")]
    fn clone_into(&mut self, cgroup: BorrowedFd, child: &Child) -> Result<Pid, Errno> {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        let arguments = libc::clone_args {
            flags: (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_INTO_CGROUP,
            exit_signal: libc::SIGCHLD as u64,
            stack: self.stack.as_mut_ptr() as u64,
            stack_size: STACK_BYTES as u64,
            cgroup: cgroup.as_raw_fd() as u64,
            // SAFETY: all of its fields are integers.
            ..unsafe { std::mem::zeroed() }
        };
        let result: i64;
        // SAFETY: as in `clone`. The child starts on the aligned top of its own stack and never
        // leaves this block, since `enter` does not return. The parent sees a plain system call.
        unsafe {
            std::arch::asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, r12",
                "call r13",
                "ud2",
                "2:",
                inout("rax") libc::SYS_clone3 => result,
                in("rdi") &arguments,
                in("rsi") size_of::<libc::clone_args>(),
                in("r12") child,
                in("r13") enter as extern "C" fn(*mut c_void) -> c_int,
                out("rcx") _,
                out("r11") _,
            );
        }
        if result < 0 { Err(Errno::from_raw_os_error(-result as i32)) } else { Ok(result as Pid) }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn clone_into(&mut self, _: BorrowedFd, _: &Child) -> Result<Pid, Errno> {
        Err(Errno::NOSYS)
    }
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: the parent passed a `Child`, and is suspended until we have executed or exited.
    let child = unsafe { &*child.cast::<Child>() };
    child.failure.set(Some(child.execute()));
    // SAFETY: it ends this process without touching the memory that it shares.
    unsafe { libc::_exit(127) }
}

impl Child<'_> {
    /// Sets the child up and executes the program. It returns only on failure.
    fn execute(&self) -> Failure {
        if let Err(errno) = self.prepare() {
            return Failure { stage: SpawnStage::Prepare, errno };
        }
        if let Err(errno) = rustix::process::chdir(self.image.cwd) {
            return Failure { stage: SpawnStage::EnterFolder, errno };
        }
        if let Some(entry) = self.pid_entry {
            let mut bytes = [0; 32];
            let mut rest = &mut bytes[..];
            let pid = rustix::process::getpid().as_raw_nonzero();
            let _ = rest.write_all(OWN_PID.to_bytes()).and_then(|()| write!(rest, "{pid}"));
            entry.set(bytes);
        }
        let _ = SigSet::empty().thread_set_mask();
        // SAFETY: both arrays end in null, and point to C strings that the image keeps alive.
        unsafe {
            libc::execve(self.image.program.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr())
        };
        Failure { stage: SpawnStage::Execute, errno: last_errno() }
    }

    fn prepare(&self) -> Result<(), Errno> {
        let ProcessImage { stdio: [input, output, errors], .. } = *self.image;
        if let Some(cgroup) = self.cgroup_to_join.get() {
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            let members = rustix::fs::openat(cgroup, c"cgroup.procs", flags, Mode::empty())?;
            rustix::io::write(members, b"0")?;
        }
        rustix::process::setsid()?;
        // The shepherd's descriptors are open, so a bad descriptor can only be one that is over the
        // limit.
        rustix::stdio::dup2_stdin(input)
            .and_then(|()| rustix::stdio::dup2_stdout(output))
            .and_then(|()| rustix::stdio::dup2_stderr(errors))
            .map_err(|errno| if errno == Errno::BADF { Errno::MFILE } else { errno })?;
        if let Some(extra) = self.image.extra_descriptor {
            // SAFETY: the child has a table of descriptors of its own, and needs no other any more.
            // The flag is cleared apart, since `dup2` does nothing if the number is the same.
            let is_set = unsafe {
                libc::dup2(extra.as_raw_fd(), EXTRA_DESCRIPTOR) != -1
                    && libc::fcntl(EXTRA_DESCRIPTOR, libc::F_SETFD, 0) != -1
            };
            if !is_set {
                return Err(last_errno());
            }
        }
        if self.image.has_terminal {
            rustix::process::ioctl_tiocsctty(input)?;
        }
        if let Some(account) = self.image.account {
            let uid = Uid::from_raw_unchecked(account.uid);
            let gid = Gid::from_raw_unchecked(account.gid);
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        }
        set_umask(self.image.umask);
        for &(resource, limit) in self.image.limits {
            // A limit that the kernel will not have is no reason to close the host.
            let _ = rustix::process::setrlimit(resource, limit);
        }
        Ok(())
    }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use super::*;

    fn run(program: &CStr, script: &CStr, cwd: &CStr) -> Result<String, Failure> {
        let (mut reader, writer) = io::pipe().unwrap();
        let nofile = Rlimit { current: Some(77), ..rustix::process::getrlimit(Resource::Nofile) };
        let image = ProcessImage {
            program,
            arguments: vec![c"sh", c"-c", script],
            variables: vec![c"A=b"],
            cwd,
            stdio: [reader.as_fd(), writer.as_fd(), writer.as_fd()],
            has_terminal: false,
            umask: 0o027,
            limits: &[(Resource::Nofile, nofile)],
            account: None,
            cgroup: None,
            extra_descriptor: None,
            oom_score: OomScore::Claimed,
        };
        let unique_pid = Spawner::new().spawn(&image)?;
        drop(writer);
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        let pid = rustix::process::Pid::from_raw(unique_pid.pid);
        rustix::process::waitpid(pid, rustix::process::WaitOptions::empty()).unwrap();
        Ok(output)
    }

    #[test]
    fn the_child_gets_its_image() {
        let output = run(c"/bin/sh", c"echo $A $PWD $(umask) $(ulimit -n)", c"/usr");
        assert_eq!(output.unwrap(), "b /usr 0027 77\n");
    }

    #[test]
    fn a_failure_names_its_step() {
        let missing = |stage| Err(Failure { stage, errno: Errno::NOENT });
        assert_eq!(run(c"/bin/sh", c"", c"/no/such"), missing(SpawnStage::EnterFolder));
        assert_eq!(run(c"/no/such", c"", c"/"), missing(SpawnStage::Execute));
    }

    #[test]
    fn only_a_text_file_in_the_jobs_folder_is_given_to_the_shell() {
        let folder = tempfile::tempdir().unwrap();
        let cwd = std::ffi::CString::new(folder.path().to_str().unwrap()).unwrap();
        let null = File::open("/dev/null").unwrap();
        for (content, is_script) in [("\x7fELF\0", false), ("echo", true)] {
            std::fs::write(folder.path().join("tool"), content).unwrap();
            let mut image = ProcessImage {
                program: c"./tool",
                arguments: vec![c"./tool"],
                variables: Vec::new(),
                cwd: &cwd,
                stdio: [null.as_fd(); 3],
                has_terminal: false,
                umask: 0,
                limits: &[],
                account: None,
                cgroup: None,
                extra_descriptor: None,
                oom_score: OomScore::Claimed,
            };
            let refused = Err(Failure { stage: SpawnStage::Execute, errno: Errno::NOEXEC });
            assert_eq!(image.resort_to_shell(refused), is_script);
        }
    }
}
