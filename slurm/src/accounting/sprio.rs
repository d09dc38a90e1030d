//! `sprio`. XCE adds up no factors, so this shows what orders the waiting jobs: the partition's
//! priority, the account's standing and the job's own priority.

use std::collections::HashMap;
use std::ffi::OsString;

use anyhow::ensure;
use xce_cli::format::or_empty;
use xce_cli::{CommandResult, status};

use super::associations::fair_share;
use crate::columns::{Field, Format, fields};
use crate::listing::{JobRow, Selection, states};
use crate::{client, flags};

const OPTIONS: &str =
    "jobs|job/j= user|users/u= partition/p= format/o= long/l noheader/h clusters|cluster/M= local";
const USUAL: &str = "%.15i %9r %.10Y %.10F %.10P";
const LONG: &str = "%.15i %9r %.8u %.8o %.10Y %.10F %.10P %.11N";

struct Waiting {
    row: JobRow,
    queue_priority: i32,
    fair_share: Option<f64>,
}

#[rustfmt::skip]
const FIELDS: &[Field<Waiting>] = fields! { Waiting;
    "Account" 'o' "ACCOUNT" 8 |it| or_empty(it.row.account());
    "Age" 'A' "AGE" 10 => "0";
    "Association" 'B' "ASSOC" 10 => "0";
    "FairShare" 'F' "FAIRSHARE" 10 |it| format!("{:.6}", it.fair_share.unwrap_or(0.0));
    "JobID" 'i' "JOBID" 15 |it| it.row.raw_id();
    "JobSize" 'J' "JOBSIZE" 10 => "0";
    "Nice" 'N' "NICE" 11 |it| it.row.job.priority.saturating_neg();
    "Partition" 'P' "PARTITION" 10 |it| it.queue_priority;
    "PartitionName" 'r' "PARTITION" 9 |it| it.row.job.queue;
    "Priority" 'Y' "PRIORITY" 10 |it| it.row.job.priority;
    "QOS" 'Q' "QOS" 10 => "0";
    "QOSName" 'n' "QOSNAME" 10 |it| it.row.qos();
    "Site" 'S' "SITE" 10 => "0";
    "User" 'u' "USER" 8 |it| it.row.job.user;
};

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = flags::parse("sprio", OPTIONS, words)?;
    ensure!(flags.operands.is_empty(), "name jobs with --jobs, and commas between them");
    let format = Format::chosen(FIELDS, &flags, if flags.has("long") { LONG } else { USUAL })?;
    let client = client()?;
    let conf = client.conf().wait()?;
    let standings: HashMap<_, _> =
        client.accounts().wait()?.into_iter().map(|it| (it.conf.name, it.standing)).collect();
    let waiting = |row: JobRow| Waiting {
        queue_priority: conf.queue(&row.job.queue).map_or(0, |queue| queue.priority),
        fair_share: row.account().and_then(|name| standings.get(&name).copied()).map(fair_share),
        row,
    };
    let selection =
        Selection { states: Some(vec![states::PENDING]), ..Selection::of(&flags, &client)? };
    format.print_headings(&flags)?;
    selection.for_each_page(&client, |rows| {
        format.print_rows(&Vec::from_iter(rows.into_iter().map(waiting)))
    })?;
    Ok(status::SUCCESS)
}
