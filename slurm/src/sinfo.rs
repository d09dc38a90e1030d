//! `sinfo`. A partition is a queue, and its nodes are the hosts that the queue may use.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Result, ensure};
use xce_cli::format::joined;
use xce_cli::{CommandResult, print, status};
use xce_model::cluster::{QueueInfo, Reservation};
use xce_model::host::{HostInfo, HostState};
use xce_model::job::slurm::CLUSTER_NAME;
use xce_model::{Timestamp, hostlist};
use xceclient::Client;

use crate::columns::{Field, Format, fields};
use crate::flags::{self, Flags};
use crate::values::{date_line, show_duration, show_moment};
use crate::{SLURM_RELEASE, client};

const OPTIONS: &str = "partition/p= nodes/n= states/t= Node/N summarize/s long/l list-reasons/R reservation/T responding/r dead/d
    format/o= Format/O= noheader/h clusters|cluster/M= all/a hide exact/e local noconvert";

/// The default formats, each with the options that choose it. `#` is the width of the longest name.
const PRESETS: [(&[&str], &str); 6] = [
    (&["list-reasons"], "%20E %9u %19H %N"),
    (&["summarize"], "%#P %.5a %.10l %.16F %N"),
    (&["Node", "long"], "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
    (&["Node"], "%#N %.6D %.#P %6t"),
    (&["long"], "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"),
    (&[], "%#P %.5a %.10l %.6D %.6t %N"),
];
const RESERVATIONS: &str = "%20n %.8s %.20S %.20E %.12d %N";
/// The fields that sum over a line's nodes. Nodes that differ in any other get lines of their own.
const SUMS: &str = "NnoDCFA";

/// A queue, and some or all of its hosts.
#[derive(Clone)]
pub struct Partition {
    pub queue: Rc<QueueInfo>,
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
            queue: Rc::new(queue),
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
        match (self.queue.open, self.queue.active) {
            (true, true) => "up",
            (true, false) => "down",
            (false, true) => "drain",
            (false, false) => "inact",
        }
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
pub const FIELDS: &[Field<Partition>] = fields! { Partition;
    "AllocMem" ' ' "ALLOCMEM" 20 |it| it.of_first(|host| (host.mem_used.0 >> 20).to_string());
    "AllocNodes" 'S' "ALLOCNODES" 20 => "all";
    "Available" 'a' "AVAIL" 20 |it| it.availability();
    "Cluster" 'V' "CLUSTER" 20 => "N/A";
    "Cores" 'Y' "CORES" 20 |it| it.of_first(|host| cores(host).to_string());
    "CPUs" 'c' "CPUS" 20 |it| it.of_first(|host| host.offer.cpus.to_string());
    "CPUsLoad" 'O' "CPU_LOAD" 20 => "N/A";
    "CPUsState" 'C' "CPUS(A/I/O/T)" 20 |it| joined(it.tally(|host| (host.cpus_used, host.offer.cpus)), "/");
    "DefaultTime" 'L' "DEFAULTTIME" 20 |it| it.queue.conf.default_time.map_or("n/a".into(), |time| show_duration(time.0, false));
    "Disk" 'd' "TMP_DISK" 20 |it| it.of_first(|host| (host.offer.disk.0 >> 20).to_string());
    "Features" 'f' "AVAIL_FEATURES" 20 |it| it.of_first(features);
    "features_act" 'b' "ACTIVE_FEATURES" 20 |it| it.of_first(features);
    "FreeMem" 'e' "FREE_MEM" 20 |it| it.of_first(|host| (host.offer.mem.0.saturating_sub(host.mem_used.0) >> 20).to_string());
    "Gres" 'G' "GRES" 20 |it| it.of_first(gres);
    "GresUsed" ' ' "GRES_USED" 20 |it| it.of_first(|host| format!("gpu:{}", host.gpus_used.as_f64().ceil()));
    "Groups" 'g' "GROUPS" 20 => "all";
    "MaxCPUsPerNode" 'B' "MAX_CPUS_PER_NODE" 20 => "UNLIMITED";
    "Memory" 'm' "MEMORY" 20 |it| it.of_first(|host| (host.offer.mem.0 >> 20).to_string());
    "NodeAddr" 'o' "NODE_ADDR" 20 |it| it.host_list();
    "NodeAI" 'A' "NODES(A/I)" 20 |it| joined(&it.node_tally()[..2], "/");
    "NodeAIOT" 'F' "NODES(A/I/O/T)" 20 |it| joined(it.node_tally(), "/");
    "NodeHost" 'n' "HOSTNAMES" 20 |it| it.host_list();
    "NodeList" 'N' "NODELIST" 20 |it| it.host_list();
    "Nodes" 'D' "NODES" 20 |it| it.hosts.len();
    "OverSubscribe" 'h' "OVERSUBSCRIBE" 20 => "NO";
    "Partition" 'P' "PARTITION" 20 |it| format!("{}{}", it.queue.conf.name, if it.is_default { "*" } else { "" });
    "PartitionName" 'R' "PARTITION" 20 |it| it.queue.conf.name;
    "PreemptMode" 'M' "PREEMPT_MODE" 20 |it| it.queue.conf.preempt.map_or("OFF".into(), |how| format!("{how:?}").to_uppercase());
    "PriorityJobFactor" 'I' "PRIO_JOB_FACTOR" 20 => "1";
    "PriorityTier" 'p' "PRIO_TIER" 20 |it| it.queue.conf.priority;
    "Reason" 'E' "REASON" 20 |it| it.of_first(|host| host.reason.clone().unwrap_or("none".into()));
    "Root" 'r' "ROOT" 20 => "no";
    "Size" 's' "JOB_SIZE" 20 => "1-infinite";
    "SocketCoreThread" 'z' "S:C:T" 20 |it| it.of_first(|host| format!("1:{}:{}", cores(host), host.offer.threads_per_core.max(1)));
    "Sockets" 'X' "SOCKETS" 20 => "1";
    "StateCompact" 't' "STATE" 20 |it| it.of_first(|host| node_state(host).0.into());
    "StateLong StateComplete" 'T' "STATE" 20 |it| it.of_first(|host| node_state(host).1.into());
    "Threads" 'Z' "THREADS" 20 |it| it.of_first(|host| host.offer.threads_per_core.max(1).to_string());
    "Time" 'l' "TIMELIMIT" 20 |it| it.queue.conf.max_time.map_or("infinite".into(), |most| show_duration(most.0, false));
    "TimeStamp" 'H' "TIMESTAMP" 20 |it| it.of_first(|host| show_moment(host.reason.as_ref().map(|_| host.since), "Unknown"));
    "User" 'u' "USER" 20 => "Unknown";
    "UserLong" 'U' "USER" 20 => "Unknown";
    "Version" 'v' "VERSION" 20 => SLURM_RELEASE;
    "Weight" 'w' "WEIGHT" 20 => "1";
};

#[rustfmt::skip]
const RESERVATION_FIELDS: &[Field<Reservation>] = fields! { Reservation;
    "Name" 'n' "RESV_NAME" 20 |it| it.name;
    "State" 's' "STATE" 20 |it| reservation_state(it);
    "StartTime" 'S' "START_TIME" 20 |it| show_moment(Some(it.start), "");
    "EndTime" 'E' "END_TIME" 20 |it| show_moment(Some(it.end), "");
    "Duration" 'd' "DURATION" 20 |it| show_duration(it.end.since(it.start), true);
    "NodeList" 'N' "NODELIST" 20 |it| hostlist::compress(&it.hosts);
};

fn cores(host: &HostInfo) -> u32 {
    host.offer.cpus / host.offer.threads_per_core.max(1)
}

pub fn reservation_state(reservation: &Reservation) -> &'static str {
    if reservation.start <= Timestamp::now() { "ACTIVE" } else { "INACTIVE" }
}

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = flags::parse("sinfo", OPTIONS, words)?;
    ensure!(flags.operands.is_empty(), "name nodes with --nodes, and partitions with --partition");
    flags.default_from(&[("partition", "SINFO_PARTITION"), ("clusters", "SLURM_CLUSTERS")]);
    let client = client()?;
    if flags.has("reservation") {
        match &client.reservations().wait()?[..] {
            [] => print::line("No reservations in the system")?,
            all => Format::chosen(RESERVATION_FIELDS, &flags, RESERVATIONS)?.print(&flags, all)?,
        }
        return Ok(status::SUCCESS);
    }
    let mut partitions = partitions(&client)?;
    if let Some(names) = flags.filter("partition") {
        partitions.retain(|it| names.contains(&it.queue.conf.name));
    }
    let format = format(&mut flags, &partitions)?;
    let lines = lines(partitions, &flags, &format)?;
    if flags.has("long") && !flags.has("noheader") {
        print::line(date_line())?;
    }
    if flags.has("clusters") && !flags.has("noheader") {
        print::line(format_args!("CLUSTER: {CLUSTER_NAME}"))?;
    }
    format.print(&flags, &lines)?;
    Ok(status::SUCCESS)
}

