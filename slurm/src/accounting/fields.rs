//! The fields of `sacct` and `sstat`. They are in the order of the alphabet, as a prefix names the first.

use std::time::Duration;

use xce_cli::format::or_empty;
use xce_model::Timestamp;
use xce_model::job::ProcessUse;
use xce_model::job::slurm::{CLUSTER_NAME, Label};
use xce_model::units::Size;

use super::Record;
use crate::columns::{Field, fields};
use crate::listing::{JobRow, Tres, exit_code, states};
use crate::values::{show_duration, show_moment};

#[rustfmt::skip]
pub const FIELDS: &[Field<Record>] = fields! { Record;
    "Account" ' ' "Account" 10 |it| or_empty(it.row.account());
    "AdminComment" ' ' "AdminComment" 14 => "";
    "AllocCPUS" ' ' "AllocCPUS" 10 |it| it.allocated().cpus;
    "AllocNodes" ' ' "AllocNodes" 10 |it| if it.start().is_some() { it.allocated().nodes } else { 0 };
    "AllocTRES" ' ' "AllocTRES" 10 |it| or_empty(it.start().map(|_| tres(it, it.allocated())));
    "AssocID" ' ' "AssocID" 7 => "";
    "AveCPU" ' ' "AveCPU" 10 |it| average(it, |used, tasks| show_duration(used.cpu_time / tasks, true));
    "AveCPUFreq" ' ' "AveCPUFreq" 10 => "";
    "AveDiskRead" ' ' "AveDiskRead" 16 => "";
    "AveDiskWrite" ' ' "AveDiskWrite" 16 => "";
    "AvePages" ' ' "AvePages" 10 => "";
    "AveRSS" ' ' "AveRSS" 10 |it| average(it, |used, tasks| it.row.listing.units.measured(Size(used.peak_mem.0 / u64::from(tasks))));
    "AveVMSize" ' ' "AveVMSize" 10 => "";
    "BlockID" ' ' "BlockID" 7 => "";
    "Cluster" ' ' "Cluster" 10 => CLUSTER_NAME;
    "Comment" ' ' "Comment" 14 |it| of_job(it, |row| or_empty(row.options().comment()));
    "Constraints" ' ' "Constraints" 19 |it| of_job(it, |row| or_empty(row.label(Label::Constraint)));
    "ConsumedEnergy" ' ' "ConsumedEnergy" 16 => "";
    "ConsumedEnergyRaw" ' ' "ConsumedEnergyRaw" 16 => "";
    "Container" ' ' "Container" 10 => "";
    "CPUTime" ' ' "CPUTime" 10 |it| show_duration(Duration::from_secs(cpu_seconds(it)), true);
    "CPUTimeRAW" ' ' "CPUTimeRAW" 10 |it| cpu_seconds(it);
    "DBIndex" ' ' "DBIndex" 7 => "";
    "DerivedExitCode" ' ' "DerivedExitCode" 15 |it| of_job(it, |row| show_exit(derived_exit_code(row)));
    "Elapsed" ' ' "Elapsed" 10 |it| show_duration(it.elapsed(), true);
    "ElapsedRaw" ' ' "ElapsedRaw" 10 |it| it.elapsed().as_secs();
    "Eligible" ' ' "Eligible" 19 |it| show_moment(it.step.as_ref().map(|step| step.started_at).or(Some(it.row.eligible())), "");
    "End" ' ' "End" 19 |it| show_moment(it.end(), "Unknown");
    "ExitCode" ' ' "ExitCode" 8 |it| show_exit(it.exit_code());
    "Flags" ' ' "Flags" 10 => "";
    "GID" ' ' "GID" 6 |it| of_job(it, |row| row.owner().gid.clone());
    "Group" ' ' "Group" 9 |it| of_job(it, |row| row.owner().group.clone());
    "JobID" ' ' "JobID" -12 |it| it.id();
    "JobIDRaw" ' ' "JobIDRaw" -12 |it| it.with_step(it.row.raw_id().to_string());
    "JobName" ' ' "JobName" 10 |it| it.name();
    "Layout" ' ' "Layout" 10 => "";
    "MaxDiskRead" ' ' "MaxDiskRead" 16 => "";
    "MaxDiskReadNode" ' ' "MaxDiskReadNode" 16 => "";
    "MaxDiskReadTask" ' ' "MaxDiskReadTask" 16 => "";
    "MaxDiskWrite" ' ' "MaxDiskWrite" 16 => "";
    "MaxDiskWriteNode" ' ' "MaxDiskWriteNode" 16 => "";
    "MaxDiskWriteTask" ' ' "MaxDiskWriteTask" 16 => "";
    "MaxPages" ' ' "MaxPages" 10 => "";
    "MaxPagesNode" ' ' "MaxPagesNode" 10 => "";
    "MaxPagesTask" ' ' "MaxPagesTask" 10 => "";
    "MaxRSS" ' ' "MaxRSS" 10 |it| or_empty(largest_task(it).map(|task| it.row.listing.units.measured(task.0)));
    "MaxRSSNode" ' ' "MaxRSSNode" 10 |it| or_empty(largest_task(it).map(|task| &task.2));
    "MaxRSSTask" ' ' "MaxRSSTask" 10 |it| or_empty(largest_task(it).map(|task| task.1));
    "MaxVMSize" ' ' "MaxVMSize" 10 => "";
    "MaxVMSizeNode" ' ' "MaxVMSizeNode" 16 => "";
    "MaxVMSizeTask" ' ' "MaxVMSizeTask" 16 => "";
    "McsLabel" ' ' "McsLabel" 12 |it| of_job(it, |row| or_empty(row.label(Label::Mcs)));
    "MinCPU" ' ' "MinCPU" 10 => "";
    "MinCPUNode" ' ' "MinCPUNode" 10 => "";
    "MinCPUTask" ' ' "MinCPUTask" 10 => "";
    "NCPUS" ' ' "NCPUS" 10 |it| it.allocated().cpus;
    "NNodes" ' ' "NNodes" 8 |it| it.allocated().nodes;
    "NodeList" ' ' "NodeList" 15 |it| Some(it.host_list()).filter(|list| !list.is_empty()).unwrap_or("None assigned".into());
    "NTasks" ' ' "NTasks" 8 |it| or_empty(it.step.as_ref().map(|step| step.tasks));
    "Partition" ' ' "Partition" 10 |it| of_job(it, |row| row.job.queue.clone());
    "Pids" ' ' "Pids" 10 => "";
    "Priority" ' ' "Priority" 10 |it| of_job(it, |row| row.job.priority.to_string());
    "QOS" ' ' "QOS" 10 |it| of_job(it, |row| row.qos().into());
    "QOSRAW" ' ' "QOSRAW" 7 => "";
    "Reason" ' ' "Reason" 22 |it| of_job(it, |row| states::reason(&row.job).into());
    "ReqCPUFreq" ' ' "ReqCPUFreq" 13 => "Unknown";
    "ReqCPUFreqGov" ' ' "ReqCPUFreqGov" 13 => "Unknown";
    "ReqCPUFreqMax" ' ' "ReqCPUFreqMax" 13 => "Unknown";
    "ReqCPUFreqMin" ' ' "ReqCPUFreqMin" 13 => "Unknown";
    "ReqCPUS" ' ' "ReqCPUS" 8 |it| it.step.as_ref().map_or_else(|| it.row.requested(), |step| step.allocated).cpus;
    "ReqMem" ' ' "ReqMem" 10 |it| of_job(it, |row| row.listing.units.requested(row.requested().mem));
    "ReqNodes" ' ' "ReqNodes" 8 |it| it.step.as_ref().map_or_else(|| it.row.requested(), |step| step.allocated).nodes;
    "ReqTRES" ' ' "ReqTRES" 10 |it| of_job(it, |row| tres(it, row.requested()));
    "Reservation" ' ' "Reservation" 20 |it| of_job(it, |row| or_empty(row.label(Label::Reservation)));
    "ReservationId" ' ' "ReservationId" 7 => "";
    "Reserved Planned" ' ' "Reserved" 10 |it| of_job(it, |row| show_duration(waited(row), true));
    "ResvCPU" ' ' "ResvCPU" 10 |it| of_job(it, |row| show_duration(waited(row).saturating_mul(row.requested().cpus), true));
    "ResvCPURAW" ' ' "ResvCPURAW" 10 |it| of_job(it, |row| (waited(row).as_secs() * u64::from(row.requested().cpus)).to_string());
    "Start" ' ' "Start" 19 |it| show_moment(it.start(), if it.end().is_some() { "None" } else { "Unknown" });
    "State" ' ' "State" 10 |it| it.state().0;
    "Submit" ' ' "Submit" 19 |it| show_moment(it.step.as_ref().map(|step| step.started_at).or(Some(it.row.job.submitted_at)), "");
    "SubmitLine" ' ' "SubmitLine" 10 => "";
    "Suspended" ' ' "Suspended" 10 |it| show_duration(suspended(it), true);
    "SystemComment" ' ' "SystemComment" 14 => "";
    "SystemCPU" ' ' "SystemCPU" 10 |it| show_cpu_time(it.used().system_time);
    "Timelimit" ' ' "Timelimit" 10 |it| of_job(it, |row| row.limit(Duration::ZERO, true));
    "TimelimitRaw" ' ' "TimelimitRaw" 12 |it| of_job(it, |row| row.job.time_limit.map_or("UNLIMITED".into(), |limit| limit.as_secs().div_ceil(60).to_string()));
    "TotalCPU" ' ' "TotalCPU" 10 |it| show_cpu_time(it.used().cpu_time);
    "TRESUsageInAve" ' ' "TRESUsageInAve" 19 => "";
    "TRESUsageInMax" ' ' "TRESUsageInMax" 19 => "";
    "TRESUsageInMaxNode" ' ' "TRESUsageInMaxNode" 19 => "";
    "TRESUsageInMaxTask" ' ' "TRESUsageInMaxTask" 19 => "";
    "TRESUsageInMin" ' ' "TRESUsageInMin" 19 => "";
    "TRESUsageInMinNode" ' ' "TRESUsageInMinNode" 19 => "";
    "TRESUsageInMinTask" ' ' "TRESUsageInMinTask" 19 => "";
    "TRESUsageInTot" ' ' "TRESUsageInTot" 19 => "";
    "TRESUsageOutAve" ' ' "TRESUsageOutAve" 19 => "";
    "TRESUsageOutMax" ' ' "TRESUsageOutMax" 19 => "";
    "TRESUsageOutMaxNode" ' ' "TRESUsageOutMaxNode" 19 => "";
    "TRESUsageOutMaxTask" ' ' "TRESUsageOutMaxTask" 19 => "";
    "TRESUsageOutMin" ' ' "TRESUsageOutMin" 19 => "";
    "TRESUsageOutMinNode" ' ' "TRESUsageOutMinNode" 19 => "";
    "TRESUsageOutMinTask" ' ' "TRESUsageOutMinTask" 19 => "";
    "TRESUsageOutTot" ' ' "TRESUsageOutTot" 19 => "";
    "UID" ' ' "UID" 6 |it| of_job(it, |row| row.owner().uid.clone());
    "User" ' ' "User" 9 |it| of_job(it, |row| row.job.user.clone());
    "UserCPU" ' ' "UserCPU" 10 |it| show_cpu_time(it.used().cpu_time.saturating_sub(it.used().system_time));
    "WCKey" ' ' "WCKey" 10 |it| of_job(it, |row| or_empty(row.label(Label::Wckey)));
    "WCKeyID" ' ' "WCKeyID" 7 => "";
    "WorkDir" ' ' "WorkDir" 20 |it| of_job(it, |row| or_empty(row.options().cwd()));
};

