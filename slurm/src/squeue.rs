//! `squeue`.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use xce_cli::{CommandResult, status};
use xce_model::fault::FaultKind;
use xce_model::text::split_list;
use xceclient::Error;

use crate::client;
use crate::columns::{Field, Format, lettered};
use crate::fields::queue_fields;
use crate::flags::Syntax;
use crate::listing::{JobRow, Selection, live_states};

const SYNTAX: Syntax = Syntax {
    program: "squeue",
    options: &["
        jobs|job/j= user|users/u= me name/n= partition/p= account/A= nodelist/w= states|state/t= array/r
        format/o= Format/O= long/l noheader/h sort/S= all/a noconvert only-job-state local start"],
    takes_command: false,
};

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %R";

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = SYNTAX.parse(words)?;
    if flags.has("start") && !flags.has("states") {
        flags.set("states", "PENDING".into());
    }
    let client = client()?;
    let fields = queue_fields();
    ensure!(flags.operands.is_empty(), "name jobs with --jobs, and commas between them");
    let given = |name: &str| flags.bytes(name).map(ToString::to_string);
    let default = std::env::var("SQUEUE_FORMAT").unwrap_or(USUAL.into());
    let format = match (given("Format"), given("format")) {
        (Some(names), _) => Format::of_names(&fields, &names)?,
        (None, Some(letters)) => Format::of_letters(&fields, &letters)?,
        (None, None) if flags.has("start") => Format::of_letters(&fields, START)?,
        (None, None) => {
            Format::of_letters(&fields, if flags.has("long") { LONG } else { &default })?
        }
    };
    let mut selection = Selection::from(&flags, &client)?;
    if !flags.has("states") {
        selection.states = Some(live_states());
    }
    let mut rows = selection.rows(&client, !flags.has("array"))?;
    if let ([], Some(&[only])) = (&rows[..], selection.jobs.as_deref())
        && let Err(Error::Refused(fault)) = client.job(only).wait()
        && fault.kind == FaultKind::NotFound
    {
        bail!("Invalid job id specified");
    }
    sort(&mut rows, &fields, &flags.text("sort").unwrap_or("P,t".into()))?;
    format.print(&rows, !flags.has("noheader"))?;
    Ok(status::SUCCESS)
}

fn sort<'a>(rows: &mut [JobRow<'a>], fields: &[Field<JobRow<'a>>], keys: &str) -> Result<()> {
    for key in split_list(keys).iter().rev() {
        let letter = key.chars().last().unwrap_or(' ');
        let field = lettered(fields, if letter == 'p' { 'Q' } else { letter })?;
        // Numbers and lengths of time compare rightly if the shorter text comes first.
        let is_amount = "iAFKDCcQpMlL".contains(letter);
        let rank = |row: &JobRow<'a>| {
            let text = if letter == 'i' { row.job.id.to_string() } else { (field.value)(row) };
            (if is_amount { text.len() } else { 0 }, text)
        };
        match key.starts_with('-') {
            true => rows.sort_by_cached_key(|row| std::cmp::Reverse(rank(row))),
            false => rows.sort_by_cached_key(rank),
        }
    }
    Ok(())
}
