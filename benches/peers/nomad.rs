//! Nomad, as one agent that is both server and client and keeps its state on disk, if `nomad` is on `PATH`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::json;
use tempfile::TempDir;

use crate::common::harness::{Cluster, Daemon, Ran, until};
use crate::common::{seconds, time};
use crate::{Scheduler, await_size, find_program};

/// As root, Nomad would make cgroups at the top of the machine's tree.
const NOBODY: u32 = 65_534;
const MHZ_PER_SLOT: u32 = 100;

pub struct Nomad {
    _agent: Daemon,
    folder: Cluster,
    home: TempDir,
    program: PathBuf,
    jobs: AtomicU32,
}

impl Nomad {
    pub fn start(slots: u32) -> Option<Self> {
        // It has fixed ports, so it runs only in Slurm's network namespace.
        std::env::var_os("SLURM_SANDBOX")?;
        let (program, folder) = (find_program("nomad")?, Cluster::unstarted(""));
        let home = tempfile::tempdir_in("/var/tmp").unwrap();
        std::os::unix::fs::chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        let clouds = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault";
        let settings = json!({
            "data_dir": home.path().join("data"),
            "bind_addr": "127.0.0.1",
            "advertise": { "http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1" },
            "disable_update_check": true,
            "consul": { "auto_advertise": false, "server_auto_join": false, "client_auto_join": false },
            "server": { "enabled": true, "bootstrap_expect": 1 },
            "client": {
                "enabled": true,
                "network_interface": "lo",
                "cpu_total_compute": slots * MHZ_PER_SLOT,
                "gc_max_allocs": 10_000,
                "gc_disk_usage_threshold": 100,
                "options": { "fingerprint.denylist": clouds, "driver.allowlist": "raw_exec" },
            },
            "plugin": [{ "raw_exec": { "config": { "enabled": true } } }],
        });
        let file = home.path().join("agent.json");
        std::fs::write(&file, settings.to_string()).unwrap();
        let mut agent = folder.command(&program);
        agent.args(["agent", "-config"]).arg(file).uid(NOBODY).gid(NOBODY).current_dir(home.path());
        agent.env("HOME", home.path()).env("TMPDIR", home.path());
        let agent = Daemon::spawn(&mut agent, &folder.path(""));
        let nomad = Self { _agent: agent, folder, home, program, jobs: 0.into() };
        until("Nomad is up", || {
            Ran::of(&mut nomad.command("node status")).stdout.contains("ready")
        });
        Some(nomad)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.folder.command(&self.program);
        command.args(arguments.split(' '));
        command
    }

    /// Writes a batch job's file, and gives the job's name. Each task adds a line to a file of that name.
    fn prepare(&self, tasks: u32, datacenter: &str) -> String {
        let name = format!("job-{}", self.jobs.fetch_add(1, Ordering::Relaxed));
        let script = format!("echo >> {}", self.home.path().join(&name).display());
        let task = json!({
            "Name": "task",
            "Driver": "raw_exec",
            "Config": { "command": "/bin/sh", "args": ["-c", script] },
            "Resources": { "CPU": MHZ_PER_SLOT, "MemoryMB": 10 },
            "LogConfig": { "Disabled": true, "MaxFiles": 1, "MaxFileSizeMB": 1 },
        });
        let group = json!({ "Name": "group", "Count": tasks, "Tasks": [task], "EphemeralDisk": { "SizeMB": 10 } });
        let job = json!({ "ID": name, "Type": "batch", "Datacenters": [datacenter], "TaskGroups": [group] });
        self.folder.write("job.json", json!({ "Job": job }).to_string());
        name
    }

    fn run_job(&self) -> f64 {
        time(&mut self.command("job run -detach -json job.json")).0
    }
}

impl Scheduler for Nomad {
    fn name(&self) -> &'static str {
        "Nomad"
    }

    fn most_tasks(&self) -> u32 {
        16
    }

    fn most_calls(&self) -> usize {
        3
    }

    /// The time ends when the last task has run, before Nomad has heard of that.
    fn array(&self, tasks: u32) -> f64 {
        let name = self.prepare(tasks, "*");
        let time = seconds(|| {
            self.run_job();
            await_size(&self.home.path().join(&name), tasks);
        });
        let status = || Ran::of(&mut self.command(&format!("job status -short {name}"))).ok();
        until("the job is over", || status().contains("dead"));
        time
    }

    fn run(&self) -> f64 {
        self.array(1)
    }

    fn submit(&self) -> f64 {
        self.prepare(1, "absent");
        self.run_job()
    }

    fn has_dependencies(&self) -> bool {
        false
    }

    fn chain(&self, _: u32) -> f64 {
        unreachable!("Nomad's jobs cannot wait for each other")
    }
}
