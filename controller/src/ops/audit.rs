//! Audit records: administrative actions, with who did them.

use xce_model::fault::Fault;
use xce_protocol::message::{ControllerControl, HostControl, HostVerb, QueueControl, QueueVerb};

use super::{Context, Handled};
use crate::commit::Proposal;
use crate::state::{Audited, Command};

/// The most names that one record lists.
const LISTED: usize = 16;

impl Context<'_> {
    pub(super) fn audit_record(
        &self,
        action: String,
        command: Option<Command>,
    ) -> Result<Audited, Fault> {
        Ok(Audited { by: self.actor()?.user.clone(), action, command: command.map(Box::new) })
    }

    /// The command and its record are one entry of the log.
    pub(super) fn recorded(&self, action: String, command: Command) -> Handled {
        Ok(Command::Audited(self.audit_record(action, Some(command))?).into())
    }

    /// Logs the record without waiting, for an action that must work even if the log has no room.
    pub(super) fn record_without_waiting(&self, action: String) -> Result<(), Fault> {
        let command = Command::Audited(self.audit_record(action, None)?);
        self.propose(Proposal::Command(command), None);
        Ok(())
    }
}

fn list(names: &[String]) -> String {
    match names.split_at_checked(LISTED) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub(super) fn of_queue(QueueControl { queue, verb }: &QueueControl) -> String {
    let verb = match verb {
        QueueVerb::Open => "opened",
        QueueVerb::Close => "closed",
        QueueVerb::Activate => "activated",
        QueueVerb::Inactivate => "inactivated",
    };
    format!("{verb} the queue {queue}")
}

pub(super) fn of_hosts(control: &HostControl) -> String {
    match control {
        HostControl::Change { hosts, verb } => {
            let verb = match verb {
                HostVerb::Open => "opened",
                HostVerb::Close { .. } => "closed",
                HostVerb::Drain { .. } => "drained",
                HostVerb::Label(_) => "labelled",
                HostVerb::Down { .. } => "declared down",
                HostVerb::Remove => "removed",
            };
            format!("{verb} the host {}", list(hosts))
        }
        HostControl::Reserve { name, hosts, .. } => format!("reserved {} as {name}", list(hosts)),
        HostControl::Unreserve { name } => format!("ended the reservation {name}"),
    }
}

pub(super) fn of_controllers(control: &ControllerControl) -> String {
    match control {
        ControllerControl::Add(new) => {
            format!("asked to add the controller {} at {}", new.name, new.address())
        }
        ControllerControl::Remove { name } => format!("asked to remove the controller {name}"),
        ControllerControl::Lead { name } => format!("asked the controller {name} to lead"),
    }
}
