//! The classes of one family, in a tree whose nodes bound what their classes need and how early they
//! rank. A search skips each subtree whose least needs fit nowhere, and opens the others in the order
//! of their ranks, so it looks at few classes that cannot start.
//!
//! The tree is a crit-bit tree over the Z-order of the needs. Classes with similar needs therefore
//! share a subtree, which keeps the bounds tight, and the tree never needs rebalancing. Nodes are
//! copied on write, so a pass can hold subtrees while it parks classes.

use std::sync::Arc;
use std::time::Duration;

use xce_model::Timestamp;
use xce_model::job::Layout;
use xce_model::resources::ResourceRequest;
use xce_model::scheduler_interface::DemandId;
use xce_model::shape::Shape;
use xce_model::units::Size;

use super::ClassId;
use crate::rank::Rank;

/// The amounts in which the shapes of a family differ. With less of any of them, a shape fits
/// wherever it did before.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Needs {
    /// The CPUs, memory and disk of each task. A task type's own cost is known only at each host.
    pub cpus: u32,
    pub mem: Size,
    disk: Size,
    mem_per_host: Size,
    pub time_limit: Duration,
    /// The least with which the job can start.
    pub tasks: u32,
    pub hosts: u32,
    pub tasks_per_host: u32,
}

impl Needs {
    pub const NONE: Self = Self {
        cpus: 1,
        mem: Size(0),
        disk: Size(0),
        mem_per_host: Size(0),
        time_limit: Duration::ZERO,
        tasks: 1,
        hosts: 1,
        tasks_per_host: 1,
    };

    pub fn of(shape: &Shape) -> Self {
        let (request, layout) = (&shape.request, shape.tasks());
        Self {
            cpus: if shape.task_type.is_some() { 1 } else { request.per_task.cpus },
            mem: request.per_task.mem,
            disk: request.per_task.disk,
            mem_per_host: request.per_host.mem,
            time_limit: shape.time_limit.unwrap_or_default(),
            tasks: layout.least_tasks(),
            hosts: layout.least_hosts().unwrap_or(1),
            tasks_per_host: layout.least_per_host(),
        }
    }

    /// The shape with these needs in place of its own. Asking for all of a host's memory, or for no
    /// time limit, is not a matter of degree, and stays as it is.
    pub fn put_into(self, shape: &Shape) -> Shape {
        let mut shape = shape.clone();
        let ResourceRequest { per_task, per_host, .. } = &mut shape.request;
        (per_task.cpus, per_task.mem, per_task.disk) = (self.cpus, self.mem, self.disk);
        if per_host.mem != ResourceRequest::ALL_MEMORY {
            per_host.mem = self.mem_per_host;
        }
        shape.time_limit = shape.time_limit.and(Some(self.time_limit));
        shape.layout =
            shape.layout.and(Some(Layout::Spread { hosts: self.hosts, tasks: self.tasks }));
        shape
    }

    fn least(self, other: Self) -> Self {
        Self {
            cpus: self.cpus.min(other.cpus),
            mem: self.mem.min(other.mem),
            disk: self.disk.min(other.disk),
            mem_per_host: self.mem_per_host.min(other.mem_per_host),
            time_limit: self.time_limit.min(other.time_limit),
            tasks: self.tasks.min(other.tasks),
            hosts: self.hosts.min(other.hosts),
            tasks_per_host: self.tasks_per_host.min(other.tasks_per_host),
        }
    }

    /// The class's place in the tree: the interleaved bits of its needs, and then its id. Each need
    /// is cut to the top half of a float, which grows as its logarithm does.
    pub fn key(self, class: ClassId) -> Key {
        let needs = [
            self.cpus as f32,
            self.tasks as f32,
            self.mem.0.saturating_add(self.mem_per_host.0) as f32,
            self.time_limit.as_secs_f32(),
            self.hosts as f32,
            self.disk.0 as f32,
        ];
        let bits = (16..32).rev().flat_map(|bit| needs.map(|need| need.to_bits() >> bit & 1));
        Key(bits.fold(0, |key, bit| key << 1 | u128::from(bit)) << 32 | class as u128)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Key(u128);

/// What holds for every class in a subtree. Each field may come from another class.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bounds {
    pub least: Needs,
    /// The first of the classes' [fixed ranks](Rank::fixed).
    pub rank: Rank,
    pub oldest: DemandId,
    pub submitted_at: Timestamp,
    /// Some class may fit on a host that the family as a whole has been checked against.
    pub has_unchecked: bool,
}

impl Bounds {
    fn union(&self, other: &Self) -> Self {
        Self {
            least: self.least.least(other.least),
            rank: self.rank.min(other.rank),
            oldest: self.oldest.min(other.oldest),
            submitted_at: self.submitted_at.min(other.submitted_at),
            has_unchecked: self.has_unchecked || other.has_unchecked,
        }
    }
}

#[derive(Clone)]
pub struct Subtree {
    pub bounds: Bounds,
    pub content: Content,
    /// A key that begins with the bits which all keys in the subtree share.
    key: Key,
}

#[derive(Clone)]
pub enum Content {
    Class(ClassId),
    Halves([Arc<Subtree>; 2]),
}

#[derive(Clone, Default)]
pub struct Tree(Option<Arc<Subtree>>);

impl Tree {
    pub fn root(&self) -> Option<&Arc<Subtree>> {
        self.0.as_ref()
    }

