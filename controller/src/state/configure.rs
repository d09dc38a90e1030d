//! The settings as state: queues and their switches, shared resources, and reservations.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xce_model::cluster::{ClusterConf, QueueConf, QueueInfo, Reservation, ResourceConf};
use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::schedule::Change;
use xce_model::text::suggestion;
use xce_model::users::is_root;
use xce_protocol::message::{Order, QueueControl, QueueVerb};

use super::State;

/// These outlast reloads and restarts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Switches {
    closed: bool,
    pub inactive: bool,
    /// It is no longer in the file, and stays only for the jobs that it has.
    retired: bool,
}

impl State {
    pub(super) fn configure(&mut self, mut conf: ClusterConf) {
        self.stored.conf_digest = Some(super::Digest::of(&conf));
        let old = self.stored.conf.clone();
        self.stored.switches.values_mut().for_each(|switches| switches.retired = false);
        for queue in &old.queues {
            let has_jobs = self.counts.get(&queue.name).is_some_and(|counts| counts.total() > 0);
            if conf.queue(&queue.name).is_none() && has_jobs {
                conf.queues.push(queue.clone());
                self.stored.switches.entry(queue.name.clone()).or_default().retired = true;
            }
        }
        self.stored.switches.retain(|name, _| conf.queue(name).is_some());

        let in_last_file =
            std::mem::replace(&mut self.stored.resources_in_file, conf.resources.clone());
        for resource in conf.resources.iter_mut().filter(|resource| in_last_file.contains(resource))
        {
            if let Some(position) =
                find_resource(&old.resources, &resource.name, &resource.host_group)
            {
                resource.count = old.resources[position].count;
            }
        }

        if conf.timing != old.timing {
            for name in self.stored.hosts.keys().cloned().collect::<Vec<_>>() {
                self.order(&name, Order::Timing(conf.timing));
                self.unsettled_hosts.insert(name);
            }
        }
        let follows_events = conf.hooks.on_job_end.is_some() || conf.hooks.on_host_change.is_some();
        let from = self.stored.hooked_event.unwrap_or(self.stored.last_event);
        self.stored.hooked_event = follows_events.then_some(from);
        if conf.provisioners != old.provisioners {
            self.stored.provisions.forget_setbacks();
        }
        if conf != *old {
            self.set_conf(conf);
        }
    }

    fn set_conf(&mut self, conf: ClusterConf) {
        self.stored.conf = Arc::new(conf);
        self.publish(Change::Conf(self.stored.conf.clone()));
        self.publish(self.stored.inactive_queues());
        self.review_backlogs();
        self.event(EventKind::Configured);
    }

    pub(super) fn set_resource(
        &mut self,
        name: &str,
        host_group: Option<String>,
        count: u64,
    ) -> Result<(), Fault> {
        let mut conf = ClusterConf::clone(&self.stored.conf);
        let Some(position) = find_resource(&conf.resources, name, &host_group) else {
            let hint = match conf.resources.iter().any(|resource| resource.name == name) {
                true => " for that host group; `xcectl resources` lists the groups".into(),
                false => {
                    suggestion(name, conf.resources.iter().map(|resource| resource.name.as_str()))
                }
            };
            return Err(
                FaultKind::NotFound.because(format!("there is no shared resource {name:?}{hint}"))
            );
        };
        conf.resources[position].count = count;
        self.set_conf(conf);
        Ok(())
    }

    fn switches(&self, queue: &str) -> Switches {
        self.stored.switches.get(queue).copied().unwrap_or_default()
    }

    /// The queue of that name, or the default one.
    fn queue(&self, name: Option<&str>) -> Result<&QueueConf, Fault> {
        let conf = &self.stored.conf;
        name.map_or(conf.queues.first(), |name| conf.queue(name)).ok_or_else(|| {
            let name = name.unwrap_or_default();
            let near = suggestion(name, conf.queues.iter().map(|queue| queue.name.as_str()));
            FaultKind::NotFound.because(format!("there is no queue {name:?}{near}"))
        })
    }

