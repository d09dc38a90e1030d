//! The variables and the files that a command names.
//!
//! Naming too much costs at most a needless rerun, and naming too little gives a stale result. So
//! any word may be a variable's name or a path, in any language.

use std::collections::{BTreeSet, HashMap};

use bstr::{BString, ByteSlice};
use xce_model::job::variables::{Submitter, is_never_inherited};

use super::CommandTemplate;
use super::nested::is_interpreter;
use super::syntax::{Command, Part, Role, Word, is_in_identifier};
use crate::language::glob::Glob;
use crate::language::placeholders::{Braced, Meaning, Scope, Segment, spelt};

/// The variables that every shell sets for itself.
const SHELL_VARIABLES: [&str; 3] = ["_", "OLDPWD", "SHLVL"];
/// The programs whose arguments they change, make or remove.
const WRITERS: [&str; 7] = ["tee", "touch", "rm", "rmdir", "mkdir", "mkfifo", "truncate"];
const READERS: [&str; 14] = [
    "cat", "zcat", "head", "tail", "grep", "wc", "cut", "paste", "join", "diff", "cmp", "source",
    ".", "jq",
];
/// How many folders of `cd` a relative path is tried in.
const MOST_FOLDERS: usize = 4;
const LONGEST_PATH: usize = 4096;

/// The variables that a step inherits from this process.
pub struct Variables(HashMap<String, BString>);

impl Variables {
    pub fn inherited(folder: &str) -> Self {
        let environment = xce_system::capture_environment().variables;
        let submitter = Submitter::with(environment.iter().map(|entry| entry.as_bytes()));
        let entries = environment.iter().filter(|entry| !submitter.is_described_by(entry));
        let all = entries.filter_map(|entry| {
            let (name, value) = entry.split_once_str("=")?;
            let is_inherited =
                |it: &&str| !is_never_inherited(name) && !SHELL_VARIABLES.contains(it);
            Some((name.to_str().ok().filter(is_inherited)?.into(), value.into()))
        });
        Self(all.chain([("PWD".into(), folder.into())]).collect())
    }

    pub fn get(&self, name: &str) -> Option<&BString> {
        self.0.get(name)
    }
}

/// A word that may be a path or a glob.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mention {
    pub segments: Vec<Segment>,
    pub kind: MentionKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MentionKind {
    /// The command plainly writes the file.
    Written,
    /// The command plainly only reads the file.
    Read,
    /// The word is a program's name, to be looked for on the `PATH`.
    Program,
    /// The command probably writes the file.
    Destination,
    Argument,
    /// The text is only part of a word, such as of a quoted program.
    Fragment,
}

impl CommandTemplate {
    /// The words of the command that could be the names of variables.
    pub fn identifiers(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        let mut rest = self.text.as_str();
        while let Some(start) = rest.bytes().position(is_in_identifier) {
            let length = rest[start..].bytes().take_while(|&byte| is_in_identifier(byte)).count();
            let (lead, name, after) =
                (&rest[..start], &rest[start..start + length], &rest[start + length..]);
            let is_expanded = lead.ends_with(['$', '(']) || lead.ends_with("${");
            // Neither `NAME=value` nor `out/NAME.txt` reads a variable.
            let is_assigned = after.starts_with('=') && !after.starts_with("==");
            if is_expanded || !(is_assigned || lead.ends_with('/') && after.starts_with(['/', '.']))
            {
                names.insert(name);
            }
            rest = after;
        }
        names.extend(self.text.contains("~/").then_some("HOME"));
        names
    }

    /// The words of one step's command that could be paths. `variable` gives the step's variables.
    pub fn mentions(
        &self,
        scope: Scope,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Vec<Mention> {
        let mut finder = Finder {
            slots: self.slots(),
            scope,
            variable,
            assigned: HashMap::new(),
            folders: Vec::new(),
            has_moved: false,
            found: Vec::new(),
        };
        match &self.script {
            Some(script) => {
                for command in &script.commands {
                    finder.command(command);
                }
            }
            None => finder.fragments(&self.fill(scope).unwrap_or_default()),
        }
        if let super::Interpreter::Other(line) = &self.interpreter {
            finder.fragments(line.trim_start_matches("#!"));
        }
        finder.found
    }
}

struct Finder<'a> {
    slots: Vec<Braced<'a>>,
    scope: Scope<'a>,
    variable: &'a dyn Fn(&str) -> Option<String>,
    /// The variables that the script has set so far, with their values if those are known.
    assigned: HashMap<String, Option<String>>,
    /// The folders that the script has entered so far.
    folders: Vec<String>,
    /// The script has left the workflow's folder, perhaps for one that is not known.
    has_moved: bool,
    found: Vec<Mention>,
}

