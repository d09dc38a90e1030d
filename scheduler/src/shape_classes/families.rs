//! The index of the classes that wait for hosts. Classes that differ only in their priority and their
//! [`Needs`] form a *family*, which hangs from a leaf of its queue's tree of fair share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xce_model::allocations::Allocations;
use xce_model::shape::Shape;

use super::tree::{Bounds, Needs, Tree};
use super::{Class, ClassId, Classes};
use crate::fair_share::{NodeId, ROOT, ShareTree};
use crate::usage::UserId;

pub type FamilyId = usize;

pub struct Family {
    /// What the classes have in common, with the least possible needs.
    pub shape: Arc<Shape>,
    pub user: UserId,
    /// The position of the family's queue in the settings.
    pub queue: usize,
    /// The node of fair share from which the family hangs.
    pub parent: NodeId,
    /// The listed classes.
    pub tree: Tree,
    /// The family is in its queue's order. It is left out while none of its classes is listed, or while
    /// one limit keeps all of them from starting.
    pub is_listed: bool,
    /// The classes that follow the family fit on no host whose stamp is this or lower.
    pub checked: u64,
    classes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Child {
    Node(NodeId),
    Family(FamilyId),
}

/// The part of one queue's tree of fair share that leads to listed families. Without fair share they all
/// hang from the root.
pub type Branches = BTreeMap<NodeId, BTreeSet<Child>>;

impl Classes {
    pub fn children(&self, queue: usize, node: NodeId) -> impl Iterator<Item = Child> {
        self.branches[queue].get(&node).into_iter().flatten().copied()
    }

    /// The class is known to fit on no host whose stamp is this or lower. See [`crate::host_index`].
    pub fn checked(&self, id: ClassId) -> u64 {
        let class = &self.all[id];
        let family = class.family.filter(|_| class.follows_family);
        family.map_or(class.checked, |family| class.checked.max(self.families[family].checked))
    }

    /// Records how far the class has been checked. If that is up to the `latest` stamp, it then follows
    /// its family, and gets a turn only when a search of the family's tree finds it.
    pub fn set_checked(&mut self, id: ClassId, checked: u64, latest: Option<u64>) {
        let class = &mut self.all[id];
        let follows = class.is_listed && Some(checked) == latest;
        class.checked = checked;
        if std::mem::replace(&mut class.follows_family, follows) != follows {
            self.update_bounds(id);
        }
    }

    pub(super) fn join_family(
        &mut self,
        id: ClassId,
        allocations: &Allocations,
        shares: &mut ShareTree,
    ) {
        let Class { shape, user, queue: Some(queue), .. } = &self.all[id] else { return };
        let common = Arc::new(Shape { priority: 0, ..Needs::NONE.put_into(shape) });
        let family = *self.by_family_shape.entry(common.clone()).or_insert_with(|| {
            let parent = match allocations.conf.queues[*queue].fair_share {
                true => {
                    shares.leaf(allocations, &shape.user, shape.account_in(&allocations.accounts))
                }
                false => ROOT,
            };
            self.families.insert(Family {
                shape: common,
                user: *user,
                queue: *queue,
                parent,
                tree: Tree::default(),
                is_listed: false,
                checked: 0,
                classes: 0,
            })
        });
        self.families[family].classes += 1;
        self.all[id].family = Some(family);
    }

    pub(super) fn leave_family(&mut self, id: ClassId, shares: &ShareTree) {
        self.unlist(id, shares);
        let Some(family) = self.all[id].family.take() else { return };
        self.families[family].classes -= 1;
        if self.families[family].classes == 0 {
            self.by_family_shape.remove(&self.families.remove(family).shape);
        }
    }

    /// Enters the class, and with it its family, in its queue's order.
    pub(super) fn list(&mut self, id: ClassId, shares: &ShareTree) {
        let class = &mut self.all[id];
        let Some(family) = class.family.filter(|_| !class.is_unschedulable) else { return };
        if !std::mem::replace(&mut class.is_listed, true) {
            self.update_bounds(id);
        }
        let Family { queue, parent, is_listed, .. } = &mut self.families[family];
        let (mut child, mut node) = (Child::Family(family), *parent);
        *is_listed = true;
        while self.branches[*queue].entry(node).or_default().insert(child) && node != ROOT {
            (child, node) = (Child::Node(node), shares.parent(node));
        }
    }

    pub(super) fn unlist(&mut self, id: ClassId, shares: &ShareTree) {
        let (checked, class) = (self.checked(id), &mut self.all[id]);
        let Some(family) = class.family.filter(|_| class.is_listed) else { return };
        (class.is_listed, class.checked, class.follows_family) = (false, checked, false);
        self.families[family].tree.remove(class.key);
        if self.families[family].tree.root().is_none() {
            self.unlist_family(family, shares);
        }
    }

    /// Takes the family out of its queue's order, until one of its classes is listed again.
    pub fn unlist_family(&mut self, id: FamilyId, shares: &ShareTree) {
        let family = &mut self.families[id];
        family.is_listed = false;
        let (mut child, mut node) = (Child::Family(id), family.parent);
        while let Some(children) = self.branches[family.queue].get_mut(&node)
            && children.remove(&child)
            && children.is_empty()
            && node != ROOT
        {
            (child, node) = (Child::Node(node), shares.parent(node));
        }
    }

    /// Brings the class's entry in its family's tree up to date.
    pub(super) fn update_bounds(&mut self, id: ClassId) {
        let class = &self.all[id];
        let Some(family) = class.family.filter(|_| class.is_listed) else { return };
        let (oldest, head) = class.head;
        let bounds = Bounds {
            least: Needs::of(&class.shape),
            rank: class.fixed_rank.of_demand(oldest),
            oldest,
            submitted_at: head.submitted_at,
            has_unchecked: !class.follows_family,
        };
        self.families[family].tree.insert(class.key, id, bounds);
    }
}
