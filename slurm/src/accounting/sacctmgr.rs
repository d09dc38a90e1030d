//! The reading side of `sacctmgr`. Accounts are changed in the controller's settings.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use anyhow::{Context, Result, bail};
use xce_cli::format::{joined, or_empty};
use xce_cli::{CommandResult, status};
use xce_model::account::{AccountConf, Amounts, Measure};
use xce_model::cluster::{ClusterConf, QueueConf};
use xce_model::job::slurm::CLUSTER_NAME;
use xce_model::text::split_list;
use xce_model::units::Size;

use super::associations::{self, Association};
use crate::client;
use crate::columns::{Field, Format, fields};
use crate::flags::{self, Flags};
use crate::request::DEFAULT_QOS;
use crate::values::{Units, show_duration};

const OPTIONS: &str =
    "noheader/n parsable/p parsable2/P associations/s immediate/i readonly/r quiet/Q";
const ASSOCIATION: &str = "Cluster,Account,User,Partition,Share,GrpJobs,GrpTRES,GrpTRESMins,MaxJobs,MaxTRES,QOS,DefaultQOS";

/// An association, with the qualities of service that every job may name.
struct Row(Association, String);

#[rustfmt::skip]
const FIELDS: &[Field<Row>] = fields! { Row;
    "Account" ' ' "Account" 10 |it| it.0.account.conf.name;
    "AdminLevel" ' ' "Admin" 9 => "";
    "Cluster" ' ' "Cluster" 10 => CLUSTER_NAME;
    "DefaultAccount" ' ' "Def Acct" 10 |it| or_empty(it.0.default_account.as_ref());
    "DefaultQOS" ' ' "Def QOS" 9 => DEFAULT_QOS;
    "Description" ' ' "Descr" 20 |it| it.0.account.conf.name;
    "GrpJobs" ' ' "GrpJobs" 7 |it| or_empty(it.limits().get(&Measure::Jobs));
    "GrpSubmit" ' ' "GrpSubmit" 9 => "";
    "GrpTRES" ' ' "GrpTRES" 13 |it| tres(it.limits());
    "GrpTRESMins" ' ' "GrpTRESMins" 13 |it| if it.0.user.is_none() { budget(&it.0.account.conf) } else { String::new() };
    "GrpWall" ' ' "GrpWall" 11 => "";
    "MaxJobs" ' ' "MaxJobs" 7 |it| or_empty(it.0.account.conf.max_per_user.get(&Measure::Jobs));
    "MaxSubmitJobs" ' ' "MaxSubmit" 9 => "";
    "MaxTRES" ' ' "MaxTRES" 13 => "";
    "MaxWall" ' ' "MaxWall" 11 => "";
    "Organization" ' ' "Org" 20 |it| it.0.account.conf.parent.as_ref().unwrap_or(&it.0.account.conf.name);
    "ParentName" ' ' "ParentName" 10 |it| or_empty(it.0.account.conf.parent.as_ref().filter(|_| it.0.user.is_none()));
    "Partition" ' ' "Partition" 10 => "";
    "Priority" ' ' "Priority" 10 => "";
    "QOS" ' ' "QOS" 20 |it| it.1;
    "Share Fairshare" ' ' "Share" 9 |it| if it.0.user.is_none() { it.0.account.conf.share() } else { 1 };
    "User" ' ' "User" 10 |it| or_empty(it.0.user.as_ref());
};

/// A quality of service, and the first queue that it chooses.
type Qos = (String, QueueConf);

#[rustfmt::skip]
const QOS_FIELDS: &[Field<Qos>] = fields! { Qos;
    "Flags" ' ' "Flags" 40 => "";
    "GrpJobs" ' ' "GrpJobs" 7 |it| or_empty(it.1.max_running);
    "GrpTRES" ' ' "GrpTRES" 13 |it| tres(&it.1.max);
    "MaxJobsPerUser MaxJobsPU" ' ' "MaxJobsPU" 9 |it| or_empty(it.1.max_running_per_user);
    "MaxSubmitJobsPerUser MaxSubmitPU" ' ' "MaxSubmitPU" 11 => "";
    "MaxTRESPerUser MaxTRESPU" ' ' "MaxTRESPU" 13 |it| tres(&it.1.max_per_user);
    "MaxWall" ' ' "MaxWall" 11 |it| or_empty(it.1.max_time.map(|most| show_duration(most.0, true)));
    "Name" ' ' "Name" 10 |it| it.0;
    "Priority" ' ' "Priority" 10 |it| it.1.priority;
};

const CLUSTER_FIELDS: &[Field<()>] = fields! { (); "Cluster" ' ' "Cluster" 10 => CLUSTER_NAME; };

impl Row {
    fn limits(&self) -> &Amounts {
        let conf = &self.0.account.conf;
        if self.0.user.is_some() { &conf.max_per_user } else { &conf.max }
    }
}

fn tres(amounts: &Amounts) -> String {
    let each = amounts.0.iter().filter_map(|(measure, amount)| match measure {
        Measure::Cpus => Some(format!("cpu={amount}")),
        Measure::Mem => Some(format!("mem={}", Units::default().requested(Size(*amount)))),
        Measure::Gpus => Some(format!("gres/gpu={}", measure.number(*amount))),
        Measure::GpuModel(model) => Some(format!("gres/gpu:{model}={}", measure.number(*amount))),
        Measure::Named(name) => Some(format!("license/{name}={amount}")),
        Measure::Jobs => None,
    });
    joined(each, ",")
}

