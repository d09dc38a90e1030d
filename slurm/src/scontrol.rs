//! `scontrol`: showing things, and the verbs for jobs and nodes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use xce_cli::{CommandResult, print, status};
use xce_model::JobRef;
use xce_model::hostlist;
use xce_model::job::{JobOption, Options, parse_option};
use xce_model::limits::ARRAY_ELEMENTS;
use xce_model::text::printable;
use xce_model::text::split_list;
use xce_protocol::message::{HostControl, HostVerb, JobVerb};

use crate::flags::Syntax;
use crate::listing::Selection;
use crate::sinfo::{features, gres, node_state, partitions, present_hosts};
use crate::values::{self, show_duration};
use crate::{client, fields, scancel};

const SYNTAX: Syntax = Syntax {
    program: "scontrol",
    options: &["oneliner/o details/d all/a quiet/Q verbose/v local"],
    takes_command: false,
};
/// How long an ended job stays in `squeue --states=all`, in seconds.
const ENDED_JOB_LIFE: u32 = 300;

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = SYNTAX.parse(words)?;
    let words: Vec<String> =
        flags.operands.iter().map(|word| word.to_string_lossy().into()).collect();
    let (command, rest) = words.split_first().context("give a command, such as `show job ID`")?;
    let jobs =
        || values::all_job_ids(&Vec::from_iter(rest.iter().flat_map(|word| split_list(word))));
    match &*command.to_ascii_lowercase() {
        "show" => show(rest, flags.has("oneliner"))?,
        "hold" | "uhold" => act(JobVerb::Hold, &jobs()?)?,
        "release" => act(JobVerb::Release, &jobs()?)?,
        "suspend" => act(JobVerb::Suspend, &jobs()?)?,
        "resume" => act(JobVerb::Resume, &jobs()?)?,
        "requeue" => {
            // A job that requeues itself is sent TERM at once, and must still get its answer.
            signal_hook::flag::register(libc::SIGTERM, Arc::default())?;
            act(JobVerb::Requeue, &jobs()?)?;
        }
        "update" => update(rest)?,
        "ping" => print::line(format_args!(
            "Slurmctld(primary) at {} is UP",
            client()?.cluster().wait()?.leader
        ))?,
        _ => bail!("the command {command:?} is not supported by XCE"),
    }
    Ok(status::SUCCESS)
}

fn act(verb: JobVerb, jobs: &[JobRef]) -> Result<()> {
    ensure!(!jobs.is_empty(), "name a job");
    let refused = scancel::control(&client()?, &verb, jobs)?;
    refused.into_iter().next().map_or(Ok(()), |(_, fault)| Err(fault.into()))
}

fn show(words: &[String], on_one_line: bool) -> Result<()> {
    let (what, rest) = words.split_first().context("say what to show, such as job or hostnames")?;
    let (what, name) = match what.split_once('=') {
        Some((what, name)) => (what, Some(name.to_owned())),
        None => (&**what, rest.first().cloned()),
    };
    let hosts = || {
        let own = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
            .iter()
            .find_map(|name| std::env::var(name).ok());
        anyhow::Ok(hostlist::expand(&name.clone().or(own).context("give a list of hosts")?)?)
    };
    let records = match what.to_ascii_lowercase().trim_end_matches('s') {
        "hostname" => return hosts()?.iter().try_for_each(print::line),
        "hostlist" => return print::line(hostlist::compress(&hosts()?)),
        "hostlistsorted" => {
            let mut hosts = hosts()?;
            hostlist::sort(&mut hosts);
            return print::line(hostlist::compress(&hosts));
        }
        "config" | "configuration" => return show_config(),
        "job" | "jobid" => describe_jobs(name.as_deref())?,
        "partition" | "partitionname" => describe_partitions(name.as_deref())?,
        "node" | "nodename" => describe_nodes(name.as_deref())?,
        _ => bail!("showing {what:?} is not supported by XCE"),
    };
    ensure!(name.is_none() || !records.is_empty(), "Invalid {what} specified");
    let (between, after) = if on_one_line { (" ", "\n") } else { ("\n   ", "\n\n") };
    let text =
        |lines: Vec<String>| Vec::from_iter(lines.iter().map(printable)).join(between) + after;
    print::bytes(records.into_iter().map(text).collect::<String>())
}

fn show_config() -> Result<()> {
    let conf = client()?.conf().wait()?;
    let settings = [
        ("ClusterName", "xce".into()),
        ("KillWait", format!("{} sec", conf.timing.kill_grace.as_secs())),
        ("MaxArraySize", ARRAY_ELEMENTS.to_string()),
        ("MinJobAge", format!("{ENDED_JOB_LIFE} sec")),
    ];
    settings.iter().try_for_each(|(name, value)| print::line(format_args!("{name:<23} = {value}")))
}

