//! Holds the types that XCE stores and sends to a committed schema, which may only grow.
//!
//! A schema has a line for each field and each variant: the level that added it, its owner, its
//! tag, its name and its type. `XCE_BLESS=1` adds the lines of new fields and variants, and never
//! changes or removes one. A mere change of name is made in the file by hand.

mod tracer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use tracer::Tracer;
use xce_protocol::codec::is_positional;
use xce_protocol::codec::level::LEVEL;

/// One field or variant.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    owner: String,
    tag: u32,
    name: String,
    kind: String,
}

/// Each entry, with its level.
type Schema = BTreeMap<Entry, u16>;

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {} {} {}", self.owner, self.tag, self.name, self.kind)
    }
}

fn parse(text: &str) -> Schema {
    let parse_line = |line: &str| {
        let [level, owner, tag, name, kind] = line.splitn(5, ' ').collect::<Vec<_>>()[..] else {
            panic!("the schema has a line that is not whole: {line}");
        };
        let (owner, name, kind) = (owner.into(), name.into(), kind.into());
        (Entry { owner, tag: tag.parse().unwrap(), name, kind }, level.parse().unwrap())
    };
    text.lines().map(parse_line).collect()
}

/// The entries that the code has and the schema lacks, or what the code has broken.
fn growth(schema: &Schema, code: &BTreeSet<Entry>) -> Result<Vec<Entry>, String> {
    if let Some(lost) = schema.keys().find(|entry| !code.contains(entry)) {
        return Err(format!("the code no longer has `{lost}`; a new field or variant goes last"));
    }
    if let Some((newer, level)) = schema.iter().find(|(_, level)| **level > LEVEL) {
        return Err(format!("`{newer}` is of level {level}, and LEVEL is {LEVEL}"));
    }
    // The codec finds additions by their owner's name. Only `Result` is generic, and it never grows.
    let mut tags = BTreeSet::new();
    if let Some(twin) =
        code.iter().find(|it| it.owner != "Result" && !tags.insert((&it.owner, it.tag)))
    {
        return Err(format!("two types are called {}", twin.owner));
    }
    let new = Vec::from_iter(code.iter().filter(|entry| !schema.contains_key(entry)).cloned());
    let is_known = |owner: &str| schema.keys().any(|entry| entry.owner == owner);
    match new.iter().find(|entry| is_positional(&entry.owner) && is_known(&entry.owner)) {
        Some(entry) => Err(format!("{} is positional, and cannot take `{entry}`", entry.owner)),
        None => Ok(new),
    }
}

/// Panics unless the file lists exactly the types that were traced.
pub fn check(path: &Path, traced: Tracer) {
    let mut schema = parse(&std::fs::read_to_string(path).unwrap());
    let new = growth(&schema, &traced.into_entries());
    let new = new.unwrap_or_else(|breach| panic!("{}: {breach}", path.display()));
    let Some(first) = new.first() else { return };
    assert!(
        std::env::var_os("XCE_BLESS").is_some(),
        "{} lacks `{first}`; `make fixtures` adds it at level {LEVEL}, so first raise LEVEL if that \
         level has been released",
        path.display()
    );
    schema.extend(new.into_iter().map(|entry| (entry, LEVEL)));
    let lines = schema.iter().map(|(entry, level)| format!("{level} {entry}\n"));
    std::fs::write(path, String::from_iter(lines)).unwrap();
}

#[cfg(test)]
#[allow(dead_code, reason = "the types are only traced")]
mod tests {
    use serde::Deserialize;

    use super::*;

    const SCHEMA: &str = "1 Job 1 id u64\n1 Job 2 state Option<State>\n1 State 0 Done ()\n\
        1 State 1 Failed {}\n1 State.Failed 1 codes Vec<(u8, String)>\n";

    #[derive(Deserialize)]
    enum State {
        Done,
        Failed { codes: Vec<(u8, String)> },
    }

    macro_rules! growth_of {
        ($($field:ident: $type:ty),*) => {{
            #[derive(Deserialize)]
            struct Job { $($field: $type),* }
            let mut tracer = Tracer::default();
            tracer.trace::<Job>();
            growth(&parse(SCHEMA), &tracer.into_entries())
        }};
    }

    #[test]
    fn a_type_may_gain_a_last_field_and_change_in_no_other_way() {
        assert_eq!(growth_of!(id: u64, state: Option<State>), Ok(Vec::new()));
        let added = growth_of!(id: u64, state: Option<State>, held: bool).unwrap();
        assert_eq!(Vec::from_iter(added.iter().map(Entry::to_string)), ["Job 3 held bool"]);
        assert!(growth_of!(id: u32, state: Option<State>).is_err());
        assert!(growth_of!(state: Option<State>, id: u64).is_err());
        assert!(growth_of!(id: u64, held: bool, state: Option<State>).is_err());
        assert!(growth_of!(id: u64).is_err());
    }
}
