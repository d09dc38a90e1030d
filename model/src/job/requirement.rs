//! A job's `--require`, whose values may be a list of thousands of hosts.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::cluster::GroupConf;
use crate::hostlist;

/// The most bytes of a list of hosts that a pending reason quotes.
const QUOTED_BYTES: usize = 256;

/// A condition on a host's labels. The label `host` is always the host's name, and its values may
/// be groups and prefixes too.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub label: String,
    /// The label must have one of these values.
    pub values: LabelValues,
    /// Inverts the condition, so that the label must have none of the values.
    pub negated: bool,
}

impl Requirement {
    pub const HOST_LABEL: &str = "host";

    /// The labels of which one must have a wanted value. They are written with `|` between them.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.label.split('|')
    }

    pub fn is_met_among<'a>(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
        let mut values = self.labels().filter_map(value_of);
        values.any(|value| self.values.has(value)) != self.negated
    }

    pub fn is_on_hosts(&self) -> bool {
        self.label == Self::HOST_LABEL
    }

    /// The requirement for a pending reason, which each row of a listing may repeat. A long list of
    /// hosts is written with ranges, and cut short if it is still long.
    pub fn abridged(&self) -> String {
        if !self.is_on_hosts() || self.list_bytes() <= QUOTED_BYTES {
            return self.to_string();
        }
        let mut hosts = hostlist::compress(&self.values[..]);
        if hosts.len() > QUOTED_BYTES {
            hosts.truncate(hosts.floor_char_boundary(QUOTED_BYTES));
            hosts.push_str("...");
        }
        format!("{}{}{hosts}", self.label, self.operator())
    }

    /// The length of the values, with a comma between each two.
    pub(super) fn list_bytes(&self) -> usize {
        self.values.iter().map(|value| value.len() + 1).sum::<usize>().saturating_sub(1)
    }

    fn operator(&self) -> &'static str {
        if self.negated { "!=" } else { "=" }
    }
}

impl std::fmt::Display for Requirement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}{}{}", self.label, self.operator(), self.values.join(","))
    }
}

/// A requirement's values, in the order in which they were given. They are stored and sent as a plain
/// list. Copies share the values, since a scheduler copies shapes often.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LabelValues(Arc<IndexedValues>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct IndexedValues {
    given: Vec<String>,
    /// The positions in `given`, in the order of their values.
    sorted: Vec<u32>,
    has_patterns: bool,
}

impl LabelValues {
    pub fn has(&self, value: &str) -> bool {
        self.has_joined(value, "")
    }

    /// Whether one of the values is `start` followed by `end`.
    fn has_joined(&self, start: &str, end: &str) -> bool {
        let IndexedValues { given, sorted, .. } = &*self.0;
        let wanted = || start.bytes().chain(end.bytes());
        sorted.binary_search_by(|&position| given[position as usize].bytes().cmp(wanted())).is_ok()
    }

    /// Whether the values have the host's name, a prefix of that name, or one of the host's groups.
    pub fn lists_host(&self, host: &str, groups: &[GroupConf]) -> bool {
        let has_prefix = || {
            let mut prefixes = (0..=host.len()).filter_map(|length| host.get(..length));
            prefixes.any(|prefix| self.has_joined(prefix, "*"))
        };
        let has_group =
            || groups.iter().any(|group| self.has_joined("@", &group.name) && group.contains(host));
        self.has(host) || (self.0.has_patterns && (has_prefix() || has_group()))
    }
}

impl From<Vec<String>> for LabelValues {
    fn from(given: Vec<String>) -> Self {
        let mut sorted = Vec::from_iter(0..given.len() as u32);
        sorted.sort_by_key(|&position| &given[position as usize]);
        let has_patterns = given.iter().any(|value| hostlist::is_pattern(value));
        Self(Arc::new(IndexedValues { given, sorted, has_patterns }))
    }
}

impl std::ops::Deref for LabelValues {
    type Target = [String];

    fn deref(&self) -> &[String] {
        &self.0.given
    }
}

impl Ord for LabelValues {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) {
            Ordering::Equal
        } else {
            self.0.given.cmp(&other.0.given)
        }
    }
}

impl PartialOrd for LabelValues {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Serialize for LabelValues {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.given.serialize(to)
    }
}

impl<'de> Deserialize<'de> for LabelValues {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::<String>::deserialize(from).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Invalid;
    use crate::job::{JobOption, parse_option};

    fn parse(text: &str) -> Result<Requirement, Invalid> {
        match parse_option("require", Some(text.as_bytes()))? {
            JobOption::Require(requirement) => Ok(*requirement),
            other => panic!("{other:?} is no requirement"),
        }
    }

    #[test]
    fn a_list_may_have_thousands_of_hosts_up_to_its_limit() {
        let excluded = parse("host!=n[0001-9999]").unwrap();
        assert_eq!(excluded.abridged(), "host!=n[0001-9999]");
        assert!(parse("host=n[00001-50000]").unwrap_err().0.contains("limit of 256K"));
        assert!(parse(&format!("rack={}", "r,".repeat(3000))).is_err());

        let scattered = parse("host=r[1-999]n").unwrap().abridged();
        assert!(scattered.len() < 2 * QUOTED_BYTES && scattered.ends_with("..."), "{scattered}");
    }

    #[test]
    fn a_host_is_found_by_its_name_a_prefix_or_a_group() {
        let group = |name: &str, member: &str| GroupConf {
            name: name.into(),
            members: vec![member.into()],
        };
        let groups = [group("east", "e*"), group("west", "w1")];
        let values = parse("host=z9,n[8-1000],gpu*,@east").unwrap().values;
        assert_eq!(values[0], "z9");
        for host in ["z9", "n8", "n99", "n1000", "gpu", "gpu7", "e1"] {
            assert!(values.lists_host(host, &groups), "{host}");
        }
        for host in ["z", "n7", "n1001", "gp", "w1"] {
            assert!(!values.lists_host(host, &groups), "{host}");
        }
        assert!(parse("host=*").unwrap().values.lists_host("any", &[]));
    }
}
