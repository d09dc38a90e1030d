//! Writing job options as users do, which is the inverse of [`super::parse_option`].

use std::time::Duration;

use bstr::BString;

use super::{JobOption, Sink, Warning};
use crate::notify::NotifyEvent;
use crate::signal::Signal;
use crate::time::When;
use crate::units::{Size, Span};

impl JobOption {
    /// The option's name, and its value unless it is a flag. Options that no user writes have no
    /// spelling, and neither do `--env` and `--input`, whose values may be secrets.
    pub fn spelling(&self) -> Option<(&'static str, Option<BString>)> {
        fn shown(value: impl ToString) -> Option<BString> {
            Some(value.to_string().into())
        }
        let sink = |sink: &Sink| match sink {
            Sink::Discard => shown("none"),
            Sink::File(path) => Some(path.clone()),
        };
        Some(match self {
            Self::Name(name) => ("name", Some(name.clone())),
            Self::Queue(name) => ("queue", shown(name)),
            Self::Cpus(count) => ("cpus", shown(count)),
            Self::Mem(size) => ("mem", shown(exact(*size))),
            Self::MemAuto(auto) => ("mem", shown(auto)),
            Self::Disk(size) => ("disk", shown(exact(*size))),
            Self::Gpus(gpus) => ("gpus", shown(gpus)),
            Self::GpuModel(models) => ("gpu-model", shown(models.join(","))),
            Self::GpuMem(size) => ("gpu-mem", shown(exact(*size))),
            Self::WholeCores => ("whole-cores", None),
            Self::Preemptible => ("preemptible", None),
            Self::RetryOn(codes) => {
                ("retry-on", shown(Vec::from_iter(codes.iter().map(u8::to_string)).join(",")))
            }
            Self::Within(level) => ("within", shown(level)),
            Self::Resource(it) => ("resource", shown(format!("{}={}", it.0, it.1))),
            Self::GpusPerNode(count) => ("gpus-per-node", shown(count)),
            Self::MemPerNode(size) => ("mem-per-node", shown(size.map_or("all".into(), exact))),
            Self::ResourcePerJob(it) => ("resource-per-job", shown(format!("{}={}", it.0, it.1))),
            Self::Require(requirement) => ("require", shown(requirement)),
            Self::Type(name) => ("type", shown(name)),
            Self::Nodes(extent) => ("nodes", shown(extent)),
            Self::Tasks(extent) => ("tasks", shown(extent)),
            Self::TasksPerNode(count) => ("tasks-per-node", shown(count)),
            Self::Replace(count) => ("replace", shown(count)),
            Self::KeepOpen => ("keep-open", None),
            Self::Exclusive => ("exclusive", None),
            Self::Time(limit) => ("time", shown(exact_time(*limit))),
            Self::Priority(priority) => ("priority", shown(priority)),
            Self::Hold => ("hold", None),
            Self::Array(array) => ("array", shown(array.format(usize::MAX))),
            Self::After(after) => {
                let jobs = Vec::from_iter(after.jobs.iter().map(ToString::to_string));
                (after.condition.option_name(), shown(jobs.join(",")))
            }
            Self::Begin(When::At(time)) => ("begin", shown(time.to_jiff())),
            Self::Begin(When::In(delay)) => ("begin", shown(format!("+{}", exact_time(*delay)))),
            Self::Retries(count) => ("retries", shown(count)),
            Self::RetryDelay(delay) => ("retry-delay", shown(exact_time(*delay))),
            Self::MemGrowth(percent) => ("mem-growth", shown(f64::from(*percent) / 100.0)),
            Self::HostLostAfter(time) => ("host-lost-after", shown(exact_time(*time))),
            Self::StallAfter(time) => ("stall-after", shown(exact_time(*time))),
            Self::NoRequeue => ("no-requeue", None),
            Self::Now => ("now", None),
            Self::Key(key) => ("key", Some(key.clone())),
            Self::Cwd(path) => ("cwd", Some(path.clone())),
            Self::Stdout(to) => ("stdout", sink(to)),
            Self::Stderr(to) => ("stderr", sink(to)),
            Self::PreExec(command) => ("pre-exec", Some(command.clone())),
            Self::PostExec(command) => ("post-exec", Some(command.clone())),
            Self::CheckpointSignal(signal) => ("checkpoint-signal", shown(name_or_number(*signal))),
            Self::CheckpointEvery(period) => ("checkpoint-every", shown(exact_time(*period))),
            Self::CheckpointBefore(lead) => ("checkpoint-before", shown(exact_time(*lead))),
            Self::CheckpointDir(path) => ("checkpoint-dir", Some(path.clone())),
            Self::Account(name) => ("account", Some(name.clone())),
            Self::Comment(text) => ("comment", Some(text.clone())),
            Self::Image(image) => ("image", Some(image.clone())),
            Self::Notify(events) => ("notify", shown(NotifyEvent::format_list(events))),
            Self::NotifyTo(addresses) => ("notify-to", shown(addresses.join(","))),
            Self::Function(function) => ("function", shown(function)),
            Self::Pool(name) => ("pool", Some(name.clone())),
            Self::Stdin(path) => ("stdin", Some(path.clone())),
            Self::Append => ("append", None),
            Self::Group(name) => ("group", shown(name)),
            Self::Warn(Warning { signal, before, is_for_tasks }) => (
                if *is_for_tasks { "warn-tasks" } else { "warn" },
                shown(format!("{}@{}", name_or_number(*signal), exact_time(*before))),
            ),
            Self::Slurm(_)
            | Self::MemCeiling(_)
            | Self::OtherQueues(_)
            | Self::Env(_)
            | Self::Input(_)
            | Self::Inputs(_)
            | Self::OwnHelper
            | Self::Attach(_)
            | Self::FlowStep(_)
            | Self::Files(_) => {
                return None;
            }
        })
    }
}

/// A size in its usual unit, or in bytes where that unit would round it.
pub(super) fn exact(size: Size) -> String {
    let rounded = size.to_string();
    if rounded.parse() == Ok(size) { rounded } else { format!("{}B", size.0) }
}

/// A length of time as it is usually shown, followed by any part of a second which that would drop.
fn exact_time(time: Duration) -> String {
    let rounded = Span(time).to_string();
    if rounded.parse() == Ok(Span(time)) {
        return rounded;
    }
    let seconds = match time.as_secs() {
        0 => String::new(),
        whole => Span(Duration::from_secs(whole)).to_string(),
    };
    match time.subsec_nanos() {
        nanos if nanos.is_multiple_of(1_000_000) => format!("{seconds}{}ms", time.subsec_millis()),
        nanos => format!("{seconds}{nanos}ns"),
    }
}

fn name_or_number(signal: Signal) -> String {
    signal.name().map_or_else(|| signal.0.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use crate::job::parse_option;

    #[test]
    fn parts_of_a_second_and_signals_without_a_name_parse_back() {
        for (name, given, spelt) in [
            ("time", "1.5s", "1.5s"),
            ("time", "10.5s", "10s500ms"),
            ("retry-delay", "1500us", "1500000ns"),
            ("checkpoint-signal", "10", "SIGUSR1"),
            ("checkpoint-signal", "40", "40"),
            ("warn", "40@90.25s", "40@1m30s250ms"),
        ] {
            let option = parse_option(name, Some(given.as_bytes())).unwrap();
            assert_eq!(option.spelling(), Some((name, Some(spelt.into()))));
            assert_eq!(parse_option(name, Some(spelt.as_bytes())), Ok(option));
        }
    }
}
