//! A workflow file as it is written, with the place of every value for messages.

use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use xce_cli::format::shortened;
use xce_model::job::{OPTIONS, OptionSyntax};
use xce_model::limits::NAME_BYTES;
use xce_model::text::{printable, suggestion};
use xce_model::units::Size;
use xce_model::{Invalid, invalid};

const FILE_BYTES: u64 = 16 << 20;
const TOP_KEYS: [&str; 4] = ["name", "cache", "defaults", "step"];
const STEP_KEYS: [&str; 8] =
    ["name", "run", "inputs", "outputs", "after", "each", "gather", "cache"];
/// Job options that make no sense for a step, and what to do instead.
const REFUSED_OPTIONS: [(&str, &str); 5] = [
    ("array", "use `each`"),
    ("after-each", "use `each`"),
    ("cwd", "steps run in the file's folder, so use `cd` in the command"),
    ("key", "the cache already makes a run safe to repeat"),
    ("now", "steps wait for each other"),
];

pub struct SourceFile {
    /// The path as the user gave it.
    pub path: PathBuf,
    text: String,
}

/// A value, and its byte offset in the file.
#[derive(Debug, Clone)]
pub struct Located {
    pub text: String,
    pub at: usize,
}

#[derive(Default)]
pub struct WorkflowDocument {
    pub name: Option<String>,
    pub cache: Option<Located>,
    pub steps: Vec<StepEntry>,
}

/// One `[[step]]` of the file, which `each` may expand into many steps.
pub struct StepEntry {
    pub name: Located,
    pub run: Option<Located>,
    pub inputs: Vec<Located>,
    pub outputs: Vec<Located>,
    pub after: Vec<Located>,
    pub gather: Vec<Located>,
    pub each: Option<Each>,
    pub is_cached: bool,
    /// The options of `[defaults]`, followed by the step's own.
    pub options: Vec<OptionSetting>,
    /// How many of `options` come from `[defaults]`.
    pub default_count: usize,
}

