//! An attempt that calls a function, and the batch of further calls that it takes along.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use bstr::BString;
use xce_model::job::{Calls, Digest, Ending, Exit, Function, JobOption, variables};
use xce_model::limits::FUNCTION_RESULT_BYTES;
use xce_model::text::printable;

use super::attempt::Attempt;
use super::function_process::{CallRun, FunctionProcess};
use super::part::{ExitSummary, Part};
use super::process::host_fault;
use super::process::prepared_job::{as_path, c_string, name_of};
use super::process::spawn::{ProcessImage, Spawner};
use super::process::streams::Streams;
use super::sandbox::Sandbox;
use crate::channel::{Launch, Notice};
use crate::journal::Record;
use xce_function::{CallAnswer, CallRequest, RUN_TIME};

impl Attempt<'_> {
    /// Whether a function process that is already running can make this attempt's call.
    pub(super) fn can_use(&self, function_process: &FunctionProcess) -> bool {
        let is_as_new = |function| {
            self.may_keep_process()
                && function_process.identity == self.identity(function)
                && function_process.is_listening()
        };
        function_process.unfinished.is_some()
            || self.prepared.job_launch.spec.options.function().is_some_and(is_as_new)
    }

    /// Whether the function process may outlive the call. Every other part of an attempt needs the
    /// shepherd to have no other child, and only an array or a pool has a further call to make.
    fn may_keep_process(&self) -> bool {
        let job_launch = &self.prepared.job_launch;
        let options = &job_launch.spec.options;
        (options.array().is_some() || options.pool().is_some())
            && self.setup.site.runs_calls_alone(job_launch)
    }

    /// A digest of all that a function process gets when it starts. A call can change its process
    /// in any way, so a job outside the pool gives another digest, as do a retry and a rebuilt
    /// library.
    fn identity(&self, function: &Function) -> Digest {
        let (job_launch, assignment) = (&self.prepared.job_launch, &self.launch.assignment);
        let folder = as_path(self.prepared.cwd.to_bytes());
        let library = folder.join(as_path(&function.library)).metadata().ok();
        let spec = &job_launch.spec;
        let has_own_helper = spec.options.has(JobOption::OwnHelper);
        xce_cache::digest_of(&(
            (
                spec.options.pool().ok_or_else(|| job_launch.token.expose()),
                self.launch.attempt.number,
            ),
            (&job_launch.user, &job_launch.queue, spec.options.account(), spec.options.group()),
            if has_own_helper { Err(&spec.command) } else { Ok(&function.library) },
            (&self.prepared.cwd, folder.metadata().ok().map(|found| found.ino())),
            library
                .filter(|_| !has_own_helper)
                .map(|it| (it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec())),
            (&job_launch.environment, Vec::from_iter(job_launch.spec.options.variables())),
            (assignment.mem, &assignment.gpus, &self.launch.cpus),
        ))
    }

    pub(super) fn call(
        &mut self,
        function: &Function,
        input: BString,
        sandbox: &mut Sandbox,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<ExitSummary, Ending> {
        // Many calls share one environment, so each call gets its index as an argument and not as a
        // variable.
        let is_index =
            |entry: &&CString| name_of(entry.to_bytes()) == variables::ARRAY_INDEX.as_bytes();
        let variables: Vec<_> =
            variables.iter().filter(|entry| !is_index(entry)).cloned().collect();
        let mut function_process = match sandbox.function_process.take() {
            Some(warm) => warm,
            None => self.start_function_process(function, sandbox, streams, &variables)?,
        };
        self.runner.note(function_process.unique_pid);
        let (mut run, position) = match function_process.unfinished.take() {
            Some(unfinished) => unfinished,
            None => {
                let request = self.request(function, input, &variables);
                let begun = function_process.begin(request, streams.for_job(self.null));
                let mut run =
                    begun.map_err(|error| host_fault("cannot call a function", &error))?;
                let begun = function_process.cut_off(&mut run, 2 * RUN_TIME);
                let is_over = function_process.has_finished(&mut run);
                let mut answers = run.answers();
                answers.truncate(begun);
                if begun > 1 && matches!(answers.first(), Some(CallAnswer::Returned { .. })) {
                    let under_way =
                        (!is_over || !all_returned(&answers, begun)).then_some(begun - 1);
                    let summary = self.take_answers(answers, &run, under_way);
                    function_process.unfinished = under_way.map(|position| (run, position));
                    sandbox.function_process = self.worth_keeping(function_process, &summary);
                    return Ok(summary);
                }
                self.return_batch();
                (run, 0)
            }
        };

        let options = &self.prepared.job_launch.spec.options;
        let part =
            Part::Job { options, cgroup: sandbox.cgroup.as_ref(), errors: None, runtime: None };
        let watch = self.runner.watcher(function_process.unique_pid, part);
        let mut summary = watch.run_until(|| function_process.has_finished(&mut run));
        if summary.cut_short.is_none() {
            self.take_answer(run.answers().into_iter().nth(position), function, &mut summary)?;
        }
        if summary.cut_short.is_none() && summary.exit != Some(Exit::Code(0)) {
            summary.cut_short = self.runner.gpu_failure();
        }
        sandbox.function_process = self.worth_keeping(function_process, &summary);
        Ok(summary)
    }

    /// Tells this daemon, and any later one, that no element of the batch has run.
    fn return_batch(&mut self) {
        let Launch { attempt, segment, ref batch, .. } = *self.launch;
        if !batch.is_empty() {
            // Without the record, a later daemon learns the same at this attempt's end.
            let none = Record::Batch { attempt, indexes: Default::default() };
            let _ = self.runner.journal.append(segment, &none);
            self.runner.control.tell(&Notice::BatchReturned);
        }
    }

    fn start_function_process(
        &mut self,
        function: &Function,
        sandbox: &Sandbox,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<FunctionProcess, Ending> {
        let identity = self.identity(function);
        let (ours, theirs) =
            FunctionProcess::link().map_err(|error| host_fault("cannot make a socket", &error))?;
        let (name, [_, output, errors]) =
            (c_string(xce_function::NAME), streams.for_job(self.null));
        let spec = &self.prepared.job_launch.spec;
        let (program, arguments) = match spec.options.has(JobOption::OwnHelper) {
            true => (
                self.prepared.program().map_err(Ending::LaunchFailed)?,
                spec.command.c_strings().collect(),
            ),
            false => (c"/proc/self/exe", vec![name.as_c_str()]),
        };
        let image = ProcessImage {
            stdio: [theirs.as_fd(), output, errors],
            cgroup: sandbox.cgroup.as_ref().map(|cgroup| cgroup.folder.as_fd()),
            ..self.owner_image(program, arguments, variables)
        };
        let spawned = self.runner.spawn(&image, Spawner::spawn);
        let unique_pid = spawned.map_err(|failure| self.runner.ending_for(failure, &image))?;
        Ok(FunctionProcess::new(unique_pid, identity, spec.options.pool().is_some(), ours))
    }

    fn request(&self, function: &Function, input: BString, variables: &[CString]) -> CallRequest {
        let attempt = self.launch.attempt;
        let all = self.prepared.common_variables().chain(variables.iter().map(CString::as_c_str));
        let own = all.map(|entry| entry.to_bytes()).filter(|entry| {
            let name = name_of(entry);
            variables::is_never_inherited(name) && name != variables::MARKER.as_bytes()
        });
        CallRequest {
            function: function.clone(),
            input,
            job: attempt.job,
            is_array: self.prepared.job_launch.spec.options.array().is_some(),
            attempt: attempt.number,
            indexes: [attempt.index].into_iter().chain(&self.launch.batch).collect(),
            variables: own.map(Into::into).collect(),
            inputs: self.launch.inputs.clone(),
            dependency_results: self.prepared.job_launch.dependency_results.clone(),
        }
    }

    /// Takes the answers of a run that got past its first call. The first call is this attempt's.
    fn take_answers(
        &mut self,
        answers: Vec<CallAnswer>,
        run: &CallRun,
        under_way: Option<usize>,
    ) -> ExitSummary {
        let mut summary = ExitSummary { ended_cleanly: true, ..ExitSummary::default() };
        let mut calls =
            Calls { successor: under_way.map(|at| run.indexes[at]), ..Calls::default() };
        let finished = answers.into_iter().zip(&run.indexes).take(under_way.unwrap_or(usize::MAX));
        for (answer, &index) in finished {
            let CallAnswer::Returned { mut call, peak_mem } = answer else { break };
            (call.index, summary.largest_process) = (index, peak_mem);
            match index == self.launch.attempt.index {
                true => calls.result = summary.use_call(call),
                false => calls.followers.push(call),
            }
        }
        self.outcome.calls = Some(Box::new(calls));
        summary
    }

    fn take_answer(
        &mut self,
        answer: Option<CallAnswer>,
        function: &Function,
        summary: &mut ExitSummary,
    ) -> Result<(), Ending> {
        let mut refuse = |why: String| summary.cut_short = Some(Ending::BadOutput(why));
        match answer {
            Some(CallAnswer::Returned { call, peak_mem }) => {
                summary.ended_cleanly &= summary.exit.is_none();
                summary.largest_process = peak_mem;
                let result = summary.use_call(call);
                self.outcome.calls = Some(Box::new(Calls { result, ..Calls::default() }));
                return Ok(());
            }
            Some(CallAnswer::CannotLoad(why)) => {
                let (function, why) = (printable(function.to_string()), printable(why));
                return Err(Ending::LaunchFailed(format!("cannot load {function}: {why}")));
            }
            Some(CallAnswer::Overflowed(length)) => {
                refuse(format!("gave back {length} bytes; the limit is {FUNCTION_RESULT_BYTES}"))
            }
            None if summary.exit.is_none_or(|exit| exit == Exit::Code(0)) => {
                refuse("left its process without returning".into());
            }
            None => {}
        }
        summary.ended_cleanly = false;
        Ok(())
    }

    /// Returns the process if it can serve another call. Memory is not sampled during short calls,
    /// so a process that has grown too large is dropped.
    fn worth_keeping(
        &self,
        function_process: FunctionProcess,
        summary: &ExitSummary,
    ) -> Option<FunctionProcess> {
        let fits =
            self.launch.assignment.mem.is_none_or(|limit| summary.largest_process <= limit.0);
        let is_intact = || {
            summary.ended_cleanly && fits && self.may_keep_process() && function_process.is_alone()
        };
        (function_process.unfinished.is_some() || is_intact()).then_some(function_process)
    }
}

fn all_returned(answers: &[CallAnswer], count: usize) -> bool {
    answers.len() == count && matches!(answers.last(), Some(CallAnswer::Returned { .. }))
}
