//! The stated limits. `docs/limits.md` lists them for users.

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

const MIB: usize = 1 << 20;

/// Bytes in one frame's body.
pub const FRAME_BYTES: usize = 16 * MIB;
/// Bytes in a job script.
pub const SCRIPT_BYTES: usize = 4 * MIB;
/// Bytes in a job's environment. Linux itself allows 2 MiB by default, arguments included.
pub const ENVIRONMENT_BYTES: usize = 2 * MIB;
/// Bytes in a job's command line.
pub const COMMAND_BYTES: usize = 2 * MIB;
/// Elements in one array.
pub const ARRAY_ELEMENTS: u64 = 10_000_000;
/// Options on one job, counting each repetition.
pub const JOB_OPTIONS: usize = 4096;
/// The queues that one job may name.
pub const QUEUES_PER_JOB: usize = 8;
/// Jobs in one atomic submission.
pub const JOBS_PER_SUBMISSION: usize = 10_000;
/// Jobs that one job may depend on, or that one control request may name.
pub const JOBS_PER_LIST: usize = 10_000;
/// Bytes in the copies of arrays' indexes that the dependencies of one request need.
pub const DEPENDENCY_BYTES: u64 = 64 << 20;
/// Bytes in a job's name, key, account or comment, and in the reason for closing a host.
pub const LABEL_BYTES: usize = 4096;
/// Bytes in a job's list of required or excluded hosts, with its ranges written out.
pub const HOST_LIST_BYTES: usize = 256 * 1024;
/// Bytes in the name of a user, host, queue, group, resource or task type.
pub const NAME_BYTES: usize = 255;
/// Rows in one page of a listing.
pub const PAGE_ROWS: u32 = 1000;
/// Bytes of output or input in one message.
pub const CHUNK_BYTES: usize = 256 * 1024;
/// Requests that one connection may have unanswered. Further ones wait in its socket. The client
/// of a step keeps one open for each host.
pub const OPEN_REQUESTS: usize = MEMBERS as usize + 4096;
/// Elements that one `jobdispatch` may place.
pub const ELEMENTS_PER_DISPATCH: u64 = 100_000;
/// Steps in one run of a workflow, and dependencies between them.
pub const STEPS_PER_FLOW: usize = 25_000;
pub const FLOW_EDGES: usize = 1_000_000;
/// Bytes that a function takes, and bytes that one call gives back.
pub const FUNCTION_INPUT_BYTES: usize = 4 * MIB;
pub const FUNCTION_RESULT_BYTES: usize = 64 * 1024;
/// Bytes in the inputs of all of an array's elements, counting four more for each.
pub const ELEMENT_INPUTS_BYTES: usize = 8 * MIB;
/// Hosts in one parallel job.
pub const MEMBERS: u32 = 16_384;
/// Members that each get the list of all the others, which costs the square of their number. That is also
/// the most members of an elastic job.
pub const LISTED_MEMBERS: u32 = 1024;
/// Tasks in one job, or in one step.
pub const TASKS: u32 = 65_536;
/// Steps that one job may have at a time.
pub const STEPS_PER_JOB: usize = 4096;
/// Steps of which one attempt keeps a record. They are the latest.
pub const STEP_RECORDS: usize = 1000;
/// Bytes in the keys and values that one step's tasks put through PMI.
pub const PMI_BYTES: usize = 8 * MIB;
/// Bytes in one entry of the log, which must fit a frame between controllers.
pub const ENTRY_BYTES: usize = FRAME_BYTES - 4096;
/// Controllers in one cluster.
pub const CONTROLLERS: usize = 9;
/// How long a bearer token may last.
pub const TOKEN_LIFE: std::time::Duration = std::time::Duration::from_secs(366 * 86_400);
/// Pairs of a job and a host in the map of slots.
pub const SLOT_ROWS: usize = 20_000;
/// Bytes of requests and answers that a controller holds for all of one user's connections.
pub const BYTES_IN_TRANSIT: usize = 256 * MIB;
/// One user's requests that wait for a job's end, its output or the like, over all connections.
pub const WAITING_REQUESTS: usize = 32_768;

/// For `deserialize_with`: refuses a longer list from its length, before any of it takes memory.
pub fn at_most<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MOST: usize>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    struct Bounded<T>(usize, std::marker::PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Bounded<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(f, "a list of at most {}", self.0)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
            match list.size_hint() {
                Some(length) if length > self.0 => Err(Error::invalid_length(length, &self)),
                _ => Vec::deserialize(SeqAccessDeserializer::new(list)),
            }
        }
    }

    deserializer.deserialize_seq(Bounded(MOST, std::marker::PhantomData))
}
