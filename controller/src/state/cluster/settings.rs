//! The settings as state: queues and their switches, shared resources, and reservations of hosts.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::Timestamp;
use xce_model::cluster::{ClusterConf, QueueConf, QueueInfo, Reservation, ResourceConf};
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::hostlist::{check_groups, is_pattern};
use xce_model::job::Options;
use xce_model::scheduler_interface::Change;
use xce_model::text::suggestion;
use xce_model::user_policy::is_root;
use xce_protocol::message::{QueueControl, QueueVerb};

use crate::state::digest::Digest;
use crate::state::effects::Publisher;
use crate::state::hosts::Hosts;
use crate::state::jobs::Jobs;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterSettings {
    conf: Arc<ClusterConf>,
    /// The digest of the settings as they were last read from a file. `conf` may have changed
    /// since.
    file_digest: Option<Digest>,
    /// The counts of shared resources in the file. `conf` holds any counts that an administrator
    /// has set since.
    resources_in_file: Vec<ResourceConf>,
    switches: BTreeMap<String, QueueSwitches>,
    reservations: Vec<Reservation>,
    /// The last event whose hook has run, while events have hooks.
    hooked_event: Option<u64>,
}

/// What administrators have done to a queue. The switches outlast reloads and restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct QueueSwitches {
    closed: bool,
    inactive: bool,
    /// The queue is no longer in the file, and stays only for the jobs that it has.
    pub retired: bool,
}

impl QueueSwitches {
    fn is_open(self) -> bool {
        !self.closed && !self.retired
    }
}

impl ClusterSettings {
    pub fn conf(&self) -> &Arc<ClusterConf> {
        &self.conf
    }

    /// Stops every queue from starting jobs, and returns the queues that were starting them.
    pub fn inactivate_queues(&mut self) -> Vec<String> {
        let mut were_active = Vec::new();
        for queue in &self.conf.queues {
            if !std::mem::replace(
                &mut self.switches.entry(queue.name.clone()).or_default().inactive,
                true,
            ) {
                were_active.push(queue.name.clone());
            }
        }
        were_active
    }

    pub fn file_digest(&self) -> Option<Digest> {
        self.file_digest
    }

    pub fn reservations(&self) -> &[Reservation] {
        &self.reservations
    }

    pub fn hooked_event(&self) -> Option<u64> {
        self.hooked_event
    }

    pub(in crate::state) fn note_hooked(&mut self, event: u64) {
        self.hooked_event = self.hooked_event.map(|last| last.max(event));
    }

    /// Takes the settings of a file. Returns whether anything has changed.
    pub(in crate::state) fn configure(
        &mut self,
        mut conf: ClusterConf,
        jobs: &Jobs,
        keeps_host_groups: bool,
        out: &mut Publisher,
    ) -> bool {
        self.file_digest = Some(Digest::of(&conf));
        // Without its group, an exclusion or a reservation would silently stop keeping jobs off the hosts.
        for group in self.conf.host_groups.iter().filter(|_| keeps_host_groups) {
            let is_removed = conf.host_groups.iter().all(|new| new.name != group.name);
            if is_removed && self.is_named(&format!("@{}", group.name), jobs) {
                conf.host_groups.push(group.clone());
            }
        }
        for switches in self.switches.values_mut() {
            switches.retired = false;
        }
        for queue in &self.conf.queues {
            if conf.queue(&queue.name).is_none() && jobs.counts(&queue.name).total() > 0 {
                conf.queues.push(queue.clone());
                self.switches.entry(queue.name.clone()).or_default().retired = true;
            }
        }
        self.switches.retain(|name, _| conf.queue(name).is_some());

        // An administrator's count lasts until the count in the file changes.
        let in_last_file = std::mem::replace(&mut self.resources_in_file, conf.resources.clone());
        for resource in conf.resources.iter_mut().filter(|it| in_last_file.contains(it)) {
            if let Some(pool) = find_pool(&self.conf, &resource.name, &resource.host_group) {
                resource.count = self.conf.resources[pool].count;
            }
        }

        let follows_events = conf.hooks.on_job_end.is_some() || conf.hooks.on_host_change.is_some();
        self.hooked_event = follows_events.then(|| self.hooked_event.unwrap_or(out.last_event()));
        let is_new = conf != *self.conf;
        if is_new {
            self.set_conf(conf, out);
        }
        is_new
    }

    /// Whether a reservation or a live job has this entry in a list of hosts.
    fn is_named(&self, entry: &str, jobs: &Jobs) -> bool {
        let names_it = |options: &Options| {
            options.requirements().any(|it| it.is_on_hosts() && it.values.has(entry))
        };
        let mut live = jobs.table().by_id().values().filter(|job| job.ended_at.is_none());
        self.reservations.iter().any(|reservation| reservation.hosts.has(entry))
            || live.any(|job| {
                let mut overrides =
                    job.progress().into_iter().flat_map(|it| it.variants.overrides());
                names_it(&job.spec.options) || overrides.any(names_it)
            })
    }

    fn set_conf(&mut self, conf: ClusterConf, out: &mut Publisher) {
        self.conf = Arc::new(conf);
        out.change(Change::Conf(self.conf.clone()));
        out.change(self.inactive_queues());
        out.event(EventKind::Configured);
    }

