//! The manual's reference, and the check that it decides all that Slurm's own manual lists.

use std::fmt::Write;
use std::process::Command;

use super::table::OPTIONS;
use super::{Decision, Program};
use crate::columns::{Field, Value};
use crate::listing::states;

const PROGRAMS: [Program; 3] = [Program::Sbatch, Program::Salloc, Program::Srun];

/// The variables that set no option, each group with what XCE does about it.
#[rustfmt::skip]
const VARIABLES: &[(&str, &str)] = &[
    ("Set in every job",
        "SLURM_JOB_ID SLURM_JOBID SLURM_JOB_NAME SLURM_JOB_USER SLURM_JOB_PARTITION SLURM_JOB_QOS SLURM_JOB_NODELIST \
        SLURM_NODELIST SLURM_JOB_NUM_NODES SLURM_NNODES SLURM_JOB_CPUS_PER_NODE SLURM_TASKS_PER_NODE SLURM_NODE_ALIASES \
        SLURM_CLUSTER_NAME SLURM_SUBMIT_DIR SLURM_SUBMIT_HOST"),
    ("Set if the job has that, or asked for it",
        "SLURM_JOB_ACCOUNT SLURM_JOB_DEPENDENCY SLURM_JOB_RESERVATION SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID \
        SLURM_ARRAY_TASK_COUNT SLURM_ARRAY_TASK_MIN SLURM_ARRAY_TASK_MAX SLURM_ARRAY_TASK_STEP SLURM_NTASKS SLURM_NPROCS \
        SLURM_NTASKS_PER_NODE SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_GPU SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_GPUS \
        SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU \
        SLURM_DISTRIBUTION SLURM_HINT SLURM_THREADS_PER_CORE SLURM_OVERCOMMIT SLURM_OPEN_MODE SLURM_EXPORT_ENV"),
    ("Set in a script, and inherited by its tasks",
        "SLURM_JOB_UID SLURM_JOB_GID SLURM_JOB_START_TIME SLURM_JOB_END_TIME SLURM_JOB_GPUS SLURM_RESTART_COUNT"),
    ("Set anew for a script and for each task",
        "SLURMD_NODENAME SLURM_NODEID SLURM_PROCID SLURM_LOCALID SLURM_GTIDS SLURM_TASK_PID SLURM_CPUS_ON_NODE \
        SLURM_GPUS_ON_NODE SLURM_PRIO_PROCESS SLURM_TOPOLOGY_ADDR SLURM_TOPOLOGY_ADDR_PATTERN"),
    ("Set in a task",
        "SLURM_STEP_ID SLURM_STEPID SLURM_STEP_NODELIST SLURM_STEP_NUM_NODES SLURM_STEP_NUM_TASKS SLURM_STEP_TASKS_PER_NODE \
        SLURM_STEP_GPUS SLURM_LAUNCH_NODE_IPADDR SLURM_UMASK"),
    ("Never set, as their options are refused",
        "SBATCH_MEM_BIND SBATCH_MEM_BIND_LIST SBATCH_MEM_BIND_PREFER SBATCH_MEM_BIND_TYPE SBATCH_MEM_BIND_VERBOSE \
        SLURM_MEM_BIND SLURM_MEM_BIND_LIST SLURM_MEM_BIND_PREFER SLURM_MEM_BIND_SORT SLURM_MEM_BIND_TYPE \
        SLURM_MEM_BIND_VERBOSE SLURM_CONTAINER SLURM_DIST_PLANESIZE SLURM_GPU_FREQ SLURM_GPUS_PER_SOCKET SLURM_HET_SIZE \
        SLURM_SHARDS_ON_NODE SLURM_NTASKS_PER_SOCKET"),
    ("Never set, as they describe the inside of Slurm",
        "SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_VERBOSE SLURM_SRUN_COMM_HOST SLURM_SRUN_COMM_PORT \
        SLURM_STEP_LAUNCHER_PORT SLURM_JOB_NODES SRUN_DEBUG"),
    ("Not read, as they tune the inside of Slurm or its messages",
        "SLURM_CONF SLURM_DEBUG_FLAGS SLURM_EXIT_ERROR SLURM_EXIT_IMMEDIATE SLURM_STEP_KILLED_MSG_NODE_ID \
        SLURM_PMI_KVS_NO_DUP_KEYS SLURM_SRUN_REDUCE_TASK_EXIT_MSG SLURM_TEST_EXEC PMI_FANOUT PMI_FANOUT_OFF_HOST PMI_TIME"),
];

fn code(words: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    xce_cli::format::joined(words.into_iter().map(|word| format!("`{word}`")), ", ")
}

