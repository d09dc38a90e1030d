//! Writing job options as users do, which is the inverse of [`super::parse_option`].

use bstr::BString;

use super::{JobOption, Sink, Warning};
use crate::notify::NotifyEvent;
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
            Self::Time(limit) => ("time", shown(Span(*limit))),
            Self::Priority(priority) => ("priority", shown(priority)),
            Self::Hold => ("hold", None),
            Self::Array(array) => ("array", shown(array.format(usize::MAX))),
            Self::After(after) => {
                let jobs = Vec::from_iter(after.jobs.iter().map(ToString::to_string));
                (after.condition.option_name(), shown(jobs.join(",")))
            }
            Self::Begin(When::At(time)) => ("begin", shown(time.to_jiff())),
            Self::Begin(When::In(delay)) => ("begin", shown(format!("+{}", Span(*delay)))),
            Self::Retries(count) => ("retries", shown(count)),
            Self::RetryDelay(delay) => ("retry-delay", shown(Span(*delay))),
            Self::MemGrowth(percent) => ("mem-growth", shown(f64::from(*percent) / 100.0)),
            Self::HostLostAfter(time) => ("host-lost-after", shown(Span(*time))),
            Self::StallAfter(time) => ("stall-after", shown(Span(*time))),
            Self::NoRequeue => ("no-requeue", None),
            Self::Now => ("now", None),
            Self::Key(key) => ("key", Some(key.clone())),
            Self::Cwd(path) => ("cwd", Some(path.clone())),
            Self::Stdout(to) => ("stdout", sink(to)),
            Self::Stderr(to) => ("stderr", sink(to)),
            Self::PreExec(command) => ("pre-exec", Some(command.clone())),
            Self::PostExec(command) => ("post-exec", Some(command.clone())),
            Self::CheckpointSignal(signal) => ("checkpoint-signal", shown(signal)),
            Self::CheckpointEvery(period) => ("checkpoint-every", shown(Span(*period))),
            Self::CheckpointBefore(lead) => ("checkpoint-before", shown(Span(*lead))),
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
                shown(format!("{signal}@{}", Span(*before))),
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
