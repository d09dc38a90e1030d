//! The elements of an array whose request differs from their job's. Each element may have been updated
//! by itself, so no operation on one element looks at all the variants.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use xce_model::job::{JobSpec, Options};
use xce_model::units::Size;
use xce_model::{IndexSet, Timestamp};
use xce_protocol::codec;

use crate::state::digest::Digest;

/// With this many variants in use, a retry no longer gets a variant just to avoid or keep hosts.
const MOST_FOR_AVOIDING: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct JobVariant {
    pub overrides: Options,
    pub avoid: Option<String>,
    pub elements: IndexSet,
    /// See [`xce_model::shape::Shape::former_hosts`].
    pub former_hosts: Option<Vec<String>>,
}

impl JobVariant {
    fn request_digest(&self) -> Digest {
        Digest::of(&(&self.overrides, &self.avoid, &self.former_hosts))
    }
}

/// A job's variants, numbered from 1. Variant 0 is all its other elements.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(transparent)]
pub struct Variants {
    /// Numbers are demand ids, so a variant without elements stays until another takes its place.
    all: Vec<JobVariant>,
    /// The index exists once there are variants.
    #[serde(skip)]
    index: Option<Box<Index>>,
}

#[derive(Debug, Clone, Default)]
struct Index {
    by_element: BTreeMap<u32, u32>,
    elements: IndexSet,
    by_request: BTreeSet<(Digest, u32)>,
    unused: BTreeSet<u32>,
    overrides_bytes: usize,
    /// The variants that elements have joined or left since the job's demands were last published.
    changed: BTreeSet<u32>,
    published: Option<CommonDemand>,
}

/// What the demands of all of a job's variants depend on.
#[derive(Debug, Clone)]
pub struct CommonDemand {
    pub spec: Arc<JobSpec>,
    /// The job's time of submission, level, automatic memory and allowance.
    pub facts: (Timestamp, u16, Size, u64),
}

impl Index {
    fn add(&mut self, number: u32, variant: &JobVariant) {
        self.by_element.extend(variant.elements.iter().map(|index| (index, number)));
        self.elements |= &variant.elements;
        self.by_request.insert((variant.request_digest(), number));
        self.unused.extend(variant.elements.is_empty().then_some(number));
        self.overrides_bytes += codec::encode(&variant.overrides).len();
    }

    fn remove_unused(&mut self, number: u32, variant: &JobVariant) {
        self.by_request.remove(&(variant.request_digest(), number));
        self.unused.remove(&number);
        self.overrides_bytes -= codec::encode(&variant.overrides).len();
    }
}

impl Variants {
    pub fn highest(&self) -> u32 {
        self.all.len() as u32
    }

    pub fn get(&self, number: u32) -> Option<&JobVariant> {
        self.all.get(number.checked_sub(1)? as usize)
    }

    pub fn overrides(&self) -> impl Iterator<Item = &Options> {
        self.all.iter().map(|variant| &variant.overrides)
    }

    pub fn number_of(&self, element: u32) -> u32 {
        self.index.as_ref().and_then(|index| index.by_element.get(&element).copied()).unwrap_or(0)
    }

    /// The elements that are not of variant 0.
    pub fn elements(&self) -> Option<&IndexSet> {
        Some(&self.index.as_ref()?.elements)
    }

    pub fn overrides_bytes(&self) -> usize {
        self.index.as_ref().map_or(0, |index| index.overrides_bytes)
    }

    pub fn edit_overrides(&mut self, edit: impl Fn(&mut Options)) {
        for variant in &mut self.all {
            edit(&mut variant.overrides);
        }
        *self = std::mem::take(&mut self.all).into();
    }

    /// Moves the element to the variant that has the request of `new`, which has no elements.
    pub fn assign(&mut self, element: u32, mut new: JobVariant) {
        self.unassign(element);
        let unused = self.index.as_ref().map_or(0, |index| index.unused.len());
        if self.all.len() - unused >= MOST_FOR_AVOIDING {
            (new.avoid, new.former_hosts) = (None, None);
        }
        if new == JobVariant::default() {
            return;
        }
        let (index, digest) = (self.index.get_or_insert_default(), new.request_digest());
        let same = index.by_request.range((digest, 0)..=(digest, u32::MAX)).next().map(|it| it.1);
        let number = same.unwrap_or_else(|| {
            let number = index.unused.first().copied().unwrap_or(self.all.len() as u32 + 1);
            if let Some(old) = self.all.get(number as usize - 1) {
                index.remove_unused(number, old);
            }
            index.add(number, &new);
            match self.all.get_mut(number as usize - 1) {
                Some(old) => *old = new,
                None => self.all.push(new),
            }
            number
        });
        self.all[number as usize - 1].elements.insert(element);
        index.by_element.insert(element, number);
        index.elements.insert(element);
        index.unused.remove(&number);
        index.changed.insert(number);
    }

    fn unassign(&mut self, element: u32) {
        let Some(index) = &mut self.index else { return };
        let Some(number) = index.by_element.remove(&element) else { return };
        let elements = &mut self.all[number as usize - 1].elements;
        elements.remove(element);
        index.elements.remove(element);
        index.unused.extend(elements.is_empty().then_some(number));
        index.changed.insert(number);
    }

    /// The variants but 0 whose demands may have changed since the last call, given the elements whose
    /// status has.
    pub fn take_changed(&mut self, elements: &IndexSet, common: CommonDemand) -> BTreeSet<u32> {
        let Some(index) = &mut self.index else { return BTreeSet::new() };
        let is_same =
            |old: &CommonDemand| Arc::ptr_eq(&old.spec, &common.spec) && old.facts == common.facts;
        let mut changed = std::mem::take(&mut index.changed);
        match index.published.as_ref().is_some_and(is_same) {
            true => {
                changed.extend((elements & &index.elements).iter().map(|it| index.by_element[&it]))
            }
            false => changed.extend(1..=self.all.len() as u32),
        }
        index.published = Some(common);
        changed
    }
}

impl From<Vec<JobVariant>> for Variants {
    fn from(all: Vec<JobVariant>) -> Self {
        let mut index = None::<Box<Index>>;
        for (number, variant) in (1..).zip(&all) {
            index.get_or_insert_default().add(number, variant);
        }
        Self { all, index }
    }
}

impl PartialEq for Variants {
    fn eq(&self, other: &Self) -> bool {
        self.all == other.all
    }
}

impl<'de> Deserialize<'de> for Variants {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::deserialize(from).map(Self::from)
    }
}
