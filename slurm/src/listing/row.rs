//! A row of a listing: a job, an element, or an array's waiting elements together.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::{Group, User};
use xce_cli::format::{joined, or_empty};
use xce_model::job::paths::{Destination, ElementPaths};
use xce_model::job::slurm::{self, Label};
use xce_model::job::{
    AttemptInfo, Condition, Exit, JobInfo, JobOption, JobSpec, JobState, Layout, Options,
    Requirement,
};
use xce_model::units::Size;
use xce_model::{IndexSet, Timestamp, hostlist, indexes};
use xceclient::Client;

use super::states::{self, State};
use crate::request::DEFAULT_QOS;
use crate::values::{Units, show_duration};

pub const NULL: &str = "(null)";
/// The signal that Slurm's accounting gives for running out of memory.
const OUT_OF_MEMORY: u8 = 125;

type UserAndGroup = (String, Option<String>);

/// What all rows of a listing share.
pub struct Listing {
    pub client: Client,
    pub units: Units,
    owners: RefCell<HashMap<UserAndGroup, Rc<Owner>>>,
}

/// A job's user and group as this host knows them. What it does not know is empty.
pub struct Owner {
    pub uid: String,
    pub gid: String,
    pub group: String,
}

#[derive(Clone)]
pub struct JobRow {
    pub job: JobInfo,
    pub state: State,
    pub elements: Option<IndexSet>,
    /// Others than the owner and administrators see only a part of the request.
    pub request: Rc<JobSpec>,
    /// The attempt that the row is about, if it has started and the listing has asked for attempts.
    pub attempt: Option<AttemptInfo>,
    pub listing: Rc<Listing>,
}

/// Amounts of what Slurm calls trackable resources.
#[derive(Clone, Copy, Default)]
pub struct Tres {
    pub cpus: u32,
    pub gpus: u32,
    pub mem: Size,
    pub nodes: u32,
}

impl Listing {
    pub fn new(client: &Client, units: Units) -> Rc<Self> {
        Rc::new(Self { client: client.clone(), units, owners: RefCell::default() })
    }
}

impl Tres {
    pub fn show(self, units: Units) -> String {
        let gpus = (self.gpus > 0).then(|| format!(",gres/gpu={}", self.gpus));
        let mem = (self.mem.0 > 0).then(|| format!(",mem={}", units.requested(self.mem)));
        format!("cpu={}{}{},node={}", self.cpus, or_empty(gpus), or_empty(mem), self.nodes)
    }
}

pub fn or_null(text: Option<impl ToString>) -> String {
    text.map(|text| text.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| NULL.into())
}

/// The exit code and the signal that go with a state.
pub fn exit_code(state: State, exit: Option<Exit>) -> (u8, u8) {
    match state {
        states::OUT_OF_MEMORY => (0, OUT_OF_MEMORY),
        _ => (
            exit.and_then(Exit::code).unwrap_or(0),
            exit.and_then(Exit::signal).map_or(0, |signal| signal.0),
        ),
    }
}

impl JobRow {
    /// The row for an attempt after which the job has waited again.
    pub fn of_earlier_attempt(&self, attempt: AttemptInfo) -> Self {
        let outcome = attempt.outcome.as_ref();
        let job = JobInfo {
            state: JobState::Failed,
            exit: outcome.and_then(|outcome| outcome.exit),
            reason: attempt.reason.clone(),
            attempt: attempt.number,
            started_at: Some(attempt.started_at),
            ended_at: outcome.map(|outcome| outcome.ended_at),
            ..self.job.clone()
        };
        Self {
            job,
            state: states::of_earlier_attempt(&attempt),
            attempt: Some(attempt),
            ..self.clone()
        }
    }

    pub fn options(&self) -> &Options {
        &self.request.options
    }

    pub fn is_waiting(&self) -> bool {
        self.state == states::PENDING
    }

    /// The row's indexes and throttle, as they stand between the brackets of `12_[4-9%2]`.
    pub fn indexes(&self) -> Option<String> {
        let Some(elements) = &self.elements else {
            return self.job.index.map(|index| index.to_string());
        };
        let throttle =
            self.options().array().and_then(|array| array.throttle).map(|most| format!("%{most}"));
        Some(indexes::format(elements, usize::MAX) + &or_empty(throttle))
    }

