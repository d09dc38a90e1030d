//! XCE, with syncing, TLS and containment on.

use xce_model::job::{JobSpec, JobState, parse_option};
use xce_protocol::message::Filter;

use crate::Scheduler;
use crate::common::harness::{Cluster, Daemon, Group, programs};
use crate::common::load::{compile, compile_submitter, submit_from_c};
use crate::common::{client, seconds, time};

pub struct Xce {
    _worker: Daemon,
    group: Group,
}

impl Xce {
    fn around(group: Group, slots: u32) -> Self {
        compile_submitter(&group);
        Self { _worker: group.worker("n1", &format!("--cpus {slots}")), group }
    }

    pub fn lone(slots: u32) -> Self {
        Self::around(Group::around(Cluster::without_workers("")), slots)
    }

    pub fn replicated(slots: u32) -> Self {
        Self::around(Group::start(""), slots)
    }

    pub fn on_slow_disk(slots: u32) -> Self {
        let mut cluster = Cluster::unstarted("[local_worker]\nenabled = false");
        compile(&cluster, "slow_sync", &["-shared", "-fPIC"]);
        cluster.variables.push(("LD_PRELOAD", cluster.path("slow_sync").to_str().unwrap().into()));
        cluster.start_controller();
        cluster.variables.clear();
        assert!(
            time(&mut cluster.xcectl("submit --hold -- true")).0 > 0.005,
            "the syncs are not slow"
        );
        Self::around(Group::around(cluster), slots)
    }

    pub fn separate_jobs(&self, jobs: u32) -> f64 {
        let client = client(&self.group);
        let done = || {
            let filter = Filter { all: true, states: vec![JobState::Done], ..Filter::default() };
            client.jobs(filter).map(|page| page.unwrap().len()).sum::<usize>()
        };
        let is_idle = || {
            let counts = client.cluster().wait().unwrap().counts;
            counts[JobState::Pending] + counts[JobState::Running] == 0
        };
        let before = done();
        let time = seconds(|| {
            submit_from_c(&self.group, &format!("{jobs} 100 1 wait"));
            while !is_idle() {}
        });
        assert_eq!(done() - before, jobs as usize);
        time
    }

    fn xcectl(&self, arguments: &str) -> (f64, String) {
        time(self.group.command(programs().join("xcectl")).args(arguments.split(' ')))
    }
}

impl Scheduler for Xce {
    fn name(&self) -> &'static str {
        "XCE"
    }

    fn array(&self, tasks: u32) -> f64 {
        let (time, id) =
            self.xcectl(&format!("submit --wait --array 1-{tasks} --stdout none -- /bin/true"));
        assert_eq!(self.group.job(id)["counts"]["done"], tasks);
        time
    }

    fn run(&self) -> f64 {
        self.xcectl("run -- /bin/true").0
    }

    fn submit(&self) -> f64 {
        self.xcectl("submit --hold --stdout none -- /bin/true").0
    }

    fn chain(&self, hops: u32) -> f64 {
        let client = client(&self.group);
        let submit = |name: &str, value: &str| {
            let mut spec = JobSpec::command(["/bin/true"]).unwrap();
            let options = [(name, value), ("stdout", "none"), ("cwd", "/")];
            spec.options
                .extend(options.map(|(name, it)| parse_option(name, Some(it.as_bytes())).unwrap()));
            client.submit_in(Default::default(), vec![spec]).wait().unwrap().ids[0]
        };
        seconds(|| {
            let first = submit("hold", "true");
            let last = (1..hops).fold(first, |before, _| submit("after-ok", &before.to_string()));
            self.xcectl(&format!("release {first}"));
            self.xcectl(&format!("wait {last}"));
        })
    }
}
