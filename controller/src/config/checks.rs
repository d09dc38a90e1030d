//! The checks on `controller.conf` that its syntax cannot make. Each error names the key at fault.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use xce_model::cluster::{FairShareConf, GroupConf, HistoryConf, Policy, QueueConf, Timing};
use xce_model::limits::CONTROLLERS;
use xce_model::text::{check_name, suggestion};
use xce_model::units::Span;
use xce_model::{Invalid, invalid};

use super::{ApiserverSettings, Config};

const MOST_VCPUS: usize = 1024;
const ELECTION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(60);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);

/// A value that cannot be used, and the keys that lead to it.
pub(super) struct ConfigError(pub Vec<String>, pub Invalid);

/// Attaches to a failed check the keys that lead to its value, so that the error can name the line.
pub(super) fn at(keys: &[&dyn ToString], check: Result<(), Invalid>) -> Result<(), ConfigError> {
    check.map_err(|cause| ConfigError(keys.iter().map(|key| key.to_string()).collect(), cause))
}

pub(super) fn require(holds: bool, otherwise: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(invalid!("{otherwise}")) }
}

impl Config {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let listen = self.listen.as_deref().is_none_or(has_port);
        at(&[&"listen"], require(listen, "write an address and a port, such as \"0.0.0.0:7460\""))?;
        let vcpus = self.vcpus.is_none_or(|vcpus| (1..=MOST_VCPUS).contains(&vcpus));
        at(&[&"vcpus"], require(vcpus, "vcpus must be between 1 and 1024"))?;
        let interval =
            self.heartbeat_interval.is_none_or(|interval| interval.0 >= SHORTEST_HEARTBEAT);
        at(&[&"heartbeat_interval"], require(interval, "the interval must be at least 10ms"))?;
        let count = self.inactive_heartbeat_count.is_none_or(|count| (1..=1000).contains(&count));
        at(&[&"inactive_heartbeat_count"], require(count, "the count must be between 1 and 1000"))?;
        let election = ELECTION_TIMEOUTS.contains(&self.election_timeout());
        at(&[&"election_timeout"], require(election, "the timeout must be between 100ms and 1m"))?;
        self.check_candidates()?;
        let HistoryConf { max_age, max_jobs, .. } = self.history;
        at(&[&"history", &"max_age"], require(!max_age.0.is_zero(), "the age cannot be zero"))?;
        at(&[&"history", &"max_jobs"], require(max_jobs > 0, "history keeps at least one job"))?;
        for (position, level) in self.topology.iter().enumerate() {
            let once =
                require(!self.topology[..position].contains(level), "a level is listed twice");
            at(&[&"topology"], check_name("label", level).and(once))?;
        }
        self.check_users()?;
        self.check_local_worker()?;
        if let Some(Err((key, cause))) = self.apiserver.as_ref().map(ApiserverSettings::check) {
            at(&[&"apiserver", &key], Err(cause))?;
        }
        self.check_groups()?;
        self.check_resources()?;
        self.check_accounts()?;
        self.check_provisioners()?;
        self.notify.check()?;
        let timeout = self.hooks.timeout != Some(Span::default());
        at(&[&"hooks", &"timeout"], require(timeout, "the timeout cannot be zero"))?;
        check_names("queue", self.queue.iter().map(|queue| &queue.name))?;
        self.queue
            .iter()
            .enumerate()
            .try_for_each(|(position, queue)| self.check_queue(position, queue))
    }

    fn check_users(&self) -> Result<(), ConfigError> {
        let users = &self.users;
        let checks = [
            ("max_priority", users.max_priority >= 0, "it cannot be below the default priority, 0"),
            ("max_connections", users.max_connections > 0, "this cannot be zero"),
            ("max_request_rate", users.max_request_rate > 0, "this cannot be zero"),
            ("max_pending_jobs", users.max_pending_jobs > 0, "this cannot be zero"),
            ("max_pending_size", users.max_pending_size.0 > 0, "this cannot be zero"),
            ("idle_timeout", users.idle_timeout.0.as_secs() >= 1, "it must be at least 1s"),
            (
                "credential_lifetime",
                users.credential_lifetime.0.as_secs() >= 5,
                "it must be at least 5s",
            ),
        ];
        checks
            .into_iter()
            .try_for_each(|(key, holds, why)| at(&[&"users", &key], require(holds, why)))
    }

    fn check_candidates(&self) -> Result<(), ConfigError> {
        let most = format!("a cluster has at most {CONTROLLERS} controllers");
        at(&[&"candidate"], require(self.candidate.len() <= CONTROLLERS, &most))?;
        check_names("candidate", self.candidate.iter().map(|candidate| &candidate.name))?;
        for (position, candidate) in self.candidate.iter().enumerate() {
            let check = |key: &str, check| at(&[&"candidate", &position, &key], check);
            let (earlier, address) = (&self.candidate[..position], candidate.address());
            let is_free = earlier.iter().all(|other| other.address() != address);
            check(
                "name",
                require(candidate.name != "admin", "admin.access is the administrator's"),
            )?;
            check(if candidate.port == 0 { "port" } else { "host" }, candidate.check())?;
            check("port", require(is_free, "another candidate has this host and port"))?;
            check("host", earlier.iter().try_for_each(|other| other.check_reachable(candidate)))?;
        }
        Ok(())
    }

    fn check_local_worker(&self) -> Result<(), ConfigError> {
        let worker = &self.local_worker;
        for (key, given) in [("access", &worker.access), ("state_dir", &worker.state_dir)] {
            at(
                &[&"local_worker", &key],
                require(given.is_none(), "the controller sets this for its local worker"),
            )?;
        }
        at(
            &[&"local_worker", &"cpus"],
            require(worker.cpus != Some(0), "a worker needs at least one CPU"),
        )?;
        at(
            &[&"local_worker", &"name"],
            worker.name.iter().try_for_each(|name| check_name("host", name)),
        )
    }

    fn check_provisioners(&self) -> Result<(), ConfigError> {
        check_names("provisioner", self.provisioner.iter().map(|provisioner| &provisioner.name))?;
        let kill_grace = self.kill_grace.map_or(Timing::default().kill_grace, |grace| grace.0);
        let mut provisioners = self.provisioner.iter().enumerate();
        provisioners.try_for_each(|(position, it)| it.check(position, &self.user_group, kill_grace))
    }

    pub(super) fn expand_host_ranges(&mut self) -> Result<(), ConfigError> {
        let queues = self.queue.iter_mut().map(|queue| ("queue", "hosts", &mut queue.hosts));
        let groups =
            self.host_group.iter_mut().map(|it| ("host_group", "members", &mut it.members));
        for (position, (table, key, list)) in queues.enumerate().chain(groups.enumerate()) {
            // Other lists stay as they are, since expanding would hide an empty name from the checks.
            if list.iter().any(|entry| entry.contains('[')) {
                let expanded =
                    xce_model::hostlist::expand_all(list).map(|hosts| *list = hosts.into());
                at(&[&table, &position, &key], expanded)?;
            }
        }
        Ok(())
    }

    fn check_groups(&self) -> Result<(), ConfigError> {
        for (table, kind, groups) in
            [("user_group", "user", &self.user_group), ("host_group", "host", &self.host_group)]
        {
            check_names(table, groups.iter().map(|group| &group.name))?;
            for (position, group) in groups.iter().enumerate() {
                let nested = group.members.iter().any(|member| member.starts_with('@'));
                at(
                    &[&table, &position, &"members"],
                    require(!nested, "a group cannot hold another group"),
                )?;
                at(&[&table, &position, &"members"], check_list(kind, &group.members, &[]))?;
            }
        }
        let FairShareConf { half_life, shares, .. } = &self.fair_share;
        at(
            &[&"fair_share", &"half_life"],
            require(!half_life.0.is_zero(), "the half-life cannot be zero"),
        )?;
        shares.iter().try_for_each(|(name, &share)| {
            let known = check_list("user", std::slice::from_ref(name), &self.user_group);
            at(
                &[&"fair_share", &"shares", name],
                known.and(require(share > 0, "a share must be at least 1")),
            )
        })
    }

    fn check_resources(&self) -> Result<(), ConfigError> {
        for (position, resource) in self.resource.iter().enumerate() {
            at(&[&"resource", &position, &"name"], check_name("resource", &resource.name))?;
            let group = resource
                .host_group
                .iter()
                .try_for_each(|name| check_group("host", name, &self.host_group));
            at(&[&"resource", &position, &"host_group"], group)?;
            let clashes = self.resource[..position].iter().any(|earlier| {
                let groups = earlier.host_group.as_ref().zip(resource.host_group.as_ref());
                earlier.name == resource.name && groups.is_none_or(|(one, other)| one == other)
            });
            let twice = "this resource is declared twice; give each count a host_group of its own";
            at(&[&"resource", &position, &"name"], require(!clashes, twice))?;
        }
        Ok(())
    }

    fn check_queue(&self, position: usize, queue: &QueueConf) -> Result<(), ConfigError> {
        fn within<T: PartialOrd>(default: Option<T>, most: Option<T>) -> Result<(), Invalid> {
            require(
                default.zip(most).is_none_or(|(default, most)| default <= most),
                "the default is above the maximum",
            )
        }
        let positive =
            |is_zero: bool| require(!is_zero, "this cannot be zero; leave it out for no limit");
        let checks = [
            ("users", check_list("user", &queue.users, &self.user_group)),
            ("hosts", check_list("host", &queue.hosts, &self.host_group)),
            ("max_time", positive(queue.max_time == Some(Span::default()))),
            ("max_mem", positive(queue.max_mem.is_some_and(|mem| mem.0 == 0))),
            ("max_running", positive(queue.max_running == Some(0))),
            ("max_running_per_user", positive(queue.max_running_per_user == Some(0))),
            ("max_running_per_group", positive(queue.max_running_per_group == Some(0))),
            (
                "largest_first",
                require(
                    !queue.largest_first || queue.policy != Policy::Responsive,
                    "the responsive policy has an order of its own",
                ),
            ),
            ("gpu_idle_timeout", positive(queue.gpu_idle_timeout == Some(Span::default()))),
            (
                "host_lost_after",
                queue
                    .host_lost_after
                    .map_or(Ok(()), |wait| xce_model::cluster::Timing::check_own_wait(wait.0)),
            ),
            ("max", self.check_measures(&queue.max.0)),
            ("max_per_user", self.check_measures(&queue.max_per_user.0)),
            (
                "min_gpus",
                require(
                    queue.min_gpus.zip(queue.max_gpus).is_none_or(|(least, most)| least <= most),
                    "this is above max_gpus",
                ),
            ),
            ("max_cpus", positive(queue.max_cpus == Some(0))),
            ("default_time", positive(queue.default_time == Some(Span::default()))),
            ("default_mem", positive(queue.default_mem.is_some_and(|mem| mem.0 == 0))),
            ("default_time", within(queue.default_time, queue.max_time)),
            ("default_mem", within(queue.default_mem, queue.max_mem)),
        ];
        checks.into_iter().try_for_each(|(key, check)| at(&[&"queue", &position, &key], check))
    }
}

