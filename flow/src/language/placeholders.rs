//! Placeholders such as `{sample}`: finding them in a text, and what each stands for in one step.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use xce_cli::format::joined;
use xce_model::text::suggestion;
use xce_model::units::Size;
use xce_model::{Invalid, invalid};

/// The limit on the text of all steps together, which fan-outs and placeholders multiply.
const EXPANDED_BYTES: usize = 256 << 20;
/// About what a piece of text costs in memory besides its bytes.
const OVERHEAD_BYTES: usize = 48;
const BUILT_IN: [&str; 6] = ["item", "stem", "inputs", "outputs", "input", "output"];
/// The words that stand alone in braces in awk's programs and Go's templates.
const OTHER_LANGUAGES: [&str; 9] =
    ["print", "next", "nextfile", "exit", "getline", "break", "continue", "end", "else"];

pub enum Piece<'a> {
    Text(&'a str),
    Braced(Braced<'a>),
}

/// A name in braces, which may or may not be a placeholder.
#[derive(Clone, Copy)]
pub struct Braced<'a> {
    pub name: &'a str,
    /// The name with its braces.
    pub written: &'a str,
    /// The braces are doubled, which stands for the text `{name}`.
    pub is_escaped: bool,
}

impl Braced<'_> {
    pub fn is_for_files(&self) -> bool {
        matches!(self.name.split('.').next(), Some("inputs" | "outputs" | "input" | "output"))
    }
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_alphabetic() || it == '_')
        && text.chars().all(is_in_name)
        && !text.contains("..")
        && !text.ends_with(['.', '-'])
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.".contains(character)
}

/// The spelling by which names are compared: in lower case, and with `_` for `-`.
pub fn normal_name(name: &str) -> Cow<'_, str> {
    match name.contains(|it: char| it.is_uppercase() || it == '-') {
        true => name.to_lowercase().replace('-', "_").into(),
        false => name.into(),
    }
}

/// Splits a text at its names in braces. `${name}` is left to the shell.
pub fn split(template: &str) -> Vec<Piece<'_>> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (open, _) in template.match_indices('{') {
        let (before, rest) = (&template[..open], &template[open + 1..]);
        let name = &rest[..rest.find(|it| !is_in_name(it)).unwrap_or(rest.len())];
        let after = &rest[name.len()..];
        if !is_name(name) || !after.starts_with('}') || before.ends_with('$') {
            continue;
        }
        let is_escaped = before.ends_with('{') && after.starts_with("}}");
        let extra = usize::from(is_escaped);
        let span = open - extra..open + name.len() + 2 + extra;
        let braced = Braced { name, written: &template[span.clone()], is_escaped };
        pieces.extend([Piece::Text(&template[done..span.start]), Piece::Braced(braced)]);
        done = span.end;
    }
    pieces.push(Piece::Text(&template[done..]));
    pieces
}

/// The names in a text's braces, in their normal spelling and without a suffix such as `.stem`.
pub fn names_in(template: &str) -> impl Iterator<Item = String> {
    split(template).into_iter().filter_map(|piece| match piece {
        Piece::Braced(braced) => normal_name(braced.name).split('.').next().map(Into::into),
        Piece::Text(_) => None,
    })
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Value {
    Text(Rc<str>),
    Path(Rc<str>),
    List(Rc<[String]>),
    /// The value depends on files that have yet to be made.
    Pending,
    /// Using the value is a mistake, for this reason.
    Unusable(Rc<str>),
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Path(text) => Some(text),
            _ => None,
        }
    }
}

/// The values of one step of a fan-out.
#[derive(Debug, Clone, Default)]
pub struct Values {
    pub named: Vec<(Rc<str>, Value)>,
    /// The values come from a sheet that has yet to be made, so any other name may be a column.
    pub is_open: bool,
}

impl Values {
    pub fn get(&self, name: &str) -> Option<&Value> {
        let found = self.named.iter().find(|(own, _)| **own == *name).map(|(_, value)| value);
        found.or(self.is_open.then_some(&Value::Pending))
    }
}

/// A step's inputs or its outputs.
#[derive(Default)]
pub struct PathList {
    pub all: Vec<String>,
    pub named: BTreeMap<String, Vec<String>>,
}

/// What all of a workflow's steps share.
pub struct Globals {
    pub params: BTreeMap<String, Value>,
    /// The names that the paths of any step use, and that are therefore meant as placeholders.
    pub path_names: BTreeSet<String>,
    spent_bytes: Cell<usize>,
}

impl Globals {
    pub fn new(params: BTreeMap<String, Value>, path_names: BTreeSet<String>) -> Self {
        Self { params, path_names, spent_bytes: Cell::new(0) }
    }

    /// Counts a piece of text towards the limit on the size of the expanded workflow.
    pub fn charge(&self, bytes: usize) -> Result<(), Invalid> {
        self.spent_bytes.set(self.spent_bytes.get().saturating_add(bytes + OVERHEAD_BYTES));
        self.check_room(0)
    }