    pub fn id(&self) -> String {
        match (self.indexes(), &self.elements) {
            (Some(indexes), Some(_)) => format!("{}_[{indexes}]", self.job.id),
            _ => self.job.reference().to_string(),
        }
    }

    pub fn raw_id(&self) -> u64 {
        match self.job.index.filter(|_| self.elements.is_none()) {
            Some(index) => slurm::own_id(self.options(), self.job.id, index),
            None => self.job.id.0,
        }
    }

    pub fn owner(&self) -> Rc<Owner> {
        let (user, group) = (&self.job.user, self.options().group());
        let look_up = || {
            let user = User::from_name(user).ok().flatten();
            let group = match group {
                Some(name) => Group::from_name(name).ok().flatten(),
                None => user.as_ref().and_then(|user| Group::from_gid(user.gid).ok()?),
            };
            let (gid, group) = group.map(|group| (group.gid, group.name)).unzip();
            Rc::new(Owner {
                uid: or_empty(user.map(|user| user.uid)),
                gid: or_empty(gid),
                group: or_empty(group),
            })
        };
        self.listing
            .owners
            .borrow_mut()
            .entry((user.clone(), group.map(Into::into)))
            .or_insert_with(look_up)
            .clone()
    }

    pub fn label(&self, label: Label) -> Option<&str> {
        self.options().slurm()?.label(label)
    }

    pub fn qos(&self) -> &str {
        self.label(Label::Qos).unwrap_or(DEFAULT_QOS)
    }

    pub fn account(&self) -> Option<String> {
        let charged = self.attempt.as_ref().and_then(|attempt| attempt.account.as_ref());
        charged.or(self.options().account()).map(ToString::to_string)
    }

    /// Whether the job runs a command of its own, and does not only hold resources for steps.
    pub fn is_batch(&self) -> bool {
        self.options().slurm().is_none_or(|slurm| slurm.is_batch)
    }

    /// The hosts on which the job runs or has run, each once.
    pub fn hosts(&self) -> Vec<&String> {
        let mut hosts = match &self.attempt {
            _ if self.is_waiting() => Vec::new(),
            Some(attempt) if attempt.members.is_empty() => vec![&attempt.host],
            Some(attempt) => attempt.members.iter().map(|member| &member.host).collect(),
            None => self.job.hosts.iter().collect(),
        };
        if hosts.len() > 1 {
            let mut seen = std::collections::HashSet::new();
            hosts.retain(|host| seen.insert(*host));
        }
        hosts
    }

    pub fn host_list(&self) -> String {
        hostlist::compress(&self.hosts())
    }

    /// The hosts of `--nodelist`, or with `negated` those of `--exclude`.
    pub fn named_hosts(&self, negated: bool) -> String {
        let named = self
            .options()
            .requirements()
            .find(|it| it.label == Requirement::HOST_LABEL && it.negated == negated);
        or_empty(named.map(|it| hostlist::compress(&it.values)))
    }

    fn layout(&self) -> Option<Layout> {
        Layout::of(self.options()).ok()?
    }

    pub fn tasks(&self) -> u32 {
        let asked = self.options().slurm().and_then(|slurm| slurm.tasks);
        asked.or_else(|| self.layout().map(Layout::least_tasks)).unwrap_or(1)
    }

    pub fn cpus_per_task(&self) -> u32 {
        self.options()
            .slurm()
            .map_or(self.options().cpus(), |slurm| slurm.cpus_per_task)
            .unwrap_or(1)
    }

    pub fn requested(&self) -> Tres {
        let (tasks, nodes) =
            self.layout().map_or((1, 1), |it| (it.least_tasks(), it.least_hosts().unwrap_or(1)));
        let (job, options) = (&self.job, self.options());
        // An exclusive job's own figure is that of its whole hosts.
        let asked = options
            .has(JobOption::Exclusive)
            .then(|| options.cpus().unwrap_or(1).saturating_mul(tasks));
        Tres {
            cpus: asked.unwrap_or(job.cpus),
            gpus: job.gpus.as_f64().ceil() as u32,
            mem: job.mem.unwrap_or_default(),
            nodes,
        }
    }