/// A value that steps leave blank.
fn of_job(record: &Record, value: impl FnOnce(&JobRow) -> String) -> String {
    if record.step.is_some() { String::new() } else { value(&record.row) }
}

fn average(record: &Record, value: impl FnOnce(ProcessUse, u32) -> String) -> String {
    or_empty(record.step.as_ref().and_then(|step| Some(value(step.used?, step.tasks.max(1)))))
}

fn largest_task(record: &Record) -> Option<&(Size, u32, String)> {
    record.step.as_ref()?.largest_task.as_ref()
}

/// Slurm bills a job by its CPUs, unless a site says otherwise.
fn tres(record: &Record, tres: Tres) -> String {
    of_job(record, |_| format!("billing={},", tres.cpus)) + &tres.show(record.row.listing.units)
}

fn cpu_seconds(record: &Record) -> u64 {
    record.elapsed().as_secs().saturating_mul(record.allocated().cpus.into())
}

fn waited(row: &JobRow) -> Duration {
    row.start().or(row.job.ended_at).unwrap_or_else(Timestamp::now).since(row.eligible())
}

fn suspended(record: &Record) -> Duration {
    let ran =
        record.row.attempt.as_ref().filter(|_| record.step.is_none()).and_then(|it| it.run_time());
    ran.map_or(Duration::ZERO, |ran| record.elapsed().saturating_sub(ran))
}

/// The highest exit of any of the job's steps.
pub fn derived_exit_code(row: &JobRow) -> (u8, u8) {
    let steps = row.steps().into_iter().filter(|step| step.number.is_some());
    steps.map(|step| exit_code(step.state, step.exit)).max().unwrap_or_default()
}

fn show_exit((code, signal): (u8, u8)) -> String {
    format!("{code}:{signal}")
}

/// Below an hour, a CPU time has milliseconds.
fn show_cpu_time(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..3600 if time.as_millis() > 0 => {
            format!("{:02}:{:02}.{:03}", seconds / 60, seconds % 60, time.subsec_millis())
        }
        _ => show_duration(time, true),
    }
}
