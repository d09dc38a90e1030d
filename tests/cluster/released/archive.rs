//! An archive, unpacked into the surroundings in which it was made.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::thread::UnshareFlags;
use serde_json::Value;

use super::{assert_no_differences, differences, fixture};
use crate::harness::{Cluster, Daemon, Ran, needs_root, programs, skip};

/// The folder of all stored jobs.
pub const ROOT: &str = "/var/opt";

/// It can be used as its [`Cluster`].
pub struct Archive {
    pub cluster: Cluster,
    /// By the arguments of `xcectl --json`, the values that the released programs printed after
    /// they had opened this archive.
    pub answers: BTreeMap<String, Vec<Value>>,
}

impl std::ops::Deref for Archive {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// Makes `NAME.so` in the cluster's folder, from `NAME.c`.
pub fn build_library(cluster: &Cluster, source: &Path) {
    let mut compiler = cluster.command("cc");
    compiler.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I"]);
    compiler.arg(fixture("released/include")).arg(source).args(["-ldl", "-o"]);
    Ran::of(compiler.arg(source.with_extension("so").file_name().unwrap())).ok();
}

pub fn unpack(cluster: &Cluster, name: &str) {
    Ran::of(cluster.command("tar").arg("-xf").arg(fixture(name))).ok();
}

impl Archive {
    /// Stored state holds paths, ports, times and the machine's boot id. So the calling test's
    /// thread gets a network and mounts of its own, and its programs get the clock of that day.
    pub fn open(name: &str) -> Self {
        needs_root();
        // SAFETY: only `FILES` could leave this thread with descriptors that others lack.
        let unshared =
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) };
        if unshared.is_err() {
            skip("needs network and mount namespaces");
        }
        let mut cluster = Cluster::unstarted("");
        unpack(&cluster, &format!("released/{name}.tar.xz"));
        let script = format!(
            "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; mount --make-rprivate /; \
             mount --bind . {ROOT}; mount --bind boot_id /proc/sys/kernel/random/boot_id"
        );
        Ran::of(cluster.command("sh").args(["-ec", &script])).ok();
        std::os::unix::fs::symlink(programs(), cluster.path("bin")).unwrap();
        build_library(&cluster, &fixture("released/shifted_clock.c"));
        cluster.variables.push(("LD_PRELOAD", format!("{ROOT}/shifted_clock.so")));
        cluster.variables.push(("TMPDIR", format!("{ROOT}/tmp")));
        let answers = serde_json::from_str(&cluster.read("answers.json")).unwrap();
        let mut archive = Self { cluster, answers };
        archive.set_age(Duration::from_secs(2));
        archive
    }

    /// Programs that start from now on believe that the archive was made this long ago.
    pub fn set_age(&mut self, age: Duration) {
        let then = self.read("made_at").parse::<i64>().unwrap() + age.as_secs() as i64;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        self.cluster.variables.push(("CLOCK_SHIFT", (then - now).to_string()));
    }

    /// Opens the archive of a lone controller, and starts that.
    pub fn start(name: &str) -> Self {
        let mut archive = Self::open(name);
        archive.cluster.start_controller();
        archive
    }

    /// The command that starts a worker on its stored folder.
    pub fn worker_command(&self, name: &str) -> Command {
        let mut command = self.command("xce-worker");
        command.args(["-c", &format!("{ROOT}/workers/{name}.conf")]);
        command
    }

    pub fn start_worker(&self, name: &str) -> Daemon {
        let mut worker = Daemon::spawn(&mut self.worker_command(name), &self.path(""));
        worker.wait_for_log("joined");
        worker
    }

    /// The jobs as the released programs listed them. Each is named STATE-KIND.
    pub fn jobs(&self) -> &[Value] {
        self.answers["jobs --all"][0].as_array().unwrap()
    }

    #[track_caller]
    pub fn jobs_named(&self, prefix: &str) -> Vec<&Value> {
        let is_named = |job: &&Value| job["name"].as_str().unwrap().starts_with(prefix);
        let jobs: Vec<_> = self.jobs().iter().filter(is_named).collect();
        assert!(!jobs.is_empty(), "the archive has no job named {prefix}*");
        jobs
    }

    #[track_caller]
    pub fn assert_same_answers(&self) {
        self.assert_same_answers_to(|_| true);
    }

    /// A quick check, which still covers every job, element, host and event.
    #[track_caller]
    pub fn assert_same_listings(&self) {
        let listings = ["jobs --all --elements", "hosts", "resources", "events --after 0"];
        self.assert_same_answers_to(|question| listings.contains(&question));
    }

    #[track_caller]
    pub fn assert_same_answers_to(&self, is_wanted: impl Fn(&str) -> bool) {
        let wanted: Vec<_> = self.answers.iter().filter(|(it, _)| is_wanted(it)).collect();
        assert!(!wanted.is_empty(), "the archive has no such answers");
        let compare = |(question, then): (&String, &Vec<Value>)| {
            let ran = self.run(&format!("--json {question}"));
            assert!(!ran.stdout.is_empty(), "{question}: {ran:#?}");
            let values = serde_json::Deserializer::from_str(&ran.stdout).into_iter();
            let mut now: Vec<Value> = values.map(Result::unwrap).collect();
            // Opening the state may add events.
            if question.starts_with("events") {
                now.truncate(then.len());
            }
            if question.starts_with("usage") {
                self.allow_for_suspended_time(&mut now[0], &then[0]);
            }
            differences(&now.into(), &then.clone().into(), question)
        };
        assert_no_differences(&wanted.into_iter().flat_map(compare).collect::<Vec<_>>());
    }

    /// The released programs counted the time for which a live job had been suspended as used.
    fn allow_for_suspended_time(&self, now: &mut Value, then: &Value) {
        for (row, old) in now.as_array_mut().unwrap().iter_mut().zip(then.as_array().unwrap()) {
            let is_cause = |job: &Value| {
                job["state"] == "suspended"
                    && job["user"] == old["user"]
                    && job["queue"] == old["queue"]
            };
            for hours in ["cpu_hours", "gpu_hours"] {
                if self.jobs().iter().any(is_cause) && row[hours].as_f64() < old[hours].as_f64() {
                    row[hours] = old[hours].clone();
                }
            }
        }
    }
}