/// An account's budget in minutes.
pub fn budget(account: &AccountConf) -> String {
    let limits = account
        .budget
        .iter()
        .flat_map(|budget| [("cpu", budget.cpu_hours), ("gres/gpu", budget.gpu_hours)]);
    joined(
        limits.filter_map(|(name, hours)| Some(format!("{name}={}", hours?.0.as_secs() / 60))),
        ",",
    )
}

/// The default, and each `QOS` for which there are queues `PARTITION` and `PARTITION-QOS`.
fn qualities(conf: &ClusterConf) -> Vec<Qos> {
    let mut all =
        Vec::from_iter(conf.queues.first().map(|queue| (DEFAULT_QOS.to_owned(), queue.clone())));
    for queue in &conf.queues {
        let qos = conf
            .queues
            .iter()
            .find_map(|partition| queue.name.strip_prefix(&partition.name)?.strip_prefix('-'));
        if let Some(qos) = qos.filter(|qos| all.iter().all(|(known, _)| known != qos)) {
            all.push((qos.into(), queue.clone()));
        }
    }
    all
}

/// The words after `list ENTITY`. A bare word is a name.
#[derive(Default)]
struct Conditions {
    lists: BTreeMap<&'static str, Vec<String>>,
    with_associations: bool,
}

/// The first of the words that starts with what was typed.
fn completed(typed: &str, words: &[&'static str]) -> Option<&'static str> {
    words
        .iter()
        .copied()
        .find(|word| !typed.is_empty() && word.starts_with(&typed.to_ascii_lowercase()))
}

impl Conditions {
    fn of(words: &[String]) -> Result<Self> {
        let mut conditions = Self::default();
        for word in words {
            let (key, values) = word.split_once('=').unwrap_or(("names", word));
            match &*word.to_ascii_lowercase() {
                "where" | "tree" => {}
                "withassoc" | "withassociations" => conditions.with_associations = true,
                _ => {
                    let key = completed(key, &["accounts", "clusters", "format", "names", "users"]);
                    let key = key.with_context(|| {
                        format!("the condition {word:?} is not supported by XCE")
                    })?;
                    conditions.lists.entry(key).or_default().extend(split_list(values));
                }
            }
        }
        Ok(conditions)
    }

    fn allow(&self, key: &str, value: &str) -> bool {
        self.lists.get(key).is_none_or(|list| list.iter().any(|it| it == value))
    }

    fn print<R>(
        &self,
        fields: &'static [Field<R>],
        flags: &Flags,
        default: &str,
        rows: &[R],
    ) -> CommandResult {
        let list = self.lists.get("format").map(|list| list.join(","));
        let rows = if self.allow("clusters", CLUSTER_NAME) { rows } else { &[] };
        Format::report(fields, flags, list.as_deref().unwrap_or(default))?.print(flags, rows)?;
        Ok(status::SUCCESS)
    }
}

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = flags::parse("sacctmgr", OPTIONS, words)?;
    let words =
        Vec::from_iter(flags.operands.iter().map(|word| word.to_string_lossy().into_owned()));
    let [command, entity, rest @ ..] = &words[..] else {
        bail!("give a command, such as `list associations`")
    };
    if completed(command, &["list", "show"]).is_none() {
        bail!(
            "the command {command:?} is not supported by XCE, whose accounts are in the controller's settings"
        );
    }
    let mut conditions = Conditions::of(rest)?;
    let client = client()?;
    let conf = client.conf().wait()?;
    let mut qualities = qualities(&conf);
    let entity = completed(entity, &["associations", "accounts", "users", "qos", "clusters"]);
    let (own_key, default) =
        match entity.with_context(|| format!("listing {:?} is not supported by XCE", words[1]))? {
            "clusters" => return conditions.print(CLUSTER_FIELDS, &flags, "Cluster", &[()]),
            "qos" => {
                qualities.retain(|(name, _)| conditions.allow("names", name));
                return conditions.print(
                    QOS_FIELDS,
                    &flags,
                    "Name,Priority,GrpTRES,GrpJobs,MaxWall,MaxTRESPU,MaxJobsPU",
                    &qualities,
                );
            }
            "users" => ("users", "User,DefaultAccount,AdminLevel"),
            "accounts" => ("accounts", "Account,Description,Organization"),
            _ => ("names", ""),
        };
    if let Some(names) = conditions.lists.remove("names") {
        conditions.lists.entry(own_key).or_default().extend(names);
    }
    let with_associations =
        conditions.with_associations || flags.has("associations") || default.is_empty();
    let mut all = associations::all(&client, &conf, conditions.lists.get("users").cloned())?;
    let needs_user = own_key == "users" || conditions.lists.contains_key("users");
    all.retain(|it| {
        conditions.allow("accounts", &it.account.conf.name) && (it.user.is_some() || !needs_user)
    });
    if !with_associations {
        let mut seen = BTreeSet::new();
        all.retain(|it| {
            seen.insert(if own_key == "users" {
                it.user.clone()
            } else {
                Some(it.account.conf.name.clone())
            })
        });
    }
    let qualities = joined(qualities.iter().map(|(name, _)| name), ",");
    let rows =
        Vec::from_iter(all.into_iter().map(|association| Row(association, qualities.clone())));
    let default =
        if with_associations { format!("{default},{ASSOCIATION}") } else { default.into() };
    conditions.print(FIELDS, &flags, &default, &rows)
}
