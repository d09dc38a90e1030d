//! What a job that was submitted with Slurm's commands has besides: an id for each element, and
//! Slurm's variables.

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::paths::{ElementPaths, Piece, pieces};
use super::{Options, RosterEntry, Warning};
use crate::units::Size;
use crate::{IndexSet, Invalid, JobId, JobRef, hostlist, invalid};

pub const CLUSTER_NAME: &str = "xce";
/// A process that is started with this very entry finds its own id in the variable.
pub const OWN_PID: &std::ffi::CStr = c"SLURM_TASK_PID=";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlurmJob {
    /// The job runs a script, and does not only hold resources for `salloc` or `srun`.
    pub is_batch: bool,
    /// The number of tasks, if the request has one. Otherwise a node counts as many as fit its CPUs.
    pub tasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    /// The job's memory was not asked for by node or by task, so its variable is among those of `--env`.
    pub has_own_mem_variable: bool,
    /// What the user wrote, for listings to show.
    pub labels: Vec<(Label, String)>,
    /// The ids after the array's belong to other jobs. As in an array that `xcectl` has submitted, an
    /// element's id is then the array's, followed by its index in ten digits.
    pub lacks_element_ids: bool,
    /// The GPUs on each node that a step gets unasked, if `--exclusive` has given the job more.
    pub step_gpus: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Label {
    Qos,
    Reservation,
    Constraint,
    Wckey,
    Mcs,
}

impl SlurmJob {
    pub fn label(&self, wanted: Label) -> Option<&str> {
        self.labels.iter().find(|(label, _)| *label == wanted).map(|(_, text)| text.as_str())
    }
}

const TEN_DIGITS: u64 = 10_000_000_000;

fn numbered_elements(options: &Options) -> Option<&IndexSet> {
    options.slurm().filter(|slurm| !slurm.lacks_element_ids)?;
    Some(&options.array()?.indexes)
}

/// How many ids after the job's own belong to its elements.
pub fn element_ids(options: &Options) -> u64 {
    numbered_elements(options).map_or(0, IndexSet::len)
}

/// The number by which Slurm's commands know a job or an element.
pub fn own_id(options: &Options, job: JobId, index: u32) -> u64 {
    match numbered_elements(options) {
        Some(indexes) => job.0 + indexes.rank(index),
        None if options.array().is_some() => {
            job.0.saturating_mul(TEN_DIGITS).saturating_add(index.into())
        }
        None => job.0,
    }
}

/// The index of the element that has this id.
pub fn element_with_id(options: &Options, job: JobId, id: u64) -> Option<u32> {
    let position = id.checked_sub(job.0 + 1)?.try_into().ok()?;
    numbered_elements(options)?.select(position)
}

/// The element that an id names by its last ten digits, as for an array whose elements have no ids.
pub fn element_in_digits(id: u64) -> Option<JobRef> {
    let index = (id % TEN_DIGITS).try_into().ok()?;
    (id >= TEN_DIGITS).then(|| JobRef::element(JobId(id / TEN_DIGITS), index))
}

/// Writes counts as in `2(x3),1`.
pub fn compress_counts(counts: &[u32]) -> String {
    let runs = counts.chunk_by(|one, next| one == next).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}

#[derive(Debug, Default)]
pub struct Variables(pub Vec<(&'static str, BString)>);

impl Variables {
    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.0.push((name, value.to_string().into()));
    }

    pub fn entries(&self) -> impl Iterator<Item = Vec<u8>> {
        self.0.iter().map(|(name, value)| [name.as_bytes(), b"=", value].concat())
    }

    /// Removes what [`Self::of_job`] has said about the job's members, for a host that knows only itself.
    pub fn forget_members(&mut self) {
        let endings =
            ["_NODELIST", "_NUM_NODES", "_NNODES", "_JOB_CPUS_PER_NODE", "SLURM_TASKS_PER_NODE"];
        self.0.retain(|(name, _)| !endings.iter().any(|ending| name.ends_with(ending)));
    }

    /// The variables that are the same on all of a job's hosts. Each member is a host.
    pub fn of_job(element: ElementPaths, members: &[RosterEntry]) -> Self {
        let (mut variables, options) = (Self::default(), &element.spec.options);
        let id = own_id(options, element.job, element.index);
        let hosts = hostlist::compress(&Vec::from_iter(members.iter().map(|member| &member.host)));
        for name in ["SLURM_JOB_ID", "SLURM_JOBID"] {
            variables.set(name, id);
        }
        for name in ["SLURM_JOB_NODELIST", "SLURM_NODELIST"] {
            variables.set(name, &hosts);
        }
        for name in ["SLURM_JOB_NUM_NODES", "SLURM_NNODES"] {
            variables.set(name, members.len());
        }
        if options.array().is_some() {
            variables.set("SLURM_ARRAY_JOB_ID", element.job);
            variables.set("SLURM_ARRAY_TASK_ID", element.index);
        }
        let cpus = Vec::from_iter(members.iter().map(|member| member.cpus));
        variables.set("SLURM_JOB_CPUS_PER_NODE", compress_counts(&cpus));
        variables.set(
            "SLURM_TASKS_PER_NODE",
            compress_counts(&tasks_per_node(options.slurm(), members)),
        );
        variables.0.push(("SLURM_JOB_NAME", element.spec.name().into()));
        variables.0.extend(options.account().map(|account| ("SLURM_JOB_ACCOUNT", account.clone())));
        variables.set("SLURM_JOB_PARTITION", options.queue().unwrap_or_default());
        variables.set(
            "SLURM_JOB_QOS",
            options.slurm().and_then(|it| it.label(Label::Qos)).unwrap_or("normal"),
        );
        variables.set("SLURM_JOB_USER", element.user);
        variables.set("SLURM_CLUSTER_NAME", CLUSTER_NAME);
        variables.set("SLURM_NODE_ALIASES", "(null)");
        variables
    }

    /// Adds what describes the host of a script or a task.
    pub fn add_host(&mut self, host: &str, cpus: u32) {
        self.set("SLURMD_NODENAME", host);
        self.set("SLURM_TOPOLOGY_ADDR", host);
        self.set("SLURM_TOPOLOGY_ADDR_PATTERN", "node");
        self.set("SLURM_CPUS_ON_NODE", cpus);
        self.set("SLURM_PRIO_PROCESS", 0);
        self.set("SLURM_TASK_PID", "");
    }

    /// Adds the memory that the job has on a host with these CPUs, in the unit of its request.
    pub fn add_memory(&mut self, options: &Options, mem: Size, cpus: u32) {
        match options.mem_per_node() {
            _ if options.slurm().is_some_and(|slurm| slurm.has_own_mem_variable) => {}
            Some(None) => {}
            Some(Some(_)) => self.set("SLURM_MEM_PER_NODE", mem.0 >> 20),
            None => self.set("SLURM_MEM_PER_CPU", (mem.0 >> 20) / u64::from(cpus.max(1))),
        }
    }
}

fn tasks_per_node(slurm: Option<&SlurmJob>, members: &[RosterEntry]) -> Vec<u32> {
    let slots = Vec::from_iter(members.iter().map(|member| member.slots));
    let Some(slurm) = slurm else { return slots };
    let hosts = members.len() as u32;
    match slurm.tasks {
        None => members
            .iter()
            .map(|it| (it.cpus / slurm.cpus_per_task.unwrap_or(1).max(1)).max(1))
            .collect(),
        // With `--overcommit` there are more tasks than slots.
        Some(tasks) if tasks > slots.iter().sum() => {
            (0..hosts).map(|host| tasks.saturating_sub(host).div_ceil(hosts)).collect()
        }
        Some(_) => slots,
    }
}

/// Translates Slurm's pattern for a file's name into XCE's.
pub fn file_pattern(pattern: &[u8], is_array: bool, is_for_step: bool) -> BString {
    const NO_INDEX: &str = "4294967294";
    if pattern.contains(&b'\\') {
        return pattern.replace("\\", "").replace("%", "%%").into();
    }
    // To XCE the name `none` would mean no file.
    let mut ours = BString::from(if pattern.eq_ignore_ascii_case(b"none") { "./" } else { "" });
    for piece in pieces(pattern) {
        let (letter, width) = match piece {
            Piece::Text(text) => {
                ours.extend(text);
                continue;
            }
            Piece::Placeholder { letter, width } => (letter, width),
        };
        let padded = |letter: char| {
            if width > 0 { format!("%{width}{letter}") } else { format!("%{letter}") }
        };
        let translated = match letter {
            b'A' => padded('j'),
            b'J' if is_for_step => padded('J') + ".%s",
            b'j' | b'J' => padded('J'),
            b'a' if !is_array => NO_INDEX.into(),
            b's' if !is_for_step => "batch".into(),
            b'a' | b's' | b't' | b'n' => padded(letter.into()),
            b'N' => "%h".into(),
            b'x' | b'u' => format!("%{}", char::from(letter)),
            _ => "%%".into(),
        };
        ours.extend(translated.bytes());
        if !b"AJjastnNxu%\0".contains(&letter) {
            ours.push(letter);
        }
    }
    ours
}

/// Parses the value of `--signal=[B:]SIG[@SECONDS]`.
pub fn warning(text: &str) -> Result<Warning, Invalid> {
    let (whom, rest) = text.split_once(':').unwrap_or(("", text));
    if !whom.chars().all(|letter| "BbRr".contains(letter)) {
        return Err(invalid!("write it as SIG@SECONDS, or B:SIG@SECONDS for the script"));
    }
    let (signal, before) = rest.split_once('@').unwrap_or((rest, "60"));
    let seconds: u16 =
        before.parse().map_err(|_| invalid!("{before:?} is not a number of seconds"))?;
    let before = std::time::Duration::from_secs(seconds.into());
    Ok(Warning { signal: signal.parse()?, before, is_for_tasks: !whom.contains(['B', 'b']) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::{JobOption, parse_option};

    #[test]
    fn the_elements_have_the_ids_after_their_arrays() {
        let array = parse_option("array", Some(b"0,5,900")).unwrap();
        let options = Options::from_iter([array, JobOption::Slurm(Box::default())]);
        assert_eq!([0, 5, 900].map(|index| own_id(&options, JobId(10), index)), [11, 12, 13]);
        let found = [10, 11, 13, 14].map(|id| element_with_id(&options, JobId(10), id));
        assert_eq!((found, element_ids(&options)), ([None, Some(0), Some(900), None], 3));
    }

    #[test]
    fn patterns_are_translated() {
        let in_script = |pattern: &str| file_pattern(pattern.as_bytes(), false, false);
        assert_eq!(in_script("%x-%j.%N.%3t_%a.%s%q%%%"), "%x-%J.%h.%3t_4294967294.batch%%q%%%%");
        assert_eq!(in_script("\\%j"), "%%j");
        assert_eq!(file_pattern(b"%A_%4a.%J", true, true), "%j_%4a.%J.%s");
    }
}
