//! `scontrol update`, for jobs and nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use xce_model::job::{Array, JobOption, Options, parse_option};
use xce_model::text::split_list;
use xce_model::units::Size;
use xce_model::{JobRef, hostlist};
use xce_protocol::message::{HostControl, HostVerb, JobVerb};
use xceclient::Client;

use super::act;
use crate::{ids, values};

type Pairs = BTreeMap<String, String>;

pub fn update(client: &Client, words: &[String]) -> Result<()> {
    let words = match words {
        [job, id, rest @ ..] if job.eq_ignore_ascii_case("job") => {
            [&[format!("job={id}")], rest].concat()
        }
        _ => words.into(),
    };
    let pair = |word: &String| {
        let (key, value) =
            word.split_once('=').with_context(|| format!("write {word:?} as KEY=VALUE"))?;
        // `TimeLimit+=10` means `TimeLimit=+10`.
        let name = key.trim_end_matches(['+', '-']);
        Ok((name.to_ascii_lowercase(), format!("{}{value}", &key[name.len()..])))
    };
    let mut pairs = words.iter().map(pair).collect::<Result<Pairs>>()?;
    if let Some(hosts) = pairs.remove("nodename").or_else(|| pairs.remove("node")) {
        return update_nodes(client, hostlist::expand(&hosts)?, pairs);
    }
    let named =
        pairs.remove("jobid").or_else(|| pairs.remove("job")).context("give JobId or NodeName")?;
    let jobs = ids::resolve(client, &split_list(&named))?.all();
    ensure!(!jobs.is_empty(), "name a job");
    let is_relative = |(key, value): (&String, &String)| {
        key == "arraytaskthrottle" || (key == "timelimit" && value.starts_with(['+', '-']))
    };
    for some in jobs.chunks(if pairs.iter().any(is_relative) { 1 } else { usize::MAX }) {
        let options = pairs
            .iter()
            .map(|(key, value)| job_option(client, some[0], key, value))
            .collect::<Result<Options>>()?;
        act(client, JobVerb::Update(options), some)?;
    }
    Ok(())
}

fn update_nodes(client: &Client, hosts: Vec<String>, mut pairs: Pairs) -> Result<()> {
    let state = pairs.remove("state").unwrap_or_default().to_ascii_lowercase();
    let verb = match &*state {
        "drain" => HostVerb::Close { reason: pairs.remove("reason") },
        "down" => HostVerb::Down { reason: pairs.remove("reason") },
        "resume" | "undrain" | "idle" => HostVerb::Open,
        _ => bail!("a node takes State=DRAIN, State=DOWN or State=RESUME"),
    };
    if let Some(key) = pairs.keys().next() {
        bail!("changing {key} is not supported by XCE");
    }
    client.control_hosts(HostControl::Change { hosts, verb }).wait()?;
    Ok(())
}

fn job_option(client: &Client, job: JobRef, key: &str, value: &str) -> Result<JobOption> {
    let ours = match key {
        "timelimit" => return time_limit(client, job, value).map(JobOption::Time),
        "starttime" => return Ok(JobOption::Begin(values::moment(value, true)?)),
        "nice" => {
            return Ok(JobOption::Priority(value.parse::<i32>().context("Nice")?.saturating_neg()));
        }
        "minmemorynode" => {
            return Ok(JobOption::MemPerNode(
                Some(Size(values::mebibytes(value)?.saturating_mul(1 << 20)))
                    .filter(|mem| mem.0 > 0),
            ));
        }
        "arraytaskthrottle" => {
            let spec = client.job(job).wait()?.spec.context("the job belongs to another user")?;
            let indexes = spec.options.array().context("the job is not an array")?.indexes.clone();
            let throttle =
                Some(value.parse().context("ArrayTaskThrottle")?).filter(|&most| most > 0);
            return Ok(JobOption::Array(Box::new(Array { indexes, throttle })));
        }
        "jobname" | "name" => "name",
        "partition" => "queue",
        "cpuspertask" => "cpus",
        "account" | "comment" | "priority" => key,
        _ => bail!("changing {key} is not supported by XCE"),
    };
    Ok(parse_option(ours, Some(value.as_bytes()))?)
}

fn time_limit(client: &Client, job: JobRef, value: &str) -> Result<Duration> {
    let given = values::time_limit(value.trim_start_matches(['+', '-']))?
        .context("a limit cannot be taken away")?;
    if !value.starts_with(['+', '-']) {
        return Ok(given);
    }
    let present =
        client.job(job).wait()?.info.time_limit.context("the job has no time limit to change")?;
    match value.starts_with('+') {
        true => Ok(present.saturating_add(given)),
        false => present
            .checked_sub(given)
            .filter(|left| !left.is_zero())
            .context("the time limit is not that long"),
    }
}