pub type OptionSetting = (&'static OptionSyntax, Located);

pub enum Each {
    List(Vec<Located>),
    /// A glob, or a range of numbers.
    Pattern(Located),
}

type Value<'a> = Spanned<DeValue<'a>>;

impl SourceFile {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let (mut bytes, name) = (Vec::new(), printable(path.as_os_str().as_encoded_bytes()));
        std::fs::File::open(path)
            .and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| invalid!("cannot read {name}: {error}"))?;
        if bytes.len() as u64 > FILE_BYTES {
            return Err(invalid!("{name} is larger than the limit of {}", Size(FILE_BYTES)));
        }
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(invalid!("{name} is saved as UTF-16; save it as UTF-8"));
        }
        let text = String::from_utf8(bytes).map_err(|error| {
            let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = good.split(|&byte| byte == b'\n').count();
            invalid!("{name}:{line}: this is not UTF-8; save the file as UTF-8")
        })?;
        // A carriage return in a command of several lines would reach the shell.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { path: path.into(), text })
    }

    pub fn line(&self, at: usize) -> usize {
        self.text.as_bytes()[..at.min(self.text.len())].split(|&byte| byte == b'\n').count()
    }

    /// An error that names the file and the line, and quotes the line.
    pub fn error(&self, at: usize, message: impl Display) -> Invalid {
        let number = self.line(at);
        let line = self.text.lines().nth(number - 1).unwrap_or_default().trim().replace('\t', " ");
        let (message, line) = (printable(message.to_string()), printable(shortened(line, 200)));
        invalid!("{}:{number}: {message}\n    {line}", self.path.display())
    }

    pub fn parse(&self) -> Result<WorkflowDocument, Invalid> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            self.error(error.span().map_or(0, |span| span.start), error.message())
        })?;
        let (mut document, mut defaults, mut steps) =
            (WorkflowDocument::default(), Vec::new(), &[][..]);
        for (key, value) in table.get_ref() {
            match key.get_ref().to_ascii_lowercase().as_str() {
                "name" => document.name = Some(self.name("workflow", value)?.text),
                "cache" => document.cache = Some(self.scalar(value)?),
                "defaults" => {
                    for (key, value) in self.table(value, "write it as [defaults]")? {
                        self.setting(key, value, &[], &mut defaults)?;
                    }
                }
                "step" => match value.get_ref() {
                    DeValue::Array(list) => steps = list,
                    _ => return Err(self.error(key.span().start, "write each step under [[step]]")),
                },
                _ => return Err(self.unknown(key, TOP_KEYS)),
            }
        }
        document.steps =
            steps.iter().map(|step| self.entry(step, &defaults)).collect::<Result<_, _>>()?;
        match document.steps.is_empty() {
            true => Err(invalid!("{} has no [[step]]", self.path.display())),
            false => Ok(document),
        }
    }

    fn entry(&self, step: &Value, defaults: &[OptionSetting]) -> Result<StepEntry, Invalid> {
        let mut entry = StepEntry {
            name: Located { text: String::new(), at: step.span().start },
            run: None,
            inputs: Vec::new(),
            outputs: Vec::new(),
            after: Vec::new(),
            gather: Vec::new(),
            each: None,
            is_cached: true,
            options: defaults.into(),
            default_count: defaults.len(),
        };
        for (key, value) in self.table(step, "write each step under [[step]]")? {
            match key.get_ref().to_ascii_lowercase().as_str() {
                "name" => entry.name = self.name("step", value)?,
                "run" => entry.run = Some(self.scalar(value)?),
                "inputs" => entry.inputs = self.list(value)?,
                "outputs" => entry.outputs = self.list(value)?,
                "after" => entry.after = self.list(value)?,
                "gather" => entry.gather = self.list(value)?,
                "each" => entry.each = Some(self.each(value)?),
                "cache" => {
                    let wrong =
                        || self.error(value.span().start, "a step's `cache` is true or false");
                    entry.is_cached = value.get_ref().as_bool().ok_or_else(wrong)?;
                }
                _ => self.setting(key, value, &STEP_KEYS, &mut entry.options)?,
            }
        }
        let has = |name| entry.options.iter().any(|(syntax, _)| syntax.name == name);
        let Located { text: name, at } = &entry.name;
        let runs = entry.run.as_ref().is_some_and(|run| !run.text.trim().is_empty());
        let why = match (runs, has("function")) {
            _ if name.is_empty() => "this step has no `name`".into(),
            (false, false) => format!("step {name} has neither `run` nor `function`"),
            (true, true) => format!("step {name} has both `run` and `function`"),
            (true, _) if has("input") => {
                format!("step {name}: `input` is a function's bytes; files go in `inputs`")
            }
            _ => return Ok(entry),
        };
        Err(self.error(*at, why))
    }

    /// Adds a job option. A list repeats it, a table gives it `KEY=VALUE`s, and `false` unsets it.
    fn setting(
        &self,
        key: &Spanned<std::borrow::Cow<str>>,
        value: &Value,
        other_keys: &[&'static str],
        settings: &mut Vec<OptionSetting>,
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
                settings.retain(|(earlier, _)| earlier.name != syntax.name);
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
        let adds_up = ["env", "resource", "require"].contains(&syntax.name)
            || syntax.name.starts_with("after-");
        if values.len() > 1 && !adds_up {
            return Err(
                self.error(value.span().start, format!("`{}` takes one value", syntax.name))
            );
        }
        settings.extend(values.into_iter().map(|value| (syntax, value)));
        Ok(())
    }

    fn each(&self, value: &Value) -> Result<Each, Invalid> {
        match value.get_ref() {
            DeValue::Array(items) if items.is_empty() => {
                Err(self.error(value.span().start, "`each` has no items"))
            }
            DeValue::Array(_) => self.list(value).map(Each::List),
            DeValue::String(_) => self.scalar(value).map(Each::Pattern),
            _ => Err(self.error(
                value.span().start,
                "`each` is a list, a glob such as \"data/*.csv\", or a range such as \"1-100\"",
            )),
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
            DeValue::String(text) => text.to_string(),
            DeValue::Array(_) | DeValue::Table(_) => {
                return Err(self.error(at, "expected a single value"));
            }
            DeValue::Integer(_) => self.text[value.span()].replace('_', ""),
            _ => self.text[value.span()].into(),
        };
        Ok(Located { text, at })
    }

    fn unknown<'k>(
        &self,
        key: &Spanned<std::borrow::Cow<str>>,
        known: impl IntoIterator<Item = &'k str>,
    ) -> Invalid {
        let near = suggestion(key.get_ref(), known);
        self.error(key.span().start, format!("unknown key `{}`{near}", key.get_ref()))
    }
}