fn field_names<R>(fields: &[Field<R>]) -> String {
    let name = |field: &Field<R>| match (field.name(), field.letter) {
        (name, ' ') => name.to_owned(),
        (name, letter) => format!("{name} %{letter}"),
    };
    let of_kind = |is_constant| {
        code(
            fields
                .iter()
                .filter(|it| matches!(it.value, Value::Always(_)) == is_constant)
                .map(name),
        )
    };
    format!(
        "These have a value: {}.\n\nThese always read as unset, or as Slurm's default: {}.\n",
        of_kind(false),
        of_kind(true)
    )
}

fn reference() -> String {
    let mut text = String::from(
        "# Slurm's options, variables and fields\n\nThis page has the decision for each option of `sbatch`, `salloc` and `srun` \
         in Slurm 22.05, and for their\nvariables and the fields of the listings. `make fixtures` writes it from the tables in the code.\n\
         [Coming from Slurm](slurm.md) is the guide.\n",
    );
    for (decision, title) in [
        (Decision::Supported, "Supported options"),
        (Decision::Label, "Labels"),
        (Decision::Refused, "Refused options"),
    ] {
        write!(text, "\n## {title}\n\n| Option | Of | Variables | Note |\n|---|---|---|---|\n")
            .unwrap();
        for row in OPTIONS.iter().filter(|row| row.decision == decision) {
            let programs = PROGRAMS.into_iter().filter(|it| row.programs.contains(it.letter()));
            let variables = std::collections::BTreeSet::from_iter(
                programs.clone().flat_map(|it| row.variables(it)),
            );
            let of = if row.programs.len() == 3 {
                "all".into()
            } else {
                code(programs.map(Program::name))
            };
            writeln!(
                text,
                "| `--{}` | {of} | {} | {} |",
                row.spelling.name(),
                code(variables),
                row.note.replace('|', "\\|")
            )
            .unwrap();
        }
    }
    text += "\n## Other variables\n\n| Decision | Variables |\n|---|---|\n";
    for (decision, names) in VARIABLES {
        writeln!(text, "| {decision} | {} |", code(names.split_whitespace())).unwrap();
    }
    for (program, fields) in [
        ("squeue", field_names(crate::squeue::FIELDS)),
        ("sacct and sstat", field_names(crate::accounting::FIELDS)),
        ("sinfo", field_names(crate::sinfo::FIELDS)),
    ] {
        write!(text, "\n## The fields of {program}\n\n{fields}").unwrap();
    }
    let [occurring, others] = [&states::OCCURRING[..], &states::OTHERS]
        .map(|states| code(states.iter().map(|(name, _)| name)));
    text + &format!(
        "\n## States\n\nA job is in one of {occurring}.\n\nFilters also take these, which match nothing: {others}.\n"
    )
}

#[test]
fn the_reference_is_up_to_date() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/slurm-reference.md");
    if std::env::var_os("XCE_BLESS").is_some() {
        std::fs::write(path, reference()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == reference(), "run `make fixtures`");
}

/// The first line of each entry in one of Slurm's manual pages, if the page is installed.
fn entries(program: &str) -> Option<Vec<String>> {
    let page =
        Command::new("zcat").arg(format!("/usr/share/man/man1/{program}.1.gz")).output().ok()?;
    let mut text = String::from_utf8(page.stdout).ok().filter(|_| page.status.success())?;
    for markup in ["\\fB", "\\fI", "\\fR", "\\fP", "\\"] {
        text = text.replace(markup, "");
    }
    Some(
        text.split(".TP")
            .skip(1)
            .filter_map(|entry| entry.lines().nth(1))
            .map(Into::into)
            .collect(),
    )
}

#[test]
fn all_that_slurms_manual_lists_is_decided() {
    let mut undecided = Vec::new();
    for program in PROGRAMS {
        let Some(entries) = entries(program.name()) else {
            return eprintln!("Slurm's manual pages are not installed");
        };
        let options = Vec::from_iter(
            program.rows().map(|row| row.spelling.name()).chain(["help", "usage", "version"]),
        );
        let mut variables = Vec::from_iter(
            OPTIONS.iter().flat_map(|row| PROGRAMS.into_iter().flat_map(|it| row.variables(it))),
        );
        variables.extend(
            VARIABLES.iter().flat_map(|(_, names)| names.split_whitespace()).map(String::from),
        );
        for entry in entries {
            let word = |text: &str| text.split(['=', '[', ' ']).next().unwrap().to_owned();
            let is_variable = ["SLURM", "SBATCH_", "SALLOC_", "SRUN_", "PMI_"]
                .iter()
                .any(|it| entry.starts_with(it));
            let is_decided = match entry.split_once("--").filter(|_| entry.starts_with('-')) {
                Some((_, option)) => options.contains(&word(option).as_str()),
                None => {
                    !is_variable || entry.contains("HET_GROUP") || variables.contains(&word(&entry))
                }
            };
            if !is_decided {
                undecided.push(format!("{} {entry}", program.name()));
            }
        }
    }
    assert_eq!(undecided, [""; 0]);
}
