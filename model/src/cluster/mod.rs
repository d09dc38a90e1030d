//! The cluster's replicated settings, and its reservations of hosts.

mod info;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::account::{AccountConf, Amounts, Weights};
use crate::notify::NotifyConf;
use crate::provision::ProvisionerConf;
use crate::text::check_name;
use crate::units::{Gpus, Size, Span};
use crate::{Invalid, NameList, Timestamp, invalid};

pub use info::{CandidateInfo, ClusterInfo, QueueInfo, ResourceInfo};

/// The settings that are replicated state, as the `clusterconf` opcode returns them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterConf {
    pub timing: Timing,
    pub candidates: Vec<Candidate>,
    /// There is always a queue, and the first is the default.
    pub queues: Vec<QueueConf>,
    pub resources: Vec<ResourceConf>,
    pub user_groups: Vec<GroupConf>,
    pub host_groups: Vec<GroupConf>,
    pub fair_share: FairShareConf,
    /// The runtimes that `--image` may use.
    pub containers: Vec<crate::job::Runtime>,
    pub history: HistoryConf,
    pub users: crate::user_policy::UsersConf,
    /// Provisioners' commands may hold secrets, so the `clusterconf` opcode leaves them out.
    pub provisioners: Vec<ProvisionerConf>,
    /// Hooks' commands may hold secrets, so the `clusterconf` opcode leaves them out.
    pub hooks: HooksConf,
    /// The labels by which hosts are grouped, from the widest level to the narrowest.
    pub topology: Vec<String>,
    pub accounts: Vec<AccountConf>,
    /// The most that one user may hold in all queues and accounts together.
    pub max_per_user: Amounts,
    pub notify: NotifyConf,
}

/// The shell commands that the leader runs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HooksConf {
    pub on_submit: Option<String>,
    pub on_job_end: Option<String>,
    pub on_host_change: Option<String>,
    pub timeout: Duration,
    /// The command whose success proves that a silent host is off.
    pub fence: Option<String>,
    /// How long a host is silent before each run of `fence`.
    pub fence_after: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub heartbeat_interval: Duration,
    pub inactive_heartbeat_count: u32,
    pub host_lost_after: Duration,
    /// How long a job has between SIGTERM and SIGKILL.
    pub kill_grace: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            heartbeat_interval: Duration::from_secs(2),
            inactive_heartbeat_count: 3,
            host_lost_after: Duration::from_secs(300),
            kill_grace: Duration::from_secs(10),
        }
    }
}

impl Timing {
    /// Stands for `never`, in `host_lost_after` and in a lease.
    pub const NEVER: Duration = crate::units::LONGEST_DURATION;
    /// A shorter lease would run out on a machine that is merely busy.
    const LEAST_LOST_AFTER: Duration = Duration::from_secs(3);

    /// The least `--host-lost-after`. Its lease outlasts an election.
    const LEAST_OWN_WAIT: Duration = Duration::from_secs(5);
    /// The `--host-lost-after` of a parallel job that loses little by a restart.
    pub const QUICK_RESTART: Duration = Duration::from_secs(20);

    pub fn check_own_wait(wait: Duration) -> Result<(), Invalid> {
        match (Self::LEAST_OWN_WAIT..Self::NEVER).contains(&wait) {
            true => Ok(()),
            false => Err(invalid!("must be at least 5s, and less than ten years")),
        }
    }

    /// How long a host must have been away before its jobs are given up.
    pub fn lost_after(&self) -> Duration {
        self.host_lost_after.max(Self::LEAST_LOST_AFTER)
    }

    /// How long a worker may run jobs from when it asked the leader. The rest of `lost_after` allows
    /// for clocks that run at different speeds, and for the time that freezing takes.
    pub fn lease(&self) -> Duration {
        Self::lease_within(self.lost_after())
    }

    /// The lease of jobs that are given up after `lost_after`.
    pub fn lease_within(lost_after: Duration) -> Duration {
        lost_after / 5 * 4
    }

    /// How long a peer may say nothing before it counts as unavailable.
    pub fn silence_limit(&self) -> Duration {
        self.heartbeat_interval.saturating_mul(self.inactive_heartbeat_count)
    }

    /// How long an idle peer waits before it sends a heartbeat. The heartbeat must arrive within
    /// the silence limit even if `inactive_heartbeat_count` is 1.
    pub fn heartbeat_period(&self) -> Duration {
        self.heartbeat_interval.min(self.silence_limit() / 2)
    }
}