    /// What the job holds or has held, or else what it asks for.
    pub fn allocated(&self) -> Tres {
        let nodes = self.hosts().len() as u32;
        match &self.attempt {
            _ if nodes == 0 => self.requested(),
            None => Tres { cpus: self.job.cpus, nodes, ..self.requested() },
            Some(attempt) => {
                let of_members: usize =
                    attempt.members.iter().map(|member| member.gpus.len()).sum();
                Tres {
                    cpus: attempt.cpus,
                    gpus: of_members.max(attempt.gpus.len()) as u32,
                    mem: attempt.mem.unwrap_or_default(),
                    nodes,
                }
            }
        }
    }

    /// The memory that was asked for each node, or else for each CPU.
    pub fn least_memory(&self) -> (&'static str, String) {
        let asked = self.requested();
        let (unit, count) =
            match self.options().slurm().is_some() && self.options().mem_per_node().is_none() {
                true => ("CPU", asked.cpus),
                false => ("Node", self.allocated().nodes),
            };
        (unit, self.listing.units.requested(Size(asked.mem.0 / u64::from(count.max(1)))))
    }

    pub fn gpus_per_node(&self) -> Option<String> {
        let Tres { gpus, nodes, .. } = self.allocated();
        (gpus > 0).then(|| format!("gres:gpu:{}", gpus.div_ceil(nodes.max(1))))
    }

    pub fn licences(&self) -> String {
        let all = self.options().job_resources().chain(self.options().resources());
        or_null(Some(joined(all.map(|(name, count)| format!("{name}:{count}")), ",")))
    }

    pub fn restarts(&self) -> u32 {
        self.job.attempt.saturating_sub((!self.is_waiting()).into())
    }

    pub fn start(&self) -> Option<Timestamp> {
        self.job.started_at.filter(|_| !self.is_waiting())
    }

    /// Asks the controller, so it costs a round trip for each waiting row.
    pub fn expected_start(&self) -> Option<Timestamp> {
        let why = self.is_waiting().then(|| self.listing.client.why(self.job.reference()));
        self.start().or_else(|| why?.wait().ok()?.1.expected_start)
    }

    pub fn expected_end(&self) -> Option<Timestamp> {
        self.job.ended_at.or_else(|| Some(self.start()? + self.job.time_limit?))
    }

    pub fn eligible(&self) -> Timestamp {
        let submitted = self.job.submitted_at;
        self.options().begin().map_or(submitted, |when| when.resolve(submitted).max(submitted))
    }

    pub fn elapsed(&self) -> Duration {
        let end = self.job.ended_at.unwrap_or_else(Timestamp::now);
        self.start().map_or(Duration::ZERO, |start| end.since(start))
    }

    /// The time limit, less what has been `used`.
    pub fn limit(&self, used: Duration, is_padded: bool) -> String {
        let left = self.job.time_limit.map(|limit| limit.saturating_sub(used));
        left.map_or("UNLIMITED".into(), |left| show_duration(left, is_padded))
    }

    pub fn command(&self) -> String {
        or_null(Some(joined(self.request.command.iter(), " ")).filter(|_| self.is_batch()))
    }

    pub fn dependencies(&self) -> String {
        let each =
            self.options().dependencies().filter(|_| self.is_waiting()).map(|(condition, job)| {
                match condition {
                    Condition::Start => format!("after:{job}"),
                    Condition::Ok | Condition::Post => format!("afterok:{job}"),
                    Condition::Any => format!("afterany:{job}"),
                    Condition::Fail => format!("afternotok:{job}"),
                    Condition::Each => format!("aftercorr:{job}"),
                }
            });
        or_null(Some(joined(each, ",")))
    }

    /// The files for input, output and errors.
    pub fn files(&self) -> [String; 3] {
        if self.options().cwd().is_none() || !self.is_batch() {
            return [NULL; 3].map(Into::into);
        }
        let (job, host) = (&self.job, self.hosts().first().map_or("", |host| host.as_str()));
        let paths = ElementPaths {
            spec: &self.request,
            user: &job.user,
            job: job.id,
            index: job.index.unwrap_or(0),
            host,
        };
        let name = |destination| match destination {
            Destination::File { path, .. } => path.to_string(),
            _ => "/dev/null".into(),
        };
        let errors = Some(paths.stderr()).filter(|errors| *errors != Destination::WithStdout);
        [
            paths.stdin().map_or("/dev/null".into(), |path| path.to_string()),
            name(paths.stdout()),
            name(errors.unwrap_or_else(|| paths.stdout())),
        ]
    }
}