impl Finder<'_> {
    fn command(&mut self, command: &Command) {
        let program = command.program();
        let is_only_shown = ["echo", "printf"].contains(&program.as_str())
            && command.piped_to.is_none()
            && !command.is_nested;
        let first = command.arguments().next().map(|(at, _)| at);
        let script = command.arguments().skip(1).find(|(_, word)| !word.start().starts_with('-'));
        let script = script.filter(|_| is_interpreter(&program)).map(|(at, _)| at);
        for (at, word) in command.words.iter().enumerate() {
            let value = self.value(word);
            let text = value.as_deref().and_then(spelt);
            let kind = match word.role {
                Role::Written => MentionKind::Written,
                Role::Read => MentionKind::Read,
                Role::Document => MentionKind::Fragment,
                Role::Argument if Some(at) == first => match &text {
                    Some(text) if !text.contains('/') => MentionKind::Program,
                    _ => MentionKind::Read,
                },
                Role::Argument if first.is_none_or(|first| at < first) || program == "export" => {
                    let Some(name) = word.assigned() else { continue };
                    let value = text.as_ref().and_then(|text| text.get(name.len() + 1..));
                    self.assigned.insert(name.into(), value.map(Into::into));
                    MentionKind::Fragment
                }
                Role::Argument if ["cd", "pushd"].contains(&program.as_str()) => {
                    self.enter(text);
                    continue;
                }
                Role::Argument if is_only_shown => continue,
                Role::Argument if WRITERS.contains(&program.as_str()) => MentionKind::Written,
                Role::Argument if Some(at) == script || READERS.contains(&program.as_str()) => {
                    MentionKind::Read
                }
                Role::Argument if is_destination(command, &program, at) => MentionKind::Destination,
                Role::Argument => MentionKind::Argument,
            };
            // A pattern in a test is matched against text, and not against files.
            let is_pattern = value.as_deref().is_some_and(Glob::is_one);
            if is_pattern && ["case", "[["].contains(&program.as_str()) {
                continue;
            }
            let is_compound = text.as_ref().is_some_and(|text| !text.chars().all(is_in_path));
            match (&text, kind) {
                (_, MentionKind::Written) => {}
                (Some(text), _) if is_compound => self.fragments(text),
                (Some(_), _) => {}
                (None, _) => self.known_parts(word),
            }
            if let Some((_, value)) = text.as_ref().and_then(|text| text.split_once('=')) {
                let is_changed = matches!(kind, MentionKind::Written | MentionKind::Destination);
                let kind = if is_changed { kind } else { MentionKind::Argument };
                self.add(vec![Segment::Literal(value.into())], kind);
            }
            if let Some(segments) = value.filter(|_| kind != MentionKind::Fragment) {
                for segments in with_braces_expanded(segments) {
                    self.add(segments, kind);
                }
            }
        }
    }

    fn enter(&mut self, folder: Option<String>) {
        self.has_moved = true;
        let Some(folder) = folder else { return };
        let nested = self.folders.last().map(|outer| format!("{outer}/{folder}"));
        self.folders.extend([folder].into_iter().chain(nested));
        self.folders.truncate(MOST_FOLDERS);
    }

    /// The word as the shell would expand it, if that can be told now.
    fn value(&self, word: &Word) -> Option<Vec<Segment>> {
        let mut segments = Vec::new();
        for (position, part) in word.parts.iter().enumerate() {
            match part {
                Part::Bare(text) if position == 0 && text.starts_with("~/") => {
                    let home = Segment::Literal((self.variable)("HOME")?);
                    segments.extend([home, Segment::Written(text[1..].into())]);
                }
                Part::Bare(text) => segments.push(Segment::Written(text.clone())),
                Part::Quoted(text) => segments.push(Segment::Literal(text.clone())),
                Part::Variable(name) => {
                    let value =
                        self.assigned.get(name).cloned().unwrap_or_else(|| (self.variable)(name));
                    segments.push(Segment::Literal(value.filter(|it| it.len() <= LONGEST_PATH)?));
                }
                Part::Slot(slot) => match self.words_of(*slot)[..] {
                    [word] => segments.push(Segment::Literal(word.into())),
                    _ => return None,
                },
                Part::Computed => return None,
            }
        }
        Some(segments)
    }

    fn words_of(&self, slot: usize) -> Vec<&str> {
        match self.slots.get(slot).map(|slot| self.scope.look_up(slot.name)) {
            Some(Ok(Meaning::Words { words, .. })) => words,
            _ => Vec::new(),
        }
    }

    /// Looks through the parts of a word that cannot be expanded as a whole.
    fn known_parts(&mut self, word: &Word) {
        for part in &word.parts {
            let texts = match part {
                Part::Bare(text) | Part::Quoted(text) => vec![text.trim_end_matches('}').into()],
                Part::Variable(name) => Vec::from_iter((self.variable)(name)),
                // The inputs and outputs are declared, and may be many.
                Part::Slot(slot) if self.slots.get(*slot).is_some_and(Braced::is_for_files) => {
                    Vec::new()
                }
                Part::Slot(slot) => self.words_of(*slot).into_iter().map(String::from).collect(),
                Part::Computed => Vec::new(),
            };
            for text in texts {
                self.fragments(&text);
                // In `$(dirname "$0")/tool.py` the unknown folder may well be this one.
                self.fragments(text.trim_start_matches('/'));
            }
        }
    }

    /// Adds each run of a text that could be a path, and each stretch between quotes.
    fn fragments(&mut self, text: &str) {
        let quoted = text.split(['"', '\'']).filter(|it| it.contains(' ') && !it.contains('\n'));
        let mut before = "";
        for fragment in text.split_inclusive(|it| !is_in_path(it)) {
            let is_written = before.ends_with('>');
            let kind = if is_written { MentionKind::Written } else { MentionKind::Fragment };
            self.add(
                vec![Segment::Literal(fragment.trim_end_matches(|it| !is_in_path(it)).into())],
                kind,
            );
            if !fragment.trim().is_empty() {
                before = fragment.trim_end();
            }
        }
        for fragment in quoted {
            self.add(vec![Segment::Literal(fragment.into())], MentionKind::Fragment);
        }
    }

    fn add(&mut self, segments: Vec<Segment>, kind: MentionKind) {
        let text = spelt(&segments).unwrap_or_default();
        if text.is_empty()
            || text.len() > LONGEST_PATH
            || text.starts_with('-')
            || text.contains('\n')
        {
            return;
        }
        for folder in
            self.folders.iter().filter(|_| !text.starts_with('/') && kind != MentionKind::Program)
        {
            let lead = Segment::Literal(format!("{folder}/"));
            self.found.push(Mention { segments: [&[lead], &segments[..]].concat(), kind });
        }
        if !self.has_moved || text.starts_with('/') || !Glob::is_one(&segments) {
            self.found.push(Mention { segments, kind });
        }
    }
}

