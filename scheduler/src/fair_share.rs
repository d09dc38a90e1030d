//! The tree that fair share follows. Its inner nodes are the accounts, and the user groups that have a share.
//! Its leaves are users, one for each account that they charge.
//!
//! Of two siblings, the one that has used less for its share goes first, with everything below it.

use std::collections::BTreeMap;
use std::time::Duration;

use xce_model::account::{AccountId, Standing};
use xce_model::allocations::{Allocations, HostId};
use xce_model::scheduler_interface::{Allocation, UserUsage};
use xce_model::shape::Shape;
use xce_model::units::Hours;
use xce_model::{AttemptId, Timestamp};

use crate::usage::{Users, decay};

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// A job is charged for this long as soon as it is placed, so that equals take turns within one pass.
const STARTING_CHARGE: Duration = Duration::from_secs(1);
/// Weights are counted in whole parts of this size, so that their sums return to exactly zero.
const PARTS: f64 = 1e6;

#[derive(Default)]
pub struct ShareTree {
    /// The root, the accounts and the groups in the order of the settings, and then the leaves.
    nodes: Vec<Node>,
    leaves: BTreeMap<String, Vec<(Option<AccountId>, NodeId)>>,
    running: BTreeMap<AttemptId, Running>,
    half_life: Duration,
    /// Without accounts or a queue with fair share, no use is counted.
    is_needed: bool,
}

#[derive(Default)]
struct Node {
    /// Such as "account vision".
    title: String,
    parent: NodeId,
    share: f64,
    /// The weighted seconds of the ended attempts, as they counted at `past_at`.
    past: f64,
    past_at: Timestamp,
    /// The weight of the running attempts, and the sum of each one's weight times its start.
    weight: i128,
    starts: i128,
}

#[derive(Clone, Copy)]
struct Running {
    leaf: NodeId,
    weight: i128,
    since: Timestamp,
}

/// Why one job goes before another, which waits: the first's branch of the tree has used less.
#[derive(Debug, Clone, PartialEq)]
pub struct Precedence {
    /// Each branch's title and its use for each share, that of the job which goes first coming first.
    pub branches: [(String, Hours); 2],
}

fn account_node(id: AccountId) -> NodeId {
    id + 1
}

impl ShareTree {
    pub fn new(allocations: &Allocations, users: &Users) -> Self {
        let conf = &allocations.conf;
        let mut tree = Self {
            nodes: vec![Node::default()],
            half_life: conf.fair_share.half_life.0,
            is_needed: !conf.accounts.is_empty()
                || conf.queues.iter().any(|queue| queue.fair_share),
            ..Self::default()
        };
        for (id, account) in conf.accounts.iter().enumerate() {
            let parent = allocations.accounts.parent(id).map_or(ROOT, account_node);
            tree.add_node(format!("account {}", account.name), parent, account.share());
        }
        for group in &conf.user_groups {
            let share = conf.fair_share.shares.get(&format!("@{}", group.name));
            tree.add_node(format!("group {}", group.name), ROOT, share.copied().unwrap_or(0));
        }
        for (user, usage) in users.usages() {
            tree.count_past(allocations, (user, usage), 1.0);
        }
        for (id, host) in allocations.hosts.iter().enumerate() {
            for allocation in host.allocations.values() {
                tree.allocate(allocations, id, allocation);
            }
        }
        tree
    }

    fn add_node(&mut self, title: String, parent: NodeId, share: u32) -> NodeId {
        self.nodes.push(Node { title, parent, share: share.into(), ..Node::default() });
        self.nodes.len() - 1
    }

    pub fn parent(&self, node: NodeId) -> NodeId {
        self.nodes[node].parent
    }

    fn find_leaf(&self, user: &str, account: Option<AccountId>) -> Option<NodeId> {
        self.leaves.get(user)?.iter().find(|(own, _)| *own == account).map(|(_, leaf)| *leaf)
    }

    /// Without an account, a user is below their first group that has a share, or else the root.
    pub fn leaf(
        &mut self,
        allocations: &Allocations,
        user: &str,
        account: Option<AccountId>,
    ) -> NodeId {
        if let Some(leaf) = self.find_leaf(user, account) {
            return leaf;
        }
        let conf = &allocations.conf;
        let mut groups = (account_node(conf.accounts.len())..).zip(&conf.user_groups);
        let group =
            groups.find(|(node, group)| self.nodes[*node].share > 0.0 && group.contains(user));
        let parent = account.map(account_node).or(group.map(|(node, _)| node));
        let share = conf.fair_share.shares.get(user).copied().unwrap_or(1);
        let leaf = self.add_node(format!("user {user}"), parent.unwrap_or(ROOT), share);
        self.leaves.entry(user.into()).or_default().push((account, leaf));
        leaf
    }

