//! `sstat`: what running steps use now.

use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Result, ensure};
use xce_cli::{CommandResult, print, status};
use xce_model::fault::FaultKind;
use xce_model::job::ProcessUse;
use xceclient::Client;

use super::{FIELDS, Record};
use crate::columns::Format;
use crate::listing::Selection;
use crate::{client, flags, variable};

const OPTIONS: &str = "jobs|job/j= allsteps/a format|fields/o= helpformat/e noheader/n parsable/p parsable2/P noconvert";
const USUAL: &str = "JobID,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,AveCPU,NTasks";

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = flags::parse("sstat", OPTIONS, words)?;
    if flags.has("helpformat") {
        FIELDS.iter().try_for_each(|field| print::line(field.name()))?;
        return Ok(status::SUCCESS);
    }
    let operands = flags.operands.iter().map(|word| word.to_string_lossy().into_owned());
    flags.set("jobs", Vec::from_iter(flags.list("jobs").into_iter().chain(operands)).join(","));
    let items = flags.list("jobs");
    ensure!(!items.is_empty(), "You must give a job id");
    let list =
        flags.filter("format").map(|list| list.join(",")).or_else(|| variable("SSTAT_FORMAT"));
    let format = Format::report(FIELDS, &flags, list.as_deref().unwrap_or(USUAL))?;

    let client = client()?;
    let mut records = Record::running_steps(&client, Selection::of(&flags, &client)?, &items)?;
    if !flags.has("allsteps") && !items.iter().any(|item| item.contains('.')) {
        records.retain(|record| record.step.as_ref().is_some_and(|step| step.number.is_some()));
        records.dedup_by(|later, first| Rc::ptr_eq(&later.row, &first.row));
    }
    if records.is_empty() {
        print::note(format_args!("error: no steps running for job {}", items.join(",")));
    }
    records.iter_mut().try_for_each(|record| measure(&client, record))?;
    format.print(&flags, &records)?;
    Ok(status::SUCCESS)
}

/// The script's figures are those of all that the job runs on its first host.
fn measure(client: &Client, record: &mut Record) -> Result<()> {
    let (Some(step), Some(attempt)) = (&mut record.step, &record.row.attempt) else {
        return Ok(());
    };
    let present =
        attempt.members.iter().filter(|member| member.run_time.is_none() && step.number.is_some());
    let mut members = Vec::from_iter(present.map(|member| (Some(member.id), &member.host)));
    if members.is_empty() {
        members.push((None, &attempt.host));
    }
    let ask = |(member, host)| {
        (client.live_usage_of_step(record.row.job.reference(), member, step.number), host)
    };
    for (answer, host) in Vec::from_iter(members.into_iter().map(ask)) {
        let usage = match answer.wait() {
            Err(error) if error.is(FaultKind::NotFound) => continue,
            usage => usage?,
        };
        *step.used.get_or_insert_default() +=
            ProcessUse { cpu_time: usage.cpu_time, peak_mem: usage.mem, ..ProcessUse::default() };
        let (size, rank) = if step.number.is_some() { usage.largest_task } else { (usage.mem, 0) };
        step.largest_task = step.largest_task.take().max(Some((size, rank, host.clone())));
    }
    Ok(())
}
