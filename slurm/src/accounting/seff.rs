//! `seff`: how much of its CPUs and memory a job has used.

use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Context, bail};
use xce_cli::{CommandResult, print, status};
use xce_model::job::slurm::CLUSTER_NAME;
use xce_model::units::Size;

use super::Record;
use crate::listing::{Attempts, Selection, states};
use crate::values::show_duration;
use crate::{client, flags, ids};

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = flags::parse("seff", "", words)?;
    let [id] = &flags.operands[..] else { bail!("name one job") };
    let client = client()?;
    let jobs = Some(ids::resolve(&client, &[id.to_string_lossy()])?.known);
    let selection = Selection {
        jobs,
        attempts: Attempts::Latest,
        joins_elements: true,
        ..Selection::default()
    };
    // In Slurm an array's id is also that of its last element.
    let row = selection.rows(&client)?.pop().context("Job not found.")?;
    describe(&Record { row: Rc::new(row), step: None }).iter().try_for_each(print::line)?;
    Ok(status::SUCCESS)
}

fn show_size(size: Size) -> String {
    let power = (size.0.max(1).ilog2() / 10).clamp(2, 4);
    format!(
        "{:.2} {}",
        size.0 as f64 / (1u64 << (10 * power)) as f64,
        ["MB", "GB", "TB"][power as usize - 2]
    )
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.2}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

fn describe(record: &Record) -> Vec<String> {
    let (row, held, used) = (&record.row, record.allocated(), record.used());
    let mut lines = vec![format!("Job ID: {}", row.raw_id())];
    lines.extend(row.job.index.map(|_| format!("Array Job ID: {}", row.id())));
    lines.push(format!("Cluster: {CLUSTER_NAME}"));
    lines.push(format!("User/Group: {}/{}", row.job.user, row.owner().group));
    let has_ended = !states::LIVE.contains(&row.state);
    lines.push(match has_ended {
        true => format!("State: {} (exit code {})", row.state.0, record.exit_code().0),
        false => format!("State: {}", row.state.0),
    });
    match held.nodes {
        1 => lines.push(format!("Cores: {}", held.cpus)),
        nodes => lines.extend([
            format!("Nodes: {nodes}"),
            format!("Cores per node: {}", held.cpus / nodes.max(1)),
        ]),
    }
    if !has_ended {
        lines.push(format!("Efficiency not available for jobs in the {} state.", row.state.0));
        return lines;
    }
    let core_time = record.elapsed().saturating_mul(held.cpus);
    let cpu_efficiency = percent(used.cpu_time.as_secs_f64(), core_time.as_secs_f64());
    // The peak is that of one host, and a step's sum counts all of its tasks.
    let peak = row
        .steps()
        .iter()
        .filter_map(|step| step.used)
        .map(|used| used.peak_mem)
        .fold(used.peak_mem, Size::max);
    lines.extend([
        format!("CPU Utilized: {}", show_duration(used.cpu_time, true)),
        format!(
            "CPU Efficiency: {cpu_efficiency} of {} core-walltime",
            show_duration(core_time, true)
        ),
        format!("Job Wall-clock time: {}", show_duration(record.elapsed(), true)),
        format!("Memory Utilized: {}", show_size(peak)),
        format!(
            "Memory Efficiency: {} of {}",
            percent(peak.0 as f64, held.mem.0 as f64),
            show_size(held.mem)
        ),
    ]);
    lines
}
