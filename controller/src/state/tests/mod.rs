//! The state machine under random commands, with the real scheduler and model workers whose
//! messages are late or lost. The seed is fixed; set `PROPTEST_CASES` for a longer run.

mod gangs;
mod golden;
mod worker;
mod world;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xce_protocol::codec;

use super::{State, Stored};
use world::{Step, World, tokens};

fn step() -> impl Strategy<Value = Step> {
    let host = || 0..world::HOSTS;
    prop_oneof![
        4 => any::<[u8; 7]>().prop_map(Step::Submit),
        4 => any::<[u8; 3]>().prop_map(Step::Control),
        2 => any::<[u8; 3]>().prop_map(Step::Resize),
        3 => any::<[u8; 3]>().prop_map(Step::Tasks),
        10 => Just(Step::Decide),
        10 => host().prop_map(Step::Deliver),
        12 => (host(), any::<[u8; 2]>()).prop_map(|(host, dice)| Step::Finish(host, dice)),
        10 => host().prop_map(Step::Notify),
        4 => host().prop_map(Step::Join),
        1 => (host(), any::<bool>()).prop_map(|(host, lost)| Step::Cut { host, lost }),
        1 => any::<u8>().prop_map(Step::Upkeep),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The workers check that no attempt starts twice and that they are never over-committed.
    #[test]
    fn the_state_stays_sound_and_every_job_ends(steps in prop::collection::vec(step(), 50..400)) {
        let mut world = World::new();
        for (number, step) in steps.into_iter().enumerate() {
            world.take(step);
            if number % 16 == 0 {
                assert_indexes_follow_from_a_snapshot(&world.state);
            }
        }
        world.run_out();
        prop_assert!(world.state.stored.jobs.values().all(|job| job.ended_at.is_some()), "{:#?}", world.state.stored.jobs);
        prop_assert!(world.state.allocations.hosts.iter().all(|host| host.used == Default::default()));
        prop_assert!(world.state.dependants.is_empty());

        let mut replayed = State::new(Stored::default(), tokens());
        for bytes in &world.log {
            let _ = replayed.apply(codec::decode_trusted(bytes).unwrap());
        }
        prop_assert_eq!(codec::encode(&replayed.stored), codec::encode(&world.state.stored));
    }
}

fn assert_indexes_follow_from_a_snapshot(state: &State) {
    let loaded =
        State::new(codec::decode_trusted(&codec::encode(&state.stored)).unwrap(), tokens());
    assert_eq!(loaded.stored, state.stored);
    assert_eq!((&loaded.dependants, &loaded.ended), (&state.dependants, &state.ended));
    assert!(loaded.attended_sets().eq(state.attended_sets()));
    assert_eq!(loaded.loads, state.loads);
    assert_eq!(loaded.queue_rows(), state.queue_rows());
    assert_eq!(loaded.allocations.shared_used, state.allocations.shared_used);
    for host in &loaded.allocations.hosts {
        assert_eq!(Some(host), state.allocations.host(&host.name));
    }
}
