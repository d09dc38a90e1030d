//! A workflow file as it is written, with the place of every value for messages.

use std::borrow::Cow;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use xce_model::job::{OPTIONS, OptionSyntax};
use xce_model::limits::{JOB_OPTIONS, NAME_BYTES};
use xce_model::text::suggestion;
use xce_model::{Invalid, invalid};

use super::placeholders::{is_name, normal_name};
use super::source::{Located, SourceFile};

const TOP_KEYS: [&str; 5] = ["name", "cache", "params", "defaults", "step"];
const STEP_KEYS: [&str; 10] =
    ["name", "run", "shell", "inputs", "outputs", "after", "each", "gather", "by", "cache"];
/// Job options that make no sense for a step, and what to do instead.
const REFUSED_OPTIONS: [(&str, &str); 5] = [
    ("array", "use `each`"),
    ("after-each", "use `each`"),
    ("cwd", "steps run in the file's folder, so use `cd` in the command"),
    ("key", "the cache already makes a run safe to repeat"),
    ("now", "steps wait for each other"),
];

#[derive(Default)]
pub struct WorkflowDocument {
    pub name: Option<String>,
    pub cache: Option<Located>,
    pub params: Vec<(Located, OneOrList)>,
    /// The job options of `[defaults]`.
    pub defaults: Vec<OptionSetting>,
    /// The `shell` of `[defaults]`.
    pub shell: Option<Located>,
    pub steps: Vec<StepEntry>,
}

/// One `[[step]]` of the file, which `each` or `by` may expand into many steps.
#[derive(Default)]
pub struct StepEntry {
    pub name: Located,
    pub run: Option<Located>,
    pub shell: Option<Located>,
    pub inputs: Vec<Labelled>,
    pub outputs: Vec<Labelled>,
    pub gather: Vec<Labelled>,
    pub after: Vec<Located>,
    /// The lists whose product the entry fans out over, with their names if `each` is a table.
    pub each: Vec<(Option<String>, OneOrList)>,
    pub by: Vec<Located>,
    pub is_uncached: bool,
    pub options: Options,
}

/// An entry of a list, or of a table and then with its key.
pub struct Labelled {
    pub label: Option<String>,
    pub value: Located,
}

pub enum OneOrList {
    One(Located),
    List(Vec<Located>),
}

#[derive(Default)]
pub struct Options {
    pub set: Vec<OptionSetting>,
    /// The options that are `false`, and so not taken from `[defaults]`.
    unset: Vec<&'static str>,
}

pub type OptionSetting = (&'static OptionSyntax, Located);

type Key<'a> = Spanned<Cow<'a, str>>;
type Value<'a> = Spanned<DeValue<'a>>;

impl OneOrList {
    pub fn values(&self) -> &[Located] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::List(values) => values,
        }
    }
}

impl StepEntry {
    /// The options of `[defaults]` that apply to the entry.
    pub fn defaults<'a>(
        &'a self,
        document: &'a WorkflowDocument,
    ) -> impl Iterator<Item = &'a OptionSetting> {
        document.defaults.iter().filter(|(syntax, _)| !self.options.unset.contains(&syntax.name))
    }

    /// The texts that stand for paths.
    pub fn path_templates(&self) -> impl Iterator<Item = &Located> {
        let paths = self.inputs.iter().chain(&self.outputs).map(|path| &path.value);
        paths.chain(self.each.iter().flat_map(|(_, list)| list.values()))
    }

    /// The other texts that may hold placeholders.
    pub fn other_templates(&self) -> impl Iterator<Item = &Located> {
        let options = self.options.set.iter().map(|(_, value)| value);
        let steps = self.gather.iter().map(|step| &step.value).chain(&self.after);
        self.run.iter().chain(options).chain(steps)
    }
}

