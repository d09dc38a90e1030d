//! `sbatch`.

use std::ffi::OsString;
use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bstr::{BString, ByteSlice};
use xce_cli::format::or_empty;
use xce_cli::{CommandResult, print, replies, status};
use xce_model::job::slurm::{CLUSTER_NAME, file_pattern};
use xce_model::job::{Exit, JobOption, JobScript, JobSpec, JobState, Options, interpreter_words};
use xce_model::text::printable;

use crate::compat::own_folder;
use crate::environment::Inheritance;
use crate::flags::Flags;
use crate::options::{MEMORY, OptionParser, Program, REQUEUE};
use crate::request::{JobRequest, say_when_it_would_start};
use crate::{OUT_OF_MEMORY, client, variable};

/// Open MPI would prefer Slurm's way of starting daemons to the one that XCE sets up.
const OPEN_MPI_FRAMEWORKS: [&str; 4] =
    ["OMPI_MCA_plm", "OMPI_MCA_ras", "PRTE_MCA_plm", "PRTE_MCA_ras"];

pub fn main(words: &[OsString]) -> CommandResult {
    let mut parser = Program::Sbatch.parser();
    let given = parser.parse(words)?;
    let (name, script) = read_script(&given)?;
    let mut flags = directives(&mut parser, &name, &script)?;
    for later in [Program::Sbatch.options_in_variables()?, given] {
        flags.overrule(later, &[MEMORY, REQUEUE]);
    }
    if !flags.has("ignore-pbs")
        && let Some(number) =
            header(&script).position(|line| line.starts_with(b"#PBS") || line.starts_with(b"#BSUB"))
    {
        bail!(
            "{}:{}: #PBS and #BSUB lines are not supported by XCE; --ignore-pbs takes them for comments",
            name.display(),
            number + 1
        );
    }

    let client = client()?;
    let mut request = JobRequest::new(
        &flags,
        &client,
        Path::new(&name).file_name().unwrap_or_default().as_bytes(),
    )?;
    let Inheritance { environment, named } = Inheritance::of(&flags, true)?;
    add_batch_options(&flags, &mut request)?;
    request.options.extend(named.into_iter().map(JobOption::Env));
    let mut options = request.finish()?;
    make_folder_absolute(&mut options)?;
    let script = JobScript { text: with_own_folder_after_login(script), options };
    let arguments = flags.operands.iter().skip(1).map(|word| word.as_bytes());
    // The name is made absolute, because scripts find their own folder from it in `scontrol show job`.
    let name = if flags.operands.is_empty() { name } else { std::path::absolute(name)?.into() };
    let job = JobSpec::script(script, [name.as_bytes()].into_iter().chain(arguments))?;
    if flags.has("test-only") {
        return say_when_it_would_start(&client, job).map(|()| status::SUCCESS);
    }

    let id = replies::submitted_id(
        &client.submit_in(environment, vec![job]).wait().context("Batch job submission failed")?,
    )?;
    match (flags.has("parsable"), flags.has("clusters")) {
        (true, false) => print::line(id)?,
        (true, true) => print::line(format_args!("{id};{CLUSTER_NAME}"))?,
        _ if flags.has("quiet") => {}
        (false, false) => print::line(format_args!("Submitted batch job {id}"))?,
        (false, true) => {
            print::line(format_args!("Submitted batch job {id} on cluster {CLUSTER_NAME}"))?
        }
    }
    if !flags.has("wait") {
        return Ok(status::SUCCESS);
    }
    let ended = loop {
        match client.ended(id.into()).wait() {
            Err(xceclient::Error::Unreachable(_)) => continue,
            ended => break ended?,
        }
    };
    if ended.reason.is_some_and(|reason| reason.code == "out_of_memory") {
        return Ok(OUT_OF_MEMORY);
    }
    let code = ended.exit.and_then(Exit::code).filter(|&code| code > 0);
    Ok(code.unwrap_or(status::of(ended.state == JobState::Done)))
}

