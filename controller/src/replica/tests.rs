//! Rules that the simulator breaks only once in thousands of seeds.

use xce_model::cluster::Candidate;
use xce_protocol::codec::level::LEVEL;

use super::*;
use crate::state::Snapshot;

const TIMEOUT: Duration = Duration::from_millis(500);

fn members(addresses: &[&str]) -> RaftMembers {
    let candidates = addresses.iter().map(|address| Candidate::at(&address[..1], address).unwrap());
    Snapshot::founded_by(candidates, LEVEL).cluster.members().clone()
}

fn opened(id: u64, members: &RaftMembers) -> Replica {
    let setup = ReplicaSetup {
        epoch: 7,
        id,
        address: members.by_id[&id].candidate.address(),
        profile: Profile { folder: 8, level: LEVEL, release: "1".into() },
        election_timeout: TIMEOUT,
        trailing_bytes: 0,
        seed: 0,
    };
    let log = Loaded { state: HardState::default(), entries: Vec::new() };
    Replica::open(setup, (Position::FOUNDING, members), log, TIMEOUT).unwrap()
}

/// The only voter, which has elected itself beside a controller that is joining.
fn elected() -> Replica {
    let mut members = members(&["a:1", "b:2"]);
    members.by_id.get_mut(&2).unwrap().votes = false;
    let mut replica = opened(1, &members);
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

/// Lets the replicas talk, a millisecond at a time, until one of them leads. Returns when that is.
fn run_until_one_leads(replicas: &mut [Replica], mut now: Duration) -> Duration {
    let has_lease = |replica: &Replica, now| replica.leading().is_some() && replica.lease() > now;
    while !replicas.iter().any(|replica| has_lease(replica, now)) {
        now += Duration::from_millis(1);
        for sender in 0..replicas.len() {
            let replica = &mut replicas[sender];
            replica.handle_time(now);
            replica.turn();
            if replica.poll_write().is_some() {
                replica.handle_written();
            }
            let members = replica.members().clone();
            for entry in replica.poll_committed().0 {
                replica.handle_applied(Position::of(&entry), &members).unwrap();
            }
            for (_, envelope) in replica.poll_envelopes(Timestamp(9)) {
                if let Some(receiver) = replicas.iter_mut().find(|it| it.id() == envelope.to) {
                    receiver.handle_envelope(envelope, now).unwrap();
                }
            }
        }
    }
    now
}

#[test]
fn a_hang_up_brings_the_election_forward_to_the_end_of_the_lease() {
    // How many followers see the hang-up, and how long the next leader then takes to have its lease.
    for (hang_ups, expected) in [
        (2, TIMEOUT * 2 / 5..TIMEOUT * 3 / 5),
        (1, TIMEOUT..TIMEOUT * 4),
        (0, TIMEOUT..TIMEOUT * 4),
    ] {
        let members = members(&["a:1", "b:2", "c:3"]);
        let mut replicas = Vec::from_iter((1..=3).map(|id| opened(id, &members)));
        let lost_at = run_until_one_leads(&mut replicas, TIMEOUT);
        let old = replicas.remove(replicas.iter().position(|it| it.leading().is_some()).unwrap());
        for follower in &mut replicas[..hang_ups] {
            follower.handle_hang_up();
            assert!(follower.loyal_until() > old.lease());
        }
        let took = run_until_one_leads(&mut replicas, lost_at) - lost_at;
        assert!(expected.contains(&took), "{took:?} after {hang_ups} hang-up(s)");
    }
}
