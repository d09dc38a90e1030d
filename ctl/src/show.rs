//! `xcectl show` and `xcectl why`: one job in full, and why it waits.

use clap::Args;
use xce_cli::format::{self, joined, local_time, or_empty};
use xce_cli::table::{FieldList, Table};
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::job::paths::Destination;
use xce_model::job::{AttemptInfo, JobDetail, JobInfo, JobOption, JobSpec};
use xce_model::text::printable;
use xce_model::units::Span;
use xce_model::{JobRef, json};

#[derive(Args)]
#[command(after_help = examples!("show 12", "show 12_7 --json"))]
pub struct Show {
    /// A job, or an array element as ID_INDEX
    id: JobRef,
}

#[derive(Args)]
#[command(after_help = examples!("why 12", "why 12 --json"))]
pub struct Why {
    /// A job, or an array element as ID_INDEX
    id: JobRef,
}

impl Why {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let (state, why) = global.client()?.why(self.id).wait()?;
        let (id, words) = (self.id, format::explanation(&why));
        match global.json {
            true => print::object(&json::WhyView::new(id, state, &why)),
            false
                if ["is", "was"]
                    .iter()
                    .any(|verb| words.starts_with(&format!("{verb} {state}"))) =>
            {
                print::line(format!("job {id} {words}"))
            }
            false => print::line(format!("job {id} is {state}: {words}")),
        }?;
        Ok(status::SUCCESS)
    }
}

impl Show {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let job = global.client()?.job(self.id).wait()?;
        if global.json {
            print::object(&job)?;
            return Ok(status::SUCCESS);
        }
        let mut fields = FieldList::without_headings();
        describe_state(&mut fields, &job.info);
        if let Some(spec) = &job.spec {
            describe_request(&mut fields, spec, &job.info);
        }
        describe_files(&mut fields, &job);
        fields.optional("Goodput", job.goodput);
        let failure =
            job.attempts.iter().rev().find_map(|it| Some((it.number, it.first_failure.as_ref()?)));
        let failure =
            failure.map(|(number, it)| format!("on {} in attempt {number}: {}", it.host, it.text));
        fields.optional("First failure", failure);
        let advice = |mem| format!("--mem {mem}, by the peaks of the jobs of this name");
        fields.optional("Suggestion", job.suggested_mem.map(advice));
        fields.print()?;
        if !job.attempts.is_empty() {
            let mut table = Table::new([
                "ATTEMPT", "HOST", "STARTED", "TIME", "CPU TIME", "PEAK MEM", "GPUS", "RESULT",
            ]);
            for attempt in job.attempts.iter() {
                table.push(attempt_cells(attempt, &job.info));
            }
            print::line("")?;
            table.print()?;
        }
        let latest = job.attempts.last().filter(|_| job.info.counts.is_none());
        if let Some(members @ [_, ..]) = latest.map(|attempt| &attempt.members[..]) {
            print::line("")?;
            crate::members::print_history(members)?;
        }
        Ok(status::SUCCESS)
    }
}

fn describe_state(fields: &mut FieldList, job: &JobInfo) {
    fields.field("Job", job.reference());
    fields.field("Name", printable(&job.name));
    let run = job.step.as_ref().map(|step| format!("{}, run {}", step.flow_name, step.run()));
    fields.optional("Workflow", run);
    fields.field("User", &job.user);
    fields.field("Queue", &job.queue);
    fields.field("State", job.state);
    fields.optional("Reason", job.reason.as_ref().map(|reason| &reason.text));
    fields.optional("Elements", job.counts.map(|counts| counts.to_string()));
    fields.optional("Post-exec", job.post_exec);
    fields.field("Hosts", job.hosts.join(", "));
    fields.field("Submitted", local_time(job.submitted_at));
    fields.optional("Started", job.started_at.map(local_time));
    fields.optional("Ended", job.ended_at.map(local_time));
    fields.field("CPUs", job.cpus);
    fields.optional("Memory", job.mem);
    fields.optional("GPUs", Some(job.gpus).filter(|gpus| gpus.0 > 0));
    fields.optional("Time limit", job.time_limit.map(Span));
    fields.optional("Priority", Some(job.priority).filter(|&priority| priority != 0));
}

