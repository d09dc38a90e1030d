//! `sinfo`. A partition is a queue, and its nodes are the hosts that the queue may use.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use xce_cli::format::joined;
use xce_cli::{CommandResult, status};
use xce_model::cluster::QueueInfo;
use xce_model::host::{HostInfo, HostState};
use xce_model::hostlist;
use xceclient::Client;

use crate::client;
use crate::columns::{Field, Format};
use crate::flags::Syntax;
use crate::values::show_duration;

const SYNTAX: Syntax = Syntax {
    program: "sinfo",
    options: &["
        partition/p= nodes/n= states/t= Node/N summarize/s long/l list-reasons/R format/o= Format/O=
        noheader/h all/a exact/e local noconvert"],
    takes_command: false,
};

const USUAL: &str = "%9P %.5a %.10l %.6D %.6t %N";
const SUMMARY: &str = "%9P %.5a %.10l %.16F %N";
const BY_NODE: &str = "%10N %.5D %.9P %6t";
const LONG: &str = "%10N %.5D %.9P %.11T %.4c %.8m %20E";
const REASONS: &str = "%20E %N";
/// The fields that sum over a line's nodes. Nodes that differ in any other get lines of their own.
const SUMS: &str = "NnDCFA";

/// A queue, and some or all of its hosts.
#[derive(Clone)]
pub struct Partition {
    pub queue: QueueInfo,
    pub is_default: bool,
    pub hosts: Vec<HostInfo>,
}

pub fn partitions(client: &Client) -> Result<Vec<Partition>> {
    let (conf, queues) = (client.conf(), client.queues());
    let (hosts, conf) = (present_hosts(client)?, conf.wait()?);
    let each = queues.wait()?.into_iter().enumerate().map(|(position, queue)| {
        let serves = |host: &&HostInfo| {
            queue.conf.hosts.is_empty() || conf.lists_host(&queue.conf.hosts, &host.name)
        };
        Partition {
            hosts: hosts.iter().filter(serves).cloned().collect(),
            is_default: position == 0,
            queue,
        }
    });
    Ok(each.collect())
}

pub fn present_hosts(client: &Client) -> Result<Vec<HostInfo>> {
    Ok(client.hosts()?.into_iter().filter(|host| host.state != HostState::Gone).collect())
}

/// Slurm's short and long names for the host's state.
pub fn node_state(host: &HostInfo) -> (&'static str, &'static str) {
    match (host.state, host.cpus_used) {
        (HostState::Unavail | HostState::Gone, _) => ("down*", "down*"),
        (HostState::Closed | HostState::Draining, 0) => ("drain", "drained"),
        (HostState::Closed | HostState::Draining, _) => ("drng", "draining"),
        (HostState::Ok, 0) => ("idle", "idle"),
        (HostState::Ok, used) if used < host.offer.cpus => ("mix", "mixed"),
        (HostState::Ok, _) => ("alloc", "allocated"),
    }
}

pub fn gres(host: &HostInfo) -> String {
    if host.offer.gpus.is_empty() {
        "(null)".into()
    } else {
        format!("gpu:{}", host.offer.gpus_in_service().count())
    }
}

/// The labels that `--constraint` can name without a value.
pub fn features(host: &HostInfo) -> String {
    let names =
        host.offer.labels.iter().filter(|(_, value)| *value == "true").map(|(name, _)| name);
    Some(joined(names, ",")).filter(|list| !list.is_empty()).unwrap_or("(null)".into())
}

impl Partition {
    pub fn availability(&self) -> &'static str {
        [["inact", "drain"], ["down", "up"]][usize::from(self.queue.open)]
            [usize::from(self.queue.active)]
    }

    pub fn host_list(&self) -> String {
        let mut names: Vec<_> = self.hosts.iter().map(|host| host.name.clone()).collect();
        hostlist::sort(&mut names);
        hostlist::compress(&names)
    }

    fn of_first(&self, value: impl Fn(&HostInfo) -> String) -> String {
        self.hosts.first().map_or("n/a".into(), value)
    }

    /// The allocated, idle, other and total amounts. `amounts` gives what one host uses and what it
    /// has.
    fn tally(&self, amounts: impl Fn(&HostInfo) -> (u32, u32)) -> [u32; 4] {
        let mut tally = [0; 4];
        for host in &self.hosts {
            let (used, all) = amounts(host);
            tally[0] += used;
            tally[if host.state == HostState::Ok { 1 } else { 2 }] += all.saturating_sub(used);
            tally[3] += all;
        }
        tally
    }

    fn node_tally(&self) -> [u32; 4] {
        self.tally(|host| (host.cpus_used.min(1), 1))
    }
}

