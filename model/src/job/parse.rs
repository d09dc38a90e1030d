//! How job options are written: the one parser, which serves the command line, script directives,
//! JSON and the C library.

use std::str::FromStr;

use bstr::ByteSlice;

use super::{Array, AutoMem, Condition, Dependency, JobOption, Requirement, Sink, Warning};
use crate::notify::NotifyEvent;
use crate::text::{printable, suggestion};
use crate::units::parse_duration;
use crate::{Invalid, hostlist, indexes, invalid};

/// How one option is written.
pub struct OptionSyntax {
    /// The option's name, without its dashes.
    pub name: &'static str,
    /// The letter that may stand for the name, after one dash.
    pub short: Option<char>,
    /// What the help calls the option's value. A flag has none.
    pub value_name: Option<&'static str>,
    pub help: &'static str,
    parse: fn(&[u8]) -> Result<JobOption, Invalid>,
}

const fn option(
    name: &'static str,
    value_name: &'static str,
    help: &'static str,
    parse: fn(&[u8]) -> Result<JobOption, Invalid>,
) -> OptionSyntax {
    let value_name = if value_name.is_empty() { None } else { Some(value_name) };
    OptionSyntax { name, short: None, value_name, help, parse }
}

#[rustfmt::skip]
pub const OPTIONS: &[OptionSyntax] = &[
    option("name", "NAME", "The job's name [default: the program's]",
        |v| Ok(JobOption::Name(v.into()))).short('J'),
    option("queue", "QUEUE", "The queue to wait in, or several, of which the first to start the job gets it [default: the first]",
        |v| Ok(JobOption::Queue(Vec::from_iter(text(v)?.split(',').map(str::trim)).join(",")))).short('q'),
    option("cpus", "N", "CPUs for each task [default: 1]",
        |v| number(v).map(JobOption::Cpus)).short('c'),
    option("mem", "SIZE", "Memory for each task, such as 4G; more ends it. auto or auto:MAX sizes it by your earlier jobs of this name", mem).short('m'),
    option("disk", "SIZE", "Scratch space to set aside for each task",
        |v| text(v)?.parse().map(JobOption::Disk)),
    option("gpus", "N", "GPUs for each task, or a share of one, such as 0.5",
        |v| text(v)?.parse().map(JobOption::Gpus)).short('g'),
    option("gpu-model", "MODELS", "Only GPUs of these models, such as h100,a100; one GPU unless --gpus says more",
        |v| Ok(JobOption::GpuModel(text(v)?.split(',').map(|model| model.trim().into()).collect()))),
    option("gpu-mem", "SIZE", "Memory on each GPU; without --gpus, takes that share of one",
        |v| text(v)?.parse().map(JobOption::GpuMem)),
    option("whole-cores", "", "Counts --cpus in physical cores, each with all of its threads", |_| Ok(JobOption::WholeCores)),
    option("resource", "NAME=N", "A counted resource for each task, such as a licence; may be repeated",
        |v| counted(v).map(JobOption::Resource)),
    option("gpus-per-node", "N", "Whole GPUs for each host, which all of its tasks see",
        |v| number(v).map(JobOption::GpusPerNode)),
    option("mem-per-node", "SIZE", "Memory for each host, whatever its tasks, or all",
        mem_per_node),
    option("resource-per-job", "NAME=N", "A counted resource once for the whole job; may be repeated",
        |v| counted(v).map(JobOption::ResourcePerJob)),
    option("require", "K=V", "A label that the host must have; also K=V1,V2, K!=V and host=n[1-4],@group; may be repeated",
        requirement),
    option("type", "TYPE", "A task type: runs only on hosts that serve it, at their cost",
        |v| Ok(JobOption::Type(text(v)?.into()))),
    option("nodes", "N|MIN:MAX", "Hosts to run on; with a range, the command runs on each and the job is elastic",
        |v| text(v)?.parse().map(JobOption::Nodes)).short('N'),
    option("tasks", "N|MIN:MAX", "Tasks in all; with a range, the command runs as each and the job is elastic",
        |v| text(v)?.parse().map(JobOption::Tasks)).short('n'),
    option("tasks-per-node", "N", "Tasks on each host, or with --tasks the most",
        |v| number(v).map(JobOption::TasksPerNode)),
    option("within", "LEVEL", "All hosts share one value of this label of the topology, such as rack",
        |v| Ok(JobOption::Within(text(v)?.into()))),
    option("replace", "N", "Replaces up to N failed members of an elastic job [default: one ends it]",
        |v| number(v).map(JobOption::Replace)),
    option("keep-open", "", "Keeps an elastic job open for a resize once its members have exited",
        |_| Ok(JobOption::KeepOpen)),
    option("exclusive", "", "Takes whole hosts",
        |_| Ok(JobOption::Exclusive)),
    option("time", "TIME", "Time limit, such as 90s, 2h30m or 1:30:00",
        |v| parse_duration(text(v)?).map(JobOption::Time)).short('t'),
    option("priority", "N", "Higher starts sooner within the queue [default: 0]",
        |v| number(v).map(JobOption::Priority)),
    option("hold", "", "Waits until it is released",
        |_| Ok(JobOption::Hold)),
    option("array", "INDEXES", "One element for each index, such as 1-100:2,7; %4 at the end runs 4 at a time",
        array).short('a'),
    option("after-ok", "IDS", "Starts once these jobs are done",
        |v| after(Condition::Ok, v)),
    option("after-any", "IDS", "Starts once these jobs have ended in any way",
        |v| after(Condition::Any, v)),
    option("after-fail", "IDS", "Starts once these jobs have failed or been cancelled",
        |v| after(Condition::Fail, v)),
    option("after-each", "IDS", "Each element starts once the same element of these arrays is done",
        |v| after(Condition::Each, v)),
    option("after-post", "IDS", "Starts once these jobs are done and their post-exec succeeded",
        |v| after(Condition::Post, v)),
    option("after-start", "IDS", "Starts once these jobs have started",
        |v| after(Condition::Start, v)),
    option("begin", "WHEN", "Starts no sooner than +10m, 22:00 or 2030-01-31T22:00",
        |v| text(v)?.parse().map(JobOption::Begin)),
    option("retries", "N", "Runs again up to N times after a failure",
        |v| number(v).map(JobOption::Retries)),
    option("retry-on", "CODES", "Only these exit codes use the retries, such as 75,143",
        |v| text(v)?.split(',').map(|code| number(code.trim().as_bytes())).collect::<Result<_, _>>().map(JobOption::RetryOn)),
    option("preemptible", "", "Lets a job that cannot be requeued borrow what others are guaranteed, and be ended for it", |_| Ok(JobOption::Preemptible)),
    option("retry-delay", "TIME", "The wait before the first retry, which then doubles [default: 1s]",
        |v| parse_duration(text(v)?).map(JobOption::RetryDelay)),
    option("mem-growth", "F", "After running out of memory, runs again with F times as much",
        mem_growth),
    option("no-requeue", "", "Never runs again because its host left or it was preempted",
        |_| Ok(JobOption::NoRequeue)),
    option("host-lost-after", "TIME", "Gives up a host of this job once it has been silent for this long; at least 5s",
        |v| parse_duration(text(v)?).map(JobOption::HostLostAfter)),
    option("stall-after", "TIME", "Restarts the job after this long without output, a checkpoint or a touch of $XCE_HEARTBEAT",
        |v| parse_duration(text(v)?).map(JobOption::StallAfter)),
    option("now", "", "Starts at once, or is refused with the reason",
        |_| Ok(JobOption::Now)),
    option("key", "KEY", "Makes the submission safe to repeat: the same key gives the same job",
        |v| Ok(JobOption::Key(v.into()))),
    option("env", "K=V", "Sets a variable; may be repeated",
        |v| Ok(JobOption::Env(v.into()))),
    option("cwd", "DIR", "The folder to run in [default: this one]",
        |v| path(v).map(JobOption::Cwd)).short('D'),
    option("stdout", "PATH", "Where output goes, or none; %j is the id, %a the index [default: xce-%j.out]",
        |v| sink(v).map(JobOption::Stdout)).short('o'),
    option("stderr", "PATH", "Where errors go, or none [default: with the output]",
        |v| sink(v).map(JobOption::Stderr)).short('e'),
    option("stdin", "PATH", "The file that input comes from [default: none]",
        |v| path(v).map(JobOption::Stdin)),
    option("append", "", "Adds to the output files, instead of emptying them first",
        |_| Ok(JobOption::Append)),
    option("group", "GROUP", "Runs with this one of your Unix groups as the primary group",
        |v| Ok(JobOption::Group(text(v)?.into()))),
    option("warn", "SIG[@TIME]", "Signals the first process this long before the time limit, and when the job is preempted [default: @1m]",
        |v| warning(v, false)),
    option("warn-tasks", "SIG[@TIME]", "Like --warn, but signals the job's tasks",
        |v| warning(v, true)),
    option("pre-exec", "CMD", "A shell command to run first; if it fails, the job waits again",
        |v| Ok(JobOption::PreExec(v.into()))),
    option("post-exec", "CMD", "A shell command to run afterwards, however the job ended",
        |v| Ok(JobOption::PostExec(v.into()))),
    option("checkpoint-signal", "SIG", "The signal that asks the job to write a checkpoint",
        |v| text(v)?.parse().map(JobOption::CheckpointSignal)),
    option("checkpoint-every", "TIME", "Asks for a checkpoint this often",
        |v| parse_duration(text(v)?).map(JobOption::CheckpointEvery)),
    option("checkpoint-before", "TIME", "Asks for a checkpoint this long before the time limit, and before its host drains or stops",
        |v| parse_duration(text(v)?).map(JobOption::CheckpointBefore)),
    option("checkpoint-dir", "DIR", "The folder for checkpoints [default: xce-%j.checkpoint]",
        |v| path(v).map(JobOption::CheckpointDir)),
    option("account", "NAME", "The account to charge, or a free label if the cluster has none",
        |v| Ok(JobOption::Account(v.into()))).short('A'),
    option("comment", "TEXT", "A note that is kept with the job",
        |v| Ok(JobOption::Comment(v.into()))),
    option("notify", "EVENTS", "Sends a message at these of start, end, fail, preempt, requeue and timeout, or at all",
        |v| NotifyEvent::parse_list(text(v)?).map(JobOption::Notify)),
    option("notify-to", "ADDRESSES", "Who gets the mail, as far as the site allows; alone, it means --notify end [default: you]",
        |v| Ok(JobOption::NotifyTo(text(v)?.split(',').map(|address| address.trim().into()).collect()))),
    option("image", "IMAGE", "Runs in a container: FILE.sif, ./FOLDER, docker://NAME, or a name that Podman knows",
        |v| Ok(JobOption::Image(v.trim_ascii().into()))),
    option("function", "LIB:SYMBOL", "Calls this function of a shared object, in place of a command",
        |v| super::Function::parse(v).map(|function| JobOption::Function(function.into()))),
    option("input", "TEXT", "The bytes that the function gets",
        |v| Ok(JobOption::Input(v.into()))),
    option("pool", "NAME", "Lets your function tasks of this pool take over each other's warm helper processes",
        |v| Ok(JobOption::Pool(v.into()))),
];

