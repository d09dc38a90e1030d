//! An attempt that calls a function, and the followers that it takes along.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use bstr::BString;
use xce_model::job::{Calls, Digest, Ending, Exit, Function, variables};
use xce_model::limits::FUNCTION_RESULT_BYTES;
use xce_model::text::printable;

use super::attempt::{Attempt, Quarters, host_fault};
use super::helper::{Helper, Run};
use super::recipe::{as_path, c_string, name_of};
use super::spawn::{Image, Spawner};
use super::streams::Streams;
use super::watch::{Part, Tally};
use crate::channel::{Launch, Notice};
use crate::function::{self, Answer, RUN_TIME, Request};
use crate::journal::Record;

impl Attempt<'_> {
    /// Whether a helper that is already running can make this attempt's call.
    pub(super) fn can_use(&self, helper: &Helper) -> bool {
        let is_as_new = |function| {
            self.may_keep_helper()
                && helper.identity == self.identity(function)
                && helper.is_listening()
        };
        helper.unfinished.is_some()
            || self.recipe.plan.spec.options.function().is_some_and(is_as_new)
    }

    /// Every other part of an attempt needs the shepherd to have no other child.
    fn may_keep_helper(&self) -> bool {
        self.setup.site.runs_calls_alone(&self.recipe.plan)
    }

    /// What a helper gets when it starts. A library that has been rebuilt is another one.
    fn identity(&self, function: &Function) -> Digest {
        let (plan, grant) = (&self.recipe.plan, &self.launch.grant);
        let folder = as_path(self.recipe.cwd.to_bytes());
        let library = folder.join(as_path(&function.library)).metadata().ok();
        xce_cache::digest_of(&(
            (&self.recipe.cwd, folder.metadata().ok().map(|found| found.ino())),
            library.map(|it| (it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec())),
            (&plan.environment, Vec::from_iter(plan.spec.options.variables())),
            (grant.mem, &grant.gpus, &self.launch.cpus),
        ))
    }

    pub(super) fn call(
        &mut self,
        function: &Function,
        input: BString,
        quarters: &mut Quarters,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<Tally, Ending> {
        // Many calls share one environment, so each is told its index instead.
        let is_index =
            |entry: &&CString| name_of(entry.to_bytes()) == variables::ARRAY_INDEX.as_bytes();
        let variables: Vec<_> =
            variables.iter().filter(|entry| !is_index(entry)).cloned().collect();
        let mut helper = match quarters.helper.take() {
            Some(warm) => warm,
            None => self.start_helper(function, quarters, streams, &variables)?,
        };
        self.runner.note(helper.birth);
        let (mut run, position) = match helper.unfinished.take() {
            Some(unfinished) => unfinished,
            None => {
                let request = self.request(function, input, &variables);
                let begun = helper.begin(request, streams.for_job(self.null));
                let mut run =
                    begun.map_err(|error| host_fault("cannot call a function", &error))?;
                let begun = helper.cut_off(&mut run, 2 * RUN_TIME);
                let is_over = helper.has_finished(&mut run);
                let mut answers = run.answers();
                answers.truncate(begun);
                if begun > 1 && matches!(answers.first(), Some(Answer::Returned { .. })) {
                    let under_way =
                        (!is_over || !all_returned(&answers, begun)).then_some(begun - 1);
                    let tally = self.take_answers(answers, &run, under_way);
                    helper.unfinished = under_way.map(|position| (run, position));
                    quarters.helper = self.worth_keeping(helper, &tally);
                    return Ok(tally);
                }
                self.give_up_followers();
                (run, 0)
            }
        };

        let options = &self.recipe.plan.spec.options;
        let part = Part::Job { options, cgroup: quarters.cgroup.as_ref() };
        let watch = self.runner.watcher(helper.birth, part);
        let mut tally = watch.run_until(|| helper.has_finished(&mut run));
        if tally.cut_short.is_none() {
            self.take_answer(run.answers().into_iter().nth(position), function, &mut tally)?;
        }
        quarters.helper = self.worth_keeping(helper, &tally);
        Ok(tally)
    }

    /// Tells this daemon, and any later one, that none of the followers has run.
    fn give_up_followers(&mut self) {
        let Launch { attempt, segment, ref followers, .. } = *self.launch;
        if !followers.is_empty() {
            // Without the record, a later daemon waits for this attempt's end to learn it.
            let none = Record::Followers { attempt, indexes: Default::default() };
            let _ = self.runner.journal.append(segment, &none);
            self.runner.control.tell(&Notice::Unfollowed);
        }
    }

    fn start_helper(
        &mut self,
        function: &Function,
        quarters: &Quarters,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<Helper, Ending> {
        let identity = self.identity(function);
        let (ours, theirs) =
            Helper::link().map_err(|error| host_fault("cannot make a socket", &error))?;
        let (name, [_, output, errors]) = (c_string(function::NAME), streams.for_job(self.null));
        let image = Image {
            stdio: [theirs.as_fd(), output, errors],
            cgroup: quarters.cgroup.as_ref().map(|cgroup| cgroup.folder.as_fd()),
            ..self.owner_image(c"/proc/self/exe", vec![&name], variables)
        };
        let spawned = self.runner.spawn(&image, Spawner::spawn);
        let birth = spawned.map_err(|failure| self.runner.ending_for(failure, &image))?;
        Ok(Helper::new(birth, identity, ours))
    }

    fn request(&self, function: &Function, input: BString, variables: &[CString]) -> Request {
        let attempt = self.launch.attempt;
        let all = self.recipe.common_variables().chain(variables.iter().map(CString::as_c_str));
        let own = all.map(|entry| entry.to_bytes()).filter(|entry| {
            let name = name_of(entry);
            variables::is_never_inherited(name) && name != variables::MARKER.as_bytes()
        });
        Request {
            function: function.clone(),
            input,
            job: attempt.job,
            is_array: self.recipe.plan.spec.options.array().is_some(),
            attempt: attempt.number,
            indexes: [attempt.index].into_iter().chain(&self.launch.followers).collect(),
            variables: own.map(Into::into).collect(),
        }
    }

    /// For a run that got past its first call, which is this attempt's.
    fn take_answers(&mut self, answers: Vec<Answer>, run: &Run, under_way: Option<usize>) -> Tally {
        let mut tally = Tally { was_tidy: true, ..Tally::default() };
        let mut calls =
            Calls { successor: under_way.map(|at| run.indexes[at]), ..Calls::default() };
        let finished = answers.into_iter().zip(&run.indexes).take(under_way.unwrap_or(usize::MAX));
        for (answer, &index) in finished {
            let Answer::Returned { mut call, peak_mem } = answer else { break };
            (call.index, tally.largest_process) = (index, peak_mem);
            match index == self.launch.attempt.index {
                true => calls.result = tally.credit(call),
                false => calls.followers.push(call),
            }
        }
        self.outcome.calls = Some(Box::new(calls));
        tally
    }

    fn take_answer(
        &mut self,
        answer: Option<Answer>,
        function: &Function,
        tally: &mut Tally,
    ) -> Result<(), Ending> {
        let mut refuse = |why: String| tally.cut_short = Some(Ending::BadOutput(why));
        match answer {
            Some(Answer::Returned { call, peak_mem }) => {
                tally.was_tidy &= tally.exit.is_none();
                tally.largest_process = peak_mem;
                let result = tally.credit(call);
                self.outcome.calls = Some(Box::new(Calls { result, ..Calls::default() }));
                return Ok(());
            }
            Some(Answer::CannotLoad(why)) => {
                let (function, why) = (printable(function.to_string()), printable(why));
                return Err(Ending::LaunchFailed(format!("cannot load {function}: {why}")));
            }
            Some(Answer::Overflowed(length)) => {
                refuse(format!("gave back {length} bytes; the limit is {FUNCTION_RESULT_BYTES}"))
            }
            None if tally.exit.is_none_or(|exit| exit == Exit::Code(0)) => {
                refuse("left its process without returning".into());
            }
            None => {}
        }
        tally.was_tidy = false;
        Ok(())
    }

    /// Memory is not sampled during short calls, so a helper that has grown too large goes.
    fn worth_keeping(&self, helper: Helper, tally: &Tally) -> Option<Helper> {
        let fits = self.launch.grant.mem.is_none_or(|limit| tally.largest_process <= limit.0);
        let is_sound = || tally.was_tidy && fits && self.may_keep_helper() && helper.is_alone();
        (helper.unfinished.is_some() || is_sound()).then_some(helper)
    }
}

fn all_returned(answers: &[Answer], count: usize) -> bool {
    answers.len() == count && matches!(answers.last(), Some(Answer::Returned { .. }))
}
