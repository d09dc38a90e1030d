//! What a step made, and from what.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::Path;
use std::time::SystemTime;

use bstr::BString;
use serde::{Deserialize, Serialize};
use xce_model::job::{Definition, Digest, Files};
use xce_protocol::codec;

use crate::store::{OBJECTS, RESULTS};
use crate::{Content, Result, Store};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub definition: Definition,
    pub inputs: Vec<(String, Digest)>,
    pub outputs: Vec<(String, Content)>,
    /// The fields above are positional. The details follow them as tagged fields, so they can grow
    /// or be absent.
    #[serde(skip)]
    pub(crate) details: Details,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Details {
    /// The workflow's folder.
    pub folder: String,
    pub variables: Vec<(String, u32)>,
    /// The files that the command named and left alone.
    pub named: Vec<(String, Digest)>,
    /// The files that the command named and changed.
    pub changed: Vec<String>,
    pub outputs: Vec<OutputDetails>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OutputDetails {
    /// The text of an output that is a symbolic link. The cache has no copy of what it leads to.
    pub link: Option<BString>,
    /// The modification time of each entry, since the epoch.
    pub times: Vec<std::time::Duration>,
}

impl OutputDetails {
    pub fn time_of(&self, entry: usize) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(*self.times.get(entry)?)
    }
}

impl Record {
    pub(crate) fn link(&self, output: usize) -> Option<&BString> {
        self.details.outputs.get(output)?.link.as_ref()
    }

    /// The hashes of the files of which a restore needs copies.
    pub(crate) fn copies(&self, output: usize) -> impl Iterator<Item = &Digest> {
        let content = self.outputs.get(output).filter(|_| self.link(output).is_none());
        content.into_iter().flat_map(|(_, content)| content.files())
    }

    /// The first way in which a step differs from the one that made this result, other than by the
    /// contents of files.
    pub fn change_of_step(&self, files: &Files) -> Option<String> {
        let (old, new) = (&self.definition, &files.definition);
        let outputs = files.outputs.iter().map(|output| &output.path);
        let variable = first_difference(&self.details.variables, &files.variables);
        Some(match variable {
            _ if !self.inputs.iter().map(|(path, _)| path).eq(&files.inputs) => {
                "its list of inputs".into()
            }
            _ if !self.outputs.iter().map(|(path, _)| path).eq(outputs) => {
                "its list of outputs".into()
            }
            _ if old.command != new.command => "its command".into(),
            Some(name) if old.variables != new.variables => format!("its variable {name}"),
            _ if old.variables != new.variables => "one of its variables".into(),
            _ if old.image != new.image => "its image".into(),
            _ => return None,
        })
    }

    /// The first input that had another content when this result was made, going by the digests that
    /// are known.
    pub fn changed_input(&self, digest: impl Fn(&str) -> Option<Digest>) -> Option<&str> {
        let mut all = self.inputs.iter().chain(&self.details.named);
        all.find(|(path, old)| digest(path).is_some_and(|new| new != *old)).map(|(path, _)| &**path)
    }

    /// The first of the files that the command names which has changed, come or gone.
    pub fn changed_named_file<'a>(&'a self, named: &'a [(String, Digest)]) -> Option<&'a str> {
        first_difference(&self.details.named, named)
    }
}

/// The first name that has different values in the two lists, or is in only one of them.
fn first_difference<'a, T: Eq + Hash>(
    old: &'a [(String, T)],
    new: &'a [(String, T)],
) -> Option<&'a str> {
    let [in_old, in_new] = [old, new].map(HashSet::<_>::from_iter);
    let fresh = new.iter().find(|entry| !in_old.contains(entry));
    let differing = fresh.or_else(|| old.iter().find(|entry| !in_new.contains(entry)));
    differing.map(|(name, _)| name.as_str())
}

impl Store {
    /// Reads the record with this key. A damaged record counts as none.
    pub fn record(&self, key: &Digest) -> Option<Record> {
        let body = self.read_checked(&self.path(RESULTS, key))?;
        let (record, rest) = codec::positional::decode_trusted_start(&body).ok()?;
        let details =
            if rest.is_empty() { Details::default() } else { codec::decode(rest).ok()? };
        Some(Record { details, ..record })
    }

    pub(crate) fn add_record(&self, key: &Digest, record: &Record) -> Result<()> {
        let mut body = codec::positional::encode(record);
        codec::encode_into(&record.details, &mut body);
        self.write_checked(&self.path(RESULTS, key), &body)
    }

    /// Whether the cache has all that it needs to restore one output of a result in this folder.
    pub fn can_restore(&self, record: &Record, output: usize, folder: &Path) -> bool {
        // A link into another copy of the project would tie this copy to that one.
        let made_in = Path::new(&record.details.folder);
        let is_foreign =
            |link: &BString| made_in != folder && Path::new(&link.to_string()).starts_with(made_in);
        !record.link(output).is_some_and(is_foreign)
            && record.copies(output).all(|digest| self.path(OBJECTS, digest).is_file())
    }
}
