//! Which of the words in a step's commands are files that the step depends on without declaring them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::ByteSlice;
use xce_model::job::paths::ElementPaths;
use xce_model::job::{JobSpec, NamedFile};
use xce_model::{Invalid, JobId};

use super::Expansion;
use super::job::Commands;
use crate::language::glob::Glob;
use crate::language::placeholders::{Scope, Segment, spelt};
use crate::language::source::Located;
use crate::paths::{Kind, overlapping, starting_with};
use crate::shell::{Mention, MentionKind};
use crate::step::{Named, Unresolved};

/// The folders whose files describe a host or a process.
const OF_THE_HOST: [&str; 4] = ["/dev", "/proc", "/sys", "/run"];
/// How many words that name nothing yet are watched, in case the step or an earlier one makes them.
const MOST_ABSENT: usize = 32;

impl Expansion<'_> {
    pub(super) fn named(
        &self,
        position: usize,
        commands: &Commands,
        scope: Scope,
        job: &JobSpec,
        inputs: &[Located],
        unresolved: &mut Unresolved,
    ) -> Result<Named, Invalid> {
        let declared = |name: &str| {
            job.options
                .variables()
                .find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        };
        let variable = |name: &str| {
            let value = declared(name).or(self.project.variables.get(name).map(|it| it.as_slice()));
            value?.to_str().ok().map(String::from)
        };
        let mut named = Named { variables: commands.variables.clone(), ..Named::default() };
        named.variables.retain(|(name, _)| declared(name).is_none());

        let (mut candidates, mut written) = (BTreeMap::<String, NamedFile>::new(), BTreeSet::new());
        let mut touched = BTreeSet::new();
        let in_commands = commands.all().flat_map(|command| command.mentions(scope, &variable));
        for mention in in_commands.chain(stdin_of(job)) {
            let is_glob = Glob::is_one(&mention.segments);
            for path in self.paths_of(&mention, position, &variable, &mut named, unresolved) {
                self.globals.charge(path.len())?;
                if mention.kind.is_change() {
                    let is_touched = mention.kind == MentionKind::Touched;
                    if is_touched { &mut touched } else { &mut written }.insert(path);
                    continue;
                }
                let new =
                    NamedFile { path: path.clone(), is_only_read: true, ..NamedFile::default() };
                let file = candidates.entry(path).or_insert(new);
                file.is_only_read &=
                    !is_glob && matches!(mention.kind, MentionKind::Read | MentionKind::Program);
                file.is_destination |= mention.kind == MentionKind::Destination;
                // A folder elsewhere may well be a scratch area, or a whole file system.
                file.may_be_folder |=
                    mention.kind != MentionKind::Fragment && !file.path.starts_with('/');
            }
        }
        let outputs = self.instances[position].outputs.iter().map(|output| &output.path);
        let own = BTreeMap::from_iter(
            inputs.iter().map(|it| &it.text).chain(outputs).map(|it| (it.clone(), ())),
        );
        let cache = self.folder.normal(&self.project.cache);
        candidates.retain(|path, _| {
            let is_within = |folder: &str| Path::new(path).starts_with(folder);
            overlapping(&own, path).next().is_none()
                && !written.contains(path)
                && path != "."
                && !OF_THE_HOST.into_iter().any(is_within)
                && !is_within(&cache)
        });
        let mut absent = Vec::new();
        for mut file in candidates.into_values() {
            file.is_destination |= touched.contains(&file.path);
            if self.is_made_by_others(&file, position, &mut named, unresolved) {
                continue;
            }
            match self.folder.kind(&file.path) {
                Kind::File | Kind::Folder => named.files.push(file),
                _ if file.path.parse::<f64>().is_ok() => {}
                _ if file.may_be_folder || file.path.contains(['.', '/']) => absent.push(file),
                _ => {}
            }
        }
        absent.sort_by_key(|file| !file.path.contains(['.', '/']));
        named.files.extend(absent.into_iter().take(MOST_ABSENT));
        named.files.sort_by(|a, b| a.path.cmp(&b.path));
        named.outputs.sort();
        named.outputs.dedup();
        for input in inputs.iter().filter(|_| !self.project.former_outputs.is_empty()) {
            named.leftovers.extend(self.leftovers_in(&input.text));
        }
        Ok(named)
    }

    /// The paths that a word may stand for.
    fn paths_of(
        &self,
        mention: &Mention,
        position: usize,
        variable: &dyn Fn(&str) -> Option<String>,
        named: &mut Named,
        unresolved: &mut Unresolved,
    ) -> Vec<String> {
        let text = spelt(&mention.segments).unwrap_or_default();
        if mention.kind == MentionKind::Program {
            // The system's programs differ from host to host, and are not the workflow's.
            let search_path = mention.search_path.clone().or_else(|| variable("PATH"));
            let search_path = search_path.unwrap_or_default();
            let home = variable("HOME").filter(|it| it != "/");
            let is_own = |folder: &&str| {
                let is_within = |top: &String| Path::new(folder).starts_with(top);
                !folder.starts_with('/')
                    || is_within(&self.folder.path)
                    || home.as_ref().is_some_and(is_within)
            };
            let folders = search_path.split(':').filter(|it| !it.is_empty()).filter(is_own);
            let paths = folders.map(|folder| self.folder.normal(&format!("{folder}/{text}")));
            let is_there = |path: &String| {
                self.folder.kind(path) == Kind::File
                    || self.places.contains_key(&self.folder.absolute(path))
            };
            return paths.filter(is_there).take(1).collect();
        }
        let path = self.folder.normal(&text);
        if !Glob::is_one(&mention.segments) || mention.kind.is_change() {
            return vec![path];
        }
        let glob = self.folder.glob(&mention.segments);
        let Ok(matches) = glob.and_then(|glob| self.matches(&glob, position)) else {
            return vec![path];
        };
        named.leftovers.extend(matches.leftovers);
        unresolved
            .awaits
            .extend(matches.awaits.iter().map(|it| it.0).filter(|&step| step < position));
        matches.paths
    }

    /// Notes the steps that make a named file, and returns whether their outputs stand in for it.
    fn is_made_by_others(
        &self,
        file: &NamedFile,
        position: usize,
        named: &mut Named,
        unresolved: &mut Unresolved,
    ) -> bool {
        let family = self.instances[position].entry;
        let is_above =
            |&step: &usize| step < position && !std::ptr::eq(self.instances[step].entry, family);
        if file.path.contains(['.', '/']) || self.folder.kind(&file.path) == Kind::Folder {
            let is_source = self.folder.kind(&file.path) == Kind::File
                && !self.project.former_outputs.contains_key(&file.path);
            let makers = self.pending.makers_of(&file.path, self.folder).into_iter();
            unresolved.awaits.extend(makers.filter(|step| !is_source && is_above(step)));
        }
        let mut is_replaced = false;
        for path in self.folder.read_paths(&file.path) {
            for (place, &origin) in overlapping(&self.places, &path) {
                let is_within = place.len() < path.len();
                let is_folder = place.len() > path.len()
                    || (*place == path
                        && self.instances[origin.step].outputs[origin.output].is_folder);
                is_replaced |= !is_within || origin.step == position;
                if origin.step != position && (file.may_be_folder || !is_folder) {
                    named.outputs.push((origin, is_within));
                }
            }
        }
        is_replaced
    }

    /// The leftovers in an input folder that also holds outputs.
    fn leftovers_in(&self, input: &str) -> Vec<String> {
        let prefix = format!("{input}/");
        let mut former =
            starting_with(&self.project.former_outputs, &prefix).map(|(path, ())| path).peekable();
        if former.peek().is_none()
            || starting_with(&self.places, &(self.folder.absolute(input) + "/")).next().is_none()
        {
            return Vec::new();
        }
        let exists = |path: &&String| self.folder.join(path).symlink_metadata().is_ok();
        former.filter(|path| self.is_leftover(path)).filter(exists).cloned().collect()
    }
}

/// The file of the `stdin` option, which counts as it would after a `<` in the command. The
/// job's id and its host are not known yet, so a path with one of those names no file here.
fn stdin_of(job: &JobSpec) -> Option<Mention> {
    job.options.stdin()?;
    let user = &xce_system::user_name();
    let paths = ElementPaths { spec: job, user, job: JobId(0), index: 0, host: "" };
    let path = paths.stdin()?.to_str().ok()?.to_owned();
    Some(Mention {
        segments: vec![Segment::Literal(path)],
        kind: MentionKind::Read,
        search_path: None,
    })
}
