use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xce_model::JobId;
use xce_protocol::message::Token;

use super::*;

const NOW: Timestamp = Timestamp(1);

fn work(cpus: u32) -> Work {
    Work {
        job_launch: job_launch(1).into(),
        assignment: assignment(cpus),
        inputs: Default::default(),
    }
}

pub fn job_launch(job: u64) -> JobLaunch {
    JobLaunch {
        job: JobId(job),
        user: "ann".into(),
        queue: "normal".into(),
        spec: Arc::default(),
        environment: Arc::default(),
        token: Token { job: JobId(job), secret: 0 },
        queue_pre_exec: None,
        queue_post_exec: None,
        gpu_idle_timeout: None,
        dependency_results: Vec::new(),
    }
}

fn assignment(cpus: u32) -> Assignment {
    Assignment {
        cpus,
        mem: None,
        gpus: Vec::new(),
        time_limit: None,
        membership: None,
        unstarted_attempts: 0,
        gpu_shares: Vec::new(),
        lease: None,
    }
}

fn id(index: u32) -> AttemptId {
    AttemptId { job: JobId(1), index, number: 1, member: 0 }
}

/// Shorthand, in which every attempt is an element of job 1.
impl AttemptTable {
    fn start(&mut self, index: u32) {
        self.handle_start(id(index), work(1), NOW);
    }

    fn prefetch(&mut self, indexes: impl IntoIterator<Item = u32>) {
        self.handle_prefetch(work(1), indexes.into_iter().collect());
    }

    fn finish(&mut self, index: u32, ending: Ending) {
        self.handle_ended(id(index), Outcome::bare(ending, NOW), None, NOW);
    }

    fn launch_all(&mut self) -> Vec<u32> {
        let mut launched = Vec::new();
        self.launch_waiting(NOW, |attempt, _| {
            launched.push(attempt.index);
            LaunchResult::Launched
        });
        launched
    }

    fn said(&mut self, request: u32) -> String {
        let describe = |report| match report {
            Report::Started { attempt, .. } => format!("started {}", attempt.index),
            Report::Ended { attempt, outcome } => format!("{:?} {}", outcome.ending, attempt.index),
            Report::Returned { indexes, .. } => format!("returned {:?}", Vec::from_iter(indexes)),
            Report::Health { failure } => format!("healthy {}", failure.is_none()),
            Report::Suspended { attempt } => format!("suspended {}", attempt.index),
            other => format!("{other:?}"),
        };
        Vec::from_iter(self.poll_reports(request).into_iter().flatten().map(describe)).join(", ")
    }

    fn running(index: u32) -> Self {
        let mut attempts = Self::default();
        attempts.start(index);
        attempts.launch_all();
        attempts.said(0);
        attempts.handle_acknowledged(0);
        attempts
    }
}

#[test]
fn the_head_of_the_queue_takes_over_only_an_equal_assignment() {
    let mut attempts = AttemptTable::running(0);
    attempts.prefetch([1]);
    attempts.handle_prefetch(work(2), [2].into());
    assert_eq!(attempts.launch_all(), [0; 0]);
    attempts.finish(0, Ending::Finished);
    assert_eq!(attempts.launch_all(), [1]);
    attempts.finish(1, Ending::Finished);
    assert_eq!(attempts.launch_all(), [0; 0]);
    assert_eq!(attempts.said(1), "Finished 0, started 1, Finished 1");
}

#[test]
fn a_batch_never_parts_an_end_from_its_successor() {
    let mut attempts = AttemptTable::running(0);
    attempts.prefetch(1..5000);
    attempts.handle_suspended(id(0), false);
    for index in 0..2000 {
        attempts.finish(index, Ending::Finished);
        attempts.launch_all();
    }
    let batches = Vec::from_iter((1..).map_while(|request| attempts.poll_reports(request)));
    assert!(batches.len() > 1);
    assert!(batches.iter().all(|batch| matches!(batch.last(), Some(Report::Started { .. }))));
}

#[test]
fn reports_wait_only_while_the_queue_is_well_filled() {
    let mut attempts = AttemptTable::running(0);
    attempts.prefetch(1..6);
    assert_eq!(attempts.urgency(), None);
    attempts.finish(0, Ending::Finished);
    assert_eq!(attempts.urgency(), Some(Urgency::RELAXED));
    attempts.launch_all();
    attempts.finish(1, Ending::Finished);
    assert_eq!(attempts.urgency(), Some(Urgency::Now));
}