    /// Adds a class, or replaces its bounds.
    pub fn insert(&mut self, key: Key, class: ClassId, bounds: Bounds) {
        let leaf = Arc::new(Subtree { bounds, content: Content::Class(class), key });
        match &mut self.0 {
            Some(root) => root.insert(leaf),
            None => self.0 = Some(leaf),
        }
    }

    pub fn remove(&mut self, key: Key) {
        self.0.take_if(|root| root.is_leaf_of(key));
        if let Some(root) = &mut self.0 {
            root.remove(key);
        }
    }
}

impl Subtree {
    fn is_leaf_of(&self, key: Key) -> bool {
        matches!(self.content, Content::Class(_)) && self.key == key
    }

    /// The half in which the key belongs, unless it belongs outside the subtree.
    fn half_for(&self, key: Key) -> Option<usize> {
        let Content::Halves([one, other]) = &self.content else { return None };
        let shared_bits = |a: Key, b: Key| (a.0 ^ b.0).leading_zeros();
        [one, other]
            .iter()
            .position(|half| shared_bits(half.key, key) > shared_bits(one.key, other.key))
    }

    fn edit_half(self: &mut Arc<Self>, half: usize, edit: impl FnOnce(&mut Arc<Self>)) {
        if let Self { bounds, content: Content::Halves(halves), .. } = Arc::make_mut(self) {
            edit(&mut halves[half]);
            *bounds = halves[0].bounds.union(&halves[1].bounds);
        }
    }

    fn insert(self: &mut Arc<Self>, leaf: Arc<Self>) {
        match self.half_for(leaf.key) {
            Some(half) => self.edit_half(half, |half| half.insert(leaf)),
            None if self.is_leaf_of(leaf.key) => *self = leaf,
            None => {
                let (key, bounds) = (leaf.key, self.bounds.union(&leaf.bounds));
                *self =
                    Arc::new(Self { bounds, content: Content::Halves([self.clone(), leaf]), key });
            }
        }
    }

    fn remove(self: &mut Arc<Self>, key: Key) {
        let (Some(half), Content::Halves(halves)) = (self.half_for(key), &self.content) else {
            return;
        };
        match halves[half].is_leaf_of(key) {
            true => *self = halves[1 - half].clone(),
            false => self.edit_half(half, |half| half.remove(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use xce_model::JobId;
    use xce_model::cluster::QueueConf;

    use super::*;

    /// The subtree's classes, after checking that each node's bounds are those of its classes.
    fn audit(subtree: &Subtree) -> BTreeMap<ClassId, Bounds> {
        let classes = match &subtree.content {
            Content::Class(class) => BTreeMap::from([(*class, subtree.bounds)]),
            Content::Halves(halves) => halves.iter().flat_map(|half| audit(half)).collect(),
        };
        assert_eq!(
            classes.values().copied().reduce(|all, it| all.union(&it)),
            Some(subtree.bounds)
        );
        classes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..ProptestConfig::default() })]

        #[test]
        fn it_holds_what_was_put_in_and_a_copy_never_changes(steps in prop::collection::vec((0..60usize, 0..500u64, 0..3u8), 0..200)) {
            let (mut tree, mut model) = (Tree::default(), BTreeMap::new());
            let classes_of = |tree: &Tree| tree.root().map(|root| audit(root)).unwrap_or_default();
            for (class, job, die) in steps {
                let least = Needs { cpus: 1 + class as u32 % 5, mem: Size(1 << (class % 7)), ..Needs::NONE };
                let oldest = DemandId { job: JobId(job), variant: 0 };
                let rank = Rank::fixed(&QueueConf::default(), &Shape::default(), oldest);
                let bounds = Bounds { least, rank, oldest, submitted_at: Timestamp(job), has_unchecked: die == 1 };
                let (copy, copied) = (tree.clone(), model.clone());
                if die == 0 {
                    tree.remove(least.key(class));
                    model.remove(&class);
                } else {
                    tree.insert(least.key(class), class, bounds);
                    model.insert(class, bounds);
                }
                assert_eq!(classes_of(&tree), model);
                assert_eq!(classes_of(&copy), copied);
            }
        }
    }
}
