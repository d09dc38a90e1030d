//! A step's command: which program runs it, and how values get into it and stay text.

mod named;
mod nested;
pub mod strict;
mod syntax;
#[cfg(test)]
mod tests;

use std::fmt::Write;

use xce_model::job::{JobScript, JobSpec, Options};
use xce_model::text::printable;
use xce_model::{Invalid, invalid};

pub use self::named::{Mention, MentionKind, Variables};
use self::nested::{Reader, SHELLS};
use self::syntax::{Part, Quoting, SLOT, Script, is_in_identifier};
use crate::language::placeholders::{Braced, Piece, Resolved, Scope, split};

/// A longer command becomes a script, as Linux limits the size of one argument.
const LONGEST_ARGUMENT: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Interpreter {
    /// Bash, set up so that any failed command fails the step.
    Strict,
    /// `/bin/sh -c`, as it is.
    Sh,
    /// The program of this `#!` line.
    Other(String),
}

/// A command with placeholders, which is read once for all steps of a fan-out.
pub struct CommandTemplate {
    pub interpreter: Interpreter,
    /// The command without its `#!` line.
    text: String,
    /// The command's syntax, if it is for a shell.
    script: Option<Script>,
}

impl CommandTemplate {
    /// A `#!` line in the command counts before the `shell` key.
    pub fn new(command: &str, shell: Option<&str>) -> Self {
        let words = Vec::from_iter(shell.unwrap_or("bash").split_whitespace());
        let (interpreter, text) = match words.strip_suffix(&["-c"]).unwrap_or(&words) {
            _ if command.trim_start().starts_with("#!") => {
                let text = dedented(command);
                let (line, body) = text.trim_start().split_once('\n').unwrap_or((text.trim(), ""));
                (Interpreter::Other(line.into()), body.into())
            }
            [] | ["bash"] => (Interpreter::Strict, command.into()),
            ["sh" | "/bin/sh"] => (Interpreter::Sh, command.into()),
            words @ ([_] | [_, _]) => {
                (Interpreter::Other(format!("#!{}", words.join(" "))), dedented(command))
            }
            words => (
                Interpreter::Other(format!("#!/usr/bin/env -S {}", words.join(" "))),
                dedented(command),
            ),
        };
        let is_shell = match &interpreter {
            Interpreter::Other(line) => {
                line.split([' ', '\t', '/', '!']).any(|word| SHELLS.contains(&word))
            }
            Interpreter::Strict | Interpreter::Sh => true,
        };
        let script = is_shell.then(|| {
            let pieces = split(&text).into_iter().map(|piece| match piece {
                Piece::Text(text) => text.into(),
                Piece::Braced(_) => SLOT.to_string(),
            });
            Script::parse(&String::from_iter(pieces))
        });
        Self { interpreter, text, script }
    }

