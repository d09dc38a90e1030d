//! Running the cluster: hosts, shared resources, settings, credentials, and stopping it.

use xce_protocol::host::check_label;
use xce_protocol::limits::{JOBS_PER_LIST, LABEL_BYTES};
use xce_protocol::message::{
    Conf, ControllerControl, Fault, HostControl, HostVerb, Reply, Role, Update,
};
use xce_protocol::net::Candidacy;
use xce_protocol::text::check_name;
use xce_protocol::{Invalid, invalid};

use super::{Context, Handled, Step, internal};
use crate::authority::Identity;
use crate::commit::Proposal;
use crate::config::check_member;
use crate::state::Command;

impl Context<'_> {
    pub(super) fn update(&self, update: Update) -> Handled {
        Ok(Step::from(match update {
            Update::Offer(offer) => {
                Command::Offer { from: self.connection()?, offer: self.checked_offer(offer)? }
            }
            Update::Resource { name, host_group, count } => {
                self.as_admin()?;
                Command::SetResource { name, host_group, count }
            }
        }))
    }

    pub(super) fn control_hosts(&self, control: HostControl) -> Handled {
        self.as_admin()?;
        check_host_control(&control)?;
        Ok(Command::Hosts(control).into())
    }

    pub(super) fn cluster_conf(&self, conf: Conf) -> Handled {
        match conf {
            Conf::Read => Ok(Step::Reply(Reply::Conf(Box::new(
                self.shared.world.read().state.stored().full_conf(),
            )))),
            Conf::Reload => {
                self.as_admin()?;
                Ok(Command::Configure(self.shared.reloader.read()?.cluster()).into())
            }
        }
    }

    pub(super) fn issue(&self, identity: Identity) -> Handled {
        self.as_admin()?;
        let role = identity.role;
        check_identity(&identity)?;
        let (epoch, members) = {
            let world = self.shared.world.read();
            (world.state.stored().epoch, world.state.stored().members.clone())
        };
        let authority = &self.shared.authority;
        let mut access = authority.issue(&identity, members.addresses()).map_err(internal)?;
        if let (Role::Controller, Some(name)) = (role, &identity.name) {
            let (id, member) = members.named(name).map_err(|Fault { kind, text }| {
                kind.because(format!("{text}; `xcectl controller add` adds one"))
            })?;
            let candidate = Some(member.candidate.clone());
            access.candidacy = Some(Candidacy { epoch, id, candidate, founders: Vec::new() });
        }
        let holder = identity.name.as_deref().unwrap_or("any name");
        tracing::info!("{} has issued a {role} credential for {holder}", self.actor()?.user);
        Ok(Step::Reply(Reply::AccessFile(access.to_text())))
    }

    pub(super) fn control_controllers(&self, control: ControllerControl) -> Handled {
        self.as_admin()?;
        if let ControllerControl::Add(new) = &control {
            let world = self.shared.world.read();
            let mut members = world.state.stored().members.candidates();
            new.check().and_then(|()| members.try_for_each(|old| old.check_reach(new)))?;
        }
        Ok(Step::Propose(Proposal::Controllers(control)))
    }

    /// The session stops the daemon once the answer is on its way.
    pub(super) fn shutdown(&self) -> Handled {
        self.as_admin()?;
        tracing::info!("{} has asked for a shutdown", self.actor()?.user);
        Ok(Step::Reply(Reply::Done))
    }
}

fn check_host_control(control: &HostControl) -> Result<(), Invalid> {
    let some = |hosts: &[String]| match hosts.len() {
        1..=JOBS_PER_LIST => Ok(()),
        _ => Err(invalid!("one request takes 1 to {JOBS_PER_LIST} hosts")),
    };
    match control {
        HostControl::Change { hosts, verb } => some(hosts).and_then(|()| match verb {
            HostVerb::Close { reason: Some(reason) } | HostVerb::Drain { reason: Some(reason) }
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

fn check_identity(Identity { role, name, admin, user }: &Identity) -> Result<(), Invalid> {
    name.iter().try_for_each(|name| {
        check_name(if *role == Role::Client { "user" } else { "host" }, name)
    })?;
    user.iter().try_for_each(|user| check_name("user", user))?;
    match role {
        Role::Job => Err(invalid!("a job gets its credential from its worker")),
        Role::Client if name.is_none() => {
            Err(invalid!("a client needs --name, which is its Unix user"))
        }
        Role::Controller if name.is_none() => Err(invalid!("a controller needs --name")),
        _ if *admin && *role != Role::Client => Err(invalid!("only a client can be --admin")),
        _ if user.is_some() && *role != Role::Worker => {
            Err(invalid!("only a worker can be bound to a --user"))
        }
        _ => Ok(()),
    }
}