/// Whether an argument is the last of a copy, a log, or the value of an option such as `--out-dir`.
fn is_destination(command: &Command, program: &str, at: usize) -> bool {
    const OPTIONS: [&str; 8] = ["out", "log", "tmp", "temp", "scratch", "work", "cache", "report"];
    let word = &command.words[at];
    let before = at.checked_sub(1).map_or("", |before| command.words[before].start());
    let option = word.start().split_once('=').map_or(before, |(option, _)| option);
    let name = option.trim_start_matches('-').to_ascii_lowercase();
    let is_place = |rest: &str| {
        ["", "put", "dir", "file", "putdir", "putfile", "prefix"]
            .contains(&&*rest.replace(['-', '_'], ""))
    };
    let is_last = command.words[at + 1..].iter().all(|word| word.role != Role::Argument);
    option == "-o"
        || (option.starts_with('-')
            && OPTIONS.iter().any(|it| name.strip_prefix(it).is_some_and(is_place)))
        || (is_last && ["cp", "mv", "ln", "rsync", "install"].contains(&program))
        || matches!(word.parts.last(), Some(Part::Bare(end) | Part::Quoted(end)) if end.ends_with(".log"))
}

fn is_in_path(character: char) -> bool {
    character.is_alphanumeric() || "_-./+~%#".contains(character)
}

/// The words that Bash makes of the first list in a word such as `x.{a,b}`.
fn with_braces_expanded(segments: Vec<Segment>) -> Vec<Vec<Segment>> {
    const MOST_WORDS: usize = 64;
    let expand = |(at, segment): (usize, &Segment)| {
        let Segment::Written(text) = segment else { return None };
        let (before, rest) = text.split_once('{')?;
        let (list, after) = rest.split_once('}').filter(|(list, _)| list.contains(','))?;
        let word = |choice| {
            let mut word = segments.clone();
            word[at] = Segment::Written(format!("{before}{choice}{after}"));
            word
        };
        Some(list.split(',').take(MOST_WORDS).map(word).collect())
    };
    let expanded = segments.iter().enumerate().find_map(expand);
    expanded.unwrap_or_else(|| vec![segments])
}
