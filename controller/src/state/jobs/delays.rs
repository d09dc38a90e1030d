//! The elements of one job that sit out a delay before a retry.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Deserializer, Serialize};
use xce_model::{IndexSet, Timestamp};

/// Only the order of the ends is stored, and the other fields are indexes of that.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Delays {
    by_end: BTreeSet<(Timestamp, u32)>,
    #[serde(skip)]
    by_element: BTreeMap<u32, Timestamp>,
    #[serde(skip)]
    elements: IndexSet,
}

impl Delays {
    pub fn elements(&self) -> &IndexSet {
        &self.elements
    }

    pub fn end_of(&self, index: u32) -> Option<Timestamp> {
        self.by_element.get(&index).copied()
    }

    pub fn next_end(&self) -> Option<Timestamp> {
        self.by_end.first().map(|(end, _)| *end)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Timestamp, u32)> {
        self.by_end.iter().copied()
    }

    /// Delays the element until `end` at least.
    pub fn insert(&mut self, index: u32, end: Timestamp) {
        let end = self.remove(index).map_or(end, |earlier| earlier.max(end));
        self.by_end.insert((end, index));
        self.by_element.insert(index, end);
        self.elements.insert(index);
    }

    fn remove(&mut self, index: u32) -> Option<Timestamp> {
        let end = self.by_element.remove(&index)?;
        self.by_end.remove(&(end, index));
        self.elements.remove(index);
        Some(end)
    }

    pub fn remove_all(&mut self, indexes: &IndexSet) {
        for index in indexes & &self.elements {
            self.remove(index);
        }
    }

    /// Forgets the delays that are over.
    pub fn expire(&mut self, now: Timestamp) {
        while let Some(&(end, index)) = self.by_end.first()
            && end <= now
        {
            self.remove(index);
        }
    }
}

impl FromIterator<(Timestamp, u32)> for Delays {
    fn from_iter<T: IntoIterator<Item = (Timestamp, u32)>>(all: T) -> Self {
        let mut delays = Self::default();
        for (end, index) in all {
            delays.insert(index, end);
        }
        delays
    }
}

impl<'de> Deserialize<'de> for Delays {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::deserialize(from).map(Self::from_iter)
    }
}
