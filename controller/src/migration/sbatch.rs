//! The jobs of format 1's `sbatch`. Their scripts named a helper as their interpreter, which took its
//! orders from variables. What it did is now said by options.

use std::sync::Arc;

use bstr::{BString, ByteSlice};
use xce_model::job::slurm::{self, SlurmJob};
use xce_model::job::{JobOption, JobSpec, Sink};

const HELPER: &str = " slurm-script ";

pub fn without_helper(spec: Arc<JobSpec>) -> Arc<JobSpec> {
    let script = spec
        .script
        .as_ref()
        .filter(|script| script.lines().next().is_some_and(|it| it.contains_str(HELPER)));
    let Some((_, own_script)) = script.and_then(|script| script.split_once_str(HELPER)) else {
        return spec;
    };
    let value = |name: &str| {
        let mut entries = spec.options.variables();
        entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    };
    let number = |name| value(name)?.to_str().ok()?.parse().ok();
    // An element's `%j` stood for the array's id followed by the index in ten digits.
    let is_array = spec.options.array().is_some();
    let own_id = if is_array { "%j%10a" } else { "%j" };
    let file = |name| {
        Some(BString::from(
            slurm::file_pattern(value(name)?, is_array, false).replace("%J", own_id),
        ))
    };

    let mut options = spec.options.clone();
    options.extend(file("XCE_SLURM_STDIN").map(JobOption::Stdin));
    options.extend(file("XCE_SLURM_STDOUT").map(Sink::File).map(JobOption::Stdout));
    options.extend(file("XCE_SLURM_STDERR").map(Sink::File).map(JobOption::Stderr));
    options.extend(value("XCE_SLURM_APPEND").map(|_| JobOption::Append));
    let warning =
        value("XCE_SLURM_SIGNAL").and_then(|text| slurm::warning(text.to_str().ok()?).ok());
    options.extend(warning.map(JobOption::Warn));
    options.set(JobOption::Slurm(Box::new(SlurmJob {
        is_batch: true,
        tasks: number("SLURM_NTASKS"),
        cpus_per_task: number("SLURM_CPUS_PER_TASK"),
        has_own_mem_variable: true,
        lacks_element_ids: true,
        step_gpus: None,
        labels: Vec::new(),
    })));
    let is_replaced = |entry: &[u8]| {
        ["XCE_SLURM_", "SLURM_JOB_NAME=", "SLURM_JOB_ACCOUNT=", "SLURM_JOB_PARTITION="]
            .iter()
            .any(|it| entry.starts_with_str(it))
    };
    options.retain(|option| !matches!(option, JobOption::Env(entry) if is_replaced(entry)));
    Arc::new(JobSpec {
        command: spec.command.clone(),
        script: Some([b"#!", own_script].concat().into()),
        options,
    })
}

#[cfg(test)]
mod tests {
    use xce_model::JobId;
    use xce_model::job::parse_option;

    use super::*;

    #[test]
    fn the_helpers_orders_become_options() {
        let given = [
            ("array", "1-3"),
            ("stdout", "none"),
            ("env", "XCE_SLURM_STDOUT=%j.%N"),
            ("env", "XCE_SLURM_SIGNAL=B:USR1@30"),
            ("env", "KEPT=1"),
        ];
        let old = JobSpec {
            script: Some(
                "#!/usr/bin/xcectl slurm-script /bin/bash -e\necho slurm-script \n".into(),
            ),
            options: given
                .iter()
                .map(|(name, value)| parse_option(name, Some(value.as_bytes())).unwrap())
                .collect(),
            ..JobSpec::default()
        };
        let new = without_helper(old.into());
        assert_eq!(new.script.as_ref().unwrap(), "#!/bin/bash -e\necho slurm-script \n");
        assert_eq!(new.options.stdout(), Some(&Sink::File("%j%10a.%h".into())));
        assert_eq!(
            new.options.warning().map(|it| (it.before.as_secs(), it.is_for_tasks)),
            Some((30, false))
        );
        assert_eq!(Vec::from_iter(new.options.variables()), ["KEPT=1"]);
        assert_eq!(
            (slurm::own_id(&new.options, JobId(7), 2), slurm::element_ids(&new.options)),
            (70_000_000_002, 0)
        );
        assert_eq!(without_helper(new.clone()), new);
    }
}
