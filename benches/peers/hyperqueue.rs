//! HyperQueue, with its journal on, if `hq` is on `PATH`.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::common::harness::{Cluster, Daemon, Ran, until};
use crate::common::time;
use crate::{Scheduler, find_program};

const QUIET: &str = "--stdout none --stderr none";
const STUCK_AFTER: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

pub struct HyperQueue {
    _daemons: Vec<Daemon>,
    folder: Cluster,
    program: PathBuf,
}

fn time_unless_stuck(command: &mut Command) -> Option<f64> {
    let started = Instant::now();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let end = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
    let has_ended = poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&STUCK_AFTER)).unwrap() > 0;
    let time = started.elapsed().as_secs_f64();
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().success(), has_ended);
    has_ended.then_some(time)
}

impl HyperQueue {
    pub fn start(slots: u32) -> Option<Self> {
        // It listens on every address, so it runs only in Slurm's network namespace.
        std::env::var_os("SLURM_SANDBOX")?;
        let mut hq = Self {
            _daemons: Vec::new(),
            folder: Cluster::unstarted(""),
            program: find_program("hq")?,
        };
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
        // Now and then `hq submit --wait` never returns. That is not counted against it.
        let mut submit = self.command(&format!("submit --wait {QUIET} /bin/true"));
        std::iter::repeat_with(|| time_unless_stuck(&mut submit)).take(3).flatten().next().unwrap()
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
