//! A job's `--require`, whose values may be a list of thousands of hosts.

use serde::{Deserialize, Serialize};

use crate::{NameList, hostlist};

/// The most bytes of a list of hosts that a pending reason quotes.
const QUOTED_BYTES: usize = 256;

/// A condition on a host's labels. The label `host` is always the host's name, and its values may
/// be groups and prefixes too.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub label: String,
    /// The label must have one of these values.
    pub values: NameList,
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
    pub fn list_bytes(&self) -> usize {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Invalid;
    use crate::job::{JobOption, Options, parse_option};

    fn parse(text: &str) -> Result<Requirement, Invalid> {
        match parse_option("require", Some(text.as_bytes()))? {
            JobOption::Require(requirement) => Ok(*requirement),
            other => panic!("{other:?} is no requirement"),
        }
    }

    #[test]
    fn exclusions_in_one_list_add_up_and_a_later_list_replaces_them() {
        let list = |texts: &[&str]| {
            let mut options = Options::default();
            for text in texts {
                options.add(JobOption::Require(parse(text).unwrap().into())).unwrap();
            }
            options
        };
        let shown =
            |options: &Options| Vec::from_iter(options.requirements().map(|it| it.to_string()));
        let mut options = list(&["host!=a,b", "rack!=1", "host=c", "host!=b,d"]);
        assert_eq!(shown(&options), ["rack!=1", "host=c", "host!=a,b,d"]);
        options.amend(&list(&["host!=e"]));
        assert_eq!(shown(&options), ["rack!=1", "host=c", "host!=e"]);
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
}
