//! Levels: how new a program is, and how new a value is.
//!
//! Each release that adds a field or a variant raises [`LEVEL`] by one. A value needs the level of
//! the newest addition that it uses, and only a program of at least that level can act on it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

/// The newest level that this build can read.
pub const LEVEL: u16 = 2;
/// The oldest level, which every build can read.
pub const FIRST_LEVEL: u16 = 1;

/// Each line of the schema holds a level, a type, a tag, a name, and the type of that field or
/// variant.
const SCHEMA: &str = include_str!("../../schema.txt");

/// A field or a variant that a level after the first has added.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Addition {
    pub level: u16,
    pub owner: &'static str,
    pub name: &'static str,
}

/// The name of a struct or an enum, and for a variant's record also the name of the variant.
pub(super) type TypeName = (&'static str, &'static str);

static ADDITIONS: LazyLock<BTreeMap<(u32, TypeName), Addition>> = LazyLock::new(|| {
    let parse = |line: &'static str| {
        let mut words = line.split(' ');
        let level = words.next()?.parse().ok().filter(|&level| level > FIRST_LEVEL)?;
        let (path, tag, name) = (words.next()?, words.next()?.parse().ok()?, words.next()?);
        let owner = path.split_once('.').unwrap_or((path, ""));
        Some(((tag, owner), Addition { level, owner: owner.0, name }))
    };
    SCHEMA.lines().filter_map(parse).collect()
});

pub(super) fn addition(owner: TypeName, tag: u32) -> Option<Addition> {
    ADDITIONS.get(&(tag, owner)).copied()
}

/// Job options and settings are shown as users write them.
impl fmt::Display for Addition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.owner {
            "JobOption" => write!(f, "--{}", heck::AsKebabCase(self.name)),
            owner if owner.ends_with("Conf") => write!(f, "the setting {}", self.name),
            owner => write!(f, "{} (in {owner})", self.name),
        }
    }
}
