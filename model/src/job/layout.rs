//! How a parallel job lies across hosts.
//!
//! A *task* is the unit that a job's CPUs, memory and GPUs are asked for. A *member* is the part of
//! a job that one shepherd looks after: one host's tasks, or in a job with a range of tasks, one.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{JobOption, Options};
use crate::limits::{LISTED_MEMBERS, MEMBERS, TASKS};
use crate::{Invalid, invalid};

/// The value of `--nodes` or `--tasks`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Extent {
    Exactly(u32),
    /// A range makes the job elastic, even if its two ends are equal.
    Between(u32, u32),
}

impl Extent {
    pub(super) fn check(self) -> Result<(), Invalid> {
        match self {
            Self::Exactly(0) | Self::Between(0, _) => Err(invalid!("must be at least 1")),
            Self::Between(min, max) if min > max => {
                Err(invalid!("the smaller number comes first, as in {max}:{min}"))
            }
            _ => Ok(()),
        }
    }
}

impl FromStr for Extent {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = |text: &str| text.trim().parse().ok();
        match text.split_once(':') {
            Some((min, max)) => number(min).zip(number(max)).map(|(a, b)| Self::Between(a, b)),
            None => number(text).map(Self::Exactly),
        }
        .ok_or_else(|| invalid!("{text:?} is not a count; write 4, or 2:8 for an elastic job"))
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exactly(count) => write!(f, "{count}"),
            Self::Between(min, max) => write!(f, "{min}:{max}"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Layout {
    /// The tasks run on exactly this many hosts, as evenly as they divide.
    Spread { hosts: u32, tasks: u32 },
    /// The tasks run on whichever hosts have room.
    Packed { tasks: u32 },
    /// From `min` to `max` members, each on a host of its own.
    ElasticHosts { min: u32, max: u32, tasks_each: u32 },
    /// From `min` to `max` members of one task.
    ElasticTasks { min: u32, max: u32, per_host: u32 },
}

/// A number of tasks, of which a host takes none, or from `least` to `most`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Portion {
    pub tasks: u32,
    pub least: u32,
    pub most: u32,
}

/// Hosts by name, each with its number of tasks.
pub type Placements = Vec<(String, u32)>;

impl Layout {
    /// The layout that the options ask for, or `None` for an ordinary job, which is one task.
    pub fn of(options: &Options) -> Result<Option<Self>, Invalid> {
        use Extent::{Between, Exactly};
        let per_host = options.tasks_per_node();
        let layout = match (options.nodes(), options.tasks()) {
            (None, None) if per_host.is_none() => None,
            (Some(Between(min, max)), None) => {
                Some(Self::ElasticHosts { min, max, tasks_each: per_host.unwrap_or(1) })
            }
            (None, Some(Between(min, max))) => {
                Some(Self::ElasticTasks { min, max, per_host: per_host.unwrap_or(max).min(max) })
            }
            (Some(Between(..)), Some(_)) | (Some(_), Some(Between(..))) => {
                return Err(invalid!(
                    "an elastic job takes --nodes or --tasks, not both; --tasks-per-node goes with either"
                ));
            }
            (Some(Exactly(hosts)), Some(Exactly(tasks))) => Some(spread(hosts, tasks, per_host)?),
            (Some(Exactly(hosts)), None) => {
                Some(Self::Spread { hosts, tasks: hosts.saturating_mul(per_host.unwrap_or(1)) })
            }
            (None, Some(Exactly(tasks))) => Some(per_host.map_or(Self::Packed { tasks }, |most| {
                Self::Spread { hosts: tasks.div_ceil(most.max(1)), tasks }
            })),
            (None, None) => per_host.map(|tasks| Self::Spread { hosts: 1, tasks }),
        };
        let layout = layout.filter(|layout| layout.is_elastic() || layout.most_tasks() > 1);
        check_companions(layout, options)?;
        layout.map_or(Ok(()), Self::check_size)?;
        Ok(layout)
    }

    fn check_size(self) -> Result<(), Invalid> {
        let members = match self {
            Self::Spread { hosts, .. } => hosts,
            Self::Packed { .. } => 1,
            Self::ElasticHosts { max, .. } | Self::ElasticTasks { max, .. } => max,
        };
        if self.is_elastic() && members > LISTED_MEMBERS {
            Err(invalid!("an elastic job may have at most {LISTED_MEMBERS} members"))
        } else if members > MEMBERS {
            Err(invalid!("a job may have at most {MEMBERS} hosts"))
        } else if self.most_tasks() > TASKS {
            Err(invalid!("a job may have at most {TASKS} tasks"))
        } else {
            Ok(())
        }
    }

    /// The fewest and the most members of an elastic job.
    pub fn range(self) -> Option<(u32, u32)> {
        match self {
            Self::Spread { .. } | Self::Packed { .. } => None,
            Self::ElasticHosts { min, max, .. } | Self::ElasticTasks { min, max, .. } => {
                Some((min, max))
            }
        }
    }