fn make_folder_absolute(options: &mut Options) -> Result<()> {
    let given = options.cwd().map(|cwd| cwd.to_path_lossy().into_owned()).unwrap_or_default();
    let folder: std::path::PathBuf = std::env::current_dir()?.join(given).components().collect();
    options.set(JobOption::Cwd(folder.into_os_string().into_vec().into()));
    Ok(())
}

/// Returns the script's name, and its text with Unix line ends.
fn read_script(given: &Flags) -> Result<(OsString, BString)> {
    let (name, script) = match (given.bytes("wrap"), given.operands.first()) {
        (Some(_), Some(_)) => bail!("--wrap cannot go with a script"),
        (Some(command), None) => {
            return Ok(("wrap".into(), [b"#!/bin/sh\n", &command[..], b"\n"].concat().into()));
        }
        (None, Some(path)) if path == ":" => bail!("heterogeneous jobs are not supported by XCE"),
        (None, Some(path)) => {
            let name = printable(path.as_bytes());
            let file = File::open(path).with_context(|| format!("Unable to open file {name}"))?;
            (path.clone(), JobScript::read_for_sbatch(&name, file)?)
        }
        (None, None) => {
            if std::io::stdin().is_terminal() {
                print::note("reading the script from the terminal");
            }
            ("sbatch".into(), JobScript::read_for_sbatch("the script", std::io::stdin().lock())?)
        }
    };
    ensure!(
        script.text.starts_with(b"#!"),
        "This does not look like a batch script: its first line must name an interpreter, as #!/bin/sh does"
    );
    Ok((name, script.text))
}

/// Whether a script's directives can be read. This is for the fuzzers.
pub fn read_directives(script: &[u8]) -> bool {
    directives(&mut Program::Sbatch.parser(), &"script".into(), script).is_ok()
}

/// The lines above the script's first command, with their line ends.
fn header(script: &[u8]) -> impl Iterator<Item = &[u8]> {
    script
        .lines_with_terminator()
        .take_while(|line| matches!(line.trim_ascii_start(), [] | [b'#', ..]))
}

fn directives(parser: &mut OptionParser, name: &OsString, script: &[u8]) -> Result<Flags> {
    let mut flags = Flags::default();
    for (number, line) in (1..).zip(header(script)) {
        let Some(rest) = line.strip_prefix(b"#SBATCH") else { continue };
        let mut parse = || {
            let directive = parser.parse(&words_of_directive(rest)?)?;
            match directive.operands.first() {
                Some(word) if word == "hetjob" || word == "packjob" => {
                    Err(anyhow!("heterogeneous jobs are not supported by XCE"))
                }
                Some(word) => Err(anyhow!("{} is not an option", word.display())),
                None => Ok(directive),
            }
        };
        let mut directive = parse().with_context(|| format!("{}:{number}", name.display()))?;
        // Slurm adds up the kinds of mail, where other options replace their earlier values.
        if directive.has("mail-type") {
            directive.set(
                "mail-type",
                [flags.list("mail-type"), directive.list("mail-type")].concat().join(","),
            );
        }
        flags.overrule(directive, &[REQUEUE]);
    }
    Ok(flags)
}

/// Splits a directive as Slurm does: a `#` outside quotes starts a comment, even within a word.
fn words_of_directive(text: &[u8]) -> Result<Vec<OsString>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let mut bytes = text.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => {
                word.get_or_insert_default().extend(bytes.next().filter(|&next| next != b'\n'))
            }
            (b'"' | b'\'', None) => (quote, word) = (Some(byte), Some(word.unwrap_or_default())),
            _ if quote == Some(byte) => quote = None,
            (b'#', None) => break,
            (_, None) if byte.is_ascii_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(byte),
        }
    }
    ensure!(quote.is_none(), "a quote is not closed");
    Ok(words.into_iter().chain(word).map(OsString::from_vec).collect())
}