fn describe_jobs(id: Option<&str>) -> Result<Vec<Vec<String>>> {
    let (client, jobs) = (client()?, id.map(values::job_ids).transpose()?);
    Ok(Selection { jobs, ..Selection::default() }
        .rows(&client, true)?
        .iter()
        .map(fields::description)
        .collect())
}

fn describe_partitions(name: Option<&str>) -> Result<Vec<Vec<String>>> {
    let all = partitions(&client()?)?;
    let wanted = all.iter().filter(|it| name.is_none_or(|name| name == it.queue.conf.name));
    let each = wanted.map(|it| {
        let conf = &it.queue.conf;
        let [default, most] =
            [(conf.default_time, "NONE"), (conf.max_time, "UNLIMITED")].map(|(time, otherwise)| {
                time.map_or(otherwise.into(), |time| show_duration(time.0, true))
            });
        let cpus: u32 = it.hosts.iter().map(|host| host.offer.cpus).sum();
        vec![
            format!("PartitionName={}", conf.name),
            format!(
                "Default={} DefaultTime={default} MaxTime={most}",
                if it.is_default { "YES" } else { "NO" }
            ),
            format!("Nodes={}", it.host_list()),
            format!(
                "State={} TotalCPUs={cpus} TotalNodes={}",
                it.availability().to_uppercase(),
                it.hosts.len()
            ),
        ]
    });
    Ok(each.collect())
}

fn describe_nodes(list: Option<&str>) -> Result<Vec<Vec<String>>> {
    let (names, hosts) = (list.map(hostlist::expand).transpose()?, present_hosts(&client()?)?);
    let wanted =
        hosts.iter().filter(|host| names.as_ref().is_none_or(|names| names.contains(&host.name)));
    let each = wanted.map(|host| {
        let (state, mem) = (node_state(host).1.to_uppercase(), host.offer.mem.0 >> 20);
        let lines = [
            format!("NodeName={}", host.name),
            format!("CPUAlloc={} CPUTot={}", host.cpus_used, host.offer.cpus),
            format!("AvailableFeatures={}", features(host)),
            format!("Gres={}", gres(host)),
            format!("RealMemory={mem} AllocMem={}", host.mem_used.0 >> 20),
            format!("State={state}"),
        ];
        lines
            .into_iter()
            .chain(host.reason.iter().map(|reason| format!("Reason={reason}")))
            .collect()
    });
    Ok(each.collect())
}

fn update(words: &[String]) -> Result<()> {
    let words = match words {
        [job, id, rest @ ..] if job.eq_ignore_ascii_case("job") => {
            [&[format!("job={id}")], rest].concat()
        }
        _ => words.into(),
    };
    let pair = |word: &String| {
        let (key, value) =
            word.split_once('=').with_context(|| format!("write {word:?} as KEY=VALUE"))?;
        Ok((key.to_ascii_lowercase(), value.to_owned()))
    };
    let mut pairs = words.iter().map(pair).collect::<Result<BTreeMap<_, _>>>()?;
    if let Some(hosts) = pairs.remove("nodename").or_else(|| pairs.remove("node")) {
        let verb = match pairs.remove("state").map(|state| state.to_ascii_lowercase()).as_deref() {
            Some("drain") => HostVerb::Close { reason: pairs.remove("reason") },
            Some("resume" | "undrain" | "idle") => HostVerb::Open,
            _ => bail!("a node takes State=DRAIN or State=RESUME"),
        };
        if let Some(key) = pairs.keys().next() {
            bail!("changing {key} is not supported by XCE");
        }
        let hosts = hostlist::expand(&hosts)?;
        return Ok(client()?.control_hosts(HostControl::Change { hosts, verb }).wait()?);
    }
    let ids =
        pairs.remove("jobid").or_else(|| pairs.remove("job")).context("give JobId or NodeName")?;
    let options =
        pairs.iter().map(|(key, value)| job_option(key, value)).collect::<Result<Options>>()?;
    act(JobVerb::Update(options), &values::all_job_ids(&split_list(&ids))?)
}

fn job_option(key: &str, value: &str) -> Result<JobOption> {
    let ours = match key {
        "timelimit" if value.starts_with(['+', '-']) => {
            bail!("give TimeLimit in full, without + or -")
        }
        "timelimit" => {
            return values::time_limit(value)?
                .map(JobOption::Time)
                .context("a limit cannot be taken away");
        }
        "starttime" => return Ok(JobOption::Begin(values::moment(value, true)?)),
        "nice" => {
            return Ok(JobOption::Priority(value.parse::<i32>().context("Nice")?.saturating_neg()));
        }
        "jobname" | "name" => "name",
        "partition" => "queue",
        "cpuspertask" => "cpus",
        "account" | "comment" | "priority" => key,
        _ => bail!("changing {key} is not supported by XCE"),
    };
    Ok(parse_option(ours, Some(value.as_bytes()))?)
}
