//! `sacct`.

use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Result, bail};
use xce_cli::{CommandResult, print, status};
use xce_model::Timestamp;
use xceclient::Client;

use super::{FIELDS, NamedSteps, Record, json};
use crate::columns::Format;
use crate::flags::{self, Flags};
use crate::listing::{Attempts, JobRow, Selection};
use crate::{client, values, variable};

const OPTIONS: &str = "jobs|job/j= user|uid/u= allusers/a name= partition/r= account|accounts/A= qos/q= nodelist/N= states|state/s=
    starttime/S= endtime/E= array format|fields/o= brief/b long/l json noheader/n parsable/p parsable2/P delimiter= units= noconvert
    helpformat/e allocations/X duplicates/D clusters|cluster/M= allclusters/L local";

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,\
    AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,\
    AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,\
    AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,\
    TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,\
    TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot";

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = flags::parse("sacct", OPTIONS, words)?;
    if let Some(operand) = flags.operands.first() {
        bail!("Unknown arguments: {}", operand.display());
    }
    if flags.has("helpformat") {
        FIELDS.iter().try_for_each(|field| print::line(field.name()))?;
        return Ok(status::SUCCESS);
    }
    let format = Format::report(FIELDS, &flags, &field_list(&flags))?;
    let client = client()?;
    let (selection, until) = selection(&flags, &client)?;
    let named = NamedSteps::of(&client, &flags.list("jobs"))?;
    // A filter for a state asks who was in that state by the end of the period.
    let is_in_period = |row: &JobRow| {
        let reached_at =
            row.job.ended_at.filter(|_| flags.has("states")).unwrap_or(row.job.submitted_at);
        until.is_none_or(|until| reached_at <= until)
    };
    let records = |row: JobRow| match flags.has("allocations") {
        true => vec![Record { row: Rc::new(row), step: None }],
        false => Record::all_of(row).collect(),
    };

    if !flags.has("json") {
        format.print_headings(&flags)?;
        selection.for_each_page(&client, |rows| {
            let records = rows.into_iter().filter(is_in_period).flat_map(records);
            format.print_rows(&Vec::from_iter(records.filter(|record| named.includes(record))))
        })?;
        return Ok(status::SUCCESS);
    }
    print::bytes(json::opening())?;
    let mut separator = "\n";
    selection.for_each_page(&client, |rows| {
        let mut text = String::new();
        for records in rows.into_iter().filter(is_in_period).map(records) {
            text += std::mem::replace(&mut separator, ",\n");
            text += &json::job(&records[0], &records[1..]).to_string();
        }
        print::bytes(text)
    })?;
    print::bytes(json::CLOSING)?;
    Ok(status::SUCCESS)
}

/// Each of `--brief`, `--long` and `--format` adds its fields.
fn field_list(flags: &Flags) -> String {
    let presets =
        [("brief", BRIEF), ("long", LONG)].into_iter().filter(|(name, _)| flags.has(name));
    let chosen =
        Vec::from_iter(presets.map(|(_, list)| list.to_owned()).chain(flags.list("format")));
    if chosen.is_empty() {
        variable("SACCT_FORMAT").unwrap_or(USUAL.into())
    } else {
        chosen.join(",")
    }
}

/// The jobs to list, and the end of the period if it has one.
fn selection(flags: &Flags, client: &Client) -> Result<(Selection, Option<Timestamp>)> {
    let mut selection = Selection::of(flags, client)?;
    let greeting = client.greeting().wait()?;
    if flags.has("allusers") {
        selection.users = None;
    } else if !(greeting.admin || flags.has_any(&["jobs", "user"])) {
        selection.users = Some(vec![greeting.name]);
    }
    let moment =
        |text: &str| values::moment(text, false).map(|when| when.resolve(Timestamp::now()));
    let midnight = (!flags.has("jobs")).then(|| moment("today")).transpose()?;
    selection.since = flags.read("starttime", moment)?.or(midnight);
    selection.includes_history = true;
    selection.attempts = if flags.has("duplicates") { Attempts::All } else { Attempts::Latest };
    Ok((selection, flags.read("endtime", moment)?))
}
