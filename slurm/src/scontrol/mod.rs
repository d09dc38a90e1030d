//! `scontrol`: its commands, and the verbs for jobs.

mod show;
mod update;

use std::ffi::OsString;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use xce_cli::{CommandResult, print, status};
use xce_model::JobRef;
use xce_model::fault::{Fault, FaultKind};
use xce_model::text::split_list;
use xce_protocol::message::JobVerb;
use xceclient::Client;

use crate::{client, flags, ids};

const OPTIONS: &str = "oneliner/o details/d all/a quiet/Q verbose/v local clusters|cluster/M=";

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = flags::parse("scontrol", OPTIONS, words)?;
    let words =
        Vec::from_iter(flags.operands.iter().map(|word| word.to_string_lossy().into_owned()));
    let (command, rest) = words.split_first().context("give a command, such as `show job ID`")?;
    let verb = match &*command.to_ascii_lowercase() {
        "hold" | "uhold" => JobVerb::Hold,
        "release" => JobVerb::Release,
        "suspend" => JobVerb::Suspend,
        "resume" => JobVerb::Resume,
        "requeue" => JobVerb::Requeue,
        "requeuehold" => JobVerb::RequeueHeld,
        other => {
            match other {
                "show" | "sho" => show::show(rest, flags.has("oneliner"))?,
                "update" => update::update(&client()?, rest)?,
                "write" => write_script(&client()?, rest)?,
                "ping" => print::line(format_args!(
                    "Slurmctld(primary) at {} is UP",
                    client()?.cluster().wait()?.leader
                ))?,
                _ => bail!("the command {command:?} is not supported by XCE"),
            }
            return Ok(status::SUCCESS);
        }
    };
    if verb.is_requeue() {
        // A job that requeues itself is sent TERM at once, and must still get its answer.
        signal_hook::flag::register(libc::SIGTERM, Arc::default())?;
    }
    let client = client()?;
    let items = rest.iter().map(|word| {
        word.split_once('=')
            .filter(|(key, _)| key.eq_ignore_ascii_case("jobid"))
            .map_or(word.as_str(), |it| it.1)
    });
    act(&client, verb, &ids::resolve(&client, &Vec::from_iter(items.flat_map(split_list)))?.all())?;
    Ok(status::SUCCESS)
}

fn act(client: &Client, verb: JobVerb, jobs: &[JobRef]) -> Result<()> {
    ensure!(!jobs.is_empty(), "name a job");
    let describe = |(job, fault): (JobRef, Fault)| match fault.kind {
        // Clients look for these words, and then take the job for one that has ended.
        FaultKind::NotFound => anyhow!("Invalid job id specified for job {job}"),
        _ => fault.into(),
    };
    let mut errors =
        Vec::from_iter(client.control_all(&verb, jobs, &[])?.refused.into_iter().map(describe));
    let last = errors.pop();
    for error in errors {
        print::note(format_args!("error: {error}"));
    }
    last.map_or(Ok(()), Err)
}

/// `scontrol write batch_script ID [FILE]`, where `-` is the standard output.
fn write_script(client: &Client, words: &[String]) -> Result<()> {
    let (id, file) = match words {
        [what, id] if what == "batch_script" => (id, format!("slurm-{id}.sh")),
        [what, id, file] if what == "batch_script" => (id, file.clone()),
        _ => bail!("only `write batch_script ID [FILE]` is supported by XCE"),
    };
    let job = *ids::resolve(client, &[id])?.known.first().context("Invalid job id specified")?;
    let spec = client.job(job).wait()?.spec.context("the job belongs to another user")?;
    let script = spec.script.with_context(|| format!("job {id} has no script"))?;
    if file == "-" {
        return print::bytes(script);
    }
    std::fs::write(&file, script).with_context(|| format!("cannot write {file}"))?;
    print::line(format_args!("batch script for job {id} written to {file}"))
}
