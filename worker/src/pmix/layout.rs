//! What a step's servers tell each other at their start: where the ranks are, and which library each has.

use anyhow::{Result, bail, ensure};
use bstr::ByteSlice;
use xce_protocol::message::Puts;

use super::mixed;

/// One server of the step.
pub struct Member<'a> {
    first: u32,
    count: u32,
    /// The release of the server's library.
    release: &'a str,
    host: &'a str,
}

impl<'a> Member<'a> {
    /// Each server has put its number of ranks, its release and its host under its first rank.
    pub fn all(puts: &'a Puts) -> Result<Vec<Self>> {
        let mut members = Vec::new();
        for (first, value) in puts {
            let [count, release, host] = Vec::from_iter(value.to_str()?.splitn(3, ' '))[..] else {
                bail!("a host is missing");
            };
            members.push(Self { first: first.parse()?, count: count.parse()?, release, host });
        }
        members.sort_unstable_by_key(|member| member.first);
        Ok(members)
    }

    fn major(&self) -> Option<u32> {
        self.release.split('.').next()?.parse().ok()
    }
}

/// Whether the servers need [`mixed::RankData`] for their fences. It fails if that would not help.
pub fn are_releases_mixed(members: &[Member]) -> Result<bool> {
    let Some(oldest) = members.iter().min_by_key(|member| member.major()) else { return Ok(false) };
    if oldest.major() >= Some(mixed::LEAST_MAJOR) {
        return Ok(members.iter().any(|member| member.release != oldest.release));
    }
    match members.iter().find(|member| member.major() != oldest.major()) {
        None => Ok(false),
        Some(other) => bail!(
            "PMIx {} on {} and PMIx {} on {} cannot exchange data; use hosts of one release, or mpirun",
            oldest.release,
            oldest.host,
            other.release,
            other.host
        ),
    }
}

/// Where the ranks are, as PMIx spells it: `a,b` and `0,1;2,3`.
#[derive(Debug, PartialEq)]
pub struct Layout {
    pub hosts: String,
    pub ranks: String,
}

impl Layout {
    pub fn of(members: &[Member], size: u32) -> Result<Self> {
        let (mut hosts, mut ranks, mut next) = (Vec::new(), Vec::new(), 0);
        for &Member { first, count, host, .. } in members {
            ensure!(first == next && count <= size - first, "rank {next} is missing");
            next += count;
            hosts.push(host);
            ranks.push(Vec::from_iter((first..next).map(|rank| rank.to_string())).join(","));
        }
        ensure!(next == size, "rank {next} is missing");
        Ok(Self { hosts: hosts.join(","), ranks: ranks.join(";") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn puts(values: &[(&str, &str)]) -> Puts {
        values.iter().map(|&(first, rest)| (first.into(), rest.into())).collect()
    }

    #[test]
    fn the_layout_is_in_the_order_of_the_ranks_and_needs_them_all() {
        let mut puts =
            puts(&[("3", "1 3.2 b"), ("0", "2 3.2 a"), ("4", "1 3.2 c"), ("2", "1 3.2 b+2")]);
        let (hosts, ranks) = ("a,b+2,b,c".into(), "0,1;2;3;4".into());
        let members = Member::all(&puts).unwrap();
        assert_eq!(Layout::of(&members, 5).unwrap(), Layout { hosts, ranks });
        assert!(!are_releases_mixed(&members).unwrap());
        puts.pop();
        let members = Member::all(&puts).unwrap();
        assert_eq!(Layout::of(&members, 5).unwrap_err().to_string(), "rank 2 is missing");
    }

    #[test]
    fn releases_may_differ_from_pmix_4_on() {
        let mixes = |release: &str| {
            let puts = puts(&[("0", "1 7.0.0rc1 a"), ("1", &format!("1 {release} b"))]);
            are_releases_mixed(&Member::all(&puts).unwrap()).map_err(|error| error.to_string())
        };
        assert_eq!(mixes("4.2.2"), Ok(true));
        assert!(mixes("3.2.3").unwrap_err().starts_with("PMIx 3.2.3 on b and PMIx 7.0.0rc1 on a"));
    }
}