    pub fn is_elastic(self) -> bool {
        self.range().is_some()
    }

    /// The tasks in each member of an elastic job.
    pub fn member_tasks(self) -> Option<u32> {
        match self {
            Self::Spread { .. } | Self::Packed { .. } => None,
            Self::ElasticHosts { tasks_each, .. } => Some(tasks_each),
            Self::ElasticTasks { .. } => Some(1),
        }
    }

    /// The number of tasks that must have room before the job can start.
    pub fn least_tasks(self) -> u32 {
        match self {
            Self::Spread { tasks, .. } | Self::Packed { tasks } => tasks,
            Self::ElasticHosts { min, tasks_each, .. } => min.saturating_mul(tasks_each),
            Self::ElasticTasks { min, .. } => min,
        }
    }

    /// The number of hosts that the job needs in order to start, or `None` if any number will do.
    pub fn least_hosts(self) -> Option<u32> {
        match self {
            Self::Spread { hosts, .. } | Self::ElasticHosts { min: hosts, .. } => Some(hosts),
            Self::Packed { .. } | Self::ElasticTasks { .. } => None,
        }
    }

    pub fn most_tasks(self) -> u32 {
        match self {
            Self::Spread { tasks, .. } | Self::Packed { tasks } => tasks,
            Self::ElasticHosts { max, tasks_each, .. } => max.saturating_mul(tasks_each),
            Self::ElasticTasks { max, .. } => max,
        }
    }

    /// The most hosts that the job can come to have.
    pub fn most_hosts(self) -> u32 {
        match self {
            Self::Spread { hosts, .. } | Self::ElasticHosts { max: hosts, .. } => hosts,
            Self::Packed { .. } | Self::ElasticTasks { .. } => self.most_tasks().min(MEMBERS),
        }
    }

    /// The fewest tasks that a host of the job can have.
    pub fn least_per_host(self) -> u32 {
        self.portions(self.least_tasks()).map(|portion| portion.least).min().unwrap_or(1)
    }

    /// Splits one host's tasks into members, and gives the number of tasks in each.
    pub fn members(self, tasks: u32) -> impl Iterator<Item = u32> {
        let each = self.member_tasks().unwrap_or(tasks).max(1);
        std::iter::repeat_n(each, (tasks / each) as usize)
    }

    pub fn most_per_host(self) -> u32 {
        match self {
            Self::Spread { hosts, tasks } => tasks.div_ceil(hosts.max(1)),
            Self::Packed { tasks } => tasks,
            Self::ElasticHosts { tasks_each, .. } => tasks_each,
            Self::ElasticTasks { per_host, .. } => per_host,
        }
    }

    /// How this many tasks divide among hosts, larger shares first. No host takes tasks from two
    /// portions.
    pub fn portions(self, tasks: u32) -> impl Iterator<Item = Portion> {
        let most = self.most_per_host();
        let exactly = |each: u32, tasks: u32| Portion { tasks, least: each, most: each };
        let portions = match self {
            Self::Spread { hosts, .. } => {
                let (each, fuller) = (tasks / hosts.max(1), tasks % hosts.max(1));
                [exactly(most, fuller * most), exactly(each, tasks - fuller * most)]
            }
            Self::ElasticHosts { .. } => [exactly(most, tasks), exactly(most, 0)],
            Self::Packed { .. } | Self::ElasticTasks { .. } => {
                [Portion { tasks, least: 1, most }, exactly(most, 0)]
            }
        };
        portions.into_iter().filter(|portion| portion.tasks > 0)
    }

    /// Whether each of the hosts comes once, with a share that this layout allows.
    pub fn allows_shares(self, placements: &[(String, u32)]) -> bool {
        let allowed = self.least_per_host()..=self.most_per_host();
        let mut seen = BTreeSet::new();
        placements.len() <= MEMBERS as usize
            && placements.iter().all(|(host, tasks)| allowed.contains(tasks) && seen.insert(host))
    }

    /// Whether the job may start with these placements.
    pub fn allows_start(self, placements: &[(String, u32)]) -> bool {
        let has_its_hosts = match self {
            Self::Spread { hosts, .. } => placements.len() == hosts as usize,
            _ => true,
        };
        let tasks = || placements.iter().map(|(_, tasks)| tasks).sum();
        has_its_hosts
            && self.allows_shares(placements)
            && (self.least_tasks()..=self.most_tasks()).contains(&tasks())
    }
}

/// Shows what the job needs in order to start, in words that follow "needs".
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let counted =
            |count: u32, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let tasks = counted(self.least_tasks(), "task");
        match *self {
            Self::Spread { hosts, .. } | Self::ElasticHosts { min: hosts, .. } => {
                write!(f, "{tasks} on {}", counted(hosts, "host"))
            }
            Self::ElasticTasks { min, per_host, .. } if per_host < min => {
                write!(f, "{tasks}, at most {per_host} to a host")
            }
            Self::Packed { .. } | Self::ElasticTasks { .. } => f.write_str(&tasks),
        }
    }
}

