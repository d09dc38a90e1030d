//! `sbatch`.

use std::ffi::OsString;
use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bstr::{BString, ByteSlice};
use xce_cli::{CommandResult, print, status};
use xce_model::job::{Exit, JobOption, JobScript, JobSpec, JobState};
use xce_model::text::printable;

use crate::flags::{Flags, Syntax};
use crate::request::{self, JobRequest};
use crate::{client, file_pattern, job_helper, own_path, say};

const SYNTAX: Syntax = Syntax {
    program: "sbatch",
    options: &[
        request::OPTIONS,
        request::WITHOUT_EFFECT,
        "array/a= wrap= wait/W parsable no-requeue test-only ignore-pbs",
    ],
    takes_command: true,
};

/// Variables that are not simply `SBATCH_` and the option's name.
const IRREGULAR: [(&str, &str); 3] =
    [("time", "TIMELIMIT"), ("array", "ARRAY_INX"), ("mem", "MEM_PER_NODE")];
const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

pub fn main(words: &[OsString]) -> CommandResult {
    let given = SYNTAX.parse(words)?;
    let (name, script) = read_script(&given)?;
    let mut flags = directives(&name, &script)?;
    for later in [from_variables(), given] {
        // One way to ask for memory overrules the others.
        if MEMORY.iter().any(|name| later.has(name)) {
            for name in MEMORY.iter() {
                flags.remove(name);
            }
        }
        flags.overrule(later);
    }
    let mut request =
        JobRequest::new(&flags, Path::new(&name).file_name().unwrap_or_default().as_bytes())?;
    if flags.has("no-requeue") {
        request.options.set(JobOption::NoRequeue);
    }
    add_array(&flags, &mut request)?;
    add_streams(&flags, &mut request)?;
    // SAFETY: the client's thread, which is the only other, starts after this.
    unsafe { request::export(&flags, true) };

    let client = client()?;
    request.complete(&client, "sbatch")?;
    let arguments = flags.operands.iter().skip(1).map(|word| word.as_bytes());
    let script = JobScript { text: through_helper(&script)?, options: request.options };
    // The name is made absolute, because scripts find their own folder from it in `scontrol show
    // job`.
    let name = if flags.operands.is_empty() { name } else { std::path::absolute(name)?.into() };
    let job = JobSpec::script(script, [name.as_bytes()].into_iter().chain(arguments))?;
    if flags.has("test-only") {
        match client.dry_run(job).wait()? {
            Ok(hosts) => {
                say("sbatch", format_args!("the job would start now on {}", hosts.join(",")))
            }
            Err(why) => say(
                "sbatch",
                format_args!("the job would wait: {}", xce_cli::format::explanation(&why)),
            ),
        }
        return Ok(status::SUCCESS);
    }
    let submitted = client.submit(vec![job]).wait().context("Batch job submission failed")?;
    for warning in submitted.warnings.iter() {
        say("sbatch", format_args!("warning: {warning}"));
    }
    let id = *submitted.ids.first().context("the controller gave no id")?;
    if flags.has("parsable") {
        print::line(id)?;
    } else if !flags.has("quiet") {
        print::line(format_args!("Submitted batch job {id}"))?;
    }
    if !flags.has("wait") {
        return Ok(status::SUCCESS);
    }
    let ended = client.ended(id.into()).wait()?;
    let code = ended.exit.and_then(Exit::code).filter(|&code| code > 0);
    Ok(code.unwrap_or(status::of(ended.state == JobState::Done)))
}