impl SourceFile {
    pub fn parse(&self) -> Result<WorkflowDocument, Invalid> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            self.error(error.span().map_or(0, |span| span.start), error.message())
        })?;
        let (mut document, mut steps) = (WorkflowDocument::default(), &[][..]);
        for (key, value) in table.get_ref() {
            match key.get_ref().to_ascii_lowercase().as_str() {
                "name" => document.name = Some(self.name("workflow", value)?.text),
                "cache" => document.cache = Some(self.scalar(value)?),
                "params" => {
                    for (name, value) in self.named(self.table(value, "write it as [params]")?)? {
                        document.params.push((name, self.one_or_list(value)?));
                    }
                }
                "defaults" => {
                    let mut defaults = Options::default();
                    for (key, value) in self.table(value, "write it as [defaults]")? {
                        if key.get_ref().eq_ignore_ascii_case("shell") {
                            document.shell = Some(self.scalar(value)?);
                        } else {
                            self.setting(key, value, &["shell"], &mut defaults)?;
                        }
                    }
                    document.defaults = defaults.set;
                }
                "step" => match value.get_ref() {
                    DeValue::Array(list) => steps = list,
                    _ => return Err(self.error(key.span().start, "write each step under [[step]]")),
                },
                _ => return Err(self.unknown(key, TOP_KEYS)),
            }
        }
        for step in steps {
            let entry = self.entry(step)?;
            self.check_entry(&entry, &document)?;
            document.steps.push(entry);
        }
        match document.steps.is_empty() {
            true => Err(invalid!("{} has no [[step]]", self.path.display())),
            false => Ok(document),
        }
    }

    fn entry(&self, step: &Value) -> Result<StepEntry, Invalid> {
        let mut entry = StepEntry::default();
        entry.name.at = step.span().start;
        for (key, value) in self.table(step, "write each step under [[step]]")? {
            match key.get_ref().to_ascii_lowercase().as_str() {
                "name" => entry.name = self.name("step", value)?,
                "run" => entry.run = Some(self.scalar(value)?),
                "shell" => entry.shell = Some(self.scalar(value)?),
                "inputs" => entry.inputs = self.labelled(value)?,
                "outputs" => entry.outputs = self.labelled(value)?,
                "gather" => entry.gather = self.labelled(value)?,
                "after" => entry.after = self.list(value)?,
                "each" => entry.each = self.each(value)?,
                "by" => entry.by = self.list(value)?,
                "cache" => {
                    let wrong =
                        || self.error(value.span().start, "a step's `cache` is true or false");
                    entry.is_uncached = !value.get_ref().as_bool().ok_or_else(wrong)?;
                }
                _ => self.setting(key, value, &STEP_KEYS, &mut entry.options)?,
            }
        }
        Ok(entry)
    }

    fn check_entry(&self, entry: &StepEntry, document: &WorkflowDocument) -> Result<(), Invalid> {
        let options = || entry.defaults(document).chain(&entry.options.set);
        let has = |name| options().any(|(syntax, _)| syntax.name == name);
        let Located { text: name, at } = &entry.name;
        let runs = entry.run.as_ref().is_some_and(|run| !run.text.trim().is_empty());
        let why = match (runs, has("function")) {
            _ if name.is_empty() => "this step has no `name`".into(),
            (false, false) => format!("step {name} has neither `run` nor `function`"),
            (true, true) => format!("step {name} has both `run` and `function`"),
            (true, _) if has("input") => {
                format!("step {name}: `input` is a function's bytes; files go in `inputs`")
            }
            _ if !entry.by.is_empty() && (entry.gather.is_empty() || !entry.each.is_empty()) => {
                format!("step {name}: `by` goes with `gather`, and takes the place of `each`")
            }
            _ => return Ok(()),
        };
        Err(self.error(*at, why))
    }

    /// Adds a job option. A list repeats it, a table gives it `KEY=VALUE`s, and `false` unsets it.
    fn setting(
        &self,
        key: &Key,
        value: &Value,
        other_keys: &[&'static str],
        options: &mut Options,
    ) -> Result<(), Invalid> {
        let known = || other_keys.iter().copied().chain(OPTIONS.iter().map(|syntax| syntax.name));
        let syntax = OptionSyntax::find(key.get_ref()).map_err(|_| self.unknown(key, known()))?;
        if let Some((name, instead)) = REFUSED_OPTIONS.iter().find(|(name, _)| *name == syntax.name)
        {
            return Err(
                self.error(key.span().start, format!("a step cannot have `{name}`; {instead}"))
            );
        }
        let values = match value.get_ref() {
            DeValue::Boolean(false) => {
                options.unset.push(syntax.name);
                Vec::new()
            }
            DeValue::Table(pairs) => {
                let pair = |(key, value): (&Spanned<_>, _)| {
                    let Located { text, at } = self.scalar(value)?;
                    Ok(Located { text: format!("{}={text}", key.get_ref()), at })
                };
                pairs.iter().map(pair).collect::<Result<_, Invalid>>()?
            }
            _ => self.list(value)?,
        };
        if values.len() > 1 && !syntax.is_repeatable() {
            return Err(
                self.error(value.span().start, format!("`{}` takes one value", syntax.name))
            );
        }
        options.set.extend(values.into_iter().map(|value| (syntax, value)));
        match options.set.len() > JOB_OPTIONS {
            true => Err(self
                .error(key.span().start, format!("a step may have at most {JOB_OPTIONS} options"))),
            false => Ok(()),
        }
    }

    fn each(&self, value: &Value) -> Result<Vec<(Option<String>, OneOrList)>, Invalid> {
        let list = |value: &Value| match value.get_ref() {
            DeValue::Array(items) if items.is_empty() => {
                Err(self.error(value.span().start, "`each` has no items"))
            }
            DeValue::Array(_) | DeValue::String(_) => self.one_or_list(value),
            _ => Err(self.error(
                value.span().start,
                "`each` is a list, a range, a glob, a sample sheet, or a table of those",
            )),
        };
        match value.get_ref().as_table().filter(|table| !table.is_empty()) {
            None => Ok(vec![(None, list(value)?)]),
            Some(table) => {
                let lists = self.named(table)?.into_iter();
                lists.map(|(name, value)| Ok((Some(name.text), list(value)?))).collect()
            }
        }
    }

    /// Reads a list, or a table whose values may be lists.
    fn labelled(&self, value: &Value) -> Result<Vec<Labelled>, Invalid> {
        let lists = match value.get_ref().as_table() {
            Some(table) => {
                self.named(table)?.into_iter().map(|(it, value)| (Some(it.text), value)).collect()
            }
            None => vec![(None, value)],
        };
        let mut all = Vec::new();
        for (label, list) in lists {
            all.extend(
                self.list(list)?.into_iter().map(|value| Labelled { label: label.clone(), value }),
            );
        }
        Ok(all)
    }

    /// A table's entries in the file's order. Their keys become the names of placeholders.
    fn named<'a, 'i>(
        &self,
        table: &'a DeTable<'i>,
    ) -> Result<Vec<(Located, &'a Value<'i>)>, Invalid> {
        let (mut entries, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for (key, value) in table {
            let (name, at) = (key.get_ref(), key.span().start);
            if !is_name(name) || name.contains('.') || name.len() > NAME_BYTES {
                let why = format!("`{name}` cannot name a placeholder; use letters, digits and _");
                return Err(self.error(at, why));
            }
            let text = normal_name(name).into_owned();
            if !seen.insert(text.clone()) {
                return Err(self.error(at, format!("the name `{text}` is there twice")));
            }
            entries.push((Located { text, at }, value));
        }
        entries.sort_by_key(|(name, _)| name.at);
        Ok(entries)
    }

    fn one_or_list(&self, value: &Value) -> Result<OneOrList, Invalid> {
        match value.get_ref() {
            DeValue::Array(_) => self.list(value).map(OneOrList::List),
            _ => self.scalar(value).map(OneOrList::One),
        }
    }

    fn name(&self, kind: &str, value: &Value) -> Result<Located, Invalid> {
        let name = self.scalar(value)?;
        match (1..=NAME_BYTES).contains(&name.text.len()) && !name.text.contains(char::is_control) {
            true => Ok(name),
            false => Err(self
                .error(name.at, format!("a {kind}'s name is one line of 1 to {NAME_BYTES} bytes"))),
        }
    }

    fn table<'a, 'i>(
        &self,
        value: &'a Value<'i>,
        otherwise: &str,
    ) -> Result<&'a DeTable<'i>, Invalid> {
        value.get_ref().as_table().ok_or_else(|| self.error(value.span().start, otherwise))
    }

    /// Reads a list of values. A single value counts as a list of one.
    fn list(&self, value: &Value) -> Result<Vec<Located>, Invalid> {
        let values = value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list);
        values.iter().map(|value| self.scalar(value)).collect()
    }

    /// Reads a single value as text. A number or a date stays as it is written.
    fn scalar(&self, value: &Value) -> Result<Located, Invalid> {
        let at = value.span().start;
        let text = match value.get_ref() {
            DeValue::String(text) if text.contains('\0') => {
                return Err(self.error(at, "a value cannot hold a NUL"));
            }
            DeValue::String(text) => text.to_string(),
            DeValue::Array(_) | DeValue::Table(_) => {
                return Err(self.error(at, "expected a single value"));
            }
            DeValue::Integer(_) => self.text[value.span()].replace('_', ""),
            _ => self.text[value.span()].into(),
        };
        Ok(Located { text, at })
    }

    fn unknown<'k>(&self, key: &Key, known: impl IntoIterator<Item = &'k str>) -> Invalid {
        let near = suggestion(key.get_ref(), known);
        self.error(key.span().start, format!("unknown key `{}`{near}", key.get_ref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_repeatable_option_takes_several_values() {
        let count = |line: &str| {
            let text = format!("[[step]]\nname = 'a'\nrun = 'true'\n{line}");
            let document = SourceFile { path: "f.toml".into(), text }.parse().ok()?;
            Some(document.steps[0].options.set.len())
        };
        assert_eq!(count("resource-per-job = { a = 1, b = 2 }"), Some(2));
        assert_eq!(count("cpus = [1, 2]"), None);
    }
}