impl OptionSyntax {
    const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    /// Whether a job can have the option several times, each with a value of its own.
    pub fn is_repeatable(&self) -> bool {
        matches!(self.value_name, Some("IDS" | "K=V" | "NAME=N"))
    }

    pub fn find_short(letter: char) -> Option<&'static Self> {
        OPTIONS.iter().find(|syntax| syntax.short == Some(letter))
    }

    /// Takes the name with or without its dashes, in any letter case, and with `_` for `-`.
    pub fn find(name: &str) -> Result<&'static Self, Invalid> {
        let plain = name.trim_start_matches('-').to_ascii_lowercase().replace('_', "-");
        OPTIONS.iter().find(|syntax| syntax.name == plain).ok_or_else(|| {
            let near = suggestion(&plain, OPTIONS.iter().map(|syntax| syntax.name));
            invalid!("unknown job option `{}`{near}", printable(name))
        })
    }

    /// A flag takes no value, or `true`. Errors start with the option's name.
    pub fn parse(&self, value: Option<&[u8]>) -> Result<JobOption, Invalid> {
        let is_yes =
            |value: &[u8]| matches!(&value.to_ascii_lowercase()[..], b"" | b"1" | b"true" | b"yes");
        match (self.value_name, value) {
            (Some(_), Some(value)) => (self.parse)(value),
            (Some(value_name), None) => Err(invalid!("needs a value ({value_name})")),
            (None, Some(value)) if !is_yes(value) => Err(invalid!("takes no value")),
            (None, _) => (self.parse)(b""),
        }
        .and_then(|option| option.check().map(|()| option))
        .map_err(|cause| invalid!("--{}: {cause}", self.name))
    }
}

