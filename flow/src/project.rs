//! A workflow file with its parameters, its folder and its cache: all that its steps are made from.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::BString;
use xce_cache::{Store, digest_of};
use xce_model::text::{printable, suggestion};
use xce_model::{Invalid, invalid};
use xce_protocol::codec;

use crate::language::document::{OneOrList, WorkflowDocument};
use crate::language::placeholders::{Value, names_in, normal_name};
use crate::language::source::{SourceFile, read_limited};
use crate::paths::{CACHE_NAME, WorkflowFolder};
use crate::shell::Variables;

pub struct Project {
    pub source: SourceFile,
    pub document: WorkflowDocument,
    pub name: String,
    pub folder: WorkflowFolder,
    /// The cache's absolute path.
    pub cache: String,
    pub params: BTreeMap<String, Value>,
    pub variables: Variables,
    /// The sample sheets that have been read, by path. A run reads each only once.
    pub sheets: RefCell<BTreeMap<String, BString>>,
    /// The paths of the sheets that steps make, which are read whenever they are needed.
    pub made_sheets: RefCell<BTreeSet<String>>,
    /// The outputs that the workflow has had in earlier runs.
    pub former_outputs: BTreeMap<String, ()>,
}

impl Project {
    /// `settings` are the `NAME=VALUE`s of `--set`.
    pub fn new(
        source: SourceFile,
        cache: Option<&Path>,
        settings: &[String],
    ) -> Result<Self, Invalid> {
        let (document, folder) = (source.parse()?, WorkflowFolder::of(&source.path)?);
        let stem = || source.path.file_stem().unwrap_or_default().to_string_lossy().into();
        let mut project = Self {
            name: document.name.clone().unwrap_or_else(stem),
            cache: locate_cache(cache, &document, &folder)?,
            params: params(&source, &document, settings)?,
            variables: Variables::inherited(&folder.path),
            sheets: RefCell::default(),
            made_sheets: RefCell::default(),
            former_outputs: BTreeMap::new(),
            source,
            document,
            folder,
        };
        if let Ok(store) = Store::open(project.cache.as_ref()) {
            project.former_outputs = project.read_outputs(&store);
        }
        Ok(project)
    }

    fn outputs_file(&self, store: &Store) -> std::path::PathBuf {
        // A cache within the workflow's folder moves with that folder, so the way to it is the key.
        let way = self.cache.strip_prefix(&format!("{}/", self.folder.path));
        store.declared_outputs(&digest_of(&(way.unwrap_or(&self.folder.path), &self.name)))
    }

    fn read_outputs(&self, store: &Store) -> BTreeMap<String, ()> {
        let list = store.read_checked(&self.outputs_file(store));
        let list: Vec<String> = list.and_then(|it| codec::decode(&it).ok()).unwrap_or_default();
        list.into_iter().map(|path| (path, ())).collect()
    }

    /// Adds to the outputs that the workflow has had, and forgets those that are gone.
    pub fn remember_outputs<'a>(
        &self,
        store: &Store,
        outputs: impl Iterator<Item = &'a String> + Clone,
    ) -> xce_cache::Result<()> {
        if outputs.clone().all(|path| self.former_outputs.contains_key(path)) {
            return Ok(());
        }
        let mut all = BTreeSet::from_iter(outputs.cloned());
        for path in self.read_outputs(store).into_keys() {
            if !all.contains(&path) && self.folder.join(&path).symlink_metadata().is_ok() {
                all.insert(path);
            }
        }
        store.write_checked(&self.outputs_file(store), &codec::encode(&Vec::from_iter(all)))
    }

    pub fn sheet(&self, path: &str, is_made: bool) -> Result<BString, Invalid> {
        if let Some(bytes) = self.sheets.borrow().get(path) {
            return Ok(bytes.clone());
        }
        let bytes = BString::from(read_limited(&self.folder.join(path), &printable(path))?);
        if is_made {
            self.made_sheets.borrow_mut().insert(path.into());
        } else {
            self.sheets.borrow_mut().insert(path.into(), bytes.clone());
        }
        Ok(bytes)
    }
}

fn params(
    source: &SourceFile,
    document: &WorkflowDocument,
    settings: &[String],
) -> Result<BTreeMap<String, Value>, Invalid> {
    let mut params = BTreeMap::new();
    for (name, default) in &document.params {
        let value = match default {
            OneOrList::One(value) => Value::Text(value.text.as_str().into()),
            OneOrList::List(values) => {
                Value::List(values.iter().map(|it| it.text.clone()).collect())
            }
        };
        params.insert(name.text.clone(), value);
    }
    for (name, default) in &document.params {
        let mut used = default.values().iter().flat_map(|value| names_in(&value.text));
        if let Some(other) = used.find(|other| params.contains_key(other)) {
            return Err(source
                .error(name.at, format!("a parameter cannot use another, such as {{{other}}}")));
        }
    }
    for setting in settings {
        let (name, text) =
            setting.split_once('=').ok_or_else(|| invalid!("--set: write it as NAME=VALUE"))?;
        let near = suggestion(name, params.keys().map(String::as_str));
        let unknown = || invalid!("--set: [params] has no {}{near}", printable(name));
        let value = params.get_mut(&*normal_name(name.trim())).ok_or_else(unknown)?;
        *value = match value {
            Value::List(_) => {
                let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
                Value::List(entries.map(Into::into).collect())
            }
            _ => Value::Text(text.into()),
        };
    }
    Ok(params)
}

/// The cache's absolute path: `--cache`, or else the file's `cache`, or else the default.
pub fn locate_cache(
    given: Option<&Path>,
    document: &WorkflowDocument,
    folder: &WorkflowFolder,
) -> Result<String, Invalid> {
    let path = match (given, document.cache.as_ref().map_or(CACHE_NAME, |cache| &cache.text)) {
        (Some(given), _) => {
            std::path::absolute(given).map_err(|error| invalid!("--cache: {error}"))?
        }
        (None, written) => match written.strip_prefix("~/").zip(std::env::home_dir()) {
            Some((rest, home)) => home.join(rest),
            None => written.into(),
        },
    };
    Ok(folder.absolute(path.to_str().ok_or_else(|| invalid!("the cache's path is not UTF-8"))?))
}
