//! `sacct`. It has a row for each job or element, and none for steps.

use std::ffi::OsString;

use anyhow::{Result, bail};
use xce_cli::{CommandResult, print, status};
use xce_model::Timestamp;
use xce_model::text::printable;
use xce_model::text::split_list;

use crate::columns::{Column, Field, Format, named};
use crate::fields::account_fields;
use crate::flags::{Flags, Syntax};
use crate::listing::{JobRow, Selection};
use crate::{client, values};

const SYNTAX: Syntax = Syntax {
    program: "sacct",
    options: &["
        jobs|job/j= user|uid/u= allusers/a name= partition/r= account|accounts/A= nodelist/N= states|state/s=
        starttime/S= endtime/E= array format|fields/o= brief/b noheader/n parsable/p parsable2/P delimiter=
        helpformat/e allocations/X clusters|cluster/M= allclusters/L duplicates/D noconvert local"],
    takes_command: false,
};

const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = SYNTAX.parse(words)?;
    if let Some(operand) = flags.operands.first() {
        bail!("Unknown arguments: {}", operand.display());
    }
    let client = client()?;
    let fields = account_fields();
    if flags.has("helpformat") {
        fields.iter().try_for_each(|field| print::line(field.heading))?;
        return Ok(status::SUCCESS);
    }
    let format = format(&flags, &fields)?;
    let names_jobs = flags.has("jobs");
    if let Some(mut ids) = flags.filter("jobs") {
        // An id with a dot names a step, and steps have no rows.
        ids.retain(|id| !id.contains('.'));
        flags.set("jobs", ids.join(",").into());
    }

    let mut selection = Selection { includes_history: true, ..Selection::from(&flags, &client)? };
    let greeting = client.greeting().wait()?;
    if !(names_jobs || greeting.admin || flags.has("allusers") || flags.has("user")) {
        selection.users = Some(vec![greeting.name]);
    }
    let moment =
        |text: &str| values::moment(text, false).map(|when| when.resolve(Timestamp::now()));
    let midnight = (!names_jobs).then(|| moment("today")).transpose()?;
    let (since, until) =
        (flags.read("starttime", moment)?.or(midnight), flags.read("endtime", moment)?);
    let mut rows = selection.rows(&client, !flags.has("array"))?;
    rows.retain(|JobRow { job, .. }| {
        since.zip(job.ended_at).is_none_or(|(since, ended)| ended >= since)
            && until.is_none_or(|until| job.submitted_at <= until)
    });

    let mut text = String::new();
    if !flags.has("noheader") {
        text += &format.line(|column| column.field.heading.into());
        if !flags.has("parsable") && !flags.has("parsable2") {
            text += &format.line(|column| "-".repeat(column.width));
        }
    }
    text.extend(
        rows.iter()
            .map(|row| format.line(|column| marked((column.field.value)(row), column.width))),
    );
    print::bytes(text)?;
    Ok(status::SUCCESS)
}

/// Cuts a value to the width, and marks a cut value with a plus, as Slurm does.
fn marked(text: String, width: usize) -> String {
    let text = printable(text);
    match width > 0 && text.chars().count() > width {
        true => text.chars().take(width - 1).chain(['+']).collect(),
        false => text,
    }
}

fn format<'a, R>(flags: &Flags, fields: &'a [Field<R>]) -> Result<Format<'a, R>> {
    let default = std::env::var("SACCT_FORMAT").unwrap_or(USUAL.into());
    let mut items = flags.list("format");
    if items.is_empty() {
        items = split_list(if flags.has("brief") { BRIEF } else { &default });
    }
    let is_parsable = flags.has("parsable") || flags.has("parsable2");
    let delimiter = flags.bytes("delimiter").map_or("|".into(), ToString::to_string);
    let separator = if is_parsable { delimiter } else { " ".into() };
    let mut columns = Vec::new();
    for item in items.iter().flat_map(|item| item.split_whitespace()) {
        let (name, width) = item.split_once('%').unzip();
        let field = named(fields, name.unwrap_or(item))?;
        let width =
            width.and_then(|width| width.parse::<i16>().ok()).map_or(field.width, isize::from);
        let prefix = if columns.is_empty() { String::new() } else { separator.clone() };
        let (is_right_aligned, width) =
            (width > 0, if is_parsable { 0 } else { width.unsigned_abs() });
        columns.push(Column { prefix, field, width, is_right_aligned });
    }
    Ok(Format { columns, suffix: if flags.has("parsable2") { String::new() } else { separator } })
}