fn format(flags: &mut Flags, partitions: &[Partition]) -> Result<Format<Partition>> {
    let preset = PRESETS.iter().find(|(options, _)| options.iter().all(|name| flags.has(name)));
    let (options, preset) = preset.copied().unwrap_or_default();
    if options.is_empty() && !flags.has("Format") {
        flags.default_from(&[("format", "SINFO_FORMAT")]);
    }
    let queues = partitions.iter().map(|it| it.queue.conf.name.len()).fold(8, usize::max) + 1;
    let hosts =
        partitions.iter().flat_map(|it| &it.hosts).map(|host| host.name.len()).fold(8, usize::max)
            + 1;
    let sized = |letters: &str| {
        letters.replace("#P", &format!("{queues}P")).replace("#N", &format!("{hosts}N"))
    };
    if let Some(letters) = flags.bytes("format") {
        flags.set("format", sized(&letters.to_string()));
    }
    Format::chosen(FIELDS, flags, &sized(preset))
}

fn is_in_state(host: &HostInfo, wanted: &str) -> bool {
    let ((short, long), wanted) = (node_state(host), wanted.to_ascii_lowercase());
    wanted == "all"
        || short.starts_with(&wanted)
        || long.starts_with(&wanted)
        || (wanted == "alloc" && short == "mix")
}