/// A controller that may lead.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Candidate {
    pub name: String,
    pub host: String,
    pub port: u16,
}

impl Candidate {
    /// Builds a candidate from a name and `host:port`.
    pub fn at(name: &str, address: &str) -> Result<Self, Invalid> {
        let parts =
            address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = parts
            .ok_or_else(|| invalid!("{address:?} is not a host and a port, such as head2:7460"))?;
        Ok(Self { name: name.into(), host: host.trim_matches(['[', ']']).into(), port })
    }

    pub fn address(&self) -> String {
        match self.host.contains(':') {
            true => format!("[{}]:{}", self.host, self.port),
            false => format!("{}:{}", self.host, self.port),
        }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        check_name("controller", &self.name)?;
        match self.host.parse::<IpAddr>() {
            _ if self.port == 0 => Err(invalid!("a controller needs a fixed port")),
            Ok(any) if any.is_unspecified() => {
                Err(invalid!("the other machines cannot reach a controller at {any}"))
            }
            Ok(_) => Ok(()),
            Err(_) => check_name("host", &self.host),
        }
    }

    /// Fails if only one of the two controllers is on loopback, where the other could never reach
    /// it.
    pub fn check_reachable(&self, other: &Self) -> Result<(), Invalid> {
        let is_local = |candidate: &Self| {
            candidate
                .host
                .parse()
                .map_or(candidate.host == "localhost", |ip: IpAddr| ip.is_loopback())
        };
        let (local, remote) = if is_local(self) { (self, other) } else { (other, self) };
        match is_local(local) && !is_local(remote) {
            true => Err(invalid!(
                "{} is at {}, where {} on {} cannot reach it",
                local.name,
                local.address(),
                remote.name,
                remote.host
            )),
            false => Ok(()),
        }
    }
}

/// One `[[queue]]`. In its lists of users and hosts, `@name` is a group and empty means all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QueueConf {
    pub name: String,
    pub priority: i32,
    pub policy: Policy,
    /// Under the responsive policy, a job that has waited this long goes before all younger ones.
    pub max_wait: Option<Span>,
    pub placement: Placement,
    /// Among equal priorities, the largest requests go first instead of the oldest.
    pub largest_first: bool,
    /// Users who have used less of their share go first, whatever their jobs' priorities.
    pub fair_share: bool,
    /// What this queue's jobs do to running jobs of lower queues that are in their way.
    pub preempt: Option<Preempt>,
    pub users: Vec<String>,
    pub hosts: NameList,
    pub default_time: Option<Span>,
    pub default_mem: Option<Size>,
    pub max_time: Option<Span>,
    pub max_mem: Option<Size>,
    pub max_cpus: Option<u32>,
    pub max_gpus: Option<Gpus>,
    /// Limits on running elements: in all, for each user, and for each user group.
    pub max_running: Option<u32>,
    pub max_running_per_user: Option<u32>,
    pub max_running_per_group: Option<u32>,
    /// Shell commands, run as the job's owner around the job's own.
    pub pre_exec: Option<String>,
    pub post_exec: Option<String>,
    /// A job whose GPUs are idle for half of this time is warned, and after all of it is ended.
    pub gpu_idle_timeout: Option<Span>,
    /// The most that the queue's jobs may hold together, and those of one user.
    pub max: Amounts,
    pub max_per_user: Amounts,
    pub min_gpus: Option<Gpus>,
    /// The most that a preempted job of this queue gets between the notice and its end.
    pub preempt_grace: Option<Span>,
    /// How long a job of this queue runs before it can be preempted.
    pub preempt_after: Option<Span>,
    /// The `--host-lost-after` of the queue's jobs that give none, and that can run again.
    pub host_lost_after: Option<Span>,
}

impl QueueConf {
    pub const DEFAULT_NAME: &str = "normal";
    /// The grace of a job that must give back what it has borrowed, if its queue sets none.
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    Fifo,
    #[default]
    Backfill,
    Responsive,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    #[default]
    Pack,
    Spread,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preempt {
    /// The preempted jobs stop in place and lend their CPUs, but keep everything else.
    Suspend,
    /// The preempted jobs checkpoint if they can, end, and wait again.
    Requeue,
}

/// One `[[resource]]`: a count that hosts share, such as a floating licence. Several entries may
/// have one name if each is for another host group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResourceConf {
    pub name: String,
    pub count: u64,
    #[serde(default)]
    pub host_group: Option<String>,
}

