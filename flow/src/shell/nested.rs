//! Finding the words of a script that another program reads as code, as `sh -c` does.

use super::syntax::{Command, Part, Quoting, Role, Script, base_name};

pub const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "ksh", "mksh", "zsh"];
const LANGUAGES: [&str; 11] =
    ["python", "perl", "ruby", "node", "R", "Rscript", "julia", "php", "lua", "csh", "tcsh"];
const AWKS: [&str; 3] = ["awk", "gawk", "mawk"];
/// The programs that join their arguments into a shell command.
const EVALUATORS: [&str; 6] = ["eval", "ssh", "watch", "parallel", "trap", "let"];
/// The programs that give an option's value to a shell, wherever the option stands.
const SHELL_STARTERS: [&str; 7] = ["su", "sg", "runuser", "flock", "script", "sbatch", "nix-shell"];

/// A program that parses a word once more.
pub enum Reader {
    Shell(String),
    Language(String),
}

fn without_version(program: &str) -> &str {
    program.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.')
}

pub fn is_interpreter(program: &str) -> bool {
    Reader::of(program).is_some()
}

impl Reader {
    fn of(program: &str) -> Option<Self> {
        match without_version(program) {
            name if SHELLS.contains(&name) => Some(Self::Shell(program.into())),
            name if LANGUAGES.contains(&name) => Some(Self::Language(program.into())),
            _ => None,
        }
    }
}

impl Script {
    /// The program that would parse a slot's value again, once the step's shell has put it in.
    pub fn second_reader(&self, slot: usize) -> Option<Reader> {
        let slot = self.slots.get(slot)?;
        if slot.quoting == Quoting::Arithmetic {
            return Some(Reader::Shell("the shell's arithmetic".into()));
        }
        let (command, word) = slot.word?;
        self.reader_of(command, word).or_else(|| {
            // The value may get there through a variable.
            let command = &self.commands[command];
            let looped = (command.program() == "for").then(|| command.arguments().nth(1)).flatten();
            let name = command.words.get(word)?.assigned().or(looped.map(|(_, it)| it.start()))?;
            let is_use = |part: &Part| {
                matches!(part, Part::Variable(it) | Part::Modified { name: it, .. } if it == name)
            };
            self.commands.iter().enumerate().find_map(|(position, command)| {
                let mut uses =
                    command.words.iter().enumerate().filter(|(_, it)| it.parts.iter().any(is_use));
                uses.find_map(|(word, _)| self.reader_of(position, word))
            })
        })
    }

    pub fn reader_of(&self, position: usize, word: usize) -> Option<Reader> {
        let command = &self.commands[position];
        let mut later = std::iter::successors(command.piped_to, |&it| self.commands[it].piped_to);
        let mut piped = || later.find_map(|it| self.commands[it].reader_of_stdin());
        match command.words.get(word)?.role {
            Role::Read | Role::Written => None,
            Role::Document => command
                .reader_of_stdin()
                .or_else(|| piped().or_else(|| self.runner_of_output(command))),
            Role::Argument if ["echo", "printf"].contains(&command.program().as_str()) => {
                piped().or_else(|| self.runner_of_output(command))
            }
            Role::Argument => command.reader_of_argument(word),
        }
    }

    /// The interpreter that runs the file which this command writes.
    fn runner_of_output(&self, writer: &Command) -> Option<Reader> {
        let file = writer.words.iter().find(|word| word.role == Role::Written)?.literal()?;
        self.commands.iter().find_map(|command| {
            let (_, script) = command.arguments().nth(1)?;
            Reader::of(&command.program()).filter(|_| script.literal().as_ref() == Some(&file))
        })
    }
}

impl Command {
    fn reader_of_stdin(&self) -> Option<Reader> {
        let program = self.program();
        let mut arguments = self.arguments().skip(1).map(|(_, word)| word.start());
        let is_plain_flag = |it: &str| it.starts_with('-') && !takes_code(it);
        match program.as_str() {
            "ssh" | "sbatch" | "at" => Some(Reader::Shell(program)),
            "parallel" if arguments.all(is_plain_flag) => Some(Reader::Shell(program)),
            // What follows `-` or `-s` are the script's arguments.
            _ if arguments.take_while(|it| !["-", "-s"].contains(it)).all(is_plain_flag) => {
                Reader::of(&program)
            }
            _ => None,
        }
    }

    fn reader_of_argument(&self, word: usize) -> Option<Reader> {
        let earlier =
            Vec::from_iter(self.arguments().take_while(|&(at, _)| at < word).map(|(_, it)| it));
        let names = Vec::from_iter(earlier.iter().map(|word| base_name(word)));
        let find =
            |programs: &[&str]| names.iter().position(|name| programs.contains(&name.as_str()));
        if let Some(at) = find(&EVALUATORS).filter(|_| find(&[":::", "::::"]).is_none()) {
            return Some(Reader::Shell(names[at].clone()));
        }
        if let Some(at) = find(&AWKS) {
            // The program is the first word that is no option and no option's value.
            let mut options = earlier[at + 1..].iter().map(|word| (word.start(), word.parts.len()));
            while let Some((option, parts)) = options.next() {
                let takes_value = parts == 1 && ["-v", "-F"].contains(&option);
                if !option.starts_with('-')
                    || option.starts_with("-f")
                    || (takes_value && options.next().is_none())
                {
                    return None;
                }
            }
            return (!self.words[word].start().starts_with('-'))
                .then(|| Reader::Language(names[at].clone()));
        }
        let own = self.words[word].start().split_once('=').map(|(option, _)| option);
        let (flag, before) = match own.filter(|option| option.starts_with("--")) {
            Some(option) => (option, &earlier[..]),
            None => earlier.split_last().map(|(flag, before)| (flag.start(), before))?,
        };
        if !takes_code(flag) {
            return None;
        }
        if let Some(at) = find(&SHELL_STARTERS) {
            return Some(Reader::Shell(names[at].clone()));
        }
        // In `python tool.py -c VALUE` the flag is the tool's.
        let is_option = |at: usize| {
            before[at].start().starts_with('-')
                || (at > 0
                    && before[at - 1].start().starts_with('-')
                    && before[at - 1].start().ends_with(['o', 'e']))
        };
        let program =
            (0..before.len()).rev().find(|&at| is_interpreter(&names[at]) || !is_option(at))?;
        Reader::of(&names[program])
    }
}

/// Whether an interpreter's flag, such as `-c` or `-ne`, is followed by code.
fn takes_code(flag: &str) -> bool {
    match flag.strip_prefix("--") {
        Some(long) => ["command", "eval", "wrap", "run"].contains(&long),
        None => flag.starts_with('-') && (flag.contains('c') || flag.ends_with(['e', 'E', 'r'])),
    }
}
