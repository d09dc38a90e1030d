//! The variables and the files that a command names.
//!
//! Naming too much costs at most a needless rerun, and naming too little gives a stale result. So
//! any word may be a variable's name or a path, in any language.

mod values;

use std::collections::{BTreeSet, HashMap};

use bstr::{BString, ByteSlice};
use xce_model::job::variables::{Submitter, is_never_inherited};

use super::CommandTemplate;
use super::nested::{Reader, is_interpreter};
use super::syntax::{Command, Part, Role, Script, Word, is_in_identifier};
use crate::language::glob::Glob;
use crate::language::placeholders::{Braced, Meaning, Scope, Segment, spelt};

/// The variables that every shell sets for itself.
const SHELL_VARIABLES: [&str; 3] = ["_", "OLDPWD", "SHLVL"];
/// The programs whose arguments they change, make or remove.
const WRITERS: [&str; 6] = ["tee", "rm", "rmdir", "mkdir", "mkfifo", "truncate"];
const READERS: [&str; 14] = [
    "cat", "zcat", "head", "tail", "grep", "wc", "cut", "paste", "join", "diff", "cmp", "source",
    ".", "jq",
];
/// The programs that run another program, which one of their arguments names.
const LAUNCHERS: [&str; 18] = [
    "command", "env", "exec", "find", "flock", "ionice", "mpiexec", "mpirun", "nice", "nohup",
    "numactl", "parallel", "srun", "stdbuf", "taskset", "time", "timeout", "xargs",
];
/// The options whose value is what the names of an index's files start with.
const PREFIX_OPTIONS: [&str; 6] = ["-x", "-db", "--db", "--index", "--bfile", "--pfile"];
/// How many shells within shells are read.
const MOST_SHELLS: usize = 2;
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
    /// For a program, the `PATH` that the script has set.
    pub search_path: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MentionKind {
    /// The command plainly writes the file.
    Written,
    /// The command sets the file's times, and may leave its contents alone.
    Touched,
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

impl MentionKind {
    /// Whether the command plainly changes the file, so that this mention is no reason to count it.
    pub fn is_change(self) -> bool {
        matches!(self, Self::Written | Self::Touched)
    }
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
            search_path: None,
            depth: 0,
            found: Vec::new(),
        };
        match &self.script {
            Some(script) => finder.script(script),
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
    /// The variables that the script has set so far, each with the values that it is known to take.
    assigned: HashMap<String, Vec<String>>,
    /// The `PATH` that the script has set.
    search_path: Option<String>,
    /// How many shells have been entered, as by `sh -c`.
    depth: usize,
    /// The folders that the script has entered so far.
    folders: Vec<String>,
    /// The script has left the workflow's folder, perhaps for one that is not known.
    has_moved: bool,
    found: Vec<Mention>,
}

impl Finder<'_> {
    fn script(&mut self, script: &Script) {
        for position in 0..script.commands.len() {
            self.command(script, position);
        }
    }

    fn command(&mut self, script: &Script, position: usize) {
        let command = &script.commands[position];
        let program = command.program();
        let is_only_shown = ["echo", "printf"].contains(&program.as_str())
            && command.piped_to.is_none()
            && !command.is_nested;
        let first = command.arguments().next().map(|(at, _)| at);
        let source = command.arguments().skip(1).find(|(_, word)| !word.start().starts_with('-'));
        let source = source.filter(|_| is_interpreter(&program)).map(|(at, _)| at);
        let declares = ["export", "local", "declare", "readonly"].contains(&program.as_str());
        for (at, word) in command.words.iter().enumerate() {
            let values = self.values(word);
            let text = values.first().and_then(|it| spelt(it));
            let kind = match word.role {
                Role::Written => MentionKind::Written,
                Role::Read => MentionKind::Read,
                Role::Document => MentionKind::Fragment,
                Role::Argument if Some(at) == first => match &text {
                    Some(text) if !text.contains('/') => MentionKind::Program,
                    _ => MentionKind::Read,
                },
                Role::Argument if first.is_none_or(|first| at < first) || program == "export" => {
                    if word.assigned().is_none() {
                        continue;
                    }
                    MentionKind::Fragment
                }
                Role::Argument if ["cd", "pushd"].contains(&program.as_str()) => {
                    self.enter(text);
                    continue;
                }
                Role::Argument if is_only_shown && !values.iter().any(|it| Glob::is_one(it)) => {
                    continue;
                }
                Role::Argument if program == "touch" => MentionKind::Touched,
                Role::Argument if WRITERS.contains(&program.as_str()) => MentionKind::Written,
                Role::Argument if Some(at) == source || READERS.contains(&program.as_str()) => {
                    MentionKind::Read
                }
                Role::Argument if is_destination(command, &program, at) => MentionKind::Destination,
                Role::Argument => MentionKind::Argument,
            };
            if values.is_empty() && !kind.is_change() {
                self.known_parts(word);
            }
            if word.role == Role::Argument && (declares || first.is_none_or(|first| at < first)) {
                self.assign(word, &values);
            }
            let is_script = self.depth < MOST_SHELLS
                && word.parts.iter().any(|part| matches!(part, Part::Quoted(_)))
                && matches!(script.reader_of(position, at), Some(Reader::Shell(_)));
            // A pattern in a test is matched against text, and not against files.
            let is_test = ["case", "[["].contains(&program.as_str());
            for segments in values.into_iter().filter(|it| !is_test || !Glob::is_one(it)) {
                let text = spelt(&segments).unwrap_or_default();
                if word.role == Role::Argument && !kind.is_change() {
                    self.implied(command, &program, at, &text);
                }
                if is_script {
                    self.nested_shell(&text);
                }
                self.word(segments, &text, kind);
            }
        }
        if program == "for" {
            self.assign_loop_variable(script, position);
        }
    }

    fn word(&mut self, segments: Vec<Segment>, text: &str, kind: MentionKind) {
        if !kind.is_change() && !text.chars().all(is_in_path) {
            self.fragments(text);
        }
        if let Some((_, value)) = text.split_once('=') {
            let is_changed = kind.is_change() || kind == MentionKind::Destination;
            let kind = if is_changed { kind } else { MentionKind::Argument };
            self.add(vec![Segment::Literal(value.into())], kind);
        }
        if kind != MentionKind::Fragment {
            self.add(segments, kind);
        }
    }

    /// Adds the files that an argument stands for without being their path.
    fn implied(&mut self, command: &Command, program: &str, at: usize, text: &str) {
        let before = at.checked_sub(1).map_or("", |before| command.words[before].start());
        let literal = |text: &str| Segment::Literal(text.into());
        if LAUNCHERS.contains(&program) && !text.contains(['/', '=']) {
            self.add(vec![literal(text)], MentionKind::Program);
        }
        let searches_here =
            || command.arguments().nth(1).is_some_and(|(_, it)| matches!(it.start(), "." | "./"));
        match before {
            "-m" if command.words[..at].iter().any(|it| it.start().contains("python")) => {
                self.module(text)
            }
            "-name" if program == "find" && searches_here() => {
                self.add(vec![Segment::Written(format!("**/{text}"))], MentionKind::Fragment);
            }
            _ if PREFIX_OPTIONS.contains(&before) && text.ends_with(char::is_alphanumeric) => {
                self.add(vec![literal(text), Segment::Written(".*".into())], MentionKind::Fragment);
            }
            _ => {}
        }
        // A short option may have its value attached, as in `-fx.awk`.
        if let Some((option, value)) = text.split_at_checked(2)
            && option.starts_with('-')
            && option != "--"
            && value.contains(['.', '/'])
        {
            let kind =
                if option == "-o" { MentionKind::Destination } else { MentionKind::Argument };
            self.add(vec![literal(value)], kind);
        }
    }

    /// Adds the sources that a Python module would have if it were in the step's folder.
    fn module(&mut self, name: &str) {
        let top = name.split('.').next().unwrap_or_default();
        if !top.is_empty() && top.bytes().all(is_in_identifier) {
            self.add(vec![Segment::Literal(format!("{top}.py"))], MentionKind::Fragment);
            self.add(vec![Segment::Written(format!("{top}/**/*.py"))], MentionKind::Fragment);
        }
    }

    fn nested_shell(&mut self, text: &str) {
        let outer = (self.has_moved, self.assigned.clone(), self.search_path.clone());
        self.depth += 1;
        self.script(&Script::parse(text));
        self.depth -= 1;
        (self.has_moved, self.assigned, self.search_path) = outer;
    }

    fn enter(&mut self, folder: Option<String>) {
        self.has_moved = true;
        let Some(folder) = folder else { return };
        let nested = self.folders.last().map(|outer| format!("{outer}/{folder}"));
        self.folders.extend([folder].into_iter().chain(nested));
        self.folders.truncate(MOST_FOLDERS);
    }

    fn is_for_files(&self, slot: usize) -> bool {
        self.slots.get(slot).is_some_and(Braced::is_for_files)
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
                Part::Modified { name, operand, .. } => {
                    Vec::from_iter((self.variable)(name).into_iter().chain([operand.clone()]))
                }
                Part::Slot(slot) if self.is_for_files(*slot) => Vec::new(),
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
        for statement in text.split([';', '\n']).map(str::trim_start) {
            let modules = statement
                .strip_prefix("import ")
                .or_else(|| Some(statement.strip_prefix("from ")?.split_once(" import ")?.0));
            for module in modules.into_iter().flat_map(|it| it.split(',')) {
                self.module(module.split_whitespace().next().unwrap_or_default());
            }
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
            let segments = [&[lead], &segments[..]].concat();
            self.found.push(Mention { segments, kind, search_path: None });
        }
        if !self.has_moved || text.starts_with('/') || !Glob::is_one(&segments) {
            let search_path =
                self.search_path.as_ref().filter(|_| kind == MentionKind::Program).cloned();
            self.found.push(Mention { segments, kind, search_path });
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