fn spread(hosts: u32, tasks: u32, per_host: Option<u32>) -> Result<Layout, Invalid> {
    match per_host {
        _ if tasks < hosts => Err(invalid!("--tasks {tasks} is too few for --nodes {hosts}")),
        Some(most) if hosts.saturating_mul(most) < tasks => Err(invalid!(
            "--tasks {tasks} is too many for --nodes {hosts} with --tasks-per-node {most}"
        )),
        _ => Ok(Layout::Spread { hosts, tasks }),
    }
}

fn check_companions(layout: Option<Layout>, options: &Options) -> Result<(), Invalid> {
    let is_elastic = layout.is_some_and(Layout::is_elastic);
    let why = if !is_elastic && (options.has(JobOption::KeepOpen) || options.replace().is_some()) {
        "--keep-open and --replace are for elastic jobs, which have --nodes or --tasks MIN:MAX"
    } else if is_elastic && options.attach().is_some() {
        "`run` follows one process; use `submit` for an elastic job"
    } else if matches!(layout, Some(Layout::ElasticTasks { .. }))
        && options.has(JobOption::Exclusive)
    {
        "--exclusive gives a member a whole host, so it goes with --nodes MIN:MAX, not --tasks"
    } else if matches!(layout, Some(Layout::ElasticTasks { .. })) && options.is_sized_per_node() {
        "--gpus-per-node and --mem-per-node belong to a host's one member, so they go with --nodes MIN:MAX, not --tasks"
    } else if layout.is_some() && options.function().is_some() {
        "a function is one task; use --array to call it many times"
    } else if layout.is_some() && options.has(JobOption::Now) && options.array().is_some() {
        "--now cannot start an array of parallel jobs"
    } else {
        return Ok(());
    };
    Err(invalid!("{why}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::parse_option;

    fn layout(flags: &str) -> Result<Option<Layout>, String> {
        let parse = |flag: &str| {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            parse_option(name, Some(value.as_bytes()))
        };
        let options: Result<Options, _> = flags.split_whitespace().map(parse).collect();
        options.and_then(|options| Layout::of(&options)).map_err(|invalid| invalid.0)
    }

    #[test]
    fn the_three_counts_combine() {
        use Layout::*;
        for (flags, expected) in [
            ("", None),
            ("nodes=1 tasks=1", None),
            ("nodes=3", Some(Spread { hosts: 3, tasks: 3 })),
            ("nodes=3 tasks-per-node=2", Some(Spread { hosts: 3, tasks: 6 })),
            ("tasks=5 tasks-per-node=2", Some(Spread { hosts: 3, tasks: 5 })),
            ("tasks-per-node=2", Some(Spread { hosts: 1, tasks: 2 })),
            ("tasks=5", Some(Packed { tasks: 5 })),
            ("nodes=1:1", Some(ElasticHosts { min: 1, max: 1, tasks_each: 1 })),
            ("tasks=2:8", Some(ElasticTasks { min: 2, max: 8, per_host: 8 })),
        ] {
            assert_eq!(layout(flags), Ok(expected), "{flags}");
        }
    }

    #[test]
    fn impossible_shapes_say_why() {
        for (flags, part) in [
            ("nodes=0", "--nodes: must be at least 1"),
            ("nodes=4:2", "as in 2:4"),
            ("nodes=2-4", "write 4, or 2:8"),
            ("nodes=3 tasks=2", "too few"),
            ("nodes=2 tasks=5 tasks-per-node=2", "too many"),
            ("nodes=1:2 tasks=2", "not both"),
            ("nodes=2 keep-open", "for elastic jobs"),
            ("tasks=1:2 exclusive", "whole host"),
            ("nodes=16385", "at most 16384 hosts"),
            ("nodes=1:1025", "at most 1024 members"),
            ("nodes=1000 tasks-per-node=4000000000", "at most 65536 tasks"),
        ] {
            let error = layout(flags).unwrap_err();
            assert!(error.contains(part), "{flags}: {error}");
        }
    }

    #[test]
    fn tasks_that_do_not_divide_go_to_the_first_hosts() {
        let layout = Layout::Spread { hosts: 3, tasks: 7 };
        let shares = layout.portions(7).map(|portion| (portion.tasks, portion.least, portion.most));
        assert_eq!(Vec::from_iter(shares), [(3, 3, 3), (4, 2, 2)]);
        let allows = |shares: &[(&str, u32)]| {
            layout.allows_start(&Vec::from_iter(shares.iter().map(|&(host, n)| (host.into(), n))))
        };
        assert!(allows(&[("a", 3), ("b", 2), ("c", 2)]));
        assert!(!allows(&[("a", 3), ("b", 3), ("c", 1)]));
        assert!(!allows(&[("a", 3), ("b", 2), ("b", 2)]));
    }
}