    /// Fails if this many more bytes would exceed the limit. They are not counted.
    pub fn check_room(&self, bytes: usize) -> Result<(), Invalid> {
        match self.spent_bytes.get().saturating_add(bytes) > EXPANDED_BYTES {
            true => Err(invalid!(
                "the commands, paths and options of all steps may take at most {}",
                Size(EXPANDED_BYTES as u64)
            )),
            false => Ok(()),
        }
    }
}

/// What the placeholders stand for in one step.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub globals: &'a Globals,
    pub values: &'a Values,
    /// The step's inputs and outputs, which only commands and options can refer to.
    pub files: Option<[&'a PathList; 2]>,
}

pub enum Meaning<'a> {
    Words {
        words: Vec<&'a str>,
        are_paths: bool,
    },
    Pending,
    /// The name is no placeholder.
    None,
}

/// A part of a path or a glob.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Segment {
    /// Text from the workflow file or a parameter, in which wildcards count.
    Written(String),
    /// A step's value, in which they do not.
    Literal(String),
    /// A name that stands for any text within one file name.
    Capture(String),
}

/// The path that the segments spell, unless one of them is a capture.
pub fn spelt(segments: &[Segment]) -> Option<String> {
    let texts = segments.iter().map(|segment| match segment {
        Segment::Written(text) | Segment::Literal(text) => Some(text.as_str()),
        Segment::Capture(_) => None,
    });
    texts.collect()
}

