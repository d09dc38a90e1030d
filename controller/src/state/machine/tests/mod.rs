//! The state machine under random commands, with the real scheduler and model workers whose
//! messages are late or lost. The seed is fixed; set `PROPTEST_CASES` for a longer run.

mod accounts;
mod budgets;
mod gangs;
mod requests;
mod worker;
mod world;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use xce_protocol::codec;

use super::State;
use crate::store::{Position, snapshot};
use world::{Move, World, founding, tokens};

fn step() -> impl Strategy<Value = Move> {
    let host = || 0..world::HOSTS;
    prop_oneof![
        4 => any::<[u8; 7]>().prop_map(Move::Submit),
        4 => any::<[u8; 3]>().prop_map(Move::Control),
        2 => any::<[u8; 3]>().prop_map(Move::Resize),
        3 => any::<[u8; 3]>().prop_map(Move::Tasks),
        10 => Just(Move::Decide),
        10 => host().prop_map(Move::Deliver),
        12 => (host(), any::<[u8; 2]>()).prop_map(|(host, dice)| Move::Finish(host, dice)),
        10 => host().prop_map(Move::Notify),
        4 => host().prop_map(Move::Join),
        1 => (host(), any::<bool>()).prop_map(|(host, lost)| Move::Cut { host, lost }),
        1 => any::<u8>().prop_map(Move::Upkeep),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The workers check that no attempt starts twice and that they are never over-committed, and the world that no
    /// limit is ever exceeded.
    #[test]
    fn the_state_stays_sound_and_every_job_ends(steps in prop::collection::vec(step(), 50..400), has_accounts: bool) {
        let mut world = World::with_accounts(if has_accounts { accounts::settings() } else { Vec::new() });
        for (number, step) in steps.into_iter().enumerate() {
            world.take(step);
            if number % 16 == 0 {
                assert_indexes_follow_from_a_snapshot(&world.state);
            }
        }
        world.run_out();
        prop_assert!(world.state.jobs().table().by_id().values().all(|job| job.ended_at.is_some()), "{:#?}", world.state.jobs().table().by_id());
        prop_assert!(world.state.allocations().hosts.iter().all(|host| host.used == Default::default()));

        let mut replayed = State::new(founding(), tokens());
        for bytes in &world.log {
            let _ = replayed.apply(codec::decode(bytes).unwrap());
        }
        prop_assert_eq!(snapshot_bytes(&replayed), snapshot_bytes(&world.state));
    }
}

fn snapshot_bytes(state: &State) -> Vec<u8> {
    snapshot::encode(Position::default(), &state.snapshot())
}

fn assert_indexes_follow_from_a_snapshot(state: &State) {
    let (_, decoded) = snapshot::decode(&snapshot_bytes(state)).unwrap();
    let loaded = State::new(decoded, tokens());
    assert_eq!(loaded.snapshot(), state.snapshot());
    loaded.jobs.assert_same_indexes(&state.jobs);
    assert_eq!(loaded.queue_rows(), state.queue_rows());
    assert_eq!(loaded.allocations().shared_used, state.allocations().shared_used);
    for id in 0..state.conf().accounts.len() {
        let [loaded, live] = [&loaded, state].map(|it| {
            (it.allocations().held_by_account(id), it.allocations().budget_left(id, state.now()))
        });
        assert_eq!(loaded, live);
    }
    for host in &loaded.allocations().hosts {
        assert_eq!(Some(host), state.allocations().host(&host.name));
    }
}
