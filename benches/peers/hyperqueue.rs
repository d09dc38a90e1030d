//! HyperQueue, with its journal on, if `hq` is on `PATH`.

use std::path::PathBuf;
use std::process::Command;

use crate::Scheduler;
use crate::common::harness::{Cluster, Daemon, Ran, until};
use crate::common::time;

const QUIET: &str = "--stdout none --stderr none";

pub struct HyperQueue {
    _daemons: Vec<Daemon>,
    folder: Cluster,
    program: PathBuf,
}

fn program() -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|it| it.join("hq"))
        .find(|it| it.is_file())
}

pub fn is_installed() -> bool {
    program().is_some()
}

impl HyperQueue {
    pub fn start(slots: u32) -> Option<Self> {
        // It listens on every address, so it runs only in Slurm's network namespace.
        std::env::var_os("SLURM_SANDBOX")?;
        let mut hq =
            Self { _daemons: Vec::new(), folder: Cluster::unstarted(""), program: program()? };
        for (start, check) in [
            ("server start --host 127.0.0.1 --journal journal".into(), "server info"),
            (format!("worker start --cpus {slots}"), "worker wait 1"),
        ] {
            hq._daemons.push(Daemon::spawn(&mut hq.command(&start), &hq.folder.path("")));
            until("HyperQueue is up", || Ran::of(&mut hq.command(check)).code == Some(0));
        }
        Some(hq)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.folder.command(&self.program);
        command.args(["--server-dir", "hq"]).args(arguments.split(' '));
        command
    }

    fn check_last(&self, tasks: u32) {
        let info = Ran::of(&mut self.command("--output-mode json job info last")).ok();
        let info: serde_json::Value = serde_json::from_str(&info).unwrap();
        assert_eq!(info[0]["info"]["task_stats"]["finished"], tasks);
    }
}

impl Scheduler for HyperQueue {
    fn name(&self) -> &'static str {
        "HyperQueue"
    }

    fn array(&self, tasks: u32) -> f64 {
        let (time, _) =
            time(&mut self.command(&format!("submit --wait --array 1-{tasks} {QUIET} /bin/true")));
        self.check_last(tasks);
        time
    }

    fn run(&self) -> f64 {
        time(&mut self.command(&format!("submit --wait {QUIET} /bin/true"))).0
    }

    fn submit(&self) -> f64 {
        time(&mut self.command(&format!("submit --resource absent=1 {QUIET} /bin/true"))).0
    }

    fn chain(&self, hops: u32) -> f64 {
        let task = |id: u32| {
            let before = id.checked_sub(1).map(|before| before.to_string()).unwrap_or_default();
            format!(
                "[[task]]\nid = {id}\ndeps = [{before}]\ncommand = ['/bin/true']\nstdout = 'none'\nstderr = 'none'\n"
            )
        };
        self.folder.write("chain.toml", String::from_iter((0..hops).map(task)));
        let (submit, wait) = ("job submit-file chain.toml", "job wait last");
        let time = time(&mut self.command(submit)).0 + time(&mut self.command(wait)).0;
        self.check_last(hops);
        time
    }
}
