//! Turning a step's plan into the launch that each member is sent.

use std::sync::Arc;

use xce_protocol::message::{Sharing, StepMember, TaskLaunch, TaskProgram};

/// The most bytes that MPICH has room for in one PMI value.
const MAPPING_BYTES: usize = 700;

/// One launch for each member's share. The shares of one host must follow each other.
pub fn launches(
    shares: &[StepMember],
    program: &Arc<TaskProgram>,
    sharing: Sharing,
) -> Vec<TaskLaunch> {
    let count = |shares: &[StepMember]| shares.iter().map(|share| share.tasks.len() as u32).sum();
    let hosts = || shares.chunk_by(|one, other| one.host == other.host);
    let (size, mapping) = (count(shares), process_mapping(&Vec::from_iter(hosts().map(count))));
    let (mut launches, mut first_rank) = (Vec::new(), 0);
    for (node, on_host) in (0..).zip(hosts()) {
        for (position, share) in on_host.iter().enumerate() {
            launches.push(TaskLaunch {
                program: program.clone(),
                size,
                first_rank,
                tasks: share.tasks.clone(),
                sharing,
                node,
                first_local_rank: count(&on_host[..position]),
                local_size: count(on_host),
                mapping: mapping.clone(),
            });
            first_rank += share.tasks.len() as u32;
        }
    }
    launches
}

/// Tells MPICH which ranks share a host, in runs of (first host, hosts, ranks on each). Without the
/// mapping, the ranks compare their host names instead.
fn process_mapping(tasks_by_host: &[u32]) -> Option<String> {
    let (mut mapping, mut first) = (String::from("(vector"), 0);
    for run in tasks_by_host.chunk_by(|one, other| one == other) {
        mapping += &format!(",({first},{},{})", run.len(), run[0]);
        first += run.len();
    }
    Some(mapping + ")").filter(|mapping| mapping.len() <= MAPPING_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_on_one_host_are_one_node() {
        let share = |(host, tasks): (&str, u32)| StepMember {
            member: 1,
            host: host.into(),
            tasks: vec![Default::default(); tasks as usize],
        };
        let shares = [("a", 2), ("b", 1), ("b", 1), ("c", 1)].map(share);
        let launches = launches(&shares, &Arc::default(), Sharing::Own);
        let places =
            launches.iter().map(|it| (it.first_rank, it.node, it.first_local_rank, it.local_size));
        assert_eq!(
            Vec::from_iter(places),
            [(0, 0, 0, 2), (2, 1, 0, 2), (3, 1, 1, 2), (4, 2, 0, 1)]
        );
        assert_eq!(launches[0].mapping.as_deref(), Some("(vector,(0,2,2),(2,1,1))"));
        assert_eq!(process_mapping(&[1, 2].repeat(100)), None);
    }
}