fn describe_request(fields: &mut FieldList, spec: &JobSpec, job: &JobInfo) {
    let command = joined(spec.command.iter().map(|word| quoted(word)), " ");
    fields.field(if spec.script.is_some() { "Script" } else { "Command" }, command);
    fields.optional("Function", spec.options.function());
    fields.optional("Image", spec.options.image().map(printable));
    fields.optional("Folder", spec.options.cwd().map(printable));
    fields.field("Options", joined(spec.options.iter().filter_map(|o| flag(o, job)), " "));
}

fn quoted(word: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./=:,@%+".contains(byte);
    match !word.is_empty() && word.iter().all(is_plain) {
        true => printable(word),
        false => format!("'{}'", printable(word).replace('\'', r"'\''")),
    }
}

/// An option as it would be written on the command line, or `None` if it has a line of its own.
fn flag(option: &JobOption, job: &JobInfo) -> Option<String> {
    use JobOption as O;
    let (name, value) = match option {
        O::Name(_)
        | O::Queue(_)
        | O::Cpus(_)
        | O::Mem(_)
        | O::Gpus(_)
        | O::Time(_)
        | O::Priority(_)
        | O::Hold
        | O::Cwd(_)
        | O::Stdout(_)
        | O::Stderr(_)
        | O::CheckpointDir(_)
        | O::Image(_)
        | O::Function(_) => return None,
        O::Array(array) => return Some(format!("--array {}", array.format(20))),
        O::Require(requirement) => return Some(format!("--require {}", requirement.abridged())),
        O::Begin(when) => ("begin", Some(local_time(when.resolve(job.submitted_at)).into())),
        _ => option.spelling()?,
    };
    Some(format!("--{name}{}", or_empty(value.map(|value| format!(" {}", quoted(&value))))))
}

fn describe_files(fields: &mut FieldList, job: &JobDetail) {
    for (label, destination) in ["Stdout", "Stderr"].into_iter().zip(job.output.iter().flatten()) {
        match destination {
            Destination::Discard => fields.field(label, "discarded"),
            Destination::File { path, .. } => fields.field(label, printable(path)),
            Destination::Client => fields.field(label, "sent to `xcectl run`"),
            Destination::WithStdout => fields.field(label, "with stdout"),
        }
    }
    let taken = job
        .checkpoints
        .map(|taken| format!("{}, the last at {}", taken.count, local_time(taken.last_at)));
    fields.optional("Checkpoint folder", job.checkpoint_dir.as_ref().map(printable));
    fields.optional("Checkpoints", taken);
}

/// An attempt's row, with what the attempt used beside what it was given.
fn attempt_cells(attempt: &AttemptInfo, job: &JobInfo) -> [String; 8] {
    let outcome = attempt.outcome.as_ref();
    let number = match attempt.index.filter(|_| job.index.is_none()) {
        Some(index) => format!("{} of {}", attempt.number, JobRef::element(job.id, index)),
        None => attempt.number.to_string(),
    };
    let result = attempt.reason.as_ref().map_or("has not ended", |reason| &reason.text);
    let post_exec =
        outcome.and_then(|used| used.post_exec).map(|exit| format!("; post-exec {exit}"));
    [
        number,
        attempt.host.clone(),
        local_time(attempt.started_at),
        or_empty(attempt.time_used(job.time_limit)),
        or_empty(attempt.cpus_used()),
        or_empty(attempt.mem_used()),
        attempt.gpus_used(),
        result.to_owned() + &or_empty(post_exec),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_quoted_words_back() {
        let words = ["echo", "", "it's $HOME", "--a=b"];
        let line = joined(words.map(|word| quoted(word.as_bytes())), " ");
        assert_eq!(shlex::split(&line).unwrap(), words);
    }
}