    pub(in crate::state) fn set_resource(
        &mut self,
        (name, host_group): (&str, &Option<String>),
        count: u64,
        out: &mut Publisher,
    ) -> Result<(), Fault> {
        let Some(pool) = find_pool(&self.conf, name, host_group) else {
            let names = || self.conf.resources.iter().map(|resource| resource.name.as_str());
            let hint = match names().any(|known| known == name) {
                true => " for that host group; `xcectl resources` lists the groups".into(),
                false => suggestion(name, names()),
            };
            let text = format!("there is no shared resource {name:?}{hint}");
            return Err(FaultKind::NotFound.because(text));
        };
        let mut conf = ClusterConf::clone(&self.conf);
        conf.resources[pool].count = count;
        self.set_conf(conf, out);
        Ok(())
    }

    fn switches(&self, queue: &str) -> QueueSwitches {
        self.switches.get(queue).copied().unwrap_or_default()
    }

    pub(super) fn inactive_queues(&self) -> Change {
        let inactive = self.switches.iter().filter(|(_, switches)| switches.inactive);
        Change::InactiveQueues(inactive.map(|(name, _)| name.clone()).collect())
    }

    /// The queue of that name, or the default one.
    pub fn queue(&self, name: Option<&str>) -> Result<&QueueConf, Fault> {
        name.map_or(self.conf.queues.first(), |name| self.conf.queue(name)).ok_or_else(|| {
            let name = name.unwrap_or_default();
            let near = suggestion(name, self.conf.queues.iter().map(|queue| queue.name.as_str()));
            FaultKind::NotFound.because(format!("there is no queue {name:?}{near}"))
        })
    }

    /// The queue of that name or the default one, if it takes this user's jobs now.
    pub fn accepting_queue(&self, name: Option<&str>, user: &str) -> Result<&QueueConf, Fault> {
        let queue = self.queue(name)?;
        let name = &queue.name;
        if !self.switches(name).is_open() {
            return Err(FaultKind::Conflict.because(format!("queue {name} is closed")));
        }
        if is_root(user) && !self.conf.users.root_jobs {
            let text = "this cluster runs no job as root, as its root_jobs is false";
            return Err(FaultKind::Denied.because(text));
        }
        if !queue.users.is_empty() && !self.conf.lists_user(&queue.users, user) {
            let text = format!("queue {name} does not take jobs from {user}");
            return Err(FaultKind::Denied.because(text));
        }
        Ok(queue)
    }

    pub(in crate::state) fn control_queue(
        &mut self,
        control: &QueueControl,
        out: &mut Publisher,
    ) -> Result<(), Fault> {
        let name = self.queue(Some(&control.queue))?.name.clone();
        let switches = self.switches.entry(name.clone()).or_default();
        match control.verb {
            QueueVerb::Open if switches.retired => {
                let text = format!("queue {name} is no longer in the settings");
                return Err(FaultKind::Conflict.because(text));
            }
            QueueVerb::Open => switches.closed = false,
            QueueVerb::Close => switches.closed = true,
            QueueVerb::Activate => switches.inactive = false,
            QueueVerb::Inactivate => switches.inactive = true,
        }
        let (open, active) = (switches.is_open(), !switches.inactive);
        out.change(self.inactive_queues());
        out.event(EventKind::Queue { name, open, active });
        Ok(())
    }

    pub fn queue_rows(&self, jobs: &Jobs) -> Vec<QueueInfo> {
        let row = |conf: &QueueConf| {
            let (switches, counts) = (self.switches(&conf.name), jobs.counts(&conf.name));
            let (open, active) = (switches.is_open(), !switches.inactive);
            let is_shown = !switches.retired || counts.total() > 0;
            is_shown.then(|| QueueInfo { conf: conf.clone(), open, active, counts })
        };
        self.conf.queues.iter().filter_map(row).collect()
    }

    /// Makes a reservation, or replaces the one of that name.
    pub(in crate::state) fn reserve(
        &mut self,
        reservation: Reservation,
        hosts: &Hosts,
        out: &mut Publisher,
    ) -> Result<(), Fault> {
        let conf = &self.conf;
        check_groups(&reservation.hosts, &conf.host_groups)?;
        check_groups(&reservation.users, &conf.user_groups)?;
        for name in reservation.hosts.iter().filter(|entry| !is_pattern(entry)) {
            hosts.named(name)?;
        }
        if reservation.end <= out.now {
            return Err(FaultKind::Invalid.because("the reservation would already be over"));
        }
        self.reservations.retain(|other| other.name != reservation.name);
        self.reservations.push(reservation);
        self.publish_reservations(out);
        Ok(())
    }

    pub(in crate::state) fn unreserve(
        &mut self,
        name: &str,
        out: &mut Publisher,
    ) -> Result<(), Fault> {
        if self.reservations.iter().all(|reserved| reserved.name != name) {
            let near = suggestion(name, self.reservations.iter().map(|it| it.name.as_str()));
            return Err(
                FaultKind::NotFound.because(format!("there is no reservation {name:?}{near}"))
            );
        }
        self.reservations.retain(|reserved| reserved.name != name);
        self.publish_reservations(out);
        Ok(())
    }

    pub fn next_reservation_end(&self) -> Option<Timestamp> {
        self.reservations.iter().map(|reserved| reserved.end).min()
    }

    pub(in crate::state) fn drop_ended_reservations(&mut self, out: &mut Publisher) {
        self.reservations.retain(|reserved| reserved.end > out.now);
        self.publish_reservations(out);
    }

    fn publish_reservations(&self, out: &mut Publisher) {
        out.change(Change::Reservations(self.reservations.clone()));
        out.event(EventKind::Configured);
    }
}

fn find_pool(conf: &ClusterConf, name: &str, host_group: &Option<String>) -> Option<usize> {
    conf.resources.iter().position(|pool| pool.name == name && pool.host_group == *host_group)
}