/// Returns the script's name, and its text with Unix line ends.
fn read_script(given: &Flags) -> Result<(OsString, BString)> {
    let (name, script) = match (given.bytes("wrap"), given.operands.first()) {
        (Some(_), Some(_)) => bail!("--wrap cannot go with a script"),
        (Some(command), None) => {
            return Ok(("wrap".into(), [b"#!/bin/sh\n", &command[..], b"\n"].concat().into()));
        }
        (None, Some(path)) => {
            let name = printable(path.as_bytes());
            let file = File::open(path).with_context(|| format!("Unable to open file {name}"))?;
            (path.clone(), JobScript::read_for_sbatch(&name, file)?)
        }
        (None, None) => {
            if std::io::stdin().is_terminal() {
                say("sbatch", "reading the script from the terminal");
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

/// Whether a script's directives make a valid request. This is for the fuzzers, and asks no
/// controller.
pub fn read_directives(script: &[u8]) -> bool {
    let flags = directives(&"script".into(), script);
    flags.is_ok_and(|flags| {
        JobRequest::new(&flags, b"script").and_then(|mut it| add_array(&flags, &mut it)).is_ok()
    })
}

/// Reads the script's `#SBATCH` lines, which end at the first command.
fn directives(name: &OsString, script: &[u8]) -> Result<Flags> {
    let mut flags = Flags::default();
    let is_header = |line: &&[u8]| matches!(line.trim_ascii_start(), [] | [b'#', ..]);
    for (number, line) in (1..).zip(script.lines().take_while(is_header)) {
        let Some(rest) = line.strip_prefix(b"#SBATCH") else { continue };
        let parse = || {
            let words = shlex::bytes::split(rest).context("a quote is not closed")?;
            let directive =
                SYNTAX.parse(&Vec::from_iter(words.into_iter().map(OsString::from_vec)))?;
            match directive.operands.first() {
                Some(word) => Err(anyhow!("{} is not an option", word.display())),
                None => Ok(directive),
            }
        };
        flags.overrule(parse().with_context(|| format!("{}:{number}", name.display()))?);
    }
    Ok(flags)
}

fn from_variables() -> Flags {
    let mut flags = Flags::default();
    for name in SYNTAX.names().filter(|name| !["wrap", "chdir"].contains(name)) {
        let irregular = IRREGULAR.iter().find(|(option, _)| *option == name);
        let suffix =
            irregular.map_or(name.to_uppercase().replace('-', "_"), |(_, it)| (*it).into());
        if let Some(value) = std::env::var_os(format!("SBATCH_{suffix}")) {
            flags.set(name, if name == "exclusive" { "".into() } else { value.into_vec().into() });
        }
    }
    flags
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
    request.variable("SLURM_ARRAY_TASK_MIN", xce_cli::format::or_empty(indexes.min()));
    request.variable("SLURM_ARRAY_TASK_MAX", xce_cli::format::or_empty(indexes.max()));
    Ok(())
}

/// Sets the job's output files. The worker opens them where it can, so that `xcectl logs` finds
/// them. Otherwise the helper inside the job does.
fn add_streams(flags: &Flags, request: &mut JobRequest) -> Result<()> {
    let is_array = flags.has("array");
    let default = BString::from(if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" });
    let (output, error) = (flags.bytes("output").unwrap_or(&default), flags.bytes("error"));
    let appends = flags.text("open-mode").is_some_and(|mode| mode == "append");
    let own = |pattern: &BString| file_pattern::translate(pattern, is_array).filter(|_| !appends);
    let left = match (own(output), error.map(own)) {
        (Some(stdout), stderr @ (None | Some(Some(_)))) => {
            request.set("output", "stdout", stdout)?;
            if let Some(stderr) = stderr.flatten() {
                request.set("error", "stderr", stderr)?;
            }
            [flags.bytes("input"), None, None]
        }
        _ => {
            request.set("output", "stdout", "none")?;
            [flags.bytes("input"), Some(output), error.or(Some(output))]
        }
    };
    request.options.extend(request::redirections(flags, left)?.into_iter().map(JobOption::Env));
    Ok(())
}

/// Puts this program before the script's own interpreter. The lines keep their numbers, and Perl
/// still finds its name in the first.
fn through_helper(script: &[u8]) -> Result<BString> {
    let own = own_path()?;
    let path = own.as_os_str().as_bytes();
    ensure!(
        !path.iter().any(u8::is_ascii_whitespace),
        "{} cannot start a script, as its path has a blank",
        own.display()
    );
    Ok([b"#!", path, b" ", job_helper::SCRIPT.as_bytes(), b" ", &script[2..]].concat().into())
}
