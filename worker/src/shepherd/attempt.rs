//! The life of one attempt: prolog, pre-exec commands, the job, post-exec commands, epilog.
//!
//! Each part ends with all of its descendants before the next begins.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use xce_model::job::{Ending, Exit, Outcome, StopCause, variables};
use xce_model::units::Size;
use xce_model::{JobId, Timestamp};

use super::control::Control;
use super::helper::Helper;
use super::membership::SeatFiles;
use super::recipe::{Recipe, SHELL, as_path, c_string, variable};
use super::runner::Runner;
use super::spawn::{Failure, Image, Spawner, with_umask};
use super::step::Step as FlowStep;
use super::streams::{Streams, cannot_use};
use super::tasks::Workshop;
use super::watch::{NOBODY, Part, Tally, Watch};
use super::{Shepherd, memory};
use crate::account::Account;
use crate::cgroup::{self, JobCgroup};
use crate::channel::{Launch, Setup};
use crate::scratch::{self, Scratch, Spare};
use crate::site::Complaints;

/// After a longer job, new quarters cost nothing by comparison.
const SHORT_JOB: Duration = Duration::from_millis(100);

/// The ending for something that no job can cause. A mere shortage hands the attempt back.
pub fn host_fault(what: &str, error: &io::Error) -> Ending {
    match crate::is_scarcity(error) {
        true => Ending::NotStarted,
        false => Ending::HostFault(format!("{what}: {error}")),
    }
}

/// Where a job lives. Short elements of an array hand them on, and short jobs their folder.
pub struct Quarters {
    /// A function's process. It comes first, to be gone before the others are removed.
    pub helper: Option<Helper>,
    scratch: Scratch,
    pub cgroup: Option<JobCgroup>,
    job: JobId,
    is_new: bool,
}

