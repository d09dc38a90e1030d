//! Running the cluster: hosts, shared resources, settings, its health, and stopping it.

use xce_model::host::{Offer, check_label};
use xce_model::limits::{JOBS_PER_LIST, LABEL_BYTES, NAME_BYTES};
use xce_model::text::check_name;
use xce_model::units::Size;
use xce_model::{Invalid, Timestamp, hostlist, invalid};
use xce_protocol::message::{
    Conf, ControllerControl, ControllerStatus, HostControl, HostVerb, RELEASE, Reply, UpdateRequest,
};
use xce_system::host_name;

use super::{Action, Context, Handled, audit};
use crate::commit::{Proposal, RaftRole};
use crate::config::check_member;
use crate::state::{Command, Presence};
use crate::store::{LEAST_ROOM_BYTES, free_room};

impl Context<'_> {
    pub(super) fn update(&self, update: UpdateRequest) -> Handled {
        match update {
            UpdateRequest::Offer(offer) => {
                Ok(Command::Offer { from: self.connection()?, offer: self.checked_offer(offer)? }
                    .into())
            }
            UpdateRequest::GpuReadings(mut readings) => {
                let host = self.connection()?.host;
                readings.retain(|reading| reading.id.len() <= NAME_BYTES);
                readings.truncate(Offer::MOST_ENTRIES);
                self.shared.workers.note_gpu_readings(host, readings);
                Ok(Action::Reply(Reply::Done))
            }
            UpdateRequest::Resource { name, host_group, count } => {
                self.as_admin()?;
                let action = format!("set the resource {name} to {count}");
                self.recorded(action, Command::SetResource { name, host_group, count })
            }
        }
    }

    /// Ranges and groups are resolved here, so the log holds the hosts that were meant at the time.
    /// Only a reservation keeps its groups, which also take in hosts that join later.
    pub(super) fn control_hosts(&self, mut control: HostControl) -> Handled {
        self.as_admin()?;
        match &mut control {
            HostControl::Change { hosts, verb } => {
                let state = &self.shared.live.read().state;
                let is_drain = matches!(verb, HostVerb::Drain { .. });
                let known = state.hosts().by_name().iter();
                let known =
                    known.filter(|(_, host)| !(is_drain && host.presence == Presence::Gone));
                let known = Vec::from_iter(known.map(|(name, _)| name.as_str()));
                *hosts = state.conf().select_hosts(hosts, &known)?;
            }
            HostControl::Reserve { hosts, .. } => *hosts = hostlist::expand_all(hosts)?,
            HostControl::Unreserve { .. } => {}
        }
        check_host_control(&control)?;
        self.recorded(audit::of_hosts(&control), Command::Hosts(control))
    }

    pub(super) fn cluster_conf(&self, conf: Conf) -> Handled {
        match conf {
            Conf::Read => Ok(Action::Reply(Reply::Conf(Box::new(
                self.shared.live.read().state.cluster().public_conf(),
            )))),
            Conf::Reload => {
                self.as_admin()?;
                let conf = self.shared.reloader.read()?.cluster();
                self.recorded("reloaded the settings".into(), Command::Configure(Box::new(conf)))
            }
        }
    }

    pub(super) fn status(&self) -> Handled {
        let free_disk = free_room(&self.shared.folder);
        let live = self.shared.live.read();
        self.check_credential(&live)?;
        let own = self.shared.keyring().access.candidacy.as_ref().map(|candidacy| candidacy.id);
        let members = live.state.cluster().members().by_id.iter();
        let (own, others): (Vec<_>, Vec<_>) = members.partition(|(id, _)| Some(**id) == own);
        Ok(Action::Reply(Reply::ControllerStatus(ControllerStatus {
            release: RELEASE.into(),
            name: own.first().map_or_else(host_name, |(_, own)| own.candidate.name.clone()),
            now: Timestamp::now(),
            free_disk: Size(free_disk),
            has_room: free_disk >= LEAST_ROOM_BYTES,
            leader: match &live.role {
                RaftRole::Leader { .. } => Ok(()),
                RaftRole::Follower(redirect) => Err(redirect.why.clone()),
            },
            others: others.iter().map(|(_, other)| other.candidate.address()).collect(),
            platform: Some(Box::new(xce_system::platform(&self.shared.folder))),
        })))
    }

    pub(super) fn control_controllers(&self, control: ControllerControl) -> Handled {
        self.as_admin()?;
        if let ControllerControl::Add(new) = &control {
            let live = self.shared.live.read();
            let mut members = live.state.cluster().members().candidates();
            new.check().and_then(|()| members.try_for_each(|old| old.check_reachable(new)))?;
        }
        self.record_without_waiting(audit::of_controllers(&control))?;
        Ok(Action::Propose(Proposal::Controllers(control)))
    }

    /// The session stops the daemon once the answer is on its way.
    pub(super) fn shutdown(&self) -> Handled {
        self.as_admin()?;
        // A group may stop before the record is committed.
        tracing::info!("{} has asked for a shutdown", self.actor()?.user);
        self.record_without_waiting("shut the cluster down".into())?;
        Ok(Action::Reply(Reply::Done))
    }
}

fn check_host_control(control: &HostControl) -> Result<(), Invalid> {
    let some = |hosts: &[String]| match hosts.len() {
        1..=JOBS_PER_LIST => Ok(()),
        _ => Err(invalid!("one request takes 1 to {JOBS_PER_LIST} hosts")),
    };
    match control {
        HostControl::Change { hosts, verb } => some(hosts).and_then(|()| match verb {
            HostVerb::Close { reason: Some(reason) }
            | HostVerb::Down { reason: Some(reason) }
            | HostVerb::Drain { reason: Some(reason) }
                if reason.len() > LABEL_BYTES =>
            {
                Err(invalid!("the reason is longer than {LABEL_BYTES} bytes"))
            }
            HostVerb::Label(labels) => labels
                .iter()
                .try_for_each(|(key, value)| check_label(key, value.as_deref().unwrap_or(""))),
            _ => Ok(()),
        }),
        HostControl::Reserve { name, hosts, users, .. } => {
            check_name("reservation", name).and_then(|()| some(hosts))?;
            hosts.iter().try_for_each(|host| check_member("host", host))?;
            users.iter().try_for_each(|user| check_member("user", user))
        }
        HostControl::Unreserve { .. } => Ok(()),
    }
}
