//! The checks on accounts and on tables of amounts, and what having accounts means for queues.

use serde::Deserialize;
use xce_model::account::{AccountConf, AccountTree, Amounts, Measure};
use xce_model::cluster::QueueConf;
use xce_model::text::{check_name, suggestion};
use xce_model::{Invalid, invalid};
use xce_system::SettingsFile;

use super::Config;
use super::checks::{ConfigError, at, check_list, check_names, require};

const DEEPEST: usize = 16;

impl Config {
    /// With accounts, a queue follows their shares unless it says otherwise.
    pub(super) fn default_to_fair_share(&mut self, file: &SettingsFile) -> Result<(), Invalid> {
        #[derive(Deserialize)]
        struct Given {
            #[serde(default)]
            queue: Vec<GivenQueue>,
        }
        #[derive(Deserialize)]
        struct GivenQueue {
            fair_share: Option<bool>,
        }
        if self.account.is_empty() {
            return Ok(());
        }
        if self.queue.is_empty() {
            self.queue.push(QueueConf::named(QueueConf::DEFAULT_NAME));
        }
        let mut given = file.parse::<Given>()?.queue.into_iter();
        for queue in &mut self.queue {
            queue.fair_share = given.next().and_then(|it| it.fair_share).unwrap_or(true);
        }
        Ok(())
    }

    /// A slip such as `gpu = 2` would otherwise name a resource that no job asks for, and limit nothing.
    pub(super) fn check_measures(&self, measures: &[(Measure, u64)]) -> Result<(), Invalid> {
        let declared = || self.resource.iter().map(|resource| resource.name.as_str());
        measures.iter().try_for_each(|(measure, _)| match measure {
            Measure::GpuModel(model) => require(model.contains(char::is_alphanumeric), "write a model after gpus:, such as gpus:h100"),
            Measure::Named(name) if declared().all(|known| known != name) => {
                let word = name.split(':').next().unwrap_or(name).to_ascii_lowercase();
                let is_slip = ["cpu", "cores", "gpu", "memory", "job", "disk", "nodes"].contains(&word.as_str());
                match suggestion(name, declared().chain(["cpus", "mem", "gpus", "jobs"])) {
                    near if near.is_empty() && !is_slip => check_name("resource", name),
                    near => Err(invalid!("{name} is none of cpus, mem, gpus, gpus:MODEL, jobs and the resources{near}")),
                }
            }
            _ => Ok(()),
        })
    }

    pub(super) fn check_accounts(&self) -> Result<(), ConfigError> {
        at(&[&"max_per_user"], self.check_measures(&self.max_per_user.0))?;
        at(&[&"fair_share", &"weights"], self.check_measures(&self.fair_share.weights.0))?;
        check_names("account", self.account.iter().map(|account| &account.name))?;
        let tree = AccountTree::new(&self.account);
        for (id, account) in self.account.iter().enumerate() {
            let AccountConf { guaranteed, max, max_per_user, .. } = account;
            let has_hours =
                account.budget.is_none_or(|budget| budget.cpu_hours.or(budget.gpu_hours).is_some());
            let checks = [
                ("parent", self.check_parent(&tree, id)),
                ("members", self.check_members(&account.members)),
                ("share", require(account.share() > 0, "a share must be at least 1")),
                ("guaranteed", self.check_measures(&guaranteed.0)),
                ("max", self.check_measures(&max.0)),
                ("max_per_user", self.check_measures(&max_per_user.0)),
                (
                    "guaranteed",
                    tree.path(Some(id))
                        .try_for_each(|above| check_within(guaranteed, &self.account[above])),
                ),
                ("budget", require(has_hours, "a budget needs cpu_hours or gpu_hours")),
            ];
            checks.into_iter().try_for_each(|(key, check)| at(&[&"account", &id, &key], check))?;
        }
        Ok(())
    }

    fn check_parent(&self, tree: &AccountTree, id: usize) -> Result<(), Invalid> {
        if let Some(name) = self.account[id].parent.as_ref().filter(|_| tree.parent(id).is_none()) {
            let near = suggestion(name, self.account.iter().map(|account| account.name.as_str()));
            return Err(invalid!("there is no [[account]] named {name:?}{near}"));
        }
        let top = tree.path(Some(id)).take(DEEPEST).last();
        require(
            top.is_some_and(|top| tree.parent(top).is_none()),
            "the parents form a circle, or go more than 16 deep",
        )
    }

    fn check_members(&self, members: &[String]) -> Result<(), Invalid> {
        members.iter().try_for_each(|member| match member.strip_prefix('%') {
            // A directory's groups can have spaces and other signs in their names.
            Some(group) => require(!group.is_empty(), "write a Unix group's name after %"),
            None => check_list("user", std::slice::from_ref(member), &self.user_group),
        })
    }
}

fn check_within(
    guaranteed: &Amounts,
    AccountConf { name, max, .. }: &AccountConf,
) -> Result<(), Invalid> {
    match guaranteed
        .0
        .iter()
        .find(|(measure, amount)| max.get(measure).is_some_and(|most| most < *amount))
    {
        Some((measure, _)) => {
            Err(invalid!("this guarantees more {measure} than account {name} may hold"))
        }
        None => Ok(()),
    }
}