pub struct Attempt<'a> {
    pub(super) setup: &'a Setup,
    worker: &'a Account,
    worker_umask: u32,
    pub(super) null: &'a File,
    kept: &'a mut Option<Quarters>,
    spare: &'a Spare,
    pub(super) recipe: &'a Recipe,
    pub(super) launch: &'a Launch,
    pub(super) runner: Runner<'a>,
    pub(super) outcome: Outcome,
    /// A checkpoint folder that was made for this attempt, and that no other job uses.
    own_folder: Option<PathBuf>,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(shepherd: &'a mut Shepherd, recipe: &'a Recipe, launch: &'a Launch) -> Self {
        let Shepherd {
            setup,
            worker,
            worker_umask,
            null,
            tether,
            journal,
            spawner,
            kept,
            spare,
            ..
        } = shepherd;
        let control = Control::new(tether, launch.grant.time_limit, setup.site.kill_grace);
        Self {
            setup,
            worker,
            worker_umask: *worker_umask,
            null,
            kept,
            spare,
            recipe,
            launch,
            runner: Runner { launch, spawner, journal, control, has_begun: false },
            outcome: Outcome::bare(Ending::Finished, launch.at),
            own_folder: None,
        }
    }

    /// Returns the outcome, and why the epilog failed if it did.
    pub fn run(mut self) -> (Outcome, Option<String>) {
        let site = &self.setup.site;
        let mut fault = None;
        let helper = self.kept.as_ref().and_then(|kept| kept.helper.as_ref());
        if helper.is_some_and(|helper| !self.can_use(helper)) {
            *self.kept = None;
        }
        match self.run_site_script("prolog", &site.prolog) {
            Err(ending) => self.outcome.ending = ending,
            Ok(()) => {
                self.outcome.ending = self.run_as_owner().err().unwrap_or(Ending::Finished);
                if self.outcome.ending == Ending::Cached {
                    self.outcome.exit = Some(Exit::Code(0));
                }
                // The attempt that has superseded this one may be using it.
                if self.runner.control.stop != Some(StopCause::Superseded) {
                    // This fails unless it is empty.
                    let _ = self.own_folder.take().map(std::fs::remove_dir);
                }
                if self.runner.has_begun
                    && let Err(Ending::HostFault(cause)) =
                        self.run_site_script("epilog", &site.epilog)
                {
                    fault = Some(cause);
                }
            }
        }
        self.outcome.spooled = self.runner.control.pump.take().map_or([0; 2], |pump| pump.finish());
        self.outcome.ended_at = Timestamp::now();
        (self.outcome, fault)
    }

    fn run_as_owner(&mut self) -> Result<(), Ending> {
        let (recipe, attempt) = (self.recipe, self.launch.attempt);
        self.runner.await_turn()?;
        if !self.launch.runs_command() {
            return self.hold_slots();
        }
        let step = FlowStep::begin(recipe, attempt, &mut self.runner)?;
        let mut quarters = self.quarters()?;
        let paths = recipe.paths(attempt.index);
        let options = &paths.spec.options;
        // Otherwise making the output's folders would make a mistyped working folder too.
        if quarters.is_new {
            let cwd = recipe.cwd.to_bytes();
            as_path(cwd).metadata().map_err(|error| cannot_use("enter the folder", cwd, &error))?;
        }
        let (streams, pump) =
            with_umask(recipe.umask, || Streams::open(paths, self.launch, &self.setup.site.state))?;
        self.runner.control.pump = pump;
        if options.checkpoint_signal().is_some() || options.checkpoint_dir().is_some() {
            let folder = paths.checkpoint_dir();
            let path = as_path(&folder);
            let is_own = options.checkpoint_dir().is_none() && !path.exists();
            with_umask(recipe.umask, || std::fs::create_dir_all(path))
                .map_err(|error| cannot_use("make the folder", &folder, &error))?;
            self.own_folder = is_own.then(|| path.into());
        }
        let mut variables = self.take_seat(&quarters)?;

        self.runner.control.start_clock();
        self.run_pre_execs(&streams, &variables)?;
        let tally = match options.function() {
            None => self.run_job(&quarters, &streams, &variables)?,
            Some(function) => {
                let given = options.input().cloned().map(Ok);
                let input = given.or_else(|| step.as_ref().map(FlowStep::bytes_in)).transpose()?;
                self.runner.await_turn()?;
                self.call(function, input.unwrap_or_default(), &mut quarters, &streams, &variables)?
            }
        };
        let mut ending = self.record(&tally, &quarters);
        if let Some(step) = step.filter(|_| ending.is_none() && self.outcome.is_success()) {
            let result = self.outcome.calls.as_ref().map(|calls| &calls.result);
            ending = step.finish(result, streams.for_job(self.null)[2], &mut self.runner).err();
        }
        variables.extend(self.exit_code_variable());
        self.run_post_execs(&streams, &variables);

        let is_reusable = ending.is_none() && tally.was_tidy && self.outcome.run_time < SHORT_JOB;
        let is_in_use = quarters.helper.as_ref().is_some_and(|helper| helper.unfinished.is_some());
        let is_wanted = quarters.helper.is_some() || (self.launch.followed && is_reusable);
        if is_in_use || (is_wanted && quarters.scratch.is_untouched()) {
            *self.kept = Some(Quarters { is_new: false, ..quarters });
        }
        ending.map_or(Ok(()), Err)
    }

    /// For a member that runs nothing but tasks, until it is stopped.
    fn hold_slots(&mut self) -> Result<(), Ending> {
        let quarters = self.quarters()?;
        self.take_seat(&quarters)?;
        self.runner.control.start_clock();
        let part =
            Part::Job { options: &self.recipe.plan.spec.options, cgroup: quarters.cgroup.as_ref() };
        // There is no process to note in the journal. A sweep finds the tasks by their marker.
        self.runner.has_begun = true;
        let tally = Watch::new(&mut self.runner.control, part, NOBODY, self.launch.grant.mem)
            .run_until(|| false);
        self.record(&tally, &quarters).map_or(Ok(()), Err)
    }

    /// Gets ready for tasks and for news of the job's members, and returns XCE's variables.
    fn take_seat(&mut self, quarters: &Quarters) -> Result<Vec<CString>, Ending> {
        let Self { setup, recipe, launch, null, .. } = *self;
        let (control, attempt) = (&mut self.runner.control, launch.attempt);
        let mut variables = recipe.attempt_variables(launch, setup);
        variables.extend(recipe.folder_variables(attempt.index, &quarters.scratch.tmpdir));
        if let Some(membership) = &launch.grant.membership {
            let folder = setup.site.runtime.join(setup.id.marker(attempt) + ".seat");
            let roster = control.roster.as_ref().unwrap_or(&membership.roster);
            let files = SeatFiles::create(folder, attempt.member, roster, recipe)
                .map_err(|error| host_fault("cannot write the job's host files", &error))?;
            variables.extend(files.variables(recipe));
            control.seat_files = Some(files);
        }
        control.crew.workshop =
            Some(Workshop { setup, recipe, launch, null, variables: variables.clone() });
        Ok(variables)
    }

    fn quarters(&mut self) -> Result<Quarters, Ending> {
        let (Setup { id, owner, site }, mem) = (self.setup, self.launch.grant.mem);
        let job = self.launch.attempt.job;
        let fits = |kept: &mut Quarters| {
            (kept.job == job || kept.helper.is_some())
                && kept.cgroup.as_ref().is_none_or(|cgroup| cgroup.limit == mem)
        };
        if let Some(kept) = self.kept.take_if(fits) {
            return Ok(kept);
        }
        let script = self.recipe.plan.spec.script.as_ref().map(|text| text.as_slice());
        let is_bare = |kept: &Quarters| kept.helper.is_none() && kept.scratch.script.is_none();
        let left = self.kept.take().filter(|kept| is_bare(kept) && script.is_none());
        let scratch = match left.map(|kept| kept.scratch) {
            Some(scratch) => scratch,
            // The daemon makes it again before it retries.
            None if !scratch::is_sound(&site.runtime) => return Err(Ending::NotStarted),
            None => Scratch::create(self.spare, &id.marker(self.launch.attempt), owner, script)
                .map_err(|error| {
                    host_fault(&format!("cannot write in {}", site.runtime.display()), &error)
                })?,
        };
        let cgroup =
            site.cgroups.as_ref().map(|root| JobCgroup::create(cgroup::job_path(root, *id), mem));
        let cgroup =
            cgroup.transpose().map_err(|error| host_fault("cannot make a cgroup", &error))?;
        Ok(Quarters { helper: None, scratch, cgroup, job, is_new: true })
    }

    fn run_pre_execs(&mut self, streams: &Streams, variables: &[CString]) -> Result<(), Ending> {
        let plan = &self.recipe.plan;
        let commands = [
            ("the queue's", plan.queue_pre_exec.as_ref().map(|command| command.as_bytes())),
            ("the", plan.spec.options.pre_exec().map(|command| command.as_slice())),
        ];
        for (whose, command) in commands {
            let Some(command) = command else { continue };
            self.runner.await_turn()?;
            let tally = self.run_hook(command, Part::PreExec, streams, variables)?;
            self.outcome.run_time = self.runner.control.clock.elapsed(Instant::now());
            tally.cut_short.map_or(Ok(()), Err)?;
            if let Some(exit) = tally.exit.filter(|&exit| exit != Exit::Code(0)) {
                return Err(Ending::PreExecFailed(format!("{whose} pre-exec command {exit}")));
            }
        }
        Ok(())
    }

    fn run_job(
        &mut self,
        quarters: &Quarters,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<Tally, Ending> {
        self.runner.await_turn()?;
        let (recipe, cgroup) = (self.recipe, quarters.cgroup.as_ref());
        let wrapper =
            self.wrapper(quarters.scratch.script.as_deref(), streams.has_terminal, variables)?;
        let runtime = wrapper.as_ref().map_or(&[][..], |wrapper| &wrapper.lead);
        let program = match runtime.first() {
            Some(program) => program,
            None => recipe.program().map_err(Ending::LaunchFailed)?,
        };
        let script =
            quarters.scratch.script.as_ref().map(|path| c_string(path.as_os_str().as_bytes()));
        let words = recipe.plan.spec.command.c_strings().skip(usize::from(script.is_some()));
        let lead = runtime.iter().chain(&recipe.interpreter).chain(&script).map(CString::as_c_str);
        let mut image = Image {
            stdio: streams.for_job(self.null),
            has_terminal: streams.has_terminal,
            cgroup: cgroup.map(|cgroup| cgroup.folder.as_fd()),
            ..self.owner_image(program, lead.chain(words).collect(), variables)
        };
        let mut spawned = self.runner.spawn(&image, Spawner::spawn);
        if image.resort_to_shell(spawned) {
            spawned = self.runner.spawn(&image, Spawner::spawn);
        }
        let birth = spawned.map_err(|failure| self.runner.ending_for(failure, &image))?;
        let mut tally =
            self.runner.watch(birth, Part::Job { options: &recipe.plan.spec.options, cgroup });
        if self.setup.site.is_borrowed && tally.cut_short.is_none() {
            tally.cut_short = self.runner.eviction(tally.exit);
        }
        if let Some(wrapper) =
            wrapper.filter(|_| !tally.was_tidy || tally.exit != Some(Exit::Code(0)))
        {
            self.remove_container(&wrapper, variables);
        }
        Ok(tally)
    }

    /// Notes what the job used, and returns the ending unless it ended by itself.
    fn record(&mut self, tally: &Tally, quarters: &Quarters) -> Option<Ending> {
        let cgroup = quarters.cgroup.as_ref();
        // The peak of a cgroup that was handed on may be an earlier element's.
        let peak = cgroup.filter(|_| quarters.is_new).and_then(JobCgroup::peak);
        let peak = peak.unwrap_or_else(|| memory::peak(tally.sampled_peak, tally.largest_process));
        self.outcome.exit = tally.exit;
        let elapsed = || self.runner.control.clock.elapsed(Instant::now());
        self.outcome.run_time = tally.run_time.unwrap_or_else(elapsed);
        self.outcome.cpu_time = tally.cpu_time;
        self.outcome.peak_mem = Size(peak);
        let was_killed =
            tally.exit != Some(Exit::Code(0)) && cgroup.is_some_and(JobCgroup::ran_out_of_memory);
        tally.cut_short.clone().or(was_killed.then_some(Ending::OutOfMemory))
    }

    fn run_post_execs(&mut self, streams: &Streams, variables: &[CString]) {
        let plan = &self.recipe.plan;
        let commands = [
            plan.spec.options.post_exec().map(|command| command.as_slice()),
            plan.queue_post_exec.as_ref().map(|command| command.as_bytes()),
        ];
        for command in commands.into_iter().flatten() {
            // Once the job has been stopped, nobody is left to stop a command that hangs.
            let (control, least) = (&self.runner.control, self.setup.site.script_timeout);
            let limit = match control.stop {
                Some(StopCause::Superseded) => return,
                Some(_) => Some(least),
                None => control.time_limit.map(|limit| limit.max(least)),
            };
            let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
            let ran = self.run_hook(command, Part::PostExec { deadline }, streams, variables);
            if self.outcome.post_exec.is_none_or(|exit| exit == Exit::Code(0)) {
                // A shell's status for a command that cannot be run.
                self.outcome.post_exec = ran.map_or(Some(Exit::Code(127)), |tally| tally.exit);
            }
        }
    }

    fn run_hook(
        &mut self,
        command: &[u8],
        part: Part,
        streams: &Streams,
        variables: &[CString],
    ) -> Result<Tally, Ending> {
        let command = c_string(command);
        let image = self.owner_image(SHELL, vec![c"sh", c"-c", &command], variables);
        let image = Image { stdio: streams.for_hook(self.null), ..image };
        let spawned = self.runner.spawn(&image, Spawner::spawn);
        let birth = spawned.map_err(|failure| self.runner.ending_for(failure, &image))?;
        Ok(self.runner.watch(birth, part))
    }

    pub(super) fn owner_image<'i>(
        &self,
        program: &'i CStr,
        arguments: Vec<&'i CStr>,
        variables: &'i [CString],
    ) -> Image<'i>
    where
        'a: 'i,
    {
        let recipe = self.recipe;
        Image {
            program,
            arguments,
            variables: recipe.common_variables().chain(variables.iter().map(|v| &**v)).collect(),
            cwd: &recipe.cwd,
            stdio: [self.null.as_fd(); 3],
            has_terminal: false,
            umask: recipe.umask,
            limits: &recipe.limits,
            account: self.setup.owner.as_ref(),
            cgroup: None,
        }
    }

    fn run_site_script(&mut self, what: &str, script: &Option<String>) -> Result<(), Ending> {
        let Some(script) = script.as_deref().map(c_string) else { return Ok(()) };
        let cannot_run = |error: io::Error| host_fault(&format!("cannot run the {what}"), &error);
        let complaints = Complaints::new().map_err(cannot_run)?;
        let mut variables = self.recipe.site_variables();
        variables.extend(self.recipe.attempt_variables(self.launch, self.setup));
        variables.extend(self.exit_code_variable());
        let image = Image {
            program: SHELL,
            arguments: vec![c"sh", c"-c", &script],
            variables: variables.iter().map(CString::as_c_str).collect(),
            cwd: c"/",
            stdio: [self.null.as_fd(), self.null.as_fd(), complaints.as_fd()],
            has_terminal: false,
            umask: self.worker_umask,
            limits: &[],
            account: None,
            cgroup: None,
        };
        let (worker, is_other_user) = (self.worker, self.setup.owner.is_some());
        let as_worker = |spawner: &mut Spawner, image: &Image| match is_other_user {
            true => worker.act(|| Ok(spawner.spawn(image))).unwrap_or(Err(Failure::DENIED)),
            false => spawner.spawn(image),
        };
        let spawned = self.runner.spawn(&image, as_worker);
        let birth = spawned.map_err(|failure| cannot_run(failure.errno.into()))?;
        let timeout = self.setup.site.script_timeout;
        let tally = self.runner.watch(birth, Part::Site { deadline: Instant::now() + timeout });
        let exit = tally.exit.filter(|_| tally.cut_short.is_none());
        complaints.judge(what, exit, timeout).map_err(Ending::HostFault)
    }

    fn exit_code_variable(&self) -> Option<CString> {
        Some(variable(variables::EXIT_CODE, self.outcome.exit?.shell_status().to_string()))
    }
}
