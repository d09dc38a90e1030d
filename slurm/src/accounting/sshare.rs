//! `sshare`. A user's row repeats the figures of the account.

use std::ffi::OsString;

use xce_cli::format::or_empty;
use xce_cli::{CommandResult, print, status};
use xce_model::job::slurm::CLUSTER_NAME;

use super::associations::{self, Association, fair_share};
use crate::columns::{Field, Format, fields};
use crate::{client, flags};

const OPTIONS: &str = "accounts|account/A= users|user/u= all/a Users/U long/l format/o= helpformat/e noheader/n parsable/p parsable2/P
    clusters|cluster/M=";
const USUAL: &str = "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare";
const LONG: &str = "Account,User,RawShares,NormShares,RawUsage,NormUsage,EffectvUsage,FairShare,LevelFS,GrpTRESMins,TRESRunMins";

#[rustfmt::skip]
const FIELDS: &[Field<Association>] = fields! { Association;
    "Account" ' ' "Account" -20 |it| indented_name(it);
    "Cluster" ' ' "Cluster" 10 => CLUSTER_NAME;
    "EffectvUsage" ' ' "EffectvUsage" 13 |it| format!("{:.6}", it.account.standing.usage);
    "FairShare" ' ' "FairShare" 10 |it| format!("{:.6}", fair_share(it.account.standing));
    "GrpTRESMins" ' ' "GrpTRESMins" 30 |it| super::sacctmgr::budget(&it.account.conf);
    "LevelFS" ' ' "LevelFS" 10 |it| format!("{:.6}", it.account.standing.ratio().recip());
    "NormShares" ' ' "NormShares" 11 |it| format!("{:.6}", it.account.standing.share);
    "NormUsage" ' ' "NormUsage" 11 => "";
    "Partition" ' ' "Partition" 12 => "";
    "RawShares" ' ' "RawShares" 10 |it| it.user.as_ref().map_or(it.account.conf.share().to_string(), |_| "parent".into());
    "RawUsage" ' ' "RawUsage" 11 => "";
    "TRESRunMins" ' ' "TRESRunMins" 30 => "";
    "User" ' ' "User" 10 |it| or_empty(it.user.as_ref());
};

fn indented_name(association: &Association) -> String {
    let depth = association.account.depth as usize + usize::from(association.user.is_some());
    " ".repeat(depth) + &association.account.conf.name
}

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = flags::parse("sshare", OPTIONS, words)?;
    if flags.has("helpformat") {
        FIELDS.iter().try_for_each(|field| print::line(field.name()))?;
        return Ok(status::SUCCESS);
    }
    let list = flags.filter("format").map(|list| list.join(","));
    let format = Format::report(
        FIELDS,
        &flags,
        list.as_deref().unwrap_or(if flags.has("long") { LONG } else { USUAL }),
    )?;
    let client = client()?;
    let caller = vec![client.greeting().wait()?.name];
    let users = flags.filter("users").or((!flags.has("all")).then_some(caller));
    let mut rows = associations::all(&client, &client.conf().wait()?, users)?;
    let accounts = flags.filter("accounts");
    rows.retain(|it| accounts.as_ref().is_none_or(|names| names.contains(&it.account.conf.name)));
    rows.retain(|it| it.user.is_some() || !flags.has("Users"));
    format.print(&flags, &rows)?;
    Ok(status::SUCCESS)
}
