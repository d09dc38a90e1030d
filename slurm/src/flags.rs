//! Command lines in Slurm's manner, from a list of each program's options.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, anyhow, bail};
use bstr::{BString, ByteSlice};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Command, value_parser};
use xce_model::Invalid;
use xce_model::job::slurm::CLUSTER_NAME;
use xce_model::text::split_list;
use xce_protocol::message::RELEASE;

/// How an option is written: its long names, with `|` between them; then `/` and its letter, if it
/// has one; and then `=` if it takes a value, or `?` if it may.
#[derive(Clone, Copy)]
pub struct Spelling(pub &'static str);

/// A parsed command line. The values are kept by each option's first long name, and an option that
/// takes no value has an empty one.
#[derive(Default, Clone)]
pub struct Flags {
    values: BTreeMap<&'static str, Vec<BString>>,
    pub operands: Vec<OsString>,
}

impl Spelling {
    pub fn name(self) -> &'static str {
        self.0.split(['|', '/', '=', '?']).next().unwrap_or_default()
    }

    pub fn takes_no_value(self) -> bool {
        !self.0.ends_with(['=', '?'])
    }

    pub fn argument(self) -> Arg {
        let names = self.0.trim_end_matches(['=', '?']);
        let (long, letter) = names.split_once('/').unwrap_or((names, ""));
        let argument = Arg::new(self.name()).long(self.name()).aliases(long.split('|').skip(1));
        let argument = argument.short(letter.chars().next());
        let argument = argument.action(ArgAction::Append).value_parser(value_parser!(OsString));
        match &self.0[names.len()..] {
            "=" => argument.value_name("VALUE").allow_hyphen_values(true),
            "?" => argument
                .value_name("VALUE")
                .num_args(0..=1)
                .require_equals(true)
                .default_missing_value(""),
            _ => argument.num_args(0).default_missing_value(""),
        }
    }
}

/// A program's options, ready to parse any number of command lines.
pub struct Parser(Command);

impl Parser {
    /// With `takes_command`, the first operand ends the options.
    pub fn new(
        program: &'static str,
        options: impl Iterator<Item = Arg>,
        takes_command: bool,
    ) -> Self {
        let operands = Arg::new("ARGUMENT").num_args(0..).action(ArgAction::Append);
        let command = Command::new(program)
            .about(format!(
                "XCE {RELEASE}'s look-alike of Slurm's command. docs/slurm.md lists the differences"
            ))
            .no_binary_name(true)
            .infer_long_args(true)
            .disable_help_flag(true)
            .args(options)
            .arg(Arg::new("help").long("help").alias("usage").action(ArgAction::Help))
            .arg(operands.value_parser(value_parser!(OsString)).trailing_var_arg(takes_command));
        Self(command)
    }

    pub fn parse(
        &mut self,
        words: &[OsString],
        names: impl Iterator<Item = &'static str>,
    ) -> Result<Flags> {
        let words = self.with_equals_signs(words);
        let matches = self.0.try_get_matches_from_mut(words).map_err(explain)?;
        let given = |name| matches.get_many::<OsString>(name);
        let values = names.filter_map(|name| {
            Some((name, given(name)?.map(|value| value.as_bytes().into()).collect()))
        });
        let operands = given("ARGUMENT").into_iter().flatten().cloned().collect();
        Ok(Flags { values: values.collect(), operands })
    }

    /// Rewrites `-K1` as `-K=1`, since clap takes an optional value only after an equals sign. The
    /// words of a command that follows the options are left alone.
    fn with_equals_signs(&self, words: &[OsString]) -> Vec<OsString> {
        let (mut words, mut position) = (words.to_vec(), 0);
        while let Some(word) = words.get_mut(position) {
            let (letters, is_long) = match word.as_bytes() {
                [b'-', b'-', name @ ..] if !name.is_empty() => (name, true),
                [b'-', letters @ ..] if letters != b"-" => (letters, false),
                _ => break,
            };
            let needs_value = |option: &Arg| {
                option.get_value_names().is_some() && !option.is_require_equals_set()
            };
            position += 1;
            if is_long {
                let is_it = |option: &&Arg| {
                    option.get_long().is_some_and(|long| long.as_bytes().starts_with(letters))
                };
                let option = self
                    .0
                    .get_arguments()
                    .filter(is_it)
                    .min_by_key(|it| it.get_long().map(str::len));
                position += usize::from(option.is_some_and(needs_value));
                continue;
            }
            for (at, letter) in letters.iter().enumerate() {
                let option =
                    self.0.get_arguments().find(|it| it.get_short() == Some(char::from(*letter)));
                let Some(option) = option.filter(|it| it.get_value_names().is_some()) else {
                    continue;
                };
                match &letters[at + 1..] {
                    [] => position += usize::from(needs_value(option)),
                    value if !needs_value(option) && value[0] != b'=' => {
                        *word = OsString::from_vec([b"-", &letters[..=at], b"=", value].concat());
                    }
                    _ => {}
                }
                break;
            }
        }
        words
    }
}

