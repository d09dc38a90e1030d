//! A new job that is like an earlier one.

use serde::{Deserialize, Serialize};

use super::{JobOption, JobScript, JobSpec, OptionSyntax, Options};
use crate::limits::JOB_OPTIONS;
use crate::{Invalid, invalid};

/// How the new job differs from the earlier one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    /// Another command or script. Its options are that script's directives.
    pub program: Option<JobSpec>,
    pub options: Options,
    /// The names of the earlier job's options to leave out.
    #[serde(deserialize_with = "crate::limits::at_most::<_, _, JOB_OPTIONS>")]
    pub without: Vec<String>,
}

impl JobSpec {
    /// What to submit in order to run an accepted job again.
    pub fn revised(mut self, revision: Revision) -> Result<Self, Invalid> {
        use JobOption::*;
        let Revision { program, options: changes, without } = revision;
        changes.check()?;
        if self.options.step().is_some() {
            return Err(invalid!(
                "it is a step of a workflow; run the workflow again with `xcectl flow run`"
            ));
        }
        if self.options.attach().is_some() {
            return Err(invalid!(
                "it was attached to a terminal or a pipe; start it again from there"
            ));
        }
        if self.options.other_queues().is_some() {
            let queues = Vec::from_iter(self.options.queue_names()).join(",");
            self.options.set(Queue(queues));
        }
        // These are about the earlier submission, or were set by the controller for it.
        self.options.retain(|option| {
            !matches!(option, Key(_) | Hold | Now | Begin(_) | MemCeiling(_) | OtherQueues(_))
        });
        if let Some(program) = program {
            self.replace_program(program)?;
        } else if changes.function().is_some() {
            (self.command, self.script) = Default::default();
            self.options.retain(|option| *option != OwnHelper);
        }
        for name in &without {
            let name = OptionSyntax::find(name)?.name;
            self.options.retain(|option| option.name() != Some(name));
        }
        // New dependencies are most often the reruns of the old ones.
        if changes.dependencies().next().is_some() {
            self.options.retain(|option| !matches!(option, After(_)));
        }
        self.options.amend(&changes);
        Ok(self)
    }

    /// Only the directives that have been edited count, since the first submission may have
    /// overridden the others.
    fn replace_program(
        &mut self,
        Self { command, script, mut options }: Self,
    ) -> Result<(), Invalid> {
        options.check()?;
        let before =
            self.script.as_ref().and_then(|text| JobScript::read("script", &text[..]).ok());
        let before = before.map(|script| script.options).unwrap_or_default();
        let has = |list: &Options, option: &JobOption| list.iter().any(|it| it == option);
        if script.is_some() {
            self.options.retain(|option| !has(&before, option) || has(&options, option));
        }
        options.retain(|option| !has(&before, option));
        self.options.retain(|option| !option.is_about_a_function());
        self.options.amend(&options);
        (self.command, self.script) = (command, script);
        Ok(())
    }
}

impl JobOption {
    fn is_about_a_function(&self) -> bool {
        use JobOption::*;
        matches!(self, Function(_) | Input(_) | Inputs(_) | Pool(_) | OwnHelper)
    }

    /// The name by which users write the option, if they do.
    fn name(&self) -> Option<&'static str> {
        match self {
            Self::Env(_) => Some("env"),
            Self::Input(_) | Self::Inputs(_) => Some("input"),
            _ => self.spelling().map(|(name, _)| name),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn script(directives: &str) -> JobSpec {
        let text = format!("#XCE {directives}\ntrue");
        JobSpec::script(JobScript::read("job.sh", text.as_bytes()).unwrap(), ["job.sh"]).unwrap()
    }

    fn assert_options(spec: Result<JobSpec, Invalid>, expected: &str) {
        let set =
            |spec: JobSpec| BTreeSet::from_iter(spec.options.iter().map(|it| format!("{it:?}")));
        assert_eq!(set(spec.unwrap()), set(script(expected)));
    }

    #[test]
    fn what_was_about_the_first_submission_is_left_out() {
        let first = script("-c 2 -m 1G --env A=1 --key k --hold --begin +1h --after-ok 1");
        let same = first.clone().revised(Revision::default());
        assert_options(same, "-c 2 -m 1G --env A=1 --after-ok 1");
        let options = script("--mem-per-node 2G --after-any 7").options;
        let changed =
            first.revised(Revision { program: None, options, without: vec!["env".into()] });
        assert_options(changed, "-c 2 --mem-per-node 2G --after-any 7");
    }

    #[test]
    fn only_edited_directives_take_effect() {
        let mut first = script("-c 2 -m 1G -t 1h");
        first.options.set(JobOption::Cpus(8));
        let edited = Revision { program: Some(script("-c 2 -m 3G")), ..Revision::default() };
        assert_options(first.revised(edited), "-c 8 -m 3G");
    }
}
