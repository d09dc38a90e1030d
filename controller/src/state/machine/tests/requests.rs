//! The random requests of the test's users: jobs, steps and verbs.

use std::sync::Arc;
use xce_model::job::{JobSpec, parse_option};
use xce_model::{JobId, JobRef};
use xce_protocol::message::{JobVerb, NewStep, RequestKey, Sharing, StepShape};

use super::gangs::steps_of;
use super::world::{World, pick};
use crate::state::{
    Actor, Command, ControlCommand, Digest, FromHistory, StartStep, StepProspect, SubmitCommand,
};

impl World {
    pub(super) fn tasks(&mut self, [job, tasks, how]: [u8; 3]) {
        let jobs = self.state.jobs().table().by_id().values();
        let steps: Vec<_> = jobs.flat_map(|job| steps_of(job)).collect();
        if how % 4 == 0 && !steps.is_empty() {
            self.apply(Command::FinishSteps(vec![pick(&steps, job)])).unwrap();
            return;
        }
        let tasks = pick(&[None, Some(1), Some(1), Some(2)], tasks);
        let sharing = pick(&[Sharing::Own, Sharing::Own, Sharing::Overlap], how);
        let shape = StepShape { tasks, sharing, ..StepShape::default() };
        let request =
            NewStep { name: "step".into(), job: self.some_running(job), key: how.into(), shape };
        let prospect = self.state.job(request.job.job).map(|job| job.step_prospect(&request));
        if let Some(Ok(StepProspect::Fits { attempt, generation, step })) = prospect {
            self.apply(Command::StartStep(StartStep { attempt, generation, step })).unwrap();
        }
    }

    /// Picks a running element of a parallel job if there is one, and otherwise any job.
    pub(super) fn some_running(&self, die: u8) -> JobRef {
        let jobs = self.state.jobs().table().by_id().values().filter(|job| job.is_parallel());
        let running: Vec<_> =
            jobs.flat_map(|job| job.attempts().map(|(id, _)| job.reference(id.index))).collect();
        if running.is_empty() { self.some_job(die).into() } else { pick(&running, die) }
    }

    pub(super) fn some_job(&self, die: u8) -> JobId {
        JobId(self.state.jobs().table().last_id().0.saturating_sub(u64::from(die) % 4))
    }

    pub(super) fn submit(&mut self, dice: [u8; 7]) {
        let other = self.some_job(dice[5]).to_string();
        let after = |option| (option, other.as_str());
        let none = ("comment", "");
        let layouts = [
            [("nodes", "2"), none],
            [("tasks", "2"), ("time", "1m")],
            [("nodes", "1:2"), ("replace", "1")],
            [("nodes", "2:2"), none],
            [("tasks", "2:5"), none],
            [("tasks", "1:3"), ("keep-open", "")],
        ];
        let layout = layouts.get(usize::from(dice[6]) % (2 * layouts.len()));
        let arrays = match layout {
            Some(_) => [none, none, none, ("array", "1-4%2")],
            None => [none, ("array", "1-30"), ("array", "1-30"), ("array", "1-6%2")],
        };
        let [first, second] = *layout.unwrap_or(&[none; 2]);
        let options = [
            ("cwd", "/"),
            first,
            second,
            pick(&arrays, dice[0]),
            pick(
                &[
                    none,
                    none,
                    none,
                    none,
                    none,
                    ("cpus", "2"),
                    ("resource", "licence"),
                    ("mem", "1M"),
                    ("gpus", "0.5"),
                    ("gpus-per-node", "1"),
                    ("mem-per-node", "3M"),
                    ("resource-per-job", "licence"),
                ],
                dice[1],
            ),
            pick(
                &[
                    none,
                    none,
                    none,
                    ("queue", "low,top"),
                    ("queue", "mid"),
                    ("queue", "top"),
                    ("priority", "1"),
                ],
                dice[2],
            ),
            pick(&[none, ("account", "b")], dice[5] / 4),
            pick(
                &[
                    none,
                    none,
                    ("retries", "2"),
                    ("mem-growth", "2"),
                    ("no-requeue", ""),
                    ("begin", "+9s"),
                    ("hold", ""),
                ],
                dice[3],
            ),
            pick(
                &[
                    none,
                    none,
                    none,
                    none,
                    after("after-ok"),
                    after("after-any"),
                    after("after-fail"),
                    after("after-each"),
                ],
                dice[4],
            ),
        ];
        let mut spec = JobSpec::command(["job"]).unwrap();
        spec.options.extend(
            options.map(|(option, value)| parse_option(option, Some(value.as_bytes())).unwrap()),
        );
        let sequence = self.log.len() as u64;
        let _ = self.apply(Command::Submit(SubmitCommand {
            affiliation: Default::default(),
            user: "ann".into(),
            key: RequestKey { session: 1, sequence, oldest_open: sequence },
            environment_id: Digest([0; 16]),
            environment: Arc::default(),
            jobs: vec![Arc::new(spec)],
            from_history: FromHistory::default(),
            placements: Vec::new(),
            unamended: Default::default(),
        }));
    }

    pub(super) fn control(&mut self, verb: JobVerb, job: JobRef) {
        let (actor, from_history) =
            (Actor { user: "ann".into(), admin: true }, FromHistory::default());
        let _ = self.apply(Command::Control(ControlCommand {
            affiliation: Default::default(),
            reviews: Default::default(),
            actor,
            key: None,
            verb,
            jobs: vec![job],
            only_states: Vec::new(),
            from_history,
        }));
    }
}