/// Parses one option, given by name.
pub fn parse_option(name: &str, value: Option<&[u8]>) -> Result<JobOption, Invalid> {
    OptionSyntax::find(name)?.parse(value)
}

fn text(value: &[u8]) -> Result<&str, Invalid> {
    value.to_str().map(str::trim).map_err(|_| invalid!("\"{}\" is not UTF-8", printable(value)))
}

fn number<T: FromStr>(value: &[u8]) -> Result<T, Invalid> {
    text(value)?
        .parse()
        .map_err(|_| invalid!("\"{}\" is not a whole number in range", printable(value)))
}

/// A path, unless it starts with what only a shell would have expanded. XCE would make a folder
/// named `~` or `$HOME` for it.
fn path(value: &[u8]) -> Result<bstr::BString, Invalid> {
    if value == b"~" || value.starts_with(b"~/") || value.starts_with(b"$") {
        let path = printable(value);
        return Err(invalid!(
            "no shell has expanded {path}; write the path out, or ./{path} for that very name"
        ));
    }
    Ok(value.into())
}

fn sink(value: &[u8]) -> Result<Sink, Invalid> {
    if value.eq_ignore_ascii_case(b"none") || value == b"/dev/null" {
        return Ok(Sink::Discard);
    }
    if super::paths::names_a_descriptor(value) {
        return Err(invalid!(
            "{} is a descriptor, which a job cannot inherit; name a file, or leave the option out",
            printable(value)
        ));
    }
    path(value).map(Sink::File)
}