/// Parses the command line of a program that takes no command. `options` are [`Spelling`]s with
/// blanks between them.
pub fn parse(program: &'static str, options: &'static str, words: &[OsString]) -> Result<Flags> {
    let spellings = || options.split_whitespace().map(Spelling);
    let flags = Parser::new(program, spellings().map(Spelling::argument), false)
        .parse(words, spellings().map(Spelling::name))?;
    flags.check_clusters()?;
    Ok(flags)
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

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.has(name))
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

    /// Fails if the option has another value than these, in any letter case.
    pub fn allow_only(&self, name: &str, allowed: &[&str]) -> Result<()> {
        match self.text(name).filter(|text| !allowed.iter().any(|it| it.eq_ignore_ascii_case(text)))
        {
            Some(text) if text.is_empty() => bail!("--{name} is not supported by XCE"),
            Some(text) => bail!("--{name}={text} is not supported by XCE"),
            None => Ok(()),
        }
    }

    pub fn check_clusters(&self) -> Result<()> {
        match self
            .list("clusters")
            .iter()
            .find(|name| !["all", "-1", CLUSTER_NAME].contains(&name.as_str()))
        {
            Some(name) => {
                bail!("--clusters: there is no cluster {name:?}; this one is called {CLUSTER_NAME}")
            }
            None => Ok(()),
        }
    }

    /// All of the option's values, split at commas.
    pub fn list(&self, name: &str) -> Vec<String> {
        let values = self.values.get(name).into_iter().flatten();
        values.flat_map(|value| split_list(&value.to_str_lossy())).collect()
    }

    /// Like [`Self::list`], but tells an option that is absent from one that names nothing.
    pub fn filter(&self, name: &str) -> Option<Vec<String>> {
        self.has(name).then(|| self.list(name))
    }

    pub fn set(&mut self, name: &'static str, value: impl Into<BString>) {
        self.values.insert(name, vec![value.into()]);
    }

    /// Gives each option that is absent the value of its variable, if that is set.
    pub fn default_from(&mut self, variables: &[(&'static str, &str)]) {
        for &(name, variable) in variables {
            if let Some(value) = crate::variable(variable).filter(|_| !self.has(name)) {
                self.set(name, value);
            }
        }
    }

    pub fn remove(&mut self, names: &[&str]) {
        self.values.retain(|name, _| !names.contains(name));
    }

    /// Replaces these options with those that `later` also has, and takes its operands. One option of
    /// a group replaces all the others.
    pub fn overrule(&mut self, later: Self, groups: &[&[&str]]) {
        for group in groups.iter().filter(|group| later.has_any(group)) {
            self.remove(group);
        }
        self.values.extend(later.values);
        self.operands = later.operands;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_optional_value_may_follow_its_letter_but_a_command_is_left_alone() {
        let spellings = || "kill/K? label/l name/J= nodes=".split(' ').map(Spelling);
        let words = "--nod 2 -J -K2 -lK1 make -K3".split(' ').map(OsString::from);
        let mut parser = Parser::new("srun", spellings().map(Spelling::argument), true);
        let flags = parser.parse(&Vec::from_iter(words), spellings().map(Spelling::name)).unwrap();
        assert_eq!(
            ["kill", "name", "nodes"].map(|name| flags.text(name).unwrap()),
            ["1", "-K2", "2"]
        );
        assert_eq!(flags.operands, ["make", "-K3"]);
    }
}