    pub(super) fn accepting_queue(
        &self,
        name: Option<&str>,
        user: &str,
    ) -> Result<&QueueConf, Fault> {
        let queue = self.queue(name)?;
        let (name, switches) = (&queue.name, self.switches(&queue.name));
        if switches.closed || switches.retired {
            return Err(FaultKind::Conflict.because(format!("queue {name} is closed")));
        }
        if is_root(user) && !self.stored.conf.users.root_jobs {
            let text = "this cluster runs no job as root, as its root_jobs is false";
            return Err(FaultKind::Denied.because(text));
        }
        if !queue.users.is_empty() && !self.stored.conf.lists_user(&queue.users, user) {
            return Err(
                FaultKind::Denied.because(format!("queue {name} does not take jobs from {user}"))
            );
        }
        Ok(queue)
    }

    pub(super) fn control_queue(&mut self, control: &QueueControl) -> Result<(), Fault> {
        let name = self.queue(Some(&control.queue))?.name.clone();
        let switches = self.stored.switches.entry(name.clone()).or_default();
        match control.verb {
            QueueVerb::Open if switches.retired => {
                return Err(FaultKind::Conflict
                    .because(format!("queue {name} is no longer in the settings")));
            }
            QueueVerb::Open => switches.closed = false,
            QueueVerb::Close => switches.closed = true,
            QueueVerb::Activate => switches.inactive = false,
            QueueVerb::Inactivate => switches.inactive = true,
        }
        let (open, active) = (!switches.closed && !switches.retired, !switches.inactive);
        self.publish(self.stored.inactive_queues());
        self.review_backlogs();
        self.event(EventKind::Queue { name, open, active });
        Ok(())
    }

    pub fn queue_rows(&self) -> Vec<QueueInfo> {
        let row = |conf: &QueueConf| {
            let switches = self.switches(&conf.name);
            let counts = self.counts.get(&conf.name).copied().unwrap_or_default();
            let open = !switches.closed && !switches.retired;
            let row = QueueInfo { conf: conf.clone(), open, active: !switches.inactive, counts };
            (!switches.retired || counts.total() > 0).then_some(row)
        };
        self.stored.conf.queues.iter().filter_map(row).collect()
    }

    pub(super) fn reserve(&mut self, reservation: Reservation) -> Result<(), Fault> {
        let conf = &self.stored.conf;
        for (entries, groups) in
            [(&reservation.hosts, &conf.host_groups), (&reservation.users, &conf.user_groups)]
        {
            let mut named = entries.iter().filter_map(|entry| entry.strip_prefix('@'));
            if let Some(unknown) = named.find(|name| groups.iter().all(|group| group.name != *name))
            {
                return Err(FaultKind::NotFound.because(format!("there is no group {unknown:?}")));
            }
        }
        let mut plain =
            reservation.hosts.iter().filter(|name| !name.starts_with('@') && !name.ends_with('*'));
        if let Some(unknown) = plain.find(|name| !self.stored.hosts.contains_key(*name)) {
            return Err(self.no_such_host(unknown));
        }
        if reservation.end <= self.stored.now {
            return Err(FaultKind::Invalid.because("the reservation would already be over"));
        }
        self.edit_reservations(|all| {
            all.retain(|other| other.name != reservation.name);
            all.push(reservation);
        });
        Ok(())
    }

    pub(super) fn unreserve(&mut self, name: &str) -> Result<(), Fault> {
        if self.stored.reservations.iter().all(|reserved| reserved.name != name) {
            return Err(FaultKind::NotFound.because(format!("there is no reservation {name:?}")));
        }
        self.edit_reservations(|all| all.retain(|reserved| reserved.name != name));
        Ok(())
    }

    pub(super) fn expire_reservations(&mut self) {
        let now = self.stored.now;
        if self.stored.reservations.iter().any(|reserved| reserved.end <= now) {
            self.edit_reservations(|all| all.retain(|reserved| reserved.end > now));
        }
    }

    fn edit_reservations(&mut self, edit: impl FnOnce(&mut Vec<Reservation>)) {
        edit(&mut self.stored.reservations);
        self.publish(Change::Reservations(self.stored.reservations.clone()));
        self.review_backlogs();
        self.event(EventKind::Configured);
    }
}

fn find_resource(
    resources: &[ResourceConf],
    name: &str,
    host_group: &Option<String>,
) -> Option<usize> {
    resources
        .iter()
        .position(|resource| resource.name == name && resource.host_group == *host_group)
}