pub(super) fn check_names<'a>(
    table: &str,
    names: impl Iterator<Item = &'a String>,
) -> Result<(), ConfigError> {
    let mut seen = BTreeSet::new();
    for (position, name) in names.enumerate() {
        let kind = table.replace('_', " ");
        let once = require(seen.insert(name), &format!("there is already a {kind} named {name:?}"));
        at(&[&table, &position, &"name"], check_name(&kind, name).and(once))?;
    }
    Ok(())
}

pub fn has_port(address: &str) -> bool {
    address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

/// Checks one entry in a list of users or hosts: a name, a prefix with `*`, or `@group`.
pub fn check_member(kind: &str, entry: &str) -> Result<(), Invalid> {
    match entry.strip_prefix('@').or(entry.strip_suffix('*')) {
        Some("") if entry == "*" => Ok(()),
        name => check_name(kind, name.unwrap_or(entry)),
    }
}

pub(super) fn check_list(
    kind: &str,
    entries: &[String],
    groups: &[GroupConf],
) -> Result<(), Invalid> {
    entries.iter().try_for_each(|entry| match entry.strip_prefix('@') {
        Some(name) => check_group(kind, name, groups),
        None => check_member(kind, entry),
    })
}

fn check_group(kind: &str, name: &str, groups: &[GroupConf]) -> Result<(), Invalid> {
    let names = || groups.iter().map(|group| group.name.as_str());
    let unknown =
        format!("there is no [[{kind}_group]] named {name:?}{}", suggestion(name, names()));
    require(names().any(|known| known == name), &unknown)
}