impl<'a> Scope<'a> {
    pub fn look_up(&self, written: &str) -> Result<Meaning<'a>, Invalid> {
        let name = normal_name(written);
        let name =
            if name == "stem" && self.values.get("stem").is_none() { "item.stem" } else { &name };
        let (head, suffix) = name.split_once('.').map_or((name, None), |(a, b)| (a, Some(b)));
        let own = self.values.named.iter().find(|(own, _)| **own == *head).map(|(_, value)| value);
        let value = match (own, self.globals.params.get(head)) {
            (Some(_), Some(_)) => {
                return Err(invalid!(
                    "{{{head}}} is both a parameter and a value of `each`; rename one"
                ));
            }
            (own, param) => own.or(param),
        };
        let (words, are_paths) = match (value, head, self.files) {
            (None, "inputs" | "input", Some([list, _]))
            | (None, "outputs" | "output", Some([_, list])) => {
                return list.meaning(head, suffix);
            }
            (None, "item", _) if self.values.named.is_empty() && !self.values.is_open => {
                return Err(invalid!("{{{written}}} needs `each`"));
            }
            (None, ..) if self.values.is_open => return Ok(Meaning::Pending),
            (None, ..) => return Ok(Meaning::None),
            (Some(Value::Pending), ..) => return Ok(Meaning::Pending),
            (Some(Value::Unusable(why)), ..) => return Err(invalid!("{{{written}}}: {why}")),
            (Some(Value::Text(text)), ..) => (vec![&**text], false),
            (Some(Value::Path(path)), ..) => (vec![&**path], true),
            (Some(Value::List(list)), ..) => (list.iter().map(String::as_str).collect(), false),
        };
        let stem =
            |word: &'a str| Path::new(word).file_stem().and_then(|it| it.to_str()).unwrap_or(word);
        Ok(match suffix {
            None => Meaning::Words { words, are_paths },
            Some("stem") => {
                Meaning::Words { words: words.into_iter().map(stem).collect(), are_paths: false }
            }
            Some(_) => Meaning::None,
        })
    }

    fn known_names(&self) -> impl Iterator<Item = &'a str> {
        let own = self.values.named.iter().map(|(name, _)| &**name);
        let is_usable = |name: &&str| self.files.is_some() && name.ends_with('s');
        let has_item = self.values.get("item").is_some();
        let built_in = BUILT_IN.into_iter().filter(move |&it| has_item && it == "stem");
        let files = Vec::from_iter(BUILT_IN.into_iter().filter(is_usable));
        own.chain(built_in).chain(files).chain(self.globals.params.keys().map(String::as_str))
    }

    /// Whether a name that is no placeholder looks as if it was meant as one.
    fn looks_meant(&self, written: &str) -> bool {
        let name = normal_name(written);
        let head = name.split('.').next().unwrap_or_default();
        let is_near = |known: &str| {
            let most = [0, 0, 0, 1, 1, 1].get(head.len()).copied().unwrap_or(2);
            head.len().abs_diff(known.len()) <= most
                && strsim::damerau_levenshtein(head, known) <= most
        };
        self.globals.path_names.contains(head) || self.known_names().chain(BUILT_IN).any(is_near)
    }

    pub fn unknown(&self, braced: Braced) -> Invalid {
        let known = Vec::from_iter(self.known_names().take(40).map(|name| format!("{{{name}}}")));
        let near = suggestion(braced.name, self.known_names());
        let hint = match near.split('`').nth(1) {
            Some(near) => format!("did you mean `{{{near}}}`?"),
            None if known.is_empty() => "the step has no `each`".into(),
            None => format!("here there are {}", joined(known, ", ")),
        };
        invalid!(
            "there is no placeholder {} (for that text, write {{{0}}}); {hint}",
            braced.written
        )
    }

    /// What a name in a command or an option stands for: its words, or else its own text. With
    /// `is_suspect`, any name that is no placeholder is a mistake.
    pub fn resolve(&self, braced: Braced<'a>, is_suspect: bool) -> Result<Resolved<'a>, Invalid> {
        let is_mistake = || {
            !OTHER_LANGUAGES.contains(&braced.name) && (is_suspect || self.looks_meant(braced.name))
        };
        let meaning = self.look_up(braced.name);
        if braced.is_escaped {
            let needs_escape = !matches!(meaning, Ok(Meaning::None)) || is_mistake();
            let trim = usize::from(needs_escape);
            return Ok(Resolved::Text(&braced.written[trim..braced.written.len() - trim]));
        }
        match meaning? {
            Meaning::Words { words, are_paths } => {
                self.globals.charge(words.iter().map(|word| word.len() + 1).sum())?;
                Ok(Resolved::Words { words, are_paths })
            }
            Meaning::Pending => Ok(Resolved::Text(braced.written)),
            Meaning::None if is_mistake() => Err(self.unknown(braced)),
            Meaning::None => Ok(Resolved::Text(braced.written)),
        }
    }

    /// Fills in an option's value or a step's name. `escape` is applied to each value that is put in.
    pub fn text(
        &self,
        template: &'a str,
        escape: impl Fn(&str) -> String,
    ) -> Result<String, Invalid> {
        self.globals.charge(template.len())?;
        let mut text = String::new();
        for piece in split(template) {
            match piece {
                Piece::Text(plain) => text += plain,
                Piece::Braced(braced) => match self.resolve(braced, false)? {
                    Resolved::Text(plain) => text += plain,
                    Resolved::Words { words, .. } => text += &escape(&words.join(" ")),
                },
            }
        }
        Ok(text)
    }

    pub fn has_pending(&self, template: &str) -> bool {
        split(template).into_iter().any(|piece| {
            matches!(piece, Piece::Braced(it) if matches!(self.look_up(it.name), Ok(Meaning::Pending)))
        })
    }

    /// The entries of the list parameter that is all of this text, if it is one.
    pub fn as_list(&self, template: &str) -> Option<&'a [String]> {
        let name = template.strip_prefix('{')?.strip_suffix('}')?;
        match self.globals.params.get(&*normal_name(name))? {
            Value::List(list) => Some(list),
            _ => None,
        }
    }

    /// Fills in a path or a glob. A pending value becomes a capture. So does any unknown name with
    /// `may_capture`, and otherwise such a name is a mistake.
    pub fn segments(&self, template: &str, may_capture: bool) -> Result<Vec<Segment>, Invalid> {
        let mut segments = Vec::new();
        for piece in split(template) {
            // A parameter is filled in as if it had been written in its place.
            let param = match piece {
                Piece::Braced(it) if !it.is_escaped => {
                    self.globals.params.get(&*normal_name(it.name))
                }
                _ => None,
            };
            match (param.and_then(Value::text), &piece) {
                (Some(text), Piece::Braced(braced)) => {
                    self.look_up(braced.name)?;
                    for piece in split(text) {
                        segments.push(self.segment(piece, may_capture)?);
                    }
                }
                _ => segments.push(self.segment(piece, may_capture)?),
            }
        }
        Ok(segments)
    }

    fn segment(&self, piece: Piece, may_capture: bool) -> Result<Segment, Invalid> {
        let segment = match piece {
            Piece::Text(text) => Segment::Written(text.into()),
            Piece::Braced(it) if it.is_escaped => Segment::Literal(format!("{{{}}}", it.name)),
            Piece::Braced(braced @ Braced { name, written, .. }) => match self.look_up(name)? {
                Meaning::Words { words, .. } => match words[..] {
                    [""] => return Err(invalid!("{written} is empty, and so cannot be in a path")),
                    [word] => Segment::Literal(word.into()),
                    _ => {
                        return Err(invalid!(
                            "{written} is a list, and so cannot be part of a path"
                        ));
                    }
                },
                Meaning::None if !may_capture || name.contains('.') => {
                    return Err(self.unknown(braced));
                }
                Meaning::None | Meaning::Pending => Segment::Capture(normal_name(name).into()),
            },
        };
        let (Segment::Written(text) | Segment::Literal(text) | Segment::Capture(text)) = &segment;
        self.globals.charge(text.len()).map(|()| segment)
    }
}

pub enum Resolved<'a> {
    Text(&'a str),
    Words { words: Vec<&'a str>, are_paths: bool },
}

impl PathList {
    fn meaning(&self, kind: &str, name: Option<&str>) -> Result<Meaning<'_>, Invalid> {
        let paths = match name {
            None => &self.all,
            Some(name) => self.named.get(name).ok_or_else(|| {
                let near = suggestion(name, self.named.keys().map(String::as_str));
                invalid!(
                    "{{{kind}.{name}}}: the step has no {} named {name}{near}",
                    kind.trim_end_matches('s')
                )
            })?,
        };
        Ok(Meaning::Words { words: paths.iter().map(String::as_str).collect(), are_paths: true })
    }
}
