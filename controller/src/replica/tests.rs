//! Rules that the simulator breaks only once in thousands of seeds.

use xce_model::cluster::Candidate;
use xce_protocol::codec::level::LEVEL;

use super::*;
use crate::state::Snapshot;

const TIMEOUT: Duration = Duration::from_millis(500);

/// The only voter, which has elected itself beside a controller that is joining.
fn elected() -> Replica {
    let candidates = ["a:1", "b:2"].map(|address| Candidate::at(&address[..1], address).unwrap());
    let mut members = Snapshot::founded_by(candidates, LEVEL).cluster.members().clone();
    members.by_id.get_mut(&2).unwrap().votes = false;
    let setup = ReplicaSetup {
        epoch: 7,
        id: 1,
        address: "a:1".into(),
        profile: Profile { folder: 8, level: LEVEL, release: "1".into() },
        election_timeout: TIMEOUT,
        trailing_bytes: 0,
        seed: 0,
    };
    let log = Loaded { state: HardState::default(), entries: Vec::new() };
    let mut replica = Replica::open(setup, (Position::FOUNDING, &members), log, TIMEOUT).unwrap();
    replica.handle_time(TIMEOUT);
    replica.turn();
    assert_eq!(replica.leading(), Some(2));
    replica
}

#[test]
fn no_entry_leaves_before_its_term_is_durable() {
    let mut replica = elected();
    assert_eq!(replica.poll_write().unwrap().state.term, 2);
    assert_eq!(replica.poll_envelopes(Timestamp(9)), []);
    replica.handle_written();
    assert_eq!(replica.poll_envelopes(Timestamp(9)).len(), 1);
}
