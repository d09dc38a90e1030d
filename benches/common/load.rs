//! Work that several benchmarks put on a machine or a cluster.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::common::harness::{Cluster, Ran, programs};

/// Spawns and reaps `/bin/true` `count` times on `slots` threads, with the variables of `like`.
pub fn spawn_loop(like: &Command, slots: u32, count: u32) {
    let entry = |name: &[u8], value: &[u8]| CString::new([name, b"=", value].concat()).unwrap();
    let variables =
        like.get_envs().filter_map(|(name, it)| Some(entry(name.as_bytes(), it?.as_bytes())));
    let (variables, taken) = (Vec::from_iter(variables), AtomicU32::new(0));
    let slot = || {
        let (program, end) = (c"/bin/true".as_ptr(), std::ptr::null_mut());
        let argv = [program as *mut c_char, end];
        let envp =
            Vec::from_iter(variables.iter().map(|it| it.as_ptr() as *mut c_char).chain([end]));
        while taken.fetch_add(1, Ordering::Relaxed) < count {
            let (mut pid, mut status, none) = (0, -1, std::ptr::null());
            // SAFETY: both lists end in NULL, and their strings outlive the calls.
            unsafe {
                libc::posix_spawn(
                    &mut pid,
                    program,
                    none,
                    none.cast(),
                    argv.as_ptr(),
                    envp.as_ptr(),
                );
                libc::waitpid(pid, &mut status, 0);
            }
            assert_eq!(status, 0);
        }
    };
    std::thread::scope(|scope| {
        (1..slots).for_each(|_| drop(scope.spawn(slot)));
        slot();
    });
}

/// Repeats `load` for as long as `work` takes, and returns what each of them gave.
pub fn under_load<L: Send, T>(
    load: impl Fn() -> L + Sync,
    work: impl FnOnce() -> T,
) -> (Vec<L>, T) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let next = || (!is_over.load(Ordering::Relaxed)).then(&load);
        let loader = scope.spawn(move || std::iter::from_fn(next).collect());
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        (loader.join().unwrap(), result.unwrap())
    })
}

/// Builds `benches/c/NAME.c` as `NAME` in the cluster's folder.
pub fn compile(cluster: &Cluster, name: &str, flags: &[&str]) {
    let root = env!("CARGO_MANIFEST_DIR");
    let mut cc = cluster.command("cc");
    cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-o", name]);
    Ran::of(
        cc.arg(format!("-I{root}/include")).arg(format!("{root}/benches/c/{name}.c")).args(flags),
    )
    .ok();
}

/// Makes `./submit`, which uses the shared library.
pub fn compile_submitter(cluster: &Cluster) {
    let library = "libxceclient.so.0";
    std::os::unix::fs::symlink(programs().join("deps/libxceclient.so"), cluster.path(library))
        .unwrap();
    compile(cluster, "submit", &[library, "-pthread", "-Wl,-rpath,$ORIGIN"]);
}

/// The arguments are those of `benches/c/submit.c`.
pub fn submit_from_c(cluster: &Cluster, arguments: &str) {
    Ran::of(cluster.command(cluster.path("submit")).args(arguments.split(' '))).ok();
}

/// Of all the process's threads.
pub fn cpu_ms(pid: u32) -> f64 {
    cpu_ms_by_thread(pid).values().sum()
}

/// Threads of one name are added up.
pub fn cpu_ms_by_thread(pid: u32) -> BTreeMap<String, f64> {
    let mut times = BTreeMap::new();
    for thread in std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        let read = |file| std::fs::read_to_string(thread.path().join(file));
        let (Ok(name), Ok(stat)) = (read("comm"), read("schedstat")) else { continue };
        let name = name.trim_end_matches(|letter: char| !letter.is_alphabetic());
        let nanoseconds: f64 = stat.split(' ').next().unwrap().parse().unwrap();
        *times.entry(name.into()).or_default() += nanoseconds / 1e6;
    }
    times
}
