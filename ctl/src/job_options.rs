//! The job options as command-line flags, built from the table that scripts and C share.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use xce_model::job::{JobOption, OPTIONS, OptionSyntax, Options};
use xce_model::limits::{ELEMENT_INPUTS_BYTES, FUNCTION_INPUT_BYTES};
use xce_model::units::Size;
use xce_model::{Invalid, invalid};

/// The job options as they were written. They are parsed later, so that errors read the same as in a
/// script.
pub struct JobOptions {
    given: Vec<(&'static OptionSyntax, Option<OsString>)>,
    input_file: Option<PathBuf>,
    input_lines: Option<PathBuf>,
}

/// These flags are not in the option table, because their files are read where the job is submitted.
const INPUT_FILE: &str = "input-file";
const INPUT_LINES: &str = "input-lines";

impl JobOptions {
    pub fn parse(&self) -> Result<Options, Invalid> {
        let mut options = Options::default();
        for (syntax, value) in &self.given {
            options.add(syntax.parse(value.as_deref().map(OsStrExt::as_bytes))?)?;
        }
        if let Some(path) = &self.input_file {
            options.set(JobOption::Input(read_at_most(path, FUNCTION_INPUT_BYTES)?.into()));
        }
        if let Some(path) = &self.input_lines {
            let text = read_at_most(path, ELEMENT_INPUTS_BYTES)?;
            let set = input_lines(&text).and_then(|lines| options.set_inputs(lines));
            set.map_err(|why| invalid!("--{INPUT_LINES}: {why}"))?;
        }
        Ok(options)
    }
}

fn read_at_most(path: &Path, most: usize) -> Result<Vec<u8>, Invalid> {
    let source = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let (mut bytes, most) = (Vec::new(), Size(most as u64));
    File::open(source)
        .and_then(|file| file.take(most.0 + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid!("cannot read {}: {error}", path.display()))?;
    match bytes.len() as u64 > most.0 {
        true => Err(invalid!("{} is larger than the limit of {most}", path.display())),
        false => Ok(bytes),
    }
}

fn input_lines(text: &[u8]) -> Result<impl Iterator<Item = &[u8]>, Invalid> {
    if text.contains(&0) {
        return Err(invalid!("the file has NUL bytes, as UTF-16 does; save it as UTF-8"));
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let lines = text.split(|byte| b"\r\n".contains(byte));
    Ok(lines.filter(|line| !line.trim_ascii().is_empty()))
}

/// A flag whose values are kept as bytes, to be parsed later. It has the letter of the job option of
/// its name.
pub fn raw_flag(name: &'static str, value_name: Option<&'static str>, help: &'static str) -> Arg {
    let short = OPTIONS.iter().find(|syntax| syntax.name == name).and_then(|syntax| syntax.short);
    let flag = Arg::new(name).long(name).short(short).help(help);
    match value_name {
        None => flag.action(ArgAction::Count),
        Some(value_name) => flag
            .action(ArgAction::Append)
            .value_name(value_name)
            .value_parser(value_parser!(OsString))
            .allow_negative_numbers(true),
    }
}

/// Lists each use of the flags that [`raw_flag`] made. `flags` gives the key to return for each,
/// its name, and its value's name.
pub fn as_written<K: Copy>(
    matches: &ArgMatches,
    flags: impl Iterator<Item = (K, &'static str, Option<&'static str>)>,
) -> Vec<(K, Option<OsString>)> {
    let mut given = Vec::new();
    for (key, name, value_name) in flags {
        if value_name.is_some() {
            let values = matches.get_many::<OsString>(name).into_iter().flatten();
            given.extend(values.map(|value| (key, Some(value.clone()))));
        } else if matches.get_count(name) > 0 {
            given.push((key, None));
        }
    }
    given
}

fn flag(syntax: &'static OptionSyntax) -> Arg {
    raw_flag(syntax.name, syntax.value_name, syntax.help).help_heading("Job options")
}

/// Hides a job option that no update can change. The option is still parsed, so that the controller
/// can say why it refuses.
pub fn hide_if_immutable(flag: Arg) -> Arg {
    const CHANGEABLE: &str = "name comment account priority time retries retry-delay mem-growth \
        array queue cpus mem disk gpus resource require type exclusive begin no-requeue \
        gpus-per-node mem-per-node resource-per-job gpu-model gpu-mem whole-cores retry-on preemptible \
        notify notify-to";
    let name = flag.get_id().as_str();
    let is_immutable = ([INPUT_FILE, INPUT_LINES].contains(&name)
        || OPTIONS.iter().any(|syntax| syntax.name == name))
        && !CHANGEABLE.split(' ').any(|changeable| changeable == name);
    match name {
        // To `update`, as to the other verbs, `-a` means all jobs.
        "array" => flag.short(None),
        _ if is_immutable => flag.hide(true),
        _ => flag,
    }
}

impl Args for JobOptions {
    fn augment_args(command: Command) -> Command {
        let file = |name, help| {
            let flag = Arg::new(name).long(name).help(help).help_heading("Job options");
            flag.value_name("FILE").value_parser(value_parser!(PathBuf))
        };
        let whole = file(INPUT_FILE, "Takes the function's bytes from a file, or from stdin for -");
        let lines = file(
            INPUT_LINES,
            "Calls the function with each line of a file, or of stdin for -, as an array",
        );
        command.args(OPTIONS.iter().map(flag)).args([whole.conflicts_with("input"), lines])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for JobOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = as_written(matches, OPTIONS.iter().map(|it| (it, it.name, it.value_name)));
        let [input_file, input_lines] =
            [INPUT_FILE, INPUT_LINES].map(|name| matches.get_one(name).cloned());
        Ok(Self { given, input_file, input_lines })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let Self { given, input_file, input_lines } = Self::from_arg_matches(matches)?;
        self.given.extend(given);
        self.input_file = input_file.or(self.input_file.take());
        self.input_lines = input_lines.or(self.input_lines.take());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn the_help_of_update_lists_only_what_can_change() {
        let help =
            crate::control::Update::augment_args(Command::new("x")).render_help().to_string();
        let listed = ["--where-name", "--mem-per-node", "--array", "--pre-exec", "--hold"];
        assert_eq!(listed.map(|flag| help.contains(flag)), [true, true, true, false, false]);
    }

    #[test]
    fn values_are_bytes_may_be_negative_and_the_last_wins() {
        let words = b"x --name \xff --priority -5 --cpus 1 --cpus=2 --hold".split(|&b| b == b' ');
        let command = JobOptions::augment_args(Command::new("x"));
        let matches = command.try_get_matches_from(words.map(OsStr::from_bytes)).unwrap();
        let options = JobOptions::from_arg_matches(&matches).unwrap().parse().unwrap();
        assert_eq!(options.name().unwrap(), &b"\xff"[..]);
        assert_eq!((options.priority(), options.cpus()), (Some(-5), Some(2)));
        assert!(options.has(JobOption::Hold) && !options.has(JobOption::Now));
    }
}
