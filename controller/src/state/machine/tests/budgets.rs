//! Random commands that are as large as the limits allow, each of which must be applied, or
//! refused, within a budget of time and memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use xce_model::cluster::{ClusterConf, QueueConf};
use xce_model::job::{JobOption, JobSpec, check_submission, parse_option};
use xce_model::limits::{ENTRY_BYTES, JOBS_PER_LIST};
use xce_model::{JobId, JobRef, Timestamp};
use xce_protocol::codec;
use xce_protocol::message::{JobVerb, RequestKey};

use super::world::{founding, tokens};
use crate::state::{Actor, Command, ControlCommand, Digest, LogRecord, State, SubmitCommand};

/// The time is this thread's own on a CPU, and is generous enough for a build without optimisation.
const TIME: Duration = Duration::from_secs(20);
const MEMORY: isize = 256 << 20;

thread_local! {
    /// The bytes that this thread has allocated and not freed, now and at most.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + change, most.max(now + change)));
}

// SAFETY: every call is passed on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap()
}

fn option(name: &str, value: &str) -> JobOption {
    parse_option(name, Some(value.as_bytes())).unwrap()
}

struct User {
    state: State,
    rng: Rng,
    arrays: Vec<JobOption>,
    sequence: u64,
}

impl User {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn key(&mut self) -> RequestKey {
        self.sequence += 1;
        RequestKey { session: 1, sequence: self.sequence, oldest_open: self.sequence }
    }

    /// Many jobs, or many elements of one job.
    fn targets(&mut self) -> Vec<JobRef> {
        let (last, count) =
            (self.state.jobs().table().last_id().0, self.pick(&[1, 50, JOBS_PER_LIST as u64]));
        let one = JobId(last.saturating_sub(self.rng.u64(..3)).max(1));
        match self.rng.bool() {
            true => (1..=last).rev().take(count as usize).map(|id| JobId(id).into()).collect(),
            false => {
                (0..count as u32).map(|number| JobRef::element(one, 1 + number * 998)).collect()
            }
        }
    }

    fn submission(&mut self) -> Option<Command> {
        let mut spec = JobSpec::command(["job"]).unwrap();
        let array = self.pick(&self.arrays.clone());
        spec.options.extend([option("cwd", "/"), array]);
        if self.rng.bool() {
            let jobs = Vec::from_iter(self.targets().iter().map(ToString::to_string)).join(",");
            let condition = self.pick(&["after-ok", "after-any", "after-each"]);
            spec.options.extend(parse_option(condition, Some(jobs.as_bytes())));
        }
        let most = ENTRY_BYTES / 2 / codec::encode(&spec).len();
        let jobs = vec![spec; self.pick(&[1, 100, 10_000]).min(most)];
        check_submission(&jobs).and_then(|()| jobs[0].check()).ok()?;
        Some(Command::Submit(SubmitCommand {
            affiliation: Default::default(),
            user: "ann".into(),
            key: self.key(),
            environment_id: Digest([0; 16]),
            environment: Arc::default(),
            jobs: jobs.into_iter().map(Arc::new).collect(),
            from_history: Default::default(),
            placements: Vec::new(),
            unamended: Default::default(),
        }))
    }

    fn control(&mut self) -> Command {
        let update = [option("priority", &format!("-{}", self.sequence))];
        let update = JobVerb::Update(update.into_iter().collect());
        Command::Control(ControlCommand {
            affiliation: Default::default(),
            actor: Actor { user: "ann".into(), admin: false },
            key: Some(self.key()),
            verb: self.pick(&[
                JobVerb::Cancel,
                JobVerb::Hold,
                JobVerb::Release,
                JobVerb::Requeue,
                update,
            ]),
            jobs: self.targets(),
            only_states: Vec::new(),
            from_history: Default::default(),
            reviews: Default::default(),
        })
    }

    fn apply(&mut self, command: Command) -> bool {
        let what = match &command {
            Command::Control(it) => {
                format!("{:?} of {} up to {:?}", it.verb, it.jobs.len(), it.jobs.last())
            }
            Command::Submit(it) => format!(
                "{} jobs with {} dependencies",
                it.jobs.len(),
                it.jobs[0].options.dependencies().count()
            ),
            _ => String::new(),
        };
        HELD.set((0, 0));
        let started = cpu_time();
        let (receipt, _) = self.state.apply(LogRecord { at: Timestamp(self.sequence), command });
        let (time, memory) = (cpu_time() - started, HELD.get().1);
        assert!(time <= TIME && memory <= MEMORY, "{what} took {time:?} and {} MiB", memory >> 20);
        receipt.is_ok()
    }
}

#[test]
fn every_command_within_the_limits_is_applied_within_a_budget() {
    let arrays = ["1-3", "1-10000000", "1-19999999:2", "1-4000000000:65536"];
    let arrays = Vec::from(arrays.map(|indexes| option("array", indexes)));
    let seeds = std::env::var("PROPTEST_CASES").map_or(4, |count| count.parse().unwrap());
    let mut applied = 0;
    for seed in 0..seeds {
        let (state, rng) = (State::new(founding(), tokens()), Rng::with_seed(seed));
        let mut user = User { state, rng, arrays: arrays.clone(), sequence: 0 };
        let queues = vec![QueueConf::named("q")];
        user.apply(Command::Configure(Box::new(ClusterConf { queues, ..ClusterConf::default() })));
        for _ in 0..12 {
            let command = if user.rng.bool() { user.submission() } else { Some(user.control()) };
            applied += u64::from(command.is_some_and(|command| user.apply(command)));
        }
    }
    assert!(applied > 6 * seeds, "most commands were refused");
}
