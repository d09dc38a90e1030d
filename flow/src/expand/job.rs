//! A step's job: its command and its options, with the placeholders filled in.

use std::collections::BTreeSet;

use xce_cache::digest_of;
use xce_model::job::{Digest, ImageKind, JobOption, JobSpec, Layout, Options};
use xce_model::{Invalid, invalid};

use super::{Expansion, StepInstance};
use crate::language::document::{OptionSetting, StepEntry};
use crate::language::placeholders::Scope;
use crate::language::source::Located;
use crate::project::Project;
use crate::shell::CommandTemplate;

const HOOKS: [&str; 2] = ["pre-exec", "post-exec"];

/// An entry's shell commands, which are read once for all of its steps.
pub struct Commands {
    pub run: Option<CommandTemplate>,
    /// The pre-exec and post-exec commands, each with its place in the file.
    hooks: Vec<(usize, CommandTemplate)>,
    /// The inherited variables that the commands mention, each with a hash of its value.
    pub variables: Vec<(String, Digest)>,
}

impl Commands {
    pub fn of(entry: &StepEntry, project: &Project) -> Self {
        let shell =
            entry.shell.as_ref().or(project.document.shell.as_ref()).map(|it| it.text.as_str());
        let run = entry.run.as_ref().filter(|run| !run.text.trim().is_empty());
        let options = || entry.defaults(&project.document).chain(&entry.options.set);
        let hooks = HOOKS
            .iter()
            .filter_map(|&hook| options().filter(|(syntax, _)| syntax.name == hook).last());
        let mut commands = Self {
            run: run.map(|run| CommandTemplate::new(&run.text, shell)),
            hooks: hooks
                .map(|(_, hook)| (hook.at, CommandTemplate::new(&hook.text, Some("sh"))))
                .collect(),
            variables: Vec::new(),
        };
        let names = BTreeSet::from_iter(commands.all().flat_map(CommandTemplate::identifiers));
        let hashed = |name: &str| Some((name.into(), digest_of(project.variables.get(name)?)));
        commands.variables = names.into_iter().filter_map(hashed).collect();
        commands
    }

    pub fn all(&self) -> impl Iterator<Item = &CommandTemplate> {
        self.run.iter().chain(self.hooks.iter().map(|(_, hook)| hook))
    }

    /// Fills in and parses one job option. Returns `None` for one that does not apply, such as a
    /// variable that is to be passed on but is not set.
    fn option(
        &self,
        (syntax, Located { text, at }): &OptionSetting,
        scope: Scope,
    ) -> Result<Option<JobOption>, Invalid> {
        let value: Vec<u8> = match syntax.name {
            _ if scope.has_pending(text) => return Ok(None),
            name if HOOKS.contains(&name) => match self.hooks.iter().find(|(own, _)| own == at) {
                Some((_, hook)) => hook.fill(scope)?.into(),
                None => return Ok(None),
            },
            "stdin" | "stdout" | "stderr" | "checkpoint-dir" => {
                scope.text(text, |it| it.replace('%', "%%"))?.into()
            }
            "env" if !text.contains('=') => match std::env::var_os(text) {
                Some(value) => {
                    scope.globals.charge(value.len())?;
                    [text.as_bytes(), b"=", value.as_encoded_bytes()].concat()
                }
                None => return Ok(None),
            },
            _ => scope.text(text, str::to_owned)?.into(),
        };
        syntax
            .parse(Some(&value))
            .map(Some)
            .map_err(|why| invalid!("{}", why.0.trim_start_matches("--")))
    }
}

impl Expansion<'_> {
    /// The step's job, and the function's library or the image if that is a file.
    pub(super) fn job(
        &self,
        instance: &StepInstance,
        commands: &Commands,
        scope: Scope,
    ) -> Result<(JobSpec, Option<Located>), Invalid> {
        let StepInstance { entry, name, item, .. } = instance;
        let error_at = |at| move |why| self.error_at(name, at)(item.locate(why));
        let mut job = match commands.run.as_ref().zip(entry.run.as_ref()) {
            Some((command, run)) => command.job(scope).map_err(error_at(run.at))?,
            None => JobSpec::default(),
        };
        let (mut implied, mut own_options) = (None, Options::default());
        let defaults = entry.defaults(&self.project.document).map(|setting| (setting, true));
        let settings = defaults.chain(entry.options.set.iter().map(|setting| (setting, false)));
        for (count, (setting @ (_, Located { at, .. }), is_default)) in settings.enumerate() {
            // Setting an option compares it with all of the earlier ones.
            self.globals.charge(count).map_err(error_at(*at))?;
            let Some(option) = commands.option(setting, scope).map_err(error_at(*at))? else {
                continue;
            };
            let file = match &option {
                JobOption::Function(function) => Some(str::from_utf8(&function.library).ok()),
                JobOption::Image(image) => {
                    Some(str::from_utf8(image).ok().and_then(ImageKind::path))
                }
                _ => None,
            };
            if let Some(file) = file {
                implied = file.map(|path| Located { text: self.folder.normal(path), at: *at });
            }
            let options = if is_default { &mut job.options } else { &mut own_options };
            options.add(option).map_err(error_at(*at))?;
        }
        job.options.amend(&own_options);
        job.options.extend([
            JobOption::Name(name.as_str().into()),
            JobOption::Cwd(self.folder.path.as_str().into()),
        ]);
        if !item.is_pending() {
            check_job(&job).map_err(error_at(entry.name.at))?;
        }
        Ok((job, implied))
    }
}

fn check_job(job: &JobSpec) -> Result<(), Invalid> {
    job.check()?;
    match Layout::of(&job.options)?.is_some_and(Layout::is_elastic) {
        true => Err(invalid!("a step cannot be elastic, as each member would make its outputs")),
        false => Ok(()),
    }
}
