//! A list of names that may be thousands long, such as the hosts of a queue.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cluster::GroupConf;
use crate::hostlist;

/// Names, prefixes with `*` and `@groups`, in the order in which they were given, with an index for
/// searching them. They are stored and sent as a plain list. Copies share the entries, since a
/// scheduler copies shapes often.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct NameList(Arc<IndexedEntries>);

#[derive(Default, PartialEq, Eq, Hash)]
struct IndexedEntries {
    given: Vec<String>,
    /// The positions in `given`, in the order of their entries.
    sorted: Vec<u32>,
    has_patterns: bool,
}

impl NameList {
    /// Whether one of the entries is exactly this text.
    pub fn has(&self, text: &str) -> bool {
        self.search(|entry| entry.cmp(text))
    }

    /// Whether the list has the name, a prefix of the name, or one of the name's groups.
    pub fn includes(&self, name: &str, groups: &[GroupConf]) -> bool {
        let has_prefix = || {
            let mut prefixes = (0..=name.len()).filter_map(|length| name.get(..length));
            prefixes.any(|prefix| self.has_joined(prefix, "*"))
        };
        let has_group =
            || groups.iter().any(|group| self.has_joined("@", &group.name) && group.contains(name));
        self.has(name) || (self.0.has_patterns && (has_prefix() || has_group()))
    }

    /// Whether one of the entries is `start` followed by `end`.
    fn has_joined(&self, start: &str, end: &str) -> bool {
        self.search(|entry| entry.bytes().cmp(start.bytes().chain(end.bytes())))
    }

    fn search(&self, compare: impl Fn(&str) -> Ordering) -> bool {
        let IndexedEntries { given, sorted, .. } = &*self.0;
        sorted.binary_search_by(|&position| compare(&given[position as usize])).is_ok()
    }
}

impl From<Vec<String>> for NameList {
    fn from(given: Vec<String>) -> Self {
        let mut sorted = Vec::from_iter(0..given.len() as u32);
        sorted.sort_by_key(|&position| &given[position as usize]);
        let has_patterns = given.iter().any(|entry| hostlist::is_pattern(entry));
        Self(Arc::new(IndexedEntries { given, sorted, has_patterns }))
    }
}

impl std::ops::Deref for NameList {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0.given
    }
}

impl std::fmt::Debug for NameList {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.given.fmt(f)
    }
}

impl Ord for NameList {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            Ordering::Equal
        } else {
            self.0.given.cmp(&other.0.given)
        }
    }
}

impl PartialOrd for NameList {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Serialize for NameList {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.given.serialize(to)
    }
}

impl<'de> Deserialize<'de> for NameList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::<String>::deserialize(from).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(text: &str) -> NameList {
        hostlist::expand(text).unwrap().into()
    }

    #[test]
    fn a_host_is_found_by_its_name_a_prefix_or_a_group() {
        let group = |name: &str, members| GroupConf { name: name.into(), members: list(members) };
        let groups = [group("east", "e*,x[1-500]"), group("west", "w1")];
        let hosts = list("z9,n[8-1000],gpu*,@east");
        assert_eq!(hosts[0], "z9");
        for host in ["z9", "n8", "n99", "n1000", "gpu", "gpu7", "e1", "x77"] {
            assert!(hosts.includes(host, &groups), "{host}");
        }
        for host in ["z", "n7", "n1001", "gp", "w1", "x501"] {
            assert!(!hosts.includes(host, &groups), "{host}");
        }
        assert!(list("*").includes("any", &[]));
        assert!(!NameList::default().includes("any", &groups));
    }
}
