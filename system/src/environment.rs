//! Reading what a job inherits from the process that submits it.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use bstr::ByteSlice;
use rustix::process::Resource;
use xce_model::job::{Environment, ResourceLimit, Words, variables};

/// The resource limits that a job inherits. Stored jobs name them by position, so the list only
/// grows at the end.
pub const INHERITED_LIMITS: [Resource; 10] = [
    Resource::Cpu,
    Resource::Fsize,
    Resource::Data,
    Resource::Stack,
    Resource::Core,
    Resource::Rss,
    Resource::Nproc,
    Resource::Nofile,
    Resource::Memlock,
    Resource::As,
];

/// The variables, umask and resource limits of this process.
pub fn capture_environment() -> Environment {
    // Inside a parallel job, the launchers' variables name files that exist only for that job and
    // on this host.
    let launchers_are_ours = std::env::var_os(variables::HOSTFILE).is_some();
    let variables = std::env::vars_os()
        .filter(|(name, _)| !(launchers_are_ours && variables::is_for_launchers(name.as_bytes())))
        .filter(|(name, _)| !variables::is_never_inherited(name.as_bytes()))
        // Some shells set `HOST` to the machine's name. Any other value is the user's own.
        .filter(|(name, value)| name != "HOST" || !is_this_host(value))
        .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
    let limits = (0..).zip(INHERITED_LIMITS).map(|(position, resource)| ResourceLimit {
        resource: position,
        soft: rustix::process::getrlimit(resource).current,
    });
    Environment {
        variables: Words::new(variables).expect("the process's variables are C strings"),
        umask: current_umask(),
        limits: limits.collect(),
        issuers: Vec::new(),
    }
}

fn is_this_host(name: &std::ffi::OsStr) -> bool {
    name.to_string_lossy().split('.').next() == crate::host_name().split('.').next()
}

/// The `umask` call can only read by writing, which would race with the caller's other threads.
fn current_umask() -> Option<u32> {
    // The umask is on the file's second line, so its start is enough.
    let mut start = [0; 128];
    let length = File::open("/proc/self/status").and_then(|mut it| it.read(&mut start)).ok()?;
    let value = start[..length].lines().find_map(|line| line.strip_prefix(b"Umask:"))?;
    u32::from_str_radix(value.to_str().ok()?.trim(), 8).ok()
}
