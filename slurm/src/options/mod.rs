//! The options and variables of `sbatch`, `salloc` and `srun`. One table has the decision for each,
//! and gives the parser, `--help` and the manual's reference.

#[cfg(test)]
mod reference;
mod table;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Result, bail};

use crate::flags::{Flags, Parser, Spelling};

/// The ways to ask for memory, and to allow a requeue. Of each, the one with the higher precedence counts.
pub const MEMORY: &[&str] = &["mem", "mem-per-cpu", "mem-per-gpu"];
pub const REQUEUE: &[&str] = &["requeue", "no-requeue"];

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Sbatch,
    Salloc,
    Srun,
}

#[derive(Clone, Copy, PartialEq)]
enum Decision {
    /// The option does what it does in Slurm, apart from what its note says.
    Supported,
    /// The option only labels a job, or says how much to print.
    Label,
    Refused,
}

struct Row {
    spelling: Spelling,
    /// The letters of the programs that have the option.
    programs: &'static str,
    /// The variables that set the option, with blanks between them. Each is the letters of programs,
    /// and then `:` and what follows the program's prefix, or `=` and a whole name.
    variables: &'static str,
    decision: Decision,
    note: &'static str,
}

impl Program {
    pub fn name(self) -> &'static str {
        ["sbatch", "salloc", "srun"][self as usize]
    }

    fn letter(self) -> char {
        ['b', 'a', 'r'][self as usize]
    }

    fn rows(self) -> impl Iterator<Item = &'static Row> {
        table::OPTIONS.iter().filter(move |row| row.programs.contains(self.letter()))
    }

    pub fn parser(self) -> OptionParser {
        let argument = |row: &Row| {
            row.spelling.argument().help(row.note).hide(row.decision == Decision::Refused)
        };
        OptionParser {
            program: self,
            parser: Parser::new(self.name(), self.rows().map(argument), true),
        }
    }

    /// The options that this process's variables set.
    pub fn options_in_variables(self) -> Result<Flags> {
        let mut flags = Flags::default();
        for row in self.rows() {
            for name in row.variables(self) {
                let Some(value) = std::env::var_os(&name) else { continue };
                let is_switch = row.spelling.takes_no_value() || row.spelling.name() == "exclusive";
                match value.to_str().map(str::to_ascii_lowercase).as_deref() {
                    Some("0" | "no") if is_switch => continue,
                    Some("") if row.spelling.0.ends_with('=') => continue,
                    _ if row.decision == Decision::Refused => {
                        bail!("{name} is set, and {}", row.refusal())
                    }
                    Some("" | "1" | "yes" | "exclusive") if is_switch => {
                        flags.set(row.spelling.name(), "")
                    }
                    _ => flags.set(row.spelling.name(), value.into_vec()),
                }
            }
        }
        Ok(flags)
    }
}

impl Row {
    fn variables(&self, program: Program) -> impl Iterator<Item = String> {
        let prefix = ["SBATCH_", "SALLOC_", "SLURM_"][program as usize];
        self.variables.split_whitespace().filter_map(move |item| {
            let (letters, name) = item.split_once([':', '='])?;
            let name = if item.contains(':') { format!("{prefix}{name}") } else { name.into() };
            letters.contains(program.letter()).then_some(name)
        })
    }

    fn refusal(&self) -> String {
        format!("the option --{} is not supported by XCE. {}", self.spelling.name(), self.note)
    }
}

pub struct OptionParser {
    program: Program,
    parser: Parser,
}

impl OptionParser {
    pub fn parse(&mut self, words: &[OsString]) -> Result<Flags> {
        let rows = || self.program.rows();
        let flags = self.parser.parse(words, rows().map(|row| row.spelling.name()))?;
        match rows().find(|row| row.decision == Decision::Refused && flags.has(row.spelling.name()))
        {
            Some(row) => bail!("{}", row.refusal()),
            None => Ok(flags),
        }
    }
}