/// One `[[user_group]]` or `[[host_group]]`. A member that ends in `*` matches by prefix.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GroupConf {
    pub name: String,
    pub members: NameList,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FairShareConf {
    /// Usage counts half after this long.
    pub half_life: Span,
    /// Weights of users and `@groups`. The default is 1.
    pub shares: BTreeMap<String, u32>,
    /// Without weights, a job counts for its largest fraction of any of the cluster's resources.
    pub weights: Weights,
}

impl Default for FairShareConf {
    fn default() -> Self {
        Self {
            half_life: Span(Duration::from_secs(7 * 86_400)),
            shares: BTreeMap::new(),
            weights: Weights::default(),
        }
    }
}

/// How much of the past is kept. Whichever limit is reached first counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HistoryConf {
    pub max_age: Span,
    /// The most jobs to keep of one user. Each element of an array counts.
    pub max_jobs: u64,
    /// The most bytes to keep of one user's jobs. See [`Self::size_limit`].
    pub max_size: Option<Size>,
}

impl HistoryConf {
    pub fn size_limit(&self) -> Size {
        self.max_size.unwrap_or(Size(10 << 30))
    }
}

impl Default for HistoryConf {
    fn default() -> Self {
        Self {
            max_age: Span(Duration::from_secs(365 * 86_400)),
            max_jobs: 5_000_000,
            max_size: None,
        }
    }
}

impl ClusterConf {
    /// The settings without the site's commands and webhook, which may hold secrets.
    pub fn without_commands(&self) -> Self {
        let (provisioners, hooks) = Default::default();
        Self { provisioners, hooks, notify: self.notify.public(), ..self.clone() }
    }

    /// The levels of the topology, from the widest down to this one.
    pub fn levels_down_to<'a>(&'a self, level: &'a String) -> &'a [String] {
        match self.topology.iter().position(|known| known == level) {
            Some(position) => &self.topology[..=position],
            // The level has left the settings since the job was submitted.
            None => std::slice::from_ref(level),
        }
    }

    pub fn provisioner(&self, name: &str) -> Option<&ProvisionerConf> {
        self.provisioners.iter().find(|provisioner| provisioner.name == name)
    }

    pub fn queue(&self, name: &str) -> Option<&QueueConf> {
        self.queues.iter().find(|queue| queue.name == name)
    }

    /// Whether a list of users, patterns and `@groups` includes this user. An empty list does not.
    pub fn lists_user(&self, list: &[String], user: &str) -> bool {
        let is_member = |group: &GroupConf, name| group.name == name && group.contains(user);
        list.iter().any(|entry| match entry.strip_prefix('@') {
            Some(name) => self.user_groups.iter().any(|group| is_member(group, name)),
            None => matches_pattern(entry, user),
        })
    }

    /// Whether a list of hosts, patterns and `@groups` includes this host. An empty list does not.
    pub fn lists_host(&self, list: &NameList, host: &str) -> bool {
        list.includes(host, &self.host_groups)
    }

    /// Whether the queue's jobs may run on this host.
    pub fn queue_uses(&self, queue: &str, host: &str) -> bool {
        let hosts = self.queue(queue).map(|queue| &queue.hosts);
        hosts.is_none_or(|hosts| hosts.is_empty() || self.lists_host(hosts, host))
    }

    /// The position in `resources` of the count of `name` that jobs on `host` draw on.
    pub fn shared_resource(&self, name: &str, host: &str) -> Option<usize> {
        let serves = |wanted: &String| {
            self.host_groups.iter().any(|group| group.name == *wanted && group.contains(host))
        };
        let mut resources = self.resources.iter();
        resources
            .position(|shared| shared.name == name && shared.host_group.as_ref().is_none_or(serves))
    }
}

impl GroupConf {
    pub fn contains(&self, name: &str) -> bool {
        self.members.includes(name, &[])
    }
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

/// Hosts set aside for a time. A reservation with no users is for maintenance, and nothing runs
/// there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub name: String,
    pub hosts: NameList,
    pub users: Vec<String>,
    pub start: Timestamp,
    pub end: Timestamp,
}
