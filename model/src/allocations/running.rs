//! Counts of running elements, for the queues' running limits.

use std::collections::BTreeMap;

use crate::AttemptId;
use crate::cluster::ClusterConf;
use crate::scheduler_interface::Allocation;
use crate::shape::Shape;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Running {
    queues: BTreeMap<String, InQueue>,
    /// The number of members that each parallel job has.
    members: BTreeMap<AttemptId, u32>,
}

#[derive(Debug, Clone, Default, PartialEq)]
struct InQueue {
    total: u32,
    by_user: BTreeMap<String, u32>,
}

/// The running limit that leaves a shape the least room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limit<'a> {
    pub scope: Scope<'a>,
    pub most: u32,
    pub running: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope<'a> {
    Queue,
    User,
    Group(&'a str),
}

impl Limit<'_> {
    pub fn room(&self) -> u32 {
        self.most.saturating_sub(self.running)
    }
}

impl Running {
    /// Counts an allocation in (1) or out (-1). A parallel job counts once, from its first member's
    /// allocation to its last member's release.
    pub fn count(&mut self, Allocation { attempt, shape, .. }: &Allocation, change: i32) {
        if attempt.is_member() {
            let members = self.members.entry(attempt.whole()).or_default();
            let before = std::mem::replace(members, members.saturating_add_signed(change));
            if *members == 0 {
                self.members.remove(&attempt.whole());
            } else if before > 0 {
                return;
            }
        }
        let queue = entry(&mut self.queues, &shape.queue);
        queue.total = queue.total.saturating_add_signed(change);
        let user = entry(&mut queue.by_user, &shape.user);
        *user = user.saturating_add_signed(change);
    }

    pub fn tightest<'a>(&self, conf: &'a ClusterConf, shape: &Shape) -> Option<Limit<'a>> {
        let queue = conf.queue(&shape.queue)?;
        let counts = self.queues.get(&shape.queue);
        let of_users = |counted: &dyn Fn(&str) -> bool| {
            let users = counts.into_iter().flat_map(|counts| &counts.by_user);
            users.filter(|(user, _)| counted(user)).map(|(_, running)| running).sum()
        };
        let in_all = queue.max_running.map(|most| Limit {
            scope: Scope::Queue,
            most,
            running: counts.map_or(0, |counts| counts.total),
        });
        let for_user = queue.max_running_per_user.map(|most| {
            let running = counts.and_then(|counts| counts.by_user.get(&shape.user));
            Limit { scope: Scope::User, most, running: running.copied().unwrap_or(0) }
        });
        let for_groups = queue.max_running_per_group.into_iter().flat_map(|most| {
            let groups = conf.user_groups.iter().filter(|group| group.contains(&shape.user));
            groups.map(move |group| {
                let running = of_users(&|user| group.contains(user));
                Limit { scope: Scope::Group(&group.name), most, running }
            })
        });
        in_all.into_iter().chain(for_user).chain(for_groups).min_by_key(Limit::room)
    }
}

/// Like `entry().or_default()`, without copying a key that is already there.
fn entry<'a, V: Default>(map: &'a mut BTreeMap<String, V>, key: &str) -> &'a mut V {
    if !map.contains_key(key) {
        map.insert(key.into(), V::default());
    }
    map.get_mut(key).expect("it was just inserted")
}