fn add_batch_options(flags: &Flags, request: &mut JobRequest) -> Result<()> {
    request.slurm.is_batch = true;
    request.options.extend(flags.has("no-requeue").then_some(JobOption::NoRequeue));
    for name in OPEN_MPI_FRAMEWORKS.into_iter().filter(|name| variable(name).is_none()) {
        request.variable(name, "^slurm");
    }
    if let Some(list) = flags
        .bytes("export")
        .filter(|list| !list.split_str(",").any(|it| it.eq_ignore_ascii_case(b"ALL")))
    {
        request.variable("SLURM_EXPORT_ENV", list);
    }
    add_array(flags, request)?;

    let is_array = flags.has("array");
    let default = BString::from(if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" });
    let streams =
        [("input", "stdin", None), ("output", "stdout", Some(&default)), ("error", "stderr", None)];
    for (theirs, ours, default) in streams {
        if let Some(pattern) = flags.bytes(theirs).or(default) {
            let is_null = pattern.eq_ignore_ascii_case(b"none");
            request.set(
                theirs,
                ours,
                if is_null { "/dev/null".into() } else { file_pattern(pattern, is_array, false) },
            )?;
        }
    }
    if let Some(mode) = flags.text("open-mode") {
        request.options.extend(mode.starts_with(['a', 'A']).then_some(JobOption::Append));
        request.variable("SLURM_OPEN_MODE", &mode.to_ascii_lowercase()[..1]);
    }
    Ok(())
}

fn add_array(flags: &Flags, request: &mut JobRequest) -> Result<()> {
    let Some(text) = flags.text("array") else { return Ok(()) };
    request.set("array", "array", text.replace(['[', ']'], "").trim_end_matches("%0"))?;
    let indexes = request.options.array().map(|array| array.indexes.clone()).unwrap_or_default();
    let step = text
        .split_once(':')
        .filter(|_| !text.contains(','))
        .and_then(|(_, step)| step.split('%').next());
    request.variable("SLURM_ARRAY_TASK_STEP", step.unwrap_or("1"));
    request.variable("SLURM_ARRAY_TASK_COUNT", indexes.len().to_string());
    request.variable("SLURM_ARRAY_TASK_MIN", or_empty(indexes.min()));
    request.variable("SLURM_ARRAY_TASK_MAX", or_empty(indexes.max()));
    Ok(())
}

/// A login shell's profile may reset `PATH`, and so lose the look-alikes. Such a script gets a statement
/// that puts them back, on the line of its first command, so that its lines keep their numbers.
fn with_own_folder_after_login(script: BString) -> BString {
    let first_line =
        script.lines().next().and_then(|line| line.strip_prefix(b"#!")).unwrap_or_default();
    let words = Vec::from_iter(
        interpreter_words(first_line).flat_map(|word| word.split(u8::is_ascii_whitespace)),
    );
    let is_shell = |word: &&[u8]| {
        word.rsplit_str("/").next().is_some_and(|name| {
            ["sh", "bash", "dash", "ksh", "zsh"].iter().any(|it| it.as_bytes() == name)
        })
    };
    let is_login = |word: &&[u8]| {
        *word == b"--login"
            || matches!(word, [b'-', letters @ ..] if !letters.starts_with(b"-") && letters.contains(&b'l'))
    };
    let (above, commands) = script.split_at(header(&script).map(<[u8]>::len).sum());
    let needs_it = words.iter().any(is_shell) && words.iter().any(is_login) && !commands.is_empty();
    let folder = own_folder().filter(|_| needs_it).unwrap_or_default();
    match shlex::bytes::try_quote(folder.as_os_str().as_bytes()) {
        Ok(quoted) if folder.is_absolute() => {
            [above, b"PATH=", &quoted, b":\"$PATH\"; ", commands].concat().into()
        }
        _ => script,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comment_may_follow_a_value_without_a_blank() {
        let words =
            super::words_of_directive(b" -J 'a #b' --comment=\"\" -n4# it's four\n").unwrap();
        assert_eq!(words, ["-J", "a #b", "--comment=", "-n4"]);
    }
}
