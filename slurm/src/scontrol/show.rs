//! `scontrol show`.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xce_cli::format::{joined, or_empty};
use xce_cli::print;
use xce_model::cluster::Reservation;
use xce_model::host::HostInfo;
use xce_model::hostlist;
use xce_model::job::JobOption;
use xce_model::job::slurm::{CLUSTER_NAME, Label};
use xce_model::limits::ARRAY_ELEMENTS;
use xce_model::text::printable;
use xceclient::Client;

use crate::accounting::Record;
use crate::listing::{JobRow, MIN_JOB_AGE, Selection, Tres, exit_code, or_null, recently, states};
use crate::sinfo::{
    Partition, features, gres, node_state, partitions, present_hosts, reservation_state,
};
use crate::values::{self, Units, show_duration, show_moment};
use crate::{SLURM_RELEASE, client, ids, variable};

/// The lines that describe one thing.
type Description = Vec<String>;

const ENTITIES: [&str; 15] = [
    "jobs",
    "jobid",
    "nodes",
    "nodename",
    "partitions",
    "partitionname",
    "reservations",
    "reservationname",
    "licenses",
    "licensename",
    "steps",
    "configuration",
    "hostnames",
    "hostlist",
    "hostlistsorted",
];

pub fn show(words: &[String], on_one_line: bool) -> Result<()> {
    let (typed, rest) =
        words.split_first().context("say what to show, such as job or hostnames")?;
    let (typed, name) = typed
        .split_once('=')
        .map_or((typed.as_str(), rest.first().map(String::as_str)), |(typed, name)| {
            (typed, Some(name))
        });
    let entity = ENTITIES
        .iter()
        .find(|entity| !typed.is_empty() && entity.starts_with(&typed.to_ascii_lowercase()));
    let entity = entity.with_context(|| format!("showing {typed:?} is not supported by XCE"))?;
    if entity.starts_with("host") {
        return show_hosts(entity, name);
    }
    let client = client()?;
    let is_named = |other: &str| name.is_none_or(|name| name == other);
    let (kind, descriptions): (_, Vec<_>) = match &entity[..3] {
        "con" => return show_config(&client),
        "job" => {
            let jobs = name
                .map(|id| ids::resolve(&client, &[id]))
                .transpose()?
                .map(|resolved| resolved.known);
            let selection = Selection {
                jobs,
                since: Some(recently()),
                joins_elements: true,
                ..Selection::default()
            };
            ("job", selection.rows(&client)?.iter().map(describe_job).collect())
        }
        "ste" => {
            let jobs = name
                .map(|id| ids::resolve(&client, &[ids::split_step(id).0]))
                .transpose()?
                .map(|resolved| resolved.known);
            let steps = Record::running_steps(
                &client,
                Selection { jobs, ..Selection::default() },
                &Vec::from_iter(name.map(String::from)),
            )?;
            ("step", steps.iter().map(describe_step).collect())
        }
        "par" => (
            "partition",
            partitions(&client)?
                .iter()
                .filter(|it| is_named(&it.queue.conf.name))
                .map(describe_partition)
                .collect(),
        ),
        "nod" => {
            let names = name.map(hostlist::expand).transpose()?.map(HashSet::<_>::from_iter);
            let conf = client.conf().wait()?;
            let queues = |host: &HostInfo| {
                joined(
                    conf.queues
                        .iter()
                        .map(|it| &it.name)
                        .filter(|it| conf.queue_uses(it, &host.name)),
                    ",",
                )
            };
            let hosts = present_hosts(&client)?
                .into_iter()
                .filter(|host| names.as_ref().is_none_or(|names| names.contains(&host.name)));
            ("node", hosts.map(|host| describe_node(&host, &queues(&host))).collect())
        }
        "res" => (
            "reservation",
            client
                .reservations()
                .wait()?
                .iter()
                .filter(|it| is_named(&it.name))
                .map(describe_reservation)
                .collect(),
        ),
        _ => {
            let all = client.resources().wait()?.into_iter().filter(|it| is_named(&it.conf.name));
            let counts = |total: u64, used: u64| {
                format!(
                    " Total={total} Used={used} Free={} Reserved=0 Remote=no",
                    total.saturating_sub(used)
                )
            };
            (
                "license",
                all.map(|it| {
                    vec![format!("LicenseName={}", it.conf.name), counts(it.conf.count, it.used)]
                })
                .collect(),
            )
        }
    };
    match (descriptions.is_empty(), name) {
        (true, Some(_)) if kind == "job" => bail!("Invalid job id specified"),
        (true, Some(name)) => bail!("{kind} {name} not found"),
        (true, None) => return print::line(format_args!("No {kind}s in the system")),
        (false, _) => {}
    }
    let (between, after) = if on_one_line { (" ", "\n") } else { ("\n   ", "\n\n") };
    let text = |lines: Description| joined(lines.iter().map(printable), between) + after;
    print::bytes(descriptions.into_iter().map(text).collect::<String>())
}