fn mem(value: &[u8]) -> Result<JobOption, Invalid> {
    let value = text(value)?;
    let (word, most) =
        value.split_once(':').map_or((value, None), |(word, most)| (word, Some(most)));
    if !word.trim_end().eq_ignore_ascii_case("auto") {
        return value.parse().map(JobOption::Mem);
    }
    let most = most.map(|most| most.trim_start().parse()).transpose()?;
    Ok(JobOption::MemAuto(AutoMem { most, ..AutoMem::default() }))
}

fn mem_per_node(value: &[u8]) -> Result<JobOption, Invalid> {
    match text(value)? {
        all if all.eq_ignore_ascii_case("all") => Ok(JobOption::MemPerNode(None)),
        size => Ok(JobOption::MemPerNode(Some(size.parse()?))),
    }
}

fn counted(value: &[u8]) -> Result<Box<(String, u64)>, Invalid> {
    let (name, count) = value.split_once_str("=").unwrap_or((value, b"1"));
    Ok(Box::new((text(name)?.into(), number(count)?)))
}

fn requirement(value: &[u8]) -> Result<JobOption, Invalid> {
    let (label, values) =
        text(value)?.split_once('=').ok_or_else(|| invalid!("write it as LABEL=VALUE"))?;
    let (negated, label) = (label.ends_with('!'), label.trim_end_matches('!').trim());
    let values = match label {
        Requirement::HOST_LABEL => hostlist::expand(values)?,
        _ => values.split(',').map(|value| value.trim().into()).collect(),
    };
    Ok(JobOption::Require(Box::new(Requirement {
        label: label.into(),
        values: values.into(),
        negated,
    })))
}

fn array(value: &[u8]) -> Result<JobOption, Invalid> {
    let (list, throttle) = match value.split_once_str("%") {
        Some((list, throttle)) => (list, Some(number(throttle)?)),
        None => (value, None),
    };
    Ok(JobOption::Array(Box::new(Array { indexes: indexes::parse(text(list)?)?, throttle })))
}

