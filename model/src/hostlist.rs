//! Lists of hosts such as `n[01-03,7],m2`, which may also have `@groups` and prefixes with `*`.

use std::collections::BTreeSet;

use crate::cluster::{ClusterConf, GroupConf};
use crate::fault::{Fault, FaultKind};
use crate::limits::NAME_BYTES;
use crate::text::{split_list, suggestion};
use crate::{Invalid, invalid};

const MOST_HOSTS: usize = 100_000;

pub fn expand(list: &str) -> Result<Vec<String>, Invalid> {
    let mut hosts = Vec::new();
    for item in list.split_whitespace().flat_map(split_list) {
        let names = expand_item(&item, MOST_HOSTS - hosts.len());
        hosts.extend(
            names.ok_or_else(|| invalid!("{item:?} is not a list of up to {MOST_HOSTS} hosts"))?,
        );
    }
    Ok(hosts)
}

/// Expands the ranges in each entry of a list.
pub fn expand_all(entries: &[String]) -> Result<Vec<String>, Invalid> {
    expand(&entries.join(","))
}

/// Whether an entry stands for whichever hosts match it.
pub fn is_pattern(entry: &str) -> bool {
    entry.starts_with('@') || entry.ends_with('*')
}

/// Fails if the list names an `@group` that is not among `groups`.
pub fn check_groups(list: &[String], groups: &[GroupConf]) -> Result<(), Fault> {
    let names = || groups.iter().map(|group| group.name.as_str());
    let mut named = list.iter().filter_map(|entry| entry.strip_prefix('@'));
    match named.find(|name| names().all(|known| known != *name)) {
        Some(name) => Err(FaultKind::NotFound
            .because(format!("there is no group {name:?}{}", suggestion(name, names())))),
        None => Ok(()),
    }
}

impl ClusterConf {
    /// The hosts that a user's list stands for, each once and in the list's order. A group or a
    /// prefix picks among the `known` hosts, and must find one. A name is kept whether known or not.
    pub fn select_hosts(&self, list: &[String], known: &[&str]) -> Result<Vec<String>, Fault> {
        let entries = expand_all(list)?;
        check_groups(&entries, &self.host_groups)?;
        // A list may have thousands of patterns, so each distinct one looks only at its own matches.
        let mut by_name = Vec::from_iter(0..known.len());
        by_name.sort_by_key(|&position| known[position]);
        let (mut hosts, mut seen, mut seen_entries) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for entry in entries.iter().filter(|entry| seen_entries.insert(entry.as_str())) {
            let found = if let Some(name) = entry.strip_prefix('@') {
                let group = self.host_groups.iter().find(|group| group.name == name);
                let is_member = |host: &&str| group.is_some_and(|group| group.contains(host));
                known.iter().copied().filter(is_member).collect()
            } else if let Some(prefix) = entry.strip_suffix('*') {
                with_prefix(known, &by_name, prefix)
            } else {
                vec![entry.as_str()]
            };
            if found.is_empty() {
                return Err(FaultKind::NotFound.because(format!("no host matches {entry:?}")));
            }
            hosts.extend(found.into_iter().filter(|host| seen.insert(*host)).map(String::from));
        }
        Ok(hosts)
    }
}

/// The hosts that start with `prefix`, in their own order. `by_name` has their positions, sorted by name.
fn with_prefix<'a>(hosts: &[&'a str], by_name: &[usize], prefix: &str) -> Vec<&'a str> {
    let rest = &by_name[by_name.partition_point(|&position| hosts[position] < prefix)..];
    let count = rest.partition_point(|&position| hosts[position].starts_with(prefix));
    let mut positions = rest[..count].to_vec();
    positions.sort_unstable();
    positions.into_iter().map(|position| hosts[position]).collect()
}