/// One line for each set of nodes that agree in all of the format's fields but the sums.
fn lines(
    partitions: Vec<Partition>,
    flags: &Flags,
    format: &Format<Partition>,
) -> Result<Vec<Partition>> {
    let states = flags.filter("states");
    let named = flags.read("nodes", hostlist::expand)?.map(HashSet::<String>::from_iter);
    let is_wanted = |host: &HostInfo| {
        named.as_ref().is_none_or(|names| names.contains(&host.name))
            && states
                .as_ref()
                .is_none_or(|states| states.iter().any(|state| is_in_state(host, state)))
            && (!flags.has("list-reasons") || host.state != HostState::Ok)
            && !flags.has(if host.state == HostState::Unavail { "responding" } else { "dead" })
    };
    let letters = || format.columns.iter().map(|column| column.field.letter);
    let is_by_node = letters().any(|letter| "no".contains(letter));
    let distinct = || {
        format
            .columns
            .iter()
            .map(|column| column.field)
            .filter(|field| !SUMS.contains(field.letter))
    };

    let (mut lines, mut positions, mut counted) =
        (Vec::<Partition>::new(), HashMap::new(), HashSet::new());
    for mut partition in partitions {
        let hosts =
            Vec::from_iter(std::mem::take(&mut partition.hosts).into_iter().filter(is_wanted));
        let is_bare = hosts.is_empty() && !is_by_node && !flags.has_any(&["Node", "list-reasons"]);
        for host in hosts.into_iter().map(Some).chain(is_bare.then_some(None)) {
            let name = host.as_ref().map(|host| host.name.clone());
            let line = Partition { hosts: Vec::from_iter(host), ..partition.clone() };
            let mut key = Vec::from_iter(distinct().map(|field| field.of(&line)));
            key.extend(name.clone().filter(|_| is_by_node || flags.has("Node")));
            if flags.has("Node") {
                key.push(line.queue.conf.name.clone());
            }
            let position = *positions.entry(key).or_insert_with(|| {
                lines.push(Partition { hosts: Vec::new(), ..partition.clone() });
                lines.len() - 1
            });
            if counted.insert((position, name)) {
                lines[position].hosts.extend(line.hosts);
            }
        }
    }
    Ok(lines)
}
