//! The Unix groups of users, as the leader's host knows them. The state machine must not look them up, so they are
//! logged with the commands that need them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::{Group, User, getgrouplist};
use parking_lot::Mutex;
use xce_model::fault::{Fault, FaultKind};

use super::Shared;
use crate::state::{Actor, Affiliation};

/// A look-up may go over the network, and a user may submit thousands of jobs in a second.
const REMEMBERED_FOR: Duration = Duration::from_secs(5);

type Names = Arc<[String]>;

#[derive(Default)]
pub struct UnixGroups(Mutex<BTreeMap<String, (Instant, Names)>>);

impl UnixGroups {
    fn of(&self, user: &str) -> nix::Result<Names> {
        if let Some((_, names)) =
            self.0.lock().get(user).filter(|(at, _)| at.elapsed() < REMEMBERED_FOR)
        {
            return Ok(names.clone());
        }
        let mut names = Vec::new();
        if let (Some(known), Ok(name)) = (User::from_name(user)?, CString::new(user)) {
            for id in getgrouplist(&name, known.gid)? {
                names.extend(Group::from_gid(id)?.map(|group| group.name));
            }
        }
        let names = Names::from(names);
        self.0.lock().insert(user.into(), (Instant::now(), names.clone()));
        Ok(names)
    }
}

impl Shared {
    pub fn affiliation_of(&self, Actor { user, admin }: &Actor) -> Result<Affiliation, Fault> {
        let live = self.live.read();
        let accounts = &live.state.allocations().accounts;
        let mut affiliation =
            Affiliation { is_admin: *admin && !accounts.is_empty(), unix_groups: Vec::new() };
        if accounts.unix_groups().next().is_none() {
            return Ok(affiliation);
        }
        drop(live);
        let own = self.unix_groups.of(user).map_err(|error| {
            FaultKind::Again
                .because(format!("the controller cannot look up the groups of {user}: {error}"))
        })?;
        let live = self.live.read();
        let is_member =
            |name: &&String| live.state.allocations().accounts.unix_groups().any(|it| it == *name);
        affiliation.unix_groups.extend(own.iter().filter(is_member).cloned());
        Ok(affiliation)
    }
}
