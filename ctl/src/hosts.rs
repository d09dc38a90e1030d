//! Hosts and their reservations.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Args, Subcommand};
use xce_cli::format::{joined, local_time, or_empty};
use xce_cli::{Columns, CommandResult, GlobalOptions, examples, print, status};
use xce_model::cluster::Reservation;
use xce_model::host::{HostInfo, check_label};
use xce_model::text::suggestion;
use xce_model::time::When;
use xce_model::units::Span;
use xce_model::{Invalid, invalid};
use xce_protocol::message::{HostControl, HostVerb};
use xceclient::Client;

#[derive(Args)]
pub struct HostListing {
    /// Only these hosts, such as n3, n[1-4], 'gpu*' or @group
    #[arg(value_name = "HOSTS")]
    names: Vec<String>,
    #[command(flatten)]
    pub columns: Columns,
}

impl HostListing {
    pub fn hosts(&self, client: &Client) -> anyhow::Result<Vec<HostInfo>> {
        let mut hosts = client.hosts()?;
        if self.names.is_empty() {
            return Ok(hosts);
        }
        let known = Vec::from_iter(hosts.iter().map(|host| host.name.as_str()));
        let wanted = BTreeSet::from_iter(client.conf().wait()?.select_hosts(&self.names, &known)?);
        if let Some(name) = wanted.iter().find(|name| known.binary_search(&name.as_str()).is_err())
        {
            anyhow::bail!("there is no host {name:?}{}", suggestion(name, known));
        }
        hosts.retain(|host| wanted.contains(&host.name));
        Ok(hosts)
    }
}

pub fn list(listing: &HostListing, global: &GlobalOptions) -> CommandResult {
    let client = global.client()?;
    let (reservations, hosts) = (client.reservations(), listing.hosts(&client)?);
    let reservations = reservations.wait()?;
    let headings =
        ["NAME", "STATE", "JOBS", "CPUS", "MEM", "GPUS", "CONTAINMENT", "LABELS", "DETAIL"];
    listing.columns.list(global, &hosts, headings, |host| {
        let offer = &host.offer;
        let gpus = format!("{}/{}", host.gpus_used, offer.gpus_in_service().count());
        [
            host.name.clone(),
            host.state.name().into(),
            host.jobs.to_string(),
            format!("{}/{}", host.cpus_used, offer.cpus),
            format!("{}/{}", host.mem_used, offer.mem),
            if offer.gpus.is_empty() { String::new() } else { gpus },
            offer.containment.name().into(),
            joined(offer.labels.iter().map(|(key, value)| format!("{key}={value}")), ","),
            remarks(host, &reservations),
        ]
    })
}

fn remarks(host: &HostInfo, reservations: &[Reservation]) -> String {
    let offer = &host.offer;
    let resources = offer.resources.iter().map(|(name, count)| {
        format!("{name} {}/{count}", host.resources_used.get(name).unwrap_or(&0))
    });
    let only = or_empty(offer.types_only.then_some("only "));
    let types = (!offer.types.is_empty())
        .then(|| format!("serves {only}{}", joined(offer.types.keys(), ", ")));
    let user = offer.only_user.as_ref().map(|user| format!("only for {user}"));
    let confinement = (!offer.gpus.is_empty())
        .then(|| format!("GPU confinement: {}", offer.gpu_confinement.name()));
    let failed = offer
        .gpus
        .iter()
        .filter(|gpu| gpu.fault.is_some())
        .map(|gpu| format!("GPU {} has failed", gpu.id));
    let troubles = host.reason.clone().into_iter().chain(offer.gpu_failure.clone()).chain(failed);
    let reserved =
        reservations.iter().filter(|it| host.reservations.contains(&it.name)).map(|it| {
            format!(
                "reserved as {} from {} to {}",
                it.name,
                local_time(it.start),
                local_time(it.end)
            )
        });
    joined(
        troubles.chain(reserved).chain(confinement).chain(resources).chain(types).chain(user),
        "; ",
    )
}

pub fn list_reservations(columns: &Columns, global: &GlobalOptions) -> CommandResult {
    let reservations = global.client()?.reservations().wait()?;
    columns.list(global, &reservations, ["NAME", "START", "END", "FOR", "HOSTS"], |reserved| {
        [
            reserved.name.clone(),
            local_time(reserved.start),
            local_time(reserved.end),
            if reserved.users.is_empty() { "maintenance".into() } else { reserved.users.join(",") },
            reserved.hosts.join(","),
        ]
    })
}

