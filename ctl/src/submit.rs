//! `xcectl submit`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::Args;
use xce_cli::{CommandResult, GlobalOptions, examples, format, print, status};
use xce_model::job::{Explanation, JobScript, JobSpec, Submitted};
use xce_model::text::printable;
use xce_model::{Invalid, invalid, json};
use xceclient::Client;

use crate::job_options::JobOptions;
use crate::wait;

#[derive(Args)]
#[command(
    override_usage = "xcectl submit [OPTIONS] -- COMMAND...\n       xcectl submit [OPTIONS] SCRIPT [ARG]...",
    after_help = examples!(
        "submit -- gzip -9 big.log",
        "submit --cpus 4 --mem 8G --time 2h train.sh --epochs 10",
        "submit --array 1-100%10 --wait -- sh -c './render $XCE_ARRAY_INDEX'",
        "submit --after-ok 12,13 report.sh",
        "submit --array 1-100000 --function ./libf.so:score --input-file model.bin",
    ),
)]
pub struct Submit {
    /// A command, after --. Otherwise a script, or - for stdin, which is copied and may start with
    /// `#XCE --option` lines
    #[arg(
        required_unless_present = "function",
        trailing_var_arg = true,
        value_name = "SCRIPT|COMMAND"
    )]
    words: Vec<OsString>,
    #[command(flatten)]
    mode: Mode,
    #[command(flatten)]
    options: JobOptions,
}

// The flags that `submit` and `resubmit` share.
#[derive(Args)]
pub struct Mode {
    /// Then waits, and exits 0 only if the job is done
    #[arg(short, long, conflicts_with = "dry_run")]
    wait: bool,
    /// Submits nothing; exits 0 if the job could start now, and otherwise says why not
    #[arg(long)]
    pub dry_run: bool,
}

impl Mode {
    /// Prints the new job's id, and waits for the job if that was asked for.
    pub fn finish(
        &self,
        client: &Client,
        submitted: &Submitted,
        global: &GlobalOptions,
    ) -> CommandResult {
        let id = xce_cli::replies::submitted_id(submitted)?;
        if global.json { print::object(submitted) } else { print::line(id) }?;
        match self.wait {
            true => Ok(wait::for_jobs(client, &[id.into()], None)?.status()),
            false => Ok(status::SUCCESS),
        }
    }
}

impl Submit {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let options = self.options.parse()?;
        let words = self.words.iter().map(|word| word.as_bytes());
        let mut job = match self.words.first() {
            Some(name) if !self.follows_separator() => JobSpec::script(read_script(name)?, words)?,
            _ => command(&self.words)?,
        };
        job.options.amend(&options);

        // The client is never dropped, because exiting closes the connection sooner than joining
        // its thread.
        let client = std::mem::ManuallyDrop::new(global.client()?);
        match self.mode.dry_run {
            true => print_verdict(&client.dry_run(job).wait()?, global),
            false => self.mode.finish(&client, &client.submit(vec![job]).wait()?, global),
        }
    }

    /// Whether `--` came before the words, which the argument parser does not tell.
    fn follows_separator(&self) -> bool {
        std::env::args_os().nth_back(self.words.len()).is_some_and(|word| word == "--")
    }
}

/// The job that runs these words as a command.
pub fn command(words: &[OsString]) -> Result<JobSpec, Invalid> {
    const HEADER_BYTES: u64 = 16 << 10;
    let program =
        words.first().filter(|it| it.as_bytes().contains(&b'/') && Path::new(it).is_file());
    if let Some(program) = program {
        let mut start = Vec::new();
        // A program may be executable without being readable.
        let _ =
            File::open(program).and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut start));
        JobScript::check_command(&printable(program.as_bytes()), &start)?;
    }
    JobSpec::command(words.iter().map(|word| word.as_bytes()))
}

fn read_script(path: &OsStr) -> Result<JobScript, Invalid> {
    let name = printable(path.as_bytes());
    if path == "-" {
        return JobScript::read("stdin", std::io::stdin().lock());
    }
    match File::open(path) {
        Ok(file) => JobScript::read(&name, file),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Err(invalid!(
            "there is no script {name}; to run a command, put -- before it: xcectl submit -- {name}"
        )),
        Err(cause) => Err(invalid!("cannot read {name}: {cause}")),
    }
}

/// Prints the answer to a dry run.
pub fn print_verdict(
    verdict: &Result<Vec<String>, Explanation>,
    global: &GlobalOptions,
) -> CommandResult {
    match verdict {
        _ if global.json => print::object(&json::DryRunView::new(verdict)),
        Ok(hosts) => print::line(format_args!("would start now on {}", hosts.join(", "))),
        Err(why) => print::line(format_args!("would wait: {}", format::explanation(why))),
    }?;
    Ok(status::of(verdict.is_ok()))
}