fn show_hosts(entity: &str, list: Option<&str>) -> Result<()> {
    let list = list
        .map(String::from)
        .or_else(|| variable("SLURM_JOB_NODELIST"))
        .or_else(|| variable("SLURM_NODELIST"));
    let list = list.context("give a list of hosts")?;
    let mut hosts =
        if list.starts_with('/') { values::hosts(&list)? } else { hostlist::expand(&list)? };
    ensure!(!hosts.is_empty(), "the list of hosts is empty");
    match entity {
        "hostnames" => return hosts.iter().try_for_each(print::line),
        "hostlistsorted" => hostlist::sort(&mut hosts),
        _ => {}
    }
    print::line(hostlist::compress(&hosts))
}

fn show_config(client: &Client) -> Result<()> {
    let conf = client.conf().wait()?;
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".into()),
        ("ClusterName", CLUSTER_NAME.into()),
        ("KillWait", format!("{} sec", conf.timing.kill_grace.as_secs())),
        ("MaxArraySize", ARRAY_ELEMENTS.to_string()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.as_secs())),
        ("SLURM_VERSION", SLURM_RELEASE.into()),
    ];
    settings.iter().try_for_each(|(name, value)| print::line(format_args!("{name:<23} = {value}")))
}

#[rustfmt::skip]
fn describe_job(row: &JobRow) -> Description {
    let (job, options, owner, held) = (&row.job, row.options(), row.owner(), row.allocated());
    let throttle = options.array().and_then(|array| array.throttle).map(|most| format!(" ArrayTaskThrottle={most}"));
    let array = row.indexes().map(|indexes| format!(" ArrayJobId={} ArrayTaskId={indexes}{}", job.id, or_empty(throttle)));
    let ((code, signal), (unit, mem), [input, output, errors]) = (exit_code(row.state, job.exit), row.least_memory(), row.files());
    let mut lines = vec![
        format!("JobId={}{} JobName={}", row.raw_id(), or_empty(array), job.name),
        format!("UserId={}({}) GroupId={}({}) MCS_label={}", job.user, owner.uid, owner.group, owner.gid, row.label(Label::Mcs).unwrap_or("N/A")),
        format!("Priority={} Nice={} Account={} QOS={}", job.priority, job.priority.saturating_neg(), or_null(row.account()), row.qos()),
        format!("JobState={} Reason={} Dependency={}", row.state.0, states::reason(job), row.dependencies()),
        format!("Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={code}:{signal}", u8::from(options.is_requeueable()), row.restarts(), u8::from(row.is_batch())),
        format!("RunTime={} TimeLimit={} TimeMin=N/A", show_duration(row.elapsed(), true), row.limit(Duration::ZERO, true)),
        format!("SubmitTime={} EligibleTime={}", show_moment(Some(job.submitted_at), ""), show_moment(Some(row.eligible()), "")),
        format!("StartTime={} EndTime={} Deadline=N/A", show_moment(row.start(), "Unknown"), show_moment(row.expected_end(), "Unknown")),
        format!("Partition={}", job.queue),
        format!("ReqNodeList={} ExcNodeList={}", or_null(Some(row.named_hosts(false))), or_null(Some(row.named_hosts(true)))),
        format!("NodeList={}", or_null(Some(row.host_list()))),
    ];
    lines.extend(row.hosts().first().map(|host| format!("BatchHost={host}")));
    lines.extend([
        format!("NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={}", held.nodes, held.cpus, row.tasks(), row.cpus_per_task()),
        format!("TRES={}", held.show(Units::default())),
        format!("MinCPUsNode={} MinMemory{unit}={mem}", row.cpus_per_task()),
        format!("Features={}", or_null(row.label(Label::Constraint))),
        format!("OverSubscribe={} Contiguous=0 Licenses={}", if options.has(JobOption::Exclusive) { "NO" } else { "OK" }, row.licences()),
        format!("Command={}", row.command()),
        format!("WorkDir={}", or_null(options.cwd())),
    ]);
    lines.extend(options.comment().map(|comment| format!("Comment={comment}")));
    lines.extend([format!("StdErr={errors}"), format!("StdIn={input}"), format!("StdOut={output}")]);
    lines.extend(row.gpus_per_node().map(|gpus| format!("TresPerNode={gpus}")));
    lines
}