fn after(condition: Condition, value: &[u8]) -> Result<JobOption, Invalid> {
    let ids = text(value)?.split([',', ':', ' ', '\n']).filter(|id| !id.is_empty());
    let jobs = ids.map(str::parse).collect::<Result<_, _>>()?;
    Ok(JobOption::After(Box::new(Dependency { condition, jobs })))
}

fn warning(value: &[u8], is_for_tasks: bool) -> Result<JobOption, Invalid> {
    let value = text(value)?;
    let (signal, before) = value.split_once('@').unwrap_or((value, "1m"));
    Ok(JobOption::Warn(Warning {
        signal: signal.parse()?,
        before: parse_duration(before)?,
        is_for_tasks,
    }))
}

fn mem_growth(value: &[u8]) -> Result<JobOption, Invalid> {
    let factor: f64 =
        text(value)?.parse().map_err(|_| invalid!("write a factor, such as 2 or 1.5"))?;
    Ok(JobOption::MemGrowth((factor * 100.0).round() as u32))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::job::Options;

    fn parse(name: &str, value: &str) -> Result<JobOption, Invalid> {
        parse_option(name, Some(value.as_bytes()))
    }

    #[test]
    fn a_path_that_means_something_else_to_the_job_is_refused() {
        for name in ["stdout", "stderr", "cwd", "checkpoint-dir"] {
            for value in ["~", "~/logs", "$HOME/logs", "${SCRATCH}/logs"] {
                assert!(parse(name, value).unwrap_err().0.contains("no shell"), "{name} {value}");
            }
            for value in ["./~/logs", "log~", "~log", "A$B.log", "/dev/shm/log"] {
                assert!(parse(name, value).is_ok(), "{name} {value}");
            }
        }
        for value in ["/dev/stdout", "/dev/stderr", "/dev/fd/63", "/proc/self/fd/1"] {
            assert!(parse("stderr", value).unwrap_err().0.contains("descriptor"), "{value}");
        }
    }

    #[test]
    fn the_last_word_wins_for_each_thing() {
        let given = [("cpus", "1"), ("env", "A=1"), ("env", "B=1"), ("CPUS", "4"), ("env", "A=2")];
        let options: Options =
            given.iter().map(|(name, value)| parse(name, value).unwrap()).collect();
        assert_eq!(options.cpus(), Some(4));
        assert_eq!(options.variables().collect::<Vec<_>>(), ["B=1", "A=2"]);
    }

    #[test]
    fn errors_name_the_option_and_the_cause() {
        for (name, value, message) in [
            ("cpu", "1", "unknown job option `cpu`; did you mean `cpus`?"),
            ("cpus", "0", "--cpus: must be at least 1"),
            ("mem", "4", "--mem: the size 4 has no unit; write 4M or 4G"),
            ("hold", "false", "--hold: takes no value"),
            ("array", "1-4%0", "--array: the number after % must be at least 1"),
            ("after-ok", "", "--after-ok: names no job"),
            ("env", "XCE_JOB_ID=1", "--env: XCE sets XCE_JOB_ID itself"),
        ] {
            assert_eq!(parse(name, value).unwrap_err().0, message);
        }
    }

    #[test]
    fn every_option_is_spelt_as_it_is_parsed() {
        let values =
            ["2", "2:4", "1025K", "90s", "1-9:2%4", "k=2", "1,2_3", "USR1", "/a.so:f", "all", ""];
        for syntax in OPTIONS.iter().filter(|syntax| !["env", "input"].contains(&syntax.name)) {
            let options = Vec::from_iter(values.iter().flat_map(|value| parse(syntax.name, value)));
            assert!(!options.is_empty(), "no value suits --{}", syntax.name);
            for option in options {
                let (name, value) = option.spelling().unwrap();
                assert_eq!(parse_option(name, value.as_deref().map(Vec::as_slice)), Ok(option));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_value_parses_or_gets_an_inert_error(
            syntax in 0..OPTIONS.len(),
            value in prop_oneof![
                any::<Vec<u8>>(),
                "[-0-9:,%=._+ a-zGM\x1b]{0,12}".prop_map(String::into_bytes),
            ],
        ) {
            if let Err(error) = OPTIONS[syntax].parse(Some(&value)) {
                prop_assert!(!error.0.chars().any(char::is_control), "{error:?}");
            }
        }
    }
}