    fn update_path(&mut self, mut id: NodeId, update: impl Fn(&mut Node)) {
        while id != ROOT {
            update(&mut self.nodes[id]);
            id = self.nodes[id].parent;
        }
    }

    /// Counts a user's ended attempts in, or with a `sign` of -1 out again.
    pub fn count_past(
        &mut self,
        allocations: &Allocations,
        (user, usage): (&str, &UserUsage),
        sign: f64,
    ) {
        if !self.is_needed {
            return;
        }
        let in_accounts = usage
            .by_account
            .iter()
            .map(|(name, seconds)| (allocations.accounts.id(name.as_str().into()), *seconds));
        for (account, seconds) in
            in_accounts.chain([(None, usage.cpu_seconds)]).filter(|(_, seconds)| *seconds > 0.0)
        {
            let (leaf, half_life) = (self.leaf(allocations, user, account), self.half_life);
            self.update_path(leaf, |node| {
                let at = node.past_at.max(usage.at);
                let change = sign * seconds * decay(usage.at, at, half_life);
                (node.past, node.past_at) =
                    (node.past * decay(node.past_at, at, half_life) + change, at);
            });
        }
    }

    /// Counts an allocation in place of any earlier one of its attempt.
    pub fn allocate(&mut self, allocations: &Allocations, host: HostId, allocation: &Allocation) {
        if !self.is_needed {
            return;
        }
        self.release(allocation.attempt);
        let shape = &allocation.shape;
        let leaf = self.leaf(allocations, &shape.user, shape.account_in(&allocations.accounts));
        let weight =
            (allocations.weight_of(&allocations.holding_of(host, allocation)) * PARTS) as i128;
        let running = Running { leaf, weight, since: allocation.since };
        self.count_running(running);
        self.running.insert(allocation.attempt, running);
    }

    pub fn release(&mut self, attempt: AttemptId) {
        if let Some(running) = self.running.remove(&attempt) {
            self.count_running(Running { weight: -running.weight, ..running });
        }
    }

    fn count_running(&mut self, Running { leaf, weight, since }: Running) {
        self.update_path(leaf, |node| {
            node.weight += weight;
            node.starts += weight * i128::from(since.0);
        });
    }

    /// The weighted seconds that count against a node now.
    fn usage(&self, id: NodeId, now: Timestamp) -> f64 {
        let node = &self.nodes[id];
        let running_micros = node.weight * i128::from((now + STARTING_CHARGE).0) - node.starts;
        node.past.max(0.0) * decay(node.past_at, now, self.half_life)
            + running_micros.max(0) as f64 / PARTS / 1e6
    }

    /// A node's use for each of its shares. The lowest among siblings goes first.
    pub fn use_per_share(&self, id: NodeId, now: Timestamp) -> f64 {
        self.usage(id, now) / self.nodes[id].share
    }

    /// Each account's standing among the accounts that have the same parent.
    pub fn standings(&self, accounts: usize, now: Timestamp) -> Vec<Standing> {
        let nodes = || (0..accounts).map(account_node);
        let mut sums = vec![Standing::default(); account_node(accounts)];
        for id in nodes() {
            let sum = &mut sums[self.parent(id)];
            sum.share += self.nodes[id].share;
            sum.usage += self.usage(id, now);
        }
        let standing = |id| {
            let Standing { share, usage } = sums[self.parent(id)];
            Standing {
                share: self.nodes[id].share / share,
                usage: self.usage(id, now) / usage.max(f64::MIN_POSITIVE),
            }
        };
        nodes().map(standing).collect()
    }

    /// Where the two jobs' ways through the tree part, if the first one's has used less there.
    pub fn precedence(
        &self,
        allocations: &Allocations,
        shapes: [&Shape; 2],
        now: Timestamp,
    ) -> Option<Precedence> {
        let [first, second] = shapes.map(|shape| {
            let leaf = self.find_leaf(&shape.user, shape.account_in(&allocations.accounts));
            Vec::from_iter(std::iter::successors(leaf, |&id| {
                Some(self.parent(id)).filter(|&parent| parent != ROOT)
            }))
        });
        let (first, second) = first
            .into_iter()
            .rev()
            .zip(second.into_iter().rev())
            .find(|(one, other)| one != other)?;
        let branches = [first, second].map(|id| {
            let used = Duration::try_from_secs_f64(self.use_per_share(id, now)).unwrap_or_default();
            (self.nodes[id].title.clone(), Hours(used))
        });
        (branches[0].1 < branches[1].1).then_some(Precedence { branches })
    }
}