fn expand_item(item: &str, most: usize) -> Option<Vec<String>> {
    let (mut names, mut rest) = (vec![String::new()], item);
    // The length of the longest name so far, which is known before the names are made.
    let mut length = 0;
    while let Some((text, bracketed)) = rest.split_once('[') {
        let (ranges, after) = bracketed.split_once(']').filter(|_| !text.contains(']'))?;
        let (mut numbers, mut widest) = (Vec::new(), 0);
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (start, end, width) =
                (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?, first.len());
            let count = numbers.len() + end.checked_sub(start)? as usize + 1;
            widest = widest.max(width).max(end.to_string().len());
            let fits = length + text.len() + widest <= NAME_BYTES;
            if !fits || count.checked_mul(names.len())? > most {
                return None;
            }
            numbers.extend((start..=end).map(|number| format!("{text}{number:0width$}")));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |end| format!("{name}{end}")))
            .collect();
        (rest, length) = (after, length + text.len() + widest);
    }
    let is_whole = !rest.contains(']') && most > 0 && length + rest.len() <= NAME_BYTES;
    is_whole.then(|| names.into_iter().map(|name| name + rest).collect())
}

/// The text before a name's last digits, and those digits.
fn split(name: &str) -> (&str, &str) {
    let prefix = name.trim_end_matches(|character: char| character.is_ascii_digit());
    if name[prefix.len()..].parse::<u32>().is_ok() {
        name.split_at(prefix.len())
    } else {
        (name, "")
    }
}

pub fn sort(hosts: &mut [String]) {
    hosts.sort_by_cached_key(|name| (split(name).0.to_owned(), split(name).1.parse::<u32>().ok()));
}

/// Writes hosts as a list with ranges, keeping their order.
pub fn compress<S: AsRef<str>>(hosts: &[S]) -> String {
    let names: Vec<_> = hosts.iter().map(|name| split(name.as_ref())).collect();
    let families =
        names.chunk_by(|one, next| one.0 == next.0 && !one.1.is_empty() && !next.1.is_empty());
    let follows = |(_, one): &(&str, &str), (_, next): &(&str, &str)| {
        one.parse::<u64>().is_ok_and(|number| format!("{:01$}", number + 1, one.len()) == *next)
    };
    let range = |run: &[(&str, &str)]| match run {
        [(_, first), .., (_, last)] => format!("{first}-{last}"),
        _ => run[0].1.into(),
    };
    let family = |family: &[(&str, &str)]| match family {
        [(prefix, number)] => format!("{prefix}{number}"),
        _ => format!(
            "{}[{}]",
            family[0].0,
            Vec::from_iter(family.chunk_by(follows).map(range)).join(",")
        ),
    };
    Vec::from_iter(families.map(family)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_compressed_expands_to_itself() {
        let names =
            ["n", "n0", "n1", "n09", "n10", "n9", "n010", "7", "8", "m99", "m100", "n99999999999"];
        for picks in 0..names.len().pow(3) {
            let hosts =
                [1, names.len(), names.len().pow(2)].map(|step| names[picks / step % names.len()]);
            assert_eq!(expand(&compress(&hosts)).unwrap(), hosts);
        }
    }

    #[test]
    fn groups_and_prefixes_pick_among_the_known_hosts() {
        let group = GroupConf { name: "east".into(), members: expand("g*,n2").unwrap().into() };
        let conf = ClusterConf { host_groups: vec![group], ..ClusterConf::default() };
        let select = |list: &str| conf.select_hosts(&[list.into()], &["g1", "n1", "n2"]);
        assert_eq!(select("n[2-3],@east,n*").unwrap(), ["n2", "n3", "g1", "n1"]);
        assert_eq!(select("x*").unwrap_err().text, "no host matches \"x*\"");
        assert_eq!(
            select("@eats").unwrap_err().text,
            "there is no group \"eats\"; did you mean `east`?"
        );
    }

    #[test]
    fn thousands_of_prefixes_pick_each_host_once_and_in_the_known_order() {
        let mut names = expand("m1,n[00001-16384],o1").unwrap();
        names.reverse();
        let known = Vec::from_iter(names.iter().map(String::as_str));
        let mut list = vec!["n*".to_owned(); 16_384];
        list.push("n[00001-16384]*".into());
        assert_eq!(ClusterConf::default().select_hosts(&list, &known).unwrap(), known[1..=16_384]);
    }

    #[test]
    fn a_list_that_is_malformed_or_huge_is_refused() {
        for list in
            ["n[", "n]", "a]n[1]", "n[3-1]", "n[a]", "n[]", "n[0-4000000000]", "n[1-999]r[1-999]"]
        {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