fn describe_step(record: &Record) -> Description {
    let (held, tasks) = (record.allocated(), record.step.as_ref().map_or(0, |step| step.tasks));
    vec![
        format!(
            "StepId={} UserId={} StartTime={}",
            record.id(),
            record.row.owner().uid,
            show_moment(record.start(), "")
        ),
        format!(
            "State={} Partition={} NodeList={}",
            record.state().0,
            record.row.job.queue,
            record.host_list()
        ),
        format!("Nodes={} CPUs={} Tasks={tasks} Name={}", held.nodes, held.cpus, record.name()),
        format!("TRES={}", held.show(Units::default())),
    ]
}

fn describe_partition(partition: &Partition) -> Description {
    let conf = &partition.queue.conf;
    let time = |time: Option<xce_model::units::Span>, otherwise: &str| {
        time.map_or(otherwise.into(), |time| show_duration(time.0, true))
    };
    let mut all = Tres::default();
    for offer in partition.hosts.iter().map(|host| &host.offer) {
        all.cpus += offer.cpus;
        all.gpus += offer.gpus_in_service().count() as u32;
        all.nodes += 1;
        all.mem.0 += offer.mem.0;
    }
    let state = partition.availability().replace("inact", "inactive").to_uppercase();
    vec![
        format!("PartitionName={}", conf.name),
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL".into(),
        format!("Default={} QoS=N/A", if partition.is_default { "YES" } else { "NO" }),
        format!("DefaultTime={} Hidden=NO", time(conf.default_time, "NONE")),
        format!(
            "MaxNodes=UNLIMITED MaxTime={} MinNodes=0 MaxCPUsPerNode=UNLIMITED",
            time(conf.max_time, "UNLIMITED")
        ),
        format!("Nodes={}", partition.host_list()),
        format!("PriorityTier={} OverSubscribe=NO", conf.priority),
        format!("State={state} TotalCPUs={} TotalNodes={}", all.cpus, all.nodes),
        format!("TRES={}", all.show(Units::default())),
    ]
}

fn describe_node(host: &HostInfo, queues: &str) -> Description {
    let offer = &host.offer;
    let tres = |cpus, gpus, mem| {
        Tres { cpus, gpus, mem, nodes: 1 }.show(Units::default()).replace(",node=1", "")
    };
    let mut lines = vec![
        format!("NodeName={}", host.name),
        format!("CPUAlloc={} CPUEfctv={1} CPUTot={1}", host.cpus_used, offer.cpus),
        format!("AvailableFeatures={}", features(host)),
        format!("ActiveFeatures={}", features(host)),
        format!("Gres={}", gres(host)),
        format!("NodeAddr={0} NodeHostName={0}", host.name),
        format!("RealMemory={} AllocMem={}", offer.mem.0 >> 20, host.mem_used.0 >> 20),
        format!(
            "State={} ThreadsPerCore={} TmpDisk={}",
            node_state(host).1.to_uppercase(),
            offer.threads_per_core.max(1),
            offer.disk.0 >> 20
        ),
        format!("Partitions={queues}"),
        format!("CfgTRES={}", tres(offer.cpus, offer.gpus_in_service().count() as u32, offer.mem)),
        format!(
            "AllocTRES={}",
            or_empty((host.jobs > 0).then(|| tres(
                host.cpus_used,
                host.gpus_used.as_f64().ceil() as u32,
                host.mem_used
            )))
        ),
    ];
    lines.extend(host.reason.iter().map(|reason| format!("Reason={reason}")));
    lines
}

fn describe_reservation(reservation: &Reservation) -> Description {
    let [start, end] = [reservation.start, reservation.end].map(|time| show_moment(Some(time), ""));
    let length = show_duration(reservation.end.since(reservation.start), true);
    vec![
        format!(
            "ReservationName={} StartTime={start} EndTime={end} Duration={length}",
            reservation.name
        ),
        format!("Nodes={}", hostlist::compress(&reservation.hosts)),
        format!(
            "Users={} State={}",
            or_null(Some(reservation.users.join(","))),
            reservation_state(reservation)
        ),
    ]
}
