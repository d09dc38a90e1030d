//! What is learnt from each user's attempts: how much they have used, and how long their jobs take.

use std::collections::BTreeMap;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::cluster::ClusterConf;
use xce_model::scheduler_interface::{Allocation, UserUsage};

const RUNS_REMEMBERED: usize = 2;
/// The CPU seconds that are charged for each CPU as soon as it is granted, so that equal users take
/// turns within one pass.
const STARTING_CHARGE: f64 = 1.0;

/// Adds an attempt that held `cpus` for `ran`, and ended at `now`.
pub fn record(
    usage: &mut UserUsage,
    cpus: u32,
    ran: Duration,
    now: Timestamp,
    half_life: Duration,
) {
    usage.cpu_seconds = decayed(usage, now, half_life) + f64::from(cpus) * ran.as_secs_f64();
    usage.at = now;
    if usage.recent_runs.len() >= RUNS_REMEMBERED {
        usage.recent_runs.remove(0);
    }
    usage.recent_runs.push(ran);
}

fn decayed(usage: &UserUsage, now: Timestamp, half_life: Duration) -> f64 {
    usage.cpu_seconds * (-now.since(usage.at).div_duration_f64(half_life)).exp2()
}

pub(crate) type UserId = usize;

#[derive(Default)]
pub(crate) struct Users {
    ids: BTreeMap<String, UserId>,
    all: Vec<User>,
    conf: std::sync::Arc<ClusterConf>,
}

#[derive(Default)]
struct User {
    usage: UserUsage,
    typical_run: Option<Duration>,
    /// The CPUs that the user's running attempts hold.
    cpus: f64,
    /// The sum over those attempts of CPUs times start time, in seconds.
    cpu_starts: f64,
    share: f64,
    /// The user's first group that has a share: its position in `conf.user_groups`, and that share.
    group: Option<(usize, f64)>,
}

/// Usage divided by share, first for a user's group and then for the user. A lower rank goes first.
/// A user who is in no group with a share competes with the groups directly.
pub(crate) type FairShareRank = [u64; 2];

/// Usage at one moment, by user and by group.
#[derive(Default)]
pub(crate) struct FairShareUsage {
    users: Vec<f64>,
    groups: Vec<f64>,
}

impl User {
    fn configure(&mut self, name: &str, conf: &ClusterConf) {
        let share = |name: &str| conf.fair_share.shares.get(name).copied().map(f64::from);
        let mut groups =
            conf.user_groups.iter().enumerate().filter(|(_, group)| group.contains(name));
        self.share = share(name).unwrap_or(1.0);
        self.group = groups
            .find_map(|(position, group)| Some((position, share(&format!("@{}", group.name))?)));
    }
}

impl Users {
    pub fn id(&mut self, name: &str) -> UserId {
        if let Some(&id) = self.ids.get(name) {
            return id;
        }
        let mut user = User::default();
        user.configure(name, &self.conf);
        self.all.push(user);
        self.ids.insert(name.into(), self.all.len() - 1);
        self.all.len() - 1
    }

    pub fn configure(&mut self, conf: &std::sync::Arc<ClusterConf>) {
        self.conf = conf.clone();
        for (name, &id) in &self.ids {
            self.all[id].configure(name, conf);
        }
    }

    pub fn set(&mut self, name: &str, usage: &UserUsage) {
        let id = self.id(name);
        let runs = &usage.recent_runs;
        self.all[id].typical_run = runs.iter().sum::<Duration>().checked_div(runs.len() as u32);
        self.all[id].usage.clone_from(usage);
    }

    /// Counts an allocation in, or with a `sign` of -1 out again.
    pub fn charge(&mut self, allocation: &Allocation, sign: f64) {
        let id = self.id(&allocation.shape.user);
        let (user, cpus) = (&mut self.all[id], sign * f64::from(allocation.grant.resources.cpus));
        user.cpus += cpus;
        // Whole seconds keep the sum exact, so that it returns to zero.
        user.cpu_starts += cpus * whole_seconds(allocation.since);
    }

    /// The predicted run time of the user's next job: the mean of their last few, but within the
    /// job's limit.
    pub fn predict(&self, id: UserId, limit: Option<Duration>) -> Option<Duration> {
        self.all[id].typical_run.into_iter().chain(limit).min()
    }

    pub fn shares(&self, now: Timestamp) -> FairShareUsage {
        let mut shares = FairShareUsage {
            users: vec![0.0; self.all.len()],
            groups: vec![0.0; self.conf.user_groups.len()],
        };
        for (id, user) in self.all.iter().enumerate() {
            let running = (user.cpus * whole_seconds(now) - user.cpu_starts).max(0.0);
            let past = decayed(&user.usage, now, self.conf.fair_share.half_life.0);
            self.add(&mut shares, id, past + running + user.cpus * STARTING_CHARGE);
        }
        shares
    }

    pub fn charge_start(&self, shares: &mut FairShareUsage, id: UserId, cpus: u32) {
        self.add(shares, id, f64::from(cpus) * STARTING_CHARGE);
    }

    fn add(&self, shares: &mut FairShareUsage, id: UserId, cpu_seconds: f64) {
        if let Some(used) = shares.users.get_mut(id) {
            *used += cpu_seconds;
            if let Some((group, _)) = self.all[id].group {
                shares.groups[group] += cpu_seconds;
            }
        }
    }

    pub fn fair_share_rank(&self, shares: &FairShareUsage, id: UserId) -> FairShareRank {
        let user = &self.all[id];
        let own = shares.users[id] / user.share;
        // The bits of non-negative floats are in the order of their values.
        [user.group.map_or(own, |(group, share)| shares.groups[group] / share), own]
            .map(f64::to_bits)
    }
}

fn whole_seconds(time: Timestamp) -> f64 {
    (time.0 / 1_000_000) as f64
}
