//! An ordered map for keys that mostly arrive in order, as jobs' ids do. A B-tree would leave its
//! nodes half empty, and a queue of a million would pay for that.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};

const CHUNK: usize = 64;

/// Sorted chunks, none of them empty, each under a key that is no higher than its first.
pub struct DenseMap<K, V>(BTreeMap<K, Vec<(K, V)>>);

impl<K, V> Default for DenseMap<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

fn search<K: Ord, V>(chunk: &[(K, V)], key: &K) -> Result<usize, usize> {
    chunk.binary_search_by(|(other, _)| other.cmp(key))
}

impl<K: Ord + Copy, V> DenseMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        let last = self.0.last_key_value().filter(|(floor, _)| *floor <= key);
        let (_, chunk) = last.or_else(|| self.0.range(..=key).next_back())?;
        search(chunk, key).ok().map(|position| &chunk[position].1)
    }

    pub fn insert(&mut self, key: K, value: V) {
        if let Some(mut last) = self.0.last_entry()
            && last.get().len() < CHUNK
            && last.get().last().is_some_and(|(highest, _)| *highest < key)
        {
            last.get_mut().push((key, value));
            return;
        }
        let (floor, new) = match self.0.range_mut(..=key).next_back() {
            None => (key, vec![(key, value)]),
            Some((_, chunk)) => match search(chunk, &key) {
                Ok(position) => {
                    chunk[position].1 = value;
                    return;
                }
                Err(position) if chunk.len() < CHUNK => {
                    chunk.insert(position, (key, value));
                    return;
                }
                Err(position) => {
                    let rest = chunk.drain(position..);
                    (key, std::iter::once((key, value)).chain(rest).collect())
                }
            },
        };
        self.0.insert(floor, new);
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (&floor, chunk) = self.0.range_mut(..=key).next_back()?;
        let (_, value) = chunk.remove(search(chunk, key).ok()?);
        if chunk.is_empty() {
            self.0.remove(&floor);
        } else if chunk.len() * 4 <= chunk.capacity() {
            chunk.shrink_to_fit();
        }
        Some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.0.values().flatten()
    }

    /// The entries whose keys are higher than `key`.
    pub fn after(&self, key: K) -> impl Iterator<Item = &(K, V)> {
        let own = self.0.range(..=key).next_back().map_or(&[][..], |(_, chunk)| chunk);
        let later = (Bound::Excluded(key), Bound::Unbounded);
        let first = own.partition_point(|(other, _)| !later.contains(other));
        own[first..].iter().chain(self.0.range(later).flat_map(|(_, chunk)| chunk))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_behaves_like_a_btree(steps in prop::collection::vec((0..400u16, 0..4u8), 0..1500)) {
            let (mut dense, mut model) = (DenseMap::default(), BTreeMap::new());
            for (value, (key, die)) in steps.into_iter().enumerate() {
                if die == 0 {
                    assert_eq!(dense.remove(&key), model.remove(&key));
                } else {
                    dense.insert(key, value);
                    model.insert(key, value);
                }
                assert_eq!(dense.get(&(key + 1)), model.get(&(key + 1)));
                let next = model.range(key + 1..).map(|(key, value)| (*key, *value)).take(3);
                assert!(dense.after(key).copied().take(3).eq(next));
            }
            assert!(dense.iter().copied().eq(model));
        }
    }
}