/// Opens, closes, drains, labels, removes and reserves hosts
#[derive(Subcommand)]
#[command(after_help = examples!("host close n3 --reason 'bad disk'", "host open n3"))]
pub enum HostCommand {
    /// Lets hosts take jobs again, after closing or draining
    #[command(after_help = examples!("host open n3 n4", "host open n[1-8] @gpu"))]
    Open(HostNames),
    /// Starts no more jobs there; those that run go on
    #[command(after_help = examples!("host close n3 --reason 'bad disk'"))]
    Close(HostNamesAndReason),
    /// Starts no more jobs there, and has the worker exit once its jobs have ended
    #[command(after_help = examples!("host drain n3 --reason upgrade"))]
    Drain(HostNamesAndReason),
    /// Declares hosts dead: their jobs move at once, and they stay closed until they are opened
    #[command(after_help = examples!("host down n3 --reason 'lost power'"))]
    Down(HostNamesAndReason),
    /// Sets labels, which win over the worker's own
    #[command(after_help = examples!("host label n3 rack=7 disk=ssd", "host label n3 --remove rack"))]
    Label {
        /// The hosts, such as n3, n[1-4],m1 or @group
        name: String,
        /// The labels to set
        #[arg(value_name = "K=V", required_unless_present = "remove", value_parser = label)]
        labels: Vec<(String, String)>,
        /// A label to take away; may be repeated
        #[arg(long, value_name = "K")]
        remove: Vec<String>,
    },
    /// Forgets hosts whose workers are not connected, and gives up their jobs at once
    #[command(after_help = examples!("host remove n3"))]
    Remove(HostNames),
    /// Sets hosts aside for a time: for some users, or else for maintenance
    #[command(after_help = examples!(
        "host reserve n3 n4 --name repairs --begin 22:00 --time 2h",
        "host reserve n3 --name course --time 90m --user ann,@students",
    ))]
    Reserve {
        #[command(flatten)]
        hosts: HostNames,
        /// The reservation's name; one of the same name is replaced [default: an unused one]
        #[arg(long)]
        name: Option<String>,
        /// When it starts, such as +10m, 22:00 or 2030-01-31T22:00
        #[arg(long, value_name = "WHEN", default_value = "now")]
        begin: When,
        /// How long it lasts
        #[arg(long)]
        time: Span,
        /// The users and @groups whose jobs may run there
        #[arg(long = "user", value_name = "USER", value_delimiter = ',')]
        users: Vec<String>,
    },
    /// Ends a reservation
    #[command(after_help = examples!("host unreserve repairs"))]
    Unreserve {
        /// The reservation's name
        name: String,
    },
}

#[derive(Args)]
pub struct HostNames {
    /// The hosts, such as n3, n[1-4], 'gpu*' or @group
    #[arg(required = true, value_name = "HOSTS")]
    names: Vec<String>,
}

#[derive(Args)]
pub struct HostNamesAndReason {
    #[command(flatten)]
    hosts: HostNames,
    /// Shown by `xcectl hosts`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

fn label(text: &str) -> Result<(String, String), Invalid> {
    let (key, value) = text.split_once('=').ok_or_else(|| invalid!("write it as KEY=VALUE"))?;
    check_label(key, value).map(|()| (key.into(), value.into()))
}

impl HostCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let change = |hosts: HostNames, verb| HostControl::Change { hosts: hosts.names, verb };
        let control = match self {
            Self::Open(hosts) => change(hosts, HostVerb::Open),
            Self::Close(HostNamesAndReason { hosts, reason }) => {
                change(hosts, HostVerb::Close { reason })
            }
            Self::Drain(HostNamesAndReason { hosts, reason }) => {
                change(hosts, HostVerb::Drain { reason })
            }
            Self::Down(HostNamesAndReason { hosts, reason }) => {
                change(hosts, HostVerb::Down { reason })
            }
            Self::Remove(hosts) => change(hosts, HostVerb::Remove),
            Self::Label { name, labels, remove } => {
                let mut changes: BTreeMap<_, _> =
                    remove.into_iter().map(|key| (key, None)).collect();
                changes.extend(labels.into_iter().map(|(key, value)| (key, Some(value))));
                change(HostNames { names: vec![name] }, HostVerb::Label(changes))
            }
            Self::Reserve { hosts: HostNames { names: hosts }, name, begin, time, users } => {
                let name = name.map_or_else(|| unused_name(&hosts[0], global), Ok)?;
                HostControl::Reserve { name, hosts, users, start: begin, length: time.0 }
            }
            Self::Unreserve { name } => HostControl::Unreserve { name },
        };
        global.client()?.control_hosts(control).wait()?;
        Ok(status::SUCCESS)
    }
}

/// Picks a name that no reservation has, so that the new reservation replaces none.
fn unused_name(hosts: &str, global: &GlobalOptions) -> anyhow::Result<String> {
    let taken = global.client()?.reservations().wait()?;
    let first = xce_model::hostlist::expand(hosts)?.into_iter().next().unwrap_or_default();
    let stem =
        Some(first.trim_matches(['@', '*'])).filter(|stem| !stem.is_empty()).unwrap_or("all");
    let mut names =
        std::iter::once(stem.into()).chain((2..).map(|number| format!("{stem}-{number}")));
    let name: String =
        names.find(|name| taken.iter().all(|other| other.name != *name)).unwrap_or_default();
    print::note(format_args!("the reservation's name is {name}"));
    Ok(name)
}