#[rustfmt::skip]
fn fields() -> Vec<Field<Partition>> {
    type Value = fn(&Partition) -> String;
    let list: [(_, _, _, Value); 24] = [
        ("Partition", 'P', "PARTITION", |it| format!("{}{}", it.queue.conf.name, if it.is_default { "*" } else { "" })),
        ("PartitionName", 'R', "PARTITION", |it| it.queue.conf.name.clone()),
        ("Available", 'a', "AVAIL", |it| it.availability().into()),
        ("Time", 'l', "TIMELIMIT", |it| it.queue.conf.max_time.map_or("infinite".into(), |most| show_duration(most.0, false))),
        ("DefaultTime", 'L', "DEFAULTTIME", |it| it.queue.conf.default_time.map_or("n/a".into(), |time| show_duration(time.0, false))),
        ("Nodes", 'D', "NODES", |it| it.hosts.len().to_string()),
        ("NodeList", 'N', "NODELIST", Partition::host_list),
        ("NodeHost", 'n', "HOSTNAMES", Partition::host_list),
        ("NodeAIOT", 'F', "NODES(A/I/O/T)", |it| joined(it.node_tally(), "/")),
        ("NodeAI", 'A', "NODES(A/I)", |it| joined(&it.node_tally()[..2], "/")),
        ("CPUsState", 'C', "CPUS(A/I/O/T)", |it| joined(it.tally(|host| (host.cpus_used, host.offer.cpus)), "/")),
        ("StateCompact", 't', "STATE", |it| it.of_first(|host| node_state(host).0.into())),
        ("StateLong", 'T', "STATE", |it| it.of_first(|host| node_state(host).1.into())),
        ("CPUs", 'c', "CPUS", |it| it.of_first(|host| host.offer.cpus.to_string())),
        ("Memory", 'm', "MEMORY", |it| it.of_first(|host| (host.offer.mem.0 >> 20).to_string())),
        ("AllocMem", ' ', "ALLOCMEM", |it| it.of_first(|host| (host.mem_used.0 >> 20).to_string())),
        ("FreeMem", 'e', "FREE_MEM", |it| it.of_first(|host| (host.offer.mem.0.saturating_sub(host.mem_used.0) >> 20).to_string())),
        ("Disk", 'd', "TMP_DISK", |it| it.of_first(|host| (host.offer.disk.0 >> 20).to_string())),
        ("CPUsLoad", 'O', "CPU_LOAD", |_| "N/A".into()),
        ("Weight", 'w', "WEIGHT", |_| "1".into()),
        ("features_act", 'b', "ACTIVE_FEATURES", |it| it.of_first(features)),
        ("Gres", 'G', "GRES", |it| it.of_first(gres)),
        ("Features", 'f', "AVAIL_FEATURES", |it| it.of_first(features)),
        ("Reason", 'E', "REASON", |it| it.of_first(|host| host.reason.clone().unwrap_or("none".into()))),
    ];
    list.map(|(names, letter, heading, value)| Field { names, letter, heading, width: 20, value }).into()
}

pub fn main(words: &[OsString]) -> CommandResult {
    let (flags, fields) = (SYNTAX.parse(words)?, fields());
    ensure!(flags.operands.is_empty(), "name nodes with --nodes, and partitions with --partition");
    let given = |name: &str| flags.bytes(name).map(ToString::to_string);
    let presets =
        [("list-reasons", REASONS), ("summarize", SUMMARY), ("long", LONG), ("Node", BY_NODE)];
    let preset =
        presets.iter().find(|(name, _)| flags.has(name)).map_or(USUAL, |(_, format)| format);
    let format = match given("Format") {
        Some(names) => Format::of_names(&fields, &names)?,
        None => Format::of_letters(&fields, given("format").as_deref().unwrap_or(preset))?,
    };
    let (queues, states) = (flags.filter("partition"), flags.filter("states"));
    let named = flags.read("nodes", hostlist::expand)?;
    let is_in = |host: &HostInfo, wanted: &String| {
        let (short, long) = node_state(host);
        let wanted = wanted.to_ascii_lowercase();
        short.starts_with(&wanted)
            || long.starts_with(&wanted)
            || (wanted == "alloc" && short == "mix")
    };
    let is_wanted = |host: &HostInfo| {
        named.as_ref().is_none_or(|names| names.contains(&host.name))
            && states.as_ref().is_none_or(|states| states.iter().any(|state| is_in(host, state)))
            && (!flags.has("list-reasons") || host.state != HostState::Ok)
    };
    let is_by_node =
        flags.has("Node") || format.columns.iter().any(|column| column.field.letter == 'n');
    let distinct: Vec<_> =
        format.columns.iter().filter(|column| !SUMS.contains(column.field.letter)).collect();

    let mut lines = Vec::<(Vec<String>, Partition)>::new();
    for mut partition in partitions(&client()?)? {
        if queues.as_ref().is_some_and(|queues| !queues.contains(&partition.queue.conf.name)) {
            continue;
        }
        let hosts: Vec<_> =
            std::mem::take(&mut partition.hosts).into_iter().filter(is_wanted).collect();
        let is_bare = hosts.is_empty() && !is_by_node && !flags.has("list-reasons");
        for host in hosts.into_iter().map(Some).chain(is_bare.then_some(None)) {
            let line = Partition { hosts: Vec::from_iter(host), ..partition.clone() };
            let key: Vec<_> = distinct.iter().map(|column| (column.field.value)(&line)).collect();
            match lines.iter_mut().filter(|_| !is_by_node).find(|(other, _)| *other == key) {
                Some((_, alike)) => {
                    let is_new =
                        |host: &HostInfo| alike.hosts.iter().all(|other| other.name != host.name);
                    let new: Vec<_> = line.hosts.into_iter().filter(is_new).collect();
                    alike.hosts.extend(new);
                }
                None => lines.push((key, line)),
            }
        }
    }
    format
        .print(&Vec::from_iter(lines.into_iter().map(|(_, line)| line)), !flags.has("noheader"))?;
    Ok(status::SUCCESS)
}
