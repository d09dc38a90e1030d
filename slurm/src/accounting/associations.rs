//! Slurm's associations: each account, and each pair of an account and one of its users.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::rc::Rc;

use anyhow::Result;
use nix::unistd::{Group, User, getgrouplist};
use xce_model::account::{AccountInfo, AccountTree, Standing};
use xce_model::cluster::ClusterConf;
use xceclient::Client;

pub struct Association {
    pub account: Rc<AccountInfo>,
    pub user: Option<String>,
    /// The account that the user's jobs are charged to unless they name another.
    pub default_account: Option<String>,
}

/// Slurm's classic factor, which is a half when the use equals the share.
pub fn fair_share(standing: Standing) -> f64 {
    if standing.share > 0.0 { (-standing.ratio()).exp2() } else { 0.0 }
}

fn unix_groups(user: &str) -> Option<Vec<String>> {
    let gids = getgrouplist(&CString::new(user).ok()?, User::from_name(user).ok()??.gid).ok()?;
    Some(gids.into_iter().filter_map(|gid| Some(Group::from_gid(gid).ok()??.name)).collect())
}

/// The users that the accounts name, by themselves or in groups. A pattern names nobody.
fn named_users(conf: &ClusterConf) -> BTreeSet<String> {
    let mut users = BTreeSet::new();
    for member in conf.accounts.iter().flat_map(|account| &account.members) {
        match member.split_at_checked(1) {
            Some(("@", name)) => users.extend(
                conf.user_groups
                    .iter()
                    .filter(|it| it.name == name)
                    .flat_map(|it| it.members.to_vec()),
            ),
            Some(("%", name)) => users.extend(
                Group::from_name(name).ok().flatten().into_iter().flat_map(|group| group.mem),
            ),
            _ => users.extend([member.clone()]),
        }
    }
    users.retain(|user| !user.ends_with('*'));
    users
}

/// Each account, followed by its users. Only `users` are listed if they are given.
pub fn all(
    client: &Client,
    conf: &ClusterConf,
    users: Option<Vec<String>>,
) -> Result<Vec<Association>> {
    let accounts = Vec::from_iter(client.accounts().wait()?.into_iter().map(Rc::new));
    let users = match users {
        Some(users) => BTreeSet::from_iter(users),
        None => named_users(conf).into_iter().chain([client.greeting().wait()?.name]).collect(),
    };
    let tree = AccountTree::new(&conf.accounts);
    let mut members = vec![Vec::new(); conf.accounts.len()];
    for user in users {
        let own =
            Vec::from_iter(tree.of_user(conf, &user, &unix_groups(&user).unwrap_or_default()));
        for &id in BTreeSet::from_iter(&own) {
            members[id].push((user.clone(), conf.accounts[own[0]].name.clone()));
        }
    }
    let mut all = Vec::new();
    for account in accounts {
        let members =
            tree.id(account.conf.name.as_str().into()).map(|id| std::mem::take(&mut members[id]));
        for member in [None].into_iter().chain(members.into_iter().flatten().map(Some)) {
            let (user, default_account) = member.unzip();
            all.push(Association { account: account.clone(), user, default_account });
        }
    }
    Ok(all)
}