#[test]
fn a_join_lists_all_and_repeats_all_but_what_was_returned() {
    let mut attempts = AttemptTable::running(0);
    attempts.prefetch(1..4);
    attempts.handle_act(id(3), Action::Stop(StopCause::Cancelled), NOW);
    attempts.finish(0, Ending::Finished);
    assert_eq!(attempts.said(1), "returned [3], Finished 0, started 1");
    assert_eq!(attempts.handle_join(), [id(1), id(0), id(2)]);
    assert_eq!(attempts.said(2), "Finished 0, started 1");
    assert_eq!(attempts.handle_acknowledged(1), []);
    assert_eq!(attempts.handle_acknowledged(2), [id(0)]);
}

#[test]
fn a_host_fault_returns_the_queue() {
    let mut attempts = AttemptTable::running(0);
    attempts.prefetch(1..3);
    attempts.finish(0, Ending::HostFault("x".into()));
    assert_eq!(attempts.said(1), "HostFault(\"x\") 0, returned [1, 2]");
}

#[test]
fn nothing_starts_while_a_superseded_attempt_is_dying() {
    let mut attempts = AttemptTable::running(0);
    attempts.prefetch([5]);
    attempts.handle_act(id(0), Action::Stop(StopCause::Superseded), NOW);
    attempts.start(1);
    assert_eq!(attempts.launch_all(), [0; 0]);
    attempts.finish(0, Ending::Stopped(StopCause::Superseded));
    assert_eq!(attempts.launch_all(), [1]);
}

#[test]
fn an_attempt_that_is_handed_back_is_announced_once_and_keeps_its_orders() {
    let mut attempts = AttemptTable::running(0);
    attempts.handle_act(id(0), Action::Suspend, NOW);
    attempts.handle_handed_back(id(0), NOW);
    assert_eq!((attempts.launch_all(), attempts.said(1)), (vec![], "suspended 0".into()));
    attempts.handle_act(id(0), Action::Resume, NOW);
    attempts.said(2);
    assert_eq!((attempts.launch_all(), attempts.said(3)), (vec![0], String::new()));
    attempts.handle_act(id(0), Action::Stop(StopCause::Cancelled), NOW);
    attempts.handle_handed_back(id(0), NOW);
    assert_eq!(attempts.said(4), "Stopped(Cancelled) 0");
}

#[test]
fn a_drain_runs_what_was_in_flight_and_leaves_only_once_it_was_heard() {
    let mut attempts = AttemptTable::default();
    attempts.handle_drain();
    attempts.leave_if_drained();
    attempts.start(0);
    attempts.prefetch([1]);
    assert_eq!(attempts.launch_all(), [0]);
    attempts.finish(0, Ending::Finished);
    assert_eq!(attempts.said(1), "Draining, returned [1], started 0, Finished 0");
    attempts.handle_acknowledged(1);
    attempts.leave_if_drained();
    assert_eq!((attempts.said(2), attempts.has_left()), ("Leaving".into(), false));
    attempts.handle_acknowledged(2);
    assert!(attempts.has_left());
}

#[test]
fn a_stop_cannot_be_undone_and_starts_nothing() {
    let mut attempts = AttemptTable::running(0);
    attempts.start(1);
    attempts.handle_stop(NOW);
    attempts.handle_drain_order(false);
    attempts.start(2);
    assert_eq!(attempts.poll_action(), Some((id(0), Action::Stop(StopCause::WorkerStopped))));
    assert_eq!(attempts.said(1), "Draining, NotStarted 1, NotStarted 2");
    assert!(attempts.is_draining());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The controller in this test repeats its orders at will, until it has acknowledged an
    /// attempt's end.
    #[test]
    fn no_attempt_runs_twice_and_every_start_is_answered(
        steps in prop::collection::vec((0..8u8, 0..6u32), 0..80),
    ) {
        let mut attempts = AttemptTable::default();
        let (mut ordered, mut ran, mut settled) = (HashSet::new(), HashSet::new(), HashSet::new());
        let mut running = Vec::new();
        let wind_up = [(7, 0), (3, 0), (4, 0)].into_iter().cycle().take(60);
        for (request, (step, index)) in (1..).zip(steps.into_iter().chain(wind_up)) {
            match step {
                0 | 1 if settled.contains(&index) => {}
                0 => {
                    ordered.insert(index);
                    attempts.start(index);
                }
                1 => attempts.prefetch([index]),
                2 => attempts.handle_act(id(index), Action::Stop(StopCause::Superseded), NOW),
                3 => running.drain(..).for_each(|index| attempts.finish(index, Ending::Finished)),
                4 => {
                    attempts.said(request);
                    settled.extend(attempts.handle_acknowledged(request).iter().map(|id| id.index));
                }
                5 => {
                    attempts.said(request);
                    attempts.handle_join();
                }
                6 => attempts.handle_revoke(),
                _ => {
                    for index in attempts.launch_all() {
                        prop_assert!(ran.insert(index));
                        running.push(index);
                    }
                }
            }
        }
        prop_assert!(ordered.union(&ran).all(|index| settled.contains(index)));
    }
}
