//! Command lines in Slurm's manner, from a table of each program's options.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, anyhow};
use bstr::{BString, ByteSlice};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Command, value_parser};
use xce_model::Invalid;
use xce_model::text::split_list;
use xce_protocol::message::RELEASE;

/// A program's options, separated by blanks. Each is its long names, with `|` between them; then
/// `/` and its letter, if it has one; and then `=` if it takes a value, or `?` if it may.
pub struct Syntax {
    pub program: &'static str,
    pub options: &'static [&'static str],
    /// Whether the first operand ends the options, as it does where a command follows.
    pub takes_command: bool,
}

/// A parsed command line. The values are kept by each option's first long name, and an option that
/// takes no value has an empty one.
#[derive(Default)]
pub struct Flags {
    values: BTreeMap<&'static str, Vec<BString>>,
    pub operands: Vec<OsString>,
}

fn argument(entry: &'static str) -> Arg {
    let names = entry.trim_end_matches(['=', '?']);
    let (long, letter) = names.split_once('/').unwrap_or((names, ""));
    let mut long = long.split('|');
    let name = long.next().unwrap_or_default();
    let argument = Arg::new(name).long(name).aliases(long).short(letter.chars().next());
    let argument = argument.action(ArgAction::Append).value_parser(value_parser!(OsString));
    match &entry[names.len()..] {
        "=" => argument.value_name("VALUE").allow_hyphen_values(true),
        "?" => argument
            .value_name("VALUE")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value(""),
        _ => argument.num_args(0).default_missing_value(""),
    }
}

impl Syntax {
    fn entries(&self) -> impl Iterator<Item = &'static str> {
        self.options.iter().flat_map(|group| group.split_whitespace())
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.entries().filter_map(|entry| entry.split(['|', '/', '=', '?']).next())
    }

    pub fn parse(&self, words: &[OsString]) -> Result<Flags> {
        let operands = Arg::new("ARGUMENT").num_args(0..).action(ArgAction::Append);
        let command = Command::new(self.program)
            .about(format!(
                "XCE {RELEASE}'s look-alike of Slurm's command. docs/slurm.md lists the differences"
            ))
            .no_binary_name(true)
            .infer_long_args(true)
            .disable_help_flag(true)
            .args(self.entries().map(argument))
            .arg(Arg::new("help").long("help").alias("usage").action(ArgAction::Help))
            .arg(
                operands.value_parser(value_parser!(OsString)).trailing_var_arg(self.takes_command),
            );
        let matches = command.try_get_matches_from(words).map_err(explain)?;
        let given = |name| matches.get_many::<OsString>(name);
        let values = self.names().filter_map(|name| {
            Some((name, given(name)?.map(|value| value.as_bytes().into()).collect()))
        });
        let operands = given("ARGUMENT").into_iter().flatten().cloned().collect();
        Ok(Flags { values: values.collect(), operands })
    }
}

fn explain(error: clap::Error) -> anyhow::Error {
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let name = culprit.split([' ', '=', '[']).next().unwrap_or_default();
    match error.kind() {
        ErrorKind::DisplayHelp => error.into(),
        ErrorKind::UnknownArgument => anyhow!("the option {name} is not supported by XCE"),
        ErrorKind::TooManyValues => anyhow!("{name} takes no value"),
        _ => anyhow!("{name} needs a value"),
    }
}

impl Flags {
    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// The last value that the option was given.
    pub fn bytes(&self, name: &str) -> Option<&BString> {
        self.values.get(name)?.last()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.bytes(name).map(|value| value.to_str_lossy().trim().into())
    }

    /// Parses the option's last value. An error starts with the option's name.
    pub fn read<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, Invalid>,
    ) -> Result<Option<T>> {
        self.text(name)
            .map(|text| parse(&text).map_err(|cause| anyhow!("--{name}: {cause}")))
            .transpose()
    }

    /// All of the option's values, split at commas.
    pub fn list(&self, name: &str) -> Vec<String> {
        let values = self.values.get(name).into_iter().flatten();
        let items = values.flat_map(|value| split_list(&value.to_str_lossy()));
        items.collect()
    }

    /// Like [`Self::list`], but tells an option that is absent from one that names nothing.
    pub fn filter(&self, name: &str) -> Option<Vec<String>> {
        self.has(name).then(|| self.list(name))
    }

    pub fn set(&mut self, name: &'static str, value: BString) {
        self.values.insert(name, vec![value]);
    }

    pub fn remove(&mut self, name: &str) {
        self.values.remove(name);
    }

    /// Replaces these options with those that `later` also has, and takes its operands.
    pub fn overrule(&mut self, later: Self) {
        self.values.extend(later.values);
        self.operands = later.operands;
    }
}