    fn slots(&self) -> Vec<Braced<'_>> {
        let braced = |piece| if let Piece::Braced(braced) = piece { Some(braced) } else { None };
        split(&self.text).into_iter().filter_map(braced).collect()
    }

    /// The job that runs the command. For the strict shell, [`strict::harden`] completes it.
    pub fn job(&self, scope: Scope) -> Result<JobSpec, Invalid> {
        let script = |text: String, name| {
            JobSpec::script(JobScript { text: text.into(), options: Options::default() }, [name])
        };
        match (&self.interpreter, self.fill(scope)?) {
            (Interpreter::Strict, text) => script(text, strict::NAME),
            (Interpreter::Sh, text) if text.len() <= LONGEST_ARGUMENT => {
                JobSpec::command(["/bin/sh", "-c", &text])
            }
            (Interpreter::Sh, text) => script(format!("#!/bin/sh\n{text}"), "sh"),
            (Interpreter::Other(line), text) => script(format!("{line}\n{text}"), "script"),
        }
    }

    /// Fills in the placeholders. Each value stays one word, inside quotes or out.
    ///
    /// A value with any character that a shell might act on is assigned to a variable in front of
    /// the command. So the shell never parses it, even where the command has been misread. Where
    /// another program would parse such a value, the command is refused.
    pub fn fill(&self, scope: Scope) -> Result<String, Invalid> {
        scope.globals.charge(self.text.len())?;
        let (mut filled, mut slots) = (Filled::default(), 0..);
        let pieces = split(&self.text);
        for (position, piece) in pieces.iter().enumerate() {
            let braced = match piece {
                Piece::Text(text) => {
                    filled.command += text;
                    continue;
                }
                Piece::Braced(braced) => *braced,
            };
            let number = slots.next().unwrap_or_default();
            let next =
                if let Some(Piece::Text(next)) = pieces.get(position + 1) { next } else { "" };
            let is_redirection = next.starts_with(['<', '>']);
            match scope.resolve(braced, !is_redirection && self.is_suspect(number))? {
                Resolved::Text(text) => filled.command += text,
                Resolved::Words { words, are_paths } => {
                    let quoting = self.quoting(number);
                    for (position, word) in words.into_iter().enumerate() {
                        self.check_value(number, braced, word)?;
                        filled.command += if position > 0 { quoting.syntax().0 } else { "" };
                        filled.add(word, are_paths, quoting, is_redirection);
                    }
                }
            }
        }
        Ok(filled.assignments + &filled.command)
    }

    fn quoting(&self, slot: usize) -> Quoting {
        let slot = self.script.as_ref().and_then(|script| script.slots.get(slot));
        slot.map_or(Quoting::LiteralDocument, |slot| slot.quoting)
    }

    /// Whether a name in braces at this slot can hardly be meant for anything but XCE. Braces in
    /// quoted text are often another language's, and so are those of `xargs -I{name}`.
    fn is_suspect(&self, slot: usize) -> bool {
        let Some(script) = &self.script else { return false };
        let Some((command, word)) = script.slots.get(slot).and_then(|slot| slot.word) else {
            return false;
        };
        let command = &script.commands[command];
        let is_prose =
            |part: &Part| matches!(part, Part::Quoted(text) if text.contains([' ', '\n', '(']));
        let is_word =
            || command.words.get(word).is_some_and(|word| !word.parts.iter().any(is_prose));
        let quoting = self.quoting(slot);
        (quoting == Quoting::Bare || (quoting == Quoting::Double && is_word()))
            && !["xargs", "parallel"].contains(&command.program().as_str())
    }

    /// Refuses a value that would not stay text at this slot.
    fn check_value(&self, slot: usize, braced: Braced, value: &str) -> Result<(), Invalid> {
        let is_inert = |it: char| is_plain(it) || ",=".contains(it);
        if value.chars().all(is_inert) {
            return Ok(());
        }
        let reader = match &self.script {
            Some(script) => script.second_reader(slot),
            None => Some(Reader::Language("the script's interpreter".into())),
        };
        let (name, advice) = match reader {
            Some(Reader::Language(_)) if value.chars().all(|it| is_inert(it) || it == ' ') => {
                return Ok(());
            }
            Some(Reader::Language(name)) => (name, "pass it as an argument, or in `env`"),
            Some(Reader::Shell(name)) => {
                (name, "pass it as an argument, as in sh -c 'wc \"$1\"' sh {item}")
            }
            None if self.quoting(slot) == Quoting::LiteralDocument && value.contains('\n') => {
                ("the here-document".into(), "take the quotes off the delimiter")
            }
            None => return Ok(()),
        };
        let (written, value) = (braced.written, printable(value));
        Err(invalid!("{written} is \"{value}\", which {name} would read as code; {advice}"))
    }
}

#[derive(Default)]
struct Filled {
    assignments: String,
    command: String,
    variables: usize,
}

impl Filled {
    fn add(&mut self, word: &str, is_path: bool, quoting: Quoting, precedes_redirection: bool) {
        let lead = if is_path && word.starts_with('-') { "./" } else { "" };
        // A bare word would lengthen `$name`, or make a descriptor of `2>`.
        let before =
            self.command.trim_end_matches(|it: char| it.is_ascii() && is_in_identifier(it as u8));
        let would_merge = before.ends_with('$') || precedes_redirection;
        let is_safe = !word.is_empty() && word.chars().all(is_plain) && !would_merge;
        if is_safe || quoting == Quoting::LiteralDocument {
            return self.command.extend([lead, word]);
        }
        self.variables += 1;
        let ((_, open, close), number) = (quoting.syntax(), self.variables);
        let _ = write!(self.assignments, "xce_{number}='{lead}{}'; ", word.replace('\'', r"'\''"));
        let _ = write!(self.command, "{open}${{xce_{number}}}{close}");
    }
}

fn is_plain(character: char) -> bool {
    character.is_alphanumeric() || "_-./:@%+".contains(character)
}

impl Quoting {
    /// What goes between two words, and before and after a variable.
    fn syntax(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Bare | Self::Comment => (" ", "\"", "\""),
            Self::Single => ("' '", "'\"", "\"'"),
            Self::Escaping => ("' $'", "'\"", "\"$'"),
            Self::Double => ("\" \"", "", ""),
            Self::Arithmetic | Self::Document | Self::LiteralDocument => (" ", "", ""),
        }
    }
}

/// The text without the indentation of its first line, which Python would refuse.
fn dedented(text: &str) -> String {
    let first = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let indentation = &first[..first.len() - first.trim_start().len()];
    text.split_inclusive('\n').map(|line| line.strip_prefix(indentation).unwrap_or(line)).collect()
}
