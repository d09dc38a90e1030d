//! What was used over a period, summed up by user, group, queue, account, day or job.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use bstr::BString;
use schemars::JsonSchema;
use serde::Serialize;
use xce_model::json::ToJson;
use xce_model::metrics::{UsageQuery, UsageTotals};
use xce_model::time::When;
use xce_model::{Invalid, JobId, Timestamp, invalid};

use crate::{Client, Result};

const DAY: Duration = Duration::from_secs(86_400);

/// What rows can be told apart by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dimension {
    Day,
    Job,
    User,
    Group,
    Queue,
    Account,
}

impl Dimension {
    pub const ALL: [Self; 6] =
        [Self::Day, Self::Job, Self::User, Self::Group, Self::Queue, Self::Account];

    pub fn name(self) -> &'static str {
        ["day", "job", "user", "group", "queue", "account"][self as usize]
    }
}

impl FromStr for Dimension {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let found = Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| invalid!("write user, group, queue, account, day or job"))
    }
}

/// A time that is given as a date, as the last such time of day, or as how long ago.
#[derive(Debug, Clone, Copy)]
pub struct PastTime(pub Timestamp);

impl PastTime {
    pub fn month_ago() -> Self {
        Self(Timestamp::now() - 30 * DAY)
    }
}

impl FromStr for PastTime {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let when = text.parse().ok().filter(|_| !text.trim_start().starts_with(['+', '-']));
        match when
            .ok_or_else(|| invalid!("{text:?} is not a time; write 7d, 09:00 or 2030-01-31"))?
        {
            When::In(ago) => Ok(Self(Timestamp::now() - ago)),
            When::At(next) if !text.contains('-') => Ok(Self(next - DAY)),
            When::At(time) => Ok(Self(time)),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct UsageRow {
    /// The row's name in each [`Dimension`], or `None` if it has none or that dimension was not
    /// asked for.
    pub names: [Option<BString>; Dimension::ALL.len()],
    pub totals: UsageTotals,
}

impl UsageRow {
    pub fn cpu_hours(&self) -> f64 {
        self.totals.cpus / 3600.0
    }

    pub fn gpu_hours(&self) -> f64 {
        self.totals.gpus / 3600.0
    }

    /// CPU time used over CPU time held, in the attempts that have ended.
    pub fn cpu_efficiency(&self) -> Option<f64> {
        (self.totals.cpus_measured > 0.0).then(|| self.totals.cpus_used / self.totals.cpus_measured)
    }

    /// The share of the measured time in which the GPUs were busy.
    pub fn gpu_efficiency(&self) -> Option<f64> {
        (self.totals.gpus_measured > 0.0).then(|| self.totals.gpus_busy / self.totals.gpus_measured)
    }

    /// The hours that were held and measured, and not used.
    pub fn idle_cpu_hours(&self) -> f64 {
        (self.totals.cpus_measured - self.totals.cpus_used).max(0.0) / 3600.0
    }

    pub fn idle_gpu_hours(&self) -> f64 {
        (self.totals.gpus_measured - self.totals.gpus_busy).max(0.0) / 3600.0
    }

    pub fn gpu_kwh(&self) -> f64 {
        self.totals.gpu_joules / 3.6e6
    }

    /// The shares of the ended attempts' time that were useful, and that went to waiting, to restarting
    /// and to lost work. Each attempt weighs as much as its CPUs.
    pub fn goodput(&self) -> [Option<f64>; 4] {
        let total: f64 = self.totals.goodput.iter().sum();
        self.totals.goodput.map(|part| (total > 0.0).then(|| part / total))
    }

    /// Peak memory over the memory asked for, weighted by time.
    pub fn mem_efficiency(&self) -> Option<f64> {
        (self.totals.mem_measured > 0.0).then(|| self.totals.mem_used / self.totals.mem_measured)
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Usage")]
pub struct UsageView<'a> {
    /// In UTC
    day: Option<Cow<'a, str>>,
    job: Option<u64>,
    user: Option<Cow<'a, str>>,
    group: Option<Cow<'a, str>>,
    queue: Option<Cow<'a, str>>,
    account: Option<Cow<'a, str>>,
    attempts: u64,
    cpu_hours: f64,
    gpu_hours: f64,
    cpu_efficiency: Option<f64>,
    mem_efficiency: Option<f64>,
    gpu_efficiency: Option<f64>,
    gpu_kwh: f64,
    idle_cpu_hours: f64,
    idle_gpu_hours: f64,
    /// The useful share of the jobs' time. The next three are the other shares
    goodput: Option<f64>,
    waiting: Option<f64>,
    restarting: Option<f64>,
    lost_work: Option<f64>,
}

impl ToJson for UsageRow {
    type View<'a> = UsageView<'a>;

    fn view(&self) -> Self::View<'_> {
        let [goodput, waiting, restarting, lost_work] = self.goodput();
        UsageView {
            day: self.names[Dimension::Day as usize].view(),
            job: self.names[Dimension::Job as usize].view().and_then(|id| id.parse().ok()),
            user: self.names[Dimension::User as usize].view(),
            group: self.names[Dimension::Group as usize].view(),
            queue: self.names[Dimension::Queue as usize].view(),
            account: self.names[Dimension::Account as usize].view(),
            attempts: self.totals.attempts,
            cpu_hours: self.cpu_hours(),
            gpu_hours: self.gpu_hours(),
            cpu_efficiency: self.cpu_efficiency(),
            mem_efficiency: self.mem_efficiency(),
            gpu_efficiency: self.gpu_efficiency(),
            gpu_kwh: self.gpu_kwh(),
            idle_cpu_hours: self.idle_cpu_hours(),
            idle_gpu_hours: self.idle_gpu_hours(),
            goodput,
            waiting,
            restarting,
            lost_work,
        }
    }
}

impl Client {
    /// Sums up usage by these dimensions, or by user if there are none. Days are in their order, jobs by
    /// their waste, and the rest by their CPU hours. A user who is in several groups counts in each. The call blocks.
    pub fn usage_by(
        &self,
        by: &[Dimension],
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<UsageRow>> {
        let by = if by.is_empty() { &[Dimension::User] } else { by };
        let (conf, mut sums) = (self.conf(), BTreeMap::<_, UsageTotals>::new());
        let (by_job, by_day) = (by.contains(&Dimension::Job), by.contains(&Dimension::Day));
        let query = UsageQuery {
            since,
            until,
            from: by_job.then_some(JobId(0).into()),
            from_day: 0,
            by_job,
            by_day,
        };
        let (by_key, groups) = (self.usage(query)?, conf.wait()?.user_groups);
        for (key, totals) in by_key {
            let counts = |group: &&xce_model::cluster::GroupConf| {
                by.contains(&Dimension::Group) && group.contains(&key.user)
            };
            let mut own = Vec::from_iter(groups.iter().filter(counts).map(|it| Some(&*it.name)));
            if own.is_empty() {
                own.push(None);
            }
            for group in own {
                let names = Dimension::ALL.map(|dimension| match dimension {
                    Dimension::Job => key.job.map(|id| id.to_string().into()),
                    Dimension::Day => key.day.map(|day| {
                        Timestamp::start_of_day(day).to_jiff().strftime("%F").to_string().into()
                    }),
                    // A job has one user, so naming the user splits no row.
                    Dimension::User if by_job => Some(key.user.as_str().into()),
                    _ if !by.contains(&dimension) => None,
                    Dimension::User => Some(key.user.as_str().into()),
                    Dimension::Group => group.map(Into::into),
                    Dimension::Queue => Some(key.queue.as_str().into()),
                    Dimension::Account => key.account.clone(),
                });
                *sums.entry(names).or_default() += totals;
            }
        }
        let mut rows =
            Vec::from_iter(sums.into_iter().map(|(names, totals)| UsageRow { names, totals }));
        let size = |row: &UsageRow| {
            if by_job {
                [row.idle_gpu_hours(), row.idle_cpu_hours()]
            } else {
                [0.0, row.totals.cpus]
            }
        };
        rows.sort_by_cached_key(|row| {
            (row.names[Dimension::Day as usize].clone(), Reverse(size(row).map(f64::to_bits)))
        });
        Ok(rows)
    }
}
