//! `xcectl replay`.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use xce_cli::table::FieldList;
use xce_cli::{CommandResult, GlobalOptions, examples, format, print, status};
use xce_model::cluster::Policy;
use xce_model::invalid;
use xce_model::json::{ToJson, Value};
use xce_model::units::{Size, Span};
use xce_scheduler::replay::{self, ReplayedJob, Summary, Trace};

/// The size limit of a trace, which allows about ten million jobs.
const LARGEST_TRACE: Size = Size(1 << 30);

#[derive(Args)]
#[command(after_help = examples!(
    "replay year.swf",
    "replay year.swf --cpus 128 --policy responsive --csv runs.csv",
))]
pub struct ReplayCommand {
    /// A trace in the Standard Workload Format, of up to 1G
    #[arg(value_name = "TRACE.swf")]
    trace: PathBuf,
    /// The machine's size [default: the trace's MaxProcs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// The queue's policy
    #[arg(long, value_name = "P", default_value = "backfill")]
    policy: PolicyName,
    /// Also writes each job's id,submit,start,end,cpus there, in seconds
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PolicyName {
    Fifo,
    Backfill,
    Responsive,
}

impl From<PolicyName> for Policy {
    fn from(name: PolicyName) -> Self {
        match name {
            PolicyName::Fifo => Self::Fifo,
            PolicyName::Backfill => Self::Backfill,
            PolicyName::Responsive => Self::Responsive,
        }
    }
}

impl ReplayCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let name = self.trace.display().to_string();
        let bytes = read(&self.trace).with_context(|| format!("cannot read {name}"))?;
        // A bad file is not a usage error.
        let trace = Trace::parse(&name, &bytes).map_err(|cause| anyhow!(cause.0))?;
        drop(bytes);
        let no_size = || invalid!("{name} has no MaxProcs in its header, so give --cpus");
        let (cpus, policy) = (self.cpus.or(trace.cpus).ok_or_else(no_size)?, self.policy.into());

        let runs = replay::replay(&trace, cpus, policy);
        let Some(summary) = replay::summarise(&runs, cpus) else {
            bail!("every job in {name} needs more than {}", format::counted(cpus.into(), "CPU"));
        };
        if let Some(path) = &self.csv {
            write_csv(path, &runs).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let (jobs, skipped) = (runs.len(), trace.skipped);
        let too_large = trace.jobs.iter().filter(|job| job.cpus > cpus).count();
        let report = Report { policy, cpus, jobs, skipped, too_large, summary };
        if global.json { print::object(&report) } else { report.print() }?;
        Ok(status::SUCCESS)
    }
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // A pipe has no length until it has been read.
    let fits = file.metadata()?.len() <= LARGEST_TRACE.0
        && file.take(LARGEST_TRACE.0 + 1).read_to_end(&mut bytes)? as u64 <= LARGEST_TRACE.0;
    ensure!(fits, "a trace may be at most {LARGEST_TRACE}");
    Ok(bytes)
}

fn write_csv(path: &Path, runs: &[ReplayedJob]) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "id,submit,start,end,cpus")?;
    for run in runs {
        let [submit, start, end] = [run.submit, run.start, run.end].map(|at| at.as_secs_f64());
        writeln!(file, "{},{submit},{start},{end},{}", run.id, run.cpus)?;
    }
    file.flush()
}

struct Report {
    policy: Policy,
    cpus: u32,
    jobs: usize,
    skipped: usize,
    too_large: usize,
    summary: Summary,
}

impl Report {
    fn print(&self) -> anyhow::Result<()> {
        let span = |seconds: f64| Span(Duration::from_secs(seconds.round() as u64));
        let mut fields = FieldList::without_headings();
        fields.field("Policy", format!("{:?}", self.policy).to_lowercase());
        fields.field("CPUs", self.cpus);
        fields.field("Jobs", self.jobs);
        fields.field("Skipped", self.skipped);
        fields.field("Too large", self.too_large);
        fields.field("Mean wait", span(self.summary.mean_wait));
        fields.field("Longest wait", span(self.summary.longest_wait));
        fields.field("Mean slowdown", format!("{:.2}", self.summary.mean_slowdown));
        fields.field("Utilisation", format!("{:.1}%", 100.0 * self.summary.utilisation));
        fields.print()
    }
}

impl ToJson for Report {
    type View<'a> = Value;

    fn view(&self) -> Value {
        serde_json::json!({
            "policy": self.policy,
            "cpus": self.cpus,
            "jobs": self.jobs,
            "skipped": self.skipped,
            "too_large": self.too_large,
            "mean_wait": self.summary.mean_wait,
            "longest_wait": self.summary.longest_wait,
            "mean_slowdown": self.summary.mean_slowdown,
            "utilisation": self.summary.utilisation,
        })
    }
}
